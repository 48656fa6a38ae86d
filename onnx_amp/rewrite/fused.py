"""Writes out what the 16-bit kernels of ONNX Runtime's fused operators store inside themselves, for the emulator.

The emulator widens every tensor next, so the types here only say which values are rounded.
"""

import numpy as np
import onnx_ir as ir

from onnx_amp.graph.dtypes import FLOAT
from onnx_amp.graph.ops import FUSED_NORMS, of_onnx_runtime, op_of
from onnx_amp.graph.walk import graph_of
from onnx_amp.rewrite.editor import Editor, Writer

WRITTEN_OUT = FUSED_NORMS | of_onnx_runtime("Attention GroupQueryAttention MultiHeadAttention")

# These are the places of inputs and outputs in ONNX Runtime's schemas.
_KEY_MASK, _SCORES = 4, 3
_ATTENTION_BIAS = {"GroupQueryAttention": 10, "MultiHeadAttention": 5}
_SUM_GAIN_AND_SHIFT = {
    "EmbedLayerNormalization": (2, 5, 6),
    "SkipLayerNormalization": (3, 2, 3),
    "SkipSimplifiedLayerNormalization": (3, 2, None),
}
_AFTER_THE_SCORES = "qk_output", "softcap", "unidirectional"
_DEFAULT_EPSILON = 1e-12


def write_out(editor: Editor, node: ir.Node, dtype: ir.DataType) -> None:
    if op_of(node) in FUSED_NORMS:
        _store_statistics(editor, node, dtype)
        return
    if node.op_type == "Attention":
        _project_apart(editor, node, dtype)
    _store_scores(editor, node, dtype)


def _store_statistics(editor: Editor, node: ir.Node, dtype: ir.DataType) -> None:
    """Writes out a norm whose kernel stores the sum x, mean(x) and mean(x * x), and subtracts to get the variance."""
    place, gain, shift = _SUM_GAIN_AND_SHIFT[node.op_type]
    result, readers = node.outputs[0], node.outputs[0].uses()
    total, write = _output_at(editor, node, place, dtype), Writer(editor, node, is_after=True)

    def stored_mean(terms: ir.Value) -> ir.Value:
        return write("Cast", write.reduced("ReduceMean", terms, -1), dtype=dtype, to=int(dtype))

    centred, variance = total, stored_mean(write("Mul", total, total))
    if shift is not None:
        mean = stored_mean(total)
        centred, variance = write("Sub", total, mean), write("Sub", variance, write("Mul", mean, mean))
    epsilon = np.float32(node.attributes.get_float("epsilon", _DEFAULT_EPSILON))
    operands = dict(enumerate(node.inputs))
    normed = write("Mul", write("Div", centred, write("Sqrt", write("Add", variance, epsilon))), operands[gain])
    if shift is not None and operands.get(shift):
        normed = write("Add", normed, operands[shift])
    editor.interpose(result, write("Cast", normed, dtype=dtype, to=int(dtype)), readers, "fused")


def _project_apart(editor: Editor, node: ir.Node, dtype: ir.DataType) -> None:
    """Turns an Attention into the layer that makes its queries, keys and values, and a MultiHeadAttention."""
    tokens, weights, bias, mask, past, attention_bias = (dict(enumerate(node.inputs)).get(place) for place in range(6))
    assert weights is not None and weights.shape is not None
    write = Writer(editor, node)
    projected = write("MatMul", tokens, weights, dtype=dtype)
    projected = write("Add", projected, bias, dtype=dtype) if bias else projected
    sizes = node.attributes.get_ints("qkv_hidden_sizes", [int(weights.shape.numpy()[1]) // 3] * 3)
    parts = np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:2])
    inputs = [*(write("Gather", projected, part, axis=2) for part in parts), None, mask, attention_bias]
    inputs += [write("Gather", past, np.int64(half)) for half in range(2)] if past else []
    node.op_type = "MultiHeadAttention"
    for setting in "do_rotary", "past_present_share_buffer", "qkv_hidden_sizes", "rotary_embedding_dim":
        node.attributes.pop(setting, None)
    node.resize_inputs(len(inputs))
    for place, value in enumerate(inputs):
        node.replace_input_with(place, value)
    if len(node.outputs) > 1 and (present := node.outputs[1]).name:
        readers, write = present.uses(), Writer(editor, node, is_after=True)
        halves = [write("Expand", half, np.ones(5, np.int64)) for half in (present, _output_at(editor, node, 2, dtype))]
        editor.interpose(present, write("Concat", *halves, dtype=dtype, axis=0), readers, "keys")


def _store_scores(editor: Editor, node: ir.Node, dtype: ir.DataType) -> None:
    """Rounds the scores q k', which the plainest kernel stores before its Softmax.

    A copy of the node gives those scores. What rounding does to them is added to the node's own bias on the scores, so
    the runtime still does its masks, its rotation and its cache.
    """
    place = _ATTENTION_BIAS[node.op_type]
    node.resize_inputs(max(len(node.inputs), place + 1))
    bias, is_grouped = node.inputs[place], node.op_type == "GroupQueryAttention"
    masks = [place] if is_grouped else [place, _KEY_MASK]
    inputs = [None if index in masks else value for index, value in enumerate(node.inputs)]
    settings = [each for each in node.attributes.values() if each.name not in _AFTER_THE_SCORES]
    settings += [ir.AttrInt64("qk_output", 1)] if is_grouped else []
    results = [editor.value(f"{node.name}_unrounded", FLOAT) for _ in range(_SCORES + 1)]
    copy = ir.Node(node.domain, node.op_type, inputs, settings, outputs=results, name=f"{results[0].name}_copy")
    graph_of(node.outputs[0]).insert_before(node, copy)
    write, scores = Writer(editor, node), results[_SCORES]
    error = write("Sub", write("Cast", scores, dtype=dtype, to=int(dtype), name="scores"), scores)
    node.replace_input_with(place, write("Add", error, bias) if bias else error)


def _output_at(editor: Editor, node: ir.Node, place: int, dtype: ir.DataType) -> ir.Value:
    """Returns an optional output, which the node is asked for if it was not."""
    while len(node.outputs) <= place:
        editor.add_output(node, "unasked").name = ""
    if not (result := node.outputs[place]).name:
        fresh = editor.value(f"{node.name}_inner", dtype)
        result.name, result.type = fresh.name, fresh.type
    return result
