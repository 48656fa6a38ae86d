"""Defines the budget, which is the limits that `--max-drift` and `--metric` set."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from onnx_amp.metrics.catalog import (
    DRIFT,
    FLIPS,
    MISMATCH,
    PARTS,
    UNPADDED,
)
from onnx_amp.metrics.limit import Limit
from onnx_amp.metrics.specs import Metric, parse_limits
from onnx_amp.options.choices import Precision, PrecisionName

_STRESS_SLACK = 5.0
_MOST_STRESS_FLIPS = 0.5  # An extreme input saturates the scores, and the picks among the least are then arbitrary.


@dataclass(frozen=True)
class Budget:
    """Holds the limits that a candidate must meet."""

    max_drift: float
    """Bounds the drift of each float output and the mismatch of each other output, unless a limit names it."""
    limits: tuple[Limit, ...] = ()
    stress_slack: float = _STRESS_SLACK
    """A stress input may drift this many times as far as a sample."""
    is_quantised: bool = False
    task_drift: float | None = None
    """In 8 bits, unless the user limits the drift, a task's limits go with this drift in place of `max_drift`."""
    is_widened: bool = False
    """The budget is for a stress input, and is wider than that of the samples."""

    @classmethod
    def parse(
        cls,
        precision: Precision | PrecisionName | str,
        *,
        max_drift: float | None = None,
        metric: Metric | Sequence[Metric] | None = None,
        stress: bool = False,
    ) -> Self:
        """Returns the budget that the user's options describe. `stress` holds stress inputs to it with no slack."""
        named = PrecisionName.parse(precision)
        drift = named.default_drift if max_drift is None else float(max_drift)
        precision = Precision.BF16 if named.scheme else named.floats  # Quantised formats get BF16's looser defaults.
        limits = parse_limits(metric, precision, drift)
        if max_drift is not None and any(limit.metric is DRIFT and not limit.output for limit in limits):
            limits.append(Limit(DRIFT, drift))  # Both were asked for, so neither replaces the other.
        task_drift = precision.default_drift if named.scheme and max_drift is None else None
        return cls(drift, tuple(limits), 1.0 if stress else _STRESS_SLACK, bool(named.scheme), task_drift)

    def drift_for(self, *, has_a_task: bool) -> float:
        """Returns the drift budget from which an output's limits are derived."""
        return self.task_drift if self.task_drift and has_a_task else self.max_drift

    def for_stress(self, slack: float) -> Self:
        """Returns this budget `slack` times as wide, for a stress input.

        Only the limits on drift, mismatch, parts and flips are kept, since one made-up input has no labels and is too
        little for a mean.
        """
        limits = [each for each in self.limits if each.metric in (DRIFT, UNPADDED, MISMATCH, PARTS, FLIPS)]
        wider = [replace(each, bound=slack * each.bound) for each in limits]
        if slack > 1 and self.max_drift < math.inf and all(each.metric is not FLIPS for each in limits):
            wider.append(Limit(FLIPS, _MOST_STRESS_FLIPS))
        drift, task_drift = slack * self.max_drift, self.task_drift and slack * self.task_drift
        return replace(self, max_drift=drift, limits=tuple(wider), task_drift=task_drift, is_widened=slack > 1)
