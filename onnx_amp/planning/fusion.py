"""What TensorRT needs of a plan to fuse attention that has a NaN guard.

It fuses only with no Cast between the Softmax and the guard, and fails to build with both in FP32. So a guard that can
never fire is dropped. One that can goes low with its Softmax, if that rounds nothing more. Otherwise the block stays
unfused, and only the guard's result goes low, which the next product would round anyway.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import onnx_ir as ir

from onnx_amp.analysis.attention import Attention
from onnx_amp.analysis.dataflow import Dataflow, reach
from onnx_amp.formats.plan import Decision, Rule
from onnx_amp.graph.ops import CAST_OPS, MOVEMENT_OPS, RESHAPE_OPS
from onnx_amp.options.choices import Precision

_FIRM = Rule.UNTOUCHED, Rule.LEGALITY, Rule.OVERRIDE
_PASSING = RESHAPE_OPS | CAST_OPS


class _Mask(NamedTuple):
    peak: float = 0.0
    """The most that its finite values can be."""
    is_finite: bool = True


def for_fusion(
    flow: Dataflow, blocks: Sequence[Attention], decisions: Mapping[ir.Node, Decision], precision: Precision
) -> Iterator[tuple[ir.Node, Decision]]:
    """Yields the decisions that let TensorRT fuse, or at least build, each block with a NaN guard."""

    def is_free(node: ir.Node) -> bool:
        return decisions[node].rule not in _FIRM

    for block in (each for each in blocks if decisions[each.scores].is_low and decisions[each.context].is_low):
        guard = block.nan_guard
        if is_idle(flow, block) and all(map(is_free, guard)):
            reason = "its mask is finite, so it never fires, and it would keep attention from fusing"
            yield from ((node, Decision(flow.op[node], None, Rule.PATTERN, reason, dropped=True)) for node in guard)
            continue
        nodes, reason = guard[1:], "TensorRT cannot build an FP32 NaN guard inside 16-bit attention"
        whole = [block.softmax, *guard]
        if _reads_low_scores(flow, block, decisions) and all(decisions[n].is_low or is_free(n) for n in whole):
            nodes, reason = whole, "TensorRT fuses attention with a NaN guard only if its Softmax is 16-bit"
        for node in (node for node in nodes if is_free(node) and not decisions[node].is_low):
            yield node, Decision(flow.op[node], precision, Rule.PATTERN, reason)


def is_idle(flow: Dataflow, block: Attention) -> bool:
    """Returns whether the block's NaN guard can never fire. A Softmax of finite numbers has no NaN."""
    if [flow.op[node] for node in block.nan_guard] != ["IsNaN", "Where"]:
        return False
    test, choice = block.nan_guard
    is_plain = test.inputs[0] is choice.inputs[2] is block.softmax.outputs[0]
    fill = flow.constants.get(choice.inputs[1]) if choice.inputs[1] else None
    if not (is_plain and fill and fill.size == 1) or any(node.outputs[0].is_graph_output() for node in block.nan_guard):
        return False
    _, mask = _masking(flow, block)
    return mask is not None and mask.is_finite and mask.peak <= Precision.FP32.largest


def _reads_low_scores(flow: Dataflow, block: Attention, decisions: Mapping[ir.Node, Decision]) -> bool:
    """Returns whether the Softmax's input holds only 16-bit scores and infinities."""
    scores, mask = _masking(flow, block)
    last = scores.producer()
    return bool(last and decisions[last].is_low and not decisions[last].shifts and mask and not mask.peak)


def _masking(flow: Dataflow, block: Attention) -> tuple[ir.Value, _Mask | None]:
    """Returns the scores before any mask, and all the masks together.

    That is None unless the scores are only scaled by constants, and then masked with values that come from constants.
    """
    value, peak, is_finite = flow.inputs[block.softmax][0], 0.0, True
    while (node := value.producer()) and flow.op[node] in _PASSING | {"Add", "Where"}:
        masks = {each: _from_constants(flow, each) for each in flow.inputs[node]}
        if len(scores := [each for each, mask in masks.items() if mask is None]) != 1:
            return value, None
        for mask in filter(None, masks.values()):
            peak, is_finite = peak + mask.peak, is_finite and mask.is_finite
        [value] = scores

    def scales(node: ir.Node) -> bool:
        is_finite = all(flow.constants[each].is_finite for each in flow.inputs[node] if each in flow.constants)
        return flow.op[node] in _PASSING | {"Div", "Mul"} and len(flow.variables(node)) == 1 and is_finite

    makers = flow.producers_of([value])
    way = reach(makers, lambda node: flow.producers(node) if scales(node) else [])
    return value, _Mask(peak, is_finite) if block.scores in way else None


def _from_constants(flow: Dataflow, mask: ir.Value) -> _Mask | None:
    def keeps_them(node: ir.Node) -> bool:
        return flow.op[node] in MOVEMENT_OPS | CAST_OPS | {"Add"} and bool(flow.inputs[node])

    makers = reach(filter(keeps_them, flow.producers_of([mask])), flow.producers, keeps_them)
    made = {value for node in makers for value in node.outputs}
    sources = {mask, *(value for node in makers for value in flow.inputs[node])} - made
    if not all(each in flow.constants and not each.is_graph_input() for each in sources):
        return None
    extents, sums = [flow.constants[each] for each in sources], sum(flow.op[node] == "Add" for node in makers)
    return _Mask(max(each.peak for each in extents) * 2.0**sums, all(each.is_finite for each in extents))
