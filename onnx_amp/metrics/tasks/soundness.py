"""Checks the scores behind a task's answers loosely, for faults that the samples' answers do not show.

Users threshold scores, rank by them and feed them to a beam search, and a class that never wins here may win later.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnx_amp.metrics.distance import compared
from onnx_amp.metrics.moments import Floats
from onnx_amp.metrics.parts import PART_SLACK
from onnx_amp.metrics.result import Figure
from onnx_amp.metrics.tasks.reading import TaskHints
from onnx_amp.text import number, percent

_SCALE_SLACK = 2.0  # The scale may change by this many times the drift budget.


class ScaleChange:
    """Measures by how much the candidate's values are larger or smaller throughout.

    Rounding goes both ways, and cancels.
    """

    def __init__(self, least: float = 0.0) -> None:
        """`least` is a floor on the reference's sum, which may be next to nothing, as that of an empty mask is."""
        self._least = least
        self._reference = self._candidate = 0.0

    def add(self, reference: NDArray[Any], candidate: NDArray[Any]) -> None:
        self._reference += float(np.abs(reference).sum(dtype=np.float64))
        self._candidate += float(np.abs(candidate).sum(dtype=np.float64))

    def limits(self, drift: float) -> dict[str, float]:
        return {"scale-change": _SCALE_SLACK * drift}

    def figures(self) -> dict[str, Figure]:
        change = abs(self._candidate - self._reference) / (max(self._reference, self._least) or 1)
        return {"scale-change": Figure.of(change, percent)}


class ScoreDrift:
    """Measures each class's absolute error over its size.

    Unlike L2, this gives little weight to a few changed choices.
    """

    def __init__(self, hints: TaskHints, least_mass: float | None = None) -> None:
        """For probabilities, each class counts as having won at least `least_mass` times. Logits have no such floor."""
        self._hints, self._least_mass = hints, least_mass
        self._scale = ScaleChange(least_mass or 0.0)
        self._sums: dict[int, Floats] = {}
        """Holds the error and the size of each class, by the number of classes, which may be dynamic."""

    def add(self, reference: NDArray[Any], candidate: NDArray[Any]) -> None:
        """Adds one sample's scores, whose classes run along the last axis."""
        both = compared(reference, candidate)
        others, classes = tuple(range(reference.ndim - 1)), reference.shape[-1]
        sums = self._sums.setdefault(classes, np.zeros((2, classes)))
        sums[0] += np.abs(both.candidate - both.reference).sum(others, dtype=np.float64)
        sums[1] += np.abs(both.reference).sum(others, dtype=np.float64)
        self._scale.add(both.reference, both.candidate)

    def limits(self, drift: float) -> dict[str, float]:
        return {"class-drift": PART_SLACK * drift, **self._scale.limits(drift)}

    def figures(self) -> dict[str, Figure]:
        if not self._sums:
            return {}
        worst = max((self._worst_class(*sums) for sums in self._sums.values()), key=lambda figure: figure.value)
        return {"class-drift": worst, **self._scale.figures()}

    def _worst_class(self, errors: Floats, sizes: Floats) -> Figure:
        # A logit near zero is rounded as coarsely as the typical one.
        least = self._least_mass or float(np.median(sizes)) or 1.0
        drifts = errors / np.maximum(sizes, least)
        worst = int(drifts.argmax())
        name = self._hints.class_name(worst)
        if len(name) < 2:  # A blank, a space or a full stop would not be seen.
            name = f"class {worst} ({name!r})"
        where = f" for {name}" if len(drifts) > 1 and drifts[worst] else ""
        return Figure(value=float(drifts[worst]), text=f"{number(drifts[worst])}{where}")
