"""Finds the source that the user's text names, such as hf:REPO or a path."""

import os
from pathlib import Path

from onnx_amp.errors import InputError
from onnx_amp.exporters import paddle_model
from onnx_amp.exporters.hub_files import HubFiles
from onnx_amp.exporters.onnx_folder import FolderSource, holds_only_graphs
from onnx_amp.exporters.sources import (
    OnnxSource,
    PaddleSource,
    PaddleVisionSource,
    ProgramSource,
    ScriptSource,
    Source,
    TimmSource,
    TransformersSource,
)
from onnx_amp.files import in_home
from onnx_amp.options.declared import ExportOptions
from onnx_amp.options.scripts import Script

SPELLINGS = (
    "hf:REPO, timm:NAME, paddle:ARCHITECTURE, file.py:function, a .pt2 or .onnx file, "
    "or the folder of a transformers or Paddle model"
)


def find_source(text: str, options: ExportOptions, base: Path = Path()) -> Source | None:
    """Returns the source that `text` spells, with paths relative to `base`, or None if it spells none."""
    scheme, _, name = text.partition(":")
    if scheme == "hf":
        location = base / name if name and os.path.isfile(base / name / "config.json") else name
        return _transformers_source(location, options)
    if scheme == "timm":
        return _timm_source(name, options, base)
    if scheme == "paddle":
        if options.weights and not options.weights.startswith("timm:"):
            raise InputError(f"The weights must be spelt timm:NAME, not '{options.weights}'.")
        weights = _timm_source(options.weights.removeprefix("timm:"), options, base) if options.weights else None
        return PaddleVisionSource(name, weights)
    if script := Script.parse(text, base):
        if not script.function:
            raise InputError(f"Name the function that makes the model, as in {text.rstrip(':')}:build.")
        _require_file(script.path)
        return ScriptSource(script)
    return _source_at(base / in_home(text), options)


def _source_at(path: Path, options: ExportOptions) -> Source | None:
    suffix = path.suffix.lower()
    if suffix == ".onnx":
        return OnnxSource(_require_file(path))
    if suffix == ".pt2":
        return ProgramSource(_require_file(path))
    if suffix in (".pt", ".pth", ".ckpt", ".safetensors", ".pdparams"):
        raise InputError(
            f"{path} is a checkpoint, which lacks the model's code. Load it in a function and export "
            "file.py:function, or save the model with torch.export.save or paddle.jit.save."
        )
    if graph := paddle_model.find_graph(path):
        return PaddleSource(graph)
    if os.path.isdir(path) and holds_only_graphs(path):
        return FolderSource(path, options.trust_remote_code)
    return _transformers_source(path, options) if os.path.isfile(path / "config.json") else None


def _transformers_source(location: str | Path, options: ExportOptions) -> TransformersSource:
    return TransformersSource(HubFiles(location, options.revision, with_code=options.trust_remote_code))


def _timm_source(name: str, options: ExportOptions, base: Path) -> TimmSource:
    if name and os.path.isfile(base / name / "config.json"):
        return TimmSource(HubFiles(base / name))
    if "/" not in name and "." not in name:
        raise InputError(
            f"Name the weights as well as the architecture, as in timm:resnet50.a1_in1k; got 'timm:{name}'. "
            "They are listed at huggingface.co/timm."
        )
    return TimmSource(HubFiles(name if "/" in name else f"timm/{name}", options.revision))


def _require_file(path: Path) -> Path:
    if not os.path.isfile(path):
        raise InputError(f"There is no file {path}.")
    return path
