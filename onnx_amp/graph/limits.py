"""Sizes far above any real model's. Past them a model is refused before any slow work starts."""

from collections.abc import Iterable

import onnx

from onnx_amp.errors import InputError
from onnx_amp.graph.walk import proto_subgraphs

MAX_NODES = 1_000_000
"""This counts the nodes with local functions expanded."""
MAX_NESTING = 30
"""This counts subgraphs and function calls inside one another. Protobuf itself cannot parse much past it."""
MAX_SPARSE_ELEMENTS = 500_000_000


def enforce_limits(model: onnx.ModelProto, label: str) -> None:
    functions = {(body.domain, body.name, body.overload): body for body in model.functions}
    expanded: dict[tuple[str, str, str], tuple[int, int]] = {}

    def measure(nodes: Iterable[onnx.NodeProto], depth: int) -> tuple[int, int]:
        """Returns how many nodes these expand to, and how many levels lie below them."""
        count = levels = 0
        for node in nodes:
            if depth > MAX_NESTING:
                break
            inner = [measure(body.node, depth + 1) for body in proto_subgraphs(node)] if node.attribute else []
            if functions and (key := (node.domain, node.op_type, node.overload)) in functions:
                if key not in expanded:
                    expanded[key] = measure(functions[key].node, depth + 1)
                inner.append(expanded[key])
            count += 1
            for inner_count, inner_levels in inner:
                count, levels = count + inner_count, max(levels, inner_levels + 1)
            if count > MAX_NODES:
                raise InputError(
                    f"{label} has more nodes than the limit of {MAX_NODES:,}. "
                    "Split the model, or export its repeated steps as a loop."
                )
        if depth + levels > MAX_NESTING:
            raise InputError(
                f"{label} nests subgraphs or function calls past the limit of {MAX_NESTING}. "
                "Export it again with fewer levels of If, Loop or functions."
            )
        return count, levels

    measure(model.graph.node, 0)
