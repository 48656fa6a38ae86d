"""How each operator's result gets its shape from its operands, with dynamic sizes followed as symbols.

ONNX's own inference loses them at the first computed Reshape, so it cannot tell how many heads
`reshape(x, [batch, length, -1, 64])` makes. Each rule must hold in every run, and gives None for a size that may vary.
"""

import itertools
from collections.abc import Callable, Sequence
from contextlib import suppress

import onnx_ir as ir

from onnx_amp.analysis.sizes import Dynamic, Size, SymbolicShape, Symbols, product, quotient
from onnx_amp.graph.constants import constant_of
from onnx_amp.graph.dtypes import tensor_dtype
from onnx_amp.graph.ops import BROADCASTING_OPS, REDUCE_OPS, SAME_SHAPE_OPS, op_of, ops
from onnx_amp.graph.products import Product
from onnx_amp.graph.walk import present_inputs

Content = Sequence[Size | None]
"""These are the elements of a short list of integers. None is one that is not known."""

LONGEST_CONTENT = 64
_TO_THE_END = 2**31 - 1


class UnknownError(Exception):
    """A rule needs a rank or a number that is not known."""


NOT_KNOWN = UnknownError, IndexError, ZeroDivisionError
"""A rule raises the last two for a node whose operands or attributes contradict each other."""


class ShapeRules:
    """Holds the shapes found so far, and the rules that read them."""

    def __init__(self) -> None:
        self._shapes: dict[ir.Value, SymbolicShape | None] = {}
        self._contents: dict[ir.Value, Content] = {}
        self._symbols = Symbols()

    def certain(self, value: ir.Value | None) -> SymbolicShape | None:
        """Returns the shape that the value has in every run, or None if even its rank is not certain."""
        if value is None:
            return None
        if value not in self._shapes and (tensor := constant_of(value)) is not None:
            self._shapes[value] = tuple(tensor.shape.numpy())
        return self._shapes.get(value)

    def content(self, node: ir.Node, index: int) -> Content | None:
        """Returns the elements of an input that is a short list of sizes, or None if even their count is not known."""
        with suppress(UnknownError):
            return self._given(node, index)
        return None

    def integers(self, node: ir.Node, index: int, attribute: str = "") -> list[int] | None:
        """Returns an input that was an attribute in older opsets.

        It is empty if it is left out, and None if it is not fixed.
        """
        with suppress(UnknownError):
            return self._fixed(node, index, attribute)
        return None

    def reduced_axes(self, node: ir.Node) -> list[int] | None:
        """Returns a Reduce operator's axes, counted from the first."""
        axes, shape = self.integers(node, 1, "axes"), self.certain(node.inputs[0])
        if axes is None or shape is None or (axes and not shape):
            return None
        if not axes and not node.attributes.get_int("noop_with_empty_axes", 0):
            return list(range(len(shape)))
        return sorted({axis % len(shape) for axis in axes})

    def slices(self, node: ir.Node) -> dict[int, slice | None] | None:
        """Returns what a Slice takes of each axis that it names, counted from the first.

        It is None where that is not fixed.
        """
        with suppress(*NOT_KNOWN):
            return {axis: _as_slice(*span) for axis, span in self._spans(node).items()}
        return None

    def _shape(self, node: ir.Node, index: int = 0) -> SymbolicShape:
        if (shape := self.certain(node.inputs[index])) is None:
            raise UnknownError
        return shape

    def _content(self, value: ir.Value) -> Content:
        """Returns the elements of a short list.

        An input's default is not read, since others can be fed in its place.
        """
        if value in self._contents:
            return self._contents[value]
        shape = self.certain(value)
        count = product(shape) if shape is not None and len(shape) <= 1 else None
        if not isinstance(count, int) or count > LONGEST_CONTENT:
            raise UnknownError
        if (tensor := constant_of(value)) is None or not tensor.dtype.is_integer():
            return [None] * count
        content = self._contents[value] = list[Size](tensor.numpy().ravel().tolist())
        return content

    def _given(self, node: ir.Node, index: int, attribute: str = "") -> Content:
        if attribute in node.attributes:
            return list(node.attributes[attribute].as_ints())
        value = node.inputs[index] if index < len(node.inputs) else None
        return [] if value is None else self._content(value)

    def _fixed(self, node: ir.Node, index: int, attribute: str = "") -> list[int]:
        given = self._given(node, index, attribute)
        if len(numbers := [size for size in given if isinstance(size, int)]) < len(given):
            raise UnknownError
        return numbers

    def _broadcast(self, *shapes: Sequence[Size | None]) -> list[Size | None]:
        columns = itertools.zip_longest(*map(reversed, shapes), fillvalue=1)
        return [self._symbols.broadcast(sizes) for sizes in columns][::-1]

    def _spans(self, node: ir.Node) -> dict[int, tuple[Size | None, ...]]:
        starts, ends = self._given(node, 1, "starts"), self._given(node, 2, "ends")
        axes, steps = self._fixed(node, 3, "axes") or range(len(starts)), self._given(node, 4) or [1] * len(starts)
        rank = len(self._shape(node))
        return {axis % rank: (starts[n], ends[n], steps[n]) for n, axis in enumerate(axes)}

    def _elementwise(self, node: ir.Node) -> Content:
        return self._broadcast(*(self._shape(node, n) for n, value in enumerate(node.inputs) if value is not None))

    def _expand(self, node: ir.Node) -> Content:
        return self._broadcast(self._shape(node), self._given(node, 1))

    def _matmul(self, node: ir.Node) -> Content:
        first, second = self._shape(node), self._shape(node, 1)
        return [*self._broadcast(first[:-2], second[:-2]), *first[-2:-1], *(second[-1:] if second[1:] else ())]

    def _gemm(self, node: ir.Node) -> Content:
        view = Product(node)
        return [self._shape(node)[0 if view.channel_axis == -1 else 1], self._shape(node, 1)[view.weight_axes[1] % 2]]

    def _einsum(self, node: ir.Node) -> Content:
        """Broadcasts an axis of size 1, which ONNX's inference does not allow for."""
        shapes = [self._shape(node, index) for index in range(len(node.inputs))]
        if (letters := Product(node).letters(list(map(len, shapes)))) is None:
            raise UnknownError
        *terms, result = letters
        axes = list(zip("".join(terms), itertools.chain(*shapes), strict=True))
        return [self._symbols.broadcast([size for each, size in axes if each == letter]) for letter in result]

    def _reshape(self, node: ir.Node) -> Content:
        shape, wanted = self.certain(node.inputs[0]), list(self._given(node, 1))
        for axis, size in enumerate(wanted) if not node.attributes.get_int("allowzero", 0) else ():
            # A 0 stands for the operand's own size, and so does a dynamic size that is 0 when the model runs.
            if size == 0:
                wanted[axis] = shape[axis] if shape else None
            elif isinstance(size, Dynamic) and (shape is None or axis < len(shape)):
                own = shape[axis] if shape else None
                if own is None or not self._symbols.vanishes_with(own, size):
                    wanted[axis] = None if own is None else self._symbols.new(("unless it is 0", size, own))
        others = [size for size in wanted if size is not None and size != -1]
        rest = quotient(product(shape), product(others)) if shape and len(others) == len(wanted) - 1 else None
        sizes = [rest if size is None or size == -1 else size for size in wanted]
        if sizes and not isinstance(sizes[-1], int):
            sizes[-1] = self._width_required(node) or sizes[-1]
        return sizes

    def _width_required(self, node: ir.Node) -> int | None:
        """Returns the last size of a node's result if a MatMul with weights reads it, as no other size can run."""
        for reader, index in node.outputs[0].uses():
            if op_of(reader) == "MatMul" and index == 0 and reader.graph is node.graph:
                weights = constant_of(reader.inputs[1])
                if weights is not None and len(weights.shape) > 1:
                    return weights.shape.numpy()[-2]
        return None

    def _flatten(self, node: ir.Node) -> Content:
        shape, axis = self._shape(node), node.attributes.get_int("axis", 1)
        return [product(shape[:axis]), product(shape[axis:])]

    def _transpose(self, node: ir.Node) -> Content:
        shape = self._shape(node)
        return [shape[axis] for axis in node.attributes.get_ints("perm", range(len(shape))[::-1])]

    def _squeeze(self, node: ir.Node) -> Content:
        shape = self._shape(node)
        axes = {axis % len(shape) for axis in self._fixed(node, 1, "axes")}
        # Runtimes disagree on whether an empty list of axes means all of them or none.
        if not axes and (present_inputs(node)[1:] or not all(isinstance(size, int) for size in shape)):
            raise UnknownError
        return [size for axis, size in enumerate(shape) if (axis not in axes if axes else size != 1)]

    def _unsqueeze(self, node: ir.Node) -> Content:
        sizes, axes = list(self._shape(node)), self._fixed(node, 1, "axes")
        rank = len(sizes) + len(axes)
        for axis in sorted(axis % rank for axis in axes):
            sizes.insert(axis, 1)
        return sizes

    def _concat(self, node: ir.Node) -> Content:
        """Trusts only the parts that cannot be empty.

        ONNX Runtime does not check the other sizes of an empty one, such as a cache in the first step.
        """
        shapes = [self._shape(node, index) for index in range(len(node.inputs))]
        if len(set(map(len, shapes))) > 1:
            raise UnknownError
        columns = list(zip(*shapes, strict=True))
        solid = [shape for shape in shapes if all(isinstance(size, int) and size for size in shape)]
        agreed = [each[0] if len(set(each)) == 1 else None for each in columns]
        sizes: list[Size | None] = list(solid[0]) if solid else agreed
        axis = node.attributes.get_int("axis", 0)
        sizes[axis] = self._symbols.sum(columns[axis])
        return sizes

    def _split(self, node: ir.Node) -> list[Content]:
        shape, count = self._shape(node), len(node.outputs)
        axis = node.attributes.get_int("axis", 0) % len(shape)
        whole, parts = shape[axis], self._given(node, 1, "split")
        if not parts and isinstance(whole, int):  # the last part is the smaller one
            each = -(-whole // count)
            parts = [*[each] * (count - 1), whole - each * (count - 1)]
        parts = parts or [quotient(whole, count)] * count
        return [[*shape[:axis], parts[index], *shape[axis + 1 :]] for index in range(count)]

    def _slice(self, node: ir.Node) -> Content:
        sizes: list[Size | None] = list(self._shape(node))
        for axis, (start, end, step) in self._spans(node).items():
            size = sizes[axis]
            if isinstance(size, int) and (taken := _as_slice(start, end, step) or _backwards(size, start, end, step)):
                sizes[axis] = len(range(size)[taken])
            elif (start, step) == (0, 1) and isinstance(end, Dynamic) and end != size:
                sizes[axis] = self._symbols.no_more_than(end) if isinstance(size, int) and size else None
            elif (start, step) != (0, 1) or not (end == size or (isinstance(end, int) and end >= _TO_THE_END)):
                sizes[axis] = None
        return sizes

    def _gather(self, node: ir.Node) -> Content:
        shape = self._shape(node)
        axis = node.attributes.get_int("axis", 0) % len(shape)
        return [*shape[:axis], *self._shape(node, 1), *shape[axis + 1 :]]

    def _reduce(self, node: ir.Node) -> Content:
        if (axes := self.reduced_axes(node)) is None:
            raise UnknownError
        kept = node.attributes.get_int("keepdims", 1)
        return [1 if axis in axes else size for axis, size in enumerate(self._shape(node)) if kept or axis not in axes]

    def _range(self, node: ir.Node) -> Content:
        start, end, step = (self._given(node, index)[0] for index in range(3))
        if isinstance(start, int) and isinstance(end, int) and isinstance(step, int):
            return [max(-((start - end) // step), 0)]
        return [end if (start, step) == (0, 1) and isinstance(end, Dynamic) else None]

    def _sizes_read(self, node: ir.Node) -> Content:
        return self._shape(node)[node.attributes.get_int("start", 0) : node.attributes.get_int("end")]

    def _copied(self, node: ir.Node) -> Content:
        if node.op_type == "Cast" and tensor_dtype(node.outputs[0]) is not ir.DataType.INT64:
            raise UnknownError  # it may wrap around
        return self._given(node, 0)

    def _joined(self, node: ir.Node) -> Content:
        if any(len(self._shape(node, index)) != 1 for index in range(len(node.inputs))):
            raise UnknownError
        return [size for value in present_inputs(node) for size in self._content(value)]

    def _picked(self, node: ir.Node) -> Content:
        content = self._given(node, 0)
        if len(self._shape(node)) != 1:
            raise UnknownError
        if node.op_type == "Gather":
            return [content[index] for index in self._fixed(node, 1)]
        if (taken := (self.slices(node) or {}).get(0)) is None:
            raise UnknownError
        return content[taken]

    def _computed(self, node: ir.Node) -> Content:
        first, second = self._given(node, 0), self._given(node, 1)
        if len(first) != 1 or len(second) != 1 or first[0] is None or second[0] is None:
            raise UnknownError
        a, b = first[0], second[0]
        if any(isinstance(size, int) and abs(size) >= _TO_THE_END for size in (a, b)):
            raise UnknownError  # it may wrap around
        if node.op_type == "Add":
            return [self._symbols.sum([a, b])]
        if any(isinstance(size, int) and size < 0 for size in (a, b)):
            raise UnknownError
        if isinstance(a, int) and isinstance(b, int) and node.op_type != "Mul":
            return [a - b if node.op_type == "Sub" else a // b]
        return [{"Mul": product([a, b]), "Div": quotient(a, b)}.get(node.op_type)]


def _as_slice(start: Size | None, end: Size | None, step: Size | None) -> slice | None:
    """Returns a slice that goes forwards.

    Going backwards, ONNX clamps a start before the first element to it, where Python takes nothing.
    """
    if isinstance(start, int) and isinstance(end, int) and isinstance(step, int) and step > 0:
        return slice(start, end, step)
    return None


def _backwards(size: int, start: Size | None, end: Size | None, step: Size | None) -> slice | None:
    """Returns a slice with a negative step, if ONNX, ONNX Runtime and Python all read it alike."""
    if isinstance(start, int) and isinstance(end, int) and isinstance(step, int) and step < 0:
        return slice(start, end, step) if start >= -size and end < _TO_THE_END else None
    return None


_Rule = Callable[[ShapeRules, ir.Node], Content]
_KEEP_THEIR_SHAPE = SAME_SHAPE_OPS | ops(
    "Acos Acosh Asin Asinh Atanh BitwiseNot Cosh DequantizeLinear Hardmax LRN MeanVarianceNormalization "
    "QuantizeLinear ReverseSequence Scatter Shrink Sinh Tan TensorScatter ThresholdedRelu com.microsoft.Gelu"
)
_OF_ONE_RESULT: dict[str, _Rule] = {
    **dict.fromkeys(_KEEP_THEIR_SHAPE, ShapeRules._shape),
    **dict.fromkeys(BROADCASTING_OPS | ops("BitShift BitwiseAnd BitwiseOr BitwiseXor"), ShapeRules._elementwise),
    **dict.fromkeys(REDUCE_OPS, ShapeRules._reduce),
    "Concat": ShapeRules._concat,
    "ConstantOfShape": lambda shapes, node: shapes._given(node, 0),
    "Einsum": ShapeRules._einsum,
    "Expand": ShapeRules._expand,
    "Flatten": ShapeRules._flatten,
    "Gather": ShapeRules._gather,
    "GatherElements": lambda shapes, node: shapes._shape(node, 1),
    "Gemm": ShapeRules._gemm,
    "MatMul": ShapeRules._matmul,
    "Range": ShapeRules._range,
    "Reshape": ShapeRules._reshape,
    "Shape": lambda shapes, node: [len(shapes._sizes_read(node))],
    "Size": lambda shapes, node: [],
    "Slice": ShapeRules._slice,
    "Squeeze": ShapeRules._squeeze,
    "Transpose": ShapeRules._transpose,
    "Unsqueeze": ShapeRules._unsqueeze,
}


def _of_first_result(rule: _Rule) -> Callable[[ShapeRules, ir.Node], list[Content]]:
    return lambda shapes, node: [rule(shapes, node)]


SHAPE_RULES = {op: _of_first_result(rule) for op, rule in _OF_ONE_RESULT.items()} | {"Split": ShapeRules._split}
"""Each rule gives the shapes of a node's first results."""
CONTENT_RULES: dict[str, _Rule] = {
    **dict.fromkeys(ops("Add Div Mul Sub"), ShapeRules._computed),
    **dict.fromkeys(ops("Cast Identity Reshape Squeeze Unsqueeze"), ShapeRules._copied),
    **dict.fromkeys(ops("Gather Slice"), ShapeRules._picked),
    "Concat": ShapeRules._joined,
    "Shape": ShapeRules._sizes_read,
}
