"""Finds the raw input that becomes zero once the graph has shifted and scaled it."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnx_amp.graph.constants import constant_of
from onnx_amp.graph.ops import SHAPE_OPS, op_of
from onnx_amp.graph.walk import name_of, present_inputs

ZeroPoints = dict[str, list[NDArray[np.float64]]]
"""For each input by name, the value that each of the shifts that follow it takes to zero."""


def zero_points(model: ir.Model) -> ZeroPoints:
    return {name_of(value): list(_of_input(value)) for value in model.graph.inputs}


def _of_input(value: ir.Value) -> Iterator[NDArray[np.float64]]:
    """Follows `gain * input + offset` for as long as the graph does nothing else with the input."""
    gain: NDArray[Any] = np.array(1.0)
    offset: NDArray[Any] = np.array(0.0)
    while len(readers := [node for node in value.consumers() if op_of(node) not in SHAPE_OPS]) == 1:
        op, operands = op_of(readers[0]), present_inputs(readers[0])
        constants = [tensor for each in operands if (tensor := constant_of(each)) is not None]
        if op in ("Add", "Div", "Mul", "Sub") and constants and (op != "Div" or operands[0] is value):
            constant = constants[0].numpy().astype(np.float64)
            if op in ("Div", "Mul"):
                if not constant.all():
                    return
                factor = constant if op == "Mul" else 1 / constant
                gain, offset = gain * factor, offset * factor
            else:
                sign = -1 if op == "Sub" and operands[0] is not value else 1
                gain, offset = sign * gain, sign * (offset + constant if op == "Add" else offset - constant)
                yield -offset / gain
        elif op not in ("Cast", "Identity"):
            return
        value = readers[0].outputs[0]
