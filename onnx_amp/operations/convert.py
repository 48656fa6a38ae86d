"""`convert`, step by step: prepare, calibrate, plan, validate, repair, rewrite, check and write."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path

import onnx
import onnx_ir as ir

from onnx_amp import progress
from onnx_amp.analysis.proof import Proof
from onnx_amp.checks import Check, Status
from onnx_amp.errors import BudgetError, InputError
from onnx_amp.execution.drivers import choose_driver
from onnx_amp.execution.runners import choose_runner
from onnx_amp.files import StrPath, copy_file
from onnx_amp.formats.plan import Plan
from onnx_amp.graph.check import find_faults, new_faults
from onnx_amp.graph.dtypes import LOW_DTYPES
from onnx_amp.graph.layout import files_in, is_graph
from onnx_amp.graph.load import ModelSource
from onnx_amp.graph.maps import to_proto
from onnx_amp.graph.model import LONE, Model
from onnx_amp.graph.prepare import collector_paused
from onnx_amp.graph.ranges import Ranges
from onnx_amp.graph.save import save
from onnx_amp.graph.skeleton import Skeleton
from onnx_amp.graph.summary import Summary, share_check, summarize
from onnx_amp.graph.types import forget_inferred_types
from onnx_amp.graph.walk import all_values, name_of
from onnx_amp.metrics.specs import Metric
from onnx_amp.operations.convert_options import check_convert_options
from onnx_amp.operations.guard import protect
from onnx_amp.operations.model_folder import refuse_strays_in
from onnx_amp.options.choices import Precision, Target
from onnx_amp.options.declared import ConvertOptions
from onnx_amp.options.shapes import Shapes
from onnx_amp.options.tables import Options
from onnx_amp.options.values import InputRange, State
from onnx_amp.outputs.ledger import GRAPHS_LEDGER
from onnx_amp.outputs.publish import Publication
from onnx_amp.outputs.staging import final_path
from onnx_amp.planning.hazards import hazards
from onnx_amp.planning.unbuildable import unbuildable
from onnx_amp.reports.report import FileEntry, Report, issue_warnings, model_entries
from onnx_amp.rewrite.apply import apply_plan
from onnx_amp.samples.sample import Data
from onnx_amp.text import qualified, some
from onnx_amp.tuning.conversion import Conversion, entries_of_graph
from onnx_amp.tuning.findings import TensorPeak

Names = str | Iterable[str] | None


@dataclass
class ConvertResult:
    plan: Plan
    report: Report
    _content: Callable[[], onnx.ModelProto] = field(repr=False)

    @cached_property
    def model(self) -> onnx.ModelProto:
        """Returns the converted model with its weights. If it was written to a file, it is read on first use.

        A folder has several, so this raises InputError for one.
        """
        return self._content()


def convert(
    model: ModelSource,
    output: StrPath | None = None,
    *,
    precision: str | None = None,
    level: str | None = None,
    target: str | None = None,
    keep_ops: Names = None,
    keep_nodes: Names = None,
    lower_ops: Names = None,
    lower_nodes: Names = None,
    io: Names = None,
    accumulate: str | None = None,
    weights_only: bool | None = None,
    state: State = None,
    max_new_tokens: int | None = None,
    policy: StrPath | None = None,
    plan: Plan | StrPath | None = None,
    save_plan: StrPath | None = None,
    input_range: InputRange = None,
    data: Data | None = None,
    max_drift: float | None = None,
    metric: Metric | Sequence[Metric] | None = None,
    min_share: float | None = None,
    stress: bool | None = None,
    task: str | None = None,
    runtime: str | None = None,
    time_limit: float | None = None,
    baseline: bool | None = None,
    shapes: Shapes | None = None,
    min_shapes: Shapes | None = None,
    opt_shapes: Shapes | None = None,
    max_shapes: Shapes | None = None,
    profiles: str | Iterable[str] = (),
) -> ConvertResult:
    """Converts a file, a folder, a ModelProto or an onnx_ir.Model, which is never changed. Keywords mirror the flags.

    With `data`, the result is also validated, and repaired if it misses the budget. If it still misses,
    BudgetError carries the best result found, and neither `output` nor an earlier plan is replaced.
    """
    options = ConvertOptions.among(locals())
    checked = check_convert_options(options, has_samples=data is not None)
    runner, source = choose_runner(options.runtime, target=checked.policy.target), Model.at(model)
    protect_convert(source, output, options)

    with progress.task("Reading the model"):
        driver = choose_driver(source, source.prepared_graphs, options.state)
    report = Report(command="convert", model=source.label, files=model_entries(source=source))
    if source.variants:
        report.warnings.append(
            f"Other versions of its graphs were left out: {some(source.variants, 8)}. "
            "To convert one of them, name its file."
        )
    if data is None:
        conversion = Conversion(driver, checked.policy, checked.replayed, options.input_range, None)
        conversion.decide(None)
        chosen, measured = conversion.plan(), dict[str, Ranges]()
        report.checks.append(Check.not_run("drift", "no samples were given (--data)"))
    else:
        # The search and the verdict take a tenth of a small conversion's time to import.
        from onnx_amp.operations.plan_on_samples import plan_on_samples

        conversion, chosen, measured = plan_on_samples(driver, data, options, checked, runner, report)
    skeletons = _rewrite(conversion, chosen, measured, report)
    if options.min_share is not None and report.summary:
        report.checks.append(share_check(report.summary, options.min_share, chosen.scheme))
    _publish(source, skeletons, chosen, report, output=output, save_plan=options.save_plan)
    result = ConvertResult(chosen, report, _content(conversion, output, report))
    issue_warnings(result.report)
    if failed := result.report.checks_that(Status.FAILED):
        raise BudgetError(
            f"The budget is missed, so no model was written. {failed[0].name}: {failed[0].detail}", result
        )
    return result


def protect_convert(model: Model, output: StrPath | None, *options: Options) -> None:
    new = [] if output is None else model.copied_to(output)
    writes = [] if output is None else model.replaced_files(output, GRAPHS_LEDGER, new)
    protect(*options, models=[model.source], writes=writes)
    if output is not None and any(map(is_graph, files_in(Path(output)))):
        refuse_strays_in(Path(output), [path.relative_to(output).as_posix() for path in new], command="conversion")


def stage_converted(publication: Publication, model: Model, output: StrPath) -> Path:
    """Returns where to write the conversion."""
    return model.stage(publication, output, GRAPHS_LEDGER, model.copied_to(output))


def _rewrite(conversion: Conversion, plan: Plan, measured: Mapping[str, Ranges], report: Report) -> dict[str, Skeleton]:
    """Applies the plan to the graphs themselves, and tells the report what came of it."""
    skeletons, proofs, summaries = {}, {}, []
    conversion.bound_packed_weights(plan)
    with progress.task("Converting"), collector_paused():
        for name, graph in conversion.graphs.items():
            part, model, prover = plan.part(name), graph.prepared.model, conversion.provers[name]
            report.warnings += [*graph.prepared.warnings, *hazards(part, graph.flow)]
            macs, bounds = graph.macs, prover.finite_bounds()  # before the graph changes
            proofs[name] = prover.prove(part, measured.get(name))
            apply_plan(model, part, entries_of_graph(name, conversion.blocks))
            report.warnings += unbuildable(model) if plan.target.covers(Target.TENSORRT) else []
            summaries.append(summarize(model, macs, plan.target))
            tensors = graph.ranges.tensors if graph.ranges else {}
            report.peaks += _peaks(name, model, {tensor: found.peak for tensor, found in tensors.items()})
            report.bounds += _peaks(name, model, bounds)
            forget_inferred_types(model)
            skeletons[name] = Skeleton.of(model)
        report.checks.insert(0, _validity(skeletons, conversion))
    report.plan, summary = plan, Summary.joined(summaries)
    report.summary = summary
    report.warnings = list(
        dict.fromkeys([*report.warnings, *(report.validation.warnings if report.validation else ())])
    )
    if plan.precision is not Precision.FP32:
        report.proof = Proof.joined(proofs)
        report.checks.append(report.proof.check)
        if summary.macs and not summary.low_macs and not plan.weights_only:
            report.warnings.append(
                "No matrix product or convolution is 16-bit, so this model will be no faster than FP32. "
                "--verbose says why each node stayed FP32."
            )
        elif plan.scheme and not plan.scheme.is_for_weights and not summary.eight_bit_macs:
            report.warnings.append(
                "No matrix product or convolution is 8-bit, so this model will be no faster than FP16. "
                "Use --precision fp16, or allow more error with --max-drift."
            )
    return skeletons


def _publish(
    source: Model,
    skeletons: Mapping[str, Skeleton],
    plan: Plan,
    report: Report,
    *,
    output: StrPath | None,
    save_plan: Path | None,
) -> None:
    """Writes the model and the plan.

    A failed conversion writes no model, and saves its plan only if that replaces nothing and leaves it beside no
    earlier model.
    """
    with Publication() as publication:
        staged_model = None if output is None else stage_converted(publication, source, output)
        staged_plan = save_plan and publication.file(save_plan)
        named = [final_path(Path(path)) for path in (output, save_plan) if path is not None]
        kept = [] if report.passed else [path for path in named if os.path.isfile(path) or files_in(path)]
        report.warnings += [f"{path} is from an earlier run, and was left as it was." for path in kept]
        if staged_plan and not kept:
            plan.save(staged_plan)
            report.files["plan"] = FileEntry(path=str(save_plan), size=staged_plan.stat().st_size)
        if staged_model and report.passed:
            with progress.task("Writing the model"):
                size = _save(source, skeletons, staged_model)
            report.files["model"] = FileEntry(path=str(output), size=size)
        publication.commit()


def _content(conversion: Conversion, output: StrPath | None, report: Report) -> Callable[[], onnx.ModelProto]:
    """Returns a function that gives the converted graph."""
    if (lone := conversion.models.get(LONE)) is None:
        return _refuse_one_model
    if not report.passed:
        return partial(to_proto, lone)
    if output is None:
        content = to_proto(lone)  # The source's file may change later.
        return lambda: content
    return partial(onnx.load, Path(output).resolve(), format="protobuf")


def _save(source: Model, skeletons: Mapping[str, Skeleton], output: Path) -> int:
    size = sum(
        save(skeleton, output / name, external=bool(source.prepared[name].data_files))
        for name, skeleton in skeletons.items()
    )
    for file in source.companions:
        copy_file(file, source.place_in(output, file))
        size += file.stat().st_size
    return size


def _refuse_one_model() -> onnx.ModelProto:
    raise InputError("A folder has several graphs. Give convert an output folder, and read them from there.")


def _peaks(graph: str, model: ir.Model, peaks: Mapping[str, float]) -> list[TensorPeak]:
    """Lists the peaks in graph order."""
    return [
        TensorPeak(tensor=qualified(graph, name_of(value)), peak=peaks[name_of(value)], low=value.dtype in LOW_DTYPES)
        for value in (all_values(model.graph) if peaks else ())
        if value.name in peaks
    ]


def _validity(skeletons: Mapping[str, Skeleton], conversion: Conversion) -> Check:
    faults = {name: find_faults(skeleton.proto) for name, skeleton in skeletons.items()}
    for name, found in faults.items():
        if added := new_faults(found, conversion.graphs[name].prepared.faults):
            raise AssertionError(f"The converted model is invalid, so it was not written: {min(added)}")
    has_faults = any(faults.values())
    detail = "ONNX's full check finds only the source's own faults" if has_faults else "passes ONNX's full check"
    return Check(name="validity", status=Status.PASSED, detail=detail)
