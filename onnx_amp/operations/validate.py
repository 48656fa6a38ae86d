"""`validate`: any mixed ONNX model or engine, or a folder of them, against the FP32 model."""

import itertools
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from onnx_amp.checks import Check, Status
from onnx_amp.errors import InputError
from onnx_amp.execution.drivers import choose_driver
from onnx_amp.execution.emulator import Emulator
from onnx_amp.execution.runners import choose_runner
from onnx_amp.formats.scheme import SCHEMES, Scheme
from onnx_amp.graph.check import new_faults
from onnx_amp.graph.cost import count_macs
from onnx_amp.graph.eight_bit import eight_bit_in
from onnx_amp.graph.interface import input_specs, output_specs
from onnx_amp.graph.links import Links
from onnx_amp.graph.load import ModelSource, describe
from onnx_amp.graph.model import Model
from onnx_amp.graph.packed import quantised_in
from onnx_amp.graph.prepare import Prepared
from onnx_amp.graph.summary import Summary, low_precision_of, share_check, summarize
from onnx_amp.metrics.budget import Budget
from onnx_amp.metrics.specs import Metric
from onnx_amp.options.choices import Precision, PrecisionName, Runtime
from onnx_amp.options.declared import ValidateOptions
from onnx_amp.options.shapes import Shapes
from onnx_amp.options.values import State
from onnx_amp.reports.report import FileEntry, Report, issue_warnings, model_entries
from onnx_amp.runtimes.tensorrt.manifest import engine_precision, is_engine, read_manifest
from onnx_amp.runtimes.tensorrt.profile import ShapeRequest
from onnx_amp.samples.sample import Data
from onnx_amp.text import qualified
from onnx_amp.validation.baseline import judge_baseline
from onnx_amp.validation.evidence import narrowed_input_warnings
from onnx_amp.validation.judge import Judge
from onnx_amp.validation.largest import BuiltShapes
from onnx_amp.validation.recording import record_reference, samples_for
from onnx_amp.validation.reference import ReferenceSettings


def validate(
    reference: ModelSource,
    candidate: ModelSource,
    data: Data,
    *,
    runtime: str | None = None,
    max_drift: float | None = None,
    metric: Metric | Sequence[Metric] | None = None,
    min_share: float | None = None,
    stress: bool | None = None,
    task: str | None = None,
    state: State = None,
    max_new_tokens: int | None = None,
    require_gpu: bool | None = None,
    target: str | None = None,
    baseline: bool | None = None,
    shapes: Shapes | None = None,
    min_shapes: Shapes | None = None,
    opt_shapes: Shapes | None = None,
    max_shapes: Shapes | None = None,
    profiles: str | Iterable[str] = (),
    model: ModelSource | None = None,
) -> Report:
    """Measures `candidate` against `reference`.

    A missed budget is no error, so read `report.passed`. Keywords mirror the flags.

    When `candidate` is an engine, `model` is the ONNX model that it was built from. It gives the 16-bit share
    and the emulator's prediction.
    """
    options = ValidateOptions.among(locals())
    asked, label = options.runtime, describe(candidate)
    source = Model.at(reference)
    candidates = source.counterpart(candidate).graphs
    engines = [Path(each) for each in candidates.values() if is_engine(each)]
    if missing := next((engine for engine in engines if not os.path.isfile(engine)), None):
        raise InputError(f"Cannot read {missing}: there is no such file.")
    if engines and asked not in (Runtime.AUTO, Runtime.TENSORRT):
        raise InputError(
            f"{engines[0]} is a TensorRT engine, which the {asked} runtime cannot run. Give its ONNX model."
        )
    graph = model if engines else candidate
    if graph is None and options.min_share is not None:
        raise InputError("--min-share is read from an ONNX model: give the engine's with --model.")
    models = source.prepared_graphs
    driver = choose_driver(source, models, options.state)
    converted = None if graph is None else source.counterpart(graph)
    mixed = converted.prepared if converted else {}
    runner = choose_runner(
        Runtime.TENSORRT if engines else asked, require_gpu=options.require_gpu, target=options.target
    )

    report = Report(command="validate", model=label, files=model_entries(source=source))
    precision = engine_precision(engines[0]) if engines else None
    if engines:
        report.files["engine"] = FileEntry(path=label, size=sum(engine.stat().st_size for engine in engines))
    if converted:
        report.files |= model_entries(model=converted)
        precision = _examine(source, converted, driver.links, report)
    if any(low_precision_of(each) is not Precision.FP32 for each in models.values()):
        report.warnings.append(
            f"The reference, {source.label}, has 16-bit tensors itself. It was widened to FP32. "
            "If you have the FP32 original, give that first."
        )

    aimed_at = next(filter(None, (quantised_in(each.model) for each in mixed.values())), precision or Precision.FP16)
    scheme_in = eight_bit_in if any(eight_bit_in(each.model) for each in mixed.values()) else quantised_in
    if any(scheme_in(each) is aimed_at for each in models.values()):  # Then the candidate's few bits add no error.
        precision = Precision.FP16 if isinstance(precision, PrecisionName) else precision
    else:
        precision = aimed_at
    budget = Budget.parse(
        precision or Precision.FP16, max_drift=options.max_drift, metric=options.metric, stress=options.stress
    )
    manifests = {name: read_manifest(each) for name, each in candidates.items() if is_engine(each)}
    built = BuiltShapes(ShapeRequest.of(options), {name: each.profiles for name, each in manifests.items() if each})
    settings = ReferenceSettings(built, options.task, options.max_new_tokens, is_for_an_engine=bool(engines))
    outputs = record_reference(driver, models, samples_for(driver, data), settings)
    if mixed:
        macs = {name: _macs(source.prepared[name], each, outputs.ranges[name].shapes) for name, each in mixed.items()}
        report.summary = Summary.joined(
            [summarize(each.model, macs[name], options.target) for name, each in mixed.items()]
        )
        if options.min_share is not None:
            report.checks.append(share_check(report.summary, options.min_share, _scheme_in(report.summary, models)))
    judge = Judge(outputs, runner, budget, options.target.may_sum_in_fp16)
    report.validation = judge(mixed if mixed and runner.is_emulated else candidates)
    report.checks += report.validation.checks
    report.warnings += report.validation.warnings
    if mixed and not runner.is_emulated:
        report.prediction = replace(judge, runner=Emulator)(mixed)
    if options.baseline:
        report.baseline, report.baseline_summary, report.baseline_error = judge_baseline(judge)
    issue_warnings(report)
    return report


def _examine(reference: Model, candidate: Model, links: Links, report: Report) -> Precision:
    """Reports what shows without running the candidate, and returns its 16-bit type."""
    mixed = candidate.prepared
    for name, graph in mixed.items():
        source = reference.prepared[name]
        require_same_inputs(source, graph)
        report.warnings += narrowed_input_warnings(input_specs(source.model), input_specs(graph.model))
        if faults := new_faults(graph.original_faults, source.original_faults):
            # Emulation widens every type, so it would run a model whose types no runtime accepts.
            detail = f"ONNX's full check: {qualified(name, min(faults))}"
            report.checks.append(Check(name="validity", status=Status.FAILED, detail=detail))
    given, taken = (
        [spec for graph in mixed.values() for spec in specs(graph.model)] for specs in (output_specs, input_specs)
    )
    for output, spec in itertools.product(given, taken) if links.pairs else ():
        if output.dtype != spec.dtype and (output.name, spec.name) in links.pairs:
            report.warnings.append(f"{output} is fed to {spec}, so whoever runs the model must convert it.")
            break
    lows = [low for graph in mixed.values() if (low := low_precision_of(graph.model)) is not Precision.FP32]
    if not lows and not any(eight_bit_in(graph.model) for graph in mixed.values()):
        report.warnings.append(f"{candidate.label} has no 16-bit tensors. --min-share makes that a failure.")
    return lows[0] if lows else Precision.FP32


def _scheme_in(summary: Summary, references: Mapping[str, ir.Model]) -> Scheme | None:
    """Returns the scheme that the candidate was converted to, if any. Packed weights may be the source's own."""
    if summary.eight_bit:
        return summary.eight_bit.scheme
    widths = [] if any(map(quantised_in, references.values())) else SCHEMES["int4"].widths
    return next((scheme for scheme in widths if scheme.bits in summary.packed_macs), None)


def _macs(source: Prepared, mixed: Prepared, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, int]:
    """Counts at the samples' shapes, as `convert` does, if the candidate still has the reference's products."""
    measured = count_macs(source, shapes)
    nominal = count_macs(mixed)
    return measured if nominal.keys() == measured.keys() else nominal


def require_same_inputs(reference: Prepared, candidate: Prepared) -> None:
    wanted, found = (
        [spec for spec in input_specs(each.model) if not spec.has_default] for each in (reference, candidate)
    )
    if {spec.name for spec in wanted} != {spec.name for spec in found}:
        raise InputError(
            f"{candidate.label} takes {', '.join(map(str, found))}, and the reference takes "
            f"{', '.join(map(str, wanted))}. They are not two versions of one model."
        )
