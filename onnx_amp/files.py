"""Files that appear whole or not at all, and text as people really save it."""

import codecs
import hashlib
import os
import tomllib
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from onnx_amp.errors import InputError

StrPath = str | os.PathLike[str]


@contextmanager
def atomic_path(destination: StrPath) -> Iterator[Path]:
    """A scratch path that replaces `destination` if the block succeeds, and is removed if it fails."""
    destination = Path(destination)
    if destination.is_dir():
        raise InputError(f"Cannot write {destination}: it is a folder.")
    if destination.exists() and not destination.is_file():  # /dev/null or a pipe must not be replaced
        yield destination
        return
    scratch = destination.with_name(f".{destination.name}.{os.getpid()}-{uuid.uuid4().hex[:8]}.partial")
    try:
        destination.parent.mkdir(parents=True, exist_ok=True)
        _remove_leftovers(destination)
        yield scratch
        scratch.replace(destination)
    except OSError as error:
        raise InputError(f"Cannot write {destination}: {error.strerror or error}.") from error
    finally:
        with suppress(OSError):
            scratch.unlink()


def _remove_leftovers(destination: Path) -> None:
    """Delete the scratch files of killed runs, which may be gigabytes each."""
    if os.name != "posix":  # elsewhere signal 0 is not a harmless probe
        return
    prefix = f".{destination.name}."
    for path in destination.parent.glob(".*.partial"):
        owner = path.name.removeprefix(prefix).partition("-")[0]
        if path.name.startswith(prefix) and owner.isdecimal():
            try:
                os.kill(int(owner), 0)
            except ProcessLookupError:
                path.unlink(missing_ok=True)
            except (PermissionError, OverflowError):
                continue


def write_text(destination: StrPath, text: str) -> None:
    with atomic_path(destination) as scratch:
        scratch.write_text(text, encoding="utf-8")


def read_text(path: StrPath) -> str:
    """Read UTF-8, UTF-16 or Windows-1252, with or without a BOM and with any line ending."""
    try:
        data = Path(path).read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    for encoding in ("utf-16",) if utf16 else ("utf-8-sig", "cp1252"):
        with suppress(UnicodeDecodeError):
            text = data.decode(encoding)
            if "\0" not in text:
                return text.replace("\r\n", "\n").replace("\r", "\n")
    raise InputError(f"{path} is not a text file in UTF-8, UTF-16 or Windows-1252.")


def read_toml(path: StrPath) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from error


def sha256(path: StrPath) -> str:
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def same_file(first: StrPath, second: StrPath) -> bool:
    """True for two spellings of one path, and for links to one file."""
    try:
        return Path(first).samefile(second)
    except OSError:
        return Path(first).resolve() == Path(second).resolve()
