"""Weights that are stored in a few bits, and that a DequantizeLinear unpacks. Any tool may have packed them."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnx_amp.graph.constants import constant_of
from onnx_amp.graph.eight_bit import DEQUANTIZERS, scheme_of_product
from onnx_amp.graph.ops import COPYING_OPS, MAC_OPS, op_of
from onnx_amp.graph.walk import copied_from, present_inputs

FIRST_OPSET_WITH_16_BIT_SCALES = 19


@dataclass(frozen=True)
class Packed:
    """Each weight is (stored - zero) * scale. A scale covers the tensor, a channel, or a block along one axis."""

    node: ir.Node
    stored: ir.TensorProtocol
    scales: ir.TensorProtocol
    zeros: ir.TensorProtocol | None = None

    @classmethod
    def of(cls, node: ir.Node) -> Self | None:
        """Returns None unless the node dequantises constants."""
        given = present_inputs(node) if op_of(node) in DEQUANTIZERS else []
        parts = [part for part in map(constant_of, given) if part is not None]
        return cls(node, *parts) if given and len(parts) == len(given) else None

    def spread(self, parts: NDArray[Any]) -> NDArray[Any]:
        """Returns something that each scale has one of, in a shape that broadcasts over the weights."""
        shape = self.stored.shape.numpy()
        axis = self.node.attributes.get_int("axis", 1) % max(len(shape), 1)
        if block := self.node.attributes.get_int("block_size", 0):
            return parts.take(np.arange(shape[axis]) // block, axis)
        return parts.reshape((-1, *[1] * (len(shape) - 1 - axis)) if parts.size > 1 else ())

    def steps(self) -> NDArray[np.float32]:
        """Returns each weight as a multiple of its scale."""
        steps = self.stored.numpy().astype(np.float32)
        return steps if self.zeros is None else steps - self.spread(self.zeros.numpy().astype(np.float32))

    def unpacked(self, dtype: ir.DataType) -> ir.TensorProtocol:
        """Returns what the node gives, which is computed when it is first read."""

        def weights() -> ir.TensorProtocol:
            return ir.Tensor(np.asarray(self.steps() * self.spread(self.scales.numpy().astype("f")), dtype.numpy()))

        return ir.LazyTensor(weights, dtype, ir.Shape(self.stored.shape.numpy()))


def unpacking_for(product: ir.Node) -> list[ir.Node]:
    """Returns the nodes that unpack a floating-point product's weights, from the last to the DequantizeLinear."""
    weights = product.inputs[1] if op_of(product) in MAC_OPS and len(product.inputs) > 1 else None
    nodes = [node for value in (copied_from(weights, COPYING_OPS) if weights else ()) if (node := value.producer())]
    is_packed = nodes and op_of(nodes[-1]) == "DequantizeLinear" and Packed.of(nodes[-1])
    return nodes if is_packed and not scheme_of_product(product) else []
