"""The lowest step: from an FP16 plan that is within budget, as many multiply-accumulates in 8 bits as it allows."""

import math
import time
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cache, partial

import onnx_ir as ir

from onnx_amp import progress
from onnx_amp.errors import InputError
from onnx_amp.execution.observers import TensorObserver, observe
from onnx_amp.formats.plan import Plan, Quantisation, Rule
from onnx_amp.formats.scheme import Scheme
from onnx_amp.graph.eight_bit import Layer
from onnx_amp.graph.walk import name_of
from onnx_amp.metrics import Validation
from onnx_amp.planning.eight_bit import quantisable, with_eight_bits
from onnx_amp.planning.scales import ChannelHistogram, ChannelHistograms, Technique, quantisations
from onnx_amp.samples import Samples
from onnx_amp.text import counted
from onnx_amp.tuning.conversion import Conversion
from onnx_amp.tuning.findings import Quantising
from onnx_amp.tuning.held_out import split_for_scales
from onnx_amp.tuning.search import Nodes
from onnx_amp.tuning.trials import MOST_SEARCHED, SearchSettings, Trials
from onnx_amp.validation.judge import Judge, only_low_sums_fail
from onnx_amp.validation.stress import LargestInput, failed_stress

_FEWEST_ROWS = 8  # of an activation, for its scale
_BROKEN = 1e6  # stands for an infinite drift
_LEAST_COST = 1e-4  # of a layer, where all the multiply-accumulates cost 1


class EightBitSearch:
    """Quantises a lone graph. Every other sample calibrates; the rest choose the techniques, and have the last word."""

    def __init__(self, conversion: Conversion, judge: Judge, fp16: Plan, scheme: Scheme, time_limit: float) -> None:
        [self._graph] = conversion.graphs.values()
        self._judge, self._fp16, self._scheme = judge, fp16, scheme
        self._trials = Trials(conversion, judge, time_limit, best_case=True)
        self._accumulators = conversion.open_accumulators(fp16)
        self._layers = quantisable(self._graph.flow, fp16, scheme)

    def run(self) -> tuple[Plan, Validation, Quantising]:
        seen, held_out, spreads = self._calibrated(self._layers)
        techniques, chosen = self._best_techniques(spreads, held_out[:MOST_SEARCHED])

        total = sum(self._graph.macs.values()) or 1
        open_layers = [name for name in chosen if self._fp16.nodes[name].rule is not Rule.OVERRIDE]
        costs = {name: self._graph.macs[name] / total + _LEAST_COST for name in open_layers}
        hard = [each.name for each in self._judge.reference.stress if isinstance(each, LargestInput)]
        ranked = cache(partial(self._ranked, chosen, costs, seen[:1], self._trials.terms(seen, held_out, []).deadline))
        for is_last in False, True:
            terms = self._trials.terms(seen[:MOST_SEARCHED], held_out, hard)
            if is_last:  # The held-out samples now steer the search too, though they still set no scale.
                others = [index for index in range(len(self._judge.reference.samples)) if index not in held_out]
                terms = self._trials.terms(others, [], hard)._replace(apart=held_out)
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
            hard = [*hard, *(each.name for each in failed_stress(validation))]
        else:
            plan, validation = self._validated(self._plan(chosen, costs), terms)
        left = [name for name in costs if not plan.nodes[name].quantisation]
        return plan, validation, Quantising(techniques=list(techniques), search=self._trials.summary(left, terms))

    def rescaled(self) -> tuple[Plan, Validation]:
        """Gives the layers that a replayed plan has in 8 bits new scales, for the weights that it now meets."""
        before = self._fp16.nodes
        layers = [layer for layer in self._layers if before[name_of(layer.node)].quantisation]
        nodes = {name: replace(each, quantisation=None) for name, each in before.items()}
        self._fp16, self._layers = self._fp16.model_copy(update={"nodes": nodes}), layers
        seen, held_out, spreads = self._calibrated(layers)
        _, chosen = self._best_techniques(spreads, held_out[:MOST_SEARCHED])
        plan = self._plan(chosen)
        return plan, self._trials.validate(plan, self._trials.terms(seen, held_out, []))

    def _calibrated(self, layers: Sequence[Layer]) -> tuple[list[int], list[int], ChannelHistograms]:
        """Returns the samples that set the scales, those that are held out, and what the first showed."""
        samples, model = self._judge.reference.samples, self._graph.flow.model
        seen, held_out = split_for_scales(samples, self._judge.reference.items, model, {each.node for each in layers})
        spreads = measure_spreads(model, layers, samples.subset(seen))
        if (rows := max((spread.rows for spread in spreads.values()), default=_FEWEST_ROWS)) < _FEWEST_ROWS:
            raise InputError(
                f"8 bits need more samples: the half that sets the scales gave each layer {counted(rows, 'row')}, "
                f"and it needs {_FEWEST_ROWS}. Give a few dozen different ones from real traffic."
            )
        return seen, held_out, spreads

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
        """Returns the drift of the whole output, where there is one. The worst part's is too unsteady to compare."""
        validation = self._trials.briefly(self._plan(chosen), samples)
        return validation.drift or validation.smooth_drift

    def _validated(self, plan: Plan, terms: SearchSettings) -> tuple[Plan, Validation]:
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
        self, spreads: ChannelHistograms, samples: Sequence[int]
    ) -> tuple[list[Technique], dict[str, Quantisation]]:
        """Each is kept if it lessens the drift with every layer quantised."""
        used: list[Technique] = []
        best = quantisations(self._layers, spreads, self._scheme, used)
        least = self._drift(best, samples)
        for technique in progress.track(list(Technique), "Choosing how to quantise"):
            tried = quantisations(self._layers, spreads, self._scheme, [*used, technique])
            if tried != best and (drift := self._drift(tried, samples)) < least:
                used, best, least = [*used, technique], tried, drift
        return used, best


def measure_spreads(source: ir.Model, layers: Sequence[Layer], samples: Samples) -> ChannelHistograms:
    """Holds one sample's activations at a time."""
    spreads = {layer.reads: ChannelHistogram(layer.inputs, layer.channel_axis) for layer in layers}
    observers = [TensorObserver(name, spread.add) for (name, _), spread in spreads.items()]
    if observers:
        observe(source, observers, (sample.feeds for sample in progress.track(samples, "Measuring the activations")))
    return spreads
