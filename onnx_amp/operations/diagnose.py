"""`diagnose`: where a mixed model's drift starts, and why."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice

from onnx_amp.errors import InputError, UnavailableError
from onnx_amp.execution.drivers import choose_driver
from onnx_amp.execution.emulator import Emulator
from onnx_amp.execution.runnable import runnable
from onnx_amp.graph.interface import input_specs
from onnx_amp.graph.load import ModelSource, describe, load
from onnx_amp.graph.model import LONE, LoneGraph, Model
from onnx_amp.graph.summary import low_precision_of
from onnx_amp.graph.walk import name_of
from onnx_amp.metrics.budget import Budget
from onnx_amp.metrics.result import Validation
from onnx_amp.operations.validate import require_same_inputs
from onnx_amp.options.choices import TaskName
from onnx_amp.options.declared import DiagnoseOptions
from onnx_amp.options.values import State
from onnx_amp.reports.report import Report, model_entries
from onnx_amp.runtimes.runner import Arrays
from onnx_amp.samples.sample import Data, Sample
from onnx_amp.samples.sources import open_samples
from onnx_amp.tuning.attribution import parts_in_drift
from onnx_amp.tuning.diagnose import diagnosis_of
from onnx_amp.tuning.findings import TensorPeak
from onnx_amp.tuning.trace import trace
from onnx_amp.validation.independence import batch_if_independent_in
from onnx_amp.validation.judge import drifting_samples
from onnx_amp.validation.recording import record_reference, samples_for, step_feeds
from onnx_amp.validation.reference import ReferenceSettings
from onnx_amp.validation.stress import only_stress_fails


def diagnose(
    reference: ModelSource, candidate: ModelSource, data: Data, *, max_drift: float | None = None, state: State = None
) -> Report:
    """Traces the worst sample or step through both models, on the emulator. The answer is `report.diagnosis`."""
    options = DiagnoseOptions.among(locals())
    original, converted = Model.at(reference), LoneGraph(candidate)
    original.require_lone(
        f"diagnose traces one graph, and {original.label} is a folder. Name a graph, with samples of its inputs."
    )
    source, mixed = original.prepared[LONE], converted.prepared[LONE]
    driver = choose_driver(original, {LONE: source.model}, options.state)
    require_same_inputs(source, mixed)
    precision = low_precision_of(mixed.model)
    budget = Budget.parse(precision, max_drift=options.max_drift)
    samples = samples_for(driver, data)
    settings = ReferenceSettings(task=TaskName.NONE if samples.is_subset else None)
    outputs = record_reference(driver, {LONE: source.model}, samples, settings)
    validation = outputs.judge(converted.graphs, Emulator.open, budget)
    if options.state:
        sample = _worst_step(validation, step_feeds(samples, source.model, options.state))
    else:
        worst = outputs.samples.loaders[drifting_samples(validation, outputs.samples)[0]]
        sample = _broken_stress(validation, outputs.stress) or worst()
    traced = trace(outputs.graphs[LONE], runnable(mixed.model, like=source.model), sample)
    source = replace(source, model=outputs.graphs[LONE])
    return Report(
        command="diagnose",
        model=describe(candidate),
        files=model_entries(source=original, model=converted),
        checks=validation.checks,
        validation=validation,
        diagnosis=diagnosis_of(
            traced, parts_in_drift(source, traced, sample, precision), sample.name, precision, budget.max_drift
        ),
        peaks=[
            TensorPeak(tensor=name_of(each.value), peak=each.peak, low=each.is_low)
            for each in traced
            if each.value.dtype and each.value.dtype.is_floating_point()
        ],
    )


def _worst_step(validation: Validation, steps: Iterator[Arrays]) -> Sample:
    """Returns it with FP32's state, so that the trace shows what one step adds."""
    worst = max(validation.steps, key=lambda point: point.drift).step if validation.steps else 1
    return Sample(f"step {worst}", next(islice(steps, worst - 1, None)))


def _broken_stress(validation: Validation, stress: Sequence[Sample]) -> Sample | None:
    """Returns the stress input to trace, where only it shows a fault."""
    broken = [result.name for result in validation.stress if result.fault and only_stress_fails(validation)]
    return next((sample for sample in stress if sample.name in broken), None)


def add_diagnosis(
    report: Report, reference: ModelSource, candidate: ModelSource, data: Data, *, max_drift: float | None = None
) -> None:
    """Traces the worst sample of a finished validation. That explains the verdict, and is no part of it."""
    validation = report.prediction or report.validation
    if validation and not validation.steps and LONE in Model.at(reference).graphs:  # Steps have their own chart.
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
