"""Constants, however they are stored."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnx_amp.graph.ops import op_of
from onnx_amp.graph.tensors import Bytes, StreamedTensor, in_parallel


class Extent(NamedTuple):
    """The ends of a constant's finite values."""

    low: float
    high: float
    size: int

    @property
    def extreme(self) -> float:
        """The value furthest from zero, with its sign."""
        return self.low if -self.low > self.high else self.high

    @property
    def peak(self) -> float:
        return abs(self.extreme)


def constant_of(value: ir.Value | None) -> ir.TensorProtocol | None:
    """The value's content, if it is fixed. An initializer that is also an input can be fed, so it is not."""
    if value is None:
        return None
    producer = value.producer()
    if producer is None:
        return None if value.is_graph_input() else value.const_value
    if op_of(producer) != "Constant" or len(producer.attributes) != 1:
        return None
    return ir.convenience.get_const_tensor(value)


def measure(tensors: list[ir.TensorProtocol]) -> list[Extent]:
    """Extents of numeric tensors, in one streamed and parallel pass."""
    jobs: list[tuple[int, Callable[[], tuple[float, float]]]] = []
    ends: list[list[tuple[float, float]]] = []
    for index, tensor in enumerate(tensors):
        if type(tensor) is StreamedTensor:
            jobs += [(index, partial(_piece_ends, piece, tensor.dtype)) for piece in tensor.pieces()]
            ends.append([])
        else:
            ends.append([_ends(tensor.numpy())])
    for (index, _), found in zip(jobs, in_parallel(job for _, job in jobs), strict=True):
        ends[index].append(found)
    return [
        Extent(min(low for low, _ in pairs), max(high for _, high in pairs), tensor.size)
        for tensor, pairs in zip(tensors, ends, strict=True)
    ]


def _piece_ends(piece: Callable[[], Bytes], dtype: ir.DataType) -> tuple[float, float]:
    return _ends(piece().view(dtype.numpy()))


def _ends(array: NDArray[Any]) -> tuple[float, float]:
    if not array.size:
        return 0.0, 0.0
    if array.itemsize < 4:  # NumPy compares 16-bit floats one at a time
        array = array.astype(np.float32)
    low, high = float(array.min()), float(array.max())
    return (low, high) if math.isfinite(low) and math.isfinite(high) else _ends(array[np.isfinite(array)])
