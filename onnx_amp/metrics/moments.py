"""The sums that most metrics are made of, taken in one pass over an output."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from onnx_amp.metrics.distance import Compared

Floats = NDArray[np.float64]

_BLOCK = 1 << 13  # elements widened at a time: they stay in cache, and logits are never copied whole
_WIDEST = 1 << 19  # a longer last axis is a flattened tensor, and its columns are not kept


class Moments:
    """Holds seven sums in float64 for each of some slices of an output, as the rows of one table."""

    count: Floats
    nonzero: Floats
    """Counts the reference's elements that are not zero."""
    total: Floats
    magnitude: Floats
    """Sums the reference's absolute values."""
    reference: Floats
    """This and the next two are sums of squares."""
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
        """The reference's squares about its mean."""
        return np.asarray((self.reference - self.total**2 / self.count.clip(1)).clip(0))

    @property
    def is_bounded(self) -> NDArray[np.bool_]:
        """As values within [-1, 1] are."""
        return self.reference <= self.magnitude * (1 + 1e-6)

    @property
    def is_probability(self) -> NDArray[np.bool_]:
        return self.is_bounded & (self.total >= self.magnitude * (1 - 1e-9))

    def grouped(self, groups: int) -> Self:
        """Neighbouring slices taken together."""
        return type(self)(self.table.reshape(len(self.table), groups, -1).sum(2))

    def __add__(self, other: Self) -> Self:
        """Slice by slice. Either may have more of them."""
        longer, shorter = sorted((self.table, other.table), key=lambda table: -table.shape[1])
        table = longer.copy()
        table[:, : shorter.shape[1]] += shorter
        return type(self)(table)


@dataclass(frozen=True)
class Sums:
    rows: Moments
    """Of each vector along the last axis."""
    columns: Moments | None
    """Of each place in those vectors, padding left out."""
    largest: Floats
    """The largest error in each vector."""


def take_sums(both: Compared, width: int, real: NDArray[np.bool_]) -> Sums:
    """`width` is the length of the last axis, and `real` is false for the vectors that are padding."""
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
    aside = None if both.aside is None else both.aside.reshape(-1, width)
    rows.count[:] = width - (0 if aside is None else aside.sum(1))
    if columns is not None:
        columns.count[:] = real.sum() - (0 if aside is None else aside[real].sum(0))
    return Sums(rows, columns, np.sqrt(largest))


def row_blocks(matrix: NDArray[Any]) -> Iterator[slice]:
    step = max(1, _BLOCK // matrix.shape[1])
    return (slice(start, start + step) for start in range(0, len(matrix), step))


def _terms(reference: NDArray[Any], candidate: NDArray[Any]) -> Floats:
    """What `Moments` sums, after the count."""
    terms = np.empty((6, *reference.shape))
    nonzero, total, magnitude, squared, theirs, error = terms
    nonzero[...], total[...], theirs[...] = reference != 0, reference, candidate
    np.abs(total, out=magnitude)
    np.square(total, out=squared)
    np.square(np.subtract(theirs, total, out=error), out=error)
    np.square(theirs, out=theirs)
    return terms
