"""Exports a transformers model, with its task, inputs and outputs read from its own files."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch

from onnx_amp.exporters.hub_about import find_about
from onnx_amp.exporters.hub_example import find_example
from onnx_amp.exporters.hub_files import HubFiles
from onnx_amp.exporters.hub_load import load_model
from onnx_amp.exporters.hub_pooling import find_pooling, has_pooling
from onnx_amp.exporters.hub_tasks import FEATURES, find_task
from onnx_amp.exporters.torch_module import TorchModel
from onnx_amp.options.declared import ExportOptions


class Encoder(torch.nn.Module):  # type: ignore[misc]
    """The encoder of an encoder-decoder, wrapped so that its modules keep the paths that they have in the whole."""

    def __init__(self, encoder: Any) -> None:
        super().__init__()
        self.encoder = encoder
        self.training = False

    def forward(self, **inputs: Any) -> Any:
        return self.encoder(**inputs)


def load_hub_model(files: HubFiles, options: ExportOptions) -> TorchModel:
    """Returns the model, with the example inputs and the outputs that its task calls for."""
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
    return TorchModel(
        Encoder(model) if loaded.encoder_only else model,
        {**example.feeds, **no_cache},
        options.updated(dynamic_axes=example.axes) if options.dynamic_axes is None else options,
        head=head,
        others=example.others,
        keeps_sizes_symbolic=task.any_image_size,
        about=about,
        task=task.name,
        revision=files.commit,
        left_out=left_out,
        notes=notes,
    )
