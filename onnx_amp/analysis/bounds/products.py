"""Rules for the operators that multiply and accumulate.

After a norm, with x = gain * z and z at most 1 long, channel j of `x @ W` is at most the length of gain * W[:, j].
That is Cauchy and Schwarz's inequality, and it holds for the sum of the terms' magnitudes, so for every partial sum.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from string import ascii_letters
from typing import NamedTuple

import numpy as np

from onnx_amp.analysis.bounds.bound import (
    LONGEST_FP16_ROW,
    UNKNOWN,
    ZERO,
    Ball,
    Bound,
    Floats,
    add,
    between,
    error_share,
    exactly,
    hull,
    multiply,
    plus_or_minus,
    summing_error,
    times,
    with_rank,
)
from onnx_amp.analysis.bounds.call import BoundRule, Call
from onnx_amp.analysis.bounds.weights import StoredWeights, stored_weights, weighted_sums
from onnx_amp.analysis.sizes import Size, at_most
from onnx_amp.graph.ops import RECURRENT_OPS, ops
from onnx_amp.graph.products import Product
from onnx_amp.options.choices import Precision

_BEFORE_THE_HEADS = ops("Add Cast Div Mul Reshape Slice Split")
_STEPS_TO_THE_HEADS = 4
_WIDEST_HEAD = 256
_OWN_ERROR = 1e-3  # This share covers the error of the sums over the weights, which are made in FP32.


class _Sum(NamedTuple):
    """A sum of products, as exact arithmetic would give it."""

    bound: Bound
    magnitude: Floats
    """The most that the absolute values of its terms add up to."""
    terms: float
    """The most terms that it has."""


def _underflow(call: Call, peak: float) -> float:
    """Returns the most that an element loses among the subnormal numbers, even if the product is rescaled.

    A rescaled tensor's peak is never taken below `faintest_peak`, and the proof checks that.
    """
    smallest = call.precision.smallest
    return max(smallest, peak * smallest / call.precision.faintest_peak / 2)


def holds_probabilities(bound: Bound) -> bool:
    """Returns whether the bound is that of a Softmax's result.

    Such a bound has no room for rescaling. Probabilities never need that, and the room would double their sum.
    """
    return bound.ball is not None and bound.ball.order == 1


def _product_bound(call: Call, total: _Sum | None, bias: Bound = ZERO, alpha: float = 1.0) -> Bound:
    """Bounds `alpha * total + bias`, with the errors of its operands and of its accumulator.

    None is an unbounded total.
    """
    if total is None or bias is UNKNOWN:
        call.sums_up_to(math.inf)
        return UNKNOWN
    magnitude = total.magnitude * max(abs(alpha), 1) + bias.magnitude
    share = summing_error(total.terms, call.precision) + 2 * error_share(call.precision)
    error = magnitude * share + _underflow(call, float(magnitude.max()))
    call.sums_up_to(float((magnitude + error).max()))
    scaled = total.bound if alpha == 1 else multiply(total.bound, exactly(alpha))
    return add(scaled, add(bias, plus_or_minus(error)))


def _by_weights(call: Call, x: Bound, weights: StoredWeights, *, rows_are_inputs: bool, groups: int = 1) -> _Sum | None:
    """Bounds the product of `x` and stored weights, or returns None if `x` has no bound.

    `x` has an entry for each channel, or one for all. A convolution reads each channel at several taps.
    """
    if not x.peak <= Precision.FP32.largest:
        return None
    shape = weights.tensor.shape.numpy()
    channels, taps = (shape[0], 1) if rows_are_inputs else (shape[1] * groups, math.prod(shape[2:]))
    ball = x.ball if x.ball and x.ball.order == 2 and not x.ball.head and taps == 1 else None
    box, gain = (ball.offset, ball.gain) if ball else (x, np.zeros(1))
    radius = (box.high - box.low) / 2 + _underflow(call, x.peak)
    vectors = np.stack([np.broadcast_to(each, channels) for each in ((box.low + box.high) / 2, radius, gain)])
    vectors = vectors.reshape(3, groups, -1).repeat(taps, axis=2).swapaxes(0, 1)
    lost = _underflow(call, weights.peak) + weights.peak * Precision.FP32.step
    terms, total = channels // groups * taps, float(np.abs(vectors).sum(axis=(1, 2)).max())
    # A language model's largest layer is its last. That is not read, if its largest weight shows that it fits.
    if not call.node.outputs[0].uses() and ball and groups == 1:
        sum_of_inputs = np.abs(vectors[0, :2]).sum() + math.sqrt(terms) * np.linalg.norm(vectors[0, 2])
        coarse = np.asarray((weights.peak + lost) * sum_of_inputs)
        if coarse < call.precision.largest / 4:
            return _Sum(plus_or_minus(coarse), coarse, terms)
    head = _head_size(call, shape[rows_are_inputs]) if ball and call.op in ("Gemm", "MatMul") else None
    sums = weighted_sums(weights, vectors, rows_are_inputs=rows_are_inputs, head=head)
    magnitude = sums.offset + sums.radius + sums.length
    error = magnitude * _OWN_ERROR + lost * total
    offset = between(sums.centre - sums.radius - error, sums.centre + sums.radius + error)
    heads = Ball(-1, 2, sums.head_gains.repeat(head), offset, head) if head and sums.head_gains is not None else None
    return _Sum(replace(add(offset, plus_or_minus(sums.length)), ball=heads), magnitude + error, terms)


def _head_size(call: Call, channels: int) -> int | None:
    """Returns the size of the attention heads that the result is soon split into, if any.

    Their lengths bound Q @ K far better than intervals do.
    """
    flow, nodes = call.known.flow, [call.node]
    for _ in range(_STEPS_TO_THE_HEADS):
        nodes = [each for node in nodes for each in flow.consumers(node) if flow.op[each] in _BEFORE_THE_HEADS]
        for node in (node for node in nodes if flow.op[node] == "Reshape"):
            old, new = (flow.shapes.certain(value) or (0,) for value in (node.inputs[0], node.outputs[0]))
            size = new[-1]
            if isinstance(size, int) and size != old[-1] and 1 < size <= _WIDEST_HEAD and not channels % size:
                return size
    return None


def _contracted(call: Call, first: str, second: str, result: str) -> _Sum | None:
    """Bounds a product of two operands, with a letter for each axis as in an Einsum."""
    operands = [(call.operand(0), first), (call.operand(1), second)]
    summed = sorted({*first, *second} - {*result})
    sizes = {letter: _common_size(call, letter, first, second) for letter in summed}
    terms = math.prod(at_most(size) for size in sizes.values())
    if any(bound is UNKNOWN for bound, _ in operands) or math.isnan(terms):
        return None
    lost = [0.0 if holds_probabilities(bound) else _underflow(call, bound.peak) for bound, _ in operands]
    arrays = [
        with_rank(bound.magnitude + extra, len(letters)) for (bound, letters), extra in zip(operands, lost, strict=True)
    ]
    spanned = {*_varying(arrays[0], first), *_varying(arrays[1], second)}
    equation = f"{first},{second}->{result}"
    repeats = math.prod(at_most(sizes[letter]) for letter in summed if letter not in spanned)
    magnitude = np.einsum(equation, *arrays) * repeats
    if len(summed) == 1 and sizes[summed[0]] is not None and summed[0] in first and summed[0] in second:
        axes = [letters.index(summed[0]) - len(letters) for _, letters in operands]
        for orders in (1, math.inf), (math.inf, 1), (2, 2):  # Each pair gives a bound, by Hölder's inequality.
            lengths = [
                with_rank(_row_length(bound, axis, order, terms, extra), len(letters))
                for (bound, letters), axis, order, extra in zip(operands, axes, orders, lost, strict=True)
            ]
            magnitude = np.fmin(magnitude, np.einsum(equation, *lengths))
    magnitude = np.fmin(magnitude, np.inf)
    is_positive = all(bound.ends[0] >= 0 for bound, _ in operands)
    return _Sum(between(0, magnitude) if is_positive else plus_or_minus(magnitude), magnitude, terms)


def _common_size(call: Call, letter: str, *operands: str) -> Size | None:
    """Returns the size of a letter's axis in the operands.

    It is None if their sizes may differ, as an Einsum allows when one is 1.
    """
    sizes = [
        call.size(n, letters.index(letter) - len(letters)) for n, letters in enumerate(operands) if letter in letters
    ]
    fixed = [size for size in sizes if isinstance(size, int)]
    if call.op != "Einsum":
        return fixed[0] if fixed else sizes[0] or sizes[1]
    return sizes[0] if len(set(sizes)) == 1 else None


def _varying(array: Floats, letters: str) -> list[str]:
    return [letter for letter, size in zip(letters, array.shape, strict=True) if size > 1]


def _row_length(bound: Bound, axis: int, order: float, size: float, lost: float) -> Floats:
    """Returns the largest norm of a row of `size` elements along `axis`.

    Each element may gain `lost` by underflow, but never more than doubles.
    """

    def of_box(magnitude: Floats) -> Floats:
        if -axis <= magnitude.ndim and magnitude.shape[axis] > 1:
            return np.asarray(np.linalg.norm(magnitude, order, axis, keepdims=True))
        return times(magnitude, size ** (1 / order))

    length = of_box(bound.magnitude)
    if (ball := bound.ball) and ball.axis == axis and ball.order <= order and not ball.head:
        length = np.minimum(length, ball.row_gain + of_box(ball.offset.magnitude))
    return np.asarray(length + np.minimum(length, times(lost, size ** (1 / order))))


def _matmul(call: Call) -> Bound:
    x = call.operand(0)
    if math.isinf(x.peak):
        return _product_bound(call, None)
    if (weights := stored_weights(call.known, Product(call.node))) and len(weights.tensor.shape) == 2:
        return _product_bound(
            call, _by_weights(call, x.by_channel(-1), weights, rows_are_inputs=not weights.is_transposed)
        )
    ranks = [len(call.shape(index) or ()) for index in (0, 1)]
    if not all(ranks) or max(ranks) > 20:
        return _product_bound(call, None)
    batch = ascii_letters[3 : 1 + max(ranks)]
    first, second = (
        batch[len(batch) + 2 - rank :] + own if rank > 1 else "c" for rank, own in zip(ranks, ("ac", "cb"), strict=True)
    )
    return _product_bound(call, _contracted(call, first, second, batch + "a" * (ranks[0] > 1) + "b" * (ranks[1] > 1)))


def _gemm(call: Call) -> Bound:
    x, product = call.operand(0), Product(call.node)
    if math.isinf(x.peak):
        return _product_bound(call, None)
    [(across, down)] = product.summed_axes
    if weights := stored_weights(call.known, product):
        rows_are_inputs = (down == -2) != weights.is_transposed
        total = _by_weights(call, x.by_channel(across), weights, rows_are_inputs=rows_are_inputs)
    else:
        total = _contracted(call, "ac" if across == -1 else "ca", "cb" if down == -2 else "bc", "ab")
    bias = multiply(call.operand(2, ZERO).box, exactly(product.beta))
    return _product_bound(call, total, bias, product.alpha)


def _einsum(call: Call) -> Bound:
    ranks = [len(shape) for index in range(len(call.node.inputs)) if (shape := call.shape(index)) is not None]
    if len(ranks) != 2 or (letters := Product(call.node).letters(ranks)) is None:
        return _product_bound(call, None)
    if any(len(set(term)) < len(term) for term in letters):  # A repeated letter takes a diagonal.
        return _product_bound(call, None)
    first, second, result = letters
    for index, (own, other) in enumerate([(first, second), (second, first)]):
        # A kernel may sum an operand first, along the axes that the other lacks or is broadcast along.
        alone = [
            axis
            for axis, letter in enumerate(own)
            if letter not in result and (letter not in other or call.size(1 - index, other.index(letter)) == 1)
        ]
        if alone:
            count = math.prod(at_most(call.size(index, axis)) for axis in alone)
            call.sums_up_to(call.operand(index).peak * count * (1 + summing_error(count, call.precision)))
    return _product_bound(call, _contracted(call, first, second, result))


def _convolution(call: Call) -> Bound:
    x, kernel = call.operand(0), call.shape(1)
    if math.isinf(x.peak) or kernel is None:
        return _product_bound(call, None)
    space, groups = len(kernel) - 2, Product(call.node).groups
    x, weights = x.by_channel(-1 - space), stored_weights(call.known, Product(call.node))
    if call.op == "ConvTranspose" or call.is_padded:
        x = hull(x, ZERO)
    if weights and call.op == "Conv":
        total = _by_weights(call, x, weights, rows_are_inputs=False, groups=groups)
    elif weights:
        total = _over_taps(_by_weights(call, x, weights, rows_are_inputs=True), weights.tensor.shape.numpy(), groups)
    else:
        terms = math.prod(map(at_most, (*kernel[2:], kernel[call.op == "Conv"])))
        first, second = (peak + _underflow(call, peak) for peak in (x.peak, call.operand(1).peak))
        total = _Sum(plus_or_minus(first * second * terms), np.fmin(first * second * terms, np.inf), terms)
    return _product_bound(call, total, call.operand(2, ZERO).box).along_channels(space)


def _over_taps(total: _Sum | None, kernel: Sequence[int], groups: int) -> _Sum | None:
    """Turns the sums for each tap of a ConvTranspose into sums for each output channel.

    Each of its results sums only some of the taps, and only the rows of its own group.
    """
    if total is None:
        return None

    def summed(array: Floats) -> Floats:
        return np.tile(array.reshape(kernel[1], -1).sum(1), groups)

    bound = between(summed(np.minimum(total.bound.low, 0)), summed(np.maximum(total.bound.high, 0)))
    return _Sum(bound, summed(total.magnitude), total.terms * math.prod(kernel[2:]))


def _attention(call: Call) -> Bound:
    """Bounds Attention, whose result is a weighted mean of its values. With a past, it has no bound."""
    if any(map(call.has, (4, 5))):
        return _product_bound(call, None)
    queries, keys, values = (call.operand(index) for index in range(3))
    # A kernel may scale the queries, the keys or their product, and may divide that by a cap before the Tanh.
    gain = max(abs(call.setting("scale", 1.0)), 1) / min(abs(call.setting("softcap", 0.0)) or 1, 1)
    scores = float(times(queries.peak * keys.peak, call.elements([-1])))
    mask = call.operand(3, ZERO)
    call.sums_up_to(2 * gain * max(scores, queries.peak, keys.peak) + (mask.finite or mask).peak)
    if call.precision is Precision.FP16:  # Its Softmax adds up to 1 for each key.
        call.sums_up_to(call.row_length([-2], LONGEST_FP16_ROW, 1))
    mean = np.asarray(2 * (1 + error_share(call.precision)) * values.peak)
    return _product_bound(call, _Sum(plus_or_minus(mean), mean, at_most(call.size(2, -2))))


def _recurrent(call: Call) -> list[Bound]:
    """Bounds the hidden state of a recurrent operator, which Tanh and Sigmoid limit.

    The sums inside are not bounded.
    """
    call.sums_up_to(math.inf)
    if call.setting("activations") is not None:
        return [UNKNOWN]
    state = plus_or_minus(2 * max(1.0, call.operand(5, ZERO).peak))
    return [state, state] if call.op != "GRU" or call.precision is Precision.FP32 else [UNKNOWN]


RULES: dict[str, BoundRule] = {
    **dict.fromkeys(RECURRENT_OPS, _recurrent),
    "Attention": _attention,
    "Conv": _convolution,
    "ConvTranspose": _convolution,
    "Einsum": _einsum,
    "Gemm": _gemm,
    "MatMul": _matmul,
}
