"""Finds the products that have the form to be quantised, and those that are quantised already."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnx_amp.formats.scheme import Scheme
from onnx_amp.graph.constants import constant_of
from onnx_amp.graph.dtypes import FLOAT, scheme_of, tensor_dtype
from onnx_amp.graph.ops import CAST_OPS, INTEGER_PRODUCTS, LINEAR_OPS, RESHAPE_OPS, op_of, ops
from onnx_amp.graph.products import Product
from onnx_amp.graph.walk import all_nodes, origin_of
from onnx_amp.options.choices import PrecisionName

DEQUANTIZERS = ops("DequantizeLinear com.microsoft.DequantizeLinear")
WeightArray = NDArray[np.float32]


class Layer(NamedTuple):
    """A layer is a product of an activation and constant weights."""

    node: ir.Node
    activation: ir.Value
    channel_axis: int
    """The activation has its channels along this axis."""
    weights: ir.TensorProtocol
    input_axis: int
    output_axis: int

    @property
    def reads(self) -> tuple[str, int]:
        """Returns the activation's name and channel axis. Layers that agree on both can share their statistics."""
        return self.activation.name or "", self.channel_axis

    @property
    def inputs(self) -> int:
        return int(self.weights.shape.numpy()[self.input_axis])

    @property
    def outputs(self) -> int:
        return int(self.weights.shape.numpy()[self.output_axis])

    def smoothed(self, smoothing: Sequence[int] = ()) -> WeightArray:
        """Returns its weights as [outputs, inputs, taps], each times 2 ** its input channel's smoothing."""
        moved = np.moveaxis(self.weights.numpy(), (self.output_axis, self.input_axis), (0, 1))
        weights: WeightArray = moved.reshape(self.outputs, self.inputs, -1)
        return np.ldexp(weights, np.array(smoothing, np.int32)[:, None]) if smoothing else weights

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
        constants = (constant_of(reader.inputs[index]) for reader, index in places)
        return (
            places[0] if any(each is not None and each.shape.numpy() == (self.outputs,) for each in constants) else None
        )


def layer_of(node: ir.Node) -> Layer | None:
    """Returns None for any other node, for a transposed activation, and for a grouped or a transposed convolution."""
    op, product = op_of(node), Product(node)
    if op not in ("Conv", "Gemm", "MatMul") or product.channel_axis == -2 or product.groups != 1:
        return None
    activation, weights = node.inputs[0], constant_of(node.inputs[1])
    if activation is None or constant_of(activation) is not None or weights is None or weights.dtype is not FLOAT:
        return None
    if op != "Conv" and len(weights.shape) != 2:
        return None
    input_axis, output_axis = (axis % len(weights.shape) for axis in product.weight_axes)
    return Layer(node, activation, product.channel_axis, weights, input_axis, output_axis)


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
