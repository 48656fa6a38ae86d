"""Keeps the hidden folders in which outputs are written, and commits the renames that make them visible.

A commit has two halves. In the first all the old files leave, and in the second all the new ones arrive, so the two
are never seen together. A file that carries a verdict leaves first and arrives last. A journal is written before the
first rename. If the process is killed, the next one undoes a first half or finishes a second. Either way it only fills
names that are empty, so it cannot harm a file that the user has put there since.
"""

import errno
import hashlib
import json
import os
import re
import shutil
import stat
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field
from functools import cache
from pathlib import Path
from typing import NamedTuple, Self

from onnx_amp import progress
from onnx_amp.errors import InputError
from onnx_amp.files import real_path, signals_deferred
from onnx_amp.outputs.ledger import stays_inside

_STAGING_NAME = r"\.onnx_amp-[0-9a-f]{8}\.staging"
_STAGED = rf"{_STAGING_NAME}[/\\]new\b"
_LEAVING, _ARRIVING = "leaving.json", "arriving.json"  # The journal's name says which half is under way.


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
                    if _Journal.read(self) is None:  # Otherwise the next command needs these files.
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
        for name in _LEAVING, _ARRIVING:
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
                moves += _merging_moves(path, place / path.relative_to(self.folder))
        return moves

    def arrivals(self) -> list[Move]:
        """Returns the moves of the commit's second half."""
        return list(_merging_moves(self.new, self.folder)) if self.new.exists() else []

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
class _Journal:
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
        for name in _LEAVING, _ARRIVING:
            with suppress(OSError, ValueError, TypeError):
                journal = cls(**json.loads((staging.path / name).read_bytes()))
                if all(stays_inside(source) and stays_inside(target) for source, target in journal.departures):
                    return journal
        return None


def commit(stagings: Sequence[Staging]) -> None:
    """Publishes all that is staged. If that fails, everything is put back and InputError says why."""
    try:
        departures = _in_arrival_order(stagings, Staging.departures, lambda move: move.source)[::-1]
        staged = [(each, path) for each in stagings for path in each.new.iterdir()]
        if len(staged) == 1 and _replaces_one_file(*staged[0], [move for _, move in departures]):
            staging, path = staged[0]
            path.replace(staging.folder / path.name)
        elif staged or departures:
            with signals_deferred():
                _commit_in_halves(stagings, departures)
        for staging in stagings:
            staging.reset()
    except OSError as error:
        name = error.filename or stagings[0].folder
        raise InputError(f"Cannot write {as_published(str(name))}: {error.strerror or error}.") from error


def _replaces_one_file(staging: Staging, staged: Path, departures: Sequence[Move]) -> bool:
    """Returns whether the commit only puts one file in place. One rename is atomic, and needs no journal."""
    replaced = Move(staging.folder / staged.name, staging.old / staged.name)
    return staged.is_file() and not replaced.source.is_dir() and set(departures) <= {replaced}


def _commit_in_halves(stagings: Sequence[Staging], departures: Sequence[tuple[Staging, Move]]) -> None:
    token = uuid.uuid4().hex
    peers = [str(each.path) for each in stagings]
    done = []
    turning_point = Move(stagings[0].path / _LEAVING, stagings[0].path / _ARRIVING)
    try:
        for staging in stagings:
            own = [staging.names_of(move) for each, move in departures if each is staging]
            journal = _Journal(token, peers, own, staging.verdict_ranks)
            (staging.path / _LEAVING).write_text(json.dumps(asdict(journal)), encoding="ascii")
        for staging, move in departures:
            done.append(_move(move))
            staging.prune(move.source)
        done.append(_move(turning_point))
        for _, move in _in_arrival_order(stagings, Staging.arrivals, lambda move: move.target):
            done.append(_move(move))
    except OSError:
        for move in reversed(done):
            _move(Move(move.target, move.source))
        _remove_journals(stagings)
        raise
    _remove_journals(stagings)


def recover(staging: Staging, hold: Callable[[Path], Staging]) -> None:
    """Finishes or undoes a commit that was cut. `hold` locks another of its staging folders."""
    if journal := _Journal.read(staging):
        peers = [
            Path(peer) for peer in journal.peers if re.fullmatch(_STAGING_NAME, Path(peer).name) and os.path.isdir(peer)
        ]
        _resume(journal.commit, [staging, *map(hold, peers)])
    staging.reset()


def _resume(token: str, candidates: Sequence[Staging]) -> None:
    """Finishes the commit's second half or undoes its first, in each staging folder that still has its journal."""
    stagings = []
    departures: dict[Path, list[Move]] = {}
    for each in candidates:
        journal = _Journal.read(each)
        if journal and journal.commit == token and each.path not in departures:
            each.verdict_ranks = journal.last
            stagings.append(each)
            departures[each.path] = [Move(each.folder / old, each.folder / new) for old, new in journal.departures]
    with signals_deferred():
        if any((each.path / _ARRIVING).exists() for each in stagings):
            moves = _in_arrival_order(stagings, Staging.arrivals, lambda move: move.target)
        else:
            moves = _in_arrival_order(
                stagings, lambda each: _moves_back(departures[each.path]), lambda move: move.target
            )
        for _, move in moves:
            with suppress(FileExistsError):
                _move(move)
        _remove_journals(stagings)
    for each in stagings:
        each.reset()


def _moves_back(departures: Iterable[Move]) -> list[Move]:
    """Returns the moves that bring back whatever has left."""
    return [
        back for move in departures if os.path.lexists(move.target) for back in _merging_moves(move.target, move.source)
    ]


def _remove_journals(stagings: Sequence[Staging]) -> None:
    """Removes the journals. The one that marks the second half goes last, or the others would read as a first half."""
    for name in _LEAVING, _ARRIVING:
        for staging in stagings:
            (staging.path / name).unlink(missing_ok=True)


def _in_arrival_order(
    stagings: Sequence[Staging], moves_of: Callable[[Staging], list[Move]], visible: Callable[[Move], Path]
) -> list[tuple[Staging, Move]]:
    """Returns the moves of all the staging folders, sorted by the rank of the path that `visible` picks from each."""
    moves = [(staging, move) for staging in stagings for move in moves_of(staging)]
    return sorted(moves, key=lambda each: each[0].rank(visible(each[1])))


def _merging_moves(source: Path, target: Path) -> Iterator[Move]:
    """Yields the moves that put `source` at `target`. A folder moves as one, unless a folder is there already."""
    if source.is_dir() and not source.is_symlink() and os.path.isdir(target):
        for child in source.iterdir():
            yield from _merging_moves(child, target / child.name)
    else:
        yield Move(source, target)


def _move(move: Move) -> Move:
    """Carries out the move and returns it. Raises FileExistsError rather than replace anything."""
    source, target = move
    if os.path.lexists(target):
        raise FileExistsError(errno.EEXIST, "something else is in its place", str(target))
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        source.rename(target)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        _copy_across(source, target)
    return move


def _copy_across(source: Path, target: Path) -> None:
    """Moves to another file system, where a subfolder such as `triton` may lie. The copy appears by one rename."""
    scratch = target.with_name(f"{Staging.name_for(target.name)}.copy")
    try:
        _delete(scratch)
        (shutil.copytree if source.is_dir() else shutil.copy2)(source, scratch)
        scratch.rename(target)
    finally:
        _delete(scratch)
    _delete(source)


def _delete(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
