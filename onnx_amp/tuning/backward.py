"""Carries random signs from a graph's outputs back to each of its tensors.

With g the gradient that arrives at a tensor, a change d of that tensor adds the mean of (g . d)^2 to the squared drift.
So one pass tells what the rounding of every node does to the outputs.
"""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnx_amp.graph.ops import RANDOM_OPS, SHAPE_OPS, op_of, ops
from onnx_amp.metrics.distance import compared, squares
from onnx_amp.metrics.parts import PART_SLACK, quietest_part
from onnx_amp.runtimes.kernels import KernelError
from onnx_amp.samples.padding import Positions
from onnx_amp.tuning.gradients import STEPS, Gradient, RecordedCall, gradient_of, is_differentiable
from onnx_amp.tuning.tape import Contents, Tape, TapeStep

InputSlot = tuple[ir.Node, int]
"""One input of a node, as the node and the input's index."""
Gradients = list[Gradient]
"""One tensor's gradient for each probe. A probe is one draw of the random signs."""

# No gradient passes through these operators.
_FLAT = STEPS | RANDOM_OPS | SHAPE_OPS | ops("ConstantOfShape EyeLike OneHot")
_LAST_POSITIONS = 16  # The KL divergence is predicted at this many positions of a text.
_QUIETEST = 1e-3  # A part that is a smaller share of its output is taken to be dead.


class Seeds(NamedTuple):
    """The tensors at which a backward pass starts, and how much a change of each one counts."""

    outputs: Mapping[ir.Value, float] = {}
    """The weight of each output's squared drift."""
    operands: Mapping[InputSlot, NDArray[Any] | None] = {}
    """The weight of each element of some inner operands. With None, the operand's drift counts as an output's does."""
    logits: Mapping[ir.Value, float] = {}
    """For outputs that hold logits, the weight of the mean KL divergence at their last few positions."""
    real: Positions | None = None
    """The positions that are not padding. If it is given, errors at the outputs' other positions do not count."""


class Visit(NamedTuple):
    """One node of a backward pass, with the gradients on both of its sides."""

    call: RecordedCall
    values: Sequence[ir.Value | None]
    """The graph's value for each of the call's inputs."""
    of_results: Mapping[int, Gradients]
    """The gradients of the node's results, by their index."""
    of_inputs: Mapping[int, Gradients]
    """By index, the part of each input's gradient that comes back through this node. Constants have none."""


class Backward:
    """One pass over a recorded tape. Iterating over it visits the nodes, the last one first."""

    def __init__(self, tape: Tape, seeds: Seeds, probes: int, is_constant: Callable[[ir.Value], bool]) -> None:
        self._tape, self._seeds, self._probes, self.is_constant = tape, seeds, probes, is_constant
        self._random = np.random.default_rng(0)
        self._pending: dict[ir.Value, Gradients] = {}
        """The gradients that have arrived at tensors whose producers are still to be visited."""
        self._incomplete: set[ir.Value] = set()
        """The tensors whose gradients lack a part."""
        self.blind: set[ir.Node] = set()
        """The nodes whose gradients lack a part, because no rule covers them or a node after them."""
        self.of_outputs: dict[ir.Value, Gradients] = {}
        """The random signs that each output was seeded with."""

    def __iter__(self) -> Iterator[Visit]:
        for value, count in self._seeds.outputs.items():
            if is_differentiable(output := self._tape.alive.get(value)):
                weights = _error_weights(_without_padding(output, self._seeds.real))
                self.of_outputs[value] = self._pending[value] = self._signs(math.sqrt(count) * weights)
        for value, count in self._seeds.logits.items():
            by_kl = (math.sqrt(count) * each for each in self._signs_for_kl(self._tape.alive[value]))
            self._pending[value] = list(map(np.add, self._pending[value], by_kl))
        seeded = {node for node, _ in self._seeds.operands}
        for step, tensors in self._tape.backwards(_nodes_leading_to(self._tape.steps, self._pending, seeded)):
            if visit := self._visit(step, tensors, is_seeded=step.node in seeded):
                yield visit

    def _visit(self, step: TapeStep, tensors: Contents, *, is_seeded: bool) -> Visit | None:
        """Passes the gradients of a step's results on to its inputs.

        Returns None if the pass has not reached the step.
        """
        node, tape = step.node, self._tape
        of_results = {
            index: self._pending.pop(value) for index, value in enumerate(node.outputs) if value in self._pending
        }
        is_blind, is_flat = not self._incomplete.isdisjoint(node.outputs), op_of(node) in _FLAT
        if is_blind:
            self.blind.add(node)
        if not (of_results or is_seeded or is_blind):
            return None
        call = RecordedCall(
            node, tape.operands(step, tensors), [tensors[value] for value in node.outputs], tape.kernels
        )
        of_inputs = {}
        for index, value in enumerate(step.inputs[:1] if op_of(node) == "CastLike" else step.inputs):
            if value is None or not is_differentiable(call.inputs[index]) or self.is_constant(value):
                continue
            if (node, index) in self._seeds.operands:
                weights = self._seeds.operands[node, index]
                found = self._signs(_error_weights(call.inputs[index]) if weights is None else weights)
            elif is_flat:
                continue
            elif step.is_handover:
                found = of_results.get(index, [])
            else:
                found = self._through(call, value, index, of_results)
            if is_blind and not is_flat:
                self._incomplete.add(value)
            if found:
                of_inputs[index] = found
                earlier = self._pending.get(value)
                self._pending[value] = list(map(np.add, earlier, found)) if earlier else found
        return Visit(call, step.inputs, of_results, of_inputs)

    def _through(
        self, call: RecordedCall, value: ir.Value, index: int, of_results: Mapping[int, Gradients]
    ) -> Gradients:
        """Returns the gradients of one input. If no rule covers it, it has none, and the node is marked as blind."""
        found = []
        for probe in range(self._probes if of_results else 0):
            try:
                gradient = gradient_of(call, index, {result: each[probe] for result, each in of_results.items()})
            except KernelError:  # A rule may need an operator in a type that has no kernel.
                gradient = None
            if gradient is None:
                self._incomplete.add(value)
                self.blind.add(call.node)
                return []
            found.append(gradient)
        return found

    def _signs(self, weights: NDArray[Any]) -> Gradients:
        """Returns the weights with random signs, once for each probe."""
        draws = (self._random.integers(0, 2, weights.shape, np.int8) * 2 - 1 for _ in range(self._probes))
        return [np.asarray(weights * signs, np.float32) for signs in draws]

    def _signs_for_kl(self, logits: NDArray[Any]) -> Iterator[Gradient]:
        """Yields a seed for each probe that predicts the KL divergence of the logits.

        For a small change d, the KL divergence is half the variance of d under the softmax p. With signs s and g =
        sqrt(p) s - p sum(sqrt(p) s), the mean of (g . d)^2 is that variance.
        """
        last = logits[:, -_LAST_POSITIONS:]  # A generator's padding comes first.
        chances = np.exp(last - last.max(-1, keepdims=True))
        chances /= chances.sum(-1, keepdims=True)
        for signs in self._signs(np.sqrt(chances / (2 * math.prod(last.shape[:2])))):
            gradient = np.zeros_like(logits)
            gradient[:, -_LAST_POSITIONS:] = signs - chances * signs.sum(-1, keepdims=True)
            yield gradient


def _without_padding(output: Any, real: Positions | None) -> Any:
    """Returns the output with NaN, which carries no weight, at its padded positions."""
    if real is None or isinstance(output, list) or output.shape[:2] != real.shape:
        return output
    return np.where(real.reshape(*real.shape, *[1] * (output.ndim - 2)), output, np.nan)


def _error_weights(output: Any) -> NDArray[Any]:
    """Returns how much an error counts in each element: against the whole output, or against a quiet part of it."""
    if isinstance(output, list):
        output = np.concatenate([each.ravel() for each in output])
    real = compared(output, output)
    usual = math.sqrt(squares(real.reference) / max(real.elements, 1)) or 1.0
    scale = np.clip(PART_SLACK * quietest_part(np.abs(real.reference)), _QUIETEST * usual, usual)
    weights = np.broadcast_to(1 / (scale * math.sqrt(max(real.elements, 1))), output.shape)
    return weights if real.excluded is None else weights * ~real.excluded


def _nodes_leading_to(
    steps: Sequence[TapeStep], values: Collection[ir.Value], nodes: Collection[ir.Node]
) -> set[ir.Node]:
    """Returns the `nodes`, and every node that they or the `values` are computed from."""
    wanted: set[ir.Value | None] = set(values)
    found = set()
    for step in reversed(steps):
        if step.node in nodes or not wanted.isdisjoint(step.node.outputs):
            found.add(step.node)
            wanted.update(step.inputs)
    return found
