"""Rescaling by powers of two, which is exact in FP32."""

import onnx_ir as ir

from onnx_amp.formats.plan import Decision
from onnx_amp.graph.constants import constant_of
from onnx_amp.graph.dtypes import FLOAT
from onnx_amp.graph.walk import graph_of, remove_if_unused
from onnx_amp.rewrite.editor import Editor
from onnx_amp.rewrite.weights import converted

Scaled = dict[tuple[ir.Value, int], ir.Value]
"""This holds each constant that has been divided, by its shift, so that layers which share one still do."""


def rescale(editor: Editor, node: ir.Node, decision: Decision, scaled: Scaled) -> None:
    """Rewrites f(a, b) + c as (f(a / 2**i, b / 2**j) + c / 2**(i+j)) * 2**(i+j).

    Weights that will be packed are divided then.
    """
    shifts = decision.shifts or (0, 0)
    total = sum(shifts)
    for index, (operand, shift) in enumerate(zip(node.inputs, (*shifts, total), strict=False)):
        if operand is None or not shift or (index == 1 and decision.packing):
            continue
        if (tensor := constant_of(operand)) is not None:
            if (operand, shift) not in scaled:
                folded = converted(tensor, FLOAT, 2.0**-shift)
                scaled[operand, shift] = editor.initializer(folded, f"{operand.name}_scaled", graph_of(operand))
            node.replace_input_with(index, scaled[operand, shift])
            remove_if_unused(operand)
        else:
            factor = editor.scalar(2.0**-shift, f"{operand.name}_factor", graph_of(operand))
            node.replace_input_with(index, editor.derive("Mul", [operand, factor], "scaled"))
    if total:
        result = node.outputs[0]
        readers = result.uses()
        factor = editor.scalar(2.0**total, f"{result.name}_factor", graph_of(result))
        editor.interpose(result, editor.derive("Mul", [result, factor], "restored"), readers, "scaled")
