"""Finds the nodes of a kind of layer: an op type, or a module's class with its subclasses."""

from collections.abc import Iterable, Iterator

import onnx
import onnx_ir as ir

from onnx_amp.analysis.dataflow import reach
from onnx_amp.errors import InputError, near_names
from onnx_amp.graph.metadata import Families, class_name
from onnx_amp.graph.ops import RESHAPE_OPS, op_of
from onnx_amp.graph.walk import all_nodes
from onnx_amp.planning.overrides import module_class

LayerKind = str | type


def nodes_of_layers(model: ir.Model, layers: Iterable[LayerKind]) -> set[ir.Node]:
    """Returns the nodes of the layers' own code, and the readers of their weights.

    As in Paddle, children do not count.
    """
    classes = _classes_by_node(model)
    return {node for layer in layers for node in _nodes_of(layer, classes)}


def _nodes_of(layer: LayerKind, classes: dict[ir.Node, set[str]]) -> list[ir.Node]:
    if isinstance(layer, type):
        if not any(classes.values()):
            raise InputError(
                f"The model does not record which modules its nodes came from, so {layer.__name__} cannot be found. "
                "Export it with onnx_amp.export, or exclude an op type."
            )
        wanted = set(_spellings(layer))
        return [node for node, names in classes.items() if names & wanted]
    short = {node: {node.op_type, *(name.rpartition(".")[2] for name in names)} for node, names in classes.items()}
    found = [node for node, names in classes.items() if layer in names or layer in short[node]]
    if not found and not onnx.defs.has(layer):
        hint = near_names(layer, set().union(*short.values()))
        raise InputError(f"{layer!r} is neither an ONNX op type nor a module class of the model.{hint}")
    return found


def _classes_by_node(model: ir.Model) -> dict[ir.Node, set[str]]:
    """Returns the classes that each node belongs to, with their bases where the exporter recorded them."""
    families = Families.of(model)
    own = {node: {module_class(node)} - {""} for node in all_nodes(model.graph)}
    for name, weight in model.graph.initializers.items():
        if owner := families.uncalled.get(name.removesuffix(".T").rpartition(".")[0]):
            for node in reach(weight.consumers(), lambda node: node.successors() if op_of(node) in RESHAPE_OPS else ()):
                own[node].add(owner)
    return {node: names.union(*(families.bases.get(name, ()) for name in names)) for node, names in own.items()}


def _spellings(kind: type) -> Iterator[str]:
    """Yields its names and those of its loaded subclasses, which serve for a graph that has no record of bases."""
    yield class_name(kind)
    # Its file may have been run as the main program, or as a script while a module of that name was loaded.
    yield from (f"{module}.{kind.__qualname__}" for module in ("__main__", f"{kind.__module__}_script"))
    subclasses: list[type] = type.__subclasses__(kind)
    for subclass in subclasses:
        yield from _spellings(subclass)
