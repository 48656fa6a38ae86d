"""The layers of a conversion that can step down to 8 bits: their scales, what each gains, and the plans for them."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from onnx_amp.analysis.dataflow import reach
from onnx_amp.formats.plan import Plan, Rule
from onnx_amp.formats.scheme import Scheme
from onnx_amp.graph.eight_bit import Layer
from onnx_amp.graph.walk import name_of
from onnx_amp.planning.eight_bit import Quantiser, neighbours, quantisable, with_eight_bits
from onnx_amp.planning.histogram import ChannelHistogram
from onnx_amp.planning.scales import Quantisers, Scales, Technique
from onnx_amp.text import qualified
from onnx_amp.tuning.calibration import measure_activations
from onnx_amp.tuning.conversion import Conversion, entries_of_graph
from onnx_amp.tuning.gradients import STEPS
from onnx_amp.tuning.groups import WeightGroups
from onnx_amp.tuning.held_out import split_for_scales
from onnx_amp.validation.reference import ReferenceOutputs

_LEAST_COST = 1e-4  # Every layer costs at least this much, where all the multiply-accumulates cost 1.
_WORTH_A_TRIAL = 0.01  # A change is tried only if it touches this share of the layers' work.
_MOST_GROWTH = 8.0  # Room for the stress inputs makes a scale at most this many times as large.
_BORDER = 0.25  # A border between 8 and 16 bits costs this share of what the average layer gains.
_NOT_RUN = "no sample that sets the scales ran it"


def layers_that_ran(
    conversion: Conversion, reference: ReferenceOutputs[Any], plan: Plan, scheme: Scheme
) -> tuple[dict[str, list[Layer]], Plan]:
    """Returns each graph's layers that can step down, and the FP16 plan with the reason why each other product cannot.

    A layer must have run on some sample. Of a replayed plan, only the layers that it has quantised are taken.
    """
    found, reasons = {}, dict[str, str]()
    for name, graph in conversion.graphs.items():
        part, ran = plan.part(name), reference.ranges[name].tensors
        layers, own_reasons = quantisable(graph.flow, part, scheme)
        layers = [each for each in layers if conversion.can_search or part.nodes[name_of(each.node)].quantisation]
        found[name] = [each for each in layers if each.node.outputs[0].name in ran]
        own_reasons |= {name_of(each.node): _NOT_RUN for each in layers if each.node.outputs[0].name not in ran}
        reasons |= {qualified(name, node): why for node, why in own_reasons.items()}
    cleared = {name: replace(each, quantisation=None, equalising=()) for name, each in plan.nodes.items()}
    return found, _with_reasons(plan.with_decisions(cleared), reasons, scheme)


def quantisers_in(plan: Plan) -> dict[str, Quantiser]:
    """Returns how the plan quantises each node that it quantises at all."""
    nodes = plan.nodes.items()
    return {name: Quantiser(each.quantisation, each.equalising) for name, each in nodes if each.quantisation}


def _with_reasons(plan: Plan, reasons: Mapping[str, str], scheme: Scheme) -> Plan:
    """Returns the plan with the reason why each of these nodes does not take the scheme."""
    words = f"not in {scheme.bits} bits"
    changed = {name: replace(plan.nodes[name], reason=f"{words}: {why}") for name, why in reasons.items()}
    return plan.with_decisions(changed)


class EightBitLayers:
    """The calibrated layers of a conversion, by their qualified names.

    Layers that hold the same weights are one choice for the search, which goes by the first one's name.
    """

    def __init__(self, conversion: Conversion, reference: ReferenceOutputs[Any], fp16: Plan, scheme: Scheme) -> None:
        """Calibrates the layers. If `fp16` is a replayed plan, only the layers that it has quantised are taken."""
        self._graphs, self._reference = conversion.graphs, reference
        self._macs = conversion.macs
        ran, self._fp16 = layers_that_ran(conversion, reference, fp16, scheme)
        nodes = {each.node for own in ran.values() for each in own}
        self.seen, self.held_out = split_for_scales(reference, nodes, scheme.bits)
        histograms = measure_activations(reference, ran, self.seen, ChannelHistogram)
        self._layers: dict[str, Layer] = {}
        self._scales, self._before_steps = {}, set[str]()
        for graph, own in ran.items():
            measured = [layer for layer in own if histograms[graph][layer.reads].rows]
            self._scales[graph] = Scales(measured, histograms[graph], scheme)
            self._layers |= {qualified(graph, name_of(layer.node)): layer for layer in measured}
            # No gradient passes a step, and the errors of 8 bits are sure to cross one.
            flow = self._graphs[graph].flow
            self._before_steps |= {
                qualified(graph, name_of(node)) for node in reach(flow.of_type(STEPS), flow.producers)
            }
        names = (qualified(graph, name_of(layer.node)) for graph, own in ran.items() for layer in own)
        self._fp16 = _with_reasons(self._fp16, {name: _NOT_RUN for name in names if name not in self._layers}, scheme)
        movable = {
            name: conversion.first_twins.get(layer.node, layer.source)
            for name, layer in self._layers.items()
            if self._fp16.nodes[name].rule is not Rule.OVERRIDE
        }
        self.groups = WeightGroups(movable)
        """The layers that the search may keep in 16 bits."""
        total = sum(self._macs.values()) or 1
        self.costs = self.groups.summed_costs({name: self._macs[name] / total + _LEAST_COST for name in movable})
        self.borders = self._borders()

    def quantisers(self, techniques: Collection[Technique], towards_stress: float = 0.0) -> dict[str, Quantisers]:
        """Returns the ways to quantise each layer with these techniques.

        The fixed scales go the share `towards_stress` of the way from the samples' peaks to those of the stress inputs.
        """
        found: dict[str, Quantisers] = {}
        for graph, scales in self._scales.items():
            usual, stressed = self._reference.ranges[graph].tensors, self._reference.stress_ranges[graph].tensors
            growth = {name: stressed[name].peak / each.peak for name, each in usual.items() if 0 < each.peak < math.inf}
            own = scales.quantisers(
                techniques, {name: min(each, _MOST_GROWTH) ** towards_stress for name, each in growth.items()}
            )
            found |= {qualified(graph, name): each for name, each in own.items()}
        return found

    @property
    def have_outliers(self) -> bool:
        return any(scales.has_outliers for scales in self._scales.values())

    @property
    def have_faint_channels(self) -> bool:
        return any(scales.has_faint_channels for scales in self._scales.values())

    def are_worth_a_trial(self, names: Collection[str]) -> bool:
        """Returns whether these layers do enough of the work for a change in them to be worth a trial."""
        return sum(self._macs[name] for name in names) > _WORTH_A_TRIAL * sum(self._macs[name] for name in self._layers)

    def plan(self, quantisers: Mapping[str, Quantiser], kept: Collection[str]) -> Plan:
        """Returns the FP16 plan with the `quantisers` applied, except to the `kept` choices, which stay in 16 bits."""
        left = dict.fromkeys(self.groups.members_of(kept))
        parts = {
            name: with_eight_bits(
                self._fp16.part(name), graph.flow, entries_of_graph(name, quantisers), entries_of_graph(name, left)
            )
            for name, graph in self._graphs.items()
        }
        return self._fp16.with_decisions(Plan.joined(parts).nodes)

    def grouped_by_activation(self, names: Collection[str]) -> list[tuple[str, ...]]:
        """Groups these layers by their activation, which is quantised once for them all."""
        groups = defaultdict(list)
        for name, layer in self._layers.items():
            if name in names:
                groups[layer.activation].append(name)
        return list(map(tuple, groups.values()))

    def is_blind(self, unpredicted: set[str], choice: str) -> bool:
        """Returns whether a layer of the choice is `unpredicted`, or lies before a step that stops gradients."""
        return self.groups.has_any(choice, unpredicted) or self.groups.has_any(choice, self._before_steps)

    def _borders(self) -> dict[tuple[str, str], float]:
        cost = _BORDER * sum(self.costs.values()) / max(len(self.costs), 1)
        borders = {}
        for name, graph in self._graphs.items():
            for pair in neighbours(graph.flow, entries_of_graph(name, self._layers).values()):
                first, second = (self.groups.leaders.get(qualified(name, node)) for node in pair)
                if first and second and first != second and (second, first) not in borders:
                    borders[first, second] = cost
        return borders
