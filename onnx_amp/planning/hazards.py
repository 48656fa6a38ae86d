"""What a plan does, at the user's request or by being replayed, that is likely to give wrong answers."""

from onnx_amp.analysis.dataflow import Dataflow
from onnx_amp.analysis.proof import Prover
from onnx_amp.formats.plan import Plan, Rule
from onnx_amp.graph.dtypes import is_float
from onnx_amp.graph.ranges import Ranges
from onnx_amp.graph.walk import name_of
from onnx_amp.options.choices import IO, Precision
from onnx_amp.planning.cures import free_overflow_fixes
from onnx_amp.planning.lists import BOUNDED
from onnx_amp.planning.patterns import extreme_constants
from onnx_amp.planning.spans import Spans
from onnx_amp.text import counted, number


def hazards(plan: Plan, flow: Dataflow) -> list[str]:
    """Returns a warning for each kind of hazard that the plan has."""
    overflowing: list[str] = []
    vanishing: list[str] = []
    narrowed: list[str] = []
    for node in flow.nodes:
        decision = plan.nodes[name_of(node)]
        if decision.precision and decision.is_low and not decision.shifts:
            for value in flow.inputs[node] + flow.outputs[node]:
                extent = flow.constants.get(value)
                if extent and extent.peak > decision.precision.largest:
                    overflowing.append(f"'{value.name}' of '{node.name}' reaches {number(extent.extreme)}")
                elif extent and extent.size == 1 and 0 < extent.peak < decision.precision.smallest_normal:
                    vanishing.append(f"'{value.name}' of '{node.name}' is {number(extent.extreme)}")
        if decision.rule in (Rule.PATTERN, Rule.RANGE) and (plan.io is IO.LOW or not decision.is_low):
            ends = [v for v in flow.inputs[node] if plan.narrows(v.name) and v in flow.model.graph.inputs]
            narrowed += [f"'{value.name}' is read by '{node.name}': {decision.reason}" for value in ends]
    flag = "--io low" if plan.io is IO.LOW else "--io"
    found = {
        "Constants overflow to infinity": overflowing,
        "Constants lose their digits or become zero": vanishing,
        f"{flag} narrows inputs that need FP32": narrowed,
        f"{flag} narrows outputs that may not fit": _misfit_outputs(plan, flow),
    }
    return [f"{what} ({len(cases)} in all). For one, {cases[0]}." for what, cases in found.items() if cases]


def stale_plan_warnings(plan: Plan, flow: Dataflow, prover: Prover, ranges: Ranges | None) -> list[str]:
    """Returns a warning if a replayed plan lacks what these weights call for, as it may after retraining."""
    if plan.precision is Precision.FP32 or plan.weights_only:
        return []
    spans = Spans(flow, plan.precision, ranges)
    decisions = {node: plan.nodes[name_of(node)] for node in flow.nodes}
    sampled = {
        node: better
        for node, better in spans.decisions()
        if (had := decisions[node]).is_low
        and had.rule is not Rule.OVERRIDE
        and not (had.shifts and better.shifts and abs(sum(had.shifts)) >= abs(sum(better.shifts)))
    }
    wanted = sampled | free_overflow_fixes(flow, decisions, prover, spans, plan.precision)
    needs = {node: decision for node, decision in wanted.items() if not prover.fits(node, decisions[node])}
    if not needs:
        return []
    node = next(node for node in flow.nodes if node in needs)
    return [
        f"The plan does not suit these weights at {counted(len(needs), 'node')}. For one, '{node.name}': "
        f"{needs[node].reason.removeprefix('rescaled: ')}. Convert without --plan to make a new one."
    ]


def _misfit_outputs(plan: Plan, flow: Dataflow) -> list[str]:
    """Describes each narrowed output that is too large a constant, or comes from a node that is FP32 for its range."""
    narrowed = [value for value in flow.model.graph.outputs if is_float(value) and plan.narrows(value.name)]
    extreme = dict(extreme_constants(flow, plan.precision)) if narrowed else {}
    found = []
    for value in narrowed:
        node, extent = value.producer(), flow.constants.get(value)
        if extent and extent.peak > plan.precision.largest:
            found.append(f"'{value.name}' reaches {number(extent.extreme)}")
        elif node and flow.op[node] not in BOUNDED:
            decision = plan.nodes[name_of(node)]
            if node in extreme or decision.rule is Rule.RANGE:
                found.append(f"'{value.name}' comes from '{node.name}': {extreme.get(node, decision.reason)}")
    return found
