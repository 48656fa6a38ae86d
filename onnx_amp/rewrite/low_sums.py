"""Emulates a tensor core's FP16 accumulator, which rounds the running sum after every 16 terms.

A product becomes a Loop that adds up its terms a part at a time, and rounds in between. Rounding that often would
be slow, so most sums are cut into four parts, and each rounding error is magnified to stand for all those of its
part: independent errors add in squares. A very long sum is rounded every 16 terms after all, because there the terms
can become too small to register, and those errors are not independent.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from onnx_amp.graph.dtypes import FLOAT, tensor_dtype
from onnx_amp.graph.eight_bit import scheme_of_product
from onnx_amp.graph.ops import LINEAR_OPS, MATRIX_OPS, op_of
from onnx_amp.graph.products import Product
from onnx_amp.graph.walk import all_nodes, graph_of, present_inputs
from onnx_amp.rewrite.editor import Editor

TERMS_A_STEP = 16
_PARTS = 4
_MOST_STEPS_MODELLED = 512
_FIRST_OPSET_TO_SLICE_BY_INPUTS = 10
_INT64, _BOOL = ir.DataType.INT64, ir.DataType.BOOL
_FOLDED: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "Ceil": np.ceil,
    "Div": np.divide,
    "Max": np.maximum,
    "Min": np.minimum,
    "Mul": np.multiply,
    "Sqrt": np.sqrt,
    "Sub": np.subtract,
}
Number = ir.Value | float
"""A tensor of one float, where it depends on a dynamic shape."""


def low_sums(model: ir.Model) -> list[ir.Node]:
    """Returns a prepared model's FP16 products whose accumulator can be emulated, and is rounded more than once."""
    products = [node for node in all_nodes(model.graph) if op_of(node) in LINEAR_OPS and not scheme_of_product(node)]
    low = [node for node in products if tensor_dtype(node.outputs[0]) is ir.DataType.FLOAT16]
    return [node for node in low if (terms := _terms(node)) is None or terms > TERMS_A_STEP]


def round_sums(model: ir.Model, products: Sequence[ir.Node]) -> None:
    """Rewrites the products in place, in a model that is FP32 by now."""
    editor = Editor(model)
    for node in products:
        graph = graph_of(node.outputs[0])
        outer = _Writer(editor, graph, node)
        total = _with_bias(outer, node, _summed_in_parts(outer, node))
        graph.insert_before(node, outer.nodes)
        node.outputs[0].replace_all_uses_with(total)
        graph.remove(node, safe=True)


def _terms(node: ir.Node) -> int | None:
    """Returns the terms in each sum: None if that is dynamic, and 0 for a product that cannot be cut into parts."""
    product, shapes = Product(node), [value.shape for value in present_inputs(node)]
    if op_of(node) not in MATRIX_OPS:
        if shapes[1] is None or not shapes[1].is_static():
            return 0
        outputs_or_inputs, channels, *taps = shapes[1].numpy()
        if op_of(node) == "Conv":
            return channels * math.prod(taps)
        strides = node.attributes.get_ints("strides", ())
        return outputs_or_inputs // product.groups * math.prod(taps) // math.prod(strides)
    terms: int | None = 1
    summed = [product.summed_sizes(operand, shape) for operand, shape in enumerate(shapes[:2])]
    for index in range(len(product.summed_axes)):
        sizes = [each[index] for each in summed if each]
        known = [size for size in sizes if isinstance(size, int)]
        if 1 in known:  # an Einsum may broadcast it
            return 0
        terms = terms * known[0] if known and terms is not None else None
    return terms


class _Writer:
    """Collects new nodes. Arithmetic on plain numbers is done at once."""

    def __init__(self, editor: Editor, graph: ir.Graph, product: ir.Node) -> None:
        self.editor, self.graph, self.product = editor, graph, product
        self.nodes: list[ir.Node] = []
        self.name = f"{product.outputs[0].name}_sum"

    def node(self, op: str, *inputs: Number, dtype: ir.DataType = FLOAT, **settings: int) -> ir.Value:
        values = [each if isinstance(each, ir.Value) else self.constant([each]) for each in inputs]
        self.nodes.append(self.editor.node(op, values, f"{self.name}_{op}", dtype, **settings))
        return self.nodes[-1].outputs[0]

    def __call__(self, op: str, *inputs: Number) -> Number:
        is_dynamic = any(isinstance(each, ir.Value) for each in inputs)
        return self.node(op, *inputs) if is_dynamic else float(_FOLDED[op](*inputs))

    def constant(self, content: ArrayLike, dtype: ir.DataType = FLOAT) -> ir.Value:
        return self.editor.initializer(ir.Tensor(np.asarray(content, dtype.numpy())), self.name, self.graph)

    def cast(self, value: Number, dtype: ir.DataType) -> ir.Value:
        if isinstance(value, ir.Value):
            return self.node("Cast", value, dtype=dtype, to=int(dtype))
        return self.constant([value], dtype)

    def share(self, whole: Number, divisor: Number) -> Number:
        """Returns the quotient rounded up, and at least 1."""
        return self("Max", self("Ceil", self("Div", whole, divisor)), 1)

    def size(self, value: ir.Value, axis: int) -> Number:
        """Returns the size of an axis. An output's is read at run time, since its declared shape may be wrong."""
        if value.shape and not value.is_graph_output() and isinstance(size := value.shape[axis], int):
            return size
        shape = self.node("Shape", value, dtype=_INT64)
        return self.cast(self.node("Gather", shape, self.constant([axis], _INT64), dtype=_INT64), FLOAT)

    def rank(self, value: ir.Value) -> Number:
        if value.shape is not None:
            return len(value.shape)
        return self.cast(self.node("Shape", self.node("Shape", value, dtype=_INT64), dtype=_INT64), FLOAT)


def _summed_in_parts(outer: _Writer, node: ir.Node) -> ir.Value:
    first, second = present_inputs(node)[:2]
    inner = _Writer(outer.editor, outer.graph, node)
    index, goes_on, before = (
        outer.editor.value(f"{outer.name}_{name}", dtype, shape)
        for name, dtype, shape in (("index", _INT64, []), ("goes_on", _BOOL, []), ("before", FLOAT, None))
    )
    product = Product(node)
    has_one_tap = op_of(node) == "Conv" and product.groups == 1 and _terms(node) == outer.size(second, 1)
    if op_of(node) in MATRIX_OPS or has_one_tap:
        steps, parts, operands = _slices(outer, inner, index, product.summed_axes)
    else:
        steps, parts, operands = _masked_weights(outer, inner, index, first, second)

    part = inner.node(node.op_type, *operands, *([0.0] if node.op_type == "Gemm" else []))
    inner.nodes[-1].attributes.update({key: each for key, each in node.attributes.items() if key != "alpha"})
    exact = inner.node("Add", before, part)
    error = inner.node("Sub", inner.cast(inner.cast(exact, ir.DataType.FLOAT16), FLOAT), exact)
    # A sum is largest at the end of a part, so the steps before that count for a little less.
    others = outer("Div", outer("Sub", steps, parts), outer("Add", parts, 1))
    after = inner.node("Add", exact, inner.node("Mul", error, outer("Sqrt", outer("Add", others, 1))))

    results = [inner.node("Identity", goes_on, dtype=_BOOL), after]
    body = ir.Graph([index, goes_on, before], results, nodes=inner.nodes, name=outer.name)
    total = outer.node("Loop", outer.cast(parts, _INT64), outer.constant(True, _BOOL), outer.constant(0.0))
    outer.nodes[-1].attributes.add(ir.AttrGraph("body", body))
    return total


def _slices(
    outer: _Writer, inner: _Writer, index: ir.Value, summed: Sequence[tuple[int, int]]
) -> tuple[Number, Number, list[ir.Value]]:
    """Returns the number of steps, the number of parts, and the operands of the part at `index`."""
    first, second = present_inputs(outer.product)[:2]
    (along, down), *others = summed
    length = terms = outer.size(first, along)
    for axis, _ in others:
        terms = outer("Mul", terms, outer.size(first, axis))
    steps = outer.share(terms, TERMS_A_STEP)
    is_long = outer("Min", outer("Max", outer("Sub", steps, _MOST_STEPS_MODELLED), 0), 1)
    width = outer.share(length, outer("Min", steps, outer("Max", outer("Mul", steps, is_long), _PARTS)))

    start = inner.node("Mul", inner.cast(index, FLOAT), width)
    ends = [inner.cast(end, _INT64) for end in (start, inner.node("Add", start, width))]
    axes = along, outer("Max", down, outer("Sub", 0, outer.rank(second)))
    is_recent = outer.editor.model.opset_imports[""] >= _FIRST_OPSET_TO_SLICE_BY_INPUTS
    op = "Slice" if is_recent else "DynamicSlice"  # which ONNX Runtime still has
    slices = [
        inner.node(op, each, *ends, outer.cast(axis, _INT64)) for each, axis in zip((first, second), axes, strict=True)
    ]
    return steps, outer.share(length, width), slices


def _masked_weights(
    outer: _Writer, inner: _Writer, index: ir.Value, image: ir.Value, weights: ir.Value
) -> tuple[Number, Number, list[ir.Value]]:
    """Returns what `_slices` does, for any convolution and at more cost.

    As on a GPU, all the channels of a tap precede the next.
    """
    node = outer.product
    assert weights.shape is not None
    rows, columns, *taps = weights.shape.numpy()
    is_transposed = op_of(node) == "ConvTranspose"
    groups = Product(node).groups if is_transposed else 1
    channels = rows // groups if is_transposed else columns
    steps = math.ceil((_terms(node) or 1) / TERMS_A_STEP)
    parts = min(steps, _PARTS)
    order = np.moveaxis(np.arange(channels * math.prod(taps)).reshape(*taps, channels), -1, 0)
    part_of = np.expand_dims(np.concatenate([order * parts // order.size] * groups), int(is_transposed))
    mask = inner.cast(inner.node("Equal", outer.constant(part_of, _INT64), index, dtype=_BOOL), FLOAT)
    return steps, parts, [image, inner.node("Mul", weights, mask)]


def _with_bias(outer: _Writer, node: ir.Node, total: ir.Value) -> ir.Value:
    """Scales the sum and then adds the bias, as a kernel does."""
    _, weights, *biases = present_inputs(node)
    if (alpha := Product(node).alpha) != 1:
        total = outer.node("Mul", total, alpha)
    for bias in biases:
        if op_of(node) == "Gemm":
            shaped = outer.node("Mul", bias, Product(node).beta)
        else:
            shaped = outer.node("Reshape", bias, outer.constant([-1] + [1] * (len(weights.shape or ()) - 2), _INT64))
        total = outer.node("Add", total, shaped)
    return total
