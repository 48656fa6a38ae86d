"""Finds the errors that no gradient shows: a 0/0, an overflow, or a value that rounding pushes over a step.

A step is a jump in an operator's result, as in a Floor or a comparison. The graph runs twice in lockstep, once with the
plan's rounding. Each fault is mended with the FP32 result, so one trace finds them all. A backward pass from the
operands at fault then tells which nodes moved them.
"""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnx_amp.analysis.dataflow import reach
from onnx_amp.graph.dtypes import is_float, tensor_dtype
from onnx_amp.graph.ops import MAC_OPS, SHAPE_OPS, op_of, ops
from onnx_amp.graph.walk import all_nodes, sources_of
from onnx_amp.runtimes.kernels import Content, KernelError
from onnx_amp.tuning.backward import InputSlot
from onnx_amp.tuning.gradients import STEPS, is_differentiable
from onnx_amp.tuning.storage import Storage
from onnx_amp.tuning.tape import Contents, Tape, TapeStep

WeightedOperands = dict[InputSlot, NDArray[Any] | None]
"""Operands from which a backward pass starts, in the form of `Seeds.operands`."""

_COUNTING = ops("Cast Ceil Floor Round")
# These inputs of each operator set a size or a count.
_SIZE_INPUTS = dict.fromkeys(ops("Expand Reshape Tile"), slice(1, 2)) | {
    "ConstantOfShape": slice(1),
    "Loop": slice(1),
    "Range": slice(3),
}


class FaultTracer:
    """Repeats each step of a tape with the plan's rounding, and notes the operands at which the two runs part."""

    def __init__(self, tape: Tape, storage: Storage) -> None:
        self._tape, self._storage = tape, storage
        self._rounded: Contents = {}
        self.broken: WeightedOperands = {}
        """The operands that overflowed, or gave a new NaN or infinity. Only the elements that did so have a weight."""
        self.flipped: WeightedOperands = {}
        """The operands that rounding pushed over a step."""

    def follow(self, step: TapeStep) -> None:
        """Repeats the step that the tape has just run."""
        node, tape, storage = step.node, self._tape, self._storage
        exact, operands = tape.operands(step, tape.alive), []
        for index, value in enumerate(step.inputs):
            operand: Content = self._rounded.get(value, exact[index]) if value else None
            is_rounded = value is not None and storage.rounds_result(value)
            needs_rounding = storage.rounds_input(node, index) and is_differentiable(operand) and not is_rounded
            operands.append(storage.rounded(operand, storage.shift(node, index)) if needs_rounding else operand)
            if (overflowed := _newly_broken(exact[index], operands[index])) is not None:
                self.broken[node, index], operands[index] = overflowed.astype(np.float32), exact[index]
        self._rounded = {value: each for value, each in self._rounded.items() if value in tape.alive}
        if all(each is original for each, original in zip(operands, exact, strict=True)):
            results = {value: tape.alive[value] for value in node.outputs}
        else:
            try:
                results = tape.results(step, operands)
            except KernelError:
                results = dict.fromkeys(node.outputs)
        for value, result in results.items():
            if _has_flipped(node, tape.alive[value], result):
                self.flipped |= operands_of([node])
            elif (broken := _newly_broken(tape.alive[value], result)) is not None:
                self._blame(node, broken, exact, operands)
            else:
                is_rounded = storage.rounds_result(value) and is_differentiable(result)
                self._rounded[value] = storage.rounded(result, storage.shift_of_result(value)) if is_rounded else result

    def _blame(self, node: ir.Node, broken: NDArray[np.bool_], exact: list[Content], rounded: list[Content]) -> None:
        """Notes the operands of a node whose result is `broken`.

        An element counts by its relative change, which is about 1 where it vanished or changed its sign.
        """
        for _, index in operands_of([node]):
            if np.shape(exact[index]) == broken.shape:
                sizes = np.fmax(np.abs(exact[index]), np.abs(rounded[index]))
                self.broken[node, index] = np.divide(broken, sizes, np.zeros_like(sizes), where=sizes > 1e-30)
            else:
                self.broken[node, index] = None


def operands_of(nodes: Iterable[ir.Node]) -> WeightedOperands:
    """Returns the float operands of the nodes, each to be weighted by its own drift."""
    return {(node, index): None for node in nodes for index, value in enumerate(node.inputs) if is_float(value)}


def steps_before_counts(graph: ir.Graph) -> list[ir.Node]:
    """Returns the nodes that round a computed float to a count, such as a duration that sets a length."""
    sizes = [each for node in all_nodes(graph) for each in node.inputs[_SIZE_INPUTS.get(op_of(node), slice(0))] if each]
    last = [producer for value in sizes if (producer := value.producer())]
    arithmetic = reach(filter(_reads_values, last), sources_of, lambda n: _reads_values(n) and op_of(n) not in MAC_OPS)
    return [node for node in _from_data(graph, arithmetic) if op_of(node) in _COUNTING and _is_a_step(node)]


def steps_before_integers(graph: ir.Graph) -> list[ir.Node]:
    """Returns all the steps that lead to an integer or a range, and so may change a size in any way."""
    integers = [node for node in all_nodes(graph) if _gives(node, ir.DataType.is_integer) or op_of(node) == "Range"]
    upstream = reach(filter(_reads_values, integers), sources_of, _reads_values)
    return [node for node in _from_data(graph, upstream) if _is_a_step(node) or op_of(node) == "Range"]


def steps_before_labels(graph: ir.Graph) -> list[ir.Node]:
    """Returns the last steps before each output that holds no floats."""
    last = [producer for value in graph.outputs if not is_float(value) and (producer := value.producer())]
    return list(filter(_is_a_step, reach(last, lambda node: [] if operands_of([node]) else sources_of(node))))


def _from_data(graph: ir.Graph, nodes: Iterable[ir.Node]) -> list[ir.Node]:
    """Returns those of the nodes that depend on the values of an input, and not on its shape alone."""
    fed = [reader for value in graph.inputs for reader in value.consumers() if _reads_values(reader)]
    from_data = set(reach(fed, ir.Node.successors, _reads_values))
    return [node for node in nodes if node in from_data]


def _is_a_step(node: ir.Node) -> bool:
    is_discrete = _gives(node, lambda dtype: not dtype.is_floating_point())
    return _reads_values(node) and (op_of(node) in STEPS or is_discrete)


def _reads_values(node: ir.Node) -> bool:
    return op_of(node) not in SHAPE_OPS


def _gives(node: ir.Node, is_of_the_kind: Callable[[ir.DataType], bool]) -> bool:
    return any(is_of_the_kind(dtype) for value in node.outputs if (dtype := tensor_dtype(value)))


def _has_flipped(node: ir.Node, exact: Content, result: Content) -> bool:
    """Returns whether the result with rounding is missing, has another shape, or lies on the other side of a step."""
    if result is exact or isinstance(exact, list):
        return result is None and exact is not None
    is_smooth = is_differentiable(exact) and op_of(node) not in STEPS
    return np.shape(exact) != np.shape(result) or result is None or not (is_smooth or np.array_equal(exact, result))


def _newly_broken(exact: Content, result: Content) -> NDArray[np.bool_] | None:
    """Returns where the result has a new NaN or +inf, or None if nowhere.

    A mask that becomes -inf does no harm by itself.
    """
    if result is exact or isinstance(exact, list) or not is_differentiable(exact) or result.max() < np.inf:
        return None
    broken = np.isfinite(exact) & ~(result < np.inf)
    return broken if broken.any() else None
