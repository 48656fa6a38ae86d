"""Pairs the rows of two tables, whatever their order and number."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from onnx_amp.metrics.moments import Floats
from onnx_amp.metrics.parts import SMALL_PART

Indices = NDArray[np.intp]
_MIXER = np.uint64(0x9E3779B97F4A7C15)
_NEIGHBOURS = 2, 8, 64  # This many rows on each side are tried in sorted order, and more as fewer rows are left.


@dataclass(frozen=True)
class Columns:
    """Says how the columns of a reference table are compared."""

    exact: NDArray[np.bool_]
    """Marks the indices and classes, which are either equal or wholly different."""
    typical: Floats
    """Gives the usual size of a value in each column. A smaller value is measured against this size."""
    key: int
    """Gives the index of the column that best tells rows apart."""
    maps: tuple[slice, ...] = ()
    """Lists runs of columns that are one thing, such as an instance's mask.

    Rounding changes a few pixels of any mask.
    """

    @classmethod
    def of(cls, table: Floats, exact: NDArray[np.bool_], maps: Sequence[slice] = ()) -> Self:
        exact = exact.copy()
        for run in maps:
            exact[run] = False
        sizes = [np.abs(column[column != 0]) for column in table.T]
        typical = np.array([np.median(size) if size.size else 1.0 for size in sizes])
        distinct = [len(np.unique(column)) for column in table[:1024].T]
        return cls(exact, typical, int(np.argmax(distinct)), tuple(maps))

    def distance(self, reference: Floats, candidate: Floats) -> Floats:
        """Returns the largest relative difference in each pair of rows. The two tables broadcast."""
        differences = np.abs(reference - candidate)
        apart = differences / np.maximum(np.abs(reference), self.typical)
        for run in self.maps:
            least = min(SMALL_PART, run.stop - run.start) * np.median(self.typical[run])
            mass = np.maximum(np.abs(reference[..., run]).sum(-1, keepdims=True), least)
            apart[..., run] = differences[..., run].sum(-1, keepdims=True) / mass
        return np.asarray(np.where(self.exact & (apart > 0), np.inf, apart).max(-1))

    def have_near(self, rows: Floats, among: Floats, within: float) -> NDArray[np.bool_]:
        """Returns, for each of `rows`, whether `among` has a row within the distance `within`."""
        found = np.isin(_row_hashes(rows), _row_hashes(among))
        if self.exact.all():
            return found
        found[_near_pairs(self, rows, among, within, _NEIGHBOURS[-1])[0]] = True
        return found


@dataclass(frozen=True)
class Matching:
    """Holds the indices of the rows that were paired, and of those that were left over."""

    reference: Indices
    candidate: Indices
    """Lists the partner of each row in `reference`."""
    lost: Indices
    """Lists the reference's rows that have no partner. `gained` lists the candidate's."""
    gained: Indices


def match_rows(columns: Columns, reference: Floats, candidate: Floats, within: float) -> Matching:
    """Pairs the rows that lie within a distance, the nearest first. If none has moved, each is paired in place."""
    if len(reference) == len(candidate) and (columns.distance(reference, candidate) <= within).all():
        return Matching(np.arange(len(reference)), np.arange(len(reference)), np.arange(0), np.arange(0))
    partner, taken = np.full(len(reference), -1), np.zeros(len(candidate), bool)
    _, rows, others = np.intersect1d(_distinct_hashes(reference), _distinct_hashes(candidate), return_indices=True)
    partner[rows], taken[others] = others, True
    for neighbours in () if columns.exact.all() else _NEIGHBOURS:
        lost, gained = np.flatnonzero(partner < 0), np.flatnonzero(~taken)
        rows, others = _near_pairs(columns, reference[lost], candidate[gained], within, neighbours)
        for row, other in zip(lost[rows].tolist(), gained[others].tolist(), strict=True):
            if partner[row] < 0 and not taken[other]:
                partner[row], taken[other] = other, True
    paired = np.flatnonzero(partner >= 0)
    return Matching(paired, partner[paired], np.flatnonzero(partner < 0), np.flatnonzero(~taken))


def _near_pairs(
    columns: Columns, reference: Floats, candidate: Floats, within: float, neighbours: int
) -> tuple[Indices, Indices]:
    """Returns the pairs that are near enough, nearest first. Only rows that lie close in the key column are tried."""
    if not (len(reference) and len(candidate)):
        return np.arange(0), np.arange(0)
    order = np.argsort(candidate[:, columns.key], kind="stable")
    width = min(2 * neighbours, len(candidate))
    places = np.searchsorted(candidate[order, columns.key], reference[:, columns.key])
    starts = (places - neighbours).clip(0, len(candidate) - width)
    others = order[starts + np.arange(width)[:, None]]
    distances = np.stack([columns.distance(reference, candidate[each]) for each in others])
    offsets, rows = np.nonzero(distances <= within)
    nearest = np.argsort(distances[offsets, rows], kind="stable")
    return rows[nearest], others[offsets, rows][nearest]


def _distinct_hashes(table: Floats) -> NDArray[np.uint64]:
    """Returns a hash of each row and of its number among equal rows, so that padding pairs off too."""
    rows = _row_hashes(table)
    order = np.argsort(rows, kind="stable")
    repeats = np.empty(len(rows), np.uint64)
    repeats[order] = np.arange(len(rows)) - np.searchsorted(rows[order], rows[order])
    return rows + repeats


def _row_hashes(table: Floats) -> NDArray[np.uint64]:
    hashes = np.zeros(len(table), np.uint64)
    for column in (table + 0.0).T.view(np.uint64):  # Adding 0 makes -0 into 0.
        for _ in range(2):  # A small whole number has all its bits at the top, so they are folded down.
            hashes = (hashes ^ column ^ (hashes >> np.uint64(29))) * _MIXER
            column = column >> np.uint64(32)
    return hashes
