"""Exports a PyTorch module: through dynamo where that works, else through TorchScript."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch

from onnx_amp.errors import InputError, near_names
from onnx_amp.exporters import provenance, tidy
from onnx_amp.exporters.captured import (
    BATCH,
    Captured,
    DynamicAxes,
    Feeds,
    Probe,
    axis_sizes,
    other_sizes,
    renamed,
    resized,
)
from onnx_amp.exporters.quiet import VERBOSE, blamed_on_input, cause, silenced, step
from onnx_amp.exporters.torch_eval import differences_from_eval, eval_copy, plain_fp32, unwrapped
from onnx_amp.exporters.torch_flat import FlatModule, Head, as_call, tensors_of
from onnx_amp.exporters.torch_original import PYTORCH, TorchOriginal
from onnx_amp.exporters.torch_reads import large_batch_probes
from onnx_amp.files import scratch_folder
from onnx_amp.graph.dtypes import LOW_DTYPES
from onnx_amp.options.declared import ExportOptions


def flattened(module: Any, example: Any, options: ExportOptions, head: Head | None = None) -> FlatModule:
    """Returns an FP32 eval copy of the module, with the graph's signature."""
    module = unwrapped(module)
    with plain_fp32(), silenced(), blamed_on_input(f"Cannot copy {type(module).__name__} for export"):
        return FlatModule(eval_copy(module), as_call(example), options.input_names, head)


def original_of(module: Any, example: Any, options: ExportOptions, head: Head | None = None) -> TorchOriginal:
    """Returns what `trace_module` would hold its graph to, without the cost of a trace."""
    flat = flattened(module, example, options, head)
    return TorchOriginal(flat, flat.example)


def trace_module(
    module: Any, example: Any, options: ExportOptions, head: Head | None = None, others: Sequence[Feeds] = ()
) -> Captured:
    """`others` are further inputs, by the graph's names, to check the export on."""
    notes = differences_from_eval(unwrapped(module))
    flat = flattened(module, example, options, head)
    with plain_fp32():
        with step("Running the model in PyTorch"):
            outputs = output_names(flat, options)
            axes = _dynamic_axes(flat, options.dynamic_axes, notes)
            probes = probes_of(flat.probe, flat.example, axes) + large_batch_probes(flat, axes)
            with blamed_on_input("The model fails on its processor's own output"):
                probes += [flat.probe(feeds) for feeds in others]
        traced = _first_that_works(flat, outputs, axes, options)
    traced.probes, traced.notes = probes, notes + traced.notes
    provenance.record_classes(traced.model, flat.inner)
    return finished(traced)


def finished(traced: Captured) -> Captured:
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


def probes_of(run: Callable[[Feeds], Probe], example: Feeds, axes: DynamicAxes) -> list[Probe]:
    """At the example's shape, at another that PyTorch accepts, and at a batch of one (squeeze's trap)."""
    sizes = axis_sizes(example, axes)
    probes = [run(example)]
    for other in other_sizes(sizes):
        with suppress(Exception):
            probes.append(run(resized(example, axes, other)))
            break
    if sizes.get(BATCH, 1) != 1:
        with suppress(Exception):
            probes.append(run(resized(example, axes, {BATCH: 1})))
    return probes


def output_names(flat: FlatModule, options: ExportOptions) -> list[str]:
    with blamed_on_input("The model fails on its example inputs, in eval mode and FP32"):
        own = list(flat.named_outputs(tensors_of(flat.example)))
    if not own:
        raise InputError("The model returns no tensor, nor a tuple, list, dict or dataclass of them.")
    own = [f"{name}_out" if name in flat.example else name for name in own]
    names = renamed("output", own, options.output_names)
    if shared := [name for name in names if name in flat.example]:
        raise InputError(f"'{shared[0]}' names both an input and an output.")
    return names


def _dynamic_axes(flat: FlatModule, chosen: DynamicAxes | None, notes: list[str]) -> DynamicAxes:
    if chosen is not None:
        return _checked_axes(chosen, flat.example)
    leading = {name: array.shape[0] for name, array in flat.example.items() if array.ndim}
    batch = next(iter(leading.values()), 0)
    axes = {name: {0: BATCH} for name, size in leading.items() if size == batch}
    try:
        flat.probe(resized(flat.example, axes, {BATCH: batch + 1}))
    except Exception as error:
        notes.append(f"Shapes are fixed, since the model fails on a batch of {batch + 1}. {cause(error)}")
        return {}
    return axes


def _checked_axes(chosen: DynamicAxes, example: Feeds) -> DynamicAxes:
    axes: DynamicAxes = {}
    sizes: dict[str, int] = {}
    for name, named in chosen.items():
        if name not in example:
            known = f"The inputs are {', '.join(example)}.{near_names(name, example)}"
            raise InputError(f"The dynamic axes name '{name}', which is not an input. {known}")
        shape = example[name].shape
        for index, axis in named.items():
            if not -len(shape) <= index < len(shape):
                raise InputError(f"Input '{name}' has {len(shape)} axes, so axis {index} cannot be dynamic.")
            if sizes.setdefault(axis, shape[index]) != shape[index]:
                raise InputError(f"Axis '{axis}' is both {sizes[axis]} and {shape[index]} in the examples.")
            axes.setdefault(name, {})[index % len(shape)] = axis
    return axes


def _first_that_works(flat: FlatModule, outputs: list[str], axes: DynamicAxes, options: ExportOptions) -> Captured:
    # Tracing takes a size of 1 for a constant, and broadcasts accordingly.
    ones = [axis for axis, size in axis_sizes(flat.example, axes).items() if size == 1]
    feeds = resized(flat.example, axes, dict.fromkeys(ones, 2))
    failures = []
    for kind, export in (("dynamo", export_with_dynamo), ("TorchScript", _torchscript)):
        if options.exporter in ("auto", kind.lower()):
            with step(f"Exporting with {kind}"):
                try:
                    model, notes = export(flat, feeds, outputs, axes, options.opset)
                except Exception as error:
                    failures.append(f"The {kind} exporter failed with {cause(error)}")
                    continue
            fallback = [f"Fell back to the {kind} exporter. {failure}" for failure in failures]
            return Captured(model, exporter_name(kind), [], fallback + notes, original=TorchOriginal(flat, feeds))
    raise InputError(f"Cannot export the model. {' '.join(failures)} Set {VERBOSE}=1 for the full errors.")


def export_with_dynamo(
    flat: FlatModule, feeds: Feeds, outputs: list[str], axes: DynamicAxes, opset: int
) -> tuple[ir.Model, list[str]]:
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


def _torchscript(
    flat: FlatModule, feeds: Feeds, outputs: list[str], axes: DynamicAxes, opset: int
) -> tuple[ir.Model, list[str]]:
    tensors = tensors_of(feeds)
    with provenance.recorded_scopes(flat) as scopes:
        flat(*tensors_of(feeds))
    # A scripted module is a graph already, and cannot be traced from inside a wrapper.
    scripted = isinstance(flat.inner, torch.jit.ScriptModule)
    module, (arguments, keywords) = (flat.inner, flat.call(tensors)) if scripted else (flat, (tensors, {}))
    # A folder, because past 2 GB this exporter writes one file a weight beside the model.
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
            do_constant_folding=False,  # it would fold BatchNorm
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
