"""Corrects the size of a prediction by the runs so far."""

import math
from collections.abc import Iterable
from typing import NamedTuple

_FARTHEST = 0.75  # of the way from a pass to a miss, since a task's metric moves in steps
_MOST_GROWTH = 8.0  # of the drift, in one step up from a pass


class SizedRun(NamedTuple):
    predicted: float
    """This is a squared drift."""
    excess: float
    """This is the measured error over its limit, so a run passed if it is at most 1."""


def predicted_error_for(aim: float, runs: Iterable[SizedRun], max_drift: float) -> float:
    """Returns the predicted error at which a run should have an excess of `aim`."""
    ordered = sorted(runs)
    passed = next((run for run in reversed(ordered) if run.excess <= 1), None)
    misses = [run for run in ordered if run.excess > 1 and run.predicted > (passed.predicted if passed else 0)]
    missed = misses[0] if misses else SizedRun(math.inf, math.inf)
    if passed and passed.predicted:
        if missed.predicted == math.inf:
            return passed.predicted * (aim / max(passed.excess, aim / _MOST_GROWTH)) ** 2
        return _between(passed, missed, aim)
    if passed or math.inf in missed:  # No run gives a size, so the prediction is taken at its word.
        room = min((aim * max_drift) ** 2, missed.predicted / 4)
    else:
        room = missed.predicted * (aim / missed.excess) ** 2
    # From the third miss in a row, each lengthens the step, so that the runs do not end before one passes.
    return room / 4.0 ** max(len(misses) - 2, 0) ** 2


def _between(passed: SizedRun, missed: SizedRun, aim: float) -> float:
    """Interpolates on logarithmic scales."""
    is_sized = passed.excess > 0 and missed.excess < math.inf
    fraction = math.log(aim / passed.excess) / math.log(missed.excess / passed.excess) if is_sized else 0.5
    return float(passed.predicted * (missed.predicted / passed.predicted) ** min(fraction, _FARTHEST))
