"""Operators that store a value of their own between steps, which the type of their result says nothing about."""

import onnx_ir as ir

from onnx_amp.graph.ops import FUSED_NORMS, FUSED_POINTWISE, FUSED_PRODUCTS, RECURRENT_OPS, op_of, ops

SCATTERS = ops("ScatterElements ScatterND")
FIRST_GROUP_NORM_WITH_STASH = 21
_NOT_WRITTEN_OUT = ops("CumProd GlobalLpPool LpNormalization LpPool MeanVarianceNormalization")
_FIRST_OPSET_WITH_SCAN = 9
_SEQUENCE_LENGTHS = 4  # the place of that input


def reduction_of(node: ir.Node) -> str:
    """Returns how a scatter combines the updates that meet in one place, and "none" for any other node."""
    return node.attributes.get_string("reduction", "none") if op_of(node) in SCATTERS else "none"


def is_unmeasurable(node: ir.Node, opset: int) -> bool:
    """Returns whether the node rounds something inside itself, in 16 bits, that the emulator cannot."""
    op = op_of(node)
    if op == "com.microsoft.Attention":  # The emulator must know where to cut its projection in three.
        return not (node.inputs[1] and node.inputs[1].shape and node.inputs[1].shape.is_static())
    if node.domain:
        return op not in FUSED_PRODUCTS | FUSED_NORMS | FUSED_POINTWISE
    if op in RECURRENT_OPS:
        has_lengths = any(value is not None for value in node.inputs[_SEQUENCE_LENGTHS : _SEQUENCE_LENGTHS + 1])
        has_rare_settings = "activation_alpha" in node.attributes or "activation_beta" in node.attributes
        return has_lengths or has_rare_settings or opset < _FIRST_OPSET_WITH_SCAN
    if op == "GroupNormalization":
        return opset < FIRST_GROUP_NORM_WITH_STASH
    return (op == "Einsum" and len(node.inputs) > 2) or op in _NOT_WRITTEN_OUT or reduction_of(node) == "mul"
