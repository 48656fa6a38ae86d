"""For `run`: finds another plan where the engines have missed the budget that the emulator met."""

import time

from onnx_amp.checks import Check, Status
from onnx_amp.errors import UnavailableError
from onnx_amp.execution.drivers import choose_driver
from onnx_amp.files import scratch_folder
from onnx_amp.formats.plan import Plan, Rule
from onnx_amp.graph.model import Model
from onnx_amp.operations.convert_options import check_convert_options
from onnx_amp.options.choices import Precision
from onnx_amp.options.declared import ConvertOptions
from onnx_amp.reports.engines import engines_of
from onnx_amp.reports.report import Report
from onnx_amp.runtimes.tensorrt.manifest import engine_for
from onnx_amp.runtimes.tensorrt.runner import TensorRTRunner
from onnx_amp.samples.sample import Samples
from onnx_amp.text import counted, some
from onnx_amp.tuning.findings import SearchSummary
from onnx_amp.tuning.on_engine import BuildLimit, ContinuedConversion, Outcome, moved_up, search_on_engines
from onnx_amp.validation.engine_judge import EngineJudge, EngineStore
from onnx_amp.validation.judge import Judge
from onnx_amp.validation.largest import BuiltShapes
from onnx_amp.validation.recording import record_reference
from onnx_amp.validation.reference import ReferenceSettings

REPAIR_CHECK = "repair on the engine"


def repair_on_engines(failed: Report, earlier: Plan, samples: Samples, options: ConvertOptions) -> Report:
    """Returns a report with the new plan and a warning that tells of it, or with a failed check that says why not.

    `failed` is the run's report so far, and `earlier` is the plan that it converted with, by those `options`.
    """
    report, started = Report(command="convert", model=failed.model), time.monotonic()
    with scratch_folder() as folder:
        store = EngineStore({name: each.manifest for name, each in engines_of(failed).items()}, folder)
        plan, validation, is_tensorrts_fault = _searched(failed, earlier, samples, options, store)
    builds = counted(store.builds, "build")
    if missed := next((check for check in validation.checks if check.status is Status.FAILED), None):
        why = f"no plan met the budget in {builds}"
        if is_tensorrts_fault:
            why = "the FP32 engine misses the budget too, so the fault is TensorRT's and not the precision's"
        report.checks.append(Check.judged(REPAIR_CHECK, False, f"{why}. {missed.name}: {missed.detail}"))
        return report

    def summary(before: SearchSummary | None, precision: Precision) -> SearchSummary:
        """Adds to the emulator's search. The figures are then those of all the samples, so none is held out."""
        return SearchSummary(
            trials=store.builds + (before.trials if before else 0),
            seconds=time.monotonic() - started + (before.seconds if before else 0),
            timed_out=False,
            kept=moved_up(plan, precision),
            search_samples=len(samples),
            held_out_samples=0,
        )

    report.plan = plan
    report.search = summary(failed.search, Precision.FP32) if moved_up(plan, Precision.FP32) else None
    if quantising := failed.quantising:
        report.quantising = quantising.model_copy(update={"search": summary(quantising.search, plan.precision)})
    first = failed.checks_that(Status.FAILED)[0]
    moved = [name for name, each in plan.nodes.items() if each.rule is Rule.SEARCH and each != earlier.nodes[name]]
    report.warnings.append(
        f"The first engine missed the budget that the emulator met ({first.name}: {first.detail}). The search went on "
        f"with the engine as its judge, for {builds}, and gave more bits to {some(moved) or 'the sums of products'}."
    )
    return report


def _searched(failed: Report, earlier: Plan, samples: Samples, options: ConvertOptions, store: EngineStore) -> Outcome:
    policy, _, budget = check_convert_options(options, has_samples=True)
    source = Model.at(failed.files["source"].path)
    driver = choose_driver(source, source.prepared_graphs, options.state)
    conversion = ContinuedConversion(driver, policy, None, options.input_range, samples)
    built = BuiltShapes(profiles={name: each.manifest.profiles for name, each in engines_of(failed).items()})
    settings = ReferenceSettings(built, options.task, options.max_new_tokens, calibrates=True, is_for_an_engine=True)
    reference = record_reference(driver, conversion.models, samples, settings)
    judge = EngineJudge(reference, TensorRTRunner, budget, False, store)
    engines = {name: engine_for(name, failed.files["engine"].path) for name in source.graphs}
    missed = Judge(reference, TensorRTRunner, budget, False)(engines)
    if missed.passed:
        raise UnavailableError("the same engine met the budget in a second run, so its results vary")
    return search_on_engines(conversion, judge, earlier, missed, BuildLimit(options.time_limit, store))
