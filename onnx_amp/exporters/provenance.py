"""Records on each node the module that made it, so that overrides can name modules and classes."""

import ast
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import onnx_ir as ir
import torch

from onnx_amp.exporters.torch_flat import INNER
from onnx_amp.graph.metadata import CLASSES_KEY, MODULE_KEY, Families, class_name
from onnx_amp.graph.walk import all_values

_REPEATED_CALL = re.compile(r"_\d+$")


Scopes = Mapping[tuple[str, ...], dict[str, str]]
"""The metadata for the nodes of each of the TorchScript exporter's scopes."""


def mark_dynamo_nodes(model: ir.Model, *, wrapped: bool) -> None:
    """Records each node's origin from dynamo's metadata, whose lists run from the root module to the operator.

    `wrapped` says that the root is a `FlatModule`, which is then left out.
    """
    for node in model.graph.all_nodes():
        paths = ast.literal_eval(node.metadata_props.get("pkg.torch.onnx.name_scopes", "[]"))[:-1]
        classes = ast.literal_eval(node.metadata_props.get("pkg.torch.onnx.class_hierarchy", "[]"))[:-1]
        if classes := classes[1:] if wrapped else classes:
            node.metadata_props.update(_origin(paths[-1], classes))


@contextmanager
def recorded_scopes(flat: Any) -> Iterator[Scopes]:
    """Learns, while the module runs, what the TorchScript exporter's scope names will stand for.

    That exporter names a node after the modules being called, but by the last word of each path alone:
    "/encoder/layer.0/query/MatMul". Classes, and containers that are never called, are lost.
    """
    paths = {layer: path for path, layer in flat.named_modules() if path}
    scopes: dict[tuple[str, ...], dict[str, str]] = {}
    calls: list[Any] = []

    def enter(layer: Any, inputs: Any) -> None:
        if layer in paths:
            calls.append(layer)
            classes = [class_name(type(call)) for call in calls]
            scope = tuple(_scope_name(paths[call]) for call in calls)
            scopes.setdefault(scope, _origin(paths[layer], classes))

    def leave(layer: Any, inputs: Any, output: Any) -> None:
        if layer in paths:
            calls.pop()

    hooks = torch.nn.modules.module
    with hooks.register_module_forward_pre_hook(enter), hooks.register_module_forward_hook(leave):
        yield scopes


def mark_torchscript_nodes(model: ir.Model, scopes: Scopes) -> None:
    """Records each node's origin from the scopes that its name spells."""
    for node in model.graph.all_nodes():
        scope: tuple[str, ...] = ()
        for word in (node.name or "").split("/")[1:-1]:
            spellings = (word, _REPEATED_CALL.sub("", word))
            scope = next(((*scope, known) for known in spellings if (*scope, known) in scopes), scope)
        if scope:
            node.metadata_props.update(scopes[scope])


def record_classes(model: ir.Model, module: Any) -> None:
    """Records each module class's bases in the model, since whoever opens it later may not have the model's code."""
    called = {node.metadata_props.get(MODULE_KEY) for node in model.graph.all_nodes()}
    families = Families()
    for path, layer in module.named_modules():
        name, *bases = map(class_name, type(layer).__mro__[:-1])
        families.bases[name] = bases
        if path and path not in called and next(layer.parameters(recurse=False), None) is not None:
            families.uncalled[path] = name
    families.write_to(model)


def name_after_modules(model: ir.Model) -> None:
    """Names nodes "encoder.layer.0.query/MatMul", which plans, reports and engine logs then show."""
    taken: Counter[str] = Counter()
    for node in model.graph.all_nodes():
        path = node.metadata_props.get(MODULE_KEY)
        name = f"{path}/{node.op_type}" if path else node.op_type
        node.name = f"{name}_{taken[name]}" if taken[name] else name
        taken[name] += 1
    values = all_values(model.graph)
    names = {value.name for value in values}
    for value in values:
        name = re.sub(rf"/?{INNER}[./_]?", "", value.name or "")
        if name and name not in names:
            value.name = name
            names.add(name)


def _origin(path: str, classes: list[str]) -> dict[str, str]:
    """Returns a node's metadata: its module's path, and the classes of the modules being called, outermost first."""
    return {MODULE_KEY: path.removeprefix(INNER).removeprefix("."), CLASSES_KEY: ",".join(classes)}


def _scope_name(path: str) -> str:
    """Returns the last word of a path, as the exporter spells a scope. An index keeps the word before it."""
    words = path.split(".")
    start = max((index for index, word in enumerate(words) if not word.isnumeric()), default=0)
    return ".".join(words[start:])
