"""Runs a graph a node at a time, forwards and then backwards, without holding all of its tensors."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from onnx_amp.graph.constants import stored_in
from onnx_amp.graph.ops import RANDOM_OPS, op_of
from onnx_amp.graph.walk import name_of
from onnx_amp.runtimes.kernels import Content, NodeRunner, reads
from onnx_amp.runtimes.runner import Arrays
from onnx_amp.samples.stored import Spool, StoredArray

Contents = dict[ir.Value, Content]
_LEAST_SEGMENT = 128 << 20  # A segment makes at least this many bytes of tensors.
_LEAST_WRITTEN = 1 << 18  # A tensor of fewer bytes stays in memory.
_DISK_TO_MEMORY = 8  # The checkpoints on disk may be this many times as large as a segment.


class TapeStep(NamedTuple):
    """One run of a node.

    An If is not run, but its branch is. The If's own step then only hands the branch's results on.
    """

    node: ir.Node
    inputs: Sequence[ir.Value | None]

    @property
    def is_handover(self) -> bool:
        return op_of(self.node) == "If"


@dataclass
class _Segment:
    """A stretch of a run that can be computed again from its checkpoint."""

    checkpoint: Contents
    """The tensors that were alive when the segment began."""
    steps: list[TapeStep] = field(default_factory=list)


class Tape:
    """One run of an FP32 graph. Weights are read when a node needs them, and are not kept."""

    def __init__(self, graph: ir.Graph, kernels: NodeRunner, feeds: Arrays) -> None:
        """`feeds` may also hold the results of the nodes that draw random numbers."""
        self.graph, self.kernels = graph, kernels
        self.alive: Contents = {value: _widened(feeds[name_of(value)]) for value in graph.inputs if value.name in feeds}
        """The tensors that have been computed, and are still to be read. After a whole run, these are the outputs."""
        self._segments: list[_Segment] = []
        self._spool = Spool()
        self._draws = dict(feeds)

    @property
    def steps(self) -> list[TapeStep]:
        return [step for segment in self._segments for step in segment.steps]

    def record(self) -> Iterator[TapeStep]:
        """Runs the graph, and keeps what `backwards` needs to run it again in segments.

        When a step is yielded, its inputs and its results are alive.
        Checkpoints go to disk. Segments grow with them, so that disk and memory both follow the root of the depth.
        """
        self._segments, made, written = [_Segment(dict(self.alive))], 0, 0
        for step in self._run(self.graph):
            self._segments[-1].steps.append(step)
            yield step
            made += _bytes_of(self.alive.get(value) for value in step.node.outputs)
            if made > max(_LEAST_SEGMENT, written / _DISK_TO_MEMORY):
                earlier = self._segments[-1].checkpoint
                new = {value: each for value, each in self.alive.items() if value not in earlier}
                kept = {value: each for value, each in earlier.items() if value in self.alive}
                large = {value: self._spool.keep(each) for value, each in new.items() if _is_large(each)}
                self._segments.append(_Segment(kept | new | large))
                made, written = 0, written + _bytes_of(new[value] for value in large)

    def backwards(self, needed: set[ir.Node]) -> Iterator[tuple[TapeStep, Contents]]:
        """Yields the `needed` steps of the recorded run from the last to the first, each with its tensors."""
        for segment in reversed(self._segments):
            steps = list(segment.steps)
            while steps and steps[-1].node not in needed:
                steps.pop()
            checkpoint = segment.checkpoint.items() if steps else ()
            tensors = {value: each[...] if isinstance(each, StoredArray) else each for value, each in checkpoint}
            for step in steps:
                tensors |= self.results(step, self.operands(step, tensors))
            for step in reversed(steps):
                if step.node in needed:
                    yield step, tensors
                for value in step.node.outputs:
                    del tensors[value]

    def operands(self, step: TapeStep, tensors: Contents) -> list[Content]:
        return [self.content(value, tensors) for value in step.inputs]

    def content(self, value: ir.Value | None, tensors: Contents) -> Content:
        """Returns a value's content from among the `tensors`, or else from the model's constants."""
        if value is None or value in tensors:
            return tensors.get(value)  # type: ignore[arg-type]
        stored = stored_in(value)
        return None if stored is None else stored.numpy()

    def results(self, step: TapeStep, operands: list[Content]) -> Contents:
        """Runs a step. One that draws random numbers gives the same ones each time."""
        node = step.node
        if step.is_handover or op_of(node) == "Identity":
            results = operands
        elif op_of(node) in RANDOM_OPS:
            [drawn], name = self.kernels.run(node, operands), name_of(node.outputs[0])
            if name not in self._draws or self._draws[name].shape != drawn.shape:
                self._draws[name] = drawn
            results = [self._draws[name]]
        else:
            results = self.kernels.run(node, operands)
        return dict(zip(node.outputs, results, strict=True))

    def _run(self, graph: ir.Graph) -> Iterator[TapeStep]:
        steps = [TapeStep(node, reads(node)) for node in graph if op_of(node) != "Constant"]
        last_readers = {value: step.node for step in steps for value in (*step.inputs, *step.node.outputs)}
        for whole in steps:
            step, inner = whole, list[ir.Value]()
            if whole.is_handover:
                then, otherwise = (whole.node.attributes[name].as_graph() for name in ("then_branch", "else_branch"))
                branch = then if self.content(whole.inputs[0], self.alive).item() else otherwise
                yield from self._run(branch)
                step, inner = (
                    TapeStep(whole.node, list(branch.outputs)),
                    [v for v in branch.outputs if v.graph is branch],
                )
            self.alive |= self.results(step, self.operands(step, self.alive))
            yield step
            ended = (value for value in (*whole.inputs, *whole.node.outputs) if last_readers[value] is whole.node)
            for value in *inner, *(each for each in ended if each and _ends_in(graph, each)):
                self.alive.pop(value, None)


def _ends_in(graph: ir.Graph, value: ir.Value) -> bool:
    return value.graph is graph and not value.is_graph_output()


def _widened(feed: Any) -> Content:
    return feed.astype(np.float32) if getattr(feed, "dtype", None) == np.float16 else feed


def _is_large(content: Content) -> bool:
    return isinstance(content, np.ndarray) and content.nbytes >= _LEAST_WRITTEN and content.dtype != object


def _bytes_of(contents: Iterable[Content]) -> int:
    return sum(_bytes_of(each) if isinstance(each, list) else getattr(each, "nbytes", 0) for each in contents)
