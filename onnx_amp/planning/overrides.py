"""Finds the nodes that the user's overrides name."""

import ast
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import NamedTuple

import onnx_ir as ir

from onnx_amp.errors import InputError, near_names
from onnx_amp.graph.metadata import CLASSES_KEY, MODULE_KEY
from onnx_amp.graph.ops import op_of
from onnx_amp.graph.walk import name_of
from onnx_amp.options.declared import Policy
from onnx_amp.text import names_matching

_LISTS = "keep_nodes", "keep_ops", "lower_nodes", "lower_ops"


class Override(NamedTuple):
    low: bool
    flag: str
    """This is the override as the user would type it."""


def resolve_overrides(nodes: list[ir.Node], policy: Policy) -> dict[ir.Node, Override]:
    """Returns each named node's override.

    One by node makes an exception to one by op; any other conflict is an error.
    """
    by_op = _resolve(nodes, "ops", policy.keep_ops, policy.lower_ops, lambda node: {op_of(node), node.op_type})
    by_node = _resolve(nodes, "nodes", policy.keep_nodes, policy.lower_nodes, _node_names)
    in_force = {override for node, override in by_op.items() if by_node.get(node, override).low == override.low}
    for node, override in by_op.items():
        if override not in in_force:
            raise InputError(f"{by_node[node].flag} contradicts {override.flag}, which names no other node.")
    return by_op | by_node


def policies_of_graphs(policy: Policy, graphs: list[list[ir.Node]]) -> list[Policy]:
    """Gives each graph a policy with the overrides that match in it. In a folder, each need only match in one graph."""
    if len(graphs) == 1:
        return [policy]
    resolve_overrides([node for nodes in graphs for node in nodes], policy)
    return [Policy(**policy.given | {key: _matching(nodes, key, policy) for key in _LISTS}) for nodes in graphs]


def _matching(nodes: list[ir.Node], key: str, policy: Policy) -> list[str]:
    found = []
    for pattern in (part.strip() for entry in getattr(policy, key) for part in entry.split(",")):
        with suppress(InputError):
            resolve_overrides(nodes, Policy(**{key: [pattern]}))
            found.append(pattern)
    return found


def module_path(node: ir.Node) -> str:
    """Returns the dotted path of the module that the node came from, if its exporter recorded it."""
    return node.metadata_props.get(MODULE_KEY) or _innermost(node, "pkg.torch.onnx.name_scopes")


def module_class(node: ir.Node) -> str:
    """Returns the qualified class name of that module."""
    recorded = node.metadata_props.get(CLASSES_KEY, "").rpartition(",")[2]
    return recorded or _innermost(node, "pkg.torch.onnx.class_hierarchy")


def _innermost(node: ir.Node, key: str) -> str:
    # PyTorch's own exporter writes a Python list, outermost first, whose last entry is the operator.
    if key in node.metadata_props:
        with suppress(ValueError, SyntaxError, IndexError, TypeError, KeyError):
            return str(ast.literal_eval(node.metadata_props[key])[-2])
    return ""


def _node_names(node: ir.Node) -> set[str]:
    """Returns its own name, and those of the function call and the modules that it lies in."""
    name, parts = name_of(node), module_path(node).split(".")
    modules = {".".join(parts[:length]) for length in range(1, len(parts) + 1)}
    return {name, name.rpartition("/")[0], *modules, *(f"{module}." for module in modules if module)} - {""}


def _resolve(
    nodes: list[ir.Node],
    kind: str,
    keep: Iterable[str],
    lower: Iterable[str],
    names_of: Callable[[ir.Node], set[str]],
) -> dict[ir.Node, Override]:
    found: dict[ir.Node, Override] = {}
    if not keep and not lower:
        return found
    named: defaultdict[str, list[ir.Node]] = defaultdict(list)
    for node in nodes:
        for name in sorted(names_of(node)):
            named[name].append(node)
    for verb, entries in ("keep", keep), ("lower", lower):
        # Commas separate patterns, unless the whole entry is a name.
        for pattern in (p for e in entries for p in ([e] if e in named else map(str.strip, e.split(","))) if p):
            override = Override(verb == "lower", f"--{verb}-{kind} {pattern}")
            if not (matches := names_matching(pattern, named)):
                raise InputError(f"{override.flag} matches nothing in the model.{near_names(pattern, named)}")
            for node in (node for name in matches for node in named[name]):
                if found.setdefault(node, override).low != override.low:
                    raise InputError(
                        f"{override.flag} contradicts {found[node].flag}: both match '{node.name}'. "
                        "Narrow one of the two patterns."
                    )
    return found
