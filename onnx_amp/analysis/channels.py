"""Finds the feature maps whose channels can each be scaled for free, in the weights of the convolutions around them."""

from typing import NamedTuple

import onnx_ir as ir

from onnx_amp.graph.constants import constant_behind
from onnx_amp.graph.ops import SHAPE_OPS, op_of, ops
from onnx_amp.graph.products import Product
from onnx_amp.graph.walk import present_inputs

_HOMOGENEOUS = ops("Add AveragePool Identity LeakyRelu MaxPool Relu Sum")
"""For each positive s, f(s x) is s f(x), and no channel is mixed with another."""


class Region(NamedTuple):
    """These feature maps must all be scaled alike, as the whole of a residual stream must."""

    writers: list[ir.Node]
    """These convolutions make them."""
    readers: list[ir.Node]
    """These convolutions read them."""
    pools: list[ir.Node]
    """These reduce one to a number for each channel, which costs next to nothing to scale back."""


def region_of(layer: ir.Node) -> Region | None:
    """Returns the region that a convolution reads, or None if anything else makes or needs one of its maps."""
    layout, region = _layout_read_by(layer), Region([], [], [])
    values = present_inputs(layer)[:1]
    for value in values:
        writer = value.producer()
        if writer is None or value.is_graph_output() or value.graph is not layer.graph or value.index():
            return None
        joined = []
        if op_of(writer) in _HOMOGENEOUS:
            joined += present_inputs(writer)
        elif layout and _layout_written_by(writer) == layout:
            region.writers.append(writer)
        else:
            return None
        for reader, index in value.uses():
            if _pools_each_channel(reader):
                region.pools.append(reader)
            elif op_of(reader) in _HOMOGENEOUS:
                joined.append(reader.outputs[0])
            elif index == 0 and _layout_read_by(reader) == layout:
                region.readers.append(reader)
            elif op_of(reader) not in SHAPE_OPS:
                return None
        values += [each for each in dict.fromkeys(joined) if each not in values]
    return region


def _weight_shape(node: ir.Node) -> tuple[int, ...]:
    """Returns the shape of a convolution's weights if they and its bias are constants, and otherwise ()."""
    constants = list(map(constant_behind, present_inputs(node)[1:])) if op_of(node) == "Conv" else [None]
    return () if constants[0] is None or constants[-1] is None else tuple(constants[0].shape.numpy())


def _layout_read_by(node: ir.Node) -> tuple[int, int] | None:
    """Returns the number of channels and the rank."""
    shape = _weight_shape(node)
    return (shape[1] * Product(node).groups, len(shape)) if shape else None


def _layout_written_by(node: ir.Node) -> tuple[int, int] | None:
    shape = _weight_shape(node)
    return (shape[0], len(shape)) if shape else None


def _pools_each_channel(node: ir.Node) -> bool:
    """Returns whether the node reduces each channel to one number, and gives [batch, channels, 1, ...]."""
    if op_of(node) != "ReduceMean":
        return op_of(node) in ("GlobalAveragePool", "GlobalMaxPool")
    axes, shape = constant_behind(node.inputs[1]) if node.inputs[1:] else None, present_inputs(node)[0].shape
    if axes is None or shape is None or not node.attributes.get_int("keepdims", 1):
        return False
    return sorted(axes.numpy() % len(shape)) == list(range(2, len(shape)))
