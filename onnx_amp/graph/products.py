"""How a product sums its terms: along which axes, and in which type."""

from collections.abc import Sequence
from string import ascii_letters

import onnx_ir as ir

from onnx_amp.graph.dtypes import FLOAT, LOW_DTYPES, tensor_dtype
from onnx_amp.graph.ops import LINEAR_OPS, SHAPE_OPS, op_of
from onnx_amp.graph.walk import present_inputs


def summed_axes(node: ir.Node) -> list[tuple[int, int]]:
    """Of an Einsum, Gemm or MatMul: the pairs of its two operands' axes that each result is a sum along.

    A MatMul's second axis is given as -2, which for a vector means its only one.
    """
    if op_of(node) != "Einsum":
        across, down = (node.attributes.get_int(name) for name in ("transA", "transB"))
        return [(-2 if across else -1, -1 if down else -2)]
    terms, _, result = node.attributes.get_string("equation", "").replace(" ", "").partition("->")
    if terms.count(",") != 1:
        return []
    first, second = terms.split(",")
    letters = [c for c in first if c.isalpha() and c not in result and first.count(c) == second.count(c) == 1]
    return [(_axis(first, letter), _axis(second, letter)) for letter in letters]


def _axis(term: str, letter: str) -> int:
    head = term.partition("...")[0]
    return head.index(letter) if letter in head else term.index(letter) - len(term)


def einsum_letters(node: ir.Node, ranks: Sequence[int]) -> list[str] | None:
    """Returns a letter for each axis of each operand and then of the result, or None if the ranks do not fit."""
    terms, arrow, result = node.attributes.get_string("equation", "").replace(" ", "").partition("->")
    written = terms.split(",")
    if len(written) != len(ranks):
        return None
    if not arrow:
        result = "..." + "".join(sorted(letter for letter in terms if letter.isalpha() and terms.count(letter) == 1))
    hidden = [rank - len(term) + 3 if "..." in term else 0 for term, rank in zip(written, ranks, strict=True)]
    dots = "".join(letter for letter in ascii_letters if letter not in terms)[: max(hidden)]
    operands = [term.replace("...", dots[len(dots) - count :]) for term, count in zip(written, hidden, strict=True)]
    return [*operands, result.replace("...", dots)] if list(map(len, operands)) == list(ranks) else None


def is_gemm_with_bias(node: ir.Node) -> bool:
    return op_of(node) == "Gemm" and len(present_inputs(node)) > 2


def low_type_around(node: ir.Node) -> ir.DataType | None:
    """The 16-bit type that an FP32 product's operands are cast from and its result is cast back to, if there is one.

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
