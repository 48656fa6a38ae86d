"""Predicts each node's part in the drift of any converted model, from the same figures that the search chooses by."""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnx_amp import progress
from onnx_amp.formats.plan import Quantisation
from onnx_amp.formats.scheme import Granularity
from onnx_amp.graph.constants import constant_of
from onnx_amp.graph.cost import count_macs
from onnx_amp.graph.eight_bit import layer_of, scheme_of_product, token_scaling
from onnx_amp.graph.ops import op_of, ops
from onnx_amp.graph.prepare import Prepared
from onnx_amp.graph.walk import copied_from, name_of
from onnx_amp.options.choices import Precision
from onnx_amp.planning.eight_bit import Quantiser
from onnx_amp.samples import Sample
from onnx_amp.tuning.scorers import Quantised, Rounding
from onnx_amp.tuning.sensitivity import Sensitivity
from onnx_amp.tuning.trace import TracedTensor


def parts_in_drift(
    reference: Prepared, traced: Sequence[TracedTensor], sample: Sample, precision: Precision
) -> dict[TracedTensor, float]:
    """Returns shares of the squared drift, which add up to 1. A node that has several results counts at its first."""
    producers = {value.name: node for node in reference.model.graph for value in node.outputs}
    layers = {node.name: node for node in reference.model.graph if layer_of(node)}
    owners: dict[str, TracedTensor] = {}
    quantisers = {}
    for each in traced:
        if each.node and (producer := producers.get(each.value.name)):
            owners.setdefault(name_of(producer), each)
            layer = layers.get(each.node.name, producer)  # A folded BatchNorm leaves its result's name to the layer.
            if layer_of(layer) and (quantiser := _quantiser_of(each.node)):
                owners[name_of(layer)], quantisers[name_of(layer)] = each, quantiser
    with progress.task("Predicting what each node adds to the drift"):
        sensitivity, work = Sensitivity(reference.model), sum(count_macs(reference).values())
        storage = sensitivity.storage(precision, dict.fromkeys(name for name, each in owners.items() if each.is_low))
        prediction = sensitivity.predict([sample.feeds], work, lambda: [Rounding(storage), Quantised(quantisers)])
    parts: defaultdict[TracedTensor, float] = defaultdict(float)
    for nodes, error in (each for errors in prediction.errors for each in errors.items()):
        if nodes and nodes[0] in owners:
            parts[owners[nodes[0]]] += min(error, 1e100)
    total = math.fsum(parts.values())
    return {each: part / total for each, part in parts.items() if part}


def _quantiser_of(layer: ir.Node) -> Quantiser | None:
    """Reads the activation's scale, and its equalising, from the nodes before a quantised layer."""
    if not (scheme := scheme_of_product(layer)) or layer.inputs[0] is None:
        return None
    *copies, source = copied_from(layer.inputs[0], ops("Cast DequantizeLinear QuantizeLinear"))
    rounding = next((node for each in copies if (node := each.producer()) and op_of(node) == "QuantizeLinear"), None)
    scale = constant_of(rounding.inputs[1]) if rounding else None
    if scale is None or scale.size != 1:
        return None
    weights = scheme.per(Granularity.CHANNEL)
    quantisation = Quantisation(scheme, weights, float(scale.numpy().item()))
    if tokens := token_scaling(source):
        source, quantisation = tokens.activation, Quantisation(scheme.per(Granularity.TOKEN), weights)
    before = source.producer()
    factors = constant_of(before.inputs[1]) if before and op_of(before) == "Mul" else None
    fractions, exponents = np.frexp(factors.numpy().ravel() if factors is not None and factors.size > 1 else [0.0])
    return Quantiser(quantisation, tuple((1 - exponents).tolist()) if (fractions == 0.5).all() else ())
