"""Takes a job through its pipeline, and decides what a failed or missing stage means."""

import time
from collections.abc import Mapping

from onnx_amp.checks import Check, Status
from onnx_amp.errors import InputError, OnnxAmpError, UnavailableError
from onnx_amp.metrics.result import Validation
from onnx_amp.pipeline.changes import changes
from onnx_amp.pipeline.definition import Stage
from onnx_amp.pipeline.regression import regressions
from onnx_amp.pipeline.stages import NoSamplesError, Stages
from onnx_amp.reports.report import Report, StageRun, Stop
from onnx_amp.text import some

_NEED_TENSORRT = frozenset({Stage.BUILD, Stage.AUDIT, Stage.VALIDATE_ENGINE, Stage.BENCH})


def run_stages(stages: Stages) -> None:
    """Runs the stages in order, compares with an earlier release, and packages a result that passed.

    A failed check ends the run. A missing stage does not, so that one report names all that is missing.
    """
    report = stages.report
    report.stages = [StageRun(name=stage, outcome="not run") for stage in Stage if stage in stages.job.pipeline.stages]
    records = {Stage(record.name): record for record in report.stages}
    _run_until_one_fails(stages, records)
    if (on_gpu := records.get(Stage.VALIDATE_ENGINE)) and on_gpu.outcome == "failed" and stages.repair_on_engine():
        del records[Stage.EXPORT]
        for record in records.values():
            record.outcome = "not run"
        _run_until_one_fails(stages, records)
    if earlier := stages.job.earlier:
        report.changes = changes(report, earlier)
        if not report.checks_that(Status.FAILED):
            _compare_with_earlier(stages, earlier)
    if Stage.PACKAGE in records and report.passed:
        _run_stage(stages, Stage.PACKAGE, records[Stage.PACKAGE])


def _run_until_one_fails(stages: Stages, records: Mapping[Stage, StageRun]) -> None:
    for stage, record in records.items():
        if stage is not Stage.PACKAGE and not stages.report.checks_that(Status.FAILED):
            _run_stage(stages, stage, record)


def _run_stage(stages: Stages, stage: Stage, record: StageRun) -> None:
    start = time.perf_counter()
    record.outcome = "failed"  # This stands if the stage raises, or fails a check.
    try:
        is_cached = getattr(stages, stage.name.lower())()
    except (NoSamplesError, UnavailableError) as error:
        if isinstance(error, UnavailableError) and stage not in _NEED_TENSORRT:
            raise
        record.outcome = "not run"
        _skip(stages, stage, error)
    else:
        if not stages.report.checks_that(Status.FAILED):
            record.outcome = "cached" if is_cached else "done"
    finally:
        record.seconds = round(time.perf_counter() - start, 3)


def _skip(stages: Stages, stage: Stage, error: OnnxAmpError) -> None:
    """Records that a stage could not run, and blocks the run if the stage was required."""
    job, report = stages.job, stages.report
    reason = str(error).rstrip(".")
    report.checks.append(Check.not_run(stage, reason))
    is_waivable = isinstance(error, UnavailableError)
    is_needless = stages.needs_no_engine and stage is not Stage.VALIDATE_ENGINE
    if stage in job.pipeline.optional or (is_waivable and job.options.allow_emulated) or is_needless or report.stop:
        return
    waiver = " To accept the CPU's emulation instead, give --allow-emulated." if is_waivable else ""
    message = f"The required stage '{stage}' did not run: {reason}.{waiver}"
    report.stop = Stop(message=message, exit_status=error.exit_status)


def _why_unscored(validation: Validation) -> str:
    """Explains why labelled samples gave no score."""
    causes = [note for note in validation.notes if "was not measured" in note or "were not used" in note]
    outputs = some([repr(output.name) for output in validation.outputs])
    cause = " ".join(causes) or f"No metric holds {outputs} to labels of this type and shape. --task may name one."
    return f"the samples are labelled, but gave no score. {cause}".rstrip(".")


def _compare_with_earlier(stages: Stages, earlier: Report) -> None:
    report = stages.report
    checks = regressions(report, earlier, stages.job.pipeline.regression)
    samples = stages.job.samples
    if samples and samples.is_labelled and report.validation and not report.validation.scores():
        checks.append(Check.not_run("regression in the labelled score", _why_unscored(report.validation)))
    report.checks += checks
    if report.changes and any(part.name == "samples" and part.changed for part in report.changes.parts):
        report.warnings.append(
            "The samples or their labels are not those of the report given to --compare. To compare in full, "
            "run the earlier model on these samples, and give that report."
        )
    if earlier.model != report.model:
        report.warnings.append(f"The report given to --compare is of '{earlier.model}', not '{report.model}'.")
    if not report.stop and all(check.status is Status.NOT_RUN for check in checks):
        message = (
            "The report given to --compare shares no figure with this run. Give one of the same model and samples."
        )
        report.stop = Stop(message=message, exit_status=InputError.exit_status)
