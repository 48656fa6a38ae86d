"""The arithmetic that carries a state: a Loop's, a Scan's, or one that may be fed back from step to step."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import onnx_ir as ir

from onnx_amp.analysis.dataflow import Dataflow, reach
from onnx_amp.graph.constants import constant_of
from onnx_amp.graph.dtypes import is_float
from onnx_amp.graph.interface import spec_of
from onnx_amp.graph.links import could_feed
from onnx_amp.graph.ops import CAST_OPS, MAC_OPS, MOVEMENT_OPS
from onnx_amp.graph.products import Product
from onnx_amp.graph.walk import through_branches
from onnx_amp.planning.lists import BOUNDED

_ENDS_A_STATE = MAC_OPS | BOUNDED | {"Loop", "Scan"}
_SLOW_DECAY = 0.99, 1.001
_WIDEST_STATE = 512


def carried_states(flow: Dataflow) -> Iterator[tuple[ir.Node, str]]:
    """state = state * decay + update. Rounded at every step, it forgets an update below a thousandth of itself.

    A decay of 0.9995 becomes 1, so the way to it is kept too, and so is the small rate that scales the update.
    An ordinary layer or a Tanh makes the state anew, and ends this.
    """
    states = [(state, returned) for state, (_, *returned) in flow.origins.items()]
    fed_back = [(state, output) for state, output in flow.fed_back.items() if not is_cache(flow, state)]
    states += [(state, through_branches(output)) for state, output in (*fed_back, *likely_states(flow))]
    for state, returned in states:
        inside = _updating(flow, state, returned)
        carried = {state, *(value for node in inside for value in node.outputs)}
        factors = [v for node in inside if flow.op[node] == "Mul" for v in flow.variables(node) if v not in carried]
        decays = reach(flow.producers_of(factors), flow.producers_until(_ENDS_A_STATE | {"Exp"}))
        terms = [source for node in inside for source in flow.producers(node) if flow.is_scaling(source)]
        rates = reach(terms, flow.producers, flow.is_scaling)
        for node in *inside, *rates, *(node for node in decays if flow.op[node] not in MAC_OPS):
            yield node, "it carries a state, whose errors would add up"


def likely_states(flow: Dataflow) -> list[tuple[ir.Value, ir.Value]]:
    """Returns each input that an output of its own shape updates by arithmetic, together with that output.

    The caller may feed such an output back. A state is updated from something, so the model has another input too.
    """
    graph = flow.model.graph
    inputs = [value for value in graph.inputs if is_float(value) and value not in flow.fed_back]
    fed = [value for value in graph.inputs if not value.is_initializer()]
    found = []
    for state in (value for value in inputs if any(other is not value for other in fed)):
        arithmetic = [node for node in _ahead(flow, state) if flow.op[node] not in MOVEMENT_OPS | CAST_OPS | {"If"}]
        updated = set(reach(arithmetic, partial(_carrying_on, flow)))
        outputs = [value for value in graph.outputs if value.producer() in updated]
        found += [(state, output) for output in outputs if could_feed(spec_of(output), spec_of(state))]
    return found


def _ahead(flow: Dataflow, state: ir.Value) -> list[ir.Node]:
    """Returns the nodes that the state reaches before anything makes it anew."""
    readers = [node for node in flow.readers[state] if _keeps_a_state(flow, node, [state])]
    return reach(readers, partial(_carrying_on, flow))


def _carrying_on(flow: Dataflow, node: ir.Node) -> list[ir.Node]:
    return [reader for reader in flow.consumers(node) if _keeps_a_state(flow, reader, node.outputs)]


def _keeps_a_state(flow: Dataflow, node: ir.Node, state: Sequence[ir.Value]) -> bool:
    """Returns whether the node carries the state on.

    A product does if it only adds to the state, scales each element, or has a matrix that barely shrinks it.
    """
    op = flow.op[node]
    if op == "Einsum":
        terms, result = Product(node).equation
        return set("".join(terms)) == set(result or "")
    if op not in ("Gemm", "MatMul"):
        return op not in _ENDS_A_STATE
    if any(value in state for value in node.inputs[2:]):
        return True
    return any(map(_barely_shrinks, filter(None, map(constant_of, node.inputs[:2]))))


def _barely_shrinks(matrix: ir.TensorProtocol) -> bool:
    shape = matrix.shape.numpy()
    if len(shape) != 2 or not 0 < shape[0] == shape[1] <= _WIDEST_STATE:
        return False
    values = matrix.numpy().astype(np.float32)
    low, high = _SLOW_DECAY
    # No row is longer than the largest singular value, which spares most layers the decomposition.
    return bool(np.linalg.norm(values, axis=1).max() <= high and low <= np.linalg.norm(values, 2) <= high)


def _updating(flow: Dataflow, state: ir.Value, returned: list[ir.Value]) -> list[ir.Node]:
    """Returns the nodes on the way from the state to what is returned in its place."""
    ahead = set(_ahead(flow, state))
    return reach([node for node in flow.producers_of(returned) if node in ahead], flow.producers, ahead.__contains__)


def is_cache(flow: Dataflow, state: ir.Value) -> bool:
    """Returns whether an input that is fed back is only appended to, or cut.

    Each element is then rounded once, however long it stays.
    """
    moves = flow.is_one_of(MOVEMENT_OPS)
    copies = through_branches(flow.fed_back[state])
    way = reach(filter(moves, flow.producers_of(copies)), flow.producers, moves)
    if state in copies or any(state in flow.inputs[node] for node in way):
        return True
    # Or it is made once and never updated, as the keys of an encoder's result are.
    makers = [node for node in flow.producers_of(copies) if flow.op[node] not in ("Identity", "If")]
    return set(flow.readers[state]).isdisjoint(reach(makers, flow.producers))
