"""Finds the integer inputs that a graph uses as attention masks, whatever they are named.

`scores + (1 - mask) * -10000` before a Softmax makes sense only for a mask of zeros and ones. That is evidence and not
certainty, so the proof lists it as an assumption. A mask that is cast to bool needs none.
"""

from typing import NamedTuple

import onnx_ir as ir

from onnx_amp.analysis.dataflow import Dataflow, reach
from onnx_amp.graph.constants import constant_of
from onnx_amp.graph.dtypes import tensor_dtype
from onnx_amp.graph.ops import CAST_OPS, RESHAPE_OPS, ops

_COPYING_OPS = RESHAPE_OPS | CAST_OPS | ops("Expand Slice Tile")
_BEFORE_SOFTMAX = _COPYING_OPS | ops("Add Clip Max Sum Where")
_SOFTMAXES = ops("LogSoftmax Softmax")
_WEAKEST_MASK = -1000.0  # nothing is left of a score once this is added to it
_ATTENTION_MASK = 3  # the input of the operator Attention


class _Line(NamedTuple):
    """What a tensor holds where the input holds 0, and where it holds 1."""

    at_zero: float
    at_one: float

    @property
    def hides_one_of_them(self) -> bool:
        return max(self) == 0 and min(self) <= _WEAKEST_MASK


def additive_masks(flow: Dataflow) -> list[ir.Value]:
    """Returns the integer inputs of which one value adds nothing to a Softmax's scores, and the other hides them."""
    inputs = [value for value in flow.model.graph.inputs if (dtype := tensor_dtype(value)) and dtype.is_integer()]
    return [value for value in inputs if not value.is_initializer() and _is_additive_mask(flow, value)]


def _is_additive_mask(flow: Dataflow, start: ir.Value) -> bool:
    open_values = [(start, _Line(0, 1))]
    for value, line in open_values:
        for reader, index in value.uses():
            if _adds_to_scores(flow, reader, index, line):
                return True
            if after := _after(flow, reader, index, line):
                open_values.append((reader.outputs[0], after))
    return False


def _adds_to_scores(flow: Dataflow, node: ir.Node, index: int, line: _Line) -> bool:
    op = flow.op[node]
    if op == "Sub" and index == 1:
        op, line = "Add", _Line(-line.at_zero, -line.at_one)
    if not line.hides_one_of_them or op not in ("Add", "Sum"):
        return line.hides_one_of_them and (op, index) == ("Attention", _ATTENTION_MASK)

    def onwards(each: ir.Node) -> list[ir.Node]:
        return flow.consumers(each) if each is node or flow.op[each] in _BEFORE_SOFTMAX or flow.is_scaling(each) else []

    return any(flow.op[each] in _SOFTMAXES for each in reach([node], onwards))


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
