"""`diagnose`: where a mixed model's drift starts, and why."""

from collections.abc import Iterator
from itertools import islice

from onnx_amp.errors import InputError, UnavailableError
from onnx_amp.graph.folder import is_folder
from onnx_amp.graph.interface import input_specs
from onnx_amp.graph.load import ModelSource, describe, load
from onnx_amp.graph.prepare import prepare
from onnx_amp.graph.summary import low_precision_of
from onnx_amp.graph.walk import name_of
from onnx_amp.metrics import Budget, Validation
from onnx_amp.operations.validate import require_same_inputs
from onnx_amp.options.choices import Runtime, TaskName
from onnx_amp.options.declared import DiagnoseOptions, RolloutOptions
from onnx_amp.options.values import State
from onnx_amp.reports.report import Report, model_entries
from onnx_amp.runtimes.runner import Arrays
from onnx_amp.samples import Data, Sample, open_samples
from onnx_amp.tuning.diagnose import explain
from onnx_amp.tuning.findings import TensorPeak
from onnx_amp.tuning.trace import trace
from onnx_amp.validation.independence import batch_if_independent_in
from onnx_amp.validation.judge import drifting_samples
from onnx_amp.validation.largest import Built
from onnx_amp.validation.streams import step_feeds
from onnx_amp.validation.stress import only_stress_fails
from onnx_amp.validation.subject import Answers, Subject


def diagnose(
    reference: ModelSource, candidate: ModelSource, data: Data, *, max_drift: float | None = None, state: State = None
) -> Report:
    """Trace the worst sample or step through both models, on the emulated runtime. The answer is `report.diagnosis`."""
    options = DiagnoseOptions.among(locals())
    if is_folder(reference):
        raise InputError(
            f"diagnose traces one graph, and {reference} is a folder. Name a graph, with samples of its inputs."
        )
    subject, mixed = Subject(reference, RolloutOptions(state=state)), prepare(candidate)
    source = subject.graphs[""]
    require_same_inputs(source, mixed, describe(candidate))
    precision = low_precision_of(mixed.model)
    budget = Budget.parse(precision, max_drift=options.max_drift)
    samples = subject.samples(data)
    answers = subject.answers({"": source.model}, samples, TaskName.NONE if samples.is_subset else None, Built())
    validation = answers.judge({"": candidate}, Runtime.EMULATED, budget)
    if options.state:
        sample = _worst_step(validation, step_feeds(samples, source.model, options.state))
    else:
        sample = (
            _broken_stress(validation, answers)
            or answers.samples.loaders[drifting_samples(validation, answers.samples)[0]]()
        )
    traced = trace(source.model, mixed.model, sample)
    return Report(
        command="diagnose",
        model=describe(candidate),
        files=model_entries(source=(reference, source), model=(candidate, mixed)),
        checks=validation.checks,
        validation=validation,
        diagnosis=explain(traced, sample.name, precision, budget.max_drift),
        peaks=[
            TensorPeak(tensor=name_of(each.value), peak=each.peak, low=each.is_low)
            for each in traced
            if each.value.dtype and each.value.dtype.is_floating_point()
        ],
    )


def _worst_step(validation: Validation, steps: Iterator[Arrays]) -> Sample:
    """With FP32's state, so that the trace shows what one step adds."""
    worst = max(validation.steps, key=lambda point: point.drift).step if validation.steps else 1
    return Sample(f"step {worst}", next(islice(steps, worst - 1, None)))


def _broken_stress(validation: Validation, answers: Answers) -> Sample | None:
    """The stress input to trace, where only it shows a fault."""
    broken = [result.name for result in validation.stress if result.fault and only_stress_fails(validation)]
    return next((sample for sample in answers.stress if sample.name in broken), None)


def add_diagnosis(
    report: Report, reference: ModelSource, candidate: ModelSource, data: Data, *, max_drift: float | None = None
) -> None:
    """Trace the worst sample of a finished validation. It explains the verdict, and is no part of it."""
    validation = report.prediction or report.validation
    if validation and not validation.steps and not is_folder(reference):  # a run has its own chart
        try:
            samples = open_samples(data, input_specs(load(reference)))
            samples = batch_if_independent_in(reference, samples)
            # The rest need not run again, unless a stress input is to be derived from them.
            worst = (
                samples if only_stress_fails(validation) else samples.subset(drifting_samples(validation, samples)[:1])
            )
            report.diagnosis = diagnose(reference, candidate, worst, max_drift=max_drift).diagnosis
        except (InputError, UnavailableError) as error:
            report.warnings.append(f"The drift could not be traced through the graph: {error}")
