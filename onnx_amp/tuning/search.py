"""Finds a cheap set of nodes to keep at a higher precision, by measuring what each group does to the outputs.

A group is measured by lowering it alone, so an early error that is amplified late counts at its final size.
Independent rounding errors add in squares. That turns the choice into a knapsack: keep the groups with the most
squared error for their cost. The costliest kept group is then split and measured again. Groups are measured on
one sample where that shows the fault. Every answer has been run whole, on all the samples, before it is returned.
"""

import bisect
import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

from onnx_amp.metrics import Validation

Nodes = frozenset[str]
Measure = Callable[[Nodes], Validation]
"""Runs the model with a set kept."""

PATIENCE = 16
LATE_GAIN = 0.0025
_SPLITS_AT_ONCE = 3  # when late, between two runs on all the samples
_MISSES_WHEN_LATE = 3
_WORTHWHILE_GAIN = 0.02  # of what is kept
_JUST_OVER, _FAR_OVER = 1.2, 2.0  # times the budget, for a set that was predicted to pass
_SURPRISE = 4.0  # the most that one trial may correct a prediction by


@dataclass(frozen=True)
class Group:
    nodes: tuple[str, ...]
    cost: float
    error: float
    """Squared, as a share of the budget's square."""


class _OutOfTimeError(Exception):
    pass


class _Results(dict[Nodes, Validation]):
    """What each set gave on the same samples. Looking one up runs it, if need be."""

    def __init__(self, measure: Measure, everything: Nodes, deadline: float) -> None:
        self._measure, self._everything, self._deadline = measure, everything, deadline

    def __missing__(self, kept: Nodes) -> Validation:
        if kept and time.monotonic() > self._deadline:  # with nothing kept, there is always one result to return
            raise _OutOfTimeError
        self[kept] = self._measure(kept)
        return self[kept]

    def error(self, kept: Nodes) -> float:
        """Returns what the nodes that are not kept add to the error that remains with all of them kept."""
        return max(self.squared_error(kept) - self.squared_error(self._everything), 0.0)

    def squared_error(self, kept: Nodes) -> float:
        result, start = self[kept], self[Nodes()]
        # A metric such as top-1 agreement moves in steps, so drift fills in between them.
        scale = start.excess / start.smooth_drift if start.smooth_drift else 0.0
        smooth = result.smooth_drift * scale if 0 < scale < math.inf else 0.0
        return min(max(result.excess, smooth), 1e100) ** 2


class Search:
    def __init__(
        self,
        costs: Mapping[str, float],
        total_cost: Callable[[Nodes], float],
        judge: Measure,
        *,
        probe: Measure | None = None,
        late: float = math.inf,
        deadline: float,
        allowance: float = 1.0,
        patience: int = PATIENCE,
        late_gain: float = LATE_GAIN,
    ) -> None:
        """`costs` has each node that may be kept, in graph order. `total_cost` also counts a set's casts.

        `probe` is `judge` on one sample. `allowance` is the share of the budget to aim for. It stops after
        `patience` splits in a row that gain next to nothing. Once it is `late`, it gives up sooner, and seeks only
        gains over `late_gain` of the cost of keeping everything.
        """
        self.timed_out = False
        self._costs, self._total_cost, self._everything = costs, total_cost, Nodes(costs)
        self._late, self._late_gain, self._allowance, self._patience = late, late_gain, allowance, patience
        self._results = _Results(judge, self._everything, deadline)
        self._gauge = _Results(probe, self._everything, deadline) if probe else self._results
        self._room = 0.0
        """How much error the low groups may have together. Errors are not quite independent, so trials correct it."""
        self._most_room = math.inf

    @property
    def is_met(self) -> bool:
        """Returns whether its answer is within the allowance."""
        return self._passes(self._best())

    def assume(self, kept: Nodes, result: Validation, *, on_the_probe: bool = False) -> None:
        """Spares the trial of a set whose result is known."""
        self._results[kept] = result
        if on_the_probe:
            self._gauge[kept] = result

    def run(self, suspects: Sequence[Nodes]) -> Nodes:
        """Returns the cheapest set that met the budget, or else the closest. `suspects` are tried first."""
        try:
            if not self._passes(Nodes()) and self._passes(self._everything):
                any(map(self._passes, suspects))
                # An overflow shows in some samples only, and so may a changed answer.
                shows_it = self._results[Nodes()].excess < math.inf and self._gauge[Nodes()].excess > self._allowance
                self._measure_on(self._gauge if shows_it else self._results)
                self._refine(self._partition(suspects))
                self._release()
        except _OutOfTimeError:
            self.timed_out = True
            if len(self._results) > 1:  # all FP32 was only a check, and is no answer until nothing else is
                self._results.pop(self._everything, None)
        return self._best()

    def run_in_order(self, ranked: Callable[[], Sequence[Nodes]]) -> Nodes:
        """Searches groups that are ranked with the worst first, and keeps as few of them as will do.

        A ranking is rough, so each group that this keeps is then tried once more, from the most harmless on.
        """
        try:
            if not self._passes(Nodes()):
                groups = ranked()
                bisect.bisect_left(list(accumulate(groups, Nodes.union, initial=Nodes())), True, key=self._passes)
                for group in reversed(groups) if self.is_met else ():
                    self._passes(self._best() - group)
        except _OutOfTimeError:
            self.timed_out = True
        return self._best()

    def _measure_on(self, gauge: _Results) -> None:
        self._gauge, self._most_room = gauge, math.inf
        self._room = self._slack() * gauge.squared_error(Nodes()) / self._results.squared_error(Nodes())

    def _slack(self) -> float:
        return self._allowance**2 - self._results[self._everything].excess ** 2

    def _refine(self, groups: list[Group]) -> None:
        idle = 0
        while True:
            before = self._total_cost(self._best())
            kept = self._pack(groups)
            best = self._best()
            gained = self._total_cost(best) < before * (1 - _WORTHWHILE_GAIN)
            idle = 0 if gained or best == self._everything else idle + 1
            if idle >= (1 if self._is_late else self._patience) or not self._split(groups, kept):
                return
            for _ in range(_SPLITS_AT_ONCE - 1 if self._is_late else 0):
                low = self._fitting(groups)
                self._split(groups, [group for group in groups if group not in low])

    def _split(self, groups: list[Group], kept: Sequence[Group]) -> bool:
        """Halves the costliest kept group, if one is worth it."""
        divisible = [group for group in kept if len(group.nodes) > 1 and self._is_worth_a_trial(group.cost)]
        if costliest := max(divisible, key=lambda group: group.cost, default=None):
            groups.remove(costliest)
            groups += self._halves(costliest)
        return costliest is not None

    def _pack(self, groups: list[Group]) -> list[Group]:
        """Keeps the groups that the prediction calls for, and more until the model really passes."""
        low = self._fitting(groups)
        while True:
            kept = [group for group in groups if group not in low]
            nodes = Nodes(name for group in kept for name in group.nodes)
            gain = self._total_cost(self._best()) - self._total_cost(nodes)
            if not low or not self._is_worth_a_trial(gain):
                return kept
            result = self._results[nodes]
            if self._gauge is not self._results and self._room and result.excess > _JUST_OVER * self._allowance:
                groups[:] = self._after_a_surprise(groups, low, result.excess)
                low = self._fitting(groups)
                continue
            self._correct_room(result, sum(group.error for group in low))
            if self._passes(nodes):
                low = max(low, self._fitting(groups), key=len)
            else:
                low.remove(max(low, key=lambda group: (group.error / group.cost, -group.cost)))

    def _after_a_surprise(self, groups: Sequence[Group], low: Sequence[Group], excess: float) -> list[Group]:
        """The probe hid an error. Measure again without it, or else blame the groups that were new among the low."""
        if excess == math.inf or (excess > _FAR_OVER and not self._is_late):
            self._measure_on(self._results)
            return [self._measure(group.nodes) for group in groups]
        new = [group for group in low if not self._best().isdisjoint(group.nodes)]
        return [replace(each, error=each.error + 2 * self._room) if each in new else each for each in groups]

    def _fitting(self, groups: Sequence[Group]) -> list[Group]:
        low, room = [], self._room
        for group in sorted(groups, key=lambda group: group.error / group.cost):
            if group.error <= room:
                low.append(group)
                room -= group.error
        return low

    def _correct_room(self, result: Validation, predicted: float) -> None:
        """`predicted` is the error of the groups that were low in that run."""
        if not predicted or result.excess == math.inf:
            return
        used = result.excess**2 - self._results[self._everything].excess ** 2
        room = predicted * (min(max(self._slack() / used, 1 / _SURPRISE), _SURPRISE) if used > 0 else _SURPRISE)
        if result.excess > self._allowance:
            self._room = self._most_room = min(self._room, room)
        else:
            self._room = max(self._room, min(room, self._most_room))

    def _release(self) -> None:
        """Lowers again the costliest kept nodes that the budget can spare, more each time until that fails."""
        waiting, count, misses = sorted(self._best(), key=lambda name: (-self._costs[name], name)), 1, 0
        while waiting and misses < (_MISSES_WHEN_LATE if self._is_late else self._patience):
            fewer = self._best() - set(waiting[:count])
            gain = self._total_cost(self._best()) - self._total_cost(fewer)
            if self._is_worth_a_trial(gain) and self._passes(fewer):
                waiting, count = waiting[count:], 1 if misses else 2 * count
            elif count > 1:
                count, misses = 1, misses + 1
            else:
                waiting, misses = waiting[1:], misses + 1

    @property
    def _is_late(self) -> bool:
        return time.monotonic() > self._late

    def _is_worth_a_trial(self, gain: float) -> bool:
        return gain > (self._late_gain * self._total_cost(self._everything) if self._is_late else 0)

    def _partition(self, suspects: Sequence[Nodes]) -> list[Group]:
        groups, left = [], list(self._costs)
        for suspect in *suspects, self._everything:
            if nodes := [name for name in left if name in suspect]:
                groups.append(self._measure(nodes))
                left = [name for name in left if name not in suspect]
        return groups

    def _halves(self, group: Group) -> tuple[Group, Group]:
        """Halves a group by cost. If the second half has little of the error, the first needs no trial."""
        spent = list(accumulate(self._costs[name] for name in group.nodes))
        middle = min(bisect.bisect_left(spent, group.cost / 2) + 1, len(spent) - 1)
        second = self._measure(group.nodes[middle:])
        if second.error < group.error / 2:
            return Group(group.nodes[:middle], spent[middle - 1], group.error - second.error), second
        return self._measure(group.nodes[:middle]), second

    def _measure(self, nodes: Sequence[str]) -> Group:
        error = self._gauge.error(kept := self._everything - set(nodes))
        if self._gauge[kept].excess <= self._allowance:
            self._correct_room(self._gauge[kept], error)
        return Group(tuple(nodes), sum(self._costs[name] for name in nodes), error)

    def _passes(self, kept: Nodes) -> bool:
        return self._results[kept].excess <= self._allowance

    def _best(self) -> Nodes:
        passing = [kept for kept, result in self._results.items() if result.excess <= self._allowance]
        if passing:
            return min(passing, key=self._total_cost)
        return min(self._results, key=lambda kept: self._results[kept].excess)
