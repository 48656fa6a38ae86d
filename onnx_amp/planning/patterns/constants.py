"""Constants too large or too small for the low type."""

import math
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from onnx_amp.analysis.dataflow import Dataflow
from onnx_amp.graph.constants import constant_of
from onnx_amp.graph.ops import MAC_OPS, MOVEMENT_OPS
from onnx_amp.graph.products import Product
from onnx_amp.options.choices import Precision

ACTIVATION_PEAK = 16.0
"""A factor within this of the limit can overflow on ordinary activations."""


def extreme_constants(flow: Dataflow, precision: Precision) -> Iterator[tuple[ir.Node, str]]:
    """Yields the nodes that read or make one. What becomes of their results is a matter of ranges."""
    huge, tiny = precision.largest / ACTIVATION_PEAK, precision.smallest_normal
    for node in flow.nodes:
        op = flow.op[node]
        limit = precision.largest if op in MAC_OPS or op in MOVEMENT_OPS else huge
        holds = any(not _fits(flow, node, value, limit, tiny) for value in flow.inputs[node] if value in flow.constants)
        made = [flow.constants[value].peak for value in flow.outputs[node] if value in flow.constants]
        holds |= bool(made) and (made[0] > limit or 0 < made[0] < tiny)
        holds |= op == "Pad" and limit < abs(node.attributes.get_float("value", 0.0)) < math.inf
        holds |= op == "Gemm" and not tiny <= abs(Product(node).alpha or 1.0) <= huge
        if holds:
            yield node, f"it has a constant that overflows or vanishes in {precision.name}"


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
