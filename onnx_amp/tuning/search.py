"""The one search, for FP32 nodes, FP32 accumulators and layers that stay in 16 bits.

It chooses by a prediction, runs that choice, and corrects its aim by the result. Its work is bounded by a count of
runs, so a slower machine gets the same answer. An answer has always been run before it is returned.
"""

import bisect
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

from onnx_amp.metrics.result import Validation
from onnx_amp.tuning.aim import SizedRun, predicted_error_for
from onnx_amp.tuning.choice import Borders, Nodes, cheapest, cost_of, predicted, worst_of
from onnx_amp.tuning.scorers import Errors

_MUCH_UNUSED = 0.8  # Below this excess, a plan leaves much of the budget unused.
_FAR_OVER, _FAR_OVER_A_TASK = 4.0, 2.5  # These excesses stand in for that of a miss whose drift does not size it.
_MOST_MISSES = 3  # Releasing ends after this many single nodes have failed.
_SURPRISE = 8.0  # On other samples, a drift is up to this many times its prediction.
_HARMLESS = 0.1  # A group that adds less than this share of the budget's square is not split further.


class OutOfTimeError(Exception):
    """The user's time limit is reached, so no more may be run or predicted."""


class Effort(NamedTuple):
    """Limits the number of runs that a search makes."""

    runs: int = 6
    """The most runs of the prediction's choices in each round."""
    trials: int = 32
    """The most runs, over all rounds, that measure what the prediction cannot."""
    releases: int = 0
    """The most runs at the end of each round that lower more nodes than the prediction allows."""
    least_gain: float = 0.0025
    """The share of the cost of keeping everything that a run must promise to save."""
    least_cut: float = 0.0
    """The share of the best cost so far that a run must also save. It shrinks in step with what the best set keeps."""


class SearchResult(NamedTuple):
    """The best set of nodes that a search found, with the result of running it."""

    kept: Nodes
    result: Validation
    is_met: bool
    """Whether the set passed. If it did not, it is the one that came closest."""


Explain = Callable[[Nodes, Validation], Iterable[Errors]]
"""Takes a set that failed and its result, and yields ever better predictions.

The search asks for more until the failure is no surprise.
"""


@dataclass
class Search:
    """Finds the cheapest set of nodes to keep in the higher precision. It knows them only by name, cost and error."""

    costs: Mapping[str, float]
    """The cost of each node that may be kept, in graph order."""
    max_drift: float
    explain: Explain
    is_blind: Callable[[str], bool] = lambda name: False
    """Returns whether the prediction so far has failed to score a node, which is then measured by trials."""
    effort: Effort = field(default_factory=Effort)
    borders: Borders = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._everything, self._measured = Nodes(self.costs), set[str]()
        self._trials_left, self._least_gain = self.effort.trials, self.effort.least_gain * self._own_cost(self.costs)
        self.errors: Errors = {}
        self._errors_from_runs: Errors = {}
        """The least that runs have shown some errors to be. They hold for any later prediction too."""
        self._drift_unit = self.max_drift if 0 < self.max_drift < math.inf else 1.0

    def run(self, judge: Callable[[Nodes], Validation], known: Mapping[Nodes, Validation], aim: float) -> SearchResult:
        """Returns the cheapest set that passed, or else the one that came closest.

        `judge` runs a set, and `aim` is the share of the budget to aim at. The search starts from the last of the
        `known` results, and also aims by the others that ran on samples. It may be run again with another judge, and
        keeps what it learnt.
        """
        self._judge, self._aim, self._results = judge, aim, dict(known)
        *earlier, last = known
        self._chosen, self._runs_left = [*(kept for kept in earlier if known[kept].samples), last], self.effort.runs
        try:
            while self._runs_left and (kept := self._next(self._chosen[-1])) is not None:
                self._runs_left -= 1
                self._result(kept)
                self._chosen.append(kept)
            if not self._passing():
                self._result(self._everything)
            if self._passing():
                self._release()
        except OutOfTimeError:
            if self._everything not in self._chosen:  # Keeping everything was run only as a check, so it is no answer.
                self._results.pop(self._everything, None)
        best = self._best()
        return SearchResult(best, self._results[best], not self._fails(best))

    def _next(self, last: Nodes) -> Nodes | None:
        """Returns the set to run after this one, or None if no other promises a gain."""
        if not (last or self._fails(last)):
            return None
        if self._fails(last):
            self._account_for(last)
            self._correct_by(last)
        kept = self._choice()
        if kept in self._results and self._fails(kept):  # The prediction has nothing left to offer.
            self._measure([name for name in self.costs if name not in kept])
            kept = self._choice()
        best = min(map(self._cost, self._passing()), default=None)
        least_cut = self.effort.least_cut * (best or 0) ** 2 / (self._own_cost(self.costs) or 1)
        gains = best is None or best - self._cost(kept) > max(self._least_gain, least_cut)
        return kept if gains and kept not in self._chosen else None

    def _is_a_surprise(self, kept: Nodes) -> bool:
        """Returns whether a set's drift is far more than was predicted. A broken output counts as a drift of 1."""
        result, expected = self._results[kept], predicted(self.errors, kept)
        drift = min(result.smooth_drift, 1.0)
        return drift**2 > (1.01 if result.smooth_drift > 1 else _SURPRISE**2) * expected

    def _account_for(self, kept: Nodes) -> None:
        """Improves the prediction until it accounts for a set's failure.

        Trials measure what it still cannot explain.
        """
        for more in self.explain(kept, self._results[kept]):
            self.errors = worst_of(more, self._errors_from_runs)
            self._measure([name for name in self.costs if self.is_blind(name) and name not in self._measured])
            if not self._is_a_surprise(kept):
                return
        if self._is_a_surprise(kept):
            self._measure([name for name in self.costs if name not in kept and name not in self._measured])

    def _correct_by(self, failed: Nodes) -> None:
        """Raises the predicted errors of the nodes that a failed set lowered beyond the cheapest set that passed.

        Those nodes have added all of the error between the two runs.
        """
        passed = min((kept for kept in self._chosen if not self._fails(kept)), key=self._cost, default=None)
        if passed is None:
            return
        before, after = (self._results[kept].steady_drift ** 2 for kept in (passed, failed))
        new = {
            nodes: error for nodes, error in self.errors.items() if passed.issuperset(nodes) > failed.issuperset(nodes)
        }
        expected = before * math.fsum(new.values()) / (predicted(self.errors, passed) or math.inf)
        if 0 < expected < (after - before) / 2 < math.inf:
            self._learn({nodes: error * (after - before) / expected for nodes, error in new.items()})

    def _choice(self) -> Nodes:
        """Returns the cheapest set whose predicted error, corrected by the runs so far, meets the aim."""
        runs = [SizedRun(predicted(self.errors, kept), self._excess(kept)) for kept in self._chosen]
        return cheapest(self.costs, self.errors, predicted_error_for(self._aim, runs, self.max_drift), self.borders)

    def _excess(self, kept: Nodes) -> float:
        """Returns how far the run was from the limit, with the chance in the checks other than drift evened out."""
        result = self._results[kept]
        if result.excess <= 1:  # The worst of many parts may be near its limit by chance.
            by_drift = result.drift / self.max_drift if self.max_drift else 0.0
            is_near = result.excess / 2 < by_drift < result.excess
            return math.sqrt(result.excess * by_drift) if is_near else result.excess
        by_drift = result.smooth_drift / self._drift_unit  # One changed answer puts a run far over at once.
        if result.is_judged_by_task and result.smooth_drift < math.inf:  # A task may pass at many times that drift.
            return min(result.excess, _FAR_OVER_A_TASK)
        return min(result.excess, by_drift if by_drift > 1 else _FAR_OVER)

    def _release(self) -> None:
        """Lowers more nodes than the prediction allows, while much of the budget is unused.

        Each run lowers twice as many after a pass, and one after a miss.
        """
        best = self._best()
        added = {
            name: self._error_of_lowering(name, best) for name in self.costs if name in best and self._is_a_gain([name])
        }
        waiting = sorted((name for name in added if added[name] < math.inf), key=lambda n: added[n] / self.costs[n])
        count, misses = 1, 0
        for _ in range(self.effort.releases):
            if not waiting or misses == _MOST_MISSES or self._results[best].excess > _MUCH_UNUSED:
                return
            if not self._fails(fewer := best.difference(waiting[:count])):
                best, waiting, count = fewer, waiting[count:], 2 * count
            elif count > 1:
                count = 1
            else:
                waiting, misses = waiting[1:], misses + 1

    def _error_of_lowering(self, name: str, kept: Nodes) -> float:
        """Returns the predicted error that lowering one of the `kept` nodes would add."""
        return math.fsum(error for nodes, error in self.errors.items() if name in nodes and kept.issuperset(nodes))

    def _measure(self, nodes: Sequence[str]) -> None:
        """Learns the errors of these nodes by trials, in which all other nodes are kept.

        It starts with them as one group, and halves the costliest group that does harm while there are trials left.
        """
        self._measured.update(nodes)
        if not nodes or self._fails(self._everything):
            return
        groups = {tuple(nodes): self._measure_group(nodes) if self._trials_left > 0 else math.inf}
        while self._trials_left > 0 and (divisible := [g for g in groups if self._is_divisible(g, groups[g])]):
            group = max(divisible, key=self._own_cost)
            error, spent = groups.pop(group), list(accumulate(self.costs[name] for name in group))
            middle = min(bisect.bisect_left(spent, spent[-1] / 2) + 1, len(group) - 1)
            first, second = group[:middle], group[middle:]
            groups[second] = self._measure_group(second)
            groups[first] = error - groups[second] if groups[second] < error / 2 else self._measure_group(first)
        self._learn({(name,): error / len(group) for group, error in groups.items() for name in group})
        if self._trials_left > 0:  # The runs so far went by a prediction that lacked this.
            self._runs_left = self.effort.runs

    def _learn(self, errors: Errors) -> None:
        self._errors_from_runs, self.errors = worst_of(self._errors_from_runs, errors), worst_of(self.errors, errors)

    def _is_divisible(self, group: Sequence[str], error: float) -> bool:
        return len(group) > 1 and self._is_a_gain(group) and error > _HARMLESS * self._drift_unit**2

    def _is_a_gain(self, nodes: Iterable[str]) -> bool:
        return self._own_cost(nodes) > self._least_gain

    def _measure_group(self, nodes: Sequence[str]) -> float:
        """Spends a trial to return the squared drift that lowering only these nodes adds."""

        def squared(kept: Nodes) -> float:
            result = self._result(kept)
            return min(max(result.excess * self._drift_unit, result.smooth_drift), 1e100) ** 2

        self._trials_left -= 1
        return max(squared(self._everything.difference(nodes)) - squared(self._everything), 0.0)

    def _result(self, kept: Nodes) -> Validation:
        if kept not in self._results:
            self._results[kept] = self._judge(kept)
        return self._results[kept]

    def _fails(self, kept: Nodes) -> bool:
        return self._result(kept).excess > 1

    def _best(self) -> Nodes:
        if passing := self._passing():
            return min(passing, key=self._cost)
        return min(self._results, key=lambda kept: self._results[kept].excess)

    def _passing(self) -> list[Nodes]:
        return [kept for kept in self._results if not self._fails(kept)]

    def _cost(self, kept: Nodes) -> float:
        return cost_of(self.costs, self.borders, kept)

    def _own_cost(self, nodes: Iterable[str]) -> float:
        """Returns the cost of the nodes themselves, without any borders."""
        return math.fsum(self.costs[name] for name in nodes)
