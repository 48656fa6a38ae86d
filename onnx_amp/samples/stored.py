"""Arrays that stay on disk until their rows are wanted. Nothing here unpickles."""

import math
import os
import struct
import tempfile
import weakref
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, cached_property, partial
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from onnx_amp.errors import InputError
from onnx_amp.files import using_temporary_space

Location = tuple[Path | IO[bytes], int]
"""A file, and an offset in it."""
_CHUNK = 1 << 20
# A zip entry's local header ends with the lengths of the name and the extra field that follow it.
_ZIP_ENTRY = struct.Struct("<26xHH")


@dataclass(frozen=True)
class StoredArray:
    """An array in a file. Indexing it reads those rows, and `[...]` reads it all."""

    origin: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    fortran_order: bool
    locate: Callable[[], Location]
    """Returns the location of the raw elements."""

    def __getitem__(self, rows: Any) -> NDArray[Any]:
        if 0 in self.shape or not self.dtype.itemsize:
            return np.asarray(np.zeros(self.shape, self.dtype)[rows])
        with reading(self.origin):
            path, offset = self.locate()
            # The file is mapped anew for each read, so that the pages of earlier rows are not kept resident.
            flat = np.memmap(path, self.dtype, "r", offset, (math.prod(self.shape),))
            return np.array(flat.reshape(self.shape, order="F" if self.fortran_order else "C")[rows], order="C")


FeedValue = NDArray[Any] | StoredArray | list[Any]
"""A tensor, or for a sequence input a list of them."""


class Spool:
    """A temporary file for arrays that are costly or impossible to make again.

    It has no name, so the system removes it however the process ends.
    """

    @cached_property
    def _file(self) -> IO[bytes]:
        file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 - it lives as long as the spool
        weakref.finalize(self, file.close)
        return file

    def keep(self, value: NDArray[Any] | list[Any]) -> FeedValue:
        """Writes an array, or each of a list of them, to the file, and returns what stands for it."""
        if isinstance(value, list):
            return [self.keep(element) for element in value]
        offset = self._append([np.ascontiguousarray(value).reshape(-1).view(np.uint8).data] if value.nbytes else [])
        return StoredArray("A spooled array", value.shape, value.dtype, False, lambda: (self._file, offset))

    def keep_results(self, results: Mapping[str, Any]) -> dict[str, Any]:
        """Keeps a run's arrays on disk for `read_back`. Sequences, maps and strings are small, and stay in memory."""
        return {
            name: self.keep(each) if isinstance(each, np.ndarray) and each.dtype != object else each
            for name, each in results.items()
        }

    def unpack(self, path: Path, member: zipfile.ZipInfo, skip: int) -> Location:
        """Decompresses a member of an archive, and returns the location `skip` bytes into it."""
        with zipfile.ZipFile(path) as archive, archive.open(member) as source:
            offset = self._append(iter(partial(source.read, _CHUNK), b""))
        return self._file, offset + skip

    def _append(self, pieces: Iterable[bytes | memoryview]) -> int:
        with using_temporary_space():
            offset = self._file.seek(0, os.SEEK_END)
            for piece in pieces:
                left = memoryview(piece)
                while left:  # An unbuffered write may take only a part.
                    left = left[self._file.write(left) :]
        return offset


def read_back(kept: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the results that `Spool.keep_results` kept, with their arrays in memory again."""
    return {name: each[...] if isinstance(each, StoredArray) else each for name, each in kept.items()}


def open_npy(path: Path) -> StoredArray:
    with reading(str(path)), path.open("rb") as file:
        return _read_header(file, str(path), path.stat().st_size, lambda start: (path, start))


def open_npz(path: Path, spool: Spool) -> dict[str, FeedValue]:
    arrays: dict[str, FeedValue] = {}
    with reading(str(path)), zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            if not member.filename.endswith(".npy"):
                continue
            name = member.filename.removesuffix(".npy")
            # A compressed member cannot be read from its middle, so it is unpacked once, when first needed.
            find = _find_in_place if member.compress_type == zipfile.ZIP_STORED else spool.unpack
            with archive.open(member) as file:
                arrays[name] = _read_header(file, f"'{name}' in {path}", member.file_size, partial(find, path, member))
    return arrays


def _find_in_place(path: Path, member: zipfile.ZipInfo, skip: int) -> Location:
    """Returns the location `skip` bytes into a member that is not compressed."""
    with path.open("rb") as file:
        file.seek(member.header_offset)
        lengths = _ZIP_ENTRY.unpack(file.read(_ZIP_ENTRY.size))
        return path, file.tell() + sum(lengths) + skip


def _read_header(file: IO[bytes], origin: str, size: int, find: Callable[[int], Location]) -> StoredArray:
    """Reads the header of an array in NumPy's format. `find` takes the header's length, and locates the elements."""
    read = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, fortran_order, dtype = read(file)
    if dtype.hasobject:
        raise InputError(
            f"{origin} holds pickled Python objects, which are never loaded. Save plain arrays, as in "
            "np.savez(file, **feeds), with one file a sample if their lengths differ."
        )
    if file.tell() + math.prod(shape) * dtype.itemsize > size:
        raise InputError(f"{origin} is cut short: it is too small for {dtype}{list(shape)}.")
    return StoredArray(origin, shape, dtype, fortran_order, cache(partial(find, file.tell())))


@contextmanager
def reading(origin: str) -> Iterator[None]:
    """Reports a file that cannot be read, or is damaged, as bad input."""
    try:
        yield
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"Cannot read {origin}: {error.strerror or error}.") from error
    except (ValueError, EOFError, RuntimeError, struct.error, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{origin} is damaged, or was not saved by NumPy: {error}.") from error
