"""Mends a plan that missed its budget, by the cheapest steps up: an FP32 accumulator, and only then FP32.

The first search finds the nodes that need FP32 even if every other product has such an accumulator. The second
finds the products that need theirs.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import partial

import numpy as np
import onnx_ir as ir

from onnx_amp.formats.plan import Plan, Rule
from onnx_amp.graph.summary import low_precision_of
from onnx_amp.graph.walk import name_of
from onnx_amp.metrics import Validation
from onnx_amp.options.choices import IO, Precision
from onnx_amp.planning.planner import runs_low
from onnx_amp.samples import Sample
from onnx_amp.text import qualified
from onnx_amp.tuning.conversion import Conversion
from onnx_amp.tuning.findings import SearchSummary
from onnx_amp.tuning.search import Nodes, Search
from onnx_amp.tuning.suspects import suspects
from onnx_amp.tuning.trials import FEWEST_TO_SPLIT, MOST_SEARCHED, SearchSettings, Trials
from onnx_amp.validation.judge import Judge, drifting_samples, only_low_sums_fail
from onnx_amp.validation.stress import LargestInput, failed_stress, only_stress_fails

# Against all the multiply-accumulates, which cost 1: running every other node in FP32, and a cast after each.
_ELEMENTWISE_COST = 0.02
_CAST_COST = 0.05
_PATIENCE_WITH_ACCUMULATORS, _LATE_GAIN_WITH_ACCUMULATORS = 2, 0.3  # one too many costs little


class Repair:
    """Products that hold the same weights are one choice, which goes by the first one's name."""

    def __init__(self, conversion: Conversion, judge: Judge, time_limit: float) -> None:
        self._conversion, self._trials = conversion, Trials(conversion, judge, time_limit)
        self._may_search = time_limit > 0
        self._reference, self._budget, self._runner = judge.reference, judge.budget, judge.runner
        self._first = conversion.plan()
        graphs = conversion.graphs.items()
        self._names = {node: qualified(name, name_of(node)) for name, graph in graphs for node in graph.flow.nodes}
        macs = {qualified(name, node): count for name, graph in graphs for node, count in graph.macs.items()}
        leaders = {self._names[node]: self._names[twins[0][1]] for twins in conversion.twins for _, node in twins}
        total = sum(macs.values()) or 1
        own_costs = {
            name: macs.get(name, 0) / total + _ELEMENTWISE_COST / len(self._names) for name in self._first.nodes
        }
        self._low = {name for node, name in self._names.items() if runs_low(node, self._first.nodes[name])}
        self._accumulator_costs = {name: own_costs[name] for name in conversion.open_accumulators(self._first)}
        self._costs: defaultdict[str, float] = defaultdict(float)
        self._members: defaultdict[str, list[str]] = defaultdict(list)
        for name, decision in self._first.nodes.items():
            if name in self._low and decision.rule is not Rule.OVERRIDE:
                self._costs[leaders.get(name, name)] += own_costs[name]
                self._members[leaders.get(name, name)].append(name)

    def run(self, missed: Validation) -> tuple[Plan, Validation, SearchSummary]:
        """Returns the best plan and its validation, on samples that the search never saw if there are enough."""
        everything = list(range(len(self._reference.samples)))
        hard = self._failed_stress(missed)
        drifting = drifting_samples(missed, self._reference.samples)
        worst, smallest_first = drifting[0], sorted(drifting, key=self._size_of_sample)
        some_of_them = sorted({worst, *everything[worst % 2 :: 2][: MOST_SEARCHED - 1]})
        can_split = self._reference.has_separate_samples and len(everything) >= FEWEST_TO_SPLIT
        splits = [some_of_them, everything] if can_split else [everything]
        telling = self._reference.samples.loaders[smallest_first[0]]()  # a trace holds every activation
        if only_low_sums_fail(missed):  # Its check does not say which input it failed on.
            hard = [each.name for each in self._reference.stress if isinstance(each, LargestInput)]
        if only_stress_fails(missed):
            splits, telling = [[], *splits[-1:]], next(each for each in self._reference.stress if each.name in hard)
        accumulators_suffice = only_low_sums_fail(missed) and bool(self._accumulator_costs)
        likely = self._suspects(missed, telling) if self._may_search and not accumulators_suffice else []
        for searched in splits:
            terms = self._trials.terms(searched, [index for index in everything if index not in searched], hard)
            if len(searched) > 1 and self._reference.has_separate_samples:
                terms = terms._replace(probe=next((index for index in smallest_first if index in searched), None))
            kept = Nodes() if accumulators_suffice else self._to_keep(terms, likely, missed)
            plan = self._conversion.plan(self._nodes_of(kept))
            validation = missed if accumulators_suffice else self._trials.validate(plan, terms)
            if only_low_sums_fail(validation) and self._may_search:
                plan = self._conversion.plan(self._nodes_of(kept), self._to_accumulate(terms, kept))
                validation = self._trials.validate(plan, terms)
            if validation.passed:
                break
            likely, hard = [kept, *likely], [*hard, *self._failed_stress(validation)]
        nodes = [node for name in self._costs if name in kept for node in self._members[name]]
        return plan, validation, self._trials.summary(nodes, terms)

    def _size_of_sample(self, index: int) -> int:
        return sum(map(np.size, self._reference.samples.loaders[index]().feeds.values()))

    def _failed_stress(self, validation: Validation) -> list[str]:
        return [each.name for each in failed_stress(validation)]

    def _to_keep(self, terms: SearchSettings, likely: Sequence[Nodes], missed: Validation) -> Nodes:
        def plan(kept: Nodes) -> Plan:
            return self._conversion.plan(self._nodes_of(kept), self._accumulator_costs)

        def run(search: Search) -> Nodes:
            if missed.drift == math.inf:  # and so it is on the worst sample, whatever the accumulators
                search.assume(Nodes(), missed)
            if self._is_the_reference(plan(Nodes(self._costs))):
                search.assume(Nodes(self._costs), Validation(runtime="", data="", samples=0), on_the_probe=True)
            return search.run(likely)

        kept, _ = self._trials.search("nodes to keep in FP32", dict(self._costs), self._total_cost, plan, terms, run)
        return kept

    def _is_the_reference(self, plan: Plan) -> bool:
        """Returns whether the plan is all FP32, and so needs no trial.

        FP32 itself may miss a stated metric, though, and a GPU has other kernels.
        """
        rounds = plan.io is IO.LOW or plan.io_names or any(decision.is_low for decision in plan.nodes.values())
        is_mixed = any(low_precision_of(model) is not Precision.FP32 for model in self._conversion.models.values())
        return not (rounds or is_mixed or self._budget.limits) and self._runner.is_emulated

    def _to_accumulate(self, terms: SearchSettings, kept: Nodes) -> Nodes:
        """Returns the products that need an FP32 accumulator, which is all of them if no fewer will do."""
        nodes = self._nodes_of(kept)
        costs = {name: cost for name, cost in self._accumulator_costs.items() if name not in nodes}
        if not costs:
            return Nodes()
        chosen, is_met = self._trials.search(
            "products to sum in FP32",
            costs,
            lambda chosen: math.fsum(costs[name] for name in chosen),
            partial(self._conversion.plan, nodes),
            terms._replace(patience=_PATIENCE_WITH_ACCUMULATORS, late_gain=_LATE_GAIN_WITH_ACCUMULATORS, probe=None),
            lambda search: search.run([]),
        )
        return chosen if is_met else Nodes(costs)

    def _nodes_of(self, kept: Nodes) -> set[str]:
        return {node for name in kept for node in self._members[name]}

    def _total_cost(self, kept: Nodes) -> float:
        nodes = self._nodes_of(kept)

        def is_low(node: ir.Node | None) -> bool:
            return node is not None and self._names[node] not in nodes and self._names[node] in self._low

        casts = sum(
            any(is_low(reader) != is_low(value.producer()) for reader in readers)
            for graph in self._conversion.graphs.values()
            for value, readers in graph.flow.readers.items()
            if value not in graph.flow.constants
        )
        return sum(self._costs[name] for name in sorted(kept)) + _CAST_COST * casts / len(self._names)

    def _suspects(self, missed: Validation, sample: Sample) -> list[Nodes]:
        found = suspects(self._conversion, self._reference, missed, sample, self._budget.max_drift)
        sets = (Nodes(self._names[node] for node in nodes if self._names[node] in self._costs) for nodes in found)
        return [nodes for nodes in dict.fromkeys(sets) if nodes]
