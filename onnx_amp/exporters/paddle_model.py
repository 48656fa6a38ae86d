"""Exports Paddle models."""

import os
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import onnx_ir as ir

from onnx_amp import progress
from onnx_amp.errors import InputError, import_extra
from onnx_amp.exporters import tidy
from onnx_amp.exporters.captured import BATCH, Captured, ExpectedRun, choose_names
from onnx_amp.exporters.hub_files import HubFiles
from onnx_amp.exporters.image_preprocess import IMAGE_INPUT
from onnx_amp.exporters.paddle_process import PaddleProcess, interpreter, read_arrays, start_worker
from onnx_amp.exporters.quiet import blamed_on_input
from onnx_amp.options.declared import ExportOptions

_GRAPH_SUFFIXES = (".json", ".pdmodel")
_IMAGENET = {"classes": 1000, "input_size": [3, 224, 224]}


def find_graph(path: Path) -> Path | None:
    """Returns the graph file of a saved inference model, given its folder, its prefix or either of its files."""
    if os.path.isdir(path):
        prefixes = [weights.with_suffix("") for weights in sorted(path.glob("*.pdiparams"))]
    else:
        prefixes = [path.with_suffix("") if path.suffix in (*_GRAPH_SUFFIXES, ".pdiparams") else path]
    if len(prefixes) > 1:
        raise InputError(f"{path} holds several Paddle models. Name one, such as {prefixes[0]}.")
    for prefix in prefixes:
        graph = next(filter(os.path.isfile, [Path(f"{prefix}{suffix}") for suffix in _GRAPH_SUFFIXES]), None)
        if os.path.isfile(f"{prefix}.pdiparams"):
            if graph is None:
                raise InputError(f"{prefix}.pdiparams has no graph beside it: expected {prefix}.json.")
            return graph
        if graph and graph.suffix == ".pdmodel":
            raise InputError(f"{graph} has no weights beside it: expected {prefix}.pdiparams.")
    return None


def start_saved(graph: Path, options: ExportOptions) -> AbstractContextManager[PaddleProcess]:
    # A link is not followed, since the weights are those beside the name that the user gave.
    """Starts a Paddle process on a saved inference model."""
    return start_worker(str(graph), {"graph": str(graph.absolute()), "opset": options.opset}, None)


def start_architecture(
    architecture: str, weights: HubFiles | None, options: ExportOptions
) -> AbstractContextManager[PaddleProcess]:
    """Starts one of paddle.vision.models, with a timm checkpoint whose layers have the same names."""
    interpreter()  # If Paddle is missing, this raises before the download.
    job: dict[str, Any] = {"architecture": architecture, "opset": options.opset, **_IMAGENET}
    checkpoint = None
    if weights:
        load_file = import_extra("safetensors.numpy", "export").load_file
        with blamed_on_input(f"Cannot load {weights.location}"):
            config = weights.settings("config.json")
            job |= {"classes": config["num_classes"], "input_size": config["pretrained_cfg"]["input_size"]}
            checkpoint = {key: a for path in weights.fetch_weights() for key, a in load_file(path).items()}
    return start_worker(f"paddle:{architecture}", job, checkpoint)


def trace_architecture(process: PaddleProcess, weights: HubFiles | None, options: ExportOptions) -> Captured:
    """Exports the paddle.vision model that the process holds, as an image classifier."""
    traced = trace_loaded(process, options.updated(input_names=[IMAGE_INPUT], output_names=["logits"]))
    traced.task, traced.revision = "image-classification", weights.commit if weights else None
    if not weights:
        traced.notes.append(
            "The model is untrained: its weights are Paddle's random initial ones. Give --weights for trained ones."
        )
    return traced


def trace_loaded(process: PaddleProcess, options: ExportOptions) -> Captured:
    """Exports the model that the process holds, and reads the probes that Paddle ran."""
    with progress.task("Exporting with paddle2onnx"):
        process.ask("export")
        model = ir.external_data.load_to_model(ir.load(process.folder / "model.onnx"))
        _tidy_and_name(model, options)
        inputs = [value.name or "" for value in model.graph.inputs]
        probes = [_read_probe(path, inputs) for path in sorted(process.folder.glob("probe*.npz"))]
        tidy.name_output_axes(model, probes)
        return Captured(model, process.exporter, probes, original=process)


def _tidy_and_name(model: ir.Model, options: ExportOptions) -> None:
    tidy.lift_constants(model)  # The weights arrive as Constant nodes.
    tidy.strip_debug_text(model)
    graph = model.graph
    leading = [value.shape[0] for value in graph.inputs if value.shape]
    if leading and isinstance(leading[0], ir.SymbolicDim) and leading[0].value:
        tidy.rename_dimensions(model, {leading[0].value: BATCH})
    for kind, values, chosen in (
        ("input", graph.inputs, options.input_names),
        ("output", graph.outputs, options.output_names),
    ):
        for value, name in zip(values, choose_names(kind, [v.name or "" for v in values], chosen), strict=True):
            value.name = name


def _read_probe(path: Path, inputs: list[str]) -> ExpectedRun:
    arrays = read_arrays(path)
    return ExpectedRun(dict(zip(inputs, arrays, strict=False)), arrays[len(inputs) :])
