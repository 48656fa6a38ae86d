"""Mends a plan that missed its budget, by the cheapest steps up: an FP32 accumulator, and only then FP32.

The search first finds the nodes that need FP32 even if every other product has such an accumulator. It then finds the
products that need theirs.
"""

import math
from collections.abc import Iterable, Iterator
from functools import partial

from onnx_amp.formats.plan import Plan, Rule
from onnx_amp.graph.summary import low_precision_of
from onnx_amp.graph.walk import name_of
from onnx_amp.metrics.result import Validation
from onnx_amp.options.choices import IO, Precision
from onnx_amp.planning.planner import runs_low
from onnx_amp.text import qualified
from onnx_amp.tuning.choice import Nodes, cheapest, predicted, worst_of
from onnx_amp.tuning.conversion import Conversion, entries_of_graph
from onnx_amp.tuning.faults import steps_before_counts
from onnx_amp.tuning.findings import SearchSummary
from onnx_amp.tuning.groups import WeightGroups
from onnx_amp.tuning.predictor import PredictionInput, Predictor
from onnx_amp.tuning.scorers import Accumulators, Errors, RoundingScorer, Scorer
from onnx_amp.tuning.search import Effort, Search, SearchResult
from onnx_amp.tuning.trials import FEWEST_TO_SPLIT, MOST_SEARCHED, SearchSettings, TimeLimit, Trials, largest_inputs
from onnx_amp.validation.judge import Judge, drifting_samples, only_low_sums_fail
from onnx_amp.validation.stress import failed_stress, only_stress_fails

_NODES, _ACCUMULATORS = range(2)  # These are the indices of the two scorers.
_ELEMENTWISE_COST = 0.02  # All the other nodes cost this much in FP32, where all the multiply-accumulates cost 1.
_MOST_ROUNDS = 4  # Each round ends with the whole verdict. The last runs every stress input, and sums all in FP32.
_WHOLLY_WRONG = 0.5  # An output with this much drift is wholly wrong.
_SAFE_FROM_FAULTS = 0.01  # An operand that broke an output may then move by this share of what it did.
_CAUTION = 0.25  # FP16 accumulators get this share of the squared drift that is left.
_EFFORT_ON_ACCUMULATORS = Effort(runs=3, trials=0, least_gain=0.3)  # One FP32 accumulator too many costs little.


class Repair:
    """The search for the nodes that need FP32, and for the products that need an FP32 accumulator.

    Products that hold the same weights are one choice, which goes by the first one's name.
    """

    def __init__(self, conversion: Conversion, judge: Judge, limit: TimeLimit, effort: Effort | None = None) -> None:
        self._conversion, self._judge, self._reference = conversion, judge, judge.reference
        self._limit, self._trials = limit, Trials(conversion, judge, limit)
        self._predictor = Predictor(conversion, judge.reference, self._scorers)
        self._first = conversion.plan()
        graphs = conversion.graphs.items()
        names = {node: qualified(name, name_of(node)) for name, graph in graphs for node in graph.flow.nodes}
        macs = conversion.macs
        total = sum(macs.values()) or 1
        own_costs = {name: macs.get(name, 0) / total + _ELEMENTWISE_COST / len(names) for name in self._first.nodes}
        self._accumulator_costs = {name: own_costs[name] for name in conversion.open_accumulators(self._first)}
        movable = {
            name: conversion.first_twins.get(node, node)
            for node, name in names.items()
            if runs_low(node, self._first.nodes[name]) and self._first.nodes[name].rule is not Rule.OVERRIDE
        }
        self._groups = WeightGroups(movable)
        costs = self._groups.summed_costs(own_costs)
        self._search = Search(
            costs, judge.budget.max_drift, self._explain, self._is_blind, effort or self._trials.effort
        )
        self._faults: Errors = {}
        """The errors that were found by tracing faults, which no gradient shows."""

    def run(self, missed: Validation) -> tuple[Plan, Validation, SearchSummary]:
        """Returns the best plan and its validation, on samples that the search never saw if there are enough."""
        everything = list(range(len(self._reference.samples)))
        # The check of FP16 accumulators does not say which input it failed on.
        stress = largest_inputs(self._judge) if only_low_sums_fail(missed) else []
        worst = drifting_samples(missed, self._reference.samples)[0]
        searched = everything
        if only_stress_fails(missed):
            searched = []
        elif self._reference.has_separate_samples and len(everything) >= FEWEST_TO_SPLIT:
            searched = sorted({worst, *everything[worst % 2 :: 2][: MOST_SEARCHED - 1]})
        kept, accumulated, validation, is_met = Nodes(), Nodes(), missed, True
        for rounds_left in reversed(range(_MOST_ROUNDS)):
            stress += [each.name for each in (failed_stress(validation) if rounds_left else self._reference.stress)]
            self._settings = SearchSettings(searched, [index for index in everything if index not in searched], stress)
            if not self._lacks_accumulators(validation, kept, accumulated):
                kept, result, is_met = self._search_nodes(kept, validation)
                accumulated = self._predict_accumulators(kept, result) if is_met else Nodes()
            elif rounds_left:
                accumulated = self._search_accumulators(kept, accumulated, validation)
            if not rounds_left:
                accumulated = Nodes(self._open_accumulators(kept))
            plan = self._conversion.plan(self._groups.members_of(kept), accumulated)
            validation = self._trials.validate(plan, self._settings)
            if validation.passed or self._limit.is_reached or not is_met:
                break
            if not only_stress_fails(validation):  # The held-out samples failed, so they join the search.
                searched = everything
        return plan, validation, self._trials.summary(self._groups.members_of(kept), self._settings)

    def _lacks_accumulators(self, validation: Validation, kept: Nodes, accumulated: Nodes) -> bool:
        """Returns whether only FP16 accumulators failed, and some product could still be given an FP32 one."""
        return only_low_sums_fail(validation) and not accumulated.issuperset(self._open_accumulators(kept))

    def _search_nodes(self, start: Nodes, failed: Validation) -> SearchResult:
        """Searches for the nodes that need FP32, starting from a set that `failed`."""
        everything, known = Nodes(self._search.costs), {}
        if self._needs_no_trial(self._best_case(everything)):
            known[everything] = Validation(runtime="", data="", samples=0)
        known[start] = failed
        return self._trials.search("nodes to keep in FP32", self._search, self._best_case, self._settings, known)

    def _predict_accumulators(self, kept: Nodes, result: Validation) -> Nodes:
        """Returns the products that probably need an FP32 accumulator, without a trial.

        Runs with FP16 accumulators are slow, so it makes a cautious choice and leaves it to the verdict to confirm
        that.
        """
        underrated = result.smooth_drift**2 / (predicted(self._search.errors, kept) or math.inf)
        room = (1 - result.excess**2) * self._judge.budget.max_drift**2 * _CAUTION / max(underrated, 1)
        costs = self._open_accumulators(kept)
        chosen = cheapest(costs, self._accumulator_errors(kept), room)
        saved = math.fsum(cost for name, cost in costs.items() if name not in chosen)
        return chosen if saved > _EFFORT_ON_ACCUMULATORS.least_gain * math.fsum(costs.values()) else Nodes(costs)

    def _search_accumulators(self, kept: Nodes, start: Nodes, failed: Validation) -> Nodes:
        """Returns the products that need an FP32 accumulator, which is all of them if no fewer will do."""
        costs = self._open_accumulators(kept)

        def explain(chosen: Nodes, result: Validation) -> Iterator[Errors]:
            self._predict_on(self._predictor.worst_input(result, self._settings.samples))
            yield {(): failed.drift**2} | self._accumulator_errors(kept)

        search = Search(costs, self._judge.budget.max_drift, explain, effort=_EFFORT_ON_ACCUMULATORS)
        plan = partial(self._conversion.plan, self._groups.members_of(kept))
        found = self._trials.search(
            "layers that need their sums in FP32", search, plan, self._settings, {start: failed}
        )
        return found.kept if found.is_met or self._limit.is_reached else Nodes(costs)

    def _accumulator_errors(self, kept: Nodes) -> Errors:
        """Returns the error of each open FP16 accumulator.

        One that cannot be predicted is not worth a trial, so it gets an infinite error.
        """
        errors = self._predictor.errors(_ACCUMULATORS)
        return {
            (name,): math.inf if self._is_blind(name) else errors.get((name,), 0.0)
            for name in self._open_accumulators(kept)
        }

    def _explain(self, kept: Nodes, failed: Validation) -> Iterator[Errors]:
        """Yields a prediction on the input that failed, and then one that also has the faults traced on that input.

        Gradients cannot account for a broken output, so for that it yields only the second.
        """
        which = self._predictor.worst_input(failed, self._settings.samples)
        is_broken = failed.smooth_drift == math.inf
        if not self._predictor.has_predicted:
            self._predict_on(which)
            # The next input may well cross such a step, even if none of these did.
            if counts := list(self._predictor.behind_steps(which, self._first, steps_before_counts)):
                self._blame(counts, kept, math.inf)
                is_broken = False
        elif not is_broken:
            self._predict_on(which)
        scores = self._groups.summed_errors(self._predictor.errors(_NODES))
        if not is_broken:
            yield worst_of(scores, self._faults)
        self._limit.require_time()
        faults = self._predictor.behind_faults(which, self._first, self._best_case(kept), failed)
        self._blame(faults, kept, failed.smooth_drift)
        yield worst_of(scores, self._faults)

    def _blame(self, faults: Iterable[Errors], kept: Nodes, drift: float) -> None:
        """Turns each node's share in a fault into an error, and adds that to the known faults.

        An output that is wholly wrong leaves nothing to trade, so the nodes that cause it get an infinite error.
        """
        for shares in map(self._groups.summed_errors, faults):
            total = predicted(shares, kept)
            if drift >= _WHOLLY_WRONG or total == math.inf:  # An infinite share is an overflow, and is the whole cause.
                needed = cheapest(self._search.costs, shares, total * _SAFE_FROM_FAULTS**2)
                self._faults |= {(name,): math.inf for name in self._search.costs if name in needed}
            elif total:
                self._faults = worst_of(
                    self._faults, {nodes: each / total * drift**2 for nodes, each in shares.items()}
                )

    def _predict_on(self, which: PredictionInput) -> None:
        self._limit.require_time()
        self._predictor.predict_on(which)

    def _is_blind(self, name: str) -> bool:
        return self._groups.has_any(name, self._predictor.blind)

    def _scorers(self, graph: str) -> list[Scorer]:
        return [
            RoundingScorer(self._predictor.storage(graph, self._first)),
            Accumulators(entries_of_graph(graph, self._accumulator_costs)),
        ]

    def _best_case(self, kept: Nodes) -> Plan:
        """Returns the plan with the `kept` choices in FP32, and every FP32 accumulator that the search may give."""
        return self._conversion.plan(self._groups.members_of(kept), self._accumulator_costs)

    def _open_accumulators(self, kept: Nodes) -> dict[str, float]:
        """Returns the cost of an FP32 accumulator, for each product that may have one and is not kept in FP32."""
        costs = self._accumulator_costs
        return {name: cost for name, cost in costs.items() if self._groups.leaders.get(name) not in kept}

    def _needs_no_trial(self, plan: Plan) -> bool:
        """Returns whether the plan is all FP32, and so is sure to pass.

        That is not sure under a stated metric, which FP32 itself may miss, or on a GPU, which has other kernels.
        """
        rounds = plan.io is IO.LOW or plan.io_names or any(decision.is_low for decision in plan.nodes.values())
        is_mixed = any(low_precision_of(model) is not Precision.FP32 for model in self._conversion.models.values())
        return not (rounds or is_mixed or self._judge.budget.limits) and self._judge.runner.is_emulated
