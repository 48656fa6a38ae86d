"""Finds the products that have the form to be quantised, and those that are quantised already."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnx_amp.formats.scheme import Scheme
from onnx_amp.graph.constants import constant_behind, constant_of, copy_of
from onnx_amp.graph.dtypes import FLOAT, scheme_of, tensor_dtype
from onnx_amp.graph.ops import CAST_OPS, INTEGER_PRODUCTS, LINEAR_OPS, RESHAPE_OPS, op_of, ops
from onnx_amp.graph.products import Product
from onnx_amp.graph.walk import all_nodes, copied_from, name_of, origin_of, present_inputs
from onnx_amp.options.choices import PrecisionName

QUANTIZERS = ops("QuantizeLinear com.microsoft.QuantizeLinear")
DEQUANTIZERS = ops("DequantizeLinear com.microsoft.DequantizeLinear")
WeightArray = NDArray[np.float32]


class Layer(NamedTuple):
    """A layer is a product of an activation and constant weights. A table's lookup is one too, with a row an output."""

    node: ir.Node
    activation: ir.Value
    channel_axis: int
    """The activation has its channels along this axis."""
    weights: ir.TensorProtocol
    """These are as the node reads them, after any Transpose."""
    input_axis: int
    output_axis: int

    @property
    def is_table(self) -> bool:
        return op_of(self.node) == "Gather"

    @property
    def place(self) -> int:
        """Returns which of the node's inputs has the weights."""
        return 0 if self.is_table else 1

    @property
    def reads(self) -> tuple[str, int]:
        """Returns the activation's name and channel axis. Layers that agree on both can share their statistics."""
        return name_of(self.activation), self.channel_axis

    @property
    def source(self) -> tuple[ir.Value, tuple[int, ...]]:
        """Returns the constant that holds its weights, and the order in which it reads their axes."""
        return copy_of(present_inputs(self.node)[self.place])

    @property
    def taps(self) -> int:
        return math.prod(self.weights.shape.numpy()[2:])

    @property
    def has_tokens(self) -> bool:
        """Returns whether each vector that it reads gives one of its results, before a bias that can be added apart."""
        return self.channel_axis == -1 and Product(self.node).beta == 1

    @property
    def inputs(self) -> int:
        return int(self.weights.shape.numpy()[self.input_axis])

    @property
    def outputs(self) -> int:
        return int(self.weights.shape.numpy()[self.output_axis])

    def equalised(self, shifts: Sequence[int] = ()) -> WeightArray:
        """Returns its weights as [outputs, inputs, taps], each times 2 ** its input channel's shift."""
        moved = np.moveaxis(self.weights.numpy(), (self.output_axis, self.input_axis), (0, 1))
        weights: WeightArray = moved.reshape(self.outputs, self.inputs, -1)
        return weights * powers_of_two(shifts)[:, None] if shifts else weights

    def in_own_layout(self, weights: NDArray[Any]) -> NDArray[Any]:
        shaped = weights.reshape(self.outputs, self.inputs, *self.weights.shape.numpy()[2:])
        return np.ascontiguousarray(np.moveaxis(shaped, (0, 1), (self.output_axis, self.input_axis)))

    @property
    def bias(self) -> tuple[ir.Node, int] | None:
        """Returns the input that adds a constant to each output channel. A convolution's may still be absent."""
        node, result = self.node, self.node.outputs[0]
        if op_of(node) == "Conv" and not any(node.inputs[2:]):
            return node, 2
        if op_of(node) != "MatMul":
            is_plain = Product(node).alpha == Product(node).beta == 1
            places = [(node, 2)] if is_plain and node.inputs[2:] else []
        else:
            uses = [] if result.is_graph_output() else list(result.uses())
            places = [(reader, 1 - index) for reader, index in uses if op_of(reader) == "Add" and len(uses) == 1]
        constants = (constant_behind(reader.inputs[index]) for reader, index in places)
        return (
            places[0] if any(each is not None and each.shape.numpy() == (self.outputs,) for each in constants) else None
        )


def powers_of_two(shifts: Sequence[int]) -> NDArray[np.float32]:
    return np.ldexp(np.float32(1), np.array(shifts, np.int32))


def layer_of(node: ir.Node) -> Layer | None:
    activation, weights = (None, None) if why_no_layer(node) else (node.inputs[0], constant_behind(node.inputs[1]))
    if activation is None or weights is None:
        return None
    product = Product(node)
    input_axis, output_axis = (axis % len(weights.shape) for axis in product.weight_axes)
    return Layer(node, activation, product.channel_axis, weights, input_axis, output_axis)


def layer_or_table_of(node: ir.Node) -> Layer | None:
    if op_of(node) != "Gather":
        return layer_of(node)
    table = constant_behind(node.inputs[0])
    if table is None or table.dtype is not FLOAT or len(table.shape) != 2 or node.attributes.get_int("axis"):
        return None
    return Layer(node, present_inputs(node)[1], -1, table, input_axis=1, output_axis=0)


def why_no_layer(node: ir.Node) -> str | None:
    """Returns why the node does not have the form that can be quantised."""
    op, product = op_of(node), Product(node)
    if op not in ("Conv", "Gemm", "MatMul"):
        return "only a Conv, a Gemm or a MatMul is quantised"
    first, weights = map(constant_behind, product.operands)
    if first is not None:
        return "its first operand is a constant"
    if weights is None or weights.dtype is not FLOAT:
        return "its second operand is not a constant, as in attention, which fuses in FP16"
    if product.groups != 1:
        return "it is a grouped convolution"
    if product.channel_axis == -2:
        return "it reads its activation transposed"
    return "its weights are not one matrix" if op != "Conv" and len(weights.shape) != 2 else None


class Rounded(NamedTuple):
    """Tells how a converted model rounds an activation on its way to a layer."""

    activation: ir.Value
    equalising: tuple[int, ...]
    equalised: ir.Value
    """This is the activation itself, if there is no `equalising`."""
    peaks: ir.Value | None
    """Each token is divided by its peak, if it has a scale of its own."""
    scale: ir.TensorProtocol | None


def rounding_behind(value: ir.Value) -> Rounded | None:
    """Reads the nodes before a value that was quantised and restored, whichever tool made them."""
    *_, restored = copied_from(value, ["Cast"])
    chain = copied_from(restored, ["DequantizeLinear", "QuantizeLinear"])
    if len(chain) != 3 or (rounding := chain[1].producer()) is None or op_of(rounding) != "QuantizeLinear":
        return None
    equalised, peaks = chain[2], None
    if (division := equalised.producer()) and is_token_scaling(division):
        equalised, peaks = present_inputs(division)
    before = equalised.producer()
    factors = constant_of(before.inputs[1]) if before and op_of(before) == "Mul" else None
    fractions, exponents = np.frexp(factors.numpy().ravel() if factors is not None and factors.size > 1 else [0.0])
    if before and (fractions == 0.5).all():
        activation, shifts = present_inputs(before)[0], tuple((1 - exponents).tolist())
        return Rounded(activation, shifts, equalised, peaks, constant_of(rounding.inputs[1]))
    return Rounded(equalised, (), equalised, peaks, constant_of(rounding.inputs[1]))


def is_token_scaling(node: ir.Node) -> bool:
    """Recognises x / Max(ReduceMax(Abs(x)), least)."""
    if op_of(node) != "Div":
        return False
    activation, peaks = present_inputs(node)
    chain = copied_from(peaks, ops("Abs Max ReduceMax"))
    steps = [op_of(step) for each in chain[:3] if (step := each.producer())]
    return steps == ["Max", "ReduceMax", "Abs"] and chain[3] is activation


def scheme_of_product(node: ir.Node) -> Scheme | None:
    """Returns the scheme of a product whose operands are both quantised to one type, whichever tool made it."""
    if op_of(node) in INTEGER_PRODUCTS:
        return scheme_of(ir.DataType.UINT8)  # These operators are defined for bytes, with or without a sign.
    return _scheme_of_operands(node)


def eight_bit_in(model: ir.Model) -> PrecisionName | None:
    """Returns the name of the scheme of the first product between Dequantize nodes, if the model has one."""
    scheme = next(filter(None, map(_scheme_of_operands, all_nodes(model.graph))), None)
    return PrecisionName(scheme.name) if scheme else None


def _scheme_of_operands(node: ir.Node) -> Scheme | None:
    if op_of(node) not in LINEAR_OPS:
        return None
    schemes = set(map(_dequantised_from, node.inputs[:2]))
    return schemes.pop() if len(schemes) == 1 else None


def _dequantised_from(value: ir.Value | None) -> Scheme | None:
    origin = origin_of(value, RESHAPE_OPS | CAST_OPS)
    producer = origin.producer() if origin else None
    return scheme_of(tensor_dtype(producer.inputs[0])) if producer and op_of(producer) in DEQUANTIZERS else None
