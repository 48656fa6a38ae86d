"""Exports a timm image model, from the same files that its preprocessing is read from."""

import timm
import torch

from onnx_amp.exporters.hub_files import HubFiles
from onnx_amp.exporters.image_preprocess import IMAGE_INPUT
from onnx_amp.exporters.quiet import blamed_on_input, step
from onnx_amp.exporters.torch_module import TorchModel
from onnx_amp.graph.metadata import About
from onnx_amp.options.declared import ExportOptions


def load_timm_model(files: HubFiles, options: ExportOptions) -> TorchModel:
    """Returns the model with an example input, and with the usual names where the options give none."""
    files.fetch_weights()
    with step(f"Loading {files.location}"), blamed_on_input(f"Cannot load {files.location}"):
        model = timm.create_model(f"local-dir:{files.folder}", pretrained=True, exportable=True).eval()
    example = torch.randn(2, *model.pretrained_cfg["input_size"], generator=torch.Generator().manual_seed(0))
    names = {
        "input_names": options.input_names or [IMAGE_INPUT],
        "output_names": options.output_names or ["logits" if model.num_classes > 0 else "features"],
    }
    task = "image-classification" if model.num_classes > 0 else "feature-extraction"
    return TorchModel(model, example, options.updated(**names), about=About(task), task=task, revision=files.commit)
