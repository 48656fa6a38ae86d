"""Weights that are read a piece at a time, so that memory does not follow the size of the model."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnx_amp.errors import InputError

T = TypeVar("T")
Bytes = NDArray[np.uint8]
Reader = Callable[[int, int], Bytes]
"""A reader gives the bytes from a start to a stop offset."""

STREAMED_BYTES = 4096
"""Smaller tensors stay in the graph, where shape inference can read them."""
_PIECE_BYTES = 2 << 20  # small enough to stay in cache between the read and the cast
_WORKERS = min(4, os.cpu_count() or 1)
_MOST_KEPT = 4
_MAKING = threading.RLock()  # The pieces of one tensor are read side by side, and only the first should make it.


class StreamedTensor(ir.LazyTensor):
    """A tensor whose bytes are fetched or computed on demand, and never kept."""

    def __init__(self, read: Reader, like: ir.TensorProtocol, dtype: ir.DataType | None = None) -> None:
        super().__init__(
            self._whole,
            dtype=dtype or like.dtype,
            shape=ir.Shape(like.shape.numpy()),
            name=like.name,
            doc_string=like.doc_string,
            metadata_props=dict(like.metadata_props),
        )
        self.read = read

    def pieces(self) -> Iterator[Callable[[], Bytes]]:
        size = self.nbytes
        for start in range(0, size, _PIECE_BYTES):
            yield partial(self.read, start, min(start + _PIECE_BYTES, size))

    def _whole(self) -> ir.Tensor[Any]:
        data = np.concatenate([piece() for piece in self.pieces()])
        if self.dtype.bitwidth < 8:
            return ir.PackedTensor(data, self.dtype, shape=self.shape, name=self.name)  # type: ignore[return-value]
        return ir.Tensor(data.view(self.dtype.numpy()).reshape(self.shape.numpy()), self.dtype, name=self.name)


def file_reader(path: Path, offset: int) -> Reader:
    def read(start: int, stop: int) -> Bytes:
        data = np.empty(stop - start, np.uint8)
        with path.open("rb") as file:
            file.seek(offset + start)
            if file.readinto(data.data) != data.size:
                raise InputError(
                    f"{path} became shorter while it was being read. "
                    "Wait until whatever writes it has finished, and try again."
                )
        return data

    return read


def memory_reader(buffer: bytes, offset: int = 0) -> Reader:
    return lambda start, stop: np.frombuffer(buffer, np.uint8, stop - start, offset + start)


def streamed(tensor: ir.TensorProtocol) -> StreamedTensor:
    """Returns a new handle on the tensor's bytes. Renaming it leaves the original alone."""
    if isinstance(tensor, StreamedTensor):
        return StreamedTensor(tensor.read, tensor)
    if isinstance(tensor, ir.ExternalTensor):
        return StreamedTensor(file_reader(Path(tensor.path), tensor.offset or 0), tensor)
    content = cache(tensor.tobytes)
    return StreamedTensor(lambda start, stop: memory_reader(content())(start, stop), tensor)


def computed(make: Callable[[], NDArray[Any]], dtype: ir.DataType, shape: Sequence[int]) -> StreamedTensor:
    """Returns a tensor that is made when it is read. Only the last few that were made stay in memory."""

    def read(start: int, stop: int) -> Bytes:
        with _MAKING:
            return _bytes_of(make, dtype)[start:stop]

    return StreamedTensor(read, ir.LazyTensor(lambda: ir.Tensor(make()), dtype, ir.Shape(shape)))


@lru_cache(_MOST_KEPT)
def _bytes_of(make: Callable[[], NDArray[Any]], dtype: ir.DataType) -> Bytes:
    return np.frombuffer(ir.Tensor(np.asarray(make(), dtype.numpy())).tobytes(), np.uint8)


def in_parallel(jobs: Iterable[Callable[[], T]]) -> Iterator[T]:
    """Yields the jobs' results in order, with only a few in flight. Reads and casts release the GIL."""
    with ThreadPoolExecutor(_WORKERS) as pool:
        running: deque[Future[T]] = deque()
        for job in jobs:
            running.append(pool.submit(job))
            if len(running) > 2 * _WORKERS:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
