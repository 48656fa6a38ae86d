"""Clears placeholder names of dimensions, such as "?". TensorRT holds all dimensions of one name equal."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import onnx

from onnx_amp.graph.load import open_model
from onnx_amp.graph.save import scratch_copy
from onnx_amp.graph.walk import proto_graphs
from onnx_amp.options.shapes import names_an_axis


@contextmanager
def without_placeholders(path: Path) -> Iterator[tuple[Path, list[str]]]:
    """Yields the path of the model to parse, and remarks for the user.

    If placeholders repeat, that is a copy without them, since a name cannot be taken back once it is parsed.
    """
    model = open_model(path)
    graph = model.proto.graph
    if not _repeated_placeholders([*graph.input, *graph.output]):
        yield path, []
        return
    remarks = [
        f"Several axes are called {label!r}, and this engine lets them differ. trtexec would hold them equal: "
        "to use it, give each its own name in the model."
        for label in _repeated_placeholders(graph.input)
    ]
    for each in proto_graphs(model.proto):
        for dim in _placeholder_dims([*each.input, *each.output, *each.value_info]):
            dim.ClearField("dim_param")
    with scratch_copy(model) as copy:
        yield copy, remarks


def _repeated_placeholders(values: Iterable[onnx.ValueInfoProto]) -> list[str]:
    counts = Counter(dim.dim_param for dim in _placeholder_dims(values))
    return [label for label, count in counts.items() if count > 1]


def _placeholder_dims(values: Iterable[onnx.ValueInfoProto]) -> list[onnx.TensorShapeProto.Dimension]:
    dims = (dim for value in values for dim in value.type.tensor_type.shape.dim)
    return [dim for dim in dims if dim.dim_param and not names_an_axis(dim.dim_param)]
