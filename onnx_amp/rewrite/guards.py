"""Adds of zero, which are exact, and keep TensorRT from folding a Cast into an FP32 node."""

from collections.abc import Iterable

import onnx_ir as ir

from onnx_amp.graph.constants import constant_of
from onnx_amp.graph.dtypes import FLOAT, is_float
from onnx_amp.graph.ops import LINEAR_OPS, RECURRENT_OPS, RESHAPE_OPS
from onnx_amp.graph.walk import graph_of, subgraphs
from onnx_amp.rewrite.editor import Editor, redirect


def guard(editor: Editor, node: ir.Node) -> list[ir.Node]:
    """Returns the nodes that it adds."""
    if node.op_type == "If":
        guarded = [value for branch in subgraphs(node) for value in _guard_branch(editor, branch)]
    elif node.op_type in ("Loop", "Scan"):
        guarded = _guard_loop(editor, node)
    else:
        guarded = _guard_operands(editor, node)
    return [producer for value in guarded if (producer := value.producer())]


def _guard_operands(editor: Editor, node: ir.Node) -> list[ir.Value]:
    """Guards the node's operands. An Add after a convolution would become its bias, and guard nothing."""
    count = {**dict.fromkeys(LINEAR_OPS, 2), **dict.fromkeys(RECURRENT_OPS, 1)}.get(node.op_type)
    guarded = []
    for index, operand in enumerate(node.inputs[:count]):
        if operand is not None and _lacks_guard(operand):
            guarded.append(_plus_zero(editor, operand))
            node.replace_input_with(index, guarded[-1])
    return guarded


def _guard_branch(editor: Editor, branch: ir.Graph) -> list[ir.Value]:
    """Guards each result that is only a view of another tensor."""
    makers = [result.producer() for result in branch.outputs]
    views = [index for index, maker in enumerate(makers) if maker and maker.op_type in RESHAPE_OPS - {"Identity"}]
    return _guard_results(editor, branch, views)


def _guard_loop(editor: Editor, loop: ir.Node) -> list[ir.Value]:
    """Guards each slice that the body takes, and each result that is stacked. Its state needs none."""
    (body,) = subgraphs(loop)
    states_end = len(body.inputs) - loop.attributes.get_int("num_scan_inputs", 0)
    # A Loop's body takes a count and a condition before its state, and returns only the condition.
    first_stacked = states_end - 1 if loop.op_type == "Loop" else states_end
    guarded = []
    for piece in filter(is_float, body.inputs[states_end:]):
        readers = piece.uses()
        if all(_is_guard(reader) for reader, _ in readers):
            continue
        guarded.append(_plus_zero(editor, piece))
        redirect(readers, guarded[-1])
    return guarded + _guard_results(editor, body, range(first_stacked, len(body.outputs)))


def _guard_results(editor: Editor, body: ir.Graph, indices: Iterable[int]) -> list[ir.Value]:
    guarded = []
    for index in indices:
        if _lacks_guard(result := body.outputs[index]):
            guarded.append(_plus_zero(editor, result))
            guarded[-1].shape = result.shape
            body.outputs[index] = guarded[-1]
    return guarded


def _lacks_guard(value: ir.Value) -> bool:
    return is_float(value) and constant_of(value) is None and not _is_guard(value.producer())


def _is_guard(node: ir.Node | None) -> bool:
    """Returns whether the node is a guard from an earlier conversion."""
    addend = constant_of(node.inputs[1]) if node and node.op_type == "Add" else None
    return addend is not None and addend.size == 1 and not addend.numpy().any()


def _plus_zero(editor: Editor, value: ir.Value) -> ir.Value:
    dtype = value.dtype or FLOAT
    zero = editor.scalar(0.0, f"{value.name}_zero", graph_of(value), dtype)
    return editor.derive("Add", [value, zero], "guarded", dtype)
