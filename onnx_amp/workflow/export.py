"""From a framework's model to one checked FP32 eval graph."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx_ir as ir
from pydantic import ValidationError

from onnx_amp import progress
from onnx_amp.errors import InputError
from onnx_amp.exporters import tidy
from onnx_amp.exporters.options import Exporter, ExportOptions
from onnx_amp.exporters.quiet import step
from onnx_amp.exporters.result import Export
from onnx_amp.exporters.sources import ModuleSource, OnnxSource, ScriptSource, Source
from onnx_amp.files import StrPath, same_file
from onnx_amp.graph.interface import input_specs, output_specs
from onnx_amp.graph.load import load
from onnx_amp.graph.save import data_path, save
from onnx_amp.reports.report import FileEntry, Report
from onnx_amp.workflow.export_check import check_export
from onnx_amp.workflow.recipe_file import find_recipe


@dataclass(frozen=True)
class ExportResult:
    model: ir.Model
    report: Report


def export(
    source: Any,
    example_inputs: Any = None,
    output: StrPath | None = None,
    *,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    dynamic_axes: Mapping[str, Mapping[int, str]] | None = None,
    opset: int | None = None,
    fold_batchnorm: bool | None = None,
    exporter: Exporter | None = None,
    task: str | None = None,
    revision: str | None = None,
    trust_remote_code: bool | None = None,
    weights: str | None = None,
) -> ExportResult:
    """Export an eval graph in FP32, check it against the framework, and write it to `output` if given.

    `source` is a `torch.nn.Module` (which is left as it was), an `ExportedProgram`, a recipe, `hf:REPO`,
    `timm:NAME`, `file.py:function`, a `.pt2` file, or a transformers or Paddle folder. `example_inputs` is
    a tensor, a tuple of positional arguments, or a dict of keyword arguments. The first axis is dynamic
    unless `dynamic_axes` says otherwise. An option left as None takes the recipe's value, or the default.
    """
    chosen = {
        "input_names": input_names,
        "output_names": output_names,
        "dynamic_axes": dynamic_axes,
        "opset": opset,
        "fold_batchnorm": fold_batchnorm,
        "exporter": exporter,
        "task": task,
        "revision": revision,
        "trust_remote_code": trust_remote_code,
        "weights": weights,
    }
    if isinstance(example_inputs, str | os.PathLike):
        raise InputError(f"The second argument is the example inputs; pass output={str(example_inputs)!r}.")
    if isinstance(source, str | os.PathLike):
        recipe = find_recipe(source)
        options = _options(recipe.content.export, chosen)
        label, found = recipe.content.source, _with_example(recipe.source(options), example_inputs)
    else:
        options = _options(ExportOptions(), chosen)
        label, found = type(source).__name__, ModuleSource(source, example_inputs)
    model, record = export_source(found, label, options, output)
    files = {"model": FileEntry(path=record.path, size=record.size)} if output is not None else {}
    name = os.fspath(source) if isinstance(source, str | os.PathLike) else label
    return ExportResult(model, Report(command="export", model=name, export=record, checks=record.checks, files=files))


def export_source(
    source: Source, label: str, options: ExportOptions, output: StrPath | None
) -> tuple[ir.Model, Export]:
    source.check(options)
    if output is not None:
        _check_destination(Path(output), source)
    traced = source.trace(options)
    model = traced.model
    unfolded = len(tidy.batchnorms(model))
    if options.fold_batchnorm:
        with step("Folding BatchNorm"):
            tidy.fold_batchnorms(model)
    checks = [] if isinstance(source, OnnxSource) else check_export(traced)
    size = 0
    if output is None:
        _own_weights(model)
    else:
        with progress.task(f"Writing {output}"):
            size = save(model, output)
        model = load(output)
    left = len(tidy.batchnorms(model))
    return model, Export(
        source=label,
        exporter=traced.exporter,
        path="" if output is None else os.fspath(output),
        size=size,
        opset=model.opset_imports.get("", 0),
        inputs=[str(spec) for spec in input_specs(model)],
        outputs=[str(spec) for spec in output_specs(model)],
        task=traced.task,
        revision=traced.revision,
        batchnorms=left,
        folded_batchnorms=unfolded - left,
        checks=checks,
        notes=traced.notes,
    )


def _options(base: ExportOptions, chosen: Mapping[str, Any]) -> ExportOptions:
    given = {name: value for name, value in chosen.items() if value is not None}
    try:
        return ExportOptions.model_validate(base.model_dump() | given)
    except ValidationError as error:
        mistake = error.errors()[0]
        raise InputError(f"Option '{mistake['loc'][0]}': {mistake['msg']}; got {mistake['input']!r}.") from error


def _with_example(source: Source, example: Any) -> Source:
    if example is None:
        return source
    if not isinstance(source, ScriptSource):
        raise InputError(f"Example inputs do not apply to {source.kind}.")
    return ScriptSource(source.path, source.function, example)


def _check_destination(output: Path, source: Source) -> None:
    """Before the export, which may take minutes."""
    if output.is_dir():
        raise InputError(f"Cannot write {output}: it is a folder. Name a file, such as {output / 'model.onnx'}.")
    for path in source.files():
        if same_file(path, output) or same_file(path, data_path(output)):
            raise InputError(f"Writing {output} would overwrite the source, {path}.")


def _own_weights(model: ir.Model) -> None:
    """Exported weights are views of the module's, and would follow it if training went on."""
    for value in model.graph.initializers.values():
        if value.const_value is not None:
            value.const_value = ir.Tensor(value.const_value.numpy().copy(), value.dtype, name=value.name)
