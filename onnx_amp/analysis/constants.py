"""The floats that are known before the model runs, however the exporter spelled them."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from onnx_amp.graph.constants import Extent, fill_of, measure, stored_in
from onnx_amp.graph.dtypes import FLOAT, is_float
from onnx_amp.graph.ops import CAST_OPS, RESHAPE_OPS, ops
from onnx_amp.graph.walk import all_values

_CARRIES_A_CONSTANT = RESHAPE_OPS | CAST_OPS | ops("Expand Tile")
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "Div": np.divide,
    "Mul": np.multiply,
    "Neg": np.negative,
    "Pow": np.power,
    "Reciprocal": np.reciprocal,
    "Sqrt": np.sqrt,
    "Sub": np.subtract,
}
_MEASURED = (FLOAT, ir.DataType.DOUBLE)


def known_extents(
    graph: ir.Graph, op: Mapping[ir.Node, str], invariants: Mapping[ir.Value, ir.Value]
) -> dict[ir.Value, Extent]:
    """Returns the extent of each constant.

    `op` has every node, in order. `invariants` gives the outer value of each body input that no iteration changes.

    An initializer that is also an input counts, as its default is what it will nearly always be.
    """
    stored = {value: stored_in(value) for value in all_values(graph, op)}
    tensors = {value: tensor for value, tensor in stored.items() if tensor is not None and tensor.dtype in _MEASURED}
    for node, name in op.items():
        if name == "ConstantOfShape" and (fill := fill_of(node)).dtype in _MEASURED:
            tensors[node.outputs[0]] = fill
        elif name in CAST_OPS and node.inputs[0] is not None and is_float(node.outputs[0]):
            # Python's 2 and -10**9 are exported as integers. Larger tensors are quantised weights.
            number = stored.get(node.inputs[0])
            if number is not None and number.size == 1 and number.dtype.is_integer():
                tensors[node.outputs[0]] = number
    extents = dict(zip(tensors, measure(list(tensors.values())), strict=True))
    for node, name in op.items():
        if invariants:
            outer = {value: invariants[value] for value in node.inputs if value is not None and value in invariants}
            extents.update((value, extents[source]) for value, source in outer.items() if source in extents)
        if not node.inputs or node.inputs[0] not in extents:
            continue
        if name in _CARRIES_A_CONSTANT and is_float(node.outputs[0]):
            extents[node.outputs[0]] = extents[node.inputs[0]]
        elif name in _ARITHMETIC and (result := _computed(node, name, extents)):
            extents[node.outputs[0]] = result
    return extents


def _computed(node: ir.Node, op: str, extents: dict[ir.Value, Extent]) -> Extent | None:
    """Returns the result of arithmetic whose operands each hold one number."""
    operands = [extents[value] for value in node.inputs if value in extents]
    if len(operands) < len(node.inputs) or any(each.low != each.high or not each.is_finite for each in operands):
        return None
    with np.errstate(all="ignore"):
        number = float(_ARITHMETIC[op](*(each.low for each in operands)))
    return Extent(number, number, max(each.size for each in operands), abs(number)) if np.isfinite(number) else None
