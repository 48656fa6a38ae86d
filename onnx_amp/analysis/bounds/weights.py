"""The sums over a layer's weights that bound its result. They are read a few rows at a time."""

import math
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnx_amp.analysis.bounds.bound import Floats
from onnx_amp.analysis.bounds.known import KnownBounds
from onnx_amp.graph.dtypes import is_float
from onnx_amp.graph.products import Product
from onnx_amp.graph.tensors import StreamedTensor

_BLOCK_ELEMENTS = 1 << 18  # A block of this size stays in the CPU's cache while it is used three times.
_SQUARINGS = 3
_GRAM_ERROR = 1.02
_SAFE_IN_FP32 = 1e-8, 1e8  # The squares of weights between these neither vanish nor overflow.


class StoredWeights(NamedTuple):
    """A stored tensor, seen as a matrix with a row for each index of its first axis."""

    tensor: ir.TensorProtocol
    peak: float
    is_transposed: bool
    """Whether the node reads the tensor through a Transpose."""


class WeightedSums(NamedTuple):
    """Sums over the inputs i of a layer with weights W. Each has an entry for each output j."""

    centre: Floats
    """The sum of centre[i] * W[i, j]."""
    offset: Floats
    """The sum of |centre[i] * W[i, j]|."""
    radius: Floats
    """The sum of radius[i] * |W[i, j]|."""
    length: Floats
    """The root of the sum of (gain[i] * W[i, j]) ** 2."""
    head_gains: Floats | None
    """For each head's run of outputs, the most that `gain * W` can lengthen a vector: its spectral norm."""


_Part = tuple[Floats, Floats | None]
"""The four sums over some of the weights, and each head's Gram matrix."""


def stored_weights(known: KnownBounds, product: Product) -> StoredWeights | None:
    """Returns the product's second operand, if that is an exact copy of finite floats that the model stores."""
    value, is_transposed = product.weight_source(lambda source: len(known.flow.shapes.certain(source) or ()) == 2)
    tensor = known.stored(value)
    if tensor is None or not is_float(value) or len(tensor.shape) < 2 or not tensor.size:
        return None
    extent = known.extent(value, tensor)
    return StoredWeights(tensor, extent.peak, is_transposed) if extent.is_finite else None


def weighted_sums(
    weights: StoredWeights, vectors: Floats, *, rows_are_inputs: bool, head: int | None = None
) -> WeightedSums:
    """Returns the sums over the weights, and with `head` the gain of each head of that many outputs.

    `vectors` is [groups, 3, inputs], and holds the input's centre, radius and gain. There may be several groups only if
    the rows of the weights are outputs.
    """
    dtype = np.float32 if _SAFE_IN_FP32[0] < weights.peak < _SAFE_IN_FP32[1] else np.float64
    scale = float(np.abs(vectors).max()) or 1.0
    centre, radius, gain = np.moveaxis(vectors / scale, 1, 0)
    factors = np.stack([centre, np.abs(centre), radius, gain], 1).astype(dtype)
    rows, width = _matrix_shape(weights.tensor)
    step = max(_BLOCK_ELEMENTS // width // (head or 1), 1) * (head or 1)

    def sum_block(start: int) -> _Part:
        stop = min(start + step, rows)
        block = _rows(weights.tensor, start, stop).astype(dtype, copy=False)
        if len(factors) > 1:
            return _sum_in_groups(factors[np.arange(start, stop) // (rows // len(factors))], block), None
        return _sum(factors[0, :, start:stop], block, head) if rows_are_inputs else _sum(factors[0], block.T, head)

    found = map(sum_block, range(0, rows, step))
    sums, grams = reduce(_added, found) if rows_are_inputs else _side_by_side(list(found))
    gains = None if grams is None else _spectral_norms(grams) * scale
    return WeightedSums(sums[0] * scale, sums[1] * scale, sums[2] * scale, np.sqrt(sums[3]) * scale, gains)


def _sum(factors: NDArray[Any], block: NDArray[Any], head: int | None) -> _Part:
    """Returns the sums over one block of the weights, which is laid out as [inputs, outputs]."""
    sums, grams = np.zeros((4, block.shape[1])), None
    magnitudes = np.abs(block)
    if factors[0].any():
        sums[0], sums[1] = factors[0] @ block, factors[1] @ magnitudes
    sums[2] = factors[2] @ magnitudes
    if factors[3].any():
        sums[3] = np.square(factors[3]) @ np.square(magnitudes, out=magnitudes)
    if head:
        heads = np.multiply(block, factors[3, :, None], out=magnitudes).reshape(len(block), -1, head)
        grams = (heads.transpose(1, 2, 0) @ heads.transpose(1, 0, 2)).astype(np.float64)
    return sums, grams


def _sum_in_groups(factors: NDArray[Any], block: NDArray[Any]) -> Floats:
    """Returns the sums over a block of a grouped convolution's weights, where each row has factors of its own."""
    terms = factors * np.stack([block, np.abs(block), np.abs(block), block], 1)
    terms[:, 3] **= 2
    return np.asarray(terms.sum(-1, dtype=np.float64).T)


def _added(first: _Part, second: _Part) -> _Part:
    return first[0] + second[0], None if first[1] is None or second[1] is None else first[1] + second[1]


def _side_by_side(parts: list[_Part]) -> _Part:
    grams = [gram for _, gram in parts if gram is not None]
    return np.hstack([sums for sums, _ in parts]), np.concatenate(grams) if grams else None


def _spectral_norms(grams: Floats) -> Floats:
    """Returns an upper bound on the spectral norm of each matrix, given its Gram matrix.

    No eigenvalue is above the Frobenius norm, which each squaring brings closer to the largest one.
    """
    sizes = np.maximum(np.linalg.norm(grams, axis=(1, 2)), 1e-300)
    power = (grams / sizes[:, None, None]).astype(np.float32)
    for _ in range(_SQUARINGS):
        power = power @ power
    shares = np.linalg.norm(power, axis=(1, 2)) ** (0.5**_SQUARINGS)
    return np.asarray(np.sqrt(sizes * shares) * _GRAM_ERROR)


def _matrix_shape(tensor: ir.TensorProtocol) -> tuple[int, int]:
    rows, *rest = tensor.shape.numpy()
    return rows, math.prod(rest)


def _rows(tensor: ir.TensorProtocol, start: int, stop: int) -> NDArray[Any]:
    rows, width = _matrix_shape(tensor)
    if not isinstance(tensor, StreamedTensor):
        return np.reshape(tensor.numpy(), (rows, width))[start:stop]
    row_bytes = tensor.nbytes // rows
    return tensor.read(start * row_bytes, stop * row_bytes).view(tensor.dtype.numpy()).reshape(-1, width)
