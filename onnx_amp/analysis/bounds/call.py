"""One node, as the rule for its operator sees it."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir

from onnx_amp.analysis.bounds.bound import LONGEST_ROW, Bound, rounded
from onnx_amp.analysis.bounds.known import KnownBounds
from onnx_amp.analysis.sizes import Dynamic, Size, SymbolicShape, at_most
from onnx_amp.graph.dtypes import is_float
from onnx_amp.options.choices import Precision


class Call:
    """Gives a rule the bounds and sizes of a node's operands, and takes note of what can go wrong inside the node.

    Operands go by their index. Only sizes that are certain are given, and the others are None.
    """

    def __init__(self, node: ir.Node, known: KnownBounds) -> None:
        self.node, self.known = node, known
        self.op = known.flow.op[node]
        self.precision = known.precision(node)
        self.largest_sum = 0.0
        """The largest magnitude of any partial sum that the node makes."""
        self.is_undefined = False
        """Whether the node may divide by zero, or take the logarithm of zero or the root of a negative number."""
        self.of_finite_elements = False
        """Whether the operands' bounds are to leave out the -inf of a mask."""

    def has(self, index: int) -> bool:
        return index < len(self.node.inputs) and self.node.inputs[index] is not None

    def value(self, index: int) -> ir.Value:
        value = self.node.inputs[index]
        assert value is not None
        return value

    def operand(self, index: int, default: Bound | None = None) -> Bound:
        """Returns an operand's bound as the node reads it, which is rounded if the node is 16-bit.

        `default` stands for an optional operand that is left out.
        """
        if default is not None and not self.has(index):
            return default
        bound = self.known.of(self.value(index))
        if self.of_finite_elements:
            bound = bound.finite or bound
        if bound.is_rounded or self.precision is Precision.FP32 or not is_float(self.value(index)):
            return bound
        return rounded(bound, self.precision, at_most(bound.ball and self.size(index, bound.ball.axis)))

    def broadcast(self, index: int) -> Bound:
        """Returns the bound of an operand that may be broadcast.

        Broadcasting a row increases its norm, so the ball is dropped unless its rows are sure to keep their size.
        """
        bound = self.operand(index)
        if bound.ball is None:
            return bound
        size = self.size(index, bound.ball.axis)
        is_whole = isinstance(size, int) and size > 1
        return bound if is_whole or (size is not None and size == self.result_size(bound.ball.axis)) else bound.box

    def operands(self) -> list[Bound]:
        return [self.broadcast(index) for index in range(len(self.node.inputs))]

    def shape(self, index: int = 0) -> SymbolicShape | None:
        return self.known.flow.shapes.certain(self.node.inputs[index])

    def result_shape(self, index: int = 0) -> SymbolicShape | None:
        return self.known.flow.shapes.certain(self.node.outputs[index])

    def size(self, index: int, axis: int) -> Size | None:
        return _size(self.shape(index), axis)

    def result_size(self, axis: int) -> Size | None:
        return _size(self.result_shape(), axis)

    def axis(self, default: int) -> int | None:
        """Returns the attribute `axis` of the first operand, counted from the last."""
        return self.from_last(self.setting("axis", default))

    def from_last(self, axis: int) -> int | None:
        """Returns an axis of the first operand as a negative number, or None if its rank does not allow that."""
        if axis < 0:
            return axis
        shape = self.shape()
        return axis - len(shape) if shape and axis < len(shape) else None

    def reduced_axes(self) -> list[int] | None:
        """Returns a Reduce operator's axes, counted from the last."""
        axes, shape = self.known.flow.shapes.reduced_axes(self.node), self.shape()
        return None if axes is None or shape is None else [axis - len(shape) for axis in axes]

    def elements(self, axes: Sequence[int] | None, index: int = 0) -> float:
        """Returns the most elements that an operand can have along these axes together. It is infinite if not known."""
        sizes = [math.inf] if axes is None else [at_most(self.size(index, axis)) for axis in axes]
        return math.prod(sizes) if all(sizes) else 0

    def row_length(self, axes: Sequence[int] | None, longest: int = LONGEST_ROW, index: int = 0) -> float:
        """Returns the most elements along these axes, which is assumed to be `longest` if it is not known.

        Dynamic sizes are then assumed to lie from 1 to `longest`. That is noted, so that the report can say so.
        """
        if math.isfinite(count := self.elements(axes, index)):
            return count
        sizes = [self.size(index, axis) for axis in axes or ()]
        self.known.row_limits.setdefault(longest, set()).update(size for size in sizes if isinstance(size, Dynamic))
        return longest

    def integers(self, index: int, attribute: str = "") -> list[int] | None:
        return self.known.flow.shapes.integers(self.node, index, attribute)

    def setting(self, name: str, default: Any = None) -> Any:
        """Returns the value of one of the node's attributes."""
        attribute = self.node.attributes.get(name)
        return default if attribute is None else attribute.value

    @property
    def is_padded(self) -> bool:
        """Returns whether a convolution's or a pool's window may lie partly in padding."""
        return any(self.setting("pads", ())) or "SAME" in self.setting("auto_pad", "")

    def sums_up_to(self, peak: float) -> None:
        """Notes that a value inside the node, such as a partial sum, may be this large."""
        self.largest_sum = math.inf if math.isnan(peak) else max(self.largest_sum, peak)


BoundRule = Callable[[Call], Bound | list[Bound]]
"""A rule returns the bound of the first result, or of each result, before rounding. Any other results are unknown."""


def _size(shape: SymbolicShape | None, axis: int) -> Size | None:
    return shape[axis] if shape and -len(shape) <= axis < len(shape) else None
