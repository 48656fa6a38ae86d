"""Reads text as people really save it, reports refused writes as bad input, and cleans up after a signal."""

import hashlib
import os
import shutil
import signal
import tempfile
import threading
import tomllib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

from onnx_amp.errors import InputError

StrPath = str | os.PathLike[str]
STANDARD_OUTPUT = Path("-")
DEFAULT_ROOT = Path("build")  # It holds the folders of the runs that name none.

_CANCELLING = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
_DEFERRED = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT") if hasattr(signal, name)]
# Left free to choose among all encodings, the detector misreads many short files. cp932 is Windows' Shift JIS.
_ENCODINGS = {
    "utf_8": "UTF-8",
    "utf_16": "UTF-16",
    "cp1252": "Windows-1252",
    "gb18030": "GB18030",
    "cp932": "Shift JIS",
}
_NOT_TEXT = "is not a text file in UTF-8, UTF-16, Windows-1252, GB18030 or Shift JIS. Save it as UTF-8."


class Cancelled(BaseException):
    """Unwinds the stack for a signal."""


def unwound_when_cancelled() -> AbstractContextManager[None]:
    """Lets the block clean up before SIGTERM or SIGHUP ends the process. A caller's own handler stays."""
    return _signals_held(_CANCELLING, lambda handler: handler == signal.SIG_DFL, unwinds=True)


def signals_deferred() -> AbstractContextManager[None]:
    """Holds back Ctrl-C and the signals that end a process until the block has ended."""
    # A handler that native code installed reads as None, and could not be put back.
    return _signals_held(_DEFERRED, lambda handler: handler not in (None, signal.SIG_IGN), unwinds=False)


@contextmanager
def _signals_held(numbers: list[int], may_replace: Callable[[Any], bool], *, unwinds: bool) -> Iterator[None]:
    """Catches these signals during the block, and hands them to their own handlers after it."""
    in_main_thread = threading.current_thread() is threading.main_thread()
    handlers = {number: signal.getsignal(number) for number in numbers if in_main_thread}
    handlers = {number: handler for number, handler in handlers.items() if may_replace(handler)}
    received: list[int] = []  # A block that is closed from elsewhere never sees the exception.

    def hold(number: int, frame: object) -> None:
        received.append(number)
        if unwinds:
            raise Cancelled

    try:
        for number in handlers:
            signal.signal(number, hold)
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for number in received:
            signal.raise_signal(number)


@contextmanager
def writing(destination: Path) -> Iterator[None]:
    """Makes the file's folder, and reports a write that the system refuses as bad input."""
    try:
        destination.parent.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise InputError(f"Cannot write {destination}: {error.strerror or error}.") from error


def copy_file(source: Path, destination: Path) -> None:
    with writing(destination):
        shutil.copyfile(source, destination)


@contextmanager
def using_temporary_space() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"Cannot write to the temporary folder: {error.strerror or error}. Point TMPDIR at one with room."
        ) from error


@contextmanager
def scratch_folder() -> Iterator[Path]:
    with unwound_when_cancelled():
        with using_temporary_space():
            folder = tempfile.TemporaryDirectory(prefix="onnx_amp-", ignore_cleanup_errors=True)
        with folder as name:
            yield Path(name)


def is_stream(path: Path) -> bool:
    """Returns whether the path is a device or a pipe, which is written to and must never be replaced."""
    if os.path.isfile(path):  # /dev/stdout leads to a file when the output is redirected.
        return path.is_symlink() and path.parent.as_posix() in ("/dev", "/dev/fd", "/proc/self/fd")
    return os.path.exists(path) and not os.path.isdir(path)


def require_writable(destination: StrPath) -> None:
    """Refuses a path that no file can have: a folder, a loop of links, a name that is too long."""
    if os.path.isdir(destination) or not Path(destination).name:
        raise InputError(f"Cannot write {destination}: it is a folder. Name a file in it.")
    try:
        Path(destination).stat()
    except FileNotFoundError:
        return
    except NotADirectoryError as error:
        file = next(filter(os.path.lexists, Path(destination).parents))
        raise InputError(f"Cannot write to {file}: it is a file, not a folder.") from error
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot write {destination}: {getattr(error, 'strerror', error)}.") from error


def read_text(path: StrPath, *, exact: bool = False) -> str:
    """Reads a text file in any of the usual encodings, with or without a BOM and with any line ending.

    With `exact`, every character matters, so a file that reads equally well in two encodings is refused.
    """
    try:
        data = Path(path).read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError:
        text = _detected_text(path, data, exact)
    if "\0" in text:
        raise InputError(f"{path} {_NOT_TEXT}")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _detected_text(path: StrPath, data: bytes, exact: bool) -> str:
    from charset_normalizer import from_bytes  # only here, since nearly every file is UTF-8

    readings = from_bytes(data, cp_isolation=list(_ENCODINGS))
    if (best := readings.best()) is None:
        raise InputError(f"{path} {_NOT_TEXT}")
    as_good = [_ENCODINGS[each.encoding] for each in readings if each.chaos <= best.chaos]
    if exact and len(as_good) > 1:
        raise InputError(f"{path} may be in {' or '.join(as_good)}, which give different texts. Save it as UTF-8.")
    return str(best)


def read_toml(path: StrPath) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from error


def sha256(path: StrPath) -> str:
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def in_home(path: StrPath) -> Path:
    """Expands a leading ~, if it names a user."""
    return Path(os.path.expanduser(path))


def real_path(path: StrPath) -> Path:
    """Resolves the path as `Path.resolve` does, but a loop of links is no error."""
    return Path(os.path.realpath(path))


def name_under(path: Path, root: Path) -> str:
    """Returns the name that a report gives a file that was found in `root`, or is `root` itself."""
    return path.name if path == root else path.relative_to(root).as_posix()


def same_file(first: StrPath, second: StrPath) -> bool:
    """Returns whether the paths are two spellings of one path, or links to one file."""
    try:
        return Path(first).samefile(second)
    except OSError:
        return real_path(first) == real_path(second)
