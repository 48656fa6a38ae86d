"""Finds the plan of a conversion that has samples, and gives the verdict on it."""

from dataclasses import replace

from onnx_amp import progress
from onnx_amp.checks import Check, Status
from onnx_amp.execution.driver import Driver
from onnx_amp.execution.emulator import Emulator
from onnx_amp.formats.plan import Plan, Rule
from onnx_amp.graph.ranges import Ranges
from onnx_amp.metrics.result import Validation
from onnx_amp.operations.convert_options import CheckedOptions
from onnx_amp.options.declared import ConvertOptions
from onnx_amp.reports.report import Report
from onnx_amp.runtimes.runner import Runner
from onnx_amp.runtimes.tensorrt.profile import ShapeRequest
from onnx_amp.samples.sample import Data
from onnx_amp.tuning.conversion import Conversion
from onnx_amp.tuning.eight_bit import EightBitSearch
from onnx_amp.tuning.held_out import refuse_noise
from onnx_amp.tuning.repair import Repair
from onnx_amp.tuning.trials import TimeLimit
from onnx_amp.tuning.weights import WeightSearch
from onnx_amp.validation.baseline import judge_baseline
from onnx_amp.validation.judge import Judge, only_low_sums_fail
from onnx_amp.validation.largest import BuiltShapes
from onnx_amp.validation.recording import record_reference, samples_for
from onnx_amp.validation.reference import ReferenceSettings

_FAR_WITHIN = 0.5  # This is a share of the budget.


def plan_on_samples(
    driver: Driver, data: Data, options: ConvertOptions, checked: CheckedOptions, runner: type[Runner], report: Report
) -> tuple[Conversion, Plan, dict[str, Ranges]]:
    """Returns the conversion, its plan and each graph's measured ranges. The verdict goes into `report`."""
    policy, replayed, budget = checked
    samples = samples_for(driver, data)
    if samples and policy.scheme and not replayed:
        refuse_noise(samples, policy.scheme.bits)
    conversion = Conversion(driver, policy, replayed, options.input_range, samples)
    built = BuiltShapes(ShapeRequest.of(options))
    settings = ReferenceSettings(built, options.task, options.max_new_tokens, calibrates=True)
    reference = record_reference(driver, conversion.models, samples, settings)
    judge = Judge(reference, runner, budget, policy.target.may_sum_in_fp16)
    plan = _judged_plan(judge, conversion, report, TimeLimit(options.time_limit))
    if options.baseline:
        report.baseline, report.baseline_summary, report.baseline_error = judge_baseline(judge)
    return conversion, plan, reference.ranges


def _judged_plan(judge: Judge, conversion: Conversion, report: Report, limit: TimeLimit) -> Plan:
    reference = judge.reference
    conversion.decide(reference.ranges)
    plan = conversion.plan()
    if plan.scheme and (conversion.has_stale_scales or conversion.lacks_blocks):
        refuse_noise(reference.samples, plan.scheme.bits)
        plan, validation = _step_down(conversion, judge, plan, limit).replayed(plan)
        if conversion.has_stale_scales:
            report.warnings.append("The plan's 8-bit scales were for other weights, so they were measured again.")
    elif not conversion.can_search:
        validation = judge(conversion.render(plan))
    else:
        plan, validation = _search(judge, conversion, report, limit)
    report.validation = validation
    report.checks += validation.checks
    if not judge.runner.is_emulated:
        report.prediction = replace(judge, runner=Emulator)(conversion.render(plan))
    return plan


def _search(judge: Judge, conversion: Conversion, report: Report, limit: TimeLimit) -> tuple[Plan, Validation]:
    """Mends the 16-bit plan if it misses the budget, and then steps down to the scheme that was asked for, if any."""
    plan = conversion.plan()
    if plan.scheme:
        # The verdict in fewer bits covers all that the one in 16 bits would, so a plan far within can skip that.
        glance = replace(judge, may_sum_in_fp16=False)(conversion.render(plan), [0], brief=True)
        if glance.excess < _FAR_WITHIN:
            lowest, validation, found = _step_down(conversion, judge, plan, limit).run(glance.drift)
            if validation.passed:
                report.quantising = found
                return lowest, validation
    validation = judge(conversion.render(plan), gives_up=True)
    if not validation.passed and conversion.is_outgrown_by(judge.reference.stress_ranges):
        # The ranges on the stress inputs may show a cure that costs nothing, such as rescaling a product.
        conversion.decide(judge.reference.stress_ranges)
        if (cured := conversion.plan()) != plan:
            plan, validation = cured, judge(conversion.render(cured), gives_up=True)
    if not validation.passed and (strained := _strained_by_the_cache(judge, conversion, validation)):
        conversion.keep_cache_in_fp32()
        report.warnings.append(
            "The KV cache stays FP32, since it takes too much of the budget. "
            f"With nothing else in 16 bits, {strained.name}: {strained.detail}."
        )
        plan = conversion.plan()
        validation = judge(conversion.render(plan), gives_up=True)
    if not validation.passed:
        plan, validation, report.search = Repair(conversion, judge, limit).run(validation)
    if plan.scheme and validation.passed:
        plan, validation, report.quantising = _step_down(conversion, judge, plan, limit).run(validation.drift)
    return plan, validation


def _strained_by_the_cache(judge: Judge, conversion: Conversion, missed: Validation) -> Check | None:
    """Returns the check of which a cache takes much, if it is 16-bit only by default. No search can lessen that."""
    if not conversion.narrows_cache_by_default or only_low_sums_fail(missed):
        return None
    others = [name for name, each in conversion.plan().nodes.items() if each.is_low and each.rule is not Rule.OVERRIDE]
    with progress.task("Measuring the error of a 16-bit KV cache"), progress.shown_on(None):
        alone = judge(conversion.render(conversion.plan(others)), gives_up=True)
    failed = [check for check in alone.checks if check.status is Status.FAILED]
    nearest = [check for check in alone.checks if check.name == alone.nearest_check]
    return next(iter([*failed, *nearest, *alone.checks])) if alone.excess > _FAR_WITHIN else None


def _step_down(conversion: Conversion, judge: Judge, plan: Plan, limit: TimeLimit) -> EightBitSearch | WeightSearch:
    assert plan.scheme is not None
    return (WeightSearch if plan.scheme.is_for_weights else EightBitSearch)(conversion, judge, plan, plan.scheme, limit)
