"""Compares the two models tensor by tensor, on one sample. Tensors are matched by name, in the main graph."""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnx_amp import progress
from onnx_amp.graph.constants import constant_of
from onnx_amp.graph.dtypes import LOW_DTYPES, tensor_dtype
from onnx_amp.graph.types import return_only
from onnx_amp.graph.walk import name_of, present_inputs
from onnx_amp.metrics.distance import compared
from onnx_amp.rewrite.emulation import add_rounding
from onnx_amp.rewrite.expansion import expanded
from onnx_amp.rewrite.widen import widen_under_the_same_names
from onnx_amp.runtimes.cpu import CpuRunner
from onnx_amp.runtimes.runner import Arrays
from onnx_amp.samples import Sample

_FARTHEST_INPUT = 4  # nodes to look back through, past Casts and scales, for a traced tensor


@dataclass(eq=False)
class TracedTensor:
    value: ir.Value
    """In the candidate."""
    drift: float
    """Relative L2; infinite after a new NaN or infinity or a changed shape."""
    peak: float
    """The largest finite magnitude in the reference, masks aside."""
    broken: int
    """Elements that are finite only in the reference."""
    vanished: int
    """Elements that are zero only in the candidate."""
    masked: bool
    inputs: list["TracedTensor"]

    @property
    def node(self) -> ir.Node | None:
        """The node that computed it, not a Cast that merely changed its type."""
        node = self.value.producer()
        source = node.inputs[0] if node is not None and node.op_type == "Cast" else None
        untraced = source is not None and all(each.value is not source for each in self.inputs)
        return (source.producer() if source is not None and untraced else None) or node

    @property
    def added(self) -> float:
        inherited = max((each.drift for each in self.inputs), default=0.0)
        return max(self.drift - inherited, 0.0) if math.isfinite(inherited) else 0.0

    @property
    def is_low(self) -> bool:
        node = self.node
        return any(tensor_dtype(each) in LOW_DTYPES for each in (self.value, *(node.outputs if node else ())))


def trace(reference: ir.Model, candidate: ir.Model, sample: Sample) -> list[TracedTensor]:
    """In the candidate's order. Both models are prepared. One sample's activations are held, twice."""
    values = {name_of(value): value for value in _computed(candidate)}
    names = [name for name in map(name_of, _computed(reference)) if name in values]
    with progress.task("Tracing every tensor"):
        widened, rounding = reference.clone(), expanded(candidate.clone())
        widen_under_the_same_names(widened)
        add_rounding(rounding)
        expected, actual = _run(widened, names, sample), _run(rounding, names, sample)
        traced: dict[ir.Value, TracedTensor] = {}
        for name, value in values.items():
            if name in expected:
                traced[value] = _compare(value, expected.pop(name), actual.pop(name), _traced_inputs(value, traced))
    return list(traced.values())


def _computed(model: ir.Model) -> Iterator[ir.Value]:
    for value in *model.graph.inputs, *(value for node in model.graph for value in node.outputs):
        dtype = tensor_dtype(value)
        numeric = dtype is not None and dtype is not ir.DataType.STRING and dtype.bitwidth >= 16
        if value.name and (numeric or dtype is ir.DataType.BOOL) and constant_of(value) is None:
            yield value


def _run(model: ir.Model, names: Collection[str], sample: Sample) -> Arrays:
    wanted = set(names)
    return_only(model, [value for value in _computed(model) if value.name in wanted])
    with CpuRunner(model) as runner:
        return runner.infer(sample.feeds)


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
