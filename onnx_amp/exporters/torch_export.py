"""Calls PyTorch's two ONNX exporters: dynamo where that works, and otherwise TorchScript."""

import warnings
from pathlib import Path

import onnx_ir as ir
import torch

from onnx_amp.errors import InputError
from onnx_amp.exporters import provenance, tidy
from onnx_amp.exporters.captured import (
    Captured,
    DynamicAxes,
    Feeds,
)
from onnx_amp.exporters.quiet import VERBOSE, describe_error, step
from onnx_amp.exporters.torch_flat import FlatModule, tensors_of
from onnx_amp.exporters.torch_original import PYTORCH
from onnx_amp.files import scratch_folder
from onnx_amp.graph.dtypes import LOW_DTYPES
from onnx_amp.options.declared import ExportOptions


def export_with_fallback(
    flat: FlatModule, feeds: Feeds, outputs: list[str], axes: DynamicAxes, options: ExportOptions, notes: list[str]
) -> tuple[ir.Model, str]:
    """Tries each exporter that the options allow, and returns the first graph and the name of its exporter.

    A fallback, and what the exporter remarks on, are added to `notes`.
    """
    failures = []
    for kind, export in (("dynamo", export_with_dynamo), ("TorchScript", _export_with_torchscript)):
        if options.exporter in ("auto", kind.lower()):
            with step(f"Exporting with {kind}"):
                try:
                    model, remarks = export(flat, feeds, outputs, axes, options.opset)
                except Exception as error:
                    failures.append(f"The {kind} exporter failed with {describe_error(error)}")
                    continue
            notes += [f"Fell back to the {kind} exporter. {failure}" for failure in failures] + remarks
            return model, exporter_name(kind)
    raise InputError(f"Cannot export the model. {' '.join(failures)} Set {VERBOSE}=1 for the full errors.")


def export_with_dynamo(
    flat: FlatModule, feeds: Feeds, outputs: list[str], axes: DynamicAxes, opset: int
) -> tuple[ir.Model, list[str]]:
    """Returns the graph, and no remarks. Raises if the trace fixed an axis that should be dynamic."""
    model: ir.Model = torch.onnx.export(
        flat,
        tensors_of(feeds),
        dynamo=True,
        input_names=list(feeds),
        output_names=outputs,
        dynamic_shapes=(tuple(axes.get(name) for name in feeds),) if axes else None,
        opset_version=opset,
        optimize=False,
        verbose=False,
    ).model
    for value in model.graph.inputs:
        for index, axis in axes.get(value.name or "", {}).items():
            if value.shape and value.shape.is_static(index):
                raise ValueError(f"it fixed axis '{axis}' of '{value.name}' at {value.shape[index]}")
    provenance.mark_dynamo_nodes(model, wrapped=True)
    return model, []


def _export_with_torchscript(
    flat: FlatModule, feeds: Feeds, outputs: list[str], axes: DynamicAxes, opset: int
) -> tuple[ir.Model, list[str]]:
    """Returns the graph, and a remark if the trace kept a value that Python code read from a tensor."""
    tensors = tensors_of(feeds)
    with provenance.recorded_scopes(flat) as scopes:
        flat(*tensors_of(feeds))
    # A scripted module is a graph already, and cannot be traced from inside a wrapper.
    scripted = isinstance(flat.inner, torch.jit.ScriptModule)
    module, (arguments, keywords) = (flat.inner, flat.call(tensors)) if scripted else (flat, (tensors, {}))
    # It takes a folder, because past 2 GB this exporter writes a file for each weight beside the model.
    with (
        scratch_folder() as folder,
        warnings.catch_warnings(record=True, action="always") as seen,
    ):
        path = Path(folder, "model.onnx")
        torch.onnx.export(
            module,
            arguments,
            str(path),
            kwargs=keywords or None,
            dynamo=False,
            input_names=list(feeds),
            output_names=outputs,
            dynamic_axes=axes,
            opset_version=opset,
            do_constant_folding=False,  # It would fold BatchNorm.
        )
        model = ir.external_data.load_to_model(ir.load(path))
    if dropped := [name for name in feeds if name not in {value.name for value in model.graph.inputs}]:
        raise ValueError(f"the outputs do not depend on the input '{dropped[0]}'")
    provenance.mark_torchscript_nodes(model, scopes)
    frozen = sorted(
        {
            f"{Path(warning.filename).name}:{warning.lineno}"
            for warning in seen
            if issubclass(warning.category, torch.jit.TracerWarning) and "to a Python" in str(warning.message)
        }
    )
    note = f"Python code reads a tensor at {', '.join(frozen)}; the graph keeps what it saw on the example."
    return model, [note] if frozen else []


def tidied(traced: Captured) -> Captured:
    """Folds the graph's constants, names its nodes and axes, and notes any cast to 16 bits. It works in place."""
    with step("Tidying the graph"):
        tidy.fold_constants(traced.model)
        provenance.name_after_modules(traced.model)
        tidy.name_output_axes(traced.model, traced.probes)
        tidy.strip_debug_text(traced.model)
    if casts := [n.name for n in traced.model.graph.all_nodes() if n.outputs[0].dtype in LOW_DTYPES]:
        traced.notes.append(f"The model's own code casts to a 16-bit type, first at {casts[0]}; that is kept.")
    return traced


def exporter_name(kind: str) -> str:
    return f"{PYTORCH} ({kind})"
