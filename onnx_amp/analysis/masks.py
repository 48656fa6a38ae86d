"""Finds the integer inputs that a graph uses as attention masks, whatever they are named.

`scores + (1 - mask) * -10000` before a Softmax makes sense only for a mask of zeros and ones, and so does `mask * mask`
as the "and" of a query and a key. That is evidence and not certainty, so the proof lists it as an assumption. A mask
that is only cast to bool needs none.
"""

from typing import NamedTuple

import onnx_ir as ir

from onnx_amp.analysis.dataflow import Dataflow, reach
from onnx_amp.graph.constants import constant_of
from onnx_amp.graph.dtypes import tensor_dtype
from onnx_amp.graph.ops import CAST_OPS, RESHAPE_OPS, SOFTMAXES, ops

_COPYING_OPS = RESHAPE_OPS | CAST_OPS | ops("Expand Slice Tile")
_KEEPS_A_CONDITION = _COPYING_OPS | {"Not"}
_BEFORE_SOFTMAX = _COPYING_OPS | ops("Add Clip Max Sum Where")
_WEAKEST_MASK = -1000.0  # nothing is left of a score once this is added to it
_ATTENTION_MASK = 3  # the input of the operator Attention


class _Line(NamedTuple):
    """Holds a tensor's value where the input is 0, and where it is 1."""

    at_zero: float
    at_one: float

    @property
    def hides_one_of_them(self) -> bool:
        return max(self) == 0 and min(self) <= _WEAKEST_MASK


def attention_masks(flow: Dataflow) -> list[ir.Value]:
    """Returns the integer inputs whose use before a Softmax shows that they hold zeros and ones."""
    inputs = [value for value in flow.model.graph.inputs if (dtype := tensor_dtype(value)) and dtype.is_integer()]
    return [value for value in inputs if not value.is_initializer() and _is_mask(flow, value)]


def _is_mask(flow: Dataflow, start: ir.Value) -> bool:
    lines = [(start, _Line(0, 1))]
    for value, line in lines:
        for reader, index in value.uses():
            if _adds_to_scores(flow, reader, index, line):
                return True
            if after := _after(flow, reader, index, line):
                lines.append((reader.outputs[0], after))
    copies = {value for value, line in lines if line == (0, 1)}
    pairings = {node for value in copies for node in value.consumers() if flow.op[node] == "Mul"}
    return any(copies.issuperset(node.inputs) and _selects_scores(flow, node) for node in pairings)


def _adds_to_scores(flow: Dataflow, node: ir.Node, index: int, line: _Line) -> bool:
    op = flow.op[node]
    if op == "Sub" and index == 1:
        op, line = "Add", _Line(-line.at_zero, -line.at_one)
    if not line.hides_one_of_them:
        return False
    return (op, index) == ("Attention", _ATTENTION_MASK) or (op in ("Add", "Sum") and _leads_to_softmax(flow, node))


def _selects_scores(flow: Dataflow, start: ir.Node) -> bool:
    """Returns whether a node's result becomes the condition of a Where before a Softmax."""
    copying = reach([start], lambda node: node.outputs[0].consumers(), flow.is_one_of(_KEEPS_A_CONDITION))
    uses = [use for node in copying for use in node.outputs[0].uses()]
    return any((flow.op[reader], index) == ("Where", 0) and _leads_to_softmax(flow, reader) for reader, index in uses)


def _leads_to_softmax(flow: Dataflow, start: ir.Node) -> bool:
    def onwards(node: ir.Node) -> list[ir.Node]:
        is_on_the_way = node is start or flow.op[node] in _BEFORE_SOFTMAX or flow.is_scaling(node)
        return flow.consumers(node) if is_on_the_way else []

    return any(flow.op[node] in SOFTMAXES for node in reach([start], onwards))


def _after(flow: Dataflow, node: ir.Node, index: int, line: _Line) -> _Line | None:
    """Returns the line of a node's result, if the node copies its operand or combines it with one number."""
    op = flow.op[node]
    if op in _COPYING_OPS:
        return line if index == 0 and tensor_dtype(node.outputs[0]) is not ir.DataType.BOOL else None
    if op == "Neg":
        return _Line(-line.at_zero, -line.at_one)
    if op not in ("Add", "Mul", "Sub") or (number := _number(flow, node.inputs[1 - index])) is None:
        return None
    if op == "Mul":
        return _Line(*(each * number for each in line))
    if op == "Add":
        return _Line(*(each + number for each in line))
    return _Line(*(number - each if index else each - number for each in line))


def _number(flow: Dataflow, value: ir.Value | None) -> float | None:
    if value is not None and (extent := flow.constants.get(value)):
        return extent.low if extent.low == extent.high and extent.is_finite else None
    tensor = constant_of(value)
    return float(tensor.numpy().item()) if tensor is not None and tensor.size == 1 else None
