"""Exports a timm image model, from the same files that its preprocessing is read from."""

from typing import Any

import timm
import torch

from onnx_amp.exporters.captured import Captured, Original
from onnx_amp.exporters.hub_files import HubFiles
from onnx_amp.exporters.image_preprocess import IMAGE_INPUT
from onnx_amp.exporters.quiet import blamed_on_input, step
from onnx_amp.exporters.torch_module import original_of, trace_module
from onnx_amp.options.declared import ExportOptions


def trace_timm_model(files: HubFiles, options: ExportOptions) -> Captured:
    model, example, options = _loaded(files, options)
    traced = trace_module(model, example, options)
    traced.task = "image-classification" if model.num_classes > 0 else "feature-extraction"
    traced.revision = files.commit
    return traced


def original_of_timm_model(files: HubFiles, options: ExportOptions) -> Original:
    return original_of(*_loaded(files, options))


def _loaded(files: HubFiles, options: ExportOptions) -> tuple[Any, Any, ExportOptions]:
    """Returns the model, an example input, and the options with the usual names filled in."""
    files.fetch_weights()
    with step(f"Loading {files.location}"), blamed_on_input(f"Cannot load {files.location}"):
        model = timm.create_model(f"local-dir:{files.folder}", pretrained=True, exportable=True).eval()
    example = torch.randn(2, *model.pretrained_cfg["input_size"], generator=torch.Generator().manual_seed(0))
    names = {
        "input_names": options.input_names or [IMAGE_INPUT],
        "output_names": options.output_names or ["logits" if model.num_classes > 0 else "features"],
    }
    return model, example, options.updated(**names)
