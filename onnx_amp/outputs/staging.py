"""Keeps the hidden folders in which outputs are written, and works out the renames that would publish them."""

import errno
import hashlib
import json
import os
import re
import shutil
import stat
import uuid
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import NamedTuple, Self

from onnx_amp import progress
from onnx_amp.files import real_path, signals_deferred
from onnx_amp.outputs.ledger import stays_inside

STAGING_NAME = r"\.onnx_amp-[0-9a-f]{8}\.staging"
_STAGED = rf"{STAGING_NAME}[/\\]new\b"
LEAVING, ARRIVING = "leaving.json", "arriving.json"  # The journal's name says which half is under way.


def is_staged(path: Path) -> bool:
    return re.search(_STAGED, str(path)) is not None


def as_published(text: str) -> str:
    """Returns the text with the final path in place of each staged one."""
    if ".staging" not in text:
        return text
    shortened = re.sub(rf"[/\\]{_STAGED}|{_STAGED}[/\\]", "", text)
    return re.sub(_STAGED, ".", shortened)  # A staged path with nothing around it stands for the working folder.


def final_path(path: Path) -> Path:
    """Returns where a staged path will be published. Any other path is returned as it is."""
    return Path(as_published(str(path)))


@contextmanager
def locked(path: Path, waiting_for: str) -> Iterator[None]:
    """Holds a file lock during the block. The system releases it if the holder dies, so a killed run blocks nobody."""
    from filelock import FileLock, Timeout  # `--help` imports this module, and takes no lock.

    lock = FileLock(path)
    try:
        lock.acquire(timeout=0)
    except Timeout:
        with progress.task(f"Waiting for {waiting_for}"):
            lock.acquire()
    try:
        yield
    finally:
        lock.release()


class Move(NamedTuple):
    source: Path
    target: Path


@dataclass
class Staging:
    """Stands for a hidden folder. Whatever is put under `new` is published under the same name in `folder`."""

    path: Path
    """The path is absolute, since a user's script may change the working folder."""
    verdict_ranks: dict[str, int] = field(default_factory=dict)
    """These names carry a verdict. The one with the highest number leaves first and arrives last."""
    _withdrawn: dict[Path, Path] = field(default_factory=dict)
    """This gives each file that leaves the folder that it moves to."""
    _set_aside: list[Move] = field(default_factory=list)

    @staticmethod
    def name_for(output: str) -> str:
        """Returns the name of an output's staging folder.

        It needs no quoting in a shell, so a command line is still right once `as_published` has taken it out.
        """
        return f".onnx_amp-{hashlib.sha256(os.fsencode(output)).hexdigest()[:8]}.staging"

    @property
    def folder(self) -> Path:
        return self.path.parent

    @property
    def new(self) -> Path:
        return self.path / "new"

    @property
    def old(self) -> Path:
        return self.path / "old"

    @contextmanager
    def held(self, output: Path) -> Iterator[None]:
        """Locks the folder, so that commands with the same output take turns. It is removed when the block ends."""
        with ExitStack() as lock:
            while True:
                self.path.mkdir(parents=True, exist_ok=True)
                with suppress(FileNotFoundError):  # The last holder removed the folder just now.
                    lock.enter_context(locked(self.path / "lock", f"another run that writes to {output}"))
                    break
            try:
                yield
            finally:
                with signals_deferred():
                    if Journal.read(self) is None:  # Otherwise the next command needs these files.
                        self._empty()
                    with suppress(OSError):
                        (self.path / "lock").unlink()
                    lock.close()
                    with suppress(OSError):
                        self.path.rmdir()

    def withdraw(self, names: Iterable[str], *, into: str | None = None) -> None:
        """Makes the commit remove these files, or move them under the same names into the subfolder `into`."""
        files = filter(os.path.isfile, (self.folder / name for name in names))
        self._withdrawn |= dict.fromkeys(files, self.folder / into if into else self.old)

    def set_aside(self, name: str, new_name: str) -> None:
        """Makes the commit rename an old file, in place of removing it."""
        self._set_aside.append(Move(self.folder / name, self.folder / new_name))

    def reset(self) -> None:
        """Forgets all that was staged or withdrawn."""
        self._empty()
        self.new.mkdir()
        self._withdrawn, self._set_aside = {}, []

    def _empty(self) -> None:
        for name in LEAVING, ARRIVING:
            (self.path / name).unlink(missing_ok=True)
        for folder in self.old, self.new:
            shutil.rmtree(folder, ignore_errors=True)

    def departures(self) -> list[Move]:
        """Returns the moves of the commit's first half: each file that was withdrawn, or that a new file replaces.

        It also gives each new folder the permissions of the one that it replaces.
        """
        leaving = dict(self._withdrawn)
        for staged in self.new.rglob("*"):
            final = self.folder / staged.relative_to(self.new)
            if staged.is_dir() and os.path.isdir(final):
                if self._can_replace(final):
                    staged.chmod(final.stat().st_mode | stat.S_IRWXU)
                    if not any(final.iterdir()):  # An empty folder gives way, so that the new one arrives as one.
                        leaving[final] = self.old
            elif staged.is_file() and not os.path.isdir(final):
                leaving.setdefault(final, self.old)
        kept = {move.source for move in self._set_aside}
        leaving = {path: place for path, place in leaving.items() if os.path.lexists(path) and path not in kept}
        moves = list(self._set_aside)
        for place in set(leaving.values()):
            for path in self._with_whole_folders({path for path in leaving if leaving[path] == place}):
                moves += merging_moves(path, place / path.relative_to(self.folder))
        return moves

    def arrivals(self) -> list[Move]:
        """Returns the moves of the commit's second half."""
        return list(merging_moves(self.new, self.folder)) if self.new.exists() else []

    def rank(self, path: Path) -> tuple[int, int, str]:
        """Returns a key for the order in which files arrive. They leave in the opposite order.

        A ledger comes before the files that it lists, and `x.onnx.data` before the `x.onnx` that needs it.
        """
        ranks = [rank for name, rank in self.verdict_ranks.items() if (self.folder / name).is_relative_to(path)]
        without_verdict = -2 if path.name.startswith(".") else -1  # Ledgers are hidden, and verdicts count from 1.
        return max(ranks, default=without_verdict), -len(path.name), str(path)

    def names_of(self, move: Move) -> tuple[str, str]:
        return str(move.source.relative_to(self.folder)), str(move.target.relative_to(self.folder))

    def prune(self, gone: Path) -> None:
        """Removes the folders that a file's departure left empty."""
        with suppress(OSError):  # The first folder that is not empty ends it.
            for folder in gone.parents:
                if folder == self.folder or folder.is_relative_to(self.path) or not self._can_replace(folder):
                    return
                folder.rmdir()

    def _with_whole_folders(self, files: Collection[Path]) -> set[Path]:
        """Puts a folder in place of its files, if it holds nothing else."""

        @cache
        def leaves_whole(path: Path) -> bool:
            if path in files:
                return True
            if path == self.folder or not path.is_dir() or not self._can_replace(path):
                return False
            return any(path.iterdir()) and all(map(leaves_whole, path.iterdir()))

        def topmost(path: Path) -> Path:
            return topmost(path.parent) if leaves_whole(path.parent) else path

        return set(map(topmost, files))

    def _can_replace(self, folder: Path) -> bool:
        """Returns whether a staged folder may take this one's place. The two must have the same owner."""
        other, own = folder.stat(), self.path.stat()
        return can_move(folder) and (other.st_uid, other.st_gid) == (own.st_uid, own.st_gid)


def can_move(folder: Path) -> bool:
    """Returns whether another folder may take this one's place."""
    if not os.path.lexists(folder):
        return True
    real = real_path(folder)
    if folder.is_symlink() or Path.cwd().is_relative_to(real) or not os.access(real.parent, os.W_OK):
        return False
    # `ismount` misses a bind mount within one disk. Linux refuses a rename out of it before it looks for the file.
    absent = uuid.uuid4().hex
    try:
        (real / absent).rename(real.parent / absent)
    except OSError as error:
        if error.errno == errno.EXDEV:
            return False
    return not os.path.ismount(real)


@dataclass
class Journal:
    """Records one staging folder's share of a commit."""

    commit: str
    peers: list[str]
    """These are all the staging folders of the commit."""
    departures: list[tuple[str, str]]
    last: dict[str, int]
    """This holds the staging folder's `verdict_ranks`."""

    @classmethod
    def read(cls, staging: Staging) -> Self | None:
        """Returns the staging folder's journal, if it has one.

        A journal that was cut short counts as none, since nothing moves until all are written.
        """
        for name in LEAVING, ARRIVING:
            with suppress(OSError, ValueError, TypeError):
                journal = cls(**json.loads((staging.path / name).read_bytes()))
                if all(stays_inside(source) and stays_inside(target) for source, target in journal.departures):
                    return journal
        return None


def merging_moves(source: Path, target: Path) -> Iterator[Move]:
    """Yields the moves that put `source` at `target`. A folder moves as one, unless a folder is there already."""
    if source.is_dir() and not source.is_symlink() and os.path.isdir(target):
        for child in source.iterdir():
            yield from merging_moves(child, target / child.name)
    else:
        yield Move(source, target)
