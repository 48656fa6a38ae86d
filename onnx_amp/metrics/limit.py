"""Bounds one metric, and measures how far a figure is from the bound."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import NamedTuple

from onnx_amp.checks import Check
from onnx_amp.metrics.catalog import FLIPS, PARTS, Definition, Scale
from onnx_amp.metrics.result import Figure

_ROUNDING = 1e-12  # 99 of 100 meets 0.99, whichever way the division rounds.


class JudgedCheck(NamedTuple):
    check: Check
    excess: float
    """Gives the error over its allowance, which is at most 1 exactly when the check passes."""
    is_implied: bool = False
    """Nobody asked for this check and nothing is plainly broken, so a task's limits may take its place."""


@dataclass(frozen=True)
class Limit:
    metric: Definition
    bound: float
    floor: bool = False
    """The figure must be at least `bound`. For a task metric that is the candidate's score, not the drop."""
    output: str | None = None
    """Holds an output's name or a glob. None stands for every output that the metric suits."""
    options: Mapping[str, int] = field(default_factory=dict)
    stated: bool = True
    """The user gave the bound. Otherwise it is the metric's default."""

    @property
    def name(self) -> str:
        options = ",".join(f"{key}={value}" for key, value in self.options.items())
        return f"{self.metric.name}({options})" if options else self.metric.name

    def covers(self, output: str) -> bool:
        """Returns whether the limit names this output, or names none."""
        return self.output is None or output == self.output or fnmatchcase(output, self.output)

    def measured(self, figure: Figure) -> float:
        """Returns the number that is compared with the bound. For a task metric that is its score or its drop."""
        if self.metric.scale is not Scale.TASK:
            return figure.value
        if figure.candidate is None:  # Without labels FP32's answers are the truth, and so its own score is 1.
            return figure.value if self.floor else 1 - figure.value
        return figure.candidate if self.floor else 0.0 - figure.value

    def describe(self) -> str:
        if self.bound == math.inf:
            return "no limit"
        if self.metric.scale is Scale.TASK and not self.floor:
            return f"may drop by {self.bound * 100:.2f} points"
        if self.metric.scale is Scale.TASK_ERROR:
            return f"may rise by {self.bound * 100:.2f} points"
        scope = " in any one sample" if self.metric is FLIPS else ""
        return f"{'at least' if self.floor else 'limit'} {self.metric.show(self.bound)}{scope}"

    def excess(self, figure: Figure) -> float:
        """Returns the error over its allowance.

        That is at most 1 exactly when the limit is met, and is about linear in the error.
        """
        value = self.measured(figure)
        if math.isnan(value):
            return math.inf
        slack = _ROUNDING * abs(self.bound)
        met = value >= self.bound - slack if self.floor else value <= self.bound + slack
        if not self.floor:
            error, allowed = value, self.bound
        elif self.metric.scale is Scale.DECIBELS:
            error, allowed = 10 ** (-value / 20), 10 ** (-self.bound / 20)
        elif self.metric.scale is Scale.ERROR:  # The perfect value of a user's score is unknown.
            error, allowed = self.bound, value
        else:
            perfect = 1.0 if figure.reference is None else figure.reference
            error, allowed = perfect - value, perfect - self.bound
        if 0 < allowed < math.inf:
            ratio = max(error / allowed, 0) ** (0.5 if self.metric.quadratic else 1)
        else:
            ratio = 0 if met else 1 + abs(value - self.bound)
        return min(ratio, 1.0) if met else max(ratio, math.nextafter(1, 2))

    def judge(self, name: str, figure: Figure | None, runtime: str, fault: str | None = None) -> JudgedCheck:
        """Returns the check of a figure against this limit. An output with a `fault` fails whatever its figure is."""
        if fault or figure is None:
            excess, detail = math.inf, fault
        else:
            excess, detail = self.excess(figure), f"{figure.text}, {self.describe()}"
            if excess > 1 and figure.worst and self.metric is not PARTS:
                detail += f"; worst on {figure.worst.sample}"
        value = self.measured(figure) if figure else None
        return JudgedCheck(Check.judged(name, excess <= 1, f"{detail} ({runtime})", value, self.bound), excess)
