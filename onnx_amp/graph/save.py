"""Writes a model, streaming its weights."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import onnx
import onnx_ir as ir

from onnx_amp.errors import InputError
from onnx_amp.files import StrPath, same_file, scratch_folder, using_temporary_space, writing
from onnx_amp.graph import wire
from onnx_amp.graph.load import ModelSource, model_files, open_model
from onnx_amp.graph.skeleton import PLACEHOLDER, Skeleton, make_embedded, point_at
from onnx_amp.graph.tensors import Bytes, in_parallel
from onnx_amp.outputs.publish import Publication

_PROTOBUF_LIMIT = 2**31 - 1
_ALIGNMENT = 4096  # so that runtimes can map each weight


def data_path(path: StrPath) -> Path:
    """Returns where the external data of the model at `path` is written."""
    return Path(f"{Path(path)}.data")


def with_data(path: StrPath | None) -> list[Path]:
    """Returns the files that saving a model at `path` may write."""
    return [] if path is None else [Path(path), data_path(path)]


def stage_model(publication: Publication, path: StrPath) -> Path:
    """Returns where to save a model. The weights of the model that it replaces go with that model."""
    old_weights = []
    if os.path.isfile(path) and os.path.isfile(data_path(path)):
        with suppress(InputError):
            old_weights = [data_path(path) for file in model_files(path) if same_file(file, data_path(path))]
    return publication.file(path, replaces=old_weights)


def save(model: ir.Model | Skeleton, path: StrPath, *, external: bool | None = None) -> int:
    """Writes the model, and returns its size in bytes.

    Weights go to a data file if `external`, and always past 2 GB.
    """
    size = 0
    with Publication() as publication:
        for file, parts in _contents(model, stage_model(publication, path), external).items():
            with writing(file):
                size += _write(parts, file)
        publication.commit()
    return size


@contextmanager
def scratch_copy(model: ir.Model | Skeleton) -> Iterator[Path]:
    """Writes the model to a temporary folder, with external data: the form that runtimes load in least memory."""
    with scratch_folder() as folder:
        path = folder / "model.onnx"
        for file, parts in _contents(model, path, external=True).items():
            with using_temporary_space():
                _write(parts, file)
        yield path


@contextmanager
def on_disk(source: ModelSource) -> Iterator[Path]:
    """Gives a path that native code can open. A model in memory is copied, as is one whose path is not UTF-8."""
    if isinstance(source, onnx.ModelProto | ir.Model) or not os.fspath(source).isprintable():
        with scratch_copy(open_model(source)) as path:
            yield path
    else:
        yield Path(source)


def _contents(model: ir.Model | Skeleton, path: Path, external: bool | None) -> dict[Path, list[wire.Part]]:
    skeleton = model if isinstance(model, Skeleton) else Skeleton.of(model)
    parts = _embedded(skeleton)
    if not skeleton.weights or (not external and wire.size_of(parts) <= _PROTOBUF_LIMIT):
        return {path: parts}
    parts, data = _external(skeleton, data_path(path).name)
    return {path: parts, data_path(path): data}


def _embedded(skeleton: Skeleton) -> list[wire.Part]:
    def embed(tensor: onnx.TensorProto) -> list[wire.Part]:
        weight = skeleton.weights[tensor.external_data[0].value]
        make_embedded(tensor)
        return [tensor.SerializeToString(), *wire.delimited(onnx.TensorProto.RAW_DATA_FIELD_NUMBER, [weight])]

    return _fill_placeholders(skeleton, embed)


def _external(skeleton: Skeleton, location: str) -> tuple[list[wire.Part], list[wire.Part]]:
    data: list[wire.Part] = []
    end = 0

    def append(tensor: onnx.TensorProto) -> list[wire.Part]:
        nonlocal end
        weight = skeleton.weights[tensor.external_data[0].value]
        padding = -end % _ALIGNMENT
        data.extend([bytes(padding), weight])
        point_at(tensor, location=location, offset=end + padding, length=weight.nbytes)
        end += padding + weight.nbytes
        return [tensor.SerializeToString()]

    return _fill_placeholders(skeleton, append), data


def _fill_placeholders(skeleton: Skeleton, fill: Callable[[onnx.TensorProto], list[wire.Part]]) -> list[wire.Part]:
    if skeleton.proto.ByteSize() > _PROTOBUF_LIMIT:
        raise InputError(
            "The graph is over protobuf's 2 GB limit even without its large weights. "
            "Split the model, or store its large constants as initializers."
        )
    content = skeleton.proto.SerializeToString(deterministic=True)
    marker = PLACEHOLDER.encode()

    def replace(start: int, end: int) -> list[wire.Part]:
        tensor = onnx.TensorProto.FromString(content[start:end])
        return fill(tensor) if tensor.external_data else [content[start:end]]

    if not skeleton.weights:
        return [content]
    return wire.replace_tensors(content, lambda start, end: content.find(marker, start, end) >= 0, replace)


def _write(parts: list[wire.Part], path: Path) -> int:
    def jobs() -> Iterator[Callable[[], bytes | Bytes]]:
        for part in parts:
            yield from [partial(bytes, part)] if isinstance(part, bytes) else part.pieces()

    with path.open("wb") as file:
        for piece in in_parallel(jobs()):
            file.write(piece if isinstance(piece, bytes) else piece.data)
    return wire.size_of(parts)
