"""Opens a model without reading its weights, or says why the file is not a model."""

import math
import mmap
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError, EncodeError
from onnx import numpy_helper

from onnx_amp.errors import InputError
from onnx_amp.files import StrPath, real_path
from onnx_amp.graph import wire
from onnx_amp.graph.limits import MAX_NESTING, MAX_SPARSE_ELEMENTS, enforce_limits
from onnx_amp.graph.maps import from_proto
from onnx_amp.graph.skeleton import Skeleton, make_embedded, point_at
from onnx_amp.graph.tensors import STREAMED_BYTES, Reader, StreamedTensor, file_reader, memory_reader
from onnx_amp.graph.walk import proto_graphs, proto_nodes

ModelSource = StrPath | onnx.ModelProto | ir.Model

ENGINE_MAGIC = (b"ftrt", b"ptrt", b"vtrt")
_NOT_MODELS = {
    b"version https://git-lfs": "a Git LFS pointer, not the model itself: fetch it with 'git lfs pull'",
    b"PK\x03\x04": "a zip archive such as a PyTorch checkpoint, not an ONNX model: see 'onnx_amp export'",
    **{
        bytes([0x80, protocol]): "a pickle such as a PyTorch checkpoint, not an ONNX model: see 'onnx_amp export'"
        for protocol in range(2, 6)
    },
    **dict.fromkeys(ENGINE_MAGIC, "a TensorRT engine, not an ONNX model"),
    b"\x1f\x8b": "compressed with gzip: unpack it first",
    b"<!doctype html": "a web page, not an ONNX model: the download probably failed",
    b"<html": "a web page, not an ONNX model: the download probably failed",
}


@dataclass
class OpenedModel(Skeleton):
    data_files: set[Path] = field(default_factory=set)


def load(source: ModelSource) -> ir.Model:
    """Returns a copy of the model, whose large weights are read on demand. `source` is never changed."""
    return deserialise(open_model(source), describe(source))


def deserialise(skeleton: Skeleton, label: str) -> ir.Model:
    try:
        return skeleton.to_model()
    except ir.serde.SerdeError as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise InputError(f"{label} is not a valid graph: {str(cause).splitlines()[0]}") from error


def model_files(path: StrPath) -> list[Path]:
    """Returns the model's file, then its external data files."""
    return [Path(path), *sorted(open_model(path).data_files)]


def describe(source: ModelSource) -> str:
    return "the model" if isinstance(source, onnx.ModelProto | ir.Model) else os.fspath(source)


def open_model(source: ModelSource) -> OpenedModel:
    label = describe(source)
    opened = OpenedModel(onnx.ModelProto())
    try:
        if isinstance(source, ir.Model | onnx.ModelProto):
            _read_object(source, opened)
        else:
            _read_file(Path(source), opened)
    except DecodeError as error:
        deep = "depth" in str(error).lower() or "deeply" in str(error)
        cause = f"it nests subgraphs past the limit of {MAX_NESTING}" if deep else error
        raise InputError(f"{label} cannot be read as an ONNX model: {cause}.") from error
    proto = opened.proto
    if not proto.HasField("graph") or not proto.graph.output:
        raise InputError(f"{label} is not an ONNX model: it has no graph with outputs.")
    if not proto.opset_import:
        raise InputError(f"{label} names no opset, so it is truncated or not an ONNX model.")
    enforce_limits(proto, label)
    _densify(proto, label)
    path = None if isinstance(source, ir.Model | onnx.ModelProto) else Path(source)
    for tensor in _tensors(proto):
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            _attach_external(tensor, opened, path)
        elif tensor.HasField("raw_data"):
            _require_size(tensor, len(tensor.raw_data))
    return opened


def _read_file(path: Path, opened: OpenedModel) -> None:
    try:
        with path.open("rb") as file:
            head = file.read(256)
            if not head:
                raise InputError(f"{path} is empty.")
            for signature, what in _NOT_MODELS.items():
                if head.startswith(signature) or head.lstrip().lower().startswith(signature):
                    raise InputError(f"{path} is {what}.")
            if head[8:10] == b'{"':
                raise InputError(f"{path} holds safetensors weights, not an ONNX model: see 'onnx_amp export'.")
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
                _parse(content, partial(file_reader, real_path(path)), opened)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error


def _read_object(model: ir.Model | onnx.ModelProto, opened: OpenedModel) -> None:
    if isinstance(model, onnx.ModelProto):
        try:
            content = model.SerializeToString()
        except (EncodeError, ValueError):  # over 2 GB
            model = from_proto(model)
        else:
            _parse(content, partial(memory_reader, content), opened)
            return
    skeleton = Skeleton.of(model)
    opened.proto, opened.weights = skeleton.proto, skeleton.weights


def _parse(content: wire.Buffer, reader_at: Callable[[int], Reader], opened: OpenedModel) -> None:
    def leave_behind(start: int, end: int) -> list[wire.Part]:
        # Packed float_data has the same bytes as raw_data.
        payloads = [
            found
            for found in wire.fields(content, start, end)
            if found.number in (onnx.TensorProto.RAW_DATA_FIELD_NUMBER, onnx.TensorProto.FLOAT_DATA_FIELD_NUMBER)
        ]
        if len(payloads) != 1 or payloads[0].end - payloads[0].body < STREAMED_BYTES:
            return [content[start:end]]
        payload = payloads[0]
        tensor = onnx.TensorProto.FromString(content[start : payload.start] + content[payload.end : end])
        _require_size(tensor, payload.end - payload.body)
        _stream(tensor, reader_at(payload.body), opened)
        return [tensor.SerializeToString()]

    parts = wire.replace_tensors(content, lambda start, end: end - start > STREAMED_BYTES, leave_behind)
    opened.proto.ParseFromString(b"".join(part for part in parts if isinstance(part, bytes)))


def _stream(tensor: onnx.TensorProto, read: Reader, opened: OpenedModel) -> None:
    point_at(tensor, location=opened.add(StreamedTensor(read, ir.serde.TensorProtoTensor(tensor))))


def _attach_external(tensor: onnx.TensorProto, opened: OpenedModel, model_path: Path | None) -> None:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
    if location in opened.weights:
        return
    if model_path is None:
        raise InputError(f"The data of '{tensor.name}' is in {location}, which is not loaded: pass the model's path.")
    path = real_path(model_path.parent / location)
    # A hub's cache links the model and its data to files that lie side by side elsewhere.
    if not any(path.is_relative_to(home) for home in (real_path(model_path.parent), real_path(model_path).parent)):
        raise InputError(
            f"{model_path} names external data outside its own folder: {location}. "
            "Save the model again with its weights beside it."
        )
    if not os.path.isfile(path):
        raise InputError(
            f"{model_path} needs the external data file {location}, which is missing. Copy it beside the model."
        )
    if not all(entries.get(key, "0").isdecimal() for key in ("offset", "length")):
        raise InputError(
            f"{model_path} gives '{tensor.name}' an external data offset or length that is not valid. "
            "The file is damaged: copy or export it again."
        )
    offset, size = int(entries.get("offset", 0)), _size(tensor)
    _require_size(tensor, int(entries.get("length", 0)) or size)
    if path.stat().st_size < offset + size:
        raise InputError(
            f"The external data file {path} is too short: it has {path.stat().st_size:,} bytes, "
            f"and '{tensor.name}' ends at {offset + size:,}. "
            "Copy or download it again."
        )
    opened.data_files.add(path)
    if size >= STREAMED_BYTES:
        _stream(tensor, file_reader(path, offset), opened)
    else:
        make_embedded(tensor)
        tensor.raw_data = file_reader(path, offset)(0, size).tobytes()


def _size(tensor: onnx.TensorProto) -> int:
    try:
        return math.ceil(math.prod(tensor.dims) * ir.DataType(tensor.data_type).bitwidth / 8)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"The tensor '{tensor.name}' has an unknown element type, {tensor.data_type}. "
            "If a newer ONNX wrote it, upgrade the onnx package."
        ) from error


def _require_size(tensor: onnx.TensorProto, stored: int) -> None:
    if stored != _size(tensor):
        raise InputError(
            f"The tensor '{tensor.name}' is damaged: its shape needs {_size(tensor):,} bytes and it has {stored:,}. "
            "Copy or export the model again."
        )


def _tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    for graph in proto_graphs(model):
        yield from graph.initializer
    for node in proto_nodes(model):
        yield from (attribute.t for attribute in node.attribute if attribute.HasField("t"))


def _densify(model: onnx.ModelProto, label: str) -> None:
    """Expands sparse tensors. onnx_ir has none, and runtimes expand them on loading anyway."""

    def dense(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
        if math.prod(sparse.dims) > MAX_SPARSE_ELEMENTS:
            raise InputError(
                f"{label} has a sparse tensor past the limit of {MAX_SPARSE_ELEMENTS:,} elements. "
                "Save it as a dense tensor in external data."
            )
        values, indices = numpy_helper.to_array(sparse.values), numpy_helper.to_array(sparse.indices)
        array = np.zeros(sparse.dims, values.dtype)
        array.put(indices if indices.ndim == 1 else np.ravel_multi_index(indices.T, array.shape), values)
        return numpy_helper.from_array(array, sparse.values.name)

    for graph in proto_graphs(model):
        graph.initializer.extend(map(dense, graph.sparse_initializer))
        graph.ClearField("sparse_initializer")
    for node in proto_nodes(model):
        if node.op_type == "Constant" and node.attribute and node.attribute[0].HasField("sparse_tensor"):
            node.attribute[0].CopyFrom(onnx.helper.make_attribute("value", dense(node.attribute[0].sparse_tensor)))
