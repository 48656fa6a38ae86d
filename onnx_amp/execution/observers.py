"""An observer keeps one statistic of a graph's tensors, and a run takes any set of them."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnx_amp.graph.dtypes import FLOAT
from onnx_amp.graph.ops import RANDOM_OPS, op_of
from onnx_amp.graph.types import forget_inferred_types
from onnx_amp.graph.walk import graph_of, name_of, subgraphs
from onnx_amp.rewrite.editor import Editor
from onnx_amp.runtimes.arrays import shape_only
from onnx_amp.runtimes.cpu import CpuRunner
from onnx_amp.runtimes.runner import Arrays


class Observer(Protocol):
    """Keeps one statistic of a graph's runs."""

    def probe(self, model: ir.Model, editor: Editor) -> list[ir.Value]:
        """Returns the tensors that the observer needs to see, which by default are none.

        It may add nodes that reduce large tensors inside the graph.
        """
        return []

    def observe(self, feeds: Arrays, tensors: Sequence[NDArray[Any]]) -> None:
        """Takes in one run: its feeds, and the tensors that `probe` asked for, in that order."""


class Probes:
    """Instruments a prepared graph, in place, so that it also returns what the observers need."""

    def __init__(self, model: ir.Model, observers: Iterable[Observer]) -> None:
        editor, outputs = Editor(model), model.graph.outputs
        needed = [(observer, observer.probe(model, editor)) for observer in observers]
        added = dict.fromkeys(value for _, values in needed for value in values if not value.is_graph_output())
        for value in added:
            value.shape = value.shape if value.is_graph_input() else None  # An inferred shape may be wrong.
        outputs.extend(added)
        forget_inferred_types(model)
        self._needed = [(observer, list(map(name_of, values))) for observer, values in needed]
        self._added = set(map(name_of, added))

    def show(self, feeds: Arrays, results: Arrays) -> None:
        """Hands each observer its tensors from the results of one run."""
        for observer, names in self._needed:
            observer.observe(feeds, [results[name] for name in names])

    def removed_from(self, results: Arrays) -> Arrays:
        """Returns the graph's own results, without those that were added for the observers."""
        return {name: result for name, result in results.items() if name not in self._added}


def observe(source: ir.Model, observers: Iterable[Observer], inputs: Iterable[Arrays]) -> None:
    """Runs a copy of the graph on each input, for the observers alone."""
    model = source.clone()
    probes = Probes(model, observers)
    with CpuRunner(model, in_order=True) as runner:
        for feeds in inputs:
            probes.show(feeds, runner.infer(feeds))


class TensorObserver(Observer):
    """Hands whole FP32 tensors, with their run's feeds, to statistics that NumPy computes, such as histograms.

    A tensor may lie inside an If. It is then handed over only in the runs that take its branch.
    """

    def __init__(self, names: Iterable[str], add: Callable[[Arrays, Arrays], None]) -> None:
        """`add` takes one run's feeds, and its tensors by name."""
        self._names, self._add = list(dict.fromkeys(names)), add

    def probe(self, model: ir.Model, editor: Editor) -> list[ir.Value]:
        values = ir.convenience.create_value_mapping(model.graph)
        owners = {branch: node for node in editor.nodes for branch in subgraphs(node)}
        return [_hoisted_out_of_branches(values[name], owners, editor) for name in self._names]

    def observe(self, feeds: Arrays, tensors: Sequence[NDArray[Any]]) -> None:
        self._add(feeds, {name: each for name, each in zip(self._names, tensors, strict=True) if each.size})


def _hoisted_out_of_branches(value: ir.Value, owners: Mapping[ir.Graph, ir.Node], editor: Editor) -> ir.Value:
    """Returns the value as one more result of each If around it. The other branch gives an empty tensor."""
    while owner := owners.get(graph_of(value)):
        for branch in subgraphs(owner):
            is_own = branch is value.graph
            given = value if is_own else editor.initializer(ir.Tensor(np.zeros(0, np.float32)), "nothing", branch)
            branch.append(copy := editor.node("Identity", [given], "probe", FLOAT))
            branch.outputs.append(copy.outputs[0])
        value = editor.add_output(owner, "probe")
    return value


class ShapeObserver(Observer):
    """Keeps the shapes of some tensors of the main graph in the largest run, which no order of the runs changes."""

    def __init__(self, names: Iterable[str]) -> None:
        self._names = list(dict.fromkeys(names))
        self.shapes: dict[str, tuple[int, ...]] = {}

    def probe(self, model: ir.Model, editor: Editor) -> list[ir.Value]:
        values = ir.convenience.create_value_mapping(model.graph, include_subgraphs=False)
        return [editor.derive("Shape", [values[name]], "shape", ir.DataType.INT64) for name in self._names]

    def observe(self, feeds: Arrays, tensors: Sequence[NDArray[Any]]) -> None:
        shapes = {name: tuple(shape.tolist()) for name, shape in zip(self._names, tensors, strict=True)}
        self.shapes = max(self.shapes, shapes, key=lambda each: (sum(map(math.prod, each.values())), *each.values()))


class FeedShapeObserver(Observer):
    """Keeps one set of feeds for each combination of shapes that the graph is given, without their contents."""

    def __init__(self) -> None:
        self.by_shape: dict[object, Arrays] = {}

    def observe(self, feeds: Arrays, tensors: Sequence[NDArray[Any]]) -> None:
        shapes = tuple((name, getattr(feed, "shape", None)) for name, feed in feeds.items())
        if shapes not in self.by_shape:
            self.by_shape[shapes] = {name: shape_only(feed) for name, feed in feeds.items()}


class FirstAndLastFeeds(Observer):
    """Keeps the feeds of a graph's first run and of its last."""

    def __init__(self) -> None:
        self.feeds: list[Arrays] = []

    def observe(self, feeds: Arrays, tensors: Sequence[NDArray[Any]]) -> None:
        self.feeds[1:] = [feeds]


class DrawObserver(Observer):
    """Hands over the random numbers that the main graph drew in each run, by the names of their tensors."""

    def __init__(self, add: Callable[[Arrays], None]) -> None:
        self._add = add

    def probe(self, model: ir.Model, editor: Editor) -> list[ir.Value]:
        draws = [node.outputs[0] for node in model.graph if op_of(node) in RANDOM_OPS]
        self._names = list(map(name_of, draws))
        return draws

    def observe(self, feeds: Arrays, tensors: Sequence[NDArray[Any]]) -> None:
        self._add(dict(zip(self._names, tensors, strict=True)))
