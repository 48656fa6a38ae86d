"""The lowest step: from an FP16 plan that is within budget, as many multiply-accumulates in 8 bits as it allows."""

import math
import time
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cache, partial

import onnx_ir as ir

from onnx_amp import progress
from onnx_amp.accuracy.conversion import Conversion
from onnx_amp.accuracy.findings import Quantising
from onnx_amp.accuracy.judge import Judge, only_low_sums_fail
from onnx_amp.accuracy.search import Nodes
from onnx_amp.accuracy.stress import failed_stress
from onnx_amp.accuracy.trials import FEWEST_TO_SPLIT, MOST_SEARCHED, Terms, Trials
from onnx_amp.choices import EightBit
from onnx_amp.graph.eight_bit import Layer
from onnx_amp.graph.types import return_only
from onnx_amp.metrics import Validation
from onnx_amp.plan import Plan, Quantisation, Rule
from onnx_amp.planning.eight_bit import quantisable, with_eight_bits
from onnx_amp.planning.scales import Spread, Spreads, Technique, quantisations
from onnx_amp.runtimes.cpu import CpuRunner
from onnx_amp.samples import Samples

_BROKEN = 1e6  # stands for an infinite drift
_LEAST_COST = 1e-4  # of a layer, where all the multiply-accumulates cost 1


class EightBitSearch:
    """For a lone graph. Every other sample calibrates; the rest choose the techniques, and have the last word."""

    def __init__(self, conversion: Conversion, judge: Judge, fp16: Plan, kind: EightBit, time_limit: float) -> None:
        [self._graph] = conversion.graphs.values()
        self._judge, self._fp16, self._kind = judge, fp16, kind
        self._trials = Trials(conversion, judge, time_limit, best_case=True)
        self._accumulators = conversion.open_accumulators(fp16)
        self._layers = quantisable(self._graph.flow, fp16, kind)

    def run(self) -> tuple[Plan, Validation, Quantising]:
        samples = self._judge.answers.samples
        everything = range(len(samples))
        seen, held_out = (everything[::2], everything[1::2]) if len(samples) >= FEWEST_TO_SPLIT else (everything, [])
        spreads = measure_spreads(self._graph.flow.model, self._layers, samples.subset(seen))
        techniques, chosen = self._best_techniques(spreads, (held_out or seen)[:MOST_SEARCHED])

        total = sum(self._graph.macs.values()) or 1
        open_layers = [name for name in chosen if self._fp16.nodes[name].rule is not Rule.OVERRIDE]
        costs = {name: self._graph.macs[name] / total + _LEAST_COST for name in open_layers}
        hard: list[str] = []
        ranked = cache(partial(self._ranked, chosen, costs, seen[:1], self._trials.terms(seen, held_out, []).deadline))
        for searched, unseen in (seen[:MOST_SEARCHED], held_out), (everything, []):
            terms = self._trials.terms(searched, unseen, hard)
            kept, is_met = self._trials.search(
                "layers to keep in 16 bits",
                costs,
                lambda kept: math.fsum(costs[name] for name in kept),
                lambda kept: self._plan(chosen, kept),
                terms,
                lambda search: search.run_in_order(ranked),
            )
            plan, validation = self._validated(self._plan(chosen, kept if is_met else costs), terms)
            if validation.passed:
                break
            hard = [each.name for each in failed_stress(validation, is_held=self._judge.budget.stress)]
        else:
            plan, validation = self._validated(self._plan(chosen, costs), terms)
        left = [name for name in costs if not plan.nodes[name].quantisation]
        return plan, validation, Quantising(techniques=list(techniques), search=self._trials.summary(left, terms))

    def _ranked(
        self, chosen: dict[str, Quantisation], costs: dict[str, float], samples: Sequence[int], deadline: float
    ) -> list[Nodes]:
        """Each layer is measured alone, and those with the most error for their cost come first.

        If that would take more than half of the time that is left, neighbours are measured together.
        """

        def squared_error(layers: Collection[str]) -> float:
            return min(self._drift({name: chosen[name] for name in layers}, samples), _BROKEN) ** 2

        started = time.monotonic()
        floor, names = squared_error([]), list(costs)
        seconds = (time.monotonic() - started) * len(names)
        size = max(math.ceil(2 * seconds / max(deadline - time.monotonic(), 1e-3)), 1)
        groups = [Nodes(names[start : start + size]) for start in range(0, len(names), size)]
        errors = {group: squared_error(group) - floor for group in progress.track(groups, "Measuring each layer")}
        return sorted(groups, key=lambda group: -errors[group] / math.fsum(costs[name] for name in group))

    def _drift(self, chosen: dict[str, Quantisation], samples: Sequence[int]) -> float:
        """The whole's, where there is one: the worst part's is too unsteady to compare."""
        validation = self._trials.briefly(self._plan(chosen), samples)
        return validation.drift or validation.smooth_drift

    def _validated(self, plan: Plan, terms: Terms) -> tuple[Plan, Validation]:
        """The trials leave out FP16 accumulators. If those tip it over, the few FP16 products ask for FP32 ones."""
        validation = self._trials.validate(plan, terms)
        products = [name for name in self._accumulators if not plan.nodes[name].quantisation]
        if not (products and only_low_sums_fail(validation)):
            return plan, validation
        asking = {name: replace(plan.nodes[name], fp32_accumulator=True) for name in products}
        plan = plan.model_copy(update={"nodes": plan.nodes | asking})
        return plan, self._trials.validate(plan, terms)

    def _plan(self, chosen: dict[str, Quantisation], kept: Collection[str] = ()) -> Plan:
        return with_eight_bits(self._fp16, self._graph.flow, chosen, kept)

    def _best_techniques(
        self, spreads: Spreads, samples: Sequence[int]
    ) -> tuple[list[Technique], dict[str, Quantisation]]:
        """Each is kept if it lessens the drift with every layer quantised."""
        used: list[Technique] = []
        best = quantisations(self._layers, spreads, self._kind, used)
        least = self._drift(best, samples)
        for technique in progress.track(list(Technique), "Choosing how to quantise"):
            tried = quantisations(self._layers, spreads, self._kind, [*used, technique])
            if tried != best and (drift := self._drift(tried, samples)) < least:
                used, best, least = [*used, technique], tried, drift
        return used, best


def measure_spreads(source: ir.Model, layers: Sequence[Layer], samples: Samples) -> Spreads:
    """Holds one sample's activations at a time."""
    spreads = {layer.reads: Spread(layer.inputs, layer.channel_axis) for layer in layers}
    if not spreads:
        return spreads
    model = source.clone()
    values = (*model.graph.inputs, *(value for node in model.graph for value in node.outputs))
    names = {name for name, _ in spreads}
    return_only(model, [value for value in values if value.name in names])
    with CpuRunner(model) as runner:
        for sample in progress.track(samples, "Measuring the activations"):
            activations = runner.infer(sample.feeds)
            for (name, _), spread in spreads.items():
                spread.add(activations[name])
    return spreads
