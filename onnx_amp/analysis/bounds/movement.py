"""Rules for operators that move or pick elements. They keep the channels apart wherever the shapes show how."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from onnx_amp.analysis.bounds.bound import (
    MOST_ELEMENTS,
    UNKNOWN,
    ZERO,
    Bound,
    Floats,
    are_alike,
    between,
    exactly,
    hull,
    stacked,
    with_rank,
)
from onnx_amp.analysis.bounds.call import BoundRule, Call
from onnx_amp.analysis.sizes import SymbolicShape, at_most, quotient
from onnx_amp.graph.ops import ops


def _reshape(call: Call) -> Bound:
    x, old, new = call.operand(0), call.shape(), call.result_shape()
    if old is None or new is None:
        return x.merged()
    if old == new:
        return x
    before = _common_prefix_length(old, new)
    after = _common_prefix_length(old[before:][::-1], new[before:][::-1])

    def move(array: Floats, how: Any) -> Floats:
        if array.size == 1:
            return array.reshape(())
        array = with_rank(array, len(old))
        outer, inner = array.shape[:before], array.shape[len(old) - after :]
        if array.size == math.prod(outer + inner):
            return array.reshape(*outer, *[1] * (len(new) - before - after), *inner)
        block = array.reshape(math.prod(outer), *array.shape[before : len(old) - after], math.prod(inner))
        block = _regrouped(block, old[before : len(old) - after], new[before : len(new) - after], how)
        return block.reshape(*outer, *block.shape[1:-1], *inner)

    ball, axis = x.ball, x.ball.axis if x.ball else None
    if ball and ball.head and axis == -1 and new[-1:] == (ball.head,) and quotient(old[-1], ball.head):
        # Each head becomes a row.
        return replace(x, ball=ball._replace(head=None)).rearranged(move, -1)
    if axis and -axis > after:
        axis = axis + len(old) - len(new) if axis + len(old) < before else None
    return x.rearranged(move, axis)


def _common_prefix_length(old: SymbolicShape, new: SymbolicShape) -> int:
    """Returns how many sizes the two shapes have in common at their start."""
    return next((n for n, (a, b) in enumerate(zip(old, new, strict=False)) if a != b), min(len(old), len(new)))


def _regrouped(block: Floats, old: SymbolicShape, new: SymbolicShape, how: Any) -> Floats:
    """Reshapes all but the first and last axes of `block`, which stand for a tensor's of sizes `old`, to `new`.

    In row-major order its entries repeat with some period, and each stands for a run of elements. With
    an entry for each of C channels, [B, C, H, W] has runs of H * W and a period of C * H * W. As [B, C, H * W] the last
    axis lies within a run, and the one before it covers the period.
    """
    first, last = block.shape[0], block.shape[-1]

    def merged() -> Floats:
        return np.reshape(how.reduce(block.reshape(first, -1, last), axis=1), (first, *[1] * len(new), last))

    varying = [axis for axis, size in enumerate(block.shape[1:-1]) if size > 1]
    fixed = [size for size in old[varying[0] :] if isinstance(size, int)] if varying else []
    if not varying or len(fixed) < len(old) - varying[0] or not all(fixed):
        return merged()
    spread = fixed[: varying[-1] - varying[0] + 1]
    run, sizes, within_a_run = math.prod(fixed[len(spread) :]), list(new), 0
    while sizes and isinstance(size := sizes[-1], int) and size and run % size == 0:
        run, within_a_run = run // size, within_a_run + 1
        sizes.pop()
    period, covering = math.prod(spread) * run, list[int]()
    while sizes and isinstance(size := sizes[-1], int) and math.prod(covering) % period:
        covering.insert(0, size)
        sizes.pop()
    count = math.prod(covering)
    if not count or first * max(period, count) * last > 4 * MOST_ELEMENTS:
        return merged()
    pattern = block.reshape(first, *block.shape[1 + varying[0] : 2 + varying[-1]], last)
    pattern = np.broadcast_to(pattern, (first, *spread, last)).reshape(first, -1, last).repeat(run, axis=1)
    # If the new axes do not hold a whole period, each entry stands for all that may fall on it.
    common = math.gcd(period, count)
    pattern = np.tile(how.reduce(pattern.reshape(first, -1, common, last), axis=1), (1, count // common, 1))
    return pattern.reshape(first, *[1] * len(sizes), *covering, *[1] * within_a_run, last)


def _transpose(call: Call) -> Bound:
    x, shape = call.operand(0), call.shape()
    order = list(call.setting("perm", range(len(shape or ()))[::-1]))
    if not order:
        return x.merged()
    rank = len(order)
    ball_axis = order.index(rank + x.ball.axis) - rank if x.ball else None
    return x.rearranged(lambda array, how: with_rank(array, rank).transpose(order), ball_axis)


def _taken(x: Bound, axis: int, part: slice | None) -> Bound:
    """Returns the bound of a slice along one axis, or with None of any elements along it.

    A slice keeps the ball, since a part of a row is no longer than the row.
    """
    if part is None:
        return x.merged([axis])

    def take(array: Floats, how: Any) -> Floats:
        if -axis > array.ndim or array.shape[axis] == 1:
            return array
        taken = array.take(range(array.shape[axis])[part], axis)
        return taken if taken.size else np.asarray(how.reduce(array, axis=axis, keepdims=True))

    head = x.ball.head if x.ball and x.ball.axis == axis else None
    cuts_a_head = head and (part.step not in (None, 1) or part.start < 0 or part.start % head)
    return x.rearranged(take, x.ball.axis if x.ball and not cuts_a_head else None)


def _slice(call: Call) -> Bound:
    x, shape, slices = call.operand(0), call.shape(), call.known.flow.shapes.slices(call.node)
    if shape is None or slices is None:
        return x.merged()
    for axis, part in slices.items():
        x = _taken(x, axis - len(shape), part)
    return x


def _split(call: Call) -> list[Bound]:
    x, axis, count = call.operand(0), call.axis(0), len(call.node.outputs)
    if axis is None:
        return [x.merged()] * count
    sizes = [shape[axis] for index in range(count) if (shape := call.result_shape(index))]
    if len(fixed := [size for size in sizes if isinstance(size, int)]) < count:
        return [x.merged([axis])] * count
    return [_taken(x, axis, slice(sum(fixed[:n]), sum(fixed[: n + 1]))) for n in range(count)]


def _gather(call: Call) -> Bound:
    x, axis, picked = call.operand(0), call.axis(0), call.shape(1)
    if axis is None or picked is None:
        return x.merged()
    indices = call.integers(1) or []
    x = _taken(x, axis, slice(indices[0], indices[0] + 1 or None) if len(indices) == 1 else None)

    def move(array: Floats, how: Any) -> Floats:
        if -axis > array.ndim:
            return array
        place = array.ndim + axis
        return array.reshape(*array.shape[:place], *[1] * len(picked), *array.shape[place + 1 :])

    return x.rearranged(move, x.ball.axis if x.ball and x.ball.axis > axis else None)


def _concat(call: Call) -> Bound:
    parts, axis = [call.operand(index) for index in range(len(call.node.inputs))], call.axis(0)
    if axis is None:
        return hull(*(part.merged() for part in parts))
    sizes = [at_most(call.size(index, axis)) for index in range(len(parts))]
    merged = stacked(axis, *(part.merged([axis]) for part in parts))
    if merged is UNKNOWN or merged.ball or not 0 < sum(sizes) * merged.low.size <= MOST_ELEMENTS:
        return merged
    shape = with_rank(merged.low, max(merged.low.ndim, -axis)).shape

    def joined(arrays: list[Floats]) -> Floats:
        shapes = [(*shape[:axis], int(size), *shape[axis:][1:]) for size in sizes]
        return np.concatenate([np.broadcast_to(*pair) for pair in zip(arrays, shapes, strict=True)], axis)

    def of(bounds: list[Bound]) -> Bound:
        return Bound(joined([each.low for each in bounds]), joined([each.high for each in bounds]))

    whole, balls = replace(of(parts), is_rounded=merged.is_rounded), [part.ball for part in parts if part.ball]
    if len(balls) < len(parts) or not are_alike(*balls) or (balls[0].axis, balls[0].order) != (axis, 2):
        return whole
    gain = np.sqrt(sum(ball.row_gain**2 for ball in balls))
    return replace(whole, ball=balls[0]._replace(gain=gain, offset=of([ball.offset for ball in balls])))


def _pad(call: Call) -> Bound:
    x, pads = call.operand(0).box, call.integers(1, "pads")
    fill = call.operand(2, exactly(call.setting("value", 0.0))).merged()
    if not pads or call.has(3):
        return hull(x.merged(), fill)
    rank = len(pads) // 2
    return hull(x.merged([axis - rank for axis in range(rank) if pads[axis] or pads[axis + rank]]), fill)


def _scatter(call: Call) -> Bound:
    if call.setting("reduction", "none") not in ("max", "min", "none"):
        return UNKNOWN
    return hull(call.operand(0).merged(), call.operand(2).merged())


def _dropout(call: Call) -> Bound:
    is_training = call.has(2) and ((mode := call.known.stored(call.value(2))) is None or mode.numpy().any())
    return UNKNOWN if is_training else call.operand(0)


def _top_k(call: Call) -> list[Bound]:
    """Bounds TopK's values and indices.

    It sorts each column apart, so a row of its result may hold the largest elements of many rows, and has no ball.
    """
    x, axis = call.operand(0).box, call.axis(-1)
    return [x.merged([axis] if axis else None), between(0, call.elements([axis] if axis else None))]


RULES: dict[str, BoundRule] = {
    **dict.fromkeys(ops("Flatten Reshape Squeeze Unsqueeze"), _reshape),
    **dict.fromkeys(
        ops("Compress DepthToSpace GatherElements GatherND ReverseSequence SpaceToDepth Tile"),
        lambda call: call.operand(0).merged(),
    ),
    **dict.fromkeys(ops("CenterCropPad Trilu"), lambda call: hull(call.operand(0).merged(), ZERO)),
    **dict.fromkeys(ops("Scatter ScatterElements ScatterND"), _scatter),
    "Concat": _concat,
    "Dropout": _dropout,
    "Expand": lambda call: call.broadcast(0),
    "Gather": _gather,
    "Identity": lambda call: call.operand(0),
    "OneHot": lambda call: call.operand(2).merged(),
    "Pad": _pad,
    "Slice": _slice,
    "Split": _split,
    "TopK": _top_k,
    "Transpose": _transpose,
}
