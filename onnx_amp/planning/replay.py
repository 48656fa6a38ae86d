"""Checks a plan against a model, since a plan may have been edited by hand or made for other weights."""

import onnx_ir as ir

from onnx_amp.analysis.attention import attention_blocks
from onnx_amp.analysis.dataflow import Dataflow
from onnx_amp.errors import InputError, near_names
from onnx_amp.formats.plan import Decision, Plan, Rule, are_exact_shifts
from onnx_amp.graph.dtypes import FLOAT
from onnx_amp.graph.ops import LINEAR_OPS, MAC_OPS
from onnx_amp.graph.walk import name_of
from onnx_amp.options.choices import Precision
from onnx_amp.planning.eight_bit import fault_in
from onnx_amp.planning.fusion import is_idle
from onnx_amp.planning.legality import obstacle
from onnx_amp.planning.planner import add_guards, may_sum_low
from onnx_amp.planning.targets import GUARDED_OPS, lack_reason, target_lacks
from onnx_amp.text import counted


def adopt(plan: Plan, flow: Dataflow) -> tuple[Plan, list[str]]:
    """Returns the plan as it will be applied, and any warnings.

    It raises an error for an entry that cannot be applied.
    """
    nodes = {name_of(node): node for node in flow.nodes}
    if unknown := [name for name in plan.nodes if name not in nodes]:
        raise InputError(f"The plan names a node that the model lacks: '{unknown[0]}'.{near_names(unknown[0], nodes)}")
    if missing := [name for name in nodes if name not in plan.nodes]:
        raise InputError(
            f"The plan has no entry for the node '{missing[0]}'. Make a plan for this model with --save-plan."
        )
    decisions = {nodes[name]: decision for name, decision in plan.nodes.items()}
    warnings = _widen_what_the_target_lacks(decisions, plan, flow)
    dropped = {node for node, decision in decisions.items() if decision.dropped}
    guards = [block.nan_guard for block in attention_blocks(flow.nodes if dropped else ()) if is_idle(flow, block)]
    dropped -= {node for guard in guards if dropped.issuperset(guard) for node in guard}
    for node, decision in decisions.items():
        op, why = flow.op[node], None
        if decision.op != op:
            why = f"it is a {op}, not a {decision.op}"
        elif decision.guard and op not in GUARDED_OPS:
            why = "only a product, an Attention, a recurrent layer, an If or a loop can be guarded"
        elif decision.shifts and (op not in LINEAR_OPS or len(flow.inputs[node]) < 2):
            why = "only a Conv, ConvTranspose, Einsum, Gemm or MatMul can be rescaled"
        elif node in dropped:
            why = "only the IsNaN and the Where of a guard that never fires can be dropped, and only together"
        elif decision.fp32_accumulator and not may_sum_low(node, decision, plan):
            why = "only an FP16 product that is meant for TensorRT can ask for an FP32 accumulator"
        elif decision.shifts and plan.weights_only:
            why = "with weights_only it computes in FP32, so it cannot be rescaled"
        elif decision.shifts and node.outputs[0].dtype is not FLOAT:
            why = "it is 16-bit in the source, so it cannot be rescaled"
        elif decision.shifts and op == "Einsum" and len(node.inputs) > 2:
            why = "only an Einsum of two operands can be rescaled"
        elif decision.shifts and not are_exact_shifts(decision.shifts):
            why = "its shifts are beyond the range of FP32"
        elif decision.precision and decision.is_low and not (plan.weights_only and op in MAC_OPS):
            why = obstacle(node, flow.model, decision.precision, plan.target)
        if why := why or fault_in(node, decision, plan):
            raise InputError(
                f"The plan's entry for '{node.name}' cannot be applied: {why}. "
                "Correct that entry, or make a new plan with --save-plan."
            )
    add_guards(flow, decisions, plan)
    return plan.model_copy(update={"nodes": {name: decisions[node] for name, node in nodes.items()}}), warnings


def _widen_what_the_target_lacks(decisions: dict[ir.Node, Decision], plan: Plan, flow: Dataflow) -> list[str]:
    """Moves to FP32 each operator that the target lacks, which an older plan may have lowered. Returns a warning."""
    opset, widened = flow.model.opset_imports.get("", 1), []
    for node, decision in decisions.items():
        low = decision.precision if decision.is_low and not plan.weights_only and not node.domain else None
        if low and decision.op == flow.op[node] and target_lacks(plan.target, node, opset, low):
            reason = lack_reason(plan.target, low)
            decisions[node] = Decision(decision.op, Precision.FP32, Rule.LEGALITY, reason)
            widened.append(f"'{node.name}': {reason}")
    count = counted(len(widened), "node")
    return [f"The plan lowers {count} that must stay FP32, and did. For one, {first}." for first in widened[:1]]
