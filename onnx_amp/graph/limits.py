"""Sizes far above any real model's. Past them a model is refused before any slow work starts."""

from collections.abc import Iterable

import onnx

from onnx_amp.errors import InputError
from onnx_amp.graph.walk import proto_subgraphs

MAX_NODES = 1_000_000
"""With local functions expanded."""
MAX_NESTING = 30
"""Subgraphs and function calls inside one another. Protobuf itself cannot parse much past this."""
MAX_SPARSE_ELEMENTS = 500_000_000


def enforce_limits(model: onnx.ModelProto, label: str) -> None:
    functions = {(body.domain, body.name, body.overload): body for body in model.functions}
    count = 0

    def visit(nodes: Iterable[onnx.NodeProto], depth: int) -> None:
        nonlocal count
        if depth > MAX_NESTING:
            raise InputError(f"{label} nests subgraphs or function calls past the limit of {MAX_NESTING}.")
        for node in nodes:
            count += 1
            key = (node.domain, node.op_type, node.overload) if functions else None
            if key in expanded:
                count += expanded[key]
            elif key in functions:
                before = count
                visit(functions[key].node, depth + 1)
                expanded[key] = count - before
            if count > MAX_NODES:
                raise InputError(f"{label} has more nodes than the limit of {MAX_NODES:,}.")
            if node.attribute:
                for subgraph in proto_subgraphs(node):
                    visit(subgraph.node, depth + 1)

    expanded: dict[tuple[str, str, str] | None, int] = {}
    visit(model.graph.node, 0)
