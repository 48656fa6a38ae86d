"""Floats that say where, not how much. Their error counts in absolute terms, and 16 bits hold three digits."""

from collections.abc import Iterable, Iterator

import onnx_ir as ir

from onnx_amp.analysis.dataflow import Dataflow, reach
from onnx_amp.graph.dtypes import is_float, tensor_dtype
from onnx_amp.graph.ops import CAST_OPS, MAC_OPS, MATRIX_OPS, ops
from onnx_amp.graph.products import Product
from onnx_amp.planning.lists import BOUNDED, NORMS

_POSITION_INPUTS = {
    "AffineGrid": (0,),
    "Ceil": (0,),
    "DeformConv": (2,),
    "Floor": (0,),
    "GridSample": (1,),
    "MaxRoiPool": (1,),
    "Mod": (0, 1),
    "NonMaxSuppression": (0,),
    "OneHot": (0, 1),
    "Range": (0, 1, 2),
    "Resize": (1, 2),
    "RoiAlign": (1,),
    "Round": (0,),
    "Upsample": (1,),
}
_TYPED_APART = ops("OneHot Resize Upsample")  # their data can be low while their positions are not
_LONGEST_GEOMETRIC_SUM = 4  # homogeneous 3D coordinates
_LARGEST_WEIGHT = 16.0


def positions(flow: Dataflow) -> Iterator[tuple[ir.Node, str]]:
    """Finds the floats that become indices, shapes, Resize scales, sampling grids or boxes.

    FP16 cannot count past 2048, and a scale of 1.1 rounded to it gives one column fewer.
    """
    sinks = {node: _POSITION_INPUTS[flow.op[node]] for node in flow.of_type(_POSITION_INPUTS)}
    for node in flow.of_type(CAST_OPS):
        if (dtype := tensor_dtype(node.outputs[0])) and dtype.is_integer():
            sinks[node] = (0,)
    # Before opset 11, Resize's second input is its scales, so the same positions serve.
    values = [value for node, slots in sinks.items() for i, value in enumerate(node.inputs) if i in slots]
    for node in *(node for node in sinks if flow.op[node] not in _TYPED_APART), *_makers(flow, values):
        yield node, "its floats become indices, sizes or coordinates"


def angles(flow: Dataflow) -> Iterator[tuple[ir.Node, str]]:
    """sin(position * frequency): near 30000 FP16 steps by 16, which is more than two whole turns."""
    sinks = flow.of_type(ops("Cos Sin Tan"))
    for node in *sinks, *_makers(flow, [node.inputs[0] for node in sinks]):
        yield node, "it makes or takes an angle for Sin or Cos"


def counts(flow: Dataflow) -> Iterator[tuple[ir.Node, str]]:
    """Finds arithmetic on lengths and positions, from the integers they start as until they meet an activation."""
    starts = flow.of_type(["Range"])
    for node in flow.of_type(CAST_OPS):
        source = tensor_dtype(node.inputs[0])
        if source and source.is_integer() and source.itemsize > 1 and flow.outputs[node]:
            starts.append(node)

    def is_arithmetic_on_counts(node: ir.Node) -> bool:
        return flow.op[node] not in MAC_OPS and flow.learned.isdisjoint(flow.inputs[node])

    def onwards(node: ir.Node) -> list[ir.Node]:
        return [] if flow.op[node] in BOUNDED else flow.consumers(node)

    counting = reach(starts, onwards, is_arithmetic_on_counts)
    # A mean over an image divides by a count far above 65504.
    divisions = [
        reader
        for node in counting
        for reader in onwards(node)
        if flow.op[reader] == "Div" and reader.inputs[1] in node.outputs
    ]
    for node in *counting, *divisions:
        yield node, "it computes with integers, which may be too large for 16 bits to count"


def _makers(flow: Dataflow, values: Iterable[ir.Value | None]) -> list[ir.Node]:
    """Returns the nodes that compute `values`, back to the layers whose activations they start from."""

    def is_maker(node: ir.Node) -> bool:
        if flow.op[node] in MAC_OPS:
            return _is_geometric(flow, node)
        # An activation that layers also read is the network's trunk, not a coordinate yet.
        trunk = not flow.learned.isdisjoint(flow.inputs[node]) and any(
            flow.op[reader] in NORMS or (flow.op[reader] in MAC_OPS and not _is_geometric(flow, reader))
            for reader in flow.consumers(node)
        )
        return flow.op[node] not in NORMS and not trunk

    direct = flow.producers_of([value for value in values if value is not None and is_float(value)])
    return reach(filter(is_maker, direct), flow.producers_until(BOUNDED), is_maker)


def _projects_positions(flow: Dataflow, node: ir.Node) -> bool:
    """Finds integers times anything, or a table far larger than layers' weights times a raw input or probabilities."""
    operands = flow.inputs[node][:2]
    peaks = [flow.constants[value].peak for value in operands if value in flow.constants]
    counted = flow.from_integers.issuperset(flow.variables(node))
    averages = any(flow.op[producer] == "Softmax" for producer in flow.producers(node))
    return counted or (max(peaks, default=0) > _LARGEST_WEIGHT and (averages or flow.learned.isdisjoint(operands)))


def _is_geometric(flow: Dataflow, node: ir.Node) -> bool:
    """Returns whether a product is no layer, but an outer product or a transform of points.

    Keeping it costs next to nothing.
    """
    if flow.op[node] == "DeformConv":
        return True  # it reads offsets, and is kept as a sink
    if flow.op[node] not in MATRIX_OPS or len(node.inputs) < 2:
        return False
    if _projects_positions(flow, node):
        return True
    product = Product(node)
    if flow.op[node] == "Einsum":
        terms, result = product.equation
        if set(filter(str.isalpha, "".join(terms))) <= set(result or ""):
            return True
    else:
        first, second = (value.shape if value is not None else None for value in product.operands)
        depths = product.summed_sizes(0, first) + product.summed_sizes(1, second)
        if known := [depth for depth in depths if isinstance(depth, int)]:
            return known[0] <= _LONGEST_GEOMETRIC_SUM
    return flow.learned.isdisjoint(flow.inputs[node])
