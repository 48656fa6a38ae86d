"""Measures drift at each step. Pooled over a run, the many early steps would hide an error that builds up."""

import math
from collections import defaultdict

import numpy as np

from onnx_amp.checks import Check
from onnx_amp.metrics.distance import compared, squares
from onnx_amp.metrics.moments import Floats
from onnx_amp.metrics.result import StepDrift, Validation
from onnx_amp.runtimes.runner import Arrays
from onnx_amp.text import number

_MOST_POINTS = 256
_MOST_STRETCHES, _SHORTEST_STRETCH = 16, 16


class DriftCurve:
    """Sums the error of each output along a stream or a generation, at a bounded number of points."""

    def __init__(self, steps: int) -> None:
        self._steps, self._points = steps, min(steps, _MOST_POINTS)
        self._sums: defaultdict[str, Floats] = defaultdict(lambda: np.zeros((3, self._points)))
        """Holds, for each output and point, the sums of the squared errors and values, and the number of elements."""

    def add(self, step: int, reference: Arrays, candidate: Arrays) -> None:
        """Adds the outputs of a step, counted from 0. The arrays may hold some steps before it too."""
        for name, output in reference.items():
            holds_floats = isinstance(output, np.ndarray) and output.dtype.kind == "f"
            if holds_floats and np.shape(candidate.get(name, ())) == output.shape:
                with np.errstate(all="ignore"):
                    both = compared(output, candidate[name])
                    error = math.inf if both.is_broken else squares(both.candidate - both.reference)
                self._sums[name][:, step * self._points // self._steps] += error, squares(both.reference), both.elements

    def points(self) -> list[StepDrift]:
        """Returns the worst output's drift at each point that was measured."""
        drifts = self._drifts(self._points)
        measured = [point for point in range(self._points) if any(sums[2, point] for sums in self._sums.values())]
        return [
            StepDrift(step=self._last_step(point, self._points), drift=max(each[point] for each in drifts.values()))
            for point in measured
        ]

    def judge(self, validation: Validation) -> None:
        """Adds a check to `validation` that holds each stretch of the run to its output's limit on drift."""
        count = min(self._steps // _SHORTEST_STRETCH, _MOST_STRETCHES)
        limits = {each.name: limit for each in validation.outputs if 0 < (limit := each.drift_limit or 0) < math.inf}
        drifts = {name: each for name, each in self._drifts(count).items() if name in limits} if count > 1 else {}
        if not drifts:
            return
        name = max(drifts, key=lambda name: drifts[name].max() / limits[name])
        worst, limit = int(drifts[name].argmax()), limits[name]
        drift = float(drifts[name][worst])
        first, last = self._last_step(worst - 1, count), self._last_step(worst, count)
        detail = f"'{name}' drifts {number(drift)} in steps {first + 1:,} to {last:,}, limit {number(limit)}"
        detail += f" ({validation.runtime})"
        validation.checks.append(Check.judged("drift along the stream", drift <= limit, detail, drift, limit))
        validation.excess = max(validation.excess, drift / limit)
        validation.smooth_drift = max(validation.smooth_drift, drift)

    def _drifts(self, count: int) -> dict[str, Floats]:
        """Returns each output's drift in each of `count` stretches.

        A quiet stretch is measured against the size that is usual in the whole run.
        """
        starts, found = np.arange(count) * self._points // count, {}
        for name, sums in self._sums.items():
            errors, sizes, elements = np.add.reduceat(sums, starts, axis=1)
            sizes = np.maximum(sizes, elements * sums[1].sum() / max(sums[2].sum(), 1))
            found[name] = np.sqrt(errors / np.where(sizes > 0, sizes, np.maximum(elements, 1)))
        return found

    def _last_step(self, stretch: int, count: int) -> int:
        """Returns the last step, counted from 1, of one of `count` stretches."""
        return -(-((stretch + 1) * self._points // count) * self._steps // self._points)
