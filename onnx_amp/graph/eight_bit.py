"""Products in 8 bits: which have the form for it, how their weights are rounded, and which are so already."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnx_amp.graph.constants import constant_of
from onnx_amp.graph.dtypes import FLOAT, tensor_dtype
from onnx_amp.graph.ops import CAST_OPS, LINEAR_OPS, RESHAPE_OPS, op_of, ops
from onnx_amp.graph.walk import all_nodes
from onnx_amp.options.choices import EightBit

FIRST_OPSET = 19
"""In which a scale may be FP16, and FP8 exists."""
DTYPES = {EightBit.INT8: ir.DataType.INT8, EightBit.FP8: ir.DataType.FLOAT8E4M3FN}
_TYPES = {dtype: kind for kind, dtype in DTYPES.items()} | {ir.DataType.UINT8: EightBit.INT8}
DEQUANTIZERS = ops("DequantizeLinear com.microsoft.DequantizeLinear")
Floats = NDArray[np.float32]


class Layer(NamedTuple):
    """A product of an activation and constant weights."""

    node: ir.Node
    activation: ir.Value
    channel_axis: int
    """Of the activation."""
    weights: ir.TensorProtocol
    input_axis: int
    output_axis: int

    @property
    def reads(self) -> tuple[str, int]:
        """The activation's name and its channel axis. Layers that agree on both can share their statistics."""
        return self.activation.name or "", self.channel_axis

    @property
    def inputs(self) -> int:
        return int(self.weights.shape.numpy()[self.input_axis])

    @property
    def outputs(self) -> int:
        return int(self.weights.shape.numpy()[self.output_axis])

    def smoothed(self, smoothing: Sequence[int] = ()) -> Floats:
        """Its weights as [outputs, inputs, taps], each times 2 ** its input channel's smoothing."""
        moved = np.moveaxis(self.weights.numpy(), (self.output_axis, self.input_axis), (0, 1))
        weights: Floats = moved.reshape(self.outputs, self.inputs, -1)
        return np.ldexp(weights, np.array(smoothing, np.int32)[:, None]) if smoothing else weights

    def in_own_layout(self, weights: NDArray[Any]) -> NDArray[Any]:
        shaped = weights.reshape(self.outputs, self.inputs, *self.weights.shape.numpy()[2:])
        return np.ascontiguousarray(np.moveaxis(shaped, (0, 1), (self.output_axis, self.input_axis)))

    @property
    def bias(self) -> tuple[ir.Node, int] | None:
        """The input that adds a constant to each output channel. A convolution's may be absent, to be filled."""
        node, result = self.node, self.node.outputs[0]
        if op_of(node) == "Conv" and not any(node.inputs[2:]):
            return node, 2
        if op_of(node) != "MatMul":
            is_plain = all(node.attributes.get_float(name, 1.0) == 1 for name in ("alpha", "beta"))
            places = [(node, 2)] if is_plain and node.inputs[2:] else []
        else:
            uses = [] if result.is_graph_output() else list(result.uses())
            places = [(reader, 1 - index) for reader, index in uses if op_of(reader) == "Add" and len(uses) == 1]
        constants = (constant_of(reader.inputs[index]) for reader, index in places)
        return (
            places[0] if any(each is not None and each.shape.numpy() == (self.outputs,) for each in constants) else None
        )


def layer_of(node: ir.Node) -> Layer | None:
    """None for any other node, and for a grouped or a transposed convolution."""
    op, settings = op_of(node), node.attributes
    if op not in ("Conv", "Gemm", "MatMul") or settings.get_int("transA") or settings.get_int("group", 1) != 1:
        return None
    activation, weights = node.inputs[0], constant_of(node.inputs[1])
    if activation is None or constant_of(activation) is not None or weights is None or weights.dtype is not FLOAT:
        return None
    if op == "Conv":
        return Layer(node, activation, 1, weights, 1, 0)
    is_transposed = bool(settings.get_int("transB"))
    return (
        Layer(node, activation, -1, weights, int(is_transposed), int(not is_transposed))
        if len(weights.shape) == 2
        else None
    )


def scale_for(peak: Any, kind: EightBit) -> NDArray[np.float16]:
    """The least FP16 scale, above zero, at which the peak fits."""
    exact = np.asarray(peak, np.float32) / np.float32(kind.largest)
    scale = exact.astype(np.float16)
    return np.where((scale < exact) | (scale == 0), np.nextafter(scale, np.float16(np.inf)), scale)


def weight_scales(weights: Floats, kind: EightBit) -> NDArray[np.float16]:
    """One for each output channel of [outputs, inputs, taps]."""
    return scale_for(np.maximum(weights.max((1, 2)), -weights.min((1, 2))), kind)


def rounded_weights(weights: Floats, scales: NDArray[np.float16], kind: EightBit) -> NDArray[Any]:
    """In 8 bits, symmetric about zero."""
    scaled = weights / scales.astype(np.float32)[:, None, None]
    return (np.rint(scaled) if kind is EightBit.INT8 else scaled).astype(DTYPES[kind].numpy())


def eight_bit_of(node: ir.Node) -> EightBit | None:
    """The type of a product whose operands are both 8-bit, whichever tool made it."""
    if op_of(node) not in LINEAR_OPS:
        return None
    kinds = {_dequantised_from(value) for value in node.inputs[:2]}
    return kinds.pop() if len(kinds) == 1 else None


def eight_bit_in(model: ir.Model) -> EightBit | None:
    return next(filter(None, map(eight_bit_of, all_nodes(model.graph))), None)


def _dequantised_from(value: ir.Value | None) -> EightBit | None:
    while value and (producer := value.producer()):
        if op_of(producer) in DEQUANTIZERS:
            return _TYPES.get(tensor_dtype(producer.inputs[0]) or FLOAT)
        value = producer.inputs[0] if op_of(producer) in RESHAPE_OPS | CAST_OPS else None
    return None
