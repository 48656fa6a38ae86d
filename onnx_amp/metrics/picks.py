"""Judges the outputs that a graph picks or decides. Order and count are no errors, and nor is a tie.

Rows that TopK, NMS, NonZero or Compress picked are compared as sets. Any other output behind a selector, such as a
label or a mask, is compared in place. Either way a difference is a tie if a trial of the FP32 model shows it too.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnx_amp.metrics.decisions import Flips
from onnx_amp.metrics.rows import PickedOutput, RowJudge, RowTable, lists_and_rows, padded_axis, permuted_axis
from onnx_amp.metrics.task import FLIP_DIVISOR, Aligned, RunnableTail, Task
from onnx_amp.metrics.ties import FEWEST_TRIALS, ElementJudge
from onnx_amp.runtimes.runner import Arrays
from onnx_amp.samples.sample import Sample


class Picks(Task):
    """Matches picked rows, and excuses ties, so that the tallies compare like with like."""

    def __init__(self, tail: RunnableTail) -> None:
        self._tail, self._selected = tail, tail.selection.outputs
        self.outputs = list(self._selected)
        self._axes: dict[str, int] = {}
        """Gives the axis along which each picked output's rows lie, once that has been found."""
        self._ranks: dict[str, int] = {}
        self._flips: dict[str, Flips] = {}
        self._has_rotated = False

    def flips(self, output: str) -> Flips | None:
        return self._flips.get(output)

    def compare(self, sample: Sample, reference: Arrays, candidate: Arrays, drift: float) -> Mapping[str, Aligned]:
        names = [name for name in self._selected if name in candidate and candidate[name].ndim == reference[name].ndim]
        ranks = {name: reference[name].ndim for name in self._selected}
        if ranks != self._ranks:  # The ranks change where a single finding is squeezed, for example.
            self._ranks, self._axes = ranks, {}
        differing = [name for name in names if not _is_in_place(reference[name], candidate[name], drift)]
        self._find_axes([name for name in differing if self._selected[name].pickers], reference, candidate)
        tables = [table for table in self._tables(names, reference) if table.fits(candidate)]
        by_rows = [RowJudge(table, reference, candidate, drift) for table in tables]
        in_place = {
            name: ElementJudge(
                name, reference[name], candidate[name], drift, sample, is_rounded=self._selected[name].is_rounded
            )
            for name in names
            if name not in self._axes and reference[name].shape == candidate[name].shape
            if not (reference[name].dtype.kind == "f" and self._tail.selection.has_layers)
        }
        self._run_trials([*by_rows, *in_place.values()], reference, drift)

        aligned: dict[str, Aligned] = {}
        for table, rows in zip(tables, by_rows, strict=True):
            aligned |= rows.finish(sample, self._flips)
            for name, elements in in_place.items():
                is_count = reference[name].size == table.lists  # A count has one number for each list.
                if is_count and self._selected[name].pickers == self._selected[table.fields[0].name].pickers:
                    elements.excuse_counts(rows.tied)
        for elements in in_place.values():
            aligned |= elements.finish(sample, self._flips)
        for name in names:
            if self._selected[name].pickers and name not in differing and _is_all_padding(reference[name]):
                aligned[name] = Aligned(np.zeros((0, 1)), np.zeros((0, 1)), is_rows=True)
        return aligned

    def _run_trials(self, judges: Sequence[RowJudge | ElementJudge], reference: Arrays, drift: float) -> None:
        """Runs the FP32 model's tail under noise, until the judges need no more trials.

        Once the verdict has failed, only the first few trials are run.
        """
        if all(judge.can_stop(0) for judge in judges):
            return
        has_failed = any(flips.figure().value > drift / FLIP_DIVISOR for flips in self._flips.values())
        trials = islice(self._tail.trials(reference, drift), FEWEST_TRIALS if has_failed else None)
        for done, trial in enumerate(trials, 1):
            for judge in judges:
                judge.add_trial(trial)
            if all(judge.can_stop(done) for judge in judges):
                return

    def _find_axes(self, names: list[str], reference: Arrays, candidate: Arrays) -> None:
        """Finds each output's axis of rows.

        That is the axis that is reordered when the picks are. Failing that, it is the one that grows or is padded.
        """
        names = [name for name in names if name not in self._axes]
        if names and not (self._has_rotated and self._tail.selection.has_layers):
            self._has_rotated = True
            for name, moved in self._tail.rotated(reference).items():
                if (axis := permuted_axis(reference[name], moved)) is not None:
                    self._axes.setdefault(name, axis)
        for name in names:
            grown = np.flatnonzero(np.not_equal(reference[name].shape, candidate[name].shape))
            if len(grown) == 1:
                self._axes.setdefault(name, int(grown[0]))
            elif (axis := padded_axis(reference[name])) is not None:
                self._axes.setdefault(name, axis)
        # An output whose rows happen to be equal, such as one class throughout, goes with those picked beside it.
        for name, selected in self._selected.items():
            for other, axis in list(self._axes.items()):
                if name not in self._axes and selected.pickers == self._selected[other].pickers:
                    shape, wanted = reference[name].shape, lists_and_rows(reference[other].shape, axis)
                    fitting = [each for each in range(len(shape)) if lists_and_rows(shape, each) == wanted]
                    if fitting and wanted[1] > 1:
                        self._axes[name] = fitting[0]

    def _tables(self, names: list[str], reference: Arrays) -> list[RowTable]:
        """Joins the outputs that the same nodes pick, and that have as many rows, as the columns of one table."""
        joined: dict[object, list[PickedOutput]] = defaultdict(list)
        for name in filter(self._axes.__contains__, names):
            selected, array = self._selected[name], reference[name]
            field = PickedOutput(
                name,
                self._axes[name],
                is_one_list=selected.lists_coordinates,
                whole_is_exact=not selected.is_rounded,
                is_ranked=selected.is_ranked,
                has_columns=selected.has_columns,
            )
            if array.dtype.kind in "biuf":
                joined[selected.pickers, field.rows(array).shape[:2]].append(field)
        return [RowTable(fields, reference) for fields in joined.values()]


def _is_in_place(reference: NDArray[Any], candidate: NDArray[Any], drift: float) -> bool:
    """Returns whether every element kept its place and, within `drift`, its value."""
    if reference.shape != candidate.shape or reference.dtype.kind != "f":
        return np.array_equal(reference, candidate)
    return bool(np.allclose(candidate, reference, rtol=drift, atol=0))


def _is_all_padding(rows: NDArray[Any]) -> bool:
    return rows.dtype.kind == "f" and padded_axis(rows) is not None and bool(np.isin(rows, (0, -1)).all())
