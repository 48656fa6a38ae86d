"""Weights that are stored in a few bits, and that a DequantizeLinear unpacks. Any tool may have packed them."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnx_amp.graph.casting import cast_flat
from onnx_amp.graph.constants import constant_of
from onnx_amp.graph.dtypes import FLOAT, scheme_of
from onnx_amp.graph.eight_bit import DEQUANTIZERS, eight_bit_in, scheme_of_product
from onnx_amp.graph.ops import COPYING_OPS, MAC_OPS, op_of
from onnx_amp.graph.tensors import computed
from onnx_amp.graph.walk import all_nodes, copied_from, present_inputs
from onnx_amp.options.choices import PrecisionName

FIRST_OPSET_WITH_16_BIT_SCALES = 19
READERS_OF_PACKED = MAC_OPS | {"Gather"}
_ON_THE_WAY = COPYING_OPS | {"Cast"}  # A Cast to FP32 is how a product asks for an FP32 accumulator.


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
        """Returns what the node gives, which is computed when it is read."""

        def weights() -> NDArray[Any]:
            exact = self.steps() * self.spread(self.scales.numpy().astype(np.float32))
            return cast_flat(np.ravel(exact), FLOAT, dtype).reshape(np.shape(exact))

        return computed(weights, dtype, self.stored.shape.numpy())


def unpacking_for(product: ir.Node) -> list[ir.Node]:
    """Returns the nodes that unpack a floating-point product's weights, or a Gather's table. The first comes last."""
    op = op_of(product)
    place = 0 if op == "Gather" else 1
    weights = product.inputs[place] if op in READERS_OF_PACKED and len(product.inputs) > 1 else None
    nodes = [node for value in (copied_from(weights, _ON_THE_WAY) if weights else ()) if (node := value.producer())]
    is_packed = nodes and op_of(nodes[-1]) == "DequantizeLinear" and Packed.of(nodes[-1])
    return nodes if is_packed and not scheme_of_product(product) else []


def packed_bits(product: ir.Node) -> int | None:
    """Returns how many bits each of a floating-point product's weights has, if they are packed."""
    nodes = unpacking_for(product)
    return dtype.bitwidth if nodes and (dtype := present_inputs(nodes[-1])[0].dtype) else None


def quantised_in(model: ir.Model) -> PrecisionName | None:
    """Returns the `--precision` that a model stands for: that of its 8-bit products, or of its narrowest weights."""
    chains = filter(None, map(unpacking_for, all_nodes(model.graph)))
    schemes = filter(None, (scheme_of(present_inputs(nodes[-1])[0].dtype) for nodes in chains))
    narrowest = min(schemes, key=lambda scheme: scheme.bits, default=None)
    return eight_bit_in(model) or (PrecisionName(narrowest.name) if narrowest else None)
