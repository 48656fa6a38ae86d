"""What the proof takes for granted about the inputs, as bounds and in words."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from onnx_amp.analysis.bounds import Bounds
from onnx_amp.analysis.bounds.bound import FRACTION, LONGEST_FP16_ROW, LONGEST_ROW, UNKNOWN, Bound, between
from onnx_amp.analysis.dataflow import Dataflow, reach
from onnx_amp.analysis.masks import attention_masks
from onnx_amp.errors import InputError, near_names
from onnx_amp.graph.dtypes import is_float, tensor_dtype
from onnx_amp.graph.ops import SHAPE_OPS, ops
from onnx_amp.graph.ranges import Ranges
from onnx_amp.graph.walk import name_of
from onnx_amp.options.values import parse_input_range
from onnx_amp.text import names_matching, number, some

_GATHERS = ops("Gather GatherElements GatherND")


def ranges_of_inputs(graphs: Sequence[ir.Graph], entries: Sequence[str]) -> dict[ir.Value, tuple[float, float]]:
    """Returns each input's range, from the entries of --input-range. A later entry replaces an earlier one."""
    inputs = [value for graph in graphs for value in graph.inputs]
    names = list(dict.fromkeys(map(name_of, inputs)))
    found: dict[ir.Value, tuple[float, float]] = {}
    for pattern, low, high in map(parse_input_range, entries):
        if not (named := names_matching(pattern, names)):
            hint = near_names(pattern, names) or f" Its inputs are {some(names, 8)}."
            raise InputError(f"--input-range: the model has no input '{pattern}'.{hint}")
        found |= {value: (low, high) for value in inputs if value.name in named}
    return found


@dataclass(frozen=True)
class InputAssumptions:
    """Holds what is known of a graph's inputs, beyond their types."""

    ranges: Mapping[ir.Value, tuple[float, float]] = field(default_factory=dict)
    carried: Mapping[str, Bound] = field(default_factory=dict)
    """These are the bounds of the inputs that come from an output, by name."""


def assumed_bounds(flow: Dataflow, given: InputAssumptions) -> dict[ir.Value, Bound]:
    inputs = flow.model.graph.inputs
    masks = dict.fromkeys(attention_masks(flow), FRACTION)
    carried = {
        value: given.carried[name_of(value)] for value in inputs if value.name in given.carried and is_float(value)
    }
    return masks | carried | {value: _as_fed(*given.ranges[value]) for value in inputs if value in given.ranges}


def assumptions(bounds: Bounds, given: InputAssumptions) -> Iterator[str]:
    """Yields, in words, each assumption that some bound rests on."""
    inputs, ranges = bounds.flow.model.graph.inputs, given.ranges
    read = [value for value in inputs if value in bounds.fed and bounds.found.get(value, UNKNOWN) is not UNKNOWN]
    if any(is_float(value) and value not in ranges for value in read):
        yield "a state or a cache starts as zeros or empty, and then holds what the model returned"
    for value in read:
        if value in ranges:
            yield f"'{value.name}' lies from {ranges[value][0]:g} to {ranges[value][1]:g}"
        elif not is_float(value):
            yield f"'{value.name}' holds only 0 and 1"
    if defaults := [f"'{value.name}'" for value in inputs if value in bounds.defaults_read]:
        yield f"inputs with a default keep it: {some(defaults)}"
    if _looks_up_ids(bounds):
        yield "ids lie within the table that they index"
    if any(bound.finite for bound in bounds.found.values()):
        yield "-inf in a constant is a mask, and no row is wholly masked"
    if LONGEST_ROW in bounds.row_limits:
        yield f"a dynamic axis under a Softmax, a norm or a maximum has from 1 to {LONGEST_ROW:,} elements"
    if LONGEST_FP16_ROW in bounds.row_limits:
        yield f"a dynamic axis under an FP16 Softmax has from 1 to {LONGEST_FP16_ROW:,} elements"


def broken_assumptions(bounds: Bounds, measured: Ranges) -> Iterator[tuple[ir.Value, str]]:
    """Yields each tensor that the samples show to be other than it was assumed to be, and how.

    An integer input is not measured, but it affects a bound only through the floats that are made of it, which are.
    """
    flow = bounds.flow
    for value in (value for value in flow.model.graph.inputs if value in bounds.defaults_read):
        seen, default = measured.tensors.get(name_of(value)), flow.constants.get(value)
        if seen and default and default.is_finite and seen != (default.low, default.high):
            yield value, "the samples feed it, but it was assumed to keep its default"
    for value, bound in bounds.found.items():
        seen = measured.tensors.get(name_of(value))
        if seen and not bound.ends[0] <= seen.low <= seen.high <= bound.ends[1]:
            spans = [" to ".join(map(number, ends)) for ends in (seen, bound.ends)]
            yield value, f"the samples take it from {spans[0]}, but it was assumed to lie from {spans[1]}"
    for value in bounds.found if bounds.row_limits else ():
        for size, real in zip(flow.shapes.certain(value) or (), measured.shapes.get(name_of(value), ()), strict=False):
            for limit in (limit for limit, sizes in bounds.row_limits.items() if size in sizes and real > limit):
                yield value, f"the samples give it an axis of {real:,}, which was assumed to have at most {limit:,}"


def _looks_up_ids(bounds: Bounds) -> bool:
    """Returns whether a bound is of elements that an integer input picks. Runtimes differ on an id too large."""
    flow = bounds.flow

    def integer_readers(values: Iterable[ir.Value]) -> list[ir.Node]:
        integers = [value for value in values if (dtype := tensor_dtype(value)) and dtype.is_integer()]
        return [reader for value in integers for reader in value.consumers() if flow.op[reader] not in SHAPE_OPS]

    nodes = reach(integer_readers(flow.model.graph.inputs), lambda node: integer_readers(node.outputs))
    gathers = [node for node in nodes if flow.op[node] in _GATHERS and flow.outputs[node]]
    return any(bounds.found.get(node.outputs[0], UNKNOWN) is not UNKNOWN for node in gathers)


def _as_fed(low: float, high: float) -> Bound:
    """Returns the range as a bound. An end such as 0.1 is a little larger once it is FP32."""
    with np.errstate(over="ignore"):
        return between(min(low, float(np.float32(low))), max(high, float(np.float32(high))))
