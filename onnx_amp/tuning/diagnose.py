"""Reads a trace: where the drift starts, why, and what mends it."""

import math
import shlex
from collections.abc import Iterable, Mapping

from onnx_amp.execution.emulator import EMULATED
from onnx_amp.graph.ops import LINEAR_OPS, op_of
from onnx_amp.graph.walk import name_of
from onnx_amp.options.choices import Precision
from onnx_amp.text import number
from onnx_amp.tuning.findings import Diagnosis, Finding, NodeDrift, Overflow
from onnx_amp.tuning.trace import TracedTensor

_WORST_SHOWN = 10
_MOST_NAMED = 20  # A remedy for more nodes than this names their op types instead.
_DIVISIONS = ("Div", "Log", "Pow", "Reciprocal", "Mul")
_DENOMINATOR_LENGTH = 6  # An underflow is looked for up to this many nodes before a division.


def diagnosis_of(
    traced: list[TracedTensor], parts: Mapping[TracedTensor, float], sample: str, precision: Precision, max_drift: float
) -> Diagnosis:
    """Returns the diagnosis of a trace. `parts` has each tensor's predicted share of the drift, and may be empty."""
    depth = {
        each: NodeDrift(
            node=name_of(node),
            op=op_of(node),
            tensor=name_of(each.value),
            drift=each.drift,
            added=each.added,
            part=parts.get(each, 0.0) if parts else None,
        )
        for each in traced
        if (node := each.node)
    }
    ranks = parts or {each: each.added for each in depth if each.added}
    worst = sorted(ranks, key=lambda each: -ranks[each])[:_WORST_SHOWN]
    origin = _first_fault(traced, max_drift)
    first = _finding(origin, traced, worst, precision) if origin else None
    # After the first fault the candidate's values mean little, so these are judged by the FP32 model's.
    overflows = [
        Overflow(node=name_of(node), op=op_of(node), peak=each.peak)
        for each in sorted(traced, key=lambda each: -each.peak)
        if each is not origin and each.is_low and each.peak > precision.largest
        if (node := each.node) and op_of(node) in LINEAR_OPS
    ]
    ranked, in_order = [depth[each] for each in worst], list(depth.values())
    return Diagnosis(runtime=EMULATED, sample=sample, first=first, overflows=overflows, worst=ranked, depth=in_order)


def _first_fault(traced: list[TracedTensor], max_drift: float) -> TracedTensor | None:
    """Finds the first infinity, even if a later Div hides it, or else the start of the drift in an output."""
    computed = [each for each in traced if each.node]
    if overflow := next((each for each in computed if each.broken), None):
        return overflow
    # Many tensors drift harmlessly, such as a mean near zero. Only an unbroken trail to an output counts.
    trail = {each for each in computed if each.value.is_graph_output() and each.drift > max_drift}
    for each in reversed(computed):
        if each in trail:
            trail.update(source for source in each.inputs if source.drift > max_drift)
    return next((each for each in computed if each in trail), None)


def _finding(
    origin: TracedTensor, traced: list[TracedTensor], worst: list[TracedTensor], precision: Precision
) -> Finding:
    """Says what went wrong at the `origin` of a fault, and which flags would mend it."""
    low, limit = precision.name, f"{precision.name}'s largest value is {number(precision.largest)}"
    largest = max([origin, *origin.inputs], key=lambda each: each.peak)
    if faint := _vanished_near(origin, precision):
        origin, kind = faint[0], "vanishes"
        cause = f"{origin.vanished:,} of its values are too small for {low} and become zero."
        remedy = _flags_to_keep(faint)
    elif origin.broken and largest.peak > precision.largest:
        subject = "Its result" if largest is origin else f"Its input '{largest.value.name}'"
        kind, cause = "overflow", f"{subject} reaches {number(largest.peak)} in FP32, and {limit}."
        too_large = {each for each in traced if each.peak > precision.largest}
        remedy = _flags_to_keep(each for each in traced if each in too_large or not too_large.isdisjoint(each.inputs))
    elif origin.broken:
        kind, remedy = "overflow", _flags_to_keep([origin, *origin.inputs])
        if any(each.masked for each in origin.inputs):
            cause = f"A mask became -inf in {low}, so a fully masked row gives NaN."
        else:
            cause = f"{origin.broken:,} of its values are infinite or NaN: a constant of it may not fit, as {limit}."
    else:
        kind, remedy = "accuracy", _flags_to_keep([origin, *origin.inputs])
        inherited = max((each.drift for each in origin.inputs), default=0.0)
        if math.isinf(origin.drift):
            cause = f"Its shape changes, after a drift of {number(inherited)} in its inputs."
        elif origin.drift > 4 * inherited:
            cause = f"It magnifies rounding, from {number(inherited)} in its inputs to {number(origin.drift)}."
        else:
            cause = f"Rounding adds up over many nodes, and here reaches {number(origin.drift)}."
            remedy = _flags_to_keep(worst)
    node = origin.node
    assert node is not None
    how = "rescale it" if kind == "overflow" and op_of(node) in LINEAR_OPS else "find what must stay FP32"
    remedy = f"Convert with --data, which will {how}{remedy}."
    return Finding(
        node=name_of(node),
        op=op_of(node),
        tensor=name_of(origin.value),
        kind=kind,
        cause=cause,
        remedy=remedy,
    )


def _vanished_near(origin: TracedTensor, precision: Precision) -> list[TracedTensor]:
    """Returns the tensors from one that underflows to `origin`, or none if that is not the cause.

    One faint row is lost in the drift of a whole tensor, until something divides by it.
    """
    if origin.vanished and origin.peak < precision.smallest_normal:
        return [origin]
    if origin.node is None or op_of(origin.node) not in _DIVISIONS or origin.peak > precision.largest:
        return []
    path = [origin]
    while len(path) <= _DENOMINATOR_LENGTH and (lost := [e for e in path[0].inputs if e.vanished and e.node]):
        path.insert(0, lost[-1])
    return path if len(path) > 1 else []


def _flags_to_keep(tensors: Iterable[TracedTensor]) -> str:
    """Returns the end of a remedy: the flags that keep the tensors' nodes in FP32, by name or else by op type."""
    nodes = [node for each in tensors if (node := each.node)]
    flags = dict.fromkeys(f"--keep-nodes {shlex.quote(name_of(node))}" for node in nodes)
    if len(flags) > _MOST_NAMED:
        flags = dict.fromkeys(f"--keep-ops {shlex.quote(node.op_type)}" for node in nodes if node.op_type != "Cast")
    return f", or with {' '.join(flags)}" if flags else ""
