"""Exports a transformers model, with its task, inputs and outputs read from its own files."""

import inspect
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from onnx_amp.exporters.captured import Captured, Original
from onnx_amp.exporters.hub_about import find_about
from onnx_amp.exporters.hub_example import Example, find_example
from onnx_amp.exporters.hub_files import HubFiles
from onnx_amp.exporters.hub_load import load_model
from onnx_amp.exporters.hub_pooling import find_pooling, has_pooling
from onnx_amp.exporters.hub_tasks import FEATURES, HubTask, find_task
from onnx_amp.exporters.torch_flat import Head
from onnx_amp.exporters.torch_module import original_of, trace_module
from onnx_amp.exporters.torch_sizes import sizes_kept_symbolic
from onnx_amp.graph.metadata import About
from onnx_amp.options.declared import ExportOptions


class Encoder(torch.nn.Module):  # type: ignore[misc]
    """Half of an encoder-decoder, whose modules keep the paths that they have in the whole."""

    def __init__(self, encoder: Any) -> None:
        super().__init__()
        self.encoder = encoder
        self.training = False

    def forward(self, **inputs: Any) -> Any:
        return self.encoder(**inputs)


@dataclass(frozen=True)
class _Prepared:
    """The model as its task calls it."""

    module: Any
    inputs: dict[str, Any]
    head: Head
    example: Example
    task: HubTask
    about: About | None
    notes: list[str]
    left_out: str | None


def trace_hub_model(files: HubFiles, options: ExportOptions) -> Captured:
    model = _prepared(files, options)
    if options.dynamic_axes is None:
        options = options.updated(dynamic_axes=model.example.axes)
    with sizes_kept_symbolic(model.module) if model.task.any_image_size else nullcontext():
        traced = trace_module(model.module, model.inputs, options, model.head, model.example.others)
    if model.about:
        model.about.write_to(traced.model)
    traced.task, traced.revision, traced.notes = model.task.name, files.commit, model.notes + traced.notes
    traced.left_out = model.left_out
    return traced


def original_of_hub_model(files: HubFiles, options: ExportOptions) -> Original:
    model = _prepared(files, options)
    return original_of(model.module, model.inputs, options, model.head)


def _prepared(files: HubFiles, options: ExportOptions) -> _Prepared:
    task = find_task(files.settings("config.json"), options.task)
    loaded = load_model(files, task)
    model, left_out = loaded.model, loaded.left_out
    notes: list[str] = []
    if loaded.encoder_only:
        notes.append("The export is of the encoder alone.")
        model = model.get_encoder()
    elif left_out and task is FEATURES:
        notes.append(f"The export leaves out {left_out}, and gives the features before it.")
    any_image_size = task.any_image_size and options.dynamic_axes is None
    example = find_example(files, model, loaded.model.main_input_name, any_image_size=any_image_size)
    pooling = find_pooling(files, notes) if task is FEATURES and "attention_mask" in example.feeds else None
    if task is FEATURES and not pooling and has_pooling(files):
        left_out = left_out or "the sentence-transformers head"
    about = find_about(files, task, model.config, notes)

    def head(result: Any, inputs: Mapping[str, Any]) -> dict[str, Any]:
        if pooling:
            tokens = result.last_hidden_state
            return {
                "last_hidden_state": tokens,
                "sentence_embedding": pooling(tokens, inputs["attention_mask"]),
            }
        return {name: result.get(name) for name in loaded.outputs}

    no_cache = {"use_cache": False} if "use_cache" in inspect.signature(model.forward).parameters else {}
    module = Encoder(model) if loaded.encoder_only else model
    return _Prepared(module, {**example.feeds, **no_cache}, head, example, task, about, notes, left_out)
