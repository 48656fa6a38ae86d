"""The bound of a tensor, which holds for every input, and the arithmetic on bounds."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from onnx_amp.options.choices import Precision

Floats = NDArray[np.float64]
Rearrange = Callable[[Floats, Any], Floats]
"""A function that moves an array's elements.

Where several become one, it merges them with the ufunc that it is given.
"""

MOST_ELEMENTS = 1 << 14
"""The most elements that an array in a bound may have, unless they all lie along one axis."""
LARGEST_SIZE = 2.0**62
"""The bound on a size about which nothing is known."""
LONGEST_ROW = 2**20
"""The assumed limit on a dynamic axis that a Softmax or a norm runs along. Beyond it, FP32 sums lose terms."""
LONGEST_FP16_ROW = 2**15
"""The assumed limit on a dynamic axis under an FP16 Softmax, whose sum may be as large as the row is long."""
_FP32_STEPS = 8  # Kernels are not correctly rounded, so an FP32 result may be this many steps off.
_NEARLY_INFINITE = 3e38


class Ball(NamedTuple):
    """Says that each row along `axis` is `offset + gain * z`, for some vector z whose length is at most 1.

    That says far more than intervals can: the channels cannot all be large at once.
    """

    axis: int
    """The axis of the rows, counted from the last, which is -1."""
    order: int
    """The order of the norm that measures z's length: 2 after a normalisation, and 1 for probabilities."""
    gain: Floats
    offset: "Bound"
    head: int | None = None
    """The size of an attention head, if the ball holds for each run of that many elements and not for the whole row."""

    @property
    def row_gain(self) -> Floats:
        """Returns the largest gain in each row."""
        return np.asarray(self.gain.max(self.axis, keepdims=True)) if -self.axis <= self.gain.ndim else self.gain


@dataclass(frozen=True)
class Bound:
    """Says that every element of a tensor lies from `low` to `high`. An infinite end is one that is not known.

    The two arrays have one shape, which broadcasts to the tensor's. So they have an entry for each channel, or for each
    head and channel, and only one along an axis that they do not tell apart.
    """

    low: Floats
    high: Floats
    ball: Ball | None = None
    finite: "Bound | None" = None
    """If a constant has put -inf in the tensor, as a mask does, this is the bound of the other elements."""
    is_rounded: bool = False
    """Whether the bound has room for rounding to 16 bits already."""

    @cached_property
    def magnitude(self) -> Floats:
        """Returns the largest absolute value that each entry allows."""
        return np.asarray(np.maximum(-self.low, self.high))

    @cached_property
    def peak(self) -> float:
        return float(self.magnitude.max(initial=0))

    @property
    def ends(self) -> tuple[float, float]:
        """Returns the least and the greatest value that any element may have."""
        return float(self.low.min()), float(self.high.max())

    @property
    def box(self) -> "Bound":
        """Returns the bound without its ball, and so with its intervals alone."""
        return self if self.ball is None else replace(self, ball=None)

    def rearranged(self, move: Rearrange, ball_axis: int | None = None) -> "Bound":
        """Returns the bound of the tensor after its elements have been moved.

        If the ball's rows stay whole, `ball_axis` is the axis along which they then lie. Without it, the ball is
        dropped.
        """
        if self is UNKNOWN or self is ZERO:
            return self
        ball = self.ball
        if self.low.ndim == 0 and ball is None and self.finite is None:  # One interval covers all elements.
            return self
        if ball and ball_axis:
            ball = ball._replace(axis=ball_axis, gain=move(ball.gain, np.maximum), offset=ball.offset.rearranged(move))
        low, high = move(self.low, np.minimum), move(self.high, np.maximum)
        return Bound(low, high, ball if ball_axis else None, is_rounded=self.is_rounded)

    def merged(self, axes: Collection[int] | None = None) -> "Bound":
        """Returns a bound that does not tell elements apart along these axes, or by default along any.

        The axes count from the last.
        """

        def merge(array: Floats, how: Any) -> Floats:
            if axes is None:
                return np.asarray(how.reduce(array, axis=None))
            varying = tuple(axis for axis in axes if -axis <= array.ndim and array.shape[axis] > 1)
            return how.reduce(array, axis=varying, keepdims=True) if varying else array

        keeps_rows = self.ball and axes is not None and self.ball.axis not in axes
        return self.rearranged(merge, self.ball.axis if self.ball and keeps_rows else None)

    def by_channel(self, axis: int) -> "Bound":
        """Returns the bound with vectors for its arrays.

        They have an entry for each index along `axis`, or one for all.
        """

        def flatten(array: Floats, how: Any) -> Floats:
            if -axis > array.ndim:
                return np.reshape(how.reduce(array, axis=None), 1)
            if array.size == array.shape[axis]:
                return array.ravel()
            return np.asarray(how.reduce(np.moveaxis(array, axis, -1).reshape(-1, array.shape[axis])))

        return self.rearranged(flatten, -1 if self.ball and self.ball.axis == axis else None)

    def along_channels(self, space: int) -> "Bound":
        """Lays an entry for each channel along an image's channel axis, which has `space` axes after it."""
        return self.rearranged(lambda array, how: array.reshape(-1, *[1] * space))

    def holds(self, other: "Bound") -> bool:
        """Returns whether every tensor within the `other` bound is sure to be within this one."""
        outer, inner = self.ball, other.ball
        if outer and not (
            inner and are_alike(outer, inner) and (inner.gain <= outer.gain).all() and outer.offset.holds(inner.offset)
        ):
            return False
        return bool((self.low <= other.low).all() and (other.high <= self.high).all())


def with_rank(array: Floats, rank: int) -> Floats:
    """Returns the array with axes of size 1 in front, as broadcasting to this rank adds them."""
    return np.reshape(array, (1,) * (rank - np.ndim(array)) + np.shape(array))


def between(low: ArrayLike, high: ArrayLike) -> Bound:
    """Returns the bound with these ends. A NaN, such as infinity minus infinity gives, is an end that is not known."""
    lows, highs = np.fmax(low, -np.inf, dtype=np.float64), np.fmin(high, np.inf, dtype=np.float64)
    if lows.shape != highs.shape:
        lows, highs = np.broadcast_arrays(lows, highs)
    return Bound(np.asarray(lows), np.asarray(highs))


def exactly(value: ArrayLike) -> Bound:
    return between(value, value)


def plus_or_minus(magnitude: ArrayLike) -> Bound:
    return between(np.negative(magnitude), magnitude)


UNKNOWN = replace(plus_or_minus(math.inf), is_rounded=True)
ZERO = replace(exactly(0.0), is_rounded=True)
FRACTION = replace(between(0.0, 1.0), is_rounded=True)


def in_ball(axis: int, order: int, radius: float) -> Bound:
    """Returns the bound of a tensor whose rows along `axis` are at most `radius` long, in the norm of this order."""
    return replace(plus_or_minus(radius), ball=Ball(axis, order, np.asarray(radius, np.float64), ZERO))


def hull(*bounds: Bound) -> Bound:
    """Returns the narrowest intervals that hold each of the bounds."""
    if any(bound is UNKNOWN for bound in bounds):
        return UNKNOWN
    low, high = reduce(np.minimum, (b.low for b in bounds)), reduce(np.maximum, (b.high for b in bounds))
    return Bound(np.asarray(low), np.asarray(high), is_rounded=all(bound.is_rounded for bound in bounds))


def stacked(axis: int | None, *bounds: Bound) -> Bound:
    """Returns a bound for a tensor that is put together from others, which keeps their balls where it can.

    The parts lie side by side along `axis`, or with None take turns. A ball is kept only if each row comes whole from
    one part.
    """
    whole, balls = hull(*bounds), [bound.ball for bound in bounds if bound.ball]
    zeros = [bound for bound in bounds if bound is ZERO]
    if not balls or len(balls) + len(zeros) < len(bounds) or not are_alike(*balls) or balls[0].axis == axis:
        return whole
    gain, offset = reduce(np.maximum, (ball.gain for ball in balls)), hull(*(ball.offset for ball in balls), *zeros)
    return replace(whole, ball=balls[0]._replace(gain=gain, offset=offset))


def widened(bound: Bound, factor: float) -> Bound:
    """Returns the bound widened away from zero by a factor. It then holds zero too."""
    if bound is UNKNOWN:
        return bound
    ball = bound.ball and bound.ball._replace(gain=bound.ball.gain * factor, offset=widened(bound.ball.offset, factor))
    return replace(between(np.minimum(bound.low, 0) * factor, np.maximum(bound.high, 0) * factor), ball=ball)


def clipped(bound: Bound, low: ArrayLike = -math.inf, high: ArrayLike = math.inf) -> Bound:
    """Returns the bound narrowed to limits that are known in another way."""
    narrower = between(np.maximum(bound.low, low), np.minimum(bound.high, high))
    return replace(bound, low=narrower.low, high=narrower.high)


def add(first: Bound, second: Bound) -> Bound:
    if first is UNKNOWN or second is UNKNOWN:
        return UNKNOWN
    total = between(first.low + second.low, first.high + second.high)
    if first.ball and second.ball and are_alike(first.ball, second.ball):
        gain, offset = first.ball.row_gain + second.ball.row_gain, add(first.ball.offset, second.ball.offset)
        return replace(total, ball=first.ball._replace(gain=gain, offset=offset))
    for ball, other in (first.ball, second), (second.ball, first):
        if ball:
            return replace(total, ball=ball._replace(offset=add(ball.offset, other.box)))
    return total


def are_alike(*balls: Ball) -> bool:
    """Returns whether the balls are about the same whole rows, and use the same norm."""
    return len({(ball.axis, ball.order) for ball in balls}) == 1 and not any(ball.head for ball in balls)


def negate(bound: Bound) -> Bound:
    if bound is UNKNOWN:
        return bound
    ball = bound.ball and bound.ball._replace(offset=negate(bound.ball.offset))
    return Bound(-bound.high, -bound.low, ball, is_rounded=bound.is_rounded)


def multiply(first: Bound, second: Bound) -> Bound:
    if first is UNKNOWN or second is UNKNOWN:
        return UNKNOWN
    corners = [times(a, b) for a in (first.low, first.high) for b in (second.low, second.high)]
    result = between(reduce(np.minimum, corners), reduce(np.maximum, corners))
    if second.ball and not first.ball:
        first, second = second, first
    if (ball := first.ball) is None:
        return result
    offset = ZERO if ball.offset is ZERO else multiply(ball.offset, second.box)
    return replace(result, ball=ball._replace(gain=times(ball.gain, second.magnitude), offset=offset))


def times(first: ArrayLike, second: ArrayLike) -> Floats:
    """Multiplies two arrays of ends. Zero times an end that is not known is zero, and not NaN."""
    result = np.multiply(first, second, dtype=np.float64)
    return np.where(np.isnan(result), 0.0, result)


def image_under(bound: Bound, function: Callable[[Floats], Floats], *turns: float) -> Bound:
    """Returns the bound after a function that only rises or only falls, apart from a turn at each of `turns`."""
    points = [bound.low, bound.high, *(np.clip(turn, bound.low, bound.high) for turn in turns)]
    values = [function(point) for point in points]
    return between(reduce(np.minimum, values), reduce(np.maximum, values))


def error_share(precision: Precision) -> float:
    """Returns how far one operator's result may be from the true one, as a share of it."""
    return precision.step * (_FP32_STEPS if precision is Precision.FP32 else 1)


def rounded(bound: Bound, precision: Precision, row_length: float = math.inf) -> Bound:
    """Returns the bound with room for one operator's rounding error.

    Rounding never changes a sign, and may turn a subnormal number into zero. `row_length` is the number of elements in
    each of the ball's rows.
    """
    if bound.is_rounded:
        return bound
    share, smallest = error_share(precision), precision.smallest
    ball = bound.ball
    if ball and ball.offset is ZERO and ball.order == 1:
        # A subnormal number at most doubles when it is rounded, however many of them there are.
        most = float(ball.gain.max())
        elements = LONGEST_ROW if math.isinf(row_length) else row_length
        ball = ball._replace(gain=np.asarray(most * (1 + share) + min(most, elements * smallest)))
    elif ball:
        offset = add(ball.offset, plus_or_minus(share * ball.offset.magnitude + smallest))
        ball = ball._replace(gain=ball.gain * (1 + share), offset=offset)
    finite = bound.finite and rounded(bound.finite, precision)
    # Whatever is subnormal may become zero, or the next number up. Past the largest FP32 number lies infinity.
    low, high, least = bound.low, bound.high, precision.smallest_normal
    low, high = low - (np.abs(low) * share + least), high + (np.abs(high) * share + least)
    if bound.peak > _NEARLY_INFINITE:
        low, high = np.where(low > -_NEARLY_INFINITE, low, -np.inf), np.where(high < _NEARLY_INFINITE, high, np.inf)
    if bound.low.max() >= 0 or bound.high.min() <= 0:
        low = np.where(bound.low >= 0, np.maximum(low, 0), low)
        high = np.where(bound.high <= 0, np.minimum(high, 0), high)
    return Bound(np.asarray(low), np.asarray(high), ball, finite, precision is not Precision.FP32)


def summing_error(terms: float, precision: Precision) -> float:
    """Returns how far any partial sum may be from the true one, as a share of the sum of the terms' magnitudes.

    A 16-bit accumulator is rounded every 16 terms, as in a tensor core. No addition errs by more than its term.
    """
    roundings = 16 + (terms if precision is Precision.FP32 else terms / 16)
    return math.expm1(min(roundings * precision.step / 2, math.log(2))) + error_share(precision)


def compact(bound: Bound) -> Bound:
    """Merges axes until the arrays are small. Channels come second in an image, and last in anything else."""
    rank = bound.low.ndim
    for axis in [*range(-1, 1 - rank, -1), -rank] if rank >= 4 else range(-rank, -1):
        if bound.low.size <= max(MOST_ELEMENTS, *bound.low.shape):
            break
        bound = bound.merged([axis])
    return bound
