"""Products whose small errors do great harm. Those that cost next to nothing in FP32 are not worth the risk."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnx_amp.analysis.dataflow import Dataflow, reach
from onnx_amp.analysis.sizes import at_most
from onnx_amp.graph.constants import constant_of
from onnx_amp.graph.dtypes import is_float
from onnx_amp.graph.ops import LINEAR_OPS, MAC_OPS, MATRIX_OPS, SHAPE_OPS, ops
from onnx_amp.graph.products import Product
from onnx_amp.graph.ranges import Ranges
from onnx_amp.graph.walk import name_of, present_inputs
from onnx_amp.planning.lists import NORMS
from onnx_amp.planning.patterns.differences import expanded_distances
from onnx_amp.planning.patterns.sums import long_sums

_ONE_LAUNCH = 2**23  # multiply-accumulates that take a GPU less time than starting a kernel
_CHEAP_SHARE = 0.01
_CHEAP_HEAD_SHARE = 0.03
_LARGEST_POSE = 4
_LARGEST_SCALER = 1 << 20  # elements
_WIDEST_COLUMNS = 4096.0
_LARGEST_BIAS = 16.0


class _Risk(NamedTuple):
    product: ir.Node
    way: list[ir.Node]
    """These nodes lead from the product to where its errors are magnified."""
    reason: str


def risky_products(
    flow: Dataflow, count_macs: Callable[[], Mapping[str, int]], ranges: Ranges
) -> Iterator[tuple[ir.Node, str]]:
    """Distances and long sums are kept whatever they cost, unless samples ran them for the search to go by."""
    yield from ((node, reason) for node, reason in long_sums(flow) if not ranges.covers(node))
    distances = [_Risk(*found, "it is a term of a distance, which cancels") for found in expanded_distances(flow)]
    heads = [*_phases(flow), *_quotients_under_atan(flow), *_routers(flow)]
    if not (risks := [*distances, *heads, *_poses(flow), *_scalers(flow, ranges)]):
        return
    macs = count_macs()
    total = sum(macs.values())
    for risk in risks:
        is_cheap = macs.get(name_of(risk.product), 0) <= max(_ONE_LAUNCH, _CHEAP_SHARE * total)
        if is_cheap or (risk in distances and not ranges.covers(risk.product)):
            yield from ((node, risk.reason) for node in (risk.product, *risk.way))
    for risk in _phases(flow):
        # A phase sums the errors of every layer before it, so the whole of a small head is kept.
        head = reach([risk.product], flow.producers, lambda node: flow.op[node] not in NORMS)
        if sum(macs.get(name_of(node), 0) for node in head) <= _CHEAP_HEAD_SHARE * total:
            yield from ((node, risk.reason) for node in head)


def _nearest_products(flow: Dataflow, start: ir.Node, reason: str) -> Iterator[_Risk]:
    """Yields the products whose results reach `start` through no other product or norm."""
    before = reach([start], flow.producers_until(MAC_OPS | NORMS))
    between = {node for node in before if flow.op[node] not in MAC_OPS | NORMS}
    for product in (node for node in before if flow.op[node] in LINEAR_OPS):
        yield _Risk(product, reach([product], flow.consumers, between.__contains__), reason)


def _phases(flow: Dataflow) -> Iterator[_Risk]:
    """sin(cumsum(pitch)), as a vocoder's source makes it."""
    for total in flow.of_type(["CumSum"]):
        if any(flow.op[node] in ("Cos", "Sin") for node in reach([total], flow.consumers_except(MAC_OPS | NORMS))):
            yield from _nearest_products(flow, total, "its errors add up in a phase")


def _quotients_under_atan(flow: Dataflow) -> Iterator[_Risk]:
    """atan(imaginary / real), where both are near zero in every silence."""
    for angle in flow.of_type(["Atan"]):
        if any(flow.op[node] == "Div" and len(flow.variables(node)) == 2 for node in flow.producers(angle)):
            yield from _nearest_products(flow, angle, "it makes an angle of two numbers that may be near zero")


def _routers(flow: Dataflow) -> Iterator[_Risk]:
    """Finds scores that choose what later layers compute. One flip changes that token's whole result."""

    def readers(node: ir.Node) -> list[ir.Node]:
        return [] if flow.op[node] in MAC_OPS | SHAPE_OPS else list(node.successors())

    for choice in flow.of_type(ops("ArgMax ArgMin TopK")):
        if any(flow.op[node] in MAC_OPS for node in reach([choice], readers)) or _gates_layers(flow, choice):
            yield from _nearest_products(flow, choice, "its scores choose what later layers compute")


def _gates_layers(flow: Dataflow, choice: ir.Node) -> bool:
    """Returns whether the chosen scores are multiplied into other layers' results, as when every expert runs."""
    scoring = {risk.product for risk in _nearest_products(flow, choice, "")}
    after = reach([choice], ir.Node.successors)
    made = {value for node in after for value in node.outputs}
    gated = [
        maker
        for node in after
        if flow.op[node] == "Mul"
        for value in present_inputs(node)
        if is_float(value) and value not in made and (maker := value.producer())
    ]
    return any(risk.product not in scoring for maker in gated for risk in _nearest_products(flow, maker, ""))


def _poses(flow: Dataflow) -> Iterator[_Risk]:
    """Finds points times a 4 x 4 matrix that is no layer's.

    World coordinates are large, and their differences count.
    """
    for product in flow.of_type(MATRIX_OPS):
        operands = flow.inputs[product][:2]
        for value in operands if any(value not in flow.learned for value in flow.variables(product)) else ():
            shape = flow.shapes.of(value) or ()
            is_small = len(shape) > 1 and all(3 <= at_most(size) <= _LARGEST_POSE for size in shape[-2:])
            if is_small and (value not in flow.constants or _is_a_transform(value)):
                yield _Risk(product, _offsets_after(flow, product), "it is a small transform of coordinates")


def _is_a_transform(value: ir.Value) -> bool:
    """Returns whether it holds a rotation, or its last row or column is 0, ..., 0, 1."""
    if (tensor := constant_of(value)) is None:
        return False
    matrix = tensor.numpy().astype(np.float64)
    corner, edges = matrix[..., :3, :3], (matrix[..., -1, :], matrix[..., :, -1])
    rotates = np.allclose(corner @ corner.swapaxes(-1, -2), np.eye(3), atol=1e-3)
    return rotates or any(not edge[..., :-1].any() and (edge[..., -1] == 1).all() for edge in edges)


def _offsets_after(flow: Dataflow, product: ir.Node) -> list[ir.Node]:
    """Returns any translation or bias, which may cancel the product."""
    return [node for node in flow.consumers(product) if flow.op[node] in ("Add", "Sub")]


def _scalers(flow: Dataflow, ranges: Ranges) -> Iterator[_Risk]:
    """Finds a first layer with a standard scaler folded in.

    The weights on a feature are as small as its spread is large, and the bias takes off the features' means.
    """
    for product in flow.of_type(["Gemm", "MatMul"]):
        x, weights = Product(product).operands
        tensor = constant_of(weights) if x not in flow.learned and not ranges.covers(product) else None
        if tensor is None or len(tensor.shape) != 2 or not 0 < tensor.size <= _LARGEST_SCALER:
            continue
        by_feature = np.abs(tensor.numpy()).max(Product(product).weight_axes[1])
        if not (by_feature := by_feature[np.isfinite(by_feature) & (by_feature > 0)].astype(np.float64)).size:
            continue
        after = _offsets_after(flow, product)
        added = [*flow.inputs[product][2:], *(value for node in after for value in flow.inputs[node])]
        bias = max((flow.constants[value].rms for value in added if value in flow.constants), default=0.0)
        if by_feature.max() > _WIDEST_COLUMNS * by_feature.min() or bias > _LARGEST_BIAS * max(by_feature.max(), 1):
            yield _Risk(product, after, "its weights show that the input's features are far from standard")
