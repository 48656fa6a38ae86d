"""Decides the operators that ONNX Runtime's optimiser and quantiser write, which only that runtime has kernels for."""

import math

import onnx_ir as ir

from onnx_amp.analysis.dataflow import Dataflow
from onnx_amp.graph.ops import FUSED_NORMS, FUSED_PRODUCTS, of_onnx_runtime
from onnx_amp.graph.ranges import Ranges
from onnx_amp.graph.walk import name_of
from onnx_amp.options.choices import Precision

FUSED_ALLOW = FUSED_PRODUCTS | FUSED_NORMS | of_onnx_runtime("GatherBlockQuantized")
"""These go low. The other pointwise ones take the precision of their neighbours."""


def fused_norm_risk(node: ir.Node, flow: Dataflow, ranges: Ranges, precision: Precision) -> str | None:
    """Returns why a fused norm stays FP32, if it must. Release 1.24 sums its squares in the type of its input."""
    if flow.op[node] not in FUSED_NORMS or precision is Precision.BF16:
        return None
    # What the samples fed replaces an input's default.
    sizes = [ranges.tensors.get(name_of(value)) or flow.constants.get(value) for value in flow.inputs[node]]
    peak = sum(each.peak if each else math.inf for each in sizes)
    if peak == math.inf:
        return "its kernel may sum squares in FP16, and only samples can show that they fit"
    return "its kernel may sum squares in FP16, where these would overflow" if peak**2 > precision.largest else None
