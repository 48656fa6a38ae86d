"""Multiply-accumulates by node: the measure of how much of a model's work is in each precision."""

import math
import statistics
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import onnx
import onnx_ir as ir

from onnx_amp.graph.constants import constant_of
from onnx_amp.graph.ops import LINEAR_OPS, RECURRENT_OPS, of_onnx_runtime, op_of, ops
from onnx_amp.graph.prepare import Prepared
from onnx_amp.graph.products import CONVOLUTIONS, Product, StaticShapes
from onnx_amp.graph.types import inferred
from onnx_amp.graph.walk import all_nodes, name_of, nodes_inside, present_inputs, proto_graphs

StaticShape = tuple[int, ...]
_NOMINAL_SIZE = 128  # of a dynamic dimension other than the batch
_OPERANDS_READ = 4
_ENDLESS = 2**31 - 1  # Exporters give a while loop such a count of steps.


def _product(node: ir.Node, shapes: StaticShapes) -> int:
    return Product(node).work(shapes)


def _recurrent(node: ir.Node, shapes: StaticShapes) -> int:
    sequence, weights, recurrence = (shapes[node.inputs[index]] for index in range(3))
    return math.prod(sequence[:2]) * (math.prod(weights) + math.prod(recurrence))


def _packed_weights(node: ir.Node, shapes: StaticShapes) -> int:
    return math.prod(shapes[node.inputs[0]]) * node.attributes.get_int("N", 0)


def _attention(node: ir.Node, shapes: StaticShapes) -> int:
    """Counts the scores and the mean of the values. Queries that come packed with their keys attend to themselves."""
    queries, keys = Product(node).operands
    return 2 * math.prod(shapes[node.outputs[0]]) * (shapes[queries][1] if keys is None else shapes[keys][-2])


def _projected_attention(node: ir.Node, shapes: StaticShapes) -> int:
    """Counts ONNX Runtime's Attention, which also holds the layer that makes the queries, keys and values."""
    tokens, width = shapes[node.inputs[0]], shapes[node.inputs[1]][-1]
    return math.prod(tokens) * width + 2 * math.prod(tokens[:-1]) * tokens[-2] * width // 3


_OTHER_MATRICES = ops("MatMulInteger QLinearMatMul") | of_onnx_runtime(
    "DynamicQuantizeMatMul FusedGemm FusedMatMul FusedMatMulActivation GemmFastGelu MatMulIntegerToFloat QGemm "
    "TransposeMatMul"
)
_FAMILIES: dict[frozenset[str], Callable[[ir.Node, StaticShapes], int]] = {
    LINEAR_OPS | CONVOLUTIONS | _OTHER_MATRICES: _product,
    RECURRENT_OPS: _recurrent,
    ops("Attention") | of_onnx_runtime("GroupQueryAttention MultiHeadAttention"): _attention,
    of_onnx_runtime("Attention QAttention"): _projected_attention,
    of_onnx_runtime("MatMulBnb4 MatMulNBits"): _packed_weights,
}
_RULES = {op: rule for family, rule in _FAMILIES.items() for op in family}

_WITHOUT_PRODUCTS = of_onnx_runtime(
    "BiasAdd BiasGelu BiasSplitGelu DequantizeLinear EmbedLayerNormalization FastGelu GatherBlockQuantized Gelu "
    "GroupNorm QuantizeLinear QuickGelu RotaryEmbedding SkipGroupNorm SkipLayerNormalization "
    "SkipSimplifiedLayerNormalization"
)


def counted_tensors(node: ir.Node) -> list[ir.Value]:
    """Returns the tensors whose shapes give the node's work. A node with no products has none."""
    if op_of(node) not in _RULES:
        return []
    return [value for value in (*node.inputs[:_OPERANDS_READ], *node.outputs[:1]) if value is not None and value.name]


def count_macs(prepared: Prepared, measured: Mapping[str, StaticShape] | None = None) -> dict[str, int]:
    """Returns the multiply-accumulates by node name.

    Shapes come from `measured`, or else from inference at a nominal input size.
    """
    every_node = all_nodes(prepared.model.graph)
    nodes = [node for node in every_node if op_of(node) in _RULES or (_is_opaque(node) and _weight_size(node))]
    values = dict.fromkeys(value for node in nodes for value in counted_tensors(node))
    declared = {name_of(value): value.shape.numpy() for value in values if value.shape and value.shape.is_static()}
    # Some exporters write -1 for a dynamic size.
    shapes = {name: shape for name, shape in declared.items() if min(shape) >= 0}
    shapes |= measured or {}
    if any(value.name not in shapes for value in values):
        shapes = _nominal_shapes(prepared.typed) | shapes
    by_value: StaticShapes = {value: shapes[name_of(value)] for value in values if value.name in shapes}
    known = {node: _macs(node, by_value) for node in nodes}
    estimates = _estimates(known, shapes) if None in known.values() else {}
    counts = {name_of(node): estimates[node] if macs is None else macs for node, macs in known.items()}
    for loop in (node for node in every_node if op_of(node) in ("Loop", "Scan")):
        steps = _steps(loop) or 1
        counts |= {name: counts[name] * steps for name in map(name_of, nodes_inside(loop)) if name in counts}
    return counts


def _estimates(known: Mapping[ir.Node, int | None], shapes: Mapping[str, StaticShape]) -> dict[ir.Node, int]:
    """Returns each node's work if its weights were used as often as those of the typical node that was counted."""
    sizes = {node: _weight_size(node) or _second_operand_size(node, shapes) for node in known}
    uses = [macs // sizes[node] for node, macs in known.items() if macs and sizes[node]]
    typical = int(statistics.median(uses)) if uses else _NOMINAL_SIZE
    return {node: size * typical for node, size in sizes.items()}


def uncounted(nodes: Iterable[ir.Node]) -> Iterator[str]:
    """Yields the op type of each node whose work `count_macs` can only guess at, or misses."""
    for node in nodes:
        op = op_of(node)
        runs_unknown_times = op == "If" or (op in ("Loop", "Scan") and _steps(node) is None)
        if _is_opaque(node) or (runs_unknown_times and any(op_of(inner) in _RULES for inner in nodes_inside(node))):
            yield op


def _macs(node: ir.Node, shapes: StaticShapes) -> int | None:
    """Returns None if there is no rule for the operator, or if the rule needs a shape that is not known."""
    try:
        return _RULES[op_of(node)](node, shapes)
    except LookupError:
        return None


def _is_opaque(node: ir.Node) -> bool:
    """Returns whether it is an operator from outside ONNX that may hold products, for all that is known."""
    return bool(node.domain) and op_of(node) not in _RULES and op_of(node) not in _WITHOUT_PRODUCTS


def _weight_size(node: ir.Node) -> int:
    weights = (constant_of(value) for value in present_inputs(node)[1:])
    return sum(tensor.size for tensor in weights if tensor is not None and len(tensor.shape) > 1)


def _second_operand_size(node: ir.Node, shapes: Mapping[str, StaticShape]) -> int:
    operands: Sequence[ir.Value] = present_inputs(node)[1:2]
    return math.prod(size for value in operands for size in shapes.get(name_of(value), ()))


def _steps(loop: ir.Node) -> int | None:
    """Returns how often a loop's body runs at most, if the graph says so."""
    if op_of(loop) == "Scan":
        scanned, axes = loop.inputs[-1], loop.attributes.get_ints("scan_input_axes", [0])
        size = scanned.shape[axes[-1]] if scanned is not None and scanned.shape else None
        return size if isinstance(size, int) and size > 0 else None
    count = constant_of(loop.inputs[0])
    steps = int(count.numpy().item()) if count is not None else 0
    return steps if 0 < steps < _ENDLESS else None


def _nominal_shapes(typed: onnx.ModelProto) -> dict[str, StaticShape]:
    model = onnx.ModelProto()
    model.CopyFrom(typed)
    for value in model.graph.input:
        for axis, dim in enumerate(value.type.tensor_type.shape.dim):
            if dim.dim_value <= 0:
                dim.dim_value = _NOMINAL_SIZE if axis else 1
    for graph in proto_graphs(model):
        for value in *graph.value_info, *graph.output:
            if value.type.HasField("tensor_type"):
                value.type.tensor_type.ClearField("shape")
    return {
        value.name: tuple(dim.dim_value for dim in value.type.tensor_type.shape.dim)
        for graph in proto_graphs(inferred(model, data_prop=True))
        for value in (*graph.input, *graph.value_info, *graph.output)
        if value.type.tensor_type.HasField("shape")
        and all(dim.HasField("dim_value") for dim in value.type.tensor_type.shape.dim)
    }
