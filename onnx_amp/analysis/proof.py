"""Proves that no 16-bit tensor can overflow, for a plan or for a model that is mixed already."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

import onnx_ir as ir

from onnx_amp.analysis.assumptions import InputAssumptions, assumed_bounds, assumptions, broken_assumptions
from onnx_amp.analysis.bounds import Bounds
from onnx_amp.analysis.bounds.bound import rounded
from onnx_amp.analysis.dataflow import Dataflow, reach
from onnx_amp.checks import Check, Record, Status
from onnx_amp.formats.plan import Decision, Plan
from onnx_amp.graph.dtypes import LOW_DTYPES, PRECISIONS, is_float, tensor_dtype
from onnx_amp.graph.ops import RESHAPE_OPS, SHAPE_OPS
from onnx_amp.graph.ranges import Ranges
from onnx_amp.graph.walk import copied_from, name_of, subgraphs
from onnx_amp.options.choices import Precision
from onnx_amp.text import counted, number, qualified

OVERFLOW_CHECK = "overflow"
_COPYING_OPS = RESHAPE_OPS | {"Cast"}
_Finding = tuple[ir.Value, str | None]
"""A tensor, and why it is not proved if it is not."""


class Doubt(Record):
    """A tensor that is not proved."""

    tensor: str
    why: str


class Proof(Record):
    tensors: int
    """This counts the tensors that are computed in 16 bits, or that such rounding could make NaN or infinite."""
    proved: int
    """This counts those of them that cannot overflow unless an earlier one does."""
    first: Doubt | None = None
    assumptions: list[str] = []

    @classmethod
    def joined(cls, parts: Mapping[str, "Proof"]) -> "Proof":
        """Returns one proof for a folder, from each graph's by its file name."""
        doubts = (Doubt(tensor=qualified(n, p.first.tensor), why=p.first.why) for n, p in parts.items() if p.first)
        return cls(
            tensors=sum(part.tensors for part in parts.values()),
            proved=sum(part.proved for part in parts.values()),
            first=next(doubts, None),
            assumptions=list(dict.fromkeys(each for part in parts.values() for each in part.assumptions)),
        )

    @property
    def claim(self) -> str:
        given = f", given {counted(len(self.assumptions), 'assumption')}" if self.assumptions else ""
        return f"proved impossible for every input{given}"

    @property
    def check(self) -> Check:
        if self.first is None:
            detail = f"{self.claim} ({counted(self.tensors, '16-bit tensor')})"
            return Check(name=OVERFLOW_CHECK, status=Status.PASSED, detail=detail)
        detail = f"the proof for every input stops at '{self.first.tensor}': {self.first.why}"
        return Check.not_run(OVERFLOW_CHECK, detail)


class Prover:
    """Finds the bounds once. They serve any plan that lowers no more than `plan` does, however it rescales."""

    def __init__(self, flow: Dataflow, plan: Plan | None, given: InputAssumptions) -> None:
        self._flow, self._given = flow, given
        fed = assumed_bounds(flow, given)
        if plan:
            fed |= {value: rounded(fed[value], plan.precision) for value in _narrowed(plan, fed.keys())}
        precisions = {node: _precision(node, plan.nodes[name_of(node)] if plan else None) for node in flow.nodes}
        self.bounds = Bounds(flow, precisions.__getitem__, fed)

    def prove(self, plan: Plan | None, measured: Ranges | None = None) -> Proof:
        doubts: dict[ir.Value, str | None] = {}
        for value, why in self._findings(plan):
            if why or value not in self._flow.constants:
                doubts[value] = doubts.get(value) or why
        first = next((Doubt(tensor=name_of(value), why=why) for value, why in doubts.items() if why), None)
        proof = Proof(
            tensors=len(doubts),
            proved=sum(why is None for why in doubts.values()),
            first=first,
            assumptions=list(assumptions(self.bounds, self._given)),
        )
        contradiction = (plan and self._quantised(plan)) or (measured and self._contradiction(measured))
        return proof.model_copy(update={"proved": 0, "first": contradiction}) if contradiction else proof

    def fits(self, node: ir.Node, decision: Decision, room: float = 1.0) -> bool:
        """Returns whether the node's tensors and partial sums fit 16 bits, even at `room` times their size."""
        return not any(why for _, why in self._tensors_of(node, decision, room))

    def finite_bounds(self) -> dict[str, float]:
        """Returns the peak of each float that is computed, by name."""
        found = (value for value in self.bounds.found if is_float(value) and value not in self._flow.constants)
        return {name_of(value): peak for value in found if math.isfinite(peak := self.bounds.peak(value))}

    def _findings(self, plan: Plan | None) -> Iterator[_Finding]:
        """Yields a finding for each tensor that matters, in graph order."""
        flow, graph = self._flow, self._flow.model.graph
        decisions = {node: plan.nodes[name_of(node)] if plan else None for node in flow.nodes}
        limit = plan.precision.largest if plan else math.inf
        inputs = _narrowed(plan, [value for value in graph.inputs if not value.is_initializer()])
        yield from ((value, self._doubt(value, limit)) for value in inputs)
        stored = [
            v
            for node in flow.nodes
            for v in flow.inputs[node]
            if v.dtype in LOW_DTYPES and self.bounds.stored(v) is not None
        ]
        yield from ((value, "it holds NaN or infinity") for value in stored if math.isinf(self.bounds.peak(value)))
        low = [node for node in flow.nodes if _precision(node, decisions[node]) is not Precision.FP32]
        inexact = _downstream(flow, [*low, *(node for value in (*inputs, *stored) for node in flow.readers[value])])
        for node in flow.nodes:
            decision = decisions[node]
            if plan and plan.weights_only and decision and decision.is_low:
                yield from ((v, self._doubt(v, limit)) for v in flow.inputs[node] if v in flow.constants)
                decision = replace(decision, precision=None)
            if node in inexact:
                yield from self._tensors_of(node, decision)
            if node in inexact and self.bounds.may_be_undefined(node):
                yield node.outputs[0], f"rounding before its {flow.op[node]} may make it NaN or infinite"
        yield from ((value, self._doubt(value, limit)) for value in _narrowed(plan, graph.outputs))

    def _tensors_of(self, node: ir.Node, decision: Decision | None, room: float = 1.0) -> Iterator[_Finding]:
        precision, is_lowered = _precision(node, decision), bool(decision and decision.is_low)
        if precision is Precision.FP32 or self._flow.op[node] == "Constant":
            return
        shifts = (decision.shifts if decision and is_lowered else None) or (0, 0)
        limit, total = precision.largest / room, sum(shifts)
        for index, value in enumerate(self._flow.inputs[node] if is_lowered else ()):
            shift = shifts[index] if index < 2 else total
            why = self._doubt(value, limit * 2.0**shift)
            if not why and index < 2 and shift > 0 and not self.bounds.allows_for(value, shift, precision):
                why = "it is rescaled so far that it may vanish"
            yield value, why
        largest_sum = self.bounds.sums.get(node, 0.0)
        for value in self._flow.outputs[node]:
            if value.name and (is_lowered or value.dtype in LOW_DTYPES):
                why = self._doubt(value, limit * 2.0**total)
                if not why and largest_sum > limit * 2.0**total:
                    why = f"a sum on the way to it {_reaches(largest_sum)}"
                if not why and total > 0 and not self.bounds.allows_for(value, total, precision):
                    why = "it is rescaled so far that it may vanish"
                yield value, why

    def _doubt(self, value: ir.Value, limit: float) -> str | None:
        if (peak := self.bounds.peak(value)) <= limit:
            return None
        source = copied_from(value, _COPYING_OPS)[-1]
        is_input = source.is_graph_input() and source.graph is self._flow.model.graph
        is_open = source not in self.bounds.fed and not source.is_initializer()
        if is_input and (math.isinf(peak) or is_open):
            whose = "its range" if source is value else f"the range of the input '{source.name}'"
            return f"{whose} is not known, and --input-range gives one"
        return f"it {_reaches(peak)}"

    def _quantised(self, plan: Plan) -> Doubt | None:
        if plan.scheme is None:
            return None
        decisions = ((node, plan.nodes[name_of(node)]) for node in self._flow.nodes)
        nodes = (node for node, each in decisions if each.quantisation and each.quantisation.activation)
        why = f"the proof does not cover activations in {plan.scheme.bits} bits"
        return next((Doubt(tensor=name_of(node.outputs[0]), why=why) for node in nodes), None)

    def _contradiction(self, measured: Ranges) -> Doubt | None:
        """Returns the first assumption that the samples break. Nothing that follows from it is proved."""
        broken = broken_assumptions(self.bounds, measured)
        return next((Doubt(tensor=name_of(value), why=why) for value, why in broken), None)


def _downstream(flow: Dataflow, starts: list[ir.Node]) -> set[ir.Node]:
    """Follows tensors of any type, and goes into and out of subgraphs."""
    owners = {body: node for node in flow.nodes if node.attributes for body in subgraphs(node)}

    def readers(node: ir.Node) -> list[ir.Node]:
        found = [each for value in node.outputs for each in value.consumers() if flow.op[each] not in SHAPE_OPS]
        owner = owners.get(node.graph) if isinstance(node.graph, ir.Graph) else None
        if owner is not None and any(value.is_graph_output() for value in node.outputs):
            found.append(owner)
        if owners and node.attributes:
            found += [each for body in subgraphs(node) for value in body.inputs for each in value.consumers()]
        return found

    return set(reach(starts, readers))


def _narrowed(plan: Plan | None, ends: Iterable[ir.Value]) -> list[ir.Value]:
    return [value for value in ends if plan and is_float(value) and plan.narrows(value.name)]


def _reaches(peak: float) -> str:
    return "has no bound" if math.isinf(peak) else f"is only known to stay under {number(peak)}"


def _precision(node: ir.Node, decision: Decision | None) -> Precision:
    if decision and decision.precision and decision.is_low:
        return decision.precision
    low = [dtype for value in node.outputs if (dtype := tensor_dtype(value)) and dtype in LOW_DTYPES]
    return PRECISIONS[low[0]] if low else Precision.FP32
