"""Predicts each node's part in the drift of any converted model, from the same figures that the search chooses by."""

import math
from collections import defaultdict
from collections.abc import Sequence

import onnx_ir as ir

from onnx_amp import progress
from onnx_amp.formats.plan import Quantisation
from onnx_amp.formats.scheme import Granularity
from onnx_amp.graph.cost import count_macs
from onnx_amp.graph.eight_bit import layer_of, rounding_behind, scheme_of_product
from onnx_amp.graph.prepare import Prepared
from onnx_amp.graph.walk import name_of
from onnx_amp.options.choices import Precision
from onnx_amp.planning.eight_bit import Quantiser
from onnx_amp.samples.sample import Sample
from onnx_amp.tuning.scorers import QuantisedLayers, RoundingScorer
from onnx_amp.tuning.sensitivity import Sensitivity
from onnx_amp.tuning.trace import TracedTensor


def parts_in_drift(
    reference: Prepared, traced: Sequence[TracedTensor], sample: Sample, precision: Precision
) -> dict[TracedTensor, float]:
    """Returns each traced tensor's share of the outputs' squared drift. The shares add up to 1.

    A node that has several results is counted at its first.
    """
    producers = {value.name: node for node in reference.model.graph for value in node.outputs}
    layers = {node.name: node for node in reference.model.graph if layer_of(node)}
    mixed = next((each.node.graph for each in traced if each.node), None)
    # With a scale for each token, a Mul makes the layer's result, so the layer itself is found by its name.
    converted = {node.name: node for node in mixed or ()}
    owners: dict[str, TracedTensor] = {}
    quantisers = {}
    for each in traced:
        if each.node and (producer := producers.get(each.value.name)):
            owners.setdefault(name_of(producer), each)
            layer = layers.get(each.node.name, producer)  # A folded BatchNorm leaves its result's name to the layer.
            if layer_of(layer) and (quantiser := _quantiser_of(converted.get(layer.name, each.node))):
                owners[name_of(layer)], quantisers[name_of(layer)] = each, quantiser
    with progress.task("Predicting what each node adds to the drift"):
        sensitivity, work = Sensitivity(reference.model), sum(count_macs(reference).values())
        storage = sensitivity.storage(precision, dict.fromkeys(name for name, each in owners.items() if each.is_low))
        prediction = sensitivity.predict(
            [sample.feeds], work, lambda: [RoundingScorer(storage), QuantisedLayers(quantisers)]
        )
    parts: defaultdict[TracedTensor, float] = defaultdict(float)
    for nodes, error in (each for errors in prediction.errors for each in errors.items()):
        if nodes and nodes[0] in owners:
            parts[owners[nodes[0]]] += min(error, 1e100)
    total = math.fsum(parts.values())
    return {each: part / total for each, part in parts.items() if part}


def _quantiser_of(layer: ir.Node) -> Quantiser | None:
    """Reads from a converted graph how a layer is quantised. Returns None unless its activation has one known scale."""
    scheme, activation = scheme_of_product(layer), layer.inputs[0]
    rounded = rounding_behind(activation) if activation else None
    if not (scheme and rounded) or rounded.scale is None or rounded.scale.size != 1:
        return None
    weights = scheme.per(Granularity.CHANNEL)
    if rounded.peaks:
        return Quantiser(Quantisation(scheme.per(Granularity.TOKEN), weights), rounded.equalising)
    return Quantiser(Quantisation(scheme, weights, float(rounded.scale.numpy().item())), rounded.equalising)
