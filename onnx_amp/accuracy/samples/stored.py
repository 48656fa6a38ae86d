"""Arrays that stay on disk until their rows are wanted. Nothing here unpickles."""

import math
import shutil
import struct
import tempfile
import weakref
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, cached_property, partial
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from onnx_amp.errors import InputError

_ZIP_ENTRY = struct.Struct("<26xHH")  # a local header, which ends with the lengths of what follows it


@dataclass(frozen=True)
class StoredArray:
    origin: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    fortran_order: bool
    locate: Callable[[], tuple[Path, int]]
    """The file and the offset of the raw elements."""

    def __getitem__(self, rows: Any) -> NDArray[Any]:
        if 0 in self.shape or not self.dtype.itemsize:
            return np.asarray(np.zeros(self.shape, self.dtype)[rows])
        with _reading(self.origin):
            path, offset = self.locate()
            # Mapped anew for each read, so that the pages of earlier rows are not kept resident.
            flat = np.memmap(path, self.dtype, "r", offset, (math.prod(self.shape),))
            return np.array(flat.reshape(self.shape, order="F" if self.fortran_order else "C")[rows], order="C")


Value = NDArray[Any] | StoredArray | list[Any]
"""A tensor, or for a sequence input a list of them."""


class Spool:
    """A temporary file for arrays that can be produced only once, or only from their start."""

    @cached_property
    def _path(self) -> Path:
        folder = tempfile.mkdtemp(prefix="onnx_amp-samples-")
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        return Path(folder) / "arrays"

    def keep(self, value: Value) -> Value:
        if isinstance(value, list):
            return [self.keep(element) for element in value]
        if isinstance(value, StoredArray):
            return value
        with self._path.open("ab") as file:
            offset = file.tell()
            file.write(value.tobytes())
        return StoredArray("A spooled sample", value.shape, value.dtype, False, lambda: (self._path, offset))

    def unpack(self, path: Path, member: zipfile.ZipInfo, skip: int) -> tuple[Path, int]:
        with zipfile.ZipFile(path) as archive, archive.open(member) as source, self._path.open("ab") as file:
            offset = file.tell()
            shutil.copyfileobj(source, file)
        return self._path, offset + skip


def open_npy(path: Path) -> StoredArray:
    with _reading(str(path)), path.open("rb") as file:
        shape, order, dtype = _header(file, str(path), path.stat().st_size)
        start = file.tell()
    return StoredArray(str(path), shape, dtype, order, lambda: (path, start))


def open_npz(path: Path, spool: Spool) -> dict[str, Value]:
    arrays: dict[str, Value] = {}
    with _reading(str(path)), zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            if not member.filename.endswith(".npy"):
                continue
            name = member.filename.removesuffix(".npy")
            origin = f"'{name}' in {path}"
            with archive.open(member) as file:
                shape, order, dtype = _header(file, origin, member.file_size)
                start = file.tell()
            # A compressed member cannot be read from its middle, so it is unpacked once, when first needed.
            find = _find_in_place if member.compress_type == zipfile.ZIP_STORED else spool.unpack
            arrays[name] = StoredArray(origin, shape, dtype, order, cache(partial(find, path, member, start)))
    return arrays


def _find_in_place(path: Path, member: zipfile.ZipInfo, skip: int) -> tuple[Path, int]:
    with path.open("rb") as file:
        file.seek(member.header_offset)
        lengths = _ZIP_ENTRY.unpack(file.read(_ZIP_ENTRY.size))
        return path, file.tell() + sum(lengths) + skip


def _header(file: IO[bytes], origin: str, size: int) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    read = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, fortran_order, dtype = read(file)
    if dtype.hasobject:
        raise InputError(
            f"{origin} holds pickled Python objects, which are never loaded. Save plain arrays, as in "
            "np.savez(file, **feeds), with one file a sample if their lengths differ."
        )
    if file.tell() + math.prod(shape) * dtype.itemsize > size:
        raise InputError(f"{origin} is cut short: it is too small for {dtype}{list(shape)}.")
    return shape, fortran_order, dtype


@contextmanager
def _reading(origin: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"Cannot read {origin}: {error.strerror or error}.") from error
    except (ValueError, EOFError, RuntimeError, struct.error, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{origin} is damaged, or was not saved by NumPy: {error}.") from error
