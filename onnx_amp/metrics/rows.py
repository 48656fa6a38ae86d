"""Compares picked rows as sets.

A row that a trial of the FP32 model also loses or gains is a tie: it lies on the cut, and may come or go.
"""

import math
from dataclasses import dataclass
from itertools import accumulate, chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnx_amp.metrics.decisions import Flips
from onnx_amp.metrics.matching import Columns, Indices, Matching, match_rows
from onnx_amp.metrics.moments import Floats
from onnx_amp.metrics.parts import NARROW_AXIS, PART_SLACK
from onnx_amp.metrics.task import Aligned
from onnx_amp.metrics.ties import SAME_ROW_SLACK, are_trials_enough, differs_by_rounding
from onnx_amp.runtimes.runner import Arrays
from onnx_amp.samples.sample import Sample
from onnx_amp.text import number, some

_RIVAL = 0.25  # A row this near stands for the same thing, as a box that NMS might have kept instead.
_MOST_COLUMNS = 16  # Up to this many columns may each be a flag of its own. More may be a mask.
_LEAST_PADDING = 8
_PLACES_TO_ONE = 10  # A row may move by one place for every so many in its ranking.


@dataclass(frozen=True)
class PickedOutput:
    """Describes an output that supplies some of a table's columns."""

    name: str
    axis: int
    """Gives the axis along which the rows lie."""
    is_one_list: bool
    """If true, the axes before `axis` are columns too.

    Otherwise each index on them, such as an image, has its own list.
    """
    whole_is_exact: bool
    """If true, a column of whole numbers holds indices or classes, and not rounded measurements."""
    is_ranked: bool = False
    """If true, the best rows come first."""
    has_columns: bool = True
    """If false, the axes after `axis` hold lists too."""

    def rows(self, array: NDArray[Any]) -> NDArray[Any]:
        """Returns the output with the axes [list, row, column]."""
        axis = self.axis
        if self.is_one_list:
            array, axis = np.moveaxis(array, axis, 0), 0
        elif not self.has_columns:
            array, axis = np.moveaxis(array, axis, -1), array.ndim - 1
        return array.reshape(*lists_and_rows(array.shape, axis), math.prod(array.shape[axis + 1 :]))


class RowTable:
    """Joins outputs that were picked together, as the columns of one table."""

    def __init__(self, fields: list[PickedOutput], reference: Arrays) -> None:
        self.fields = fields
        self._shapes = [field.rows(reference[field.name]).shape for field in fields]
        self.lists = self._shapes[0][0]

    def fits(self, outputs: Arrays) -> bool:
        """Returns whether these outputs have the reference's lists and columns, and agree on the number of rows."""
        shapes = [field.rows(outputs[field.name]).shape for field in self.fields]
        same = all(expected[::2] == found[::2] for expected, found in zip(self._shapes, shapes, strict=True))
        return same and len({shape[1] for shape in shapes}) == 1

    def values_in(self, outputs: Arrays) -> Floats:
        """Returns the table as [list, row, column], with large finite numbers standing for NaN and infinity."""
        table = np.concatenate([field.rows(outputs[field.name]) for field in self.fields], axis=2, dtype=np.float64)
        return np.nan_to_num(table, nan=3e300, posinf=1e300, neginf=-1e300)

    def columns(self, reference: Floats, candidate: Floats) -> Columns:
        """Returns how the table's columns are to be compared."""
        rows, others = (table.reshape(-1, table.shape[2]) for table in (reference, candidate))
        may_be = np.repeat([field.whole_is_exact for field in self.fields], [shape[2] for shape in self._shapes])
        is_whole = (rows == np.round(rows)).all(0)
        # The reference is empty or all padding, and so does not show which columns are exact.
        if is_whole.all() and not (others == np.round(others)).all():
            return Columns.of(others, np.zeros_like(may_be))
        ends = list(accumulate((shape[2] for shape in self._shapes), initial=0))
        wide = (run for run in map(slice, ends, ends[1:]) if run.stop - run.start > _MOST_COLUMNS)
        maps = [run for run in wide if _is_a_mask(rows[:, run], is_whole[run])]
        return Columns.of(rows, may_be & is_whole, maps)


class _RowList:
    """Holds one list of rows from both models, and the lost and gained rows that no trial has excused yet."""

    def __init__(
        self, columns: Columns, reference: Floats, candidate: Floats, drift: float, *, is_ranked: bool
    ) -> None:
        self.columns, self.reference, self.candidate, self._is_ranked = columns, reference, candidate, is_ranked
        self._near = SAME_ROW_SLACK * drift
        self.matching = matching = match_rows(columns, reference, candidate, self._near)
        self.lost, self.gained, self._real = matching.lost, matching.gained, len(reference)
        # Padding makes way for whatever is found.
        if len(reference) == len(candidate) > 1 and (reference[-1] == reference[-2]).all():
            is_real_before, is_real_after = ((side != reference[-1]).any(1) for side in (reference, candidate))
            self.lost, self.gained = self.lost[is_real_before[self.lost]], self.gained[is_real_after[self.gained]]
            self._real = int(is_real_before.sum())
        # A ranking of bare indices has no scores to compare. Its order is all that is left of them.
        is_moved = np.abs(matching.reference - matching.candidate) > len(reference) // _PLACES_TO_ONE
        is_moved &= is_ranked and columns.exact.all()
        self.moves = np.stack([matching.reference, matching.candidate])[:, is_moved]
        """Has a column for each row that moved far, with its place in the reference and in the candidate."""

    @property
    def unexcused(self) -> int:
        return max(len(self.lost), len(self.gained)) + len(self.moves.T)

    def at_stake(self, lost: Indices) -> int:
        """Counts the rows that a change is measured against.

        Padding does not count, and nor do rows that rank below all those that were lost.
        """
        return int(lost.max()) + 1 if self._is_ranked and len(lost) else self._real

    def add_trial(self, trial: Floats) -> None:
        """Excuses the rows that the trial also loses, gains or moves."""
        near = self.columns.have_near
        moved = match_rows(self.columns, self.reference, trial, self._near)
        arrived, lost = trial[moved.gained], self.reference[self.lost]
        self.gained = self.gained[~near(self.candidate[self.gained], arrived, self._near)]
        # A row that only ever yields to a rival must have one in the candidate too.
        is_replaced = near(lost, self.candidate[self.matching.gained], _RIVAL) | ~near(lost, arrived, _RIVAL)
        self.lost = self.lost[~(near(lost, self.reference[moved.lost], self._near) & is_replaced)]
        places = np.full(len(self.reference), len(trial))
        places[moved.reference] = moved.candidate
        before, after = self.moves
        short_by = np.sign(after - before) * (after - places[before])
        self.moves = self.moves[:, short_by > len(self.reference) // _PLACES_TO_ONE]

    def final_matching(self, drift: float) -> Matching:
        """Returns the matching after the trials.

        A lost and a gained row that are not far apart are taken for the same row, and their error counts as drift.
        """
        last = match_rows(self.columns, self.reference[self.lost], self.candidate[self.gained], PART_SLACK * drift)
        return Matching(
            np.append(self.matching.reference, self.lost[last.reference]),
            np.append(self.matching.candidate, self.gained[last.candidate]),
            self.lost[last.lost],
            self.gained[last.gained],
        )


class RowJudge:
    """Compares the lists of one table on one sample, and excuses each change that a trial shows too."""

    def __init__(self, table: RowTable, reference: Arrays, candidate: Arrays, drift: float) -> None:
        self._table, self._sides, self._drift = table, (reference, candidate), drift
        self.tied = 0
        """Gives, after `finish`, the largest number of rows in one list that came or went as ties."""
        tables = table.values_in(reference), table.values_in(candidate)
        columns = table.columns(*tables)
        self._lists = [
            _RowList(columns, *sides, drift, is_ranked=table.fields[0].is_ranked) for sides in zip(*tables, strict=True)
        ]

    def can_stop(self, trials: int) -> bool:
        open_lists = (each for each in self._lists if each.unexcused)
        return all(
            are_trials_enough(each.unexcused, each.at_stake(each.lost), trials, self._drift) for each in open_lists
        )

    def add_trial(self, trial: Arrays) -> None:
        if self._table.fits(trial):
            for each, rows in zip(self._lists, self._table.values_in(trial), strict=True):
                if each.unexcused:
                    each.add_trial(rows)

    def finish(self, sample: Sample, flips: dict[str, Flips]) -> dict[str, Aligned]:
        """Counts the flips, and returns each output with only the rows that both models picked."""
        matchings = [each.final_matching(self._drift) for each in self._lists]
        counter = flips.setdefault(self._table.fields[0].name, Flips("row"))
        for index, (each, found) in enumerate(zip(self._lists, matchings, strict=True)):
            changed = max(len(found.lost), len(found.gained))
            tied = max(len(each.reference), len(each.candidate)) - len(found.reference) - changed
            self.tied = max(self.tied, tied)
            name = sample.items[index] if len(sample.items) == len(self._lists) else sample.name
            changed += each.moves.shape[1]
            at_stake = each.at_stake(found.lost) if changed else len(each.reference)
            counter.count(name, at_stake, changed, tied, _example(each, found) if changed else "")
            counter.count_others(len(each.reference) - at_stake, 0, 0)
        lists = np.repeat(np.arange(len(matchings)), [len(found.reference) for found in matchings])
        reference_rows = np.concatenate([np.arange(0), *(found.reference for found in matchings)])
        candidate_rows = np.concatenate([np.arange(0), *(found.candidate for found in matchings)])
        aligned = {}
        for field in self._table.fields:
            reference, candidate = (field.rows(side[field.name]) for side in self._sides)
            reference, candidate = reference[lists, reference_rows], candidate[lists, candidate_rows]
            settled = _with_rounding_excused(field, reference, candidate, self._drift)
            aligned[field.name] = Aligned(settled, candidate, is_rows=True)
        return aligned


def _with_rounding_excused(
    field: PickedOutput, reference: NDArray[Any], candidate: NDArray[Any], drift: float
) -> NDArray[Any]:
    """Returns the reference's rows, with the candidate's values wherever rounding explains the difference."""
    kind, width = reference.dtype.kind, reference.shape[1]
    if not field.whole_is_exact and kind in "iu" and width > 1:  # The columns are rounded coordinates.
        return np.where(differs_by_rounding(reference, candidate, drift), candidate, reference)
    if kind == "f" and width > _MOST_COLUMNS and len(np.union1d(reference, candidate)) == 2:
        # A mask of floats may change as many pixels as one of booleans. In a norm, a few would be too many.
        return np.where((reference != candidate).mean(1, keepdims=True) <= drift, candidate, reference)
    return reference


def _is_a_mask(columns: Floats, is_whole: NDArray[np.bool_]) -> bool:
    """Returns whether each row of these columns is a mask, with two levels or with probabilities, and not indices."""
    if is_whole.all():
        lowest, highest = columns.min(1, keepdims=True), columns.max(1, keepdims=True)
        return bool(((columns == lowest) | (columns == highest)).all())
    return bool(columns.min() >= 0 and columns.max() <= 1 and columns.shape[1] > NARROW_AXIS)


def _example(rows: _RowList, found: Matching) -> str:
    """Describes the first row that was lost, gained or moved."""

    def shown(row: Floats) -> str:
        return f"[{some(list(map(number, row)), 8)}]"

    sides = ("lost", rows.reference[found.lost]), ("gained", rows.candidate[found.gained])
    # Rows of zeros are padding.
    came_or_went = (f"{word} {shown(row)}" for word, side in sides for row in side if row.any())
    moved = (f"{shown(rows.reference[before])} moved from place {before} to {after}" for before, after in rows.moves.T)
    return next(chain(came_or_went, moved), "")


def lists_and_rows(shape: tuple[int, ...], axis: int) -> tuple[int, int]:
    """Returns how many lists there are, and how many rows in each."""
    return math.prod(shape[:axis]), shape[axis]


def permuted_axis(before: NDArray[Any], after: NDArray[Any]) -> int | None:
    """Returns the axis along which `after` has the same rows in another order."""
    if before.shape != after.shape or before.dtype.kind not in "biuf" or np.allclose(before, after, atol=1e-6):
        return None
    first, second = (np.nan_to_num(side.astype(np.float64), posinf=0, neginf=0) for side in (before, after))
    for axis in range(before.ndim):
        if (np.abs((first - second).sum(axis)) > 1e-3 * np.abs(first).sum(axis) + 1e-6).any():
            continue  # Another order would have the same sum, which is quick to test.
        table = RowTable([PickedOutput("", axis, is_one_list=False, whole_is_exact=True)], {"": before})
        rows_before, rows_after = table.values_in({"": before}), table.values_in({"": after})
        columns = table.columns(rows_before, rows_after)
        if not any(len(match_rows(columns, *sides, 1e-3).lost) for sides in zip(rows_before, rows_after, strict=True)):
            return axis
    return None


def padded_axis(array: NDArray[Any]) -> int | None:
    """Returns the longest axis, if every row along it but the first is the same row of padding."""
    if not array.ndim or max(array.shape) < _LEAST_PADDING:
        return None
    axis = int(np.argmax(array.shape))
    rows = np.moveaxis(array, axis, 0)
    return axis if (rows[1:] == rows[-1]).all() else None
