"""Brings any model to the one form that the planner and the rewriter read.

That form is sorted, has no local functions, gives every node and value a name of its own, and has fresh types.
"""

import gc
import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

import onnx
import onnx_ir as ir

from onnx_amp.errors import InputError
from onnx_amp.graph.check import find_faults
from onnx_amp.graph.functions import inline_functions
from onnx_amp.graph.load import ModelSource, describe, deserialise, open_model
from onnx_amp.graph.names import make_names_unique
from onnx_amp.graph.skeleton import Skeleton
from onnx_amp.graph.types import complete_types, refresh_types
from onnx_amp.graph.walk import all_graphs, present_inputs, proto_nodes

OLDEST_OPSET = 7
_PLAIN_ATTRIBUTES = {ir.AttributeType[name] for name in ("FLOAT", "FLOATS", "INT", "INTS", "STRING", "STRINGS")}


@dataclass
class Prepared:
    model: ir.Model
    typed: onnx.ModelProto
    """This is the same graph without weights, for further shape inference."""
    label: str
    """Messages call the model by this name."""
    faults: set[str] = field(default_factory=set)
    """The checker still finds these faults in the model. A conversion may keep them, and add none."""
    original_faults: set[str] = field(default_factory=set)
    """The checker found these faults in the source as given."""
    warnings: list[str] = field(default_factory=list)
    data_files: set[Path] = field(default_factory=set)

    def copy(self) -> "Prepared":
        """Returns a copy with a graph of its own. The weights are shared."""
        return replace(self, model=self.model.clone())


@contextmanager
def collector_paused() -> Iterator[None]:
    """Pauses Python's garbage collector, which would often scan a graph's millions of objects and free none."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@collector_paused()
def prepare(source: ModelSource, *, keeps_false_sizes: bool = False) -> Prepared:
    """Returns the model in the prepared form. The source is never changed."""
    label = describe(source)
    opened = open_model(source)
    _modernise(opened.proto, label)
    faults = find_faults(opened.proto)
    skeleton = _restructured(opened, label) if faults or opened.proto.functions else opened
    typed, declared = refresh_types(skeleton.proto, keeps_false_sizes=keeps_false_sizes)
    model = deserialise(Skeleton(typed, skeleton.weights), label)
    renamed_values = make_names_unique(model)
    complete_types(model, declared)
    prepared = Prepared(model, typed, label, original_faults=faults, data_files=opened.data_files)
    if faults or renamed_values:
        prepared.typed = Skeleton.of(model).proto
    if faults:
        prepared.faults = find_faults(prepared.typed)
        outcome = "The fault is the source's, and stays" if prepared.faults else "That is mended in the result"
        prepared.warnings.append(f"{label} fails ONNX's strict checker ({min(faults)}). {outcome}.")
    return prepared


def fingerprint(model: ir.Model) -> str:
    """Returns a hash of names, operators, wiring, attributes and the shapes of weights, but not their values."""
    lines: list[object] = [sorted(model.opset_imports.items())]
    for graph in all_graphs(model.graph):
        ends = (*graph.inputs, *graph.outputs, *graph.initializers.values())
        lines += [(value.name, str(value.type), str(value.shape)) for value in ends]
        for node in graph:
            settings = sorted((a.name, a.value) for a in node.attributes.values() if a.type in _PLAIN_ATTRIBUTES)
            wiring = [None if value is None else value.name for value in (*node.inputs, *node.outputs)]
            lines.append((node.name, node.domain, node.op_type, wiring, settings))
    return hashlib.sha256(repr(lines).encode()).hexdigest()[:32]


def first_fingerprint(source: ModelSource) -> str:
    """Returns the fingerprint in a plan of release 0.1.0, which also hashed the sizes that ONNX infers from -1.

    A hash cannot be migrated without its graph, so the graph is prepared again as that release did it.
    """
    return fingerprint(prepare(source, keeps_false_sizes=True).model)


def _modernise(model: onnx.ModelProto, label: str) -> None:
    for opset in model.opset_import:
        if opset.domain == "ai.onnx":
            opset.domain = ""
            for node in proto_nodes(model):
                node.domain = "" if node.domain == "ai.onnx" else node.domain
        newest = onnx.defs.onnx_opset_version()
        if not opset.domain and not OLDEST_OPSET <= opset.version <= newest:
            raise InputError(
                f"{label} has opset {opset.version}; opsets {OLDEST_OPSET} to {newest} are supported. "
                "Export it again at one of those."
            )
    if model.ir_version < 4:
        # Until IR version 4 every weight had to be listed as an input, though none could be fed.
        weights = {tensor.name for tensor in model.graph.initializer}
        fed = [value for value in model.graph.input if value.name not in weights]
        del model.graph.input[:]
        model.graph.input.extend(fed)
        model.ir_version = 4


def _restructured(skeleton: Skeleton, label: str) -> Skeleton:
    """Inlines functions and sorts nodes: shape inference needs both, and few models need either."""
    model = deserialise(skeleton, label)
    try:
        inline_functions(model)
        model.graph.sort()
    except (ValueError, ir.passes.PassError, ir.passes.InvariantError) as error:
        raise InputError(f"{label} is not a valid graph: {error.__cause__ or error}.") from error
    for graph in all_graphs(model.graph):
        for value in *graph.outputs, *(value for node in graph for value in present_inputs(node)):
            if value.producer() is None and not value.is_graph_input() and not value.is_initializer():
                raise InputError(
                    f"{label} is not a valid graph: nothing produces the tensor '{value.name}'. "
                    "Export it again, or undo the edit that removed its node."
                )
    make_names_unique(model)
    return Skeleton.of(model)
