"""The lowest step: from an FP16 plan that is within budget, as many multiply-accumulates in 8 bits as it allows."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial

import onnx_ir as ir

from onnx_amp import progress
from onnx_amp.analysis.dataflow import reach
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
from onnx_amp.tuning.choice import Nodes
from onnx_amp.tuning.conversion import Conversion
from onnx_amp.tuning.findings import Quantising
from onnx_amp.tuning.gradients import STEPS
from onnx_amp.tuning.held_out import split_for_scales
from onnx_amp.tuning.predictor import Predictor
from onnx_amp.tuning.scorers import Errors, Quantised
from onnx_amp.tuning.search import Search
from onnx_amp.tuning.sensitivity import USUAL_WORK
from onnx_amp.tuning.trials import MOST_SEARCHED, SearchSettings, TimeLimit, Trials
from onnx_amp.validation.judge import Judge, only_low_sums_fail
from onnx_amp.validation.stress import LargestInput, failed_stress

_FEWEST_ROWS = 8  # of an activation, for its scale
_WORK_PREDICTED = 3 * USUAL_WORK  # In 8 bits, one input differs from the next far more than in 16.
_LEAST_COST = 1e-4  # of a layer, where all the multiply-accumulates cost 1


class EightBitSearch:
    """Quantises a lone graph. Every other sample calibrates; the rest choose the techniques, and have the last word."""

    def __init__(self, conversion: Conversion, judge: Judge, fp16: Plan, scheme: Scheme, limit: TimeLimit) -> None:
        [self._graph] = conversion.graphs.values()
        self._judge, self._fp16, self._scheme = judge, fp16, scheme
        self._limit, self._trials = limit, Trials(conversion, judge, limit, best_case=True)
        self._predictor = partial(Predictor, conversion, judge.reference)
        self._accumulators = conversion.open_accumulators(fp16)
        self._layers = quantisable(self._graph.flow, fp16, scheme)

    def run(self, floor: float) -> tuple[Plan, Validation, Quantising]:
        """`floor` is the drift of the FP16 plan."""
        seen, held_out, spreads = self._calibrated(self._layers)
        techniques, chosen, validation = self._best_techniques(spreads, self._trials.affordable(held_out))

        total = sum(self._graph.macs.values()) or 1
        open_layers = [name for name in chosen if self._fp16.nodes[name].rule is not Rule.OVERRIDE]
        costs = {name: self._graph.macs[name] / total + _LEAST_COST for name in open_layers}
        hard = [each.name for each in self._judge.reference.stress if isinstance(each, LargestInput)]
        quantised = {name: each.quantisation for name, each in self._plan(chosen).nodes.items() if each.quantisation}
        predictor = self._predictor(lambda graph: [Quantised(quantised)], _WORK_PREDICTED)
        # No gradient passes a step, and the errors of 8 bits are sure to cross one.
        before_steps = set(map(name_of, reach(self._graph.flow.of_type(STEPS), self._graph.flow.producers)))

        def explain(kept: Nodes, failed: Validation) -> Iterator[Errors]:
            self._limit.require_time()
            predictor.predict_on(predictor.telling_input(failed, settings.samples))
            yield {(): floor**2} | predictor.errors(0)

        def is_blind(name: str) -> bool:
            return name in predictor.blind or name in before_steps

        search = Search(costs, self._judge.budget.max_drift, explain, is_blind, self._trials.effort)
        kept = Nodes()
        # In the second round the held-out samples steer the search too, though they still set no scale.
        second = SearchSettings(range(len(self._judge.reference.samples)), [], hard, held_out)
        for settings in SearchSettings(seen[:MOST_SEARCHED], held_out, hard), second:
            sought, known = "layers to keep in 16 bits", {kept: validation}
            kept, _, is_met = self._trials.search(sought, search, partial(self._plan, chosen), settings, known)
            plan, validation = self._validated(self._plan(chosen, kept if is_met else costs), settings)
            if validation.passed:
                break
            hard += [each.name for each in failed_stress(validation)]
        else:
            plan, validation = self._validated(self._plan(chosen, costs), settings)
        left = [name for name in costs if not plan.nodes[name].quantisation]
        summary = self._trials.summary(left, _for_the_verdict(plan, settings))
        return plan, validation, Quantising(techniques=list(techniques), search=summary)

    def rescaled(self) -> tuple[Plan, Validation]:
        """Gives the layers that a replayed plan has in 8 bits new scales, for the weights that it now meets."""
        before = self._fp16.nodes
        layers = [layer for layer in self._layers if before[name_of(layer.node)].quantisation]
        nodes = {name: replace(each, quantisation=None) for name, each in before.items()}
        self._fp16, self._layers = self._fp16.model_copy(update={"nodes": nodes}), layers
        seen, held_out, spreads = self._calibrated(layers)
        _, chosen, _ = self._best_techniques(spreads, self._trials.affordable(held_out))
        plan = self._plan(chosen)
        return plan, self._trials.validate(plan, SearchSettings(seen, held_out, []))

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

    def _validated(self, plan: Plan, settings: SearchSettings) -> tuple[Plan, Validation]:
        """The trials leave out FP16 accumulators. If those tip it over, the few FP16 products ask for FP32 ones."""
        settings = _for_the_verdict(plan, settings)
        validation = self._trials.validate(plan, settings)
        products = [name for name in self._accumulators if not plan.nodes[name].quantisation]
        if not (products and only_low_sums_fail(validation)):
            return plan, validation
        asking = {name: replace(plan.nodes[name], fp32_accumulator=True) for name in products}
        plan = plan.model_copy(update={"nodes": plan.nodes | asking})
        return plan, self._trials.validate(plan, settings)

    def _plan(self, chosen: dict[str, Quantisation], kept: Collection[str] = ()) -> Plan:
        return with_eight_bits(self._fp16, self._graph.flow, chosen, kept)

    def _best_techniques(
        self, spreads: ChannelHistograms, samples: Sequence[int]
    ) -> tuple[list[Technique], dict[str, Quantisation], Validation]:
        """Each is kept if it lessens the drift with every layer quantised. That run's result comes with them."""
        used: list[Technique] = []
        best = quantisations(self._layers, spreads, self._scheme, used)
        least = self._trials.briefly(self._plan(best), samples)
        for technique in progress.track(list(Technique), "Choosing how to quantise"):
            tried = quantisations(self._layers, spreads, self._scheme, [*used, technique])
            if (
                tried != best
                and (result := self._trials.briefly(self._plan(tried), samples)).steady_drift < least.steady_drift
            ):
                used, best, least = [*used, technique], tried, result
        return used, best, least


def _for_the_verdict(plan: Plan, settings: SearchSettings) -> SearchSettings:
    """With no layer in 8 bits, no sample has set a scale, so none must pass by itself."""
    has_scales = any(each.quantisation for each in plan.nodes.values())
    return settings if has_scales else settings._replace(held_out=[], apart=[])


def measure_spreads(source: ir.Model, layers: Sequence[Layer], samples: Samples) -> ChannelHistograms:
    """Holds one sample's activations at a time."""
    spreads = {layer.reads: ChannelHistogram(layer.inputs, layer.channel_axis) for layer in layers}
    observers = [TensorObserver(name, spread.add) for (name, _), spread in spreads.items()]
    if observers:
        observe(source, observers, (sample.feeds for sample in progress.track(samples, "Measuring the activations")))
    return spreads
