"""From a framework's model to one checked FP32 eval graph."""

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnx_ir as ir

from onnx_amp import progress
from onnx_amp.errors import InputError
from onnx_amp.exporters import tidy
from onnx_amp.exporters.quiet import step
from onnx_amp.exporters.result import Export
from onnx_amp.exporters.sources import ModuleSource, OnnxSource, ScriptSource, Source, TransformersSource
from onnx_amp.files import StrPath
from onnx_amp.graph.batchnorms import batchnorms
from onnx_amp.graph.interface import input_specs, output_specs
from onnx_amp.graph.load import load
from onnx_amp.graph.save import save, with_data
from onnx_amp.operations.export_samples import UserSamples
from onnx_amp.operations.export_whole import export_whole, first_with_logits, refuse_strays, whole_export_files
from onnx_amp.operations.guard import protect, source_files
from onnx_amp.operations.recipe import find_recipe
from onnx_amp.operations.recipe_inputs import RecipeInputs
from onnx_amp.options.declared import DataOption, ExportOptions
from onnx_amp.options.scripts import forget_imports, working_folder_kept
from onnx_amp.reports.report import FileEntry, Report
from onnx_amp.samples.sample import Data
from onnx_amp.samples.sources import require_data
from onnx_amp.validation.export_check import check_export


@dataclass(frozen=True)
class ExportResult:
    model: ir.Model
    """This is the graph.

    For a whole generator, it is the one that gives the first logits: model.onnx or decoder_model.onnx.
    """
    report: Report
    graphs: dict[str, ir.Model] = field(default_factory=dict)
    """These are all of a whole generator's graphs, by file name. Any other export has none."""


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
    exporter: str | None = None,
    task: str | None = None,
    whole: bool | None = None,
    revision: str | None = None,
    trust_remote_code: bool | None = None,
    weights: str | None = None,
    data: Data | None = None,
) -> ExportResult:
    """Exports an eval graph in FP32, checks it against the framework, and writes it to `output` if that is given.

    `source` is a `torch.nn.Module` (which is left as it was), an `ExportedProgram`, a recipe, `hf:REPO`,
    `timm:NAME`, `file.py:function`, a `.pt2` file, or a transformers or Paddle folder. `example_inputs` is
    a tensor, a tuple of positional arguments, or a dict of keyword arguments. The first axis is dynamic
    unless `dynamic_axes` says otherwise. An option left as None takes the recipe's value, or the default.

    With `data`, the graph is also checked against the framework on each of those samples.
    With `whole`, a transformers generator is exported with its cache, and `output` is a folder.
    """
    options = ExportOptions.among(locals())
    if isinstance(example_inputs, str | os.PathLike):
        raise InputError(f"The second argument is the example inputs; pass output={str(example_inputs)!r}.")
    require_data(data)
    forget_imports()
    if isinstance(source, str | os.PathLike):
        recipe = find_recipe(source)
        protect(DataOption(data=data), reads=source_files(source), writes=export_files(source, options, output))
        options = recipe.content.export.updated(**options.given)
        label, found = recipe.content.source, _with_example(recipe.source(options), example_inputs)
        inputs = RecipeInputs(recipe, found)
    else:
        protect(DataOption(data=data), writes=with_data(output))
        label, found, inputs = type(source).__name__, ModuleSource(source, example_inputs), None
    if data is not None and isinstance(found, OnnxSource):
        raise InputError(
            f"--data checks an export against its framework, and {label} is ONNX already. "
            "Leave out --data here, and give it to convert."
        )
    samples = None if data is None else UserSamples(data, inputs)
    graphs: dict[str, ir.Model] = {}
    if options.whole and isinstance(found, TransformersSource):
        refuse_strays(found, output)
        graphs, record = export_whole(found, label, options, output, samples)
        model = first_with_logits(graphs)
    else:
        model, record = export_source(found, label, options, output, samples)
    files = {"model": FileEntry(path=record.path, size=record.size)} if output is not None else {}
    name = os.fspath(source) if isinstance(source, str | os.PathLike) else label
    report = Report(command="export", model=name, export=record, checks=record.checks, files=files)
    return ExportResult(model, report, graphs)


def export_files(source: StrPath, options: ExportOptions, output: StrPath | None) -> list[Path]:
    """Returns what exporting `source` to `output` may write, for the guard."""
    recipe = find_recipe(source)
    options = recipe.content.export.updated(**options.given)
    if output is None or not options.whole:
        return with_data(output)
    found = recipe.source(options)
    found.check(options)
    return whole_export_files(found, output) if isinstance(found, TransformersSource) else []


def export_source(
    source: Source, label: str, options: ExportOptions, output: StrPath | None, samples: UserSamples | None = None
) -> tuple[ir.Model, Export]:
    """Returns the exported graph, as `ExportResult.model` has it, and its record.

    With `options.whole`, `output` is a folder.
    """
    if options.whole and isinstance(source, TransformersSource):
        graphs, record = export_whole(source, label, options, output, samples)
        return first_with_logits(graphs), record
    source.check(options)
    with working_folder_kept(), ExitStack() as stack:
        with working_folder_kept():  # The samples are opened while the source's own code is still loaded.
            traced = stack.enter_context(source.trace(options))
        model = traced.model
        unfolded = len(batchnorms(model))
        if options.fold_batchnorm:
            with step("Folding BatchNorm"):
                tidy.fold_batchnorms_in_fp32(model)
        checks = check_export(traced) if traced.original else []
        if samples and traced.original:
            checks.append(samples.check(model, traced.original))
    size = 0
    if output is None:
        _own_weights(model)
    else:
        with progress.task(f"Writing {output}"):
            size = save(model, output)
        model = load(output)
    left = len(batchnorms(model))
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
        left_out=traced.left_out,
        batchnorms=left,
        folded_batchnorms=unfolded - left,
        checks=checks,
        notes=traced.notes,
    )


def _with_example(source: Source, example: Any) -> Source:
    if example is None:
        return source
    if not isinstance(source, ScriptSource):
        raise InputError(f"Example inputs do not apply to {source.kind}.")
    return ScriptSource(source.script, example)


def _own_weights(model: ir.Model) -> None:
    """Copies the weights, which are views of the module's and would follow it if training went on."""
    for value in model.graph.initializers.values():
        if value.const_value is not None:
            value.const_value = ir.Tensor(value.const_value.numpy().copy(), value.dtype, name=value.name)
