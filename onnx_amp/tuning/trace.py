"""Compares the two models tensor by tensor, on one sample. Tensors are matched by name, in the main graph."""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray
from onnx_ir.passes.common import RemoveUnusedNodesPass

from onnx_amp import progress
from onnx_amp.execution.observers import ShapeObserver, observe
from onnx_amp.graph.constants import constant_of
from onnx_amp.graph.dtypes import LOW_DTYPES, tensor_dtype
from onnx_amp.graph.types import return_only
from onnx_amp.graph.walk import name_of, present_inputs
from onnx_amp.metrics.distance import compared
from onnx_amp.rewrite.editor import Editor
from onnx_amp.rewrite.emulation import add_rounding
from onnx_amp.rewrite.expansion import expanded
from onnx_amp.rewrite.widen import widen_under_the_same_names
from onnx_amp.runtimes.cpu import CpuRunner
from onnx_amp.runtimes.runner import Arrays
from onnx_amp.samples.sample import Sample

_FARTHEST_INPUT = 4  # A traced input is looked for this many nodes back, past Casts and scales.
_ELEMENTS_HELD = 2**26  # This many elements of each model's activations are held at once: 256 MiB in FP32.


@dataclass(eq=False)
class TracedTensor:
    """How one tensor of the candidate differs from the reference's tensor of that name."""

    value: ir.Value
    """The tensor in the candidate's graph."""
    drift: float
    """The relative L2 error. It is infinite after a new NaN, a new infinity or a change of shape."""
    peak: float
    """The largest finite magnitude in the reference, masks aside."""
    broken: int
    """The number of elements that are finite only in the reference."""
    vanished: int
    """The number of elements that are zero only in the candidate."""
    masked: bool
    """Whether some of its elements are a mask's."""
    inputs: list["TracedTensor"]
    """The nearest traced tensors that it is computed from."""

    @property
    def node(self) -> ir.Node | None:
        """Returns the node that computed the tensor, looking past a Cast that merely changed its type."""
        node = self.value.producer()
        source = node.inputs[0] if node is not None and node.op_type == "Cast" else None
        untraced = source is not None and all(each.value is not source for each in self.inputs)
        return (source.producer() if source is not None and untraced else None) or node

    @property
    def added(self) -> float:
        """Returns how much larger the tensor's drift is than that of its inputs."""
        inherited = max((each.drift for each in self.inputs), default=0.0)
        return max(self.drift - inherited, 0.0) if math.isfinite(inherited) else 0.0

    @property
    def is_low(self) -> bool:
        node = self.node
        return any(tensor_dtype(each) in LOW_DTYPES for each in (self.value, *(node.outputs if node else ())))


def trace(reference: ir.Model, candidate: ir.Model, sample: Sample) -> list[TracedTensor]:
    """Compares each tensor of two prepared models, in the candidate's order.

    All of a sample's activations may take gigabytes, so the models run in parts, each of which fits in memory.
    """
    values = {name_of(value): value for value in _computed(candidate)}
    traced: dict[ir.Value, TracedTensor] = {}
    with progress.task("Tracing each tensor's drift, for the report"):
        widened, rounding = reference.clone(), expanded(candidate.clone())
        widen_under_the_same_names(widened)
        add_rounding(rounding)
        sizes = _element_counts(widened, values, sample)
        sizes = {name: sizes[name] for name in values if name in sizes}
        reference_run, candidate_run = _RunInParts(widened, sizes, sample), _RunInParts(rounding, sizes, sample)
        for names in _groups(sizes):
            expected, actual = reference_run.next(names), candidate_run.next(names)
            for name in names:
                value = values[name]
                traced[value] = _compare(value, expected.pop(name), actual.pop(name), _traced_inputs(value, traced))
    return list(traced.values())


def _element_counts(source: ir.Model, names: Collection[str], sample: Sample) -> dict[str, int]:
    """Measures the size of each named tensor that the model has, in a run that keeps none of them."""
    observer = ShapeObserver(name_of(value) for value in _computed(source) if value.name in names)
    observe(source, [observer], [sample.feeds])
    return {name: math.prod(shape) for name, shape in observer.shapes.items()}


def _groups(sizes: Mapping[str, int]) -> list[list[str]]:
    """Splits the tensors, in order, into groups that each fit in memory."""
    groups: list[list[str]] = []
    held = 0
    for name, size in sizes.items():
        if not groups or held + size > _ELEMENTS_HELD:
            groups.append([])
            held = 0
        groups[-1].append(name)
        held += size
    return groups


def _computed(model: ir.Model) -> Iterator[ir.Value]:
    """Yields the main graph's variable tensors that can be compared: booleans, and numbers of 16 bits or more."""
    for value in *model.graph.inputs, *(value for node in model.graph for value in node.outputs):
        dtype = tensor_dtype(value)
        numeric = dtype is not None and dtype is not ir.DataType.STRING and dtype.bitwidth >= 16
        if value.name and (numeric or dtype is ir.DataType.BOOL) and constant_of(value) is None:
            yield value


class _RunInParts:
    """One run of a model, which gives the named tensors a few at a time, and keeps those that later nodes read."""

    def __init__(self, model: ir.Model, names: Collection[str], sample: Sample) -> None:
        """The `model` is changed, and cannot be used afterwards."""
        self._rest = model
        return_only(self._rest, [value for value in _computed(self._rest) if value.name in names])
        self._editor, self._feeds = Editor(self._rest), sample.feeds
        self._kept: dict[ir.Value, NDArray[Any]] = {}

    def next(self, names: Collection[str]) -> Arrays:
        """Runs the part of the model that these tensors still need, and returns them."""
        part, wanted = self._rest.clone(), set(names)
        part.graph.outputs[:] = [value for value in part.graph.outputs if value.name in wanted]
        RemoveUnusedNodesPass()(part)
        with CpuRunner(part) as runner:
            results = runner.infer(self._feeds | {name_of(value): array for value, array in self._kept.items()})
        self._make_inputs_of(results)
        return results

    def _make_inputs_of(self, results: Arrays) -> None:
        """Turns the results into inputs of the rest of the model, and removes the nodes that made them."""
        graph = self._rest.graph
        done = [value for value in graph.outputs if value.name in results and value.producer()]
        graph.outputs[:] = [value for value in graph.outputs if value.name not in results]
        for value in done:
            array = results[name_of(value)]
            fed = self._editor.value(name_of(value), ir.DataType.from_numpy(array.dtype))
            value.replace_all_uses_with(fed)
            self._kept[fed] = array
        own = [value for value in graph.inputs if value not in self._kept]
        graph.inputs[:] = [*own, *self._kept]
        RemoveUnusedNodesPass()(self._rest)
        self._kept = {value: array for value, array in self._kept.items() if value.uses()}
        graph.inputs[:] = [*own, *self._kept]


def _traced_inputs(value: ir.Value, traced: dict[ir.Value, TracedTensor]) -> list[TracedTensor]:
    found: list[TracedTensor] = []
    frontier = [value]
    for _ in range(_FARTHEST_INPUT):
        sources = [source for each in frontier if (node := each.producer()) for source in present_inputs(node)]
        found += [traced[source] for source in sources if source in traced]
        frontier = [source for source in dict.fromkeys(sources) if source not in traced]
    return found


def _compare(value: ir.Value, expected: NDArray[Any], actual: NDArray[Any], inputs: list[TracedTensor]) -> TracedTensor:
    if expected.shape != actual.shape:
        return TracedTensor(value, math.inf, 0.0, 0, 0, False, inputs)
    expected, actual = expected.astype(np.float64), actual.astype(np.float64)
    both = compared(expected, actual, is_inner=True)
    broken = both.new_nans + both.new_infinities
    unmasked = np.isfinite(expected) if both.masked is None else np.isfinite(expected) & ~both.masked
    peak = float(np.abs(expected).max(initial=0, where=unmasked))
    vanished = int(np.count_nonzero((both.candidate == 0) & (both.reference != 0)))
    return TracedTensor(value, both.drift, peak, broken, vanished, both.masked is not None, inputs)
