"""Attention that is written out: a product of two activations, a Softmax, and another such product."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import onnx_ir as ir

from onnx_amp.analysis.dataflow import nearby, reach
from onnx_amp.graph.constants import constant_of
from onnx_amp.graph.ops import CAST_OPS, MATRIX_OPS, RESHAPE_OPS, op_of, ops
from onnx_amp.graph.walk import origin_of, sources_of

_BEFORE_SOFTMAX = RESHAPE_OPS | CAST_OPS | ops("Add Clip Div Max Mul Sub Sum Tanh Where")
_AFTER_SOFTMAX = RESHAPE_OPS | CAST_OPS | ops("Add Dropout IsNaN Mul Where")
_LONGEST_WAY = 12  # nodes, from a Softmax to either product


class Attention(NamedTuple):
    scores: ir.Node
    """This multiplies the queries by the keys."""
    softmax: ir.Node
    between: list[ir.Node]
    """These nodes lead from the Softmax to `context`."""
    context: ir.Node
    """This multiplies the probabilities by the values."""

    @property
    def nan_guard(self) -> list[ir.Node]:
        """Returns the nodes of where(isnan(p), 0, p), which PyTorch writes for rows that are masked whole, if any."""
        tests = [node for node in self.between if op_of(node) == "IsNaN"]
        return [node for test in tests for node in (test, *test.outputs[0].consumers())]


def attention_blocks(nodes: Iterable[ir.Node]) -> Iterator[Attention]:
    """Yields the blocks of a model of any precision."""
    for softmax in (node for node in nodes if op_of(node) == "Softmax"):
        scores, context = (
            _nearest_product(softmax, sources_of, _BEFORE_SOFTMAX),
            _nearest_product(softmax, _readers, _AFTER_SOFTMAX),
        )
        if scores and context:
            ahead = reach([softmax], _readers, lambda node: op_of(node) in _AFTER_SOFTMAX)
            yield Attention(scores, softmax, reach([context], sources_of, set(ahead[1:]).__contains__)[1:], context)


def _nearest_product(
    start: ir.Node, neighbours: Callable[[ir.Node], list[ir.Node]], passable: frozenset[str]
) -> ir.Node | None:
    def step(node: ir.Node) -> list[ir.Node]:
        return neighbours(node) if node is start or op_of(node) in passable else []

    found = nearby([start], step, _LONGEST_WAY)
    return next(
        (node for node in found if op_of(node) in MATRIX_OPS and not any(map(_is_weight, node.inputs[:2]))), None
    )


def _readers(node: ir.Node) -> list[ir.Node]:
    return list(node.outputs[0].consumers())


def _is_weight(value: ir.Value | None) -> bool:
    return constant_of(origin_of(value, RESHAPE_OPS | CAST_OPS)) is not None
