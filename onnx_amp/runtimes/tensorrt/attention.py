"""Counts a graph's attention blocks against those that TensorRT fused, and says why one did not."""

from collections.abc import Collection, Iterator, Sequence

import onnx_ir as ir

from onnx_amp.analysis.attention import Attention, attention_blocks
from onnx_amp.analysis.shapes import ShapeAnalysis
from onnx_amp.graph.ops import CAST_OPS, SHAPE_OPS, op_of
from onnx_amp.graph.walk import all_nodes, name_of, present_inputs
from onnx_amp.runtimes.results import Audit, Unfused
from onnx_amp.runtimes.tensorrt.listing import ListedLayer, by_profile
from onnx_amp.text import counted, some

_HEAD_SIZES = range(16, 257)


def count_attention(audit: Audit, layers: Sequence[ListedLayer], model: ir.Model, low: Collection[str]) -> None:
    """Records the attention blocks in `audit`, and why any did not fuse.

    `low` names the tensors that TensorRT parsed as 16-bit. With none, nothing could fuse.
    """
    nodes = all_nodes(model.graph) if low else []
    blocks = list(attention_blocks(nodes))
    audit.attention_blocks = len(blocks) + sum(op_of(node) == "Attention" for node in nodes)
    fused = [[layer for layer in kernels if layer.is_fused_attention] for kernels in by_profile(layers)]
    if min(map(len, fused)) >= audit.attention_blocks:
        return
    fused_nodes = [{name for layer in kernels for name in layer.nodes} for kernels in fused]
    shapes = ShapeAnalysis(model.graph, {node: op_of(node) for node in nodes})
    for block in blocks:
        core = {block.scores.name, block.softmax.name, block.context.name}
        unfused_in = [str(profile) for profile, names in enumerate(fused_nodes) if core.isdisjoint(names)]
        if len(unfused_in) == len(fused_nodes):
            audit.unfused.append(Unfused(node=name_of(block.softmax), cause=_likeliest_cause(block, low, shapes)))
        elif unfused_in:
            cause = f"it fused only outside profile {some(unfused_in)}; TensorRT needs a range of more than one query"
            audit.unfused.append(Unfused(node=name_of(block.softmax), cause=cause))


def unfused_warnings(audit: Audit) -> Iterator[str]:
    for cause in dict.fromkeys(each.cause for each in audit.unfused):
        nodes = [each.node for each in audit.unfused if each.cause == cause]
        yield (
            f"{len(nodes)} of {counted(audit.attention_blocks, 'attention block')} did not fuse, so the engine is "
            f"slower than it could be. At {nodes[0]!r}, {cause}."
        )


def _likeliest_cause(block: Attention, low: Collection[str], shapes: ShapeAnalysis) -> str:
    """Returns the likeliest reason why a block did not fuse."""

    def is_low(product: ir.Node) -> bool:
        """Returns whether the product is 16-bit, with either accumulator."""
        casts = [reader for reader in product.outputs[0].consumers() if op_of(reader) in CAST_OPS]
        return any(node.outputs[0].name in low for node in (product, *casts))

    if not (is_low(block.scores) and is_low(block.context)):
        return "one of its two products is FP32, and the plan says why"
    inside = {*block.between, block.context}
    probabilities = [node.outputs[0] for node in (block.softmax, *block.between)]
    readers = [reader for value in probabilities for reader in value.consumers() if op_of(reader) not in SHAPE_OPS]
    if any(value.is_graph_output() for value in probabilities) or not inside.issuperset(readers):
        return "the probabilities are returned or read elsewhere, and a fused kernel never stores them"
    queries = shapes.of(present_inputs(block.scores)[0])
    if queries and isinstance(head := queries[-1], int) and head not in _HEAD_SIZES:
        return f"its head size is {head}, and TensorRT fuses those from {_HEAD_SIZES[0]} to {_HEAD_SIZES[-1]}"
    if block.nan_guard and block.softmax.outputs[0].name not in low:
        return (
            "an FP32 Softmax comes before a NaN guard. If no row is masked whole, --lower-ops Softmax,IsNaN mends that"
        )
    return "TensorRT does not say why. It needs a range of more than one query, and only a scale and a mask in between"
