"""Loads a transformers model for a task, and checks for weights that the checkpoint lacks or the task leaves out."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from onnx_amp.errors import InputError, import_extra
from onnx_amp.exporters.hub_backbone import require_all_weights_loaded, swap_timm_backbone
from onnx_amp.exporters.hub_files import HubFiles
from onnx_amp.exporters.hub_tasks import FEATURES, HubTask, architecture_of
from onnx_amp.exporters.quiet import blamed_on_input, step
from onnx_amp.text import some


@dataclass(frozen=True)
class TaskModel:
    model: Any
    outputs: list[str]
    """The task's outputs that the checkpoint has trained weights for."""
    encoder_only: bool
    left_out: str | None
    """The trained part of the checkpoint that the task does not run, in words."""


def load_model(files: HubFiles, task: HubTask) -> TaskModel:
    _refuse_unsupported(files)
    files.fetch_weights()
    architecture = architecture_of(files.settings("config.json"))
    # AutoModel does not know models that are joined from two others, such as TrOCR.
    loader = architecture if task is FEATURES and architecture.endswith("EncoderDecoderModel") else task.loader
    with step(f"Loading {files.location}"), blamed_on_input(f"Cannot load {files.location}"):
        model, loading = _from_pretrained(files, loader)
    model.config.return_dict = True
    missing = sorted(loading["missing_keys"])
    encoder_only = task is FEATURES and model.config.is_encoder_decoder
    if encoder_only:
        missing = [key.removeprefix("encoder.") for key in missing if key.startswith("encoder.")]
    # transformers fills what a checkpoint lacks with random numbers. Only an unused part may be so.
    untrained = [key for key in missing if not key.startswith("pooler.") and not key.endswith("_spec_embed")]
    if untrained:
        raise InputError(
            f"{files.location} has no weights for {some(untrained)}, which the task '{task.name}' "
            "needs. Choose the task that it was trained for."
        )
    lacks_pooler = any(key.startswith("pooler.") for key in missing)
    outputs = [name for name in task.outputs if not (lacks_pooler and name == "pooler_output")]
    if encoder_only:
        had_decoder = not architecture.endswith("EncoderModel")
        left_out = f"the decoder of {architecture or type(model).__name__}" if had_decoder else None
    else:
        left_out = _head_left_out(architecture, task, model, loading)
    return TaskModel(model, outputs, encoder_only, left_out)


def _refuse_unsupported(files: HubFiles) -> None:
    config = files.settings("config.json")
    is_built_in = config.get("model_type") in transformers.CONFIG_MAPPING
    if "auto_map" in config and not is_built_in and not files.with_code:
        raise InputError(
            f"{files.location} needs Python code from its repository. Read it, then pass --trust-remote-code."
        )
    if "text_config" in config and "vision_config" in config:
        raise InputError(
            f"{files.location} takes both text and images. Export the part that you need from Python, "
            "or as file.py:function."
        )


def _from_pretrained(files: HubFiles, loader: str) -> tuple[Any, Mapping[str, Any]]:
    """Returns the model, and transformers' lists of the weights that were missing or unexpected."""
    try:
        config = transformers.AutoConfig.from_pretrained(files.folder, trust_remote_code=files.with_code)
        swap = swap_timm_backbone(config)
        model, loading = getattr(transformers, loader).from_pretrained(
            files.folder,
            dtype=torch.float32,
            attn_implementation="eager",  # This gives plain MatMul and Softmax, with no NaN guard between them.
            trust_remote_code=files.with_code,
            output_loading_info=True,
            **swap,
        )
    except ImportError as error:
        if "timm" in str(error).casefold():
            import_extra("timm", "timm")
        raise
    if swap:
        require_all_weights_loaded(loading["unexpected_keys"])
    return model, loading


def _head_left_out(architecture: str, task: HubTask, model: Any, loading: Mapping[str, Any]) -> str | None:
    """Returns a phrase for the checkpoint's head if the task does not run it, or else None."""
    if architecture == type(model).__name__:
        return None
    unused = [key for key in loading["unexpected_keys"] if "pooler." not in key and not key.endswith("_tracked")]
    # A head that is tied to the embeddings has no weights of its own, so the name must tell.
    named = task is FEATURES and ("For" in architecture or "Head" in architecture)
    return f"the head of {architecture or 'the checkpoint'}" if unused or named else None
