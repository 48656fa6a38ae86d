"""Takes the sums that most metrics are made of, in one pass over an output."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from onnx_amp.metrics.distance import ComparableValues

Floats = NDArray[np.float64]

# This many elements are widened at a time, so that they stay in cache and logits are never copied whole.
_BLOCK = 1 << 13
_WIDEST = 1 << 19  # A longer last axis is a flattened tensor, and its columns are not kept.


class Moments:
    """Holds seven sums in float64 for each of some slices of an output, as the rows of one table."""

    count: Floats
    nonzero: Floats
    """Counts the reference's elements that are not zero."""
    total: Floats
    """Sums the reference's values."""
    magnitude: Floats
    """Sums the reference's absolute values."""
    reference: Floats
    """Sums the squares of the reference's values. `candidate` and `error` are sums of squares too."""
    candidate: Floats
    error: Floats

    def __init__(self, table: Floats) -> None:
        self.table = table
        self.count, self.nonzero, self.total, self.magnitude, self.reference, self.candidate, self.error = table

    @classmethod
    def zeros(cls, slices: int) -> Self:
        return cls(np.zeros((7, slices)))

    @property
    def variation(self) -> Floats:
        """Returns the sum of the reference's squares about its mean."""
        return np.asarray((self.reference - self.total**2 / self.count.clip(1)).clip(0))

    @property
    def is_bounded(self) -> NDArray[np.bool_]:
        """Marks the slices whose sums could have come from values within [-1, 1]."""
        return self.reference <= self.magnitude * (1 + 1e-6)

    @property
    def is_probability(self) -> NDArray[np.bool_]:
        """Marks the slices whose sums could have come from values within [0, 1]."""
        return self.is_bounded & (self.total >= self.magnitude * (1 - 1e-9))

    def grouped(self, groups: int) -> Self:
        """Adds up neighbouring slices, so that `groups` of them are left."""
        return type(self)(self.table.reshape(len(self.table), groups, -1).sum(2))

    def __add__(self, other: Self) -> Self:
        """Adds the sums slice by slice. Either side may have more slices."""
        longer, shorter = sorted((self.table, other.table), key=lambda table: -table.shape[1])
        table = longer.copy()
        table[:, : shorter.shape[1]] += shorter
        return type(self)(table)


@dataclass(frozen=True)
class VectorSums:
    rows: Moments
    """Holds the sums of each vector along the last axis."""
    columns: Moments | None
    """Holds the sums of each place in those vectors, with padding left out."""
    largest: Floats
    """Holds the largest error in each vector."""


def take_sums(both: ComparableValues, width: int, real: NDArray[np.bool_]) -> VectorSums:
    """Sums the rows and the columns of an output.

    `width` is the length of the last axis, and `real` is false for the vectors that are padding.
    """
    reference, candidate = both.reference.reshape(-1, width), both.candidate.reshape(-1, width)
    rows, largest = Moments.zeros(len(reference)), np.zeros(len(reference))
    columns = Moments.zeros(width) if width <= _WIDEST else None
    for span in row_blocks(reference):
        weights = real[span].astype(np.float64)
        for start in range(0, width, _BLOCK):
            places = slice(start, start + _BLOCK)
            terms = _terms(reference[span, places], candidate[span, places])
            rows.table[1:, span] += np.einsum("kij->ki", terms)
            largest[span] = np.maximum(largest[span], terms[-1].max(axis=1))
            if columns is not None and weights.any():
                columns.table[1:, places] += (
                    terms[:, 0] if len(weights) == 1 else np.einsum("kij,i->kj", terms, weights)
                )
    excluded = None if both.excluded is None else both.excluded.reshape(-1, width)
    rows.count[:] = width - (0 if excluded is None else excluded.sum(1))
    if columns is not None:
        columns.count[:] = real.sum() - (0 if excluded is None else excluded[real].sum(0))
    return VectorSums(rows, columns, np.sqrt(largest))


def row_blocks(matrix: NDArray[Any]) -> Iterator[slice]:
    """Returns slices of the matrix's rows, each small enough to stay in cache."""
    step = max(1, _BLOCK // matrix.shape[1])
    return (slice(start, start + step) for start in range(0, len(matrix), step))


def _terms(reference: NDArray[Any], candidate: NDArray[Any]) -> Floats:
    """Returns the terms that `Moments` sums, in its order and without the count."""
    terms = np.empty((6, *reference.shape))
    nonzero, total, magnitude, reference_squared, candidate_squared, error = terms
    nonzero[...], total[...], candidate_squared[...] = reference != 0, reference, candidate
    np.abs(total, out=magnitude)
    np.square(total, out=reference_squared)
    np.square(np.subtract(candidate_squared, total, out=error), out=error)
    np.square(candidate_squared, out=candidate_squared)
    return terms
