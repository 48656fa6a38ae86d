"""Goes on with the search where an engine misses the budget that the emulator met. Each trial is now a build.

It steps up from the plan that the emulator passed. The prediction still chooses first, and a fault that only the
engine has shows as a surprise, which the search then narrows down by halves.
"""

from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

from onnx_amp.formats.plan import Plan, Rule
from onnx_amp.metrics.result import Validation
from onnx_amp.options.choices import Precision
from onnx_amp.rewrite.widen import widened_copy
from onnx_amp.tuning.choice import Nodes
from onnx_amp.tuning.conversion import Conversion, entries_of_graph
from onnx_amp.tuning.layers import EightBitLayers, quantisers_in
from onnx_amp.tuning.repair import Repair
from onnx_amp.tuning.scorers import Errors, QuantisedLayers, Scorer
from onnx_amp.tuning.search import Effort, OutOfTimeError
from onnx_amp.tuning.step_down import StepDown
from onnx_amp.tuning.trials import SearchSettings, TimeLimit
from onnx_amp.tuning.weights import WeightSearch
from onnx_amp.validation.engine_judge import EngineJudge, EngineStore

MOST_BUILDS = 16
_EFFORT = Effort(runs=3, trials=6, least_gain=0.02)


class Outcome(NamedTuple):
    """The plan that a search on engines ended with, and the verdict on it."""

    plan: Plan
    validation: Validation
    is_tensorrts_fault: bool = False
    """Whether the FP32 engine misses the budget too. The validation is then that engine's."""


class BuildLimit(TimeLimit):
    """A time limit that also ends the search after `MOST_BUILDS` builds."""

    def __init__(self, seconds: float | None, store: EngineStore) -> None:
        super().__init__(seconds)
        self._store = store

    def require_time(self) -> None:
        if self._store.builds >= MOST_BUILDS:
            self.is_reached = True
            raise OutOfTimeError
        super().require_time()


class ContinuedConversion(Conversion):
    """A conversion whose plans all keep the FP32 nodes and accumulators that an earlier search chose."""

    def continue_from(self, earlier: Plan, judge: EngineJudge) -> None:
        """Plans the graphs as they were for the `earlier` plan. Call this instead of `decide`."""
        self._kept = moved_up(earlier, Precision.FP32)
        self._accumulated = {name for name, each in earlier.nodes.items() if each.fp32_accumulator}
        self._may_narrow_cache &= bool(earlier.io_names)
        self.decide(judge.reference.ranges)
        again = self.plan().nodes
        if any((each.is_low, each.shifts) != (again[n].is_low, again[n].shifts) for n, each in earlier.nodes.items()):
            self.decide(judge.reference.stress_ranges)  # The earlier plan took its cures from those.

    def plan(self, keep: Collection[str] = (), accumulate: Collection[str] = ()) -> Plan:
        return super().plan({*keep, *self._kept}, {*accumulate, *self._accumulated})


def moved_up(plan: Plan, precision: Precision) -> list[str]:
    """Returns the nodes that a search has moved up to this precision."""
    return [name for name, each in plan.nodes.items() if each.rule is Rule.SEARCH and each.stored_as == precision]


def search_on_engines(
    conversion: ContinuedConversion, judge: EngineJudge, earlier: Plan, missed: Validation, limit: BuildLimit
) -> Outcome:
    """Searches for a plan whose engines meet the budget. `missed` is the verdict on the engines of the `earlier` plan.

    The 16-bit plan is mended first, if it fails by itself. Only then do quantised layers get more bits.
    """
    conversion.continue_from(earlier, judge)
    is_quantised = any(each.quantisation for each in earlier.nodes.values())
    plan = conversion.plan()
    validation = judge(conversion.render(plan)) if is_quantised else missed
    if is_repaired := not validation.passed:
        wide = judge({name: widened_copy(graph) for name, graph in judge.reference.driver.model.graphs.items()})
        if not wide.passed:
            return Outcome(earlier, wide, is_tensorrts_fault=True)
        plan, validation, _ = Repair(conversion, judge, limit, _EFFORT).run(validation)
    if not (earlier.scheme and is_quantised and validation.passed):
        return Outcome(plan, validation)
    if earlier.scheme.is_for_weights:  # A plan does not hold their rounding, so that search starts again.
        return Outcome(*WeightSearch(conversion, judge, plan, earlier.scheme, limit).run(validation.drift, _EFFORT)[:2])
    search = _FewerEightBits(conversion, judge, earlier, plan, limit)
    return search.run(None if is_repaired else missed, validation.drift)


class _FewerEightBits(StepDown):
    """Moves layers from 8 bits to 16. The others keep the scales that they had."""

    def __init__(
        self, conversion: Conversion, judge: EngineJudge, earlier: Plan, fp16: Plan, limit: BuildLimit
    ) -> None:
        assert earlier.scheme is not None
        super().__init__(conversion, judge, limit)
        self._layers = layers = EightBitLayers(conversion, judge.reference, fp16, earlier.scheme)
        self._quantisers = {
            name: each
            for name, each in quantisers_in(earlier).items()
            if fp16.nodes[name].is_low and each.quantisation.weights
        }
        self._left = {name: earlier.nodes[name] for name in layers.groups.leaders if name not in self._quantisers}
        """The decisions for the layers that the earlier search has left in 16 bits already."""
        stress = [each.name for each in self._reference.stress]
        self._settings = SearchSettings(range(len(self._reference.samples)), [], stress, layers.held_out)

    def run(self, missed: Validation | None, floor: float) -> Outcome:
        """Returns the best plan with its verdict. `floor` is the drift with no layer in 8 bits.

        `missed` is the verdict with all the earlier layers in 8 bits. If it is None, a trial finds that out first.
        """
        first = missed or self._trials.trial(self._plan(()), self._settings)
        costs = {name: cost for name, cost in self._layers.costs.items() if name in self._quantisers}
        borders = {pair: cost for pair, cost in self._layers.borders.items() if costs.keys() >= set(pair)}
        kept, _ = self._run_search(self._new_search(costs, first, floor, _EFFORT, borders), {Nodes(): first})
        plan = self._plan(kept)
        return Outcome(plan, self._judge(self._conversion.render(plan)))

    def _scorers(self, graph: str) -> list[Scorer]:
        return [QuantisedLayers(entries_of_graph(graph, self._quantisers))]

    def _errors(self) -> Errors:
        return self._layers.groups.summed_errors(self._predictor.errors(0))

    def _is_blind(self, choice: str) -> bool:
        return self._layers.is_blind(self._predictor.blind, choice)

    def _plan(self, kept: Collection[str]) -> Plan:
        plan = self._layers.plan(self._quantisers, kept)
        left = {name: replace(plan.nodes[name], rule=was.rule, reason=was.reason) for name, was in self._left.items()}
        return plan.with_decisions(left)
