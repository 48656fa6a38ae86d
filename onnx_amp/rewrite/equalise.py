"""Evens out an activation's channels: each is divided by a power of two, and its weights are multiplied by that.

The function stays the same. A convolution's division goes into the weights of the convolutions before it where it
can. Anywhere else it is a Mul, which an engine fuses into the kernel that rounds the activation.
"""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnx_amp.analysis.channels import Region, region_of
from onnx_amp.graph.constants import constant_behind, copy_of
from onnx_amp.graph.eight_bit import layer_of, powers_of_two
from onnx_amp.graph.products import Product
from onnx_amp.graph.walk import graph_of, present_inputs, remove_unused_copies
from onnx_amp.rewrite.editor import Editor, Use
from onnx_amp.rewrite.weights import replace_constant

Shifts = tuple[int, ...]
Factors = dict[Use, NDArray[np.float32]]


class Divisors(NamedTuple):
    """Each channel of a tensor is divided by 2 ** its shift."""

    shifts: Shifts
    later_axes: int
    """This many axes follow the channels."""

    @property
    def values(self) -> NDArray[np.float32]:
        return powers_of_two(self.shifts).reshape(-1, *[1] * self.later_axes)


class Equalised(NamedTuple):
    undivided: dict[ir.Node, Divisors]
    """These layers have their weights multiplied, and their activations are still to be `divided`."""
    results: dict[ir.Node, Shifts]
    """These convolutions now give their results divided."""


def equalise(editor: Editor, layers: Mapping[ir.Node, Shifts]) -> Equalised:
    """Scales the FP32 weights of the layers that have shifts."""
    done, folded = Equalised({}, {}), set[ir.Node]()
    factors: Factors = {}
    for node, shifts in layers.items():
        if not shifts or node in folded or (layer := layer_of(node)) is None:
            continue
        rank, region = len(layer.weights.shape), region_of(node)
        if region and all(layers.get(reader, shifts) == shifts for reader in region.readers):
            needed = list(_fold(editor, region, Divisors(shifts, rank - 2)))
            folded.update(region.readers)
            done.results.update(dict.fromkeys(region.writers, shifts))
        else:
            needed = [((node, 1), Divisors(shifts, rank - 1 - layer.input_axis).values)]
            done.undivided[node] = Divisors(shifts, rank - 2)
        for operand, factor in needed:  # A convolution may read one region and write another.
            factors[operand] = factors.get(operand, np.float32(1)) * factor
    multiply_constants(editor, factors)
    return done


def divided(editor: Editor, value: ir.Value, divisors: Divisors) -> ir.Value:
    """Returns the FP16 activation with each channel divided."""
    factors = ir.Tensor((1 / divisors.values).astype(np.float16))
    constant = editor.initializer(factors, f"{value.name}_smoothing", graph_of(value))
    return editor.derive("Mul", [value, constant], "smoothed", ir.DataType.FLOAT16)


def multiply_constants(editor: Editor, factors: Factors) -> None:
    """Nodes that shared a constant still do, if they get the same factors."""
    copies: dict[object, ir.Value] = {}
    for (node, index), factor in factors.items():
        old = present_inputs(node)[index]
        tensor, (source, axes) = constant_behind(old), copy_of(old)
        assert tensor is not None
        product = ir.LazyTensor(partial(_times, tensor, factor), tensor.dtype, ir.Shape(tensor.shape.numpy()))
        if (key := (source, axes, factor.shape, factor.tobytes())) not in copies:
            if old is source and len(old.uses()) == 1 and not old.is_graph_output():
                replace_constant(old, product)
                continue
            copies[key] = editor.initializer(product, f"{source.name}_equalised", graph_of(source))
        node.replace_input_with(index, copies[key])
        remove_unused_copies(old)


def _times(tensor: ir.TensorProtocol, factors: NDArray[np.float32]) -> ir.TensorProtocol:
    return ir.Tensor((tensor.numpy() * factors).astype(tensor.dtype.numpy(), copy=False))


def _fold(editor: Editor, region: Region, divisors: Divisors) -> Iterator[tuple[Use, NDArray[np.float32]]]:
    """Yields the factors for the constants around the region, and scales back what its pools give."""
    values, taps = powers_of_two(divisors.shifts), [1] * divisors.later_axes
    for writer in region.writers:
        yield (writer, 1), np.reciprocal(values).reshape(-1, 1, *taps)
        if present_inputs(writer)[2:]:
            yield (writer, 2), np.reciprocal(values)
    for reader in region.readers:
        groups, weights = Product(reader).groups, constant_behind(reader.inputs[1])
        assert weights is not None
        by_group = values.reshape(groups, -1, *taps)
        yield (reader, 1), by_group.repeat(weights.shape.numpy()[0] // groups, 0) if groups > 1 else by_group
    for result in (pool.outputs[0] for pool in region.pools):
        readers = result.uses()
        factors = editor.initializer(ir.Tensor(divisors.values), f"{result.name}_factors", graph_of(result))
        editor.interpose(result, editor.derive("Mul", [result, factors], "restored"), readers, "equalised")
