"""Finds out, by trials of the FP32 model under noise, which changed elements of an output were ties."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnx_amp.metrics.decisions import Flips
from onnx_amp.metrics.parts import PART_SLACK
from onnx_amp.metrics.task import FLIP_DIVISOR, Aligned
from onnx_amp.runtimes.runner import Arrays
from onnx_amp.samples.sample import Sample

SAME_ROW_SLACK = 4.0  # Within this many times the drift budget, a row is the same one, even with a trial's noise in it.
FEWEST_TRIALS = 8
_TOO_MANY_TO_EXCUSE = 32


class ElementJudge:
    """Compares one decided output in place on one sample, and excuses each change that a trial shows too."""

    def __init__(
        self,
        name: str,
        reference: NDArray[Any],
        candidate: NDArray[Any],
        drift: float,
        sample: Sample,
        *,
        is_rounded: bool,
    ) -> None:
        """`is_rounded` says that whole numbers are rounded measurements.

        A value between the reference's and a trial's is then a tie too.
        """
        self._is_rounded = is_rounded and reference.dtype.kind in "iuf"
        self._name, self._reference, self._candidate, self._drift = name, reference, candidate, drift
        self._is_float = reference.dtype.kind == "f"
        self._items = reference.shape[0] if reference.ndim > 1 or len(sample.items) == reference.size > 1 else 1
        jump = drift if is_rounded else PART_SLACK * drift
        differs = _has_jumped(reference, candidate, jump) if self._is_float else reference != candidate
        self._changed = self._unexcused = np.flatnonzero(differs)
        """Holds the flat indices of the changed elements. `_unexcused` keeps those that were not shown to be ties."""
        self._excused_reference = reference.flatten()
        """Holds the reference, with the candidate's value at each tie."""

    def _count_by_item(self, places: NDArray[np.intp]) -> NDArray[np.intp]:
        return np.bincount(places * self._items // max(self._reference.size, 1), minlength=self._items)

    def can_stop(self, trials: int) -> bool:
        worst = int(self._count_by_item(self._unexcused).max(initial=0))
        size = self._reference.size // max(self._items, 1)
        return are_trials_enough(worst, size, trials, math.inf if self._is_float else self._drift)

    def excuse_counts(self, rows: int) -> None:
        """Excuses a count of picked rows if it changed by no more than `rows`, which came or went as ties."""
        if self._reference.dtype.kind in "iu":
            change = self._candidate.flat[self._unexcused].astype(np.int64) - self._reference.flat[self._unexcused]
            self._excuse(np.abs(change) <= rows)

    def _excuse(self, is_tie: NDArray[np.bool_]) -> None:
        self._excused_reference[self._unexcused[is_tie]] = self._candidate.flat[self._unexcused[is_tie]]
        self._unexcused = self._unexcused[~is_tie]

    def add_trial(self, trial: Arrays) -> None:
        if trial[self._name].shape == self._reference.shape:
            tried = trial[self._name].reshape(-1)[self._unexcused]
            candidate = self._candidate.reshape(-1)[self._unexcused]
            is_tie = (
                np.isclose(tried, candidate, rtol=SAME_ROW_SLACK * self._drift, atol=0)
                if self._is_float
                else tried == candidate
            )
            if self._is_rounded:
                reference = self._reference.flat[self._unexcused].astype(np.float64)
                is_between = (candidate - reference) * (tried - candidate.astype(np.float64)) >= 0
                is_tie |= is_between & differs_by_rounding(reference, candidate, self._drift)
            self._excuse(is_tie)

    def finish(self, sample: Sample, flips: dict[str, Flips]) -> dict[str, Aligned]:
        """Counts the flips, and returns the output with its ties settled.

        A float's jump that is no tie counts as drift.
        """
        if not self._is_float and self._reference.size:
            counter, size = flips.setdefault(self._name, Flips()), self._reference.size // self._items
            clear, changed = self._count_by_item(self._unexcused), self._count_by_item(self._changed)
            worst = int(clear.argmax())
            example = ""
            if clear.any():
                place = self._unexcused[self._unexcused // size == worst][0]
                example = f"{self._reference.flat[place]} became {self._candidate.flat[place]}"
            name = sample.items[worst] if worst < len(sample.items) else sample.name
            counter.count(name, size, int(clear[worst]), 0, example)
            counter.count_others(
                self._reference.size - size, int(clear.sum() - clear[worst]), int((changed - clear).sum())
            )
        return {self._name: Aligned(self._excused_reference.reshape(self._reference.shape), self._candidate)}


def are_trials_enough(unexcused: int, choices: int, trials: int, drift: float) -> bool:
    """Returns whether the trials can stop.

    The first ones find nearly every tie, so more are worth running only where a few differences decide the verdict.
    """
    if trials < FEWEST_TRIALS:
        return not unexcused
    return unexcused <= choices * drift / FLIP_DIVISOR or unexcused > _TOO_MANY_TO_EXCUSE


def differs_by_rounding(reference: NDArray[Any], candidate: NDArray[Any], drift: float) -> NDArray[np.bool_]:
    """Returns whether two rounded measurements may be of the same thing."""
    reference = reference.astype(np.float64)
    return np.asarray(np.abs(candidate - reference) <= 1 + drift * np.abs(reference))


def _has_jumped(reference: NDArray[Any], candidate: NDArray[Any], share: float) -> NDArray[np.bool_]:
    """Marks the elements that changed by more than `share` of their size, or of the usual size if that is more."""
    real = reference[np.isfinite(reference) & (reference != 0)]
    usual = np.median(np.abs(real[:: max(1, real.size // 4096)])) if real.size else 0.0
    return np.asarray(np.abs(candidate - reference) > share * np.maximum(np.abs(reference), usual))
