"""Runs the rules in order of precedence. The first rule to decide a node has the last word.

1. A node without floats is left alone.
2. The user's overrides, where they are legal.
3. What the schema or the target forbids stays FP32. Otherwise, what moves a tensor that --io names goes low.
4. Sensitive structures stay FP32, and so do products too cheap to be worth their risk.
5. A product whose range does not fit is rescaled. That mends its range, so it comes before 6.
6. Extreme constants and counts keep their readers FP32.
7. Any other node whose range does not fit stays FP32. It comes after 6, whose reasons say more.
8. A subtraction stays FP32 if an operand still has all its digits.
9. The allow and deny lists.
10. The rest follow their neighbours.

Then the bounds of that plan are found, and it is changed where they do not fit and the cure is free. What TensorRT
needs of the nodes around a product comes last, since the search may still move that product.
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace

import onnx_ir as ir

from onnx_amp.analysis.assumptions import InputAssumptions
from onnx_amp.analysis.attention import Attention, attention_blocks
from onnx_amp.analysis.dataflow import Dataflow, reach
from onnx_amp.analysis.proof import Prover
from onnx_amp.formats.plan import Decision, Plan, Rule
from onnx_amp.graph.dtypes import DTYPES, LOW_DTYPES
from onnx_amp.graph.ops import CAST_OPS, FUSED_POINTWISE, LINEAR_OPS, MOVEMENT_OPS, SHAPE_OPS
from onnx_amp.graph.ranges import Ranges
from onnx_amp.graph.signatures import signature_of
from onnx_amp.graph.walk import name_of, nodes_inside, present_inputs, through_branches
from onnx_amp.options.choices import IO, Accumulate, Level, Precision, Target
from onnx_amp.options.declared import Policy
from onnx_amp.planning.conflicts import target_conflicts
from onnx_amp.planning.cures import free_overflow_fixes
from onnx_amp.planning.fused import FUSED_ALLOW, fused_norm_risk
from onnx_amp.planning.fusion import for_fusion
from onnx_amp.planning.legality import obstacle, unpacks_weights
from onnx_amp.planning.lists import ALLOW, FOLLOW, denial
from onnx_amp.planning.overrides import resolve_overrides
from onnx_amp.planning.patterns import counts, differences, extreme_constants, risky_products, sensitive_structures
from onnx_amp.planning.propagation import Propagation
from onnx_amp.planning.spans import Spans
from onnx_amp.planning.targets import GUARDED_OPS, minds_a_cast
from onnx_amp.planning.unpacking import for_unpacking

FP32 = Precision.FP32


class Planner:
    """Decides a prepared model once; `plan` then gives that, or a variant with more in FP32."""

    def __init__(
        self,
        flow: Dataflow,
        policy: Policy,
        graph: str,
        *,
        macs: Callable[[], Mapping[str, int]],
        given: InputAssumptions,
        io_names: Collection[str] = (),
        ranges: Ranges | None = None,
        mixed: Precision | None = None,
    ) -> None:
        """`mixed` is the 16-bit type of a source that has one, if nothing more is to be lowered unasked."""
        self.flow = flow
        self.warnings: list[str] = []
        self._policy = policy
        self._graph = graph
        self._io_names = sorted(io_names)
        self._low = mixed or policy.precision.floats
        self._decisions: dict[ir.Node, Decision] = {}
        self._guarded: list[Attention] = []

        self._skip_nodes_without_floats()
        self._apply_overrides_where_legal()
        if mixed or policy.precision.floats is FP32:
            self._leave_the_rest()
            self.prover = Prover(flow, self.plan(), given)
            return
        spans = Spans(flow, self._low, ranges)
        self._keep_what_is_illegal()
        self._lower_the_ways_of_named_ends()
        risks = risky_products(flow, macs, ranges or Ranges())
        self._apply_ranges_and_patterns(spans, risks)
        self._apply_lists(ranges or Ranges())
        Propagation(flow, self._decisions, self._low).run()
        if policy.target.covers(Target.TENSORRT) and not policy.computes_in_fp32 and flow.of_type(["IsNaN"]):
            self._guarded = [block for block in attention_blocks(flow.nodes) if block.nan_guard]
        self.prover = Prover(flow, self.plan(), given)
        rounds_activations = policy.scheme and not policy.scheme.is_for_weights
        if not (policy.computes_in_fp32 or rounds_activations):  # Rounded activations leave no proof to gain.
            self._decisions |= free_overflow_fixes(flow, self._decisions, self.prover, spans, self._low)

    def plan(self, keep: Collection[str] = (), accumulate: Collection[str] = ()) -> Plan:
        """Returns the plan, with the nodes in `keep` moved to FP32, and FP32 accumulators for those in `accumulate`."""
        decisions = dict(self._decisions)
        for node in (node for node in self.flow.nodes if node.name in keep):
            decisions[node] = Decision(self.flow.op[node], FP32, Rule.SEARCH, "the budget is missed with it in 16 bits")
        plan = Plan.model_construct(
            graph=self._graph,
            precision=self._policy.precision.floats,
            scheme=self._policy.scheme,
            target=self._policy.target,
            io=IO.LOW if self._policy.io is IO.LOW else IO.KEEP,
            io_names=self._io_names,
            weights_only=self._policy.computes_in_fp32,
            nodes={},
        )
        if not plan.weights_only:
            decisions |= dict(for_unpacking(self.flow, decisions))
        decisions |= dict(for_fusion(self.flow, self._guarded, decisions, self._low))
        add_guards(self.flow, decisions, plan)
        for node in self.flow.of_type(LINEAR_OPS):
            is_asked = self._policy.accumulate is Accumulate.FP32 or node.name in accumulate
            if is_asked and may_sum_low(node, decisions[node], plan):
                decisions[node] = replace(decisions[node], fp32_accumulator=True)
        plan.nodes = {name_of(node): decisions[node] for node in self.flow.nodes}
        return plan

    def decision(self, node: ir.Node) -> Decision:
        return self._decisions[node]

    def overrule(self, node: ir.Node, decision: Decision) -> None:
        """Moves a node to FP32 or rescales it. The bounds do not allow for lowering one."""
        self._decisions[node] = decision

    def _decide(self, node: ir.Node, precision: Precision | None, rule: Rule, reason: str) -> None:
        if node not in self._decisions:
            self._decisions[node] = Decision(self.flow.op[node], precision, rule, reason)

    def _open_nodes(self) -> list[ir.Node]:
        return [node for node in self.flow.nodes if node not in self._decisions]

    def _obstacle(self, node: ir.Node) -> str | None:
        if self._policy.computes_in_fp32 and self.flow.op[node] in ALLOW:
            return None  # it computes in FP32 whatever its weights are stored in
        return obstacle(node, self.flow.model, self._low, self._policy.target)

    def _skip_nodes_without_floats(self) -> None:
        for node in self.flow.nodes:
            op = self.flow.op[node]
            if op == "Constant":
                self._decide(node, None, Rule.UNTOUCHED, "a constant is stored in the type that its readers need")
            elif op in SHAPE_OPS or not (self.flow.inputs[node] or self.flow.outputs[node]):
                self._decide(node, None, Rule.UNTOUCHED, "it reads and writes no FP32 values")

    def _apply_overrides_where_legal(self) -> None:
        overrides = resolve_overrides(self.flow.nodes, self._policy)
        refused: dict[str, list[str]] = {}
        for node in self._open_nodes():
            if (override := overrides.get(node)) is None:
                continue
            if not override.low or self._low is FP32:
                self._decide(node, FP32, Rule.OVERRIDE, override.flag)
            elif why := self._obstacle(node):
                refused.setdefault(override.flag, []).append(f"'{node.name}' stays FP32: {why}")
            else:
                self._decide(node, self._low, Rule.OVERRIDE, override.flag)
        for flag, cases in refused.items():
            self.warnings.append(f"{flag} cannot apply to {len(cases)} of its nodes. For one, {cases[0]}.")

    def _leave_the_rest(self) -> None:
        for node in self._open_nodes():
            if _has_low_tensor(node):
                self._decide(node, None, Rule.UNTOUCHED, "it is 16-bit already")
            elif self._policy.precision.floats is FP32:
                self._decide(node, FP32, Rule.PROPAGATION, "the model is widened to FP32")
            else:
                self._decide(node, FP32, Rule.UNTOUCHED, "it is FP32 in a model that is mixed already")

    def _keep_what_is_illegal(self) -> None:
        verdicts: dict[object, tuple[bool, str | None]] = {}  # most nodes are like one that came before
        for node in self._open_nodes():
            types = [value and (type(value.type), value.dtype) for value in (*node.inputs, None, *node.outputs)]
            kind = (self.flow.op[node], unpacks_weights(node), *node.attributes, *types)
            if kind not in verdicts:
                verdicts[kind] = _has_low_tensor(node), self._obstacle(node)
            is_low, why = verdicts[kind]
            if is_low:
                self._decide(node, None, Rule.UNTOUCHED, "it is 16-bit already")
            elif why:
                self._decide(node, FP32, Rule.LEGALITY, why)
        for node, why in target_conflicts(self.flow, self._policy):
            self._decide(node, FP32, Rule.LEGALITY, why)

    def _lower_the_ways_of_named_ends(self) -> None:
        """Lowers what moves an input or output that --io names, so that no Cast copies a cache at every step."""
        flow, graph = self.flow, self.flow.model.graph
        moves = flow.is_one_of((MOVEMENT_OPS - {"Where"}) | {"If"})
        readers = [node for value in graph.inputs if value.name in self._io_names for node in flow.readers[value]]
        ahead = reach(filter(moves, readers), lambda node: [] if flow.op[node] == "If" else flow.consumers(node), moves)
        named = [value for value in graph.outputs if value.name in self._io_names]
        last = flow.producers_of([each for value in named for each in through_branches(value)])
        for node in *ahead, *filter(moves, last):
            self._decide(node, self._low, Rule.OVERRIDE, "it moves an input or output that is 16-bit by name")

    def _apply_ranges_and_patterns(self, spans: Spans, risks: Iterable[tuple[ir.Node, str]]) -> None:
        misfits = {} if self._policy.computes_in_fp32 else dict(spans.decisions())
        for node, reason in *sensitive_structures(self.flow), *risks:
            self._decide(node, FP32, Rule.PATTERN, reason)
        for node, decision in misfits.items():
            if decision.shifts and self._decisions.setdefault(node, decision).is_low:
                # One that the user lowered keeps that reason, and is rescaled as well.
                self._decisions[node] = replace(self._decisions[node], shifts=decision.shifts)
        for node, reason in *extreme_constants(self.flow, self._low), *counts(self.flow):
            self._decide(node, FP32, Rule.PATTERN, reason)
        for node, decision in misfits.items():
            self._decisions.setdefault(node, decision)
        exact = {node for node, decision in self._decisions.items() if decision.precision is FP32}
        for node, reason in differences(self.flow, exact):
            self._decide(node, FP32, Rule.PATTERN, reason)

    def _apply_lists(self, ranges: Ranges) -> None:
        level, opsets = self._policy.level, self.flow.model.opset_imports
        has_fused_kernels = self._policy.target is Target.ONNXRUNTIME
        allowed, following = (ALLOW | FUSED_ALLOW, FOLLOW | FUSED_POINTWISE) if has_fused_kernels else (ALLOW, FOLLOW)
        for node in self._open_nodes():
            op = self.flow.op[node]
            only_stores_weights = self._policy.computes_in_fp32 and op in ALLOW
            if op not in allowed and op not in following and (node.domain or signature_of(node, opsets) is None):
                self._decide(node, FP32, Rule.LEGALITY, "not an ONNX operator, so it is lowered only on request")
            elif not only_stores_weights and (why := denial(node, level, opsets.get("", 0))):
                self._decide(node, FP32, Rule.LIST, f"on the deny list: {why}")
            elif op in allowed and (why := fused_norm_risk(node, self.flow, ranges, self._low)):
                self._decide(node, FP32, Rule.RANGE, why)
            elif op in allowed:
                self._decide(node, self._low, Rule.LIST, "on the allow list")
            elif op == "DequantizeLinear":
                self._decide(node, FP32, Rule.PROPAGATION, "no 16-bit product reads the weights that it unpacks")
            elif level is Level.OD:
                self._decide(node, FP32, Rule.PROPAGATION, "level OD lowers the allow list only")
            elif self.flow.is_embedding(node):
                self._decide(node, self._low, Rule.LIST, "it reads an embedding table")
            elif level is Level.O2 and op != "Identity":
                self._decide(node, self._low, Rule.LIST, "level O2 lowers all that is legal and not sensitive")
            elif op not in following:
                self._decide(node, FP32, Rule.PROPAGATION, "this op type is not known to gain from 16 bits")


def runs_low(node: ir.Node, decision: Decision) -> bool:
    """Returns whether the plan lowers the node, or leaves it in the 16 bits that the source gave it."""
    is_left = decision.precision is None and decision.op not in SHAPE_OPS | {"Constant"} and not decision.dropped
    return decision.is_low or (is_left and _has_low_tensor(node))


def may_sum_low(node: ir.Node, decision: Decision, plan: Plan) -> bool:
    """Returns whether the node is a product that the target could give a 16-bit accumulator."""
    is_untouched = decision.precision is None and node.outputs[0].dtype is DTYPES[Precision.FP16]
    is_fp16 = not plan.weights_only and (decision.precision is Precision.FP16 or is_untouched)
    return decision.op in LINEAR_OPS and is_fp16 and plan.target.may_sum_in_fp16


def add_guards(flow: Dataflow, decisions: dict[ir.Node, Decision], plan: Plan) -> None:
    """Marks each node that TensorRT would fold a Cast into, so that it is narrowed or does not build."""
    if not plan.target.covers(Target.TENSORRT) or plan.weights_only:
        return

    def only_moves(node: ir.Node) -> bool:
        return flow.op[node] in MOVEMENT_OPS | CAST_OPS and not decisions[node].is_low

    def arrives_low(value: ir.Value) -> bool:
        if producer := value.producer():
            return decisions[producer].is_low or _has_low_tensor(producer)
        return value.dtype in LOW_DTYPES or (value.is_graph_input() and plan.narrows(value.name))

    for node in flow.of_type(GUARDED_OPS):
        if minds_a_cast(node, decisions[node]):
            movers = reach([node], flow.producers, only_moves)
            is_cast = any(arrives_low(value) for mover in movers for value in flow.variables(mover))
            if is_cast or any(decisions[inner].is_low for inner in nodes_inside(node)):
                decisions[node] = replace(decisions[node], guard=True)


def _has_low_tensor(node: ir.Node) -> bool:
    return any(value.dtype in LOW_DTYPES for value in (*present_inputs(node), *node.outputs))
