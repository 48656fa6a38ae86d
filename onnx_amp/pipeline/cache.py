"""Keeps what stages made, under keys that are hashes of all that went in.

An entry is a folder that appears by one rename, with a digest for each file. So a killed run leaves whole
entries or none, and a damaged entry is noticed as it is read.
"""

import os
import shutil
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

from filelock import FileLock
from pydantic import StringConstraints

from onnx_amp.checks import Record
from onnx_amp.errors import InputError
from onnx_amp.files import copy_file, in_home, sha256
from onnx_amp.outputs.staging import locked
from onnx_amp.reports.report import Report

_INDEX = "entry.json"
_RESULT = "result.json"
_DEFAULT_GIGABYTES = 20


class StageOutput(NamedTuple):
    """Holds what a stage made."""

    report: Report
    files: Sequence[Path] = ()
    """The files are in the output folder, or up to two levels below it."""


class _Index(Record):
    """Holds the SHA-256 of an entry's report, and that of each of its files."""

    version: Literal[1] = 1
    result: str
    files: dict[Annotated[str, StringConstraints(pattern=r"^\w[^/\\:]*(/[^./\\][^/\\]*){0,2}$")], str]


def default_folder() -> Path:
    if chosen := os.environ.get("ONNX_AMP_CACHE"):
        return in_home(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "onnx_amp")


def default_limit() -> float:
    """Returns the most that the cache may hold, in bytes."""
    gigabytes = os.environ.get("ONNX_AMP_CACHE_GB") or _DEFAULT_GIGABYTES
    try:
        return float(gigabytes) * 1e9
    except ValueError:
        raise InputError(f"ONNX_AMP_CACHE_GB must be a number of gigabytes, not {gigabytes!r}.") from None


@dataclass
class Cache:
    folder: Path
    limit: float = field(default_factory=default_limit)
    refresh: bool = False
    """Every stage is made again, and replaces what is stored."""
    warnings: list[str] = field(default_factory=list)
    _used: set[Path] = field(default_factory=set)

    def get(self, key: str, out: Path, make: Callable[[], StageOutput]) -> tuple[StageOutput, bool]:
        """Puts the entry's files in `out`, or makes and stores them. Also returns whether the cache had them.

        Failures are not stored: one that a time limit or a busy GPU caused must not outlive its run.
        """
        entry = self.folder / "stages" / key
        self._used.add(entry)
        with ExitStack() as stack:
            try:
                stack.enter_context(locked(self._lock_of(entry), "another run that makes the same stage"))
            except OSError as error:
                self._warn(error)
                return make(), False
            if not self.refresh and (stored := self._restore(entry, out)):
                return stored, True
            made = make()
            try:
                self._store(entry, out, made)
            except OSError as error:
                self._warn(error)
            return made, False

    def _lock_of(self, entry: Path) -> Path:
        (self.folder / "locks").mkdir(parents=True, exist_ok=True)
        return self.folder / "locks" / f"{entry.name.removesuffix('.partial')}.lock"

    def _warn(self, error: OSError) -> None:
        self.warnings.append(f"The cache in {self.folder} cannot be written: {error.strerror or error}.")

    def _restore(self, entry: Path, out: Path) -> StageOutput | None:
        """Copies an entry's files to `out`. Returns None if the entry is missing or damaged."""
        if not entry.exists():
            return None
        try:
            index = _Index.model_validate_json((entry / _INDEX).read_bytes())
            for name, digest in {**index.files, _RESULT: index.result}.items():
                if sha256(entry / name) != digest:
                    raise ValueError(name)
            report = Report.model_validate_json((entry / _RESULT).read_bytes())
        except (OSError, ValueError):
            self.warnings.append(f"The cache entry {entry.name} was damaged, so its stage ran again.")
            return None
        for name in index.files:
            copy_file(entry / name, out / name)  # With a link, editing an output would damage the entry.
        with suppress(OSError):
            os.utime(entry)
        return StageOutput(report, [out / name for name in index.files])

    def _store(self, entry: Path, out: Path, made: StageOutput) -> None:
        scratch = entry.with_name(f"{entry.name}.partial")
        for stale in (scratch, entry):
            shutil.rmtree(stale, ignore_errors=True)
        if not made.report.passed:
            return
        try:
            scratch.mkdir(parents=True)
            digests = {}
            for path in made.files:
                name = path.relative_to(out).as_posix()
                (scratch / name).parent.mkdir(parents=True, exist_ok=True)
                digests[name] = sha256(shutil.copyfile(path, scratch / name))
            (scratch / _RESULT).write_text(made.report.to_json(), encoding="utf-8")
            index = _Index(result=sha256(scratch / _RESULT), files=digests)
            (scratch / _INDEX).write_text(index.model_dump_json(), encoding="utf-8")
            scratch.rename(entry)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)

    def evict(self) -> None:
        """Drops the entries used longest ago until the rest fit, but none that any run is using."""
        sizes = {}
        for entry in self.folder.glob("stages/*"):
            if entry.suffix != ".partial" and not os.path.isfile(entry / _INDEX):
                continue  # It is no entry, so it is the user's.
            with suppress(OSError):  # Another run may be evicting too.
                sizes[entry.stat().st_mtime, entry] = sum(file.stat().st_size for file in entry.rglob("*"))
        excess = sum(sizes.values()) - self.limit
        for (_, entry), size in sorted(sizes.items()):
            if excess > 0 and entry not in self._used:
                with suppress(OSError), FileLock(self._lock_of(entry), timeout=0):  # A Timeout is an OSError.
                    shutil.rmtree(entry, ignore_errors=True)
                    excess -= size
