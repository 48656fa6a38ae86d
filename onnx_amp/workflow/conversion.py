"""One conversion, step by step: prepare, calibrate, plan, validate, repair, rewrite, check and write."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path

import onnx
import onnx_ir as ir

from onnx_amp import progress
from onnx_amp.accuracy.findings import TensorPeak
from onnx_amp.accuracy.metrics import Budget
from onnx_amp.accuracy.reference import Reference
from onnx_amp.accuracy.repair import Repair
from onnx_amp.accuracy.samples import Samples
from onnx_amp.checks import Check, Status
from onnx_amp.errors import InputError
from onnx_amp.files import StrPath, same_file
from onnx_amp.graph.check import find_faults, new_faults
from onnx_amp.graph.cost import count_macs
from onnx_amp.graph.dtypes import LOW_DTYPES
from onnx_amp.graph.load import ModelSource, describe
from onnx_amp.graph.prepare import Prepared, collector_paused, fingerprint, prepare
from onnx_amp.graph.save import save
from onnx_amp.graph.skeleton import Skeleton
from onnx_amp.graph.summary import summarize
from onnx_amp.graph.types import forget_inferred_types
from onnx_amp.graph.walk import all_values, name_of
from onnx_amp.plan import Plan
from onnx_amp.planning.dataflow import Dataflow
from onnx_amp.planning.planner import Planner
from onnx_amp.planning.policy import Policy
from onnx_amp.planning.review import adopt, hazards
from onnx_amp.precision import Precision, Runtime
from onnx_amp.ranges import Ranges
from onnx_amp.reports.report import FileEntry, Report
from onnx_amp.rewrite.apply import apply_plan
from onnx_amp.workflow.assessment import file_entries, share_check
from onnx_amp.workflow.baseline import add_baseline
from onnx_amp.workflow.source import Source, make_ready, refuse_training_graph


@dataclass
class ConvertResult:
    plan: Plan
    report: Report
    _content: Callable[[], onnx.ModelProto] = field(repr=False)

    @cached_property
    def model(self) -> onnx.ModelProto:
        """The converted model with its weights. If it was written to a file, it is read on first use."""
        return self._content()


class Conversion:
    def __init__(self, model: ModelSource, policy: Policy, replayed: Plan | None) -> None:
        self._model, self._policy, self._replayed = model, policy, replayed
        label = describe(model)
        with progress.task("Reading the model"), collector_paused():
            self.prepared: Prepared = prepare(model)
            refuse_training_graph(self.prepared.model, label)
            self._graph = fingerprint(self.prepared.model)
        if replayed and replayed.graph != self._graph:
            raise InputError(
                f"The plan was made for a different graph than {label}'s. Make a new one with --save-plan."
            )
        self._report = Report(command="convert", model=label, files=file_entries(source=(model, self.prepared)))
        self._ranges = Ranges()

    def refuse_to_overwrite(self, written: Sequence[StrPath], also_read: Sequence[object]) -> None:
        read = [each for each in (self._model, *self.prepared.data_files, *also_read) if isinstance(each, str | Path)]
        for path in written:
            if any(same_file(path, each) for each in read):
                raise InputError(f"Writing {path} would overwrite another file of this conversion. Rename it.")

    def plan_without_samples(self) -> Plan:
        detail = "no samples were given (--data), so overflow that depends on the inputs would go unseen"
        self._report.checks.append(Check(name="drift", status=Status.NOT_RUN, detail=detail))
        source = self._make_ready(None)
        return self._replayed_plan() or self._planner(source, None).plan()

    def plan_on(self, samples: Samples, budget: Budget, runtime: Runtime, time_limit: float, baseline: bool) -> Plan:
        source, report = self._make_ready(samples), self._report
        render = partial(_rendered, self.prepared)
        with Reference(self.prepared.model, samples, label=report.model, calibrate=True) as reference:
            self._ranges = reference.ranges
            planner = None if self._replayed else self._planner(source, self._ranges)
            plan = planner.plan() if planner else self._replayed_plan()
            assert plan is not None
            validation = reference.judge(render(plan), runtime, budget)
            if planner and not validation.passed:
                macs = count_macs(self.prepared, self._ranges.shapes)
                repair = Repair(planner, render, macs, reference, budget, runtime)
                plan, validation, report.search = repair.run(validation, time_limit)
            report.validation = validation
            report.checks += validation.checks
            if runtime is not Runtime.EMULATED:
                report.prediction = reference.judge(render(plan), Runtime.EMULATED, budget)
            if baseline:
                add_baseline(report, self._model, reference, runtime, budget)
        return plan

    def finish(
        self, plan: Plan, output: StrPath | None, save_plan: StrPath | None, min_share: float | None
    ) -> ConvertResult:
        report, model = self._report, self.prepared.model
        report.plan, plan.opset = plan, self._opset
        with progress.task("Converting"), collector_paused():
            report.warnings = [*self.prepared.warnings, *hazards(plan, self._flow)]
            macs = count_macs(self.prepared, self._ranges.shapes)
            apply_plan(model, plan)
            report.summary = summary = summarize(model, macs)
            report.peaks = _peaks(model, self._ranges)
            forget_inferred_types(model)
            skeleton = Skeleton.of(model)
            report.checks.insert(0, _validity(skeleton, self.prepared))
        if summary.macs and not summary.low_macs and plan.precision is not Precision.FP32 and not plan.weights_only:
            report.warnings.append("No multiply-accumulate is 16-bit, so this model will be no faster than FP32.")
        if min_share is not None:
            report.checks.append(share_check(summary, min_share))
        if save_plan is not None:
            plan.save(save_plan)
            report.files["plan"] = FileEntry(path=str(save_plan), size=Path(save_plan).stat().st_size)
        if not report.passed:
            if output is not None and Path(output).exists():
                report.warnings.append(f"{output} is from an earlier run, and was left as it was.")
            return ConvertResult(plan, report, partial(ir.to_proto, model))
        if output is None:
            content = ir.to_proto(model)  # now, while the source's file is still what was converted
            return ConvertResult(plan, report, lambda: content)
        with progress.task("Writing the model"):
            size = save(skeleton, output, external=bool(self.prepared.data_files))
        report.files["model"] = FileEntry(path=str(output), size=size)
        written = Path(output).resolve()
        return ConvertResult(plan, report, lambda: onnx.load(written, format="protobuf"))

    def _make_ready(self, samples: Samples | None) -> Source:
        source = make_ready(
            self.prepared, self._policy, samples, opset=self._replayed.opset if self._replayed else None
        )
        self.prepared, self._opset = source.prepared, source.opset
        with collector_paused():
            self._flow = Dataflow(self.prepared.model)
        return source

    def _planner(self, source: Source, ranges: Ranges | None) -> Planner:
        with progress.task("Planning"), collector_paused():
            planner = Planner(self._flow, self._policy, self._graph, ranges=ranges, mixed=source.mixed)
        self.prepared.warnings += planner.warnings
        return planner

    def _replayed_plan(self) -> Plan | None:
        return adopt(self._replayed, self._flow) if self._replayed else None


def _rendered(source: Prepared, plan: Plan) -> Prepared:
    copy = source.model.clone()
    apply_plan(copy, plan)
    return replace(source, model=copy, label="the converted model")


def _peaks(model: ir.Model, ranges: Ranges) -> list[TensorPeak]:
    """In graph order."""
    return [
        TensorPeak(tensor=name_of(value), peak=found.peak, low=value.dtype in LOW_DTYPES)
        for value in (all_values(model.graph) if ranges.tensors else ())
        if (found := ranges.tensors.get(name_of(value)))
    ]


def _validity(converted: Skeleton, source: Prepared) -> Check:
    faults = find_faults(converted.proto)
    if added := new_faults(faults, source.faults):
        raise AssertionError(f"The converted model is invalid, so it was not written: {min(added)}")
    detail = "ONNX's full check finds only the source's own faults" if faults else "passes ONNX's full check"
    return Check(name="validity", status=Status.PASSED, detail=detail)
