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
_NEIGHBOURS = 2, 8, 64  # on each side in sorted order, widening as fewer rows are left


@dataclass(frozen=True)
class Columns:
    """How the columns of a reference table are compared."""

    exact: NDArray[np.bool_]
    """Indices and classes, which are the same or are not."""
    typical: Floats
    """The size of a value in each column, below which its own size is no measure."""
    key: int
    """The column that best tells rows apart."""
    maps: tuple[slice, ...] = ()
    """Runs of columns that are one thing, such as an instance's mask. Rounding changes a few pixels of any mask."""

    @classmethod
    def of(cls, table: Floats, exact: NDArray[np.bool_], maps: Sequence[slice] = ()) -> Self:
        exact = exact.copy()
        for run in maps:
            exact[run] = False
        sizes = [np.abs(column[column != 0]) for column in table.T]
        typical = np.array([np.median(size) if size.size else 1.0 for size in sizes])
        distinct = [len(np.unique(column)) for column in table[:1024].T]
        return cls(exact, typical, int(np.argmax(distinct)), tuple(maps))

    def distance(self, ours: Floats, theirs: Floats) -> Floats:
        """The largest relative difference in each pair of rows. The two broadcast."""
        differences = np.abs(ours - theirs)
        apart = differences / np.maximum(np.abs(ours), self.typical)
        for run in self.maps:
            least = min(SMALL_PART, run.stop - run.start) * np.median(self.typical[run])
            mass = np.maximum(np.abs(ours[..., run]).sum(-1, keepdims=True), least)
            apart[..., run] = differences[..., run].sum(-1, keepdims=True) / mass
        return np.asarray(np.where(self.exact & (apart > 0), np.inf, apart).max(-1))

    def have_near(self, rows: Floats, among: Floats, within: float) -> NDArray[np.bool_]:
        """For each of `rows`, whether a row of `among` is that near."""
        found = np.isin(_hashed(rows), _hashed(among))
        if self.exact.all():
            return found
        found[_nearby(self, rows, among, within, _NEIGHBOURS[-1])[0]] = True
        return found


@dataclass(frozen=True)
class Matching:
    ours: Indices
    theirs: Indices
    """Paired with `ours`, one for one."""
    lost: Indices
    gained: Indices


def match(columns: Columns, ours: Floats, theirs: Floats, within: float) -> Matching:
    """Nearest pairs first. Rows that all stayed in their places are left so."""
    if len(ours) == len(theirs) and (columns.distance(ours, theirs) <= within).all():
        return Matching(np.arange(len(ours)), np.arange(len(ours)), np.arange(0), np.arange(0))
    partner, taken = np.full(len(ours), -1), np.zeros(len(theirs), bool)
    identical = np.intersect1d(_numbered(ours), _numbered(theirs), return_indices=True)
    partner[identical[1]], taken[identical[2]] = identical[2], True
    for neighbours in () if columns.exact.all() else _NEIGHBOURS:
        lost, gained = np.flatnonzero(partner < 0), np.flatnonzero(~taken)
        rows, others = _nearby(columns, ours[lost], theirs[gained], within, neighbours)
        for row, other in zip(lost[rows].tolist(), gained[others].tolist(), strict=True):
            if partner[row] < 0 and not taken[other]:
                partner[row], taken[other] = other, True
    paired = np.flatnonzero(partner >= 0)
    return Matching(paired, partner[paired], np.flatnonzero(partner < 0), np.flatnonzero(~taken))


def _nearby(columns: Columns, ours: Floats, theirs: Floats, within: float, neighbours: int) -> tuple[Indices, Indices]:
    """The pairs that are near enough, nearest first. Only rows that lie close in the key column are tried."""
    if not (len(ours) and len(theirs)):
        return np.arange(0), np.arange(0)
    order = np.argsort(theirs[:, columns.key], kind="stable")
    width = min(2 * neighbours, len(theirs))
    starts = (np.searchsorted(theirs[order, columns.key], ours[:, columns.key]) - neighbours).clip(
        0, len(theirs) - width
    )
    others = order[starts + np.arange(width)[:, None]]
    distances = np.stack([columns.distance(ours, theirs[each]) for each in others])
    offsets, rows = np.nonzero(distances <= within)
    nearest = np.argsort(distances[offsets, rows], kind="stable")
    return rows[nearest], others[offsets, rows][nearest]


def _numbered(table: Floats) -> NDArray[np.uint64]:
    """A hash of each row and of its number among equal rows, so that padding pairs off too."""
    rows = _hashed(table)
    order = np.argsort(rows, kind="stable")
    repeats = np.empty(len(rows), np.uint64)
    repeats[order] = np.arange(len(rows)) - np.searchsorted(rows[order], rows[order])
    return rows + repeats


def _hashed(table: Floats) -> NDArray[np.uint64]:
    hashes = np.zeros(len(table), np.uint64)
    for column in (table + 0.0).T.view(np.uint64):  # adding 0 makes -0 into 0
        for _ in range(2):  # a small whole number has all its bits at the top, so they are folded down
            hashes = (hashes ^ column ^ (hashes >> np.uint64(29))) * _MIXER
            column = column >> np.uint64(32)
    return hashes
