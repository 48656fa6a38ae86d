"""Exports a PyTorch module: through dynamo where that works, else through TorchScript."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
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
    at_sizes,
    axis_sizes,
    other_sizes,
    renamed,
)
from onnx_amp.exporters.quiet import VERBOSE, blamed_on_input, cause, silenced, step
from onnx_amp.exporters.torch_eval import differences_from_eval, eval_copy, plain_fp32, unwrapped
from onnx_amp.exporters.torch_flat import FlatModule, Head, as_call, tensors_of
from onnx_amp.exporters.torch_original import PYTORCH, TorchOriginal
from onnx_amp.exporters.torch_reads import large_batch_probes
from onnx_amp.exporters.torch_sizes import sizes_kept_symbolic
from onnx_amp.files import scratch_folder
from onnx_amp.graph.dtypes import LOW_DTYPES
from onnx_amp.graph.metadata import About
from onnx_amp.options.declared import ExportOptions


@dataclass(frozen=True)
class TorchModel:
    """A module and how it is called. It can be traced, or only run to check an earlier export."""

    module: Any
    example: Any
    options: ExportOptions
    head: Head | None = None
    others: Sequence[Feeds] = ()
    """The export is checked on these inputs too, which go by the graph's names."""
    keeps_sizes_symbolic: bool = False
    about: About | None = None
    # The export's record takes the rest as they are.
    task: str | None = None
    revision: str | None = None
    left_out: str | None = None
    notes: Sequence[str] = ()

    def original(self) -> TorchOriginal:
        """Returns what `trace` would hold its graph to, without the cost of a trace."""
        module = unwrapped(self.module)
        with plain_fp32(), silenced(), blamed_on_input(f"Cannot copy {type(module).__name__} for export"):
            flat = FlatModule(eval_copy(module), as_call(self.example), self.options.input_names, self.head)
        return TorchOriginal(flat, flat.example)

    def trace(self) -> Captured:
        notes = [*self.notes, *differences_from_eval(unwrapped(self.module))]
        flat = self.original().flat
        with plain_fp32(), sizes_kept_symbolic(flat.inner) if self.keeps_sizes_symbolic else nullcontext():
            with step("Running the model in PyTorch"):
                outputs = output_names(flat, self.options)
                axes = _dynamic_axes(flat, self.options.dynamic_axes, notes)
                probes = probes_of(flat.probe, flat.example, axes) + large_batch_probes(flat, axes)
                with blamed_on_input("The model fails on its processor's own output"):
                    probes += [flat.probe(feeds) for feeds in self.others]
            # Tracing takes a size of 1 for a constant, and broadcasts accordingly.
            ones = [axis for axis, size in axis_sizes(flat.example, axes).items() if size == 1]
            feeds = at_sizes(flat.example, axes, dict.fromkeys(ones, 2))
            model, exporter = _first_that_works(flat, feeds, outputs, axes, self.options, notes)
        provenance.record_classes(model, flat.inner)
        original = TorchOriginal(flat, feeds)
        traced = finished(Captured(model, exporter, probes, notes, self.task, self.revision, self.left_out, original))
        if self.about:
            self.about.write_to(model)
        return traced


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
    """Runs at the example's shape, at another that PyTorch accepts, and at a batch of one, which `squeeze` drops."""
    sizes = axis_sizes(example, axes)
    probes = [run(example)]
    for other in other_sizes(sizes):
        with suppress(Exception):
            probes.append(run(at_sizes(example, axes, other)))
            break
    if sizes.get(BATCH, 1) != 1:
        with suppress(Exception):
            probes.append(run(at_sizes(example, axes, {BATCH: 1})))
    return probes


def output_names(flat: FlatModule, options: ExportOptions) -> list[str]:
    with blamed_on_input("The model fails on its example inputs, in eval mode and FP32"):
        own = list(flat.named_outputs(tensors_of(flat.example)))
    if not own:
        raise InputError("The model returns no tensor, nor a tuple, list, dict or dataclass of them.")
    own = [f"{name}_out" if name in flat.example else name for name in own]
    names = renamed("output", own, options.output_names)
    if shared := [name for name in names if name in flat.example]:
        raise InputError(
            f"'{shared[0]}' names both an input and an output. Rename one with --input-names or --output-names."
        )
    return names


def _dynamic_axes(flat: FlatModule, chosen: DynamicAxes | None, notes: list[str]) -> DynamicAxes:
    if chosen is not None:
        return _checked_axes(chosen, flat.example)
    leading = {name: array.shape[0] for name, array in flat.example.items() if array.ndim}
    batch = next(iter(leading.values()), 0)
    axes = {name: {0: BATCH} for name, size in leading.items() if size == batch}
    try:
        flat.probe(at_sizes(flat.example, axes, {BATCH: batch + 1}))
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
                raise InputError(
                    f"Axis '{axis}' is both {sizes[axis]} and {shape[index]} in the examples. "
                    "Give axes of different sizes different names in --dynamic."
                )
            axes.setdefault(name, {})[index % len(shape)] = axis
    return axes


def _first_that_works(
    flat: FlatModule, feeds: Feeds, outputs: list[str], axes: DynamicAxes, options: ExportOptions, notes: list[str]
) -> tuple[ir.Model, str]:
    """Returns the graph and the name of the exporter that made it, and adds to the `notes`."""
    failures = []
    for kind, export in (("dynamo", export_with_dynamo), ("TorchScript", _torchscript)):
        if options.exporter in ("auto", kind.lower()):
            with step(f"Exporting with {kind}"):
                try:
                    model, remarks = export(flat, feeds, outputs, axes, options.opset)
                except Exception as error:
                    failures.append(f"The {kind} exporter failed with {cause(error)}")
                    continue
            notes += [f"Fell back to the {kind} exporter. {failure}" for failure in failures] + remarks
            return model, exporter_name(kind)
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
