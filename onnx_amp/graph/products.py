"""One view of the operators that sum products: which axes they sum along, their weights, and their work."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from string import ascii_letters
from typing import Any

import onnx_ir as ir

from onnx_amp.graph.dtypes import FLOAT, LOW_DTYPES, is_float, tensor_dtype
from onnx_amp.graph.ops import LINEAR_OPS, SHAPE_OPS, op_of, ops
from onnx_amp.graph.walk import copied_from, present_inputs

CONVOLUTIONS = ops(
    "Conv ConvInteger DeformConv QLinearConv com.microsoft.FusedConv com.microsoft.NhwcConv com.microsoft.NhwcFusedConv"
)
"""They lay out their weights as Conv does: [outputs, inputs of a group, taps...]."""
StaticShapes = Mapping[ir.Value | None, tuple[int, ...]]
"""A tensor whose shape is not known is absent."""

_SECOND_OPERANDS = dict.fromkeys(ops("QLinearConv QLinearMatMul com.microsoft.QGemm"), 3)  # They take scales too.
_MOST_OPERANDS_COUNTED = 4


@dataclass(frozen=True, slots=True)
class Product:
    """A MatMul, Gemm, Conv, ConvTranspose or Einsum, or one of their integer and fused forms.

    Its first operand is usually an activation, and its second the weights. A matrix's axes are counted from the last.
    """

    node: ir.Node

    @property
    def operands(self) -> tuple[ir.Value | None, ir.Value | None]:
        inputs = dict(enumerate(self.node.inputs))
        return inputs.get(0), inputs.get(_SECOND_OPERANDS.get(op_of(self.node), 1))

    @property
    def groups(self) -> int:
        return self.node.attributes.get_int("group", 1)

    @property
    def alpha(self) -> float:
        """Returns the factor of the sum."""
        return self.node.attributes.get_float("alpha", 1.0)

    @property
    def beta(self) -> float:
        """Returns the factor of the bias."""
        return self.node.attributes.get_float("beta", 1.0)

    @property
    def channel_axis(self) -> int:
        """Returns the axis of the first operand that is summed along. An Einsum has only `summed_axes`."""
        if op_of(self.node) in CONVOLUTIONS or op_of(self.node) == "ConvTranspose":
            return 1
        return -2 if self.node.attributes.get_int("transA") else -1

    @property
    def weight_axes(self) -> tuple[int, int]:
        """Returns the axes of the second operand that have the input channels and the output channels."""
        if op_of(self.node) in CONVOLUTIONS:
            return 1, 0
        if op_of(self.node) == "ConvTranspose":
            return 0, 1
        return (-1, -2) if self.node.attributes.get_int("transB") else (-2, -1)

    @property
    def summed_axes(self) -> list[tuple[int, int]]:
        """Returns the pairs of the two operands' axes that each result is a sum along. Taps are not among them.

        A MatMul's second axis is given as -2, which for a vector means its only one.
        """
        if op_of(self.node) != "Einsum":
            return [(self.channel_axis, self.weight_axes[0])]
        terms, result = self.equation
        if len(terms) != 2:
            return []
        first, second = terms
        letters = [
            c for c in first if c.isalpha() and c not in (result or "") and first.count(c) == second.count(c) == 1
        ]
        return [(_axis(first, letter), _axis(second, letter)) for letter in letters]

    def summed_sizes(self, operand: int, shape: Sequence[Any] | ir.Shape | None) -> list[Any]:
        """Returns the sizes of an operand's summed axes, or none if its shape is not known."""
        return [shape[max(axes[operand], -len(shape))] for axes in self.summed_axes if shape]

    @property
    def equation(self) -> tuple[list[str], str | None]:
        """Returns an Einsum's term for each operand, and that of its result if it is written."""
        terms, arrow, result = self.node.attributes.get_string("equation", "").replace(" ", "").partition("->")
        return terms.split(","), result if arrow else None

    def letters(self, ranks: Sequence[int]) -> list[str] | None:
        """Returns a letter for each axis of an Einsum's operands and result, or None if the ranks do not fit."""
        terms, result = self.equation
        if len(terms) != len(ranks):
            return None
        used = "".join(terms)
        if result is None:
            result = "..." + "".join(sorted(letter for letter in used if letter.isalpha() and used.count(letter) == 1))
        hidden = [rank - len(term) + 3 if "..." in term else 0 for term, rank in zip(terms, ranks, strict=True)]
        dots = "".join(letter for letter in ascii_letters if letter not in used)[: max(hidden)]
        operands = [term.replace("...", dots[len(dots) - count :]) for term, count in zip(terms, hidden, strict=True)]
        return [*operands, result.replace("...", dots)] if list(map(len, operands)) == list(ranks) else None

    def weight_source(self, is_matrix: Callable[[ir.Value], bool]) -> tuple[ir.Value, bool]:
        """Returns the value whose numbers the second operand holds exactly, and whether it holds them transposed.

        That looks through an Identity, a Cast that widens, and the Transpose of a table that serves as a layer too.
        """

        def is_exact(node: ir.Node) -> bool:
            source = present_inputs(node)[0]
            if op_of(node) == "Transpose":
                return is_float(source) and is_matrix(source)
            return is_float(source) and node.outputs[0].dtype in (FLOAT, source.dtype)

        weights = self.operands[1]
        assert weights is not None
        *copies, source = copied_from(weights, ops("Cast Identity Transpose"), is_exact)
        transposes = [node for value in copies if (node := value.producer()) and op_of(node) == "Transpose"]
        swaps = sum(list(node.attributes.get_ints("perm", [1, 0])) == [1, 0] for node in transposes)
        return source, swaps % 2 == 1

    def work(self, shapes: StaticShapes) -> int:
        """Returns its multiply-accumulates. A LookupError says that a shape is missing, or does not fit."""
        op, (first, second) = op_of(self.node), self.operands
        if op == "Einsum":
            return self._einsum_work(shapes)
        if op == "ConvTranspose":
            return math.prod(shapes[first]) * math.prod(shapes[second][1:])
        terms: int = math.prod(shapes[second][1:]) if op in CONVOLUTIONS else self.summed_sizes(1, shapes[second])[0]
        return math.prod(shapes[self.node.outputs[0]]) * terms

    def _einsum_work(self, shapes: StaticShapes) -> int:
        sizes: dict[str, int] = {}
        for index, term in enumerate(self.equation[0][:_MOST_OPERANDS_COUNTED]):
            shape, (head, _, tail) = shapes[self.node.inputs[index]], term.partition("...")
            middle = shape[len(head) : len(shape) - len(tail)]
            labelled = [*zip(head, shape, strict=False), *zip(tail[::-1], shape[::-1], strict=False)]
            for label, size in *labelled, ("...", math.prod(middle)):
                sizes[label] = max(size, sizes.get(label, 0))
        return math.prod(sizes.values())


def _axis(term: str, letter: str) -> int:
    head = term.partition("...")[0]
    return head.index(letter) if letter in head else term.index(letter) - len(term)


def is_gemm_with_bias(node: ir.Node) -> bool:
    return op_of(node) == "Gemm" and len(present_inputs(node)) > 2


def low_type_around(node: ir.Node) -> ir.DataType | None:
    """Returns the 16-bit type that an FP32 product's operands are cast from and its result is cast back to, if any.

    TensorRT reads that as one 16-bit product with an FP32 accumulator, unless it is a Gemm with a bias.
    """
    if op_of(node) not in LINEAR_OPS or tensor_dtype(result := node.outputs[0]) is not FLOAT or is_gemm_with_bias(node):
        return None
    before = [value.producer() for value in present_inputs(node)]
    after = [reader for reader in result.consumers() if op_of(reader) not in SHAPE_OPS]
    if result.is_graph_output() or not all(cast and op_of(cast) == "Cast" for cast in (*before, *after)):
        return None
    ends = [cast.inputs[0] for cast in before if cast] + [cast.outputs[0] for cast in after]
    dtypes = set(map(tensor_dtype, ends))
    return dtypes.pop() if len(dtypes) == 1 and dtypes <= set(LOW_DTYPES) else None
