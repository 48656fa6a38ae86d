"""Constants too large or too small for the low type, and the values that they make so."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnx_amp.graph.constants import constant_of
from onnx_amp.graph.ops import MAC_OPS, MOVEMENT_OPS, ops
from onnx_amp.planning.dataflow import Dataflow
from onnx_amp.planning.lists import BOUNDED
from onnx_amp.precision import Precision

_DROPS_NEGATIVES = ops("Elu Exp Gelu GlobalMaxPool MaxPool ReduceLogSumExp ReduceMax Relu Softplus")
_ACTIVATION_PEAK = 16.0  # a factor within this of the limit can overflow on ordinary activations


class Estimate(NamedTuple):
    """The size of a value that a constant has made extraordinary, taking activations to be near 1."""

    size: float
    """Negative only where that sign is sure, as for a mask."""
    sure: bool
    """False when the constant met a raw input, which it may well be there to bring to an ordinary size."""


_ORDINARY = Estimate(1.0, True)


def extreme_constants(flow: Dataflow, precision: Precision) -> Iterator[tuple[ir.Node, str]]:
    """Follow each extraordinary constant downstream, until the values are of ordinary size again."""
    huge, tiny = precision.largest / _ACTIVATION_PEAK, precision.smallest_normal
    estimates: dict[ir.Value, Estimate] = {}
    for node in flow.nodes:
        op = flow.op[node]
        is_layer = op in MAC_OPS or flow.is_embedding(node)
        limit = precision.largest if is_layer or op in MOVEMENT_OPS else huge
        holds = any(not _fits(flow, node, value, limit, tiny) for value in flow.inputs[node] if value in flow.constants)
        holds |= any(flow.constants[value].peak > limit for value in flow.outputs[node] if value in flow.constants)
        holds |= op == "Pad" and limit < abs(node.attributes.get_float("value", 0.0)) < math.inf
        carried = [estimates[value] for value in flow.inputs[node] if value in estimates]
        if op == "Attention":  # its mask is never an activation, whatever it was made from
            carried = [Estimate(each.size, each.sure or each.size < 0) for each in carried]
        if is_layer:
            carried = [each for each in carried if each.sure and not tiny <= abs(each.size) <= limit]
        if holds:
            yield node, f"it has a constant that overflows or vanishes in {precision.name}"
        elif carried:
            yield node, f"a constant makes its input too large or too small for {precision.name}"
        else:
            continue
        if op not in BOUNDED and op != "Attention" and flow.inputs[node]:
            result = _result(flow, node, estimates)
            if abs(result.size) > huge or (result.sure and 0 < abs(result.size) < tiny):
                estimates.update((value, result) for value in flow.outputs[node] if value not in flow.constants)


def _fits(flow: Dataflow, node: ir.Node, constant: ir.Value, limit: float, tiny: float) -> bool:
    extent, op = flow.constants[constant], flow.op[node]
    if extent.peak > limit:
        return False
    if op == "Div" and constant is node.inputs[1]:  # here every element counts, not only the largest
        tensor = constant_of(constant)
        magnitudes = np.abs(tensor.numpy() if tensor is not None else extent.peak)
        return not np.any((magnitudes > 0) & (magnitudes < max(tiny, 1 / limit)))
    is_bias = extent.size > 1 and (op in ("Add", "Sub") or (op in MAC_OPS and constant not in node.inputs[:2]))
    return is_bias or not 0 < extent.peak < tiny


def _result(flow: Dataflow, node: ir.Node, estimates: dict[ir.Value, Estimate]) -> Estimate:
    op, values = flow.op[node], flow.inputs[node]
    operands = [
        Estimate(flow.constants[value].extreme, True)
        if value in flow.constants
        else estimates.get(value, Estimate(1.0, value in flow.learned))
        for value in values
    ]
    sizes = [each.size for each in operands]
    if op in ("Div", "Mul") or op in MAC_OPS:
        first, second = (*sizes, 1.0)[:2]
        size = first / (second or 1.0) if op == "Div" else first * second
        if any(value in flow.learned and value not in estimates for value in values):
            size = abs(size)
        return Estimate(size, all(each.sure for each in operands))
    if op == "Clip":
        floor, ceiling = (
            flow.constants.get(value) if value is not None else None for value in (*node.inputs, None, None)[1:3]
        )
        size = max(sizes[0], floor.low if floor else -math.inf)
        return Estimate(min(size, ceiling.high) if ceiling and floor else size, operands[0].sure)
    if op in ("Max", "Min"):
        return (max if op == "Max" else min)(operands)
    if op in _DROPS_NEGATIVES and sizes[0] < 0:
        return _ORDINARY
    if op in ("Reciprocal", "Sqrt"):
        return Estimate(abs(sizes[0] or 1.0) ** (0.5 if op == "Sqrt" else -1), operands[0].sure)
    if op in ("Neg", "Sub"):
        operands[-1] = operands[-1]._replace(size=-sizes[-1])
    if op == "Pad":
        operands.append(Estimate(node.attributes.get_float("value", 0.0), True))
    return max(operands, key=lambda each: abs(each.size))
