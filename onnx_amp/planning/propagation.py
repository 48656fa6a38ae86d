"""Settles the nodes that follow their neighbours. Each step only decides nodes that are still open."""

from collections.abc import Iterable

import onnx_ir as ir

from onnx_amp.analysis.dataflow import Dataflow, reach
from onnx_amp.formats.plan import Decision, Rule
from onnx_amp.graph.ops import CAST_OPS, EXACT_OPS
from onnx_amp.options.choices import Precision
from onnx_amp.planning.lists import BOUNDED, NORMS, WIDE

_LOSSLESS = EXACT_OPS | CAST_OPS | {"ConstantOfShape"}
_POINTWISE = {"Add", "Div", "Erf", "Mul", "Pow", "Sigmoid", "Sub", "Tanh"}
_INTERPOLATING = {"Resize", "Upsample"}
# A norm, or the first step of a decomposed one. BatchNorm is fused into a convolution, which reads 16 bits.
_STREAM_READERS = (NORMS - {"BatchNormalization"}) | {"Pow", "ReduceMean", "Mul"}


class Propagation:
    def __init__(self, flow: Dataflow, decisions: dict[ir.Node, Decision], precision: Precision) -> None:
        self._flow = flow
        self._decisions = decisions
        self._precision = precision

    def run(self) -> None:
        self._keep_activations_whole()
        self._keep_after_wide_results()
        self._keep_residual_streams()
        self._lower_between_low_nodes()
        self._lower_lossless_neighbours()
        self._decide(self._flow.nodes, Precision.FP32, f"{self._precision.name} here would only add casts")

    def _keep_activations_whole(self) -> None:
        """Keeps all of an activation function in FP32 if it holds an FP32 Pow, as GELU does with x**3.

        TensorRT fuses it into its neighbours in either type, but not with casts in the middle.
        """
        flow = self._flow
        for power in flow.of_type(["Pow"]):
            decision, bases = self._decisions.get(power), flow.variables(power)
            if decision and decision.rule in (Rule.LIST, Rule.RANGE) and not decision.is_low and len(bases) == 1:
                self._decide(_function_of(flow, bases[0]), Precision.FP32, "it is in one activation with an FP32 Pow")

    def _keep_after_wide_results(self) -> None:
        """Keeps the values after an Exp, a Pow or a sum in FP32, until something bounds them."""
        flow = self._flow
        wide: set[ir.Node] = set()
        for node in flow.nodes:
            sources = [producer for producer in flow.producers(node) if producer in wide]
            decision = self._decisions.get(node)
            if sources and (decision is None or decision.rule is Rule.PROPAGATION):
                self._decide([node], Precision.FP32, "it reads a result that may not fit 16 bits")
                is_ratio = flow.op[node] == "Div" and len(sources) == 2
                if flow.op[node] not in BOUNDED and not is_ratio:
                    wide.add(node)
            elif decision and decision.rule is Rule.LIST and flow.op[node] in WIDE:
                base = node.inputs[0].producer() if flow.op[node] == "Pow" and node.inputs[0] is not None else None
                if base is None or flow.op[base] not in BOUNDED:
                    wide.add(node)

    def _keep_residual_streams(self) -> None:
        """Keeps a transformer's running sum in FP32, where only FP32 norms and its own next step read it.

        Lowering it would save no cast, would round it once a layer, and it is what outgrows FP16 first.
        """
        flow = self._flow
        stream: set[ir.Node] = set()
        reason = "it carries a residual stream that only FP32 nodes read"
        for node in reversed(flow.nodes):
            if flow.op[node] != "Add" or node in self._decisions or len(flow.variables(node)) < 2:
                continue
            readers = flow.consumers(node)
            if all(reader in self._decisions and not self._is_low(reader) for reader in readers) and any(
                reader in stream or flow.op[reader] in _STREAM_READERS for reader in readers
            ):
                stream.add(node)
                self._decide([node], Precision.FP32, reason)
                for producer in flow.producers(node):
                    self._decide(self._affine_after_fp32(producer), Precision.FP32, reason)

    def _affine_after_fp32(self, last: ir.Node) -> list[ir.Node]:
        """Returns the gain and bias of a decomposed norm that end in `last`. In BERT the stream runs through them."""
        flow = self._flow

        def is_affine(node: ir.Node) -> bool:
            return node not in self._decisions and flow.op[node] in ("Add", "Mul") and len(flow.variables(node)) == 1

        chain = reach(filter(is_affine, [last]), flow.producers, is_affine)
        sources = [self._decisions.get(source) for node in chain[-1:] for source in flow.producers(node)]
        return chain if any(source and source.rule is Rule.PATTERN for source in sources) else []

    def _lower_between_low_nodes(self) -> None:
        """Lowers arithmetic on activations if it joins a low node and another lies ahead.

        Raw inputs are of unknown size, and what follows the last layer is cast to FP32 anyway.
        """
        flow = self._flow
        low = [node for node in flow.nodes if self._is_low(node)]
        ahead = set(reach(low, flow.producers))

        def is_between(node: ir.Node) -> bool:
            return node not in self._decisions and node in ahead and not flow.learned.isdisjoint(flow.inputs[node])

        between = reach(low, lambda node: flow.producers(node) + flow.consumers(node), is_between)
        self._decide(between, self._precision, "it lies between 16-bit nodes")

    def _lower_lossless_neighbours(self) -> None:
        """Lowers nodes that only move or pick values, which give the same result on either side of a cast."""
        flow = self._flow
        undecided = [node for node in flow.nodes if node not in self._decisions]
        for node in (node for node in undecided if flow.op[node] in _LOSSLESS):
            sources = [value.producer() for value in flow.inputs[node]]
            if sources and all(self._gives_low(source) for source in sources):
                self._decide([node], self._precision, "it only moves or picks 16-bit values")
        for node in (node for node in undecided[::-1] if flow.op[node] in _LOSSLESS | _INTERPOLATING):
            readers = flow.consumers(node)
            returned = any(value.is_graph_output() for value in node.outputs)
            if readers and not returned and all(map(self._gives_low, readers)):
                self._decide([node], self._precision, "only 16-bit nodes read it")

    def _is_low(self, node: ir.Node) -> bool:
        return node in self._decisions and self._decisions[node].is_low

    def _gives_low(self, node: ir.Node | None) -> bool:
        """Returns whether the node's result is 16-bit. A rescaled node is low only inside."""
        return node is not None and self._is_low(node) and not self._decisions[node].shifts

    def _decide(self, nodes: Iterable[ir.Node], precision: Precision, reason: str) -> None:
        for node in nodes:
            if node not in self._decisions:
                self._decisions[node] = Decision(self._flow.op[node], precision, Rule.PROPAGATION, reason)


def _function_of(flow: Dataflow, base: ir.Value) -> list[ir.Node]:
    """Returns the elementwise nodes that compute from `base` alone, or gate them; none if it has one reader."""
    inside = {base}

    def is_part(node: ir.Node) -> bool:
        alone = flow.op[node] in _POINTWISE and inside.issuperset(flow.variables(node))
        if alone:
            inside.update(node.outputs)
        return alone

    readers = flow.readers[base]
    nodes = reach([node for node in readers if is_part(node)], flow.consumers, is_part) if len(readers) > 1 else []
    return nodes + [gate for node in nodes for gate in flow.consumers(node) if flow.op[gate] == "Mul"]
