"""Measures the distance between two tensors as relative L2, over the elements that carry a value."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

_FILL_GAP, _ADDED_GAP = 8.0, 64.0  # A mask stands this far above every real value, as a fill and when added to scores.
_LEAST_ADDED = 900.0  # A mask of -1,000 may have a score on top.
_SURELY_A_MASK = 1e8
_LEAST_SIGNAL = 2.0**-10  # Where the other values are below this, the large ones are the signal.
_SAME_MASK = 2.0**-7  # BF16 rounds a mask by this share at most.
_MOST_MASKS = 3


@dataclass(frozen=True)
class ComparableValues:
    """Holds two tensors of one shape, with zeros in both wherever either is not finite or both are masked."""

    reference: NDArray[Any]
    candidate: NDArray[Any]
    excluded: NDArray[np.bool_] | None = None
    """Marks where those zeros are. It is None when there are none."""
    masked: NDArray[np.bool_] | None = None
    """Marks those of the excluded elements that are masks."""
    new_nans: int = 0
    new_infinities: int = 0
    lost_infinities: int = 0
    reference_nans: int = 0

    @property
    def elements(self) -> int:
        """Returns the number of elements that carry a value."""
        return self.reference.size - (0 if self.excluded is None else int(np.count_nonzero(self.excluded)))

    @property
    def is_broken(self) -> bool:
        return bool(self.new_nans or self.new_infinities or self.lost_infinities)

    @property
    def drift(self) -> float:
        if self.is_broken:
            return math.inf
        reference = self.reference.astype(np.float64, copy=False)
        return relative_l2(squares(self.candidate - reference), squares(reference), reference.size)


def compared(reference: NDArray[Any], candidate: NDArray[Any], *, is_inner: bool = False) -> ComparableValues:
    """Returns both tensors with the elements that carry no value set aside, and counts new NaNs and infinities.

    `is_inner` is for a tensor inside a graph, where a mask has done its work at any large negative value, -inf
    included.
    """
    if not reference.size:
        return ComparableValues(reference, candidate)
    low, high = float(reference.min()), float(reference.max())
    is_finite = math.isfinite(low + high + float(candidate.min()) + float(candidate.max()))
    if is_finite and not _may_be_mask(low if -low > high else high):
        return ComparableValues(reference, candidate)
    with np.errstate(all="ignore"):
        masked = find_mask_values(reference) & np.isclose(candidate, reference, rtol=_SAME_MASK, atol=0)
        if is_inner:
            masked |= (reference < -_SURELY_A_MASK) & (candidate < -_LEAST_ADDED)
    unknown = np.isnan(reference)
    excluded = masked | ~np.isfinite(reference) | ~np.isfinite(candidate)
    return ComparableValues(
        np.where(excluded, 0, reference),
        np.where(excluded, 0, candidate),
        excluded if excluded.any() else None,
        masked if masked.any() else None,
        new_nans=int((np.isnan(candidate) & ~unknown).sum()),
        new_infinities=int((np.isinf(candidate) & (candidate != reference) & ~unknown & ~masked).sum()),
        lost_infinities=int((np.isinf(reference) & np.isfinite(candidate) & ~masked).sum()),
        reference_nans=int(unknown.sum()),
    )


def find_mask_values(tensor: NDArray[Any]) -> NDArray[np.bool_]:
    """Marks the finite elements that stand for "nothing here". In a norm they would hide every real error.

    A mask is known by the gap between it and all real values, whatever its size. It is either a whole number that fills
    places, or a large negative one that was added to them.
    """
    masks = np.zeros(tensor.shape, bool)
    rest = np.where(np.isfinite(tensor), tensor, 0).astype(np.result_type(tensor, np.float32), copy=False)
    for _ in range(_MOST_MASKS):
        sizes = np.abs(rest)
        large = sizes > sizes.max(initial=0) / _FILL_GAP
        values, signal = rest[large], float(sizes.max(initial=0, where=~large))
        if not values.size:
            break
        low, high, least = float(values.min()), float(values.max()), float(np.abs(values).min())
        is_fill = _may_be_fill(low) and _may_be_fill(high) and bool(((values == low) | (values == high)).all())
        is_added = high <= -_LEAST_ADDED and least >= _ADDED_GAP * signal
        stands_apart = is_added or (is_fill and least >= _FILL_GAP * signal)
        is_beyond_doubt = is_fill and least >= _SURELY_A_MASK and tensor.size > 1
        if not stands_apart or (signal < _LEAST_SIGNAL and not is_beyond_doubt):
            break
        masks |= large
        rest = np.where(large, 0, rest)
    return masks


def squares(values: NDArray[Any]) -> float:
    """Returns the sum of the squares. It avoids `dot`, whose BLAS threads take longer to wake than the sum takes."""
    flat = np.ravel(values)
    return float(np.einsum("i,i->", flat, flat, dtype=np.float64))


def relative_l2(error: float, reference: float, elements: int) -> float:
    """Returns the relative L2 error from sums of squares.

    An all-zero reference gives no scale, so the result is then the RMS error itself.
    """
    ratio = float(error) / (float(reference) or max(elements, 1))
    return math.inf if math.isnan(ratio) else math.sqrt(ratio)


def _may_be_fill(value: float) -> bool:
    return abs(value) >= 1 and value.is_integer() and value != 1  # A probability saturates at 1.


def _may_be_mask(value: float) -> bool:
    return _may_be_fill(value) or value <= -_LEAST_ADDED
