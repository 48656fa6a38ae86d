"""Expands a model's local functions."""

from collections import Counter
from functools import partial

import onnx_ir as ir

from onnx_amp.graph.walk import all_nodes, name_of

_CALLER = "onnx_amp.caller"  # the pass copies a call's metadata to the nodes that replace it


def inline_functions(model: ir.Model) -> None:
    """Inlines in place. Each call gets its own nodes, named CALL/NODE, and so its own precisions."""
    if not model.functions:
        return
    from unittest.mock import patch

    from onnx_ir.passes.common import inliner

    for node in all_nodes(model.graph):
        if node.op_identifier() in model.functions:
            node.metadata_props[_CALLER] = name_of(node) or node.op_type
    # The pass has no public way to choose names. If a release drops this function, the patch raises AttributeError.
    with patch.object(inliner, "_make_unique_name", partial(_unused_name, Counter())):
        inliner.InlinePass()(model)
    model.functions.clear()
    for node in all_nodes(model.graph):
        if _CALLER in node.metadata_props:
            node.name = f"{node.metadata_props.pop(_CALLER)}/{node.name}"


def _unused_name(tried: Counter[tuple[int, str]], name: str, call_stack: object, used: set[str]) -> str:
    """Returns the pass's own name, which stored plans hold. The pass counts from 2 each time, in quadratic time."""
    candidate = name
    while candidate in used:
        tried[id(used), name] += 1
        candidate = f"{name}_{tried[id(used), name] + 1}"
    used.add(candidate)
    return candidate
