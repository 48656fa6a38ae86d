"""Tells the outputs that may be probabilities from those whose values are merely small."""

import onnx_ir as ir

from onnx_amp.graph.ops import MAC_OPS, op_of, ops
from onnx_amp.graph.walk import all_nodes, name_of, values_read

_SQUASHING_OPS = ops("Clip Erf Exp Gelu HardSigmoid Mish Pow Sigmoid Softmax Softplus Tanh")
"""They can take an ordinary value to one near zero, which keeps few of its digits."""


def unsquashed_outputs(model: ir.Model) -> set[str]:
    """Returns the outputs that nothing has squashed since the last layer.

    Their small values are as exact as large ones.
    """
    squashed: set[ir.Value] = set()
    for node in all_nodes(model.graph):
        op, read = op_of(node), values_read(node)
        # A product passes it on only from both sides, as when masks are weighted by class probabilities.
        passes_on = squashed.issuperset(read[:2]) if op in MAC_OPS else not squashed.isdisjoint(read)
        if passes_on or op in _SQUASHING_OPS or node.domain:
            squashed.update(node.outputs)
    return {name_of(value) for value in model.graph.outputs if value not in squashed}
