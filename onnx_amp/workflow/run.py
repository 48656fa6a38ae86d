"""A whole pipeline, from a model's source to its reports."""

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from onnx_amp.accuracy.metrics import Metric
from onnx_amp.accuracy.samples import Data
from onnx_amp.checks import Status
from onnx_amp.errors import CRASH_STATUS, InputError, OnnxAmpError
from onnx_amp.files import StrPath, same_file
from onnx_amp.precision import Precision
from onnx_amp.reports import write
from onnx_amp.reports.report import FileEntry, Report, Stop
from onnx_amp.reports.write import Destinations, Format
from onnx_amp.workflow import inputs
from onnx_amp.workflow.cache import Cache, default_folder
from onnx_amp.workflow.cache_keys import library_versions
from onnx_amp.workflow.gate import run_stages
from onnx_amp.workflow.job import Job
from onnx_amp.workflow.out_folder import OutFolder
from onnx_amp.workflow.package import remove_package
from onnx_amp.workflow.pipeline import Stage, find_pipeline, load_pipeline
from onnx_amp.workflow.recipe_file import find_recipe, name_for
from onnx_amp.workflow.regression import load_earlier
from onnx_amp.workflow.stages import Stages

_UNFINISHED = Stop(message="The run has not finished: it is under way, or was killed.", exit_status=CRASH_STATUS)


def run(
    model: StrPath,
    *,
    pipeline: StrPath = "convert",
    out: StrPath | None = None,
    data: Data | None = None,
    precision: str | None = None,
    max_drift: float | None = None,
    metric: Metric | Sequence[Metric] | None = None,
    min_share: float | None = None,
    compare: StrPath | None = None,
    allow_emulated: bool = False,
    cache: bool = True,
    cache_dir: StrPath | None = None,
    refresh: bool = False,
    json: StrPath | None = None,
    junit: StrPath | None = None,
    markdown: StrPath | None = None,
    html: StrPath | None = None,
) -> Report:
    """Run a pipeline on a recipe, or on any source that `export` takes, into `out` (build/NAME).

    A missed budget, a regression against the report at `compare`, or a required stage that could not run
    gives a report whose `passed` is False. Bad input raises InputError. The reports are written either way.
    """
    if not isinstance(model, str | os.PathLike):
        raise InputError(f"run takes a recipe or a path, not a {type(model).__name__}. Export it first.")
    name = Path(model).stem if Path(model).suffix.lower() == ".toml" else name_for(os.fspath(model))
    folder = OutFolder(Path("build", name) if out is None else Path(out))
    asked = write.destinations(json=json, junit=junit, markdown=markdown, html=html)
    folder.refuse_reports(asked)
    read = [*inputs.of_source(model), *inputs.of_data(data), *inputs.of_metrics(metric)]
    with suppress(InputError):  # told below, where it is recorded too
        read.append(find_pipeline(pipeline))
    _protect([*read, *filter(None, [compare])], folder, asked)

    report = Report(command="run", model=name, pipeline=Path(pipeline).stem, versions=library_versions())
    limits = {"max_drift": max_drift, "metric": metric, "min_share": min_share}
    try:
        job = Job(
            file=find_recipe(model),
            pipeline=load_pipeline(find_pipeline(pipeline)),
            folder=folder,
            data=data,
            chosen_precision=None if precision is None else Precision.parse(precision),
            chosen_budget={limit: value for limit, value in limits.items() if value not in (None, [], ())},
            allow_emulated=allow_emulated,
        )
        if data is not None and Stage.VALIDATE not in job.pipeline.stages:
            raise InputError(f"The pipeline {pipeline} has no 'validate' stage, so it takes no samples.")
        earlier = None if compare is None else load_earlier(compare)
        store = Cache(Path(cache_dir or default_folder()), refresh=refresh) if cache else None
        precision = job.precision
    except OnnxAmpError as error:
        _record_false_start(report, error, folder, asked)
        raise
    if Stage.PACKAGE in job.pipeline.stages:
        folder.refuse_foreign_package()
    with folder.held():
        folder.clear(precision)
        _carry_out(Stages(job, report, store), earlier, asked)
    return report


def _protect(read: Sequence[StrPath], folder: OutFolder, asked: Destinations) -> None:
    present = [path for path in read if os.path.exists(path)]  # noqa: PTH110 - Path's raises on long names
    folder.refuse_to_overwrite(present)
    write.refuse_to_overwrite(asked, present)


def _carry_out(stages: Stages, earlier: Report | None, asked: Destinations) -> None:
    job, report, folder = stages.job, stages.report, stages.job.folder
    usual = [(kind, folder.report(kind)) for kind in (Format.JSON, *map(Format, job.pipeline.reports))]
    wanted = _merged(usual, asked)
    on_disk = [(kind, path) for kind, path in wanted if path != write.STANDARD_OUTPUT]

    def checkpoint(destinations: Destinations = usual[:1]) -> None:
        """What a kill would leave. It lists the files so far, for the next run to clear."""
        files = report.files | _entries(on_disk)
        write.write(Report(command="run", model=report.model, stop=_UNFINISHED, files=files), destinations)

    checkpoint([(kind, path) for kind, path in on_disk if path.is_file() or not path.exists()])
    try:
        run_stages(stages, earlier, checkpoint)
        missed = report.validation is not None and not report.validation.passed
        if missed or any(kind is Format.HTML for kind, _ in wanted):
            stages.diagnose()
    except BaseException as error:
        report.stop = _stop_for(error)
        raise
    finally:
        _settle_files(stages)
        report.files |= _entries(on_disk)
        report.warnings = list(dict.fromkeys(report.warnings))
        write.write(report, wanted)
        write.append_job_summary(report)


def _settle_files(stages: Stages) -> None:
    """Leave nothing that looks approved and is not."""
    report, folder = stages.report, stages.job.folder
    if report.checks_that(Status.FAILED):
        folder.withdraw(stages.job.precision)
        report.files = {role: file for role, file in report.files.items() if role in ("source", "plan")}
    elif not report.passed:
        remove_package(folder.package)
        report.files.pop("package", None)
    if stages.cache:
        stages.cache.evict()
        report.warnings += stages.cache.warnings


def _record_false_start(report: Report, error: OnnxAmpError, folder: OutFolder, asked: Destinations) -> None:
    """The last run's verdict and outputs must not stand for this one. A mistyped name makes no folder."""
    report.stop = _stop_for(error)
    with suppress(OnnxAmpError):  # the first error is the one to tell
        if earlier := folder.earlier_reports():
            with folder.held():
                folder.withdraw_earlier()
                report.files = _entries(earlier)
                write.write(report, earlier)
        write.write(report, asked)
    write.append_job_summary(report)


def _merged(usual: Destinations, asked: Destinations) -> Destinations:
    return usual + [(kind, path) for kind, path in asked if not any(same_file(path, p) for _, p in usual)]


def _entries(reports: Iterable[tuple[Format, Path]]) -> dict[str, FileEntry]:
    entries: dict[str, FileEntry] = {}
    for kind, path in reports:
        entries.setdefault("report" if kind is Format.JSON else kind.value, FileEntry(path=str(path)))
    return entries


def _stop_for(error: BaseException) -> Stop:
    if isinstance(error, OnnxAmpError):
        return Stop(message=str(error), exit_status=error.exit_status)
    message = f"onnx_amp crashed: {error!r}" if isinstance(error, Exception) else "The run was interrupted."
    return Stop(message=message, exit_status=CRASH_STATUS)
