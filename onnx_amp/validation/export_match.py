"""Decides whether an exported graph gives its framework's outputs, as nearly as two FP32 runtimes can."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnx_amp.analysis.dataflow import reach
from onnx_amp.analysis.selection import find_selection
from onnx_amp.analysis.squashing import unsquashed_outputs
from onnx_amp.errors import InputError
from onnx_amp.graph.constants import constant_of
from onnx_amp.graph.ops import RANDOM_OPS, op_of
from onnx_amp.graph.prepare import prepare
from onnx_amp.graph.types import forget_inferred_types
from onnx_amp.graph.walk import all_nodes, name_of, nodes_inside, present_inputs
from onnx_amp.metrics.budget import Budget
from onnx_amp.metrics.comparison import Comparison
from onnx_amp.metrics.distance import compared, squares
from onnx_amp.metrics.pair import as_tensor
from onnx_amp.metrics.picks import Picks
from onnx_amp.rewrite.editor import Editor, Writer
from onnx_amp.runtimes.cpu import CpuRunner
from onnx_amp.runtimes.runner import Arrays, Runner
from onnx_amp.samples.sample import Sample, Samples
from onnx_amp.text import number
from onnx_amp.validation.tail import Tail

# Two FP32 runtimes differ by 1e-7 to 1e-4, through the order of their sums. A wrong graph is far off.
TOLERANCE = 1e-3

# A result that cancels to nearly 0 keeps the rounding of its terms, so it is held to this share of the usual size.
_LEAST_SIZE = 0.1
_LEAST_SQUASHED = 1e-3  # ONNX Runtime's Sigmoid and Tanh are good to 1e-6 or better, however small the result is.
_USUAL_BATCHES = 8
_JITTER = 2.0**-20  # a few FP32 roundings
_JITTERED_RUNS, _RANDOM_RUNS = 4, 32
# The framework may lie this many times the graph's own spread from it: in floats, and in whole numbers.
_SPREADS, _DISCRETE_SPREADS = 4.0, 1.5


class Difference(NamedTuple):
    output: str
    item: str
    how: str
    """The end of a sentence that says how it differs, such as "by a relative L2 of 0.25"."""


class Distances(NamedTuple):
    """The RMS of the error and of the reference, for each item. The error is infinite if they cannot be compared."""

    errors: NDArray[np.float64]
    sizes: NDArray[np.float64]

    def relative(self, least_size: float = 0.0) -> NDArray[np.float64]:
        """Returns each error over its size. An all-zero reference gives no scale, so its error is absolute."""
        sizes = np.maximum(self.sizes, least_size)
        return self.errors / np.where(sizes > 0, sizes, 1)


def distances(reference: NDArray[Any], candidate: NDArray[Any], items: int = 1) -> Distances:
    """Returns the distance of each item, or of the whole if the first axis does not hold the `items`.

    Whole numbers are equal or not, since a label is no nearer to its neighbour. NaNs must be in the same places.
    """
    items = items if items and reference.shape[:1] == (items,) else 1
    incomparable = Distances(np.full(items, math.inf), np.zeros(items))
    if reference.shape != candidate.shape:
        return incomparable
    count = max(reference.size // items, 1)
    if reference.dtype.kind != "f":
        changed = np.reshape(reference != candidate, (items, reference.size // items)).sum(1)
        return Distances(np.sqrt(changed / count), np.zeros(items))
    errors, sizes = [], []
    for expected, actual in zip(reference, candidate, strict=True) if items > 1 else [(reference, candidate)]:
        both = compared(np.asarray(expected, np.float64), np.asarray(actual, np.float64))
        is_comparable = not both.is_broken and both.reference_nans == np.isnan(actual).sum()
        errors.append(squares(both.candidate - both.reference) if is_comparable else math.inf)
        sizes.append(squares(both.reference))
    return Distances(np.sqrt(np.divide(errors, count)), np.sqrt(np.divide(sizes, count)))


def describe_difference(reference: NDArray[Any], candidate: NDArray[Any], distance: float) -> str:
    if reference.shape != candidate.shape:
        return f"in shape, {candidate.shape} against {reference.shape}"
    if reference.dtype.kind != "f":
        return f"in {np.count_nonzero(reference != candidate):,} of the batch's {reference.size:,} values"
    return "in its NaNs or infinities" if math.isinf(distance) else f"by a relative L2 of {number(distance)}"


class ExportMatcher(ExitStack):
    """A context manager that compares outputs with the framework's, and looks into those past the tolerance.

    Such a difference is excused where the graph itself shows that rounding, a tie or a random draw can make it. That
    evidence never comes from the framework, where a nudge to the input could cross the very branch in question.
    """

    def __init__(self, model: ir.Model, runner: Runner, samples: Callable[[], Iterable[Sample]]) -> None:
        """The `samples` serve only to show how large the outputs usually are."""
        super().__init__()
        self._model, self._runner, self._samples = model, runner, samples
        self._spreads: dict[str, float] = {}
        self.worst = 0.0
        """The largest distance that needed no excuse."""
        self.excused: dict[str, str] = {}
        """For each output that needed an excuse, what it was."""

    def difference(self, sample: Sample, expected: Sequence[NDArray[Any]], outputs: Arrays) -> Difference | None:
        """Returns the first difference that has no excuse, if there is one.

        `expected` are the framework's outputs, in the order of the graph's `outputs`.
        """
        if len(expected) != len(outputs):
            return Difference(next(iter(outputs)), sample.name, f"where that gives {len(expected)} tensors in all")
        by_name = dict(zip(outputs, expected, strict=True))
        for name in outputs:
            reference, candidate = as_tensor(by_name[name], sample)[0], as_tensor(outputs[name], sample)[0]
            found = distances(reference, candidate, len(sample.items))
            is_float = reference.dtype.kind == "f"
            relative, limit = found.relative(), TOLERANCE if is_float else 0
            # An all-zero reference has no size of its own, so even a small error is held to the usual size.
            if is_float and (relative.max() > limit or found.errors[found.sizes == 0].any()):
                relative = found.relative(self._least_sizes[name])
            is_off = relative > limit
            self.worst = max(self.worst, relative.max(initial=0, where=~is_off))
            if not is_off.any():
                continue
            if excuse := self._excuse(name, sample, by_name, candidate, np.where(is_off, found.errors, 0)):
                self.excused[name] = excuse
                continue
            item = sample.items[relative.argmax()] if len(relative) == len(sample.items) else sample.name
            return Difference(name, item, describe_difference(reference, candidate, relative.max()))
        return None

    def _excuse(
        self, name: str, sample: Sample, expected: Arrays, actual: NDArray[Any], errors: NDArray[np.float64]
    ) -> str | None:
        """Returns what explains the items' `errors` in the output `name`, or None if nothing does."""
        if name in self._random_outputs:
            return "random draws" if self._is_within_draws(name, sample, actual, errors.max()) else None
        if self._is_tie(name, sample, expected):
            return "ties"
        spread, allowed = np.zeros(len(errors)), _SPREADS if actual.dtype.kind == "f" else _DISCRETE_SPREADS
        for excuse, runner, feeds in self._equally_right_runs(sample):
            with suppress(InputError):
                moved = _errors_between(runner.infer(feeds)[name], actual, sample)
                if len(moved) == len(spread):
                    spread = np.maximum(spread, np.where(np.isfinite(moved), moved, 0))
            if (errors <= allowed * spread).all():
                return excuse
        return None

    def _equally_right_runs(self, sample: Sample) -> Iterator[tuple[str, Runner, Arrays]]:
        """Yields runs whose outputs are as right as the graph's own, each with the excuse that it would give."""
        if self._other_tie_order:
            yield "ties", self._other_tie_order, sample.feeds
        for feeds in _jittered(sample.feeds):
            yield "own sensitivity to FP32 rounding", self._runner, feeds

    def _is_within_draws(self, name: str, sample: Sample, actual: NDArray[Any], error: float) -> bool:
        """Returns whether the graph's own runs differ about as much as the `error`.

        The spread is pooled over all samples, since a rare draw may not come again in one.
        """
        for _ in range(_RANDOM_RUNS):
            if error <= _SPREADS * self._spreads.get(name, 0.0):
                return True
            moved = _errors_between(self._runner.infer(sample.feeds)[name], actual, sample)
            self._spreads[name] = max(self._spreads.get(name, 0.0), moved.max())
        return error <= _SPREADS * self._spreads[name]

    def _is_tie(self, name: str, sample: Sample, expected: Arrays) -> bool:
        """Returns whether the framework's picks and decisions would pass, if they were a converted model's."""
        if self._tail is None or name not in self._tail[0].selection.outputs:
            return False
        tail, runner = self._tail
        hidden, selected = set(tail.witnesses.values()), tail.selection.outputs
        answers = {key: each for key, each in runner.infer(sample.feeds).items() if key in hidden or key in selected}
        if np.isnan(answers[name]).sum() != np.isnan(expected[name]).sum():
            return False
        comparison = Comparison(Budget(TOLERANCE), [Picks(tail)], brief=True, hidden=hidden)
        comparison.add(sample, answers, expected)
        return comparison.finish(runner.name, Samples([], sample.name, is_subset=True)).passed

    @cached_property
    def _tail(self) -> tuple[Tail, Runner] | None:
        """Returns the graph from its selectors on, and a runner of the whole that gives the tail's inputs too."""
        probed = prepare(self._model).model
        if (selection := find_selection(probed)) is None:
            return None
        tail = self.enter_context(Tail(probed, selection))
        forget_inferred_types(probed)
        return tail, self.enter_context(CpuRunner(probed))

    @cached_property
    def _other_tie_order(self) -> Runner | None:
        """Returns a runner whose TopKs break ties the other way, or None if the graph has no TopK.

        Among equal scores ONNX's TopK puts the first one first, while PyTorch promises no order.
        """
        if not any(op_of(node) == "TopK" for node in all_nodes(self._model.graph)):
            return None
        model = prepare(self._model).model
        _reverse_tie_order(model)
        forget_inferred_types(model)
        return self.enter_context(CpuRunner(model))

    @cached_property
    def _least_sizes(self) -> dict[str, float]:
        """Returns each output's size below which its error is no longer relative to the item itself."""
        sizes: dict[str, list[float]] = {name_of(value): [] for value in self._model.graph.outputs}
        for sample in islice(self._samples(), _USUAL_BATCHES):
            with suppress(InputError):  # The failure is reported when that sample is checked.
                for name, output in self._runner.infer(sample.feeds).items():
                    tensor = as_tensor(output, sample)[0]
                    sizes[name] += distances(tensor, tensor, len(sample.items)).sizes.tolist()
        unsquashed = unsquashed_outputs(self._model)
        return {
            name: max(_LEAST_SIZE * _usual_size(found), 0.0 if name in unsquashed else _LEAST_SQUASHED)
            for name, found in sizes.items()
        }

    @cached_property
    def _random_outputs(self) -> set[str]:
        """Returns the names of the outputs that depend on a random draw."""
        graph = self._model.graph
        draws = [node for node in graph if any(map(_is_random, (node, *nodes_inside(node))))]
        reached = set(reach(draws, lambda node: node.successors()))
        return {name_of(value) for value in graph.outputs if value.producer() in reached}


def _usual_size(sizes: list[float]) -> float:
    """Returns the median size. For an output that is mostly zeros, that is the median of its other items."""
    return float(np.median(sizes or [0.0]) or np.median([size for size in sizes if size] or [0.0]))


def _errors_between(output: NDArray[Any], before: NDArray[Any], sample: Sample) -> NDArray[np.float64]:
    return distances(before, as_tensor(output, sample)[0], len(sample.items)).errors


def _reverse_tie_order(model: ir.Model) -> None:
    """Makes each TopK read its scores backwards, and count its indices from the end."""
    editor, int64 = Editor(model), ir.DataType.INT64
    for node in (node for node in editor.nodes if op_of(node) == "TopK"):
        scores, indices = present_inputs(node)[0], node.outputs[1]
        before, after = Writer(editor, node), Writer(editor, node, is_after=True)
        minus_one, start, axis = np.array([[-1], [-(2**62)], [node.attributes.get_int("axis", -1)]], np.int64)
        backwards = before("Slice", scores, minus_one, start, axis, minus_one, dtype=scores.dtype or int64)
        node.replace_input_with(0, backwards)
        length = before("Gather", before("Shape", scores, dtype=int64), axis, dtype=int64)
        last = before("Add", length, minus_one, dtype=int64)
        readers = indices.uses()
        editor.interpose(indices, after("Sub", last, indices, dtype=int64), readers, "backwards")


def _is_random(node: ir.Node) -> bool:
    if op_of(node) != "Dropout":
        return op_of(node) in RANDOM_OPS
    is_training = constant_of(node.inputs[2]) if len(node.inputs) > 2 else None
    return is_training is not None and bool(is_training.numpy())


def _jittered(feeds: Arrays) -> Iterator[Arrays]:
    """Yields the feeds with their last bits moved, each way in turn. Whole numbers may be ids or masks, and stay."""
    floats = {name: feed for name, feed in feeds.items() if feed.dtype.kind == "f"}
    random = np.random.default_rng(0)
    for _ in range(_JITTERED_RUNS // 2 if floats else 0):
        noise = {
            name: random.uniform(-_JITTER, _JITTER, feed.shape) * (feed != np.round(feed))
            for name, feed in floats.items()
        }
        for sign in 1, -1:
            yield feeds | {
                name: np.asarray(feed * (1 + sign * noise[name]), feed.dtype) for name, feed in floats.items()
            }
