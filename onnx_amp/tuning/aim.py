"""Works out how much predicted error the next trial may have, from how the earlier trials really came out."""

import math
from collections.abc import Iterable
from typing import NamedTuple

_FARTHEST = 0.75  # A trial goes at most this far from a pass towards a miss, since a task's metric moves in steps.
_MOST_GROWTH = 8.0  # After a pass, the next trial aims at no more than this many times its drift.


class SizedRun(NamedTuple):
    """The predicted size of one trial's error, beside the measured one."""

    predicted: float
    """The predicted squared drift."""
    excess: float
    """The measured error divided by its limit. The trial passed if this is at most 1."""


def predicted_error_for(aim: float, runs: Iterable[SizedRun], max_drift: float) -> float:
    """Returns the predicted squared drift at which a trial should have an excess of `aim`."""
    ordered = sorted(runs)
    passed = next((run for run in reversed(ordered) if run.excess <= 1), None)
    misses = [run for run in ordered if run.excess > 1 and run.predicted > (passed.predicted if passed else 0)]
    missed = misses[0] if misses else SizedRun(math.inf, math.inf)
    if passed and passed.predicted:
        if missed.predicted == math.inf:
            return passed.predicted * (aim / max(passed.excess, aim / _MOST_GROWTH)) ** 2
        return _between(passed, missed, aim)
    if passed or math.inf in missed:  # No run shows the prediction's scale, so it is trusted as it is.
        room = min((aim * max_drift) ** 2, missed.predicted / 4)
    else:
        room = missed.predicted * (aim / missed.excess) ** 2
    # From the third miss in a row, each lengthens the step, so that the runs do not end before one passes.
    return room / 4.0 ** max(len(misses) - 2, 0) ** 2


def _between(passed: SizedRun, missed: SizedRun, aim: float) -> float:
    """Returns a predicted error between those of a pass and a miss, by interpolating on logarithmic scales."""
    is_sized = passed.excess > 0 and missed.excess < math.inf
    fraction = math.log(aim / passed.excess) / math.log(missed.excess / passed.excess) if is_sized else 0.5
    return float(passed.predicted * (missed.predicted / passed.predicted) ** min(fraction, _FARTHEST))
