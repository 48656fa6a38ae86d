"""Constants, however they are stored."""

import hashlib
import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnx_amp.graph.ops import COPYING_OPS, op_of
from onnx_amp.graph.tensors import Bytes, StreamedTensor, in_parallel, streamed
from onnx_amp.graph.walk import all_nodes, copied_from, values_read

_ENOUGH_FOR_AN_RMS = 1 << 14  # elements


class Extent(NamedTuple):
    """The ends of a constant's finite values, and about their root mean square."""

    low: float
    high: float
    size: int
    rms: float
    is_finite: bool = True
    """This is False if the constant also holds NaN or an infinity."""

    @property
    def extreme(self) -> float:
        """Returns the value furthest from zero, with its sign."""
        return self.low if -self.low > self.high else self.high

    @property
    def peak(self) -> float:
        return abs(self.extreme)


def constant_of(value: ir.Value | None) -> ir.TensorProtocol | None:
    """Returns the value's content, if it is fixed. An initializer that is also an input can be fed, so it is not."""
    if value is None:
        return None
    producer = value.producer()
    if producer is None:
        return None if value.is_graph_input() else value.const_value
    if op_of(producer) != "Constant" or len(producer.attributes) != 1:
        return None
    [attribute] = producer.attributes.values()
    is_plain = attribute.type is ir.AttributeType.TENSOR and not attribute.is_ref()  # the library's check is slow
    return attribute.value if is_plain else ir.convenience.get_const_tensor(value)


def copy_of(value: ir.Value) -> tuple[ir.Value, tuple[int, ...]]:
    """Returns what lies behind any Identity and Transpose. If it is a constant, the order of its axes comes too."""
    *copies, source = copied_from(value, COPYING_OPS)
    stored = constant_of(source)
    axes = plain = [] if stored is None else list(range(len(stored.shape)))
    for node in (copy.producer() for copy in reversed(copies) if plain):
        if node and op_of(node) == "Transpose":
            axes = [axes[axis] for axis in node.attributes.get_ints("perm", plain[::-1])]
    return source, tuple(axes)


def constant_behind(value: ir.Value | None) -> ir.TensorProtocol | None:
    """Returns the value's content if it is a constant or a copy of one, without reading it yet."""
    source, axes = copy_of(value) if value else (None, ())
    if (stored := constant_of(source)) is None or list(axes) == sorted(axes):
        return stored
    shape = ir.Shape([stored.shape.numpy()[axis] for axis in axes])
    return ir.LazyTensor(lambda: ir.Tensor(stored.numpy().transpose(axes)), stored.dtype, shape)


def stored_in(value: ir.Value) -> ir.TensorProtocol | None:
    """Returns the value's content if it is fixed, or the default of an input that has one."""
    return value.const_value if value.is_initializer() else constant_of(value)


def fill_of(node: ir.Node) -> ir.TensorProtocol:
    """Returns the one element that a ConstantOfShape repeats."""
    return node.attributes.get_tensor("value", ir.tensor([0.0], ir.DataType.FLOAT))


def measure(tensors: list[ir.TensorProtocol]) -> list[Extent]:
    """Returns the extents of numeric tensors, in one streamed and parallel pass."""
    jobs: list[tuple[int, Callable[[], Extent]]] = []
    pieces: list[list[Extent]] = []
    for index, tensor in enumerate(tensors):
        if type(tensor) is StreamedTensor:
            jobs += [(index, partial(_piece_extent, piece, tensor.dtype)) for piece in tensor.pieces()]
            pieces.append([])
        else:
            pieces.append([_extent(tensor.numpy())])
    for (index, _), found in zip(jobs, in_parallel(job for _, job in jobs), strict=True):
        pieces[index].append(found)
    return [each[0] if len(each) == 1 else _joined(each) for each in pieces]


def weights_fingerprint(models: Iterable[ir.Model]) -> str:
    """Returns a hash of the constants' values in the order in which the nodes read them, however they are stored."""
    graphs = (graph for model in models for graph in (model.graph, *(each.graph for each in model.functions.values())))
    reads: list[ir.Value] = []
    for graph in graphs:
        reads += [*(value for node in all_nodes(graph) for value in values_read(node)), *graph.outputs]
    found = {value: stored_in(value) for value in reads}
    tensors = {value: tensor for value, tensor in found.items() if tensor is not None}
    digests = dict(zip(tensors, in_parallel(partial(_digest, tensor) for tensor in tensors.values()), strict=True))
    return hashlib.sha256(b"".join(digests[value] for value in reads if value in digests)).hexdigest()


def _digest(tensor: ir.TensorProtocol) -> bytes:
    if tensor.dtype is ir.DataType.STRING:
        return hashlib.sha256(repr(tensor.numpy().tolist()).encode()).digest()
    digest = hashlib.sha256()
    for piece in streamed(tensor).pieces():
        digest.update(piece().data)
    return digest.digest()


def median_magnitude(tensor: ir.TensorProtocol) -> float:
    """Reads only its first elements, so that it is quick."""
    first = next(tensor.pieces())().view(tensor.dtype.numpy()) if type(tensor) is StreamedTensor else tensor.numpy()
    return float(np.median(np.abs(_some(first).astype(np.float64))))


def _some(array: NDArray[Any]) -> NDArray[Any]:
    return array.ravel()[:: array.size // _ENOUGH_FOR_AN_RMS * 2 + 1]  # an odd step does not stay in one column


def _joined(pieces: list[Extent]) -> Extent:
    lows, highs, sizes, _, are_finite = zip(*pieces, strict=True)
    rms = math.hypot(*(piece.rms * math.sqrt(piece.size / sum(sizes)) for piece in pieces))
    return Extent(min(lows), max(highs), sum(sizes), rms, all(are_finite))


def _piece_extent(piece: Callable[[], Bytes], dtype: ir.DataType) -> Extent:
    return _extent(piece().view(dtype.numpy()))


def _extent(array: NDArray[Any]) -> Extent:
    if not array.size:
        return Extent(0.0, 0.0, 0, 0.0)
    if array.itemsize < 4:  # NumPy compares 16-bit floats one at a time
        array = array.astype(np.float32)
    low, high = float(array.min()), float(array.max())
    if not (math.isfinite(low) and math.isfinite(high)):
        return _extent(array[np.isfinite(array)])._replace(size=array.size, is_finite=False)
    peak = max(-low, high)
    if low == high:
        return Extent(low, high, array.size, peak)
    some = _some(array) / peak
    return Extent(low, high, array.size, peak * math.sqrt(float(some @ some) / some.size))
