"""`validate`: any mixed ONNX model or engine, or a folder of them, against the FP32 model."""

import itertools
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from onnx_amp.checks import Check, Status
from onnx_amp.errors import InputError
from onnx_amp.graph.check import new_faults
from onnx_amp.graph.cost import count_macs
from onnx_amp.graph.eight_bit import eight_bit_in
from onnx_amp.graph.folder import is_folder, open_folder
from onnx_amp.graph.interface import input_specs, output_specs
from onnx_amp.graph.load import ModelSource, describe
from onnx_amp.graph.prepare import Prepared, prepare
from onnx_amp.graph.summary import Summary, low_precision_of, share_check, summarize
from onnx_amp.metrics import Budget, Metric
from onnx_amp.options.choices import Precision, PrecisionName, Runtime
from onnx_amp.options.declared import ValidateOptions
from onnx_amp.options.shapes import Shapes
from onnx_amp.options.values import State
from onnx_amp.reports.report import FileEntry, Report, announce, source_entries
from onnx_amp.runtimes.tensorrt.manifest import engine_precision, is_engine, read_manifest
from onnx_amp.runtimes.tensorrt.profile import ShapeRequest
from onnx_amp.samples import Data
from onnx_amp.text import qualified
from onnx_amp.validation.baseline import judge_baseline
from onnx_amp.validation.evidence import narrowings
from onnx_amp.validation.judge import Judge
from onnx_amp.validation.largest import Built
from onnx_amp.validation.runners import choose_runtime
from onnx_amp.validation.subject import Subject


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
    """A missed budget is no error: read `report.passed`. Keywords mirror the CLI's flags.

    When `candidate` is an engine, `model` is the ONNX model that it was built from. It gives the 16-bit share
    and the emulator's prediction.
    """
    options = ValidateOptions.among(locals())
    asked, label = options.runtime, describe(candidate)
    candidates = _graphs_of(candidate, reference)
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
    subject = Subject(reference, options)
    mixed = {} if graph is None else {name: prepare(each) for name, each in _graphs_of(graph, reference).items()}
    chosen = choose_runtime(
        Runtime.TENSORRT if engines else asked, require_gpu=options.require_gpu, target=options.target
    )

    report = Report(command="validate", model=label, files=source_entries("source", reference, subject.graphs))
    precision = engine_precision(engines[0]) if engines else None
    if engines:
        report.files["engine"] = FileEntry(path=label, size=sum(engine.stat().st_size for engine in engines))
    if graph is not None:
        report.files |= source_entries("model", graph, mixed)
        precision = _examine(subject, mixed, describe(graph), report)
    if any(low_precision_of(source.model) is not Precision.FP32 for source in subject.graphs.values()):
        report.warnings.append(f"The reference, {subject.label}, has 16-bit tensors itself. It was widened to FP32.")

    aimed_at = next(filter(None, (eight_bit_in(each.model) for each in mixed.values())), precision or Precision.FP16)
    if any(eight_bit_in(source.model) for source in subject.graphs.values()):  # so its 8 bits add no error
        precision = Precision.FP16 if isinstance(precision, PrecisionName) else precision
    else:
        precision = aimed_at
    budget = Budget.parse(
        precision or Precision.FP16, max_drift=options.max_drift, metric=options.metric, stress=options.stress
    )
    models = {name: source.model for name, source in subject.graphs.items()}
    manifests = {name: read_manifest(each) for name, each in candidates.items() if is_engine(each)}
    built = Built(ShapeRequest.of(options), {name: each.profiles for name, each in manifests.items() if each})
    answers = subject.answers(models, subject.samples(data), options.task, built, for_engine=bool(engines))
    if mixed:
        macs = {name: _macs(subject.graphs[name], each, answers.ranges[name].shapes) for name, each in mixed.items()}
        report.summary = Summary.joined(
            [summarize(each.model, macs[name], options.target) for name, each in mixed.items()]
        )
        if options.min_share is not None:
            report.checks.append(share_check(report.summary, options.min_share, aimed_at))
    judge = Judge(answers, chosen, budget, options.target)
    report.validation = judge(mixed if mixed and chosen is Runtime.EMULATED else candidates)
    report.checks += report.validation.checks
    report.warnings += report.validation.warnings
    if chosen is not Runtime.EMULATED and mixed:
        report.prediction = replace(judge, runtime=Runtime.EMULATED)(mixed)
    if options.baseline:
        report.baseline, report.baseline_summary, report.baseline_error = judge_baseline(
            subject, answers, chosen, budget
        )
    announce(report)
    return report


def _graphs_of(candidate: ModelSource, reference: ModelSource) -> dict[str, ModelSource]:
    """By the names of the reference's graphs. A folder holds each one's model, or else its engine."""
    if is_folder(candidate) != is_folder(reference):
        raise InputError(f"{describe(reference)} and {describe(candidate)} must both be folders, or neither.")
    if not is_folder(reference):
        return {"": candidate}
    found: dict[str, ModelSource] = {}
    for name in open_folder(str(reference)).graphs:
        model = Path(str(candidate), name)
        if not (present := list(filter(os.path.isfile, (model, model.with_suffix(".engine"))))):
            raise InputError(
                f"{candidate} has no {name}, which {reference} has. They are not two versions of one model."
            )
        found[name] = present[0]
    return found


def _examine(subject: Subject, mixed: Mapping[str, Prepared], label: str, report: Report) -> Precision:
    """What shows without running the candidate. Returns its 16-bit type."""
    for name, graph in mixed.items():
        source = subject.graphs[name]
        require_same_inputs(source, graph, graph.label)
        report.warnings += narrowings(input_specs(source.model), input_specs(graph.model))
        if faults := new_faults(graph.original_faults, source.original_faults):
            # Emulation widens every type, so it would run a model whose types no runtime accepts.
            detail = f"ONNX's full check: {qualified(name, min(faults))}"
            report.checks.append(Check(name="validity", status=Status.FAILED, detail=detail))
    given, taken = (
        [spec for graph in mixed.values() for spec in specs(graph.model)] for specs in (output_specs, input_specs)
    )
    for output, spec in itertools.product(given, taken) if subject.links.pairs else ():
        if output.dtype != spec.dtype and (output.name, spec.name) in subject.links.pairs:
            report.warnings.append(f"{output} is fed to {spec}, so whoever runs the model must convert it.")
            break
    lows = [low for graph in mixed.values() if (low := low_precision_of(graph.model)) is not Precision.FP32]
    if not lows and not any(eight_bit_in(graph.model) for graph in mixed.values()):
        report.warnings.append(f"{label} has no 16-bit tensors. --min-share makes that a failure.")
    return lows[0] if lows else Precision.FP32


def _macs(source: Prepared, mixed: Prepared, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, int]:
    """At the samples' shapes, as `convert` counts them, if the candidate still has the reference's products."""
    measured = count_macs(source, shapes)
    nominal = count_macs(mixed)
    return measured if nominal.keys() == measured.keys() else nominal


def require_same_inputs(reference: Prepared, candidate: Prepared, label: str) -> None:
    wanted, found = (
        [spec for spec in input_specs(each.model) if not spec.has_default] for each in (reference, candidate)
    )
    if {spec.name for spec in wanted} != {spec.name for spec in found}:
        raise InputError(
            f"{label} takes {', '.join(map(str, found))}, and the reference takes {', '.join(map(str, wanted))}. "
            "They are not two versions of one model."
        )
