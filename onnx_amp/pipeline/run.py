"""A whole pipeline, from a model's source to its reports."""

import inspect
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, nullcontext, suppress
from itertools import chain
from pathlib import Path
from typing import Any

from onnx_amp.checks import Status
from onnx_amp.choices import PrecisionName
from onnx_amp.errors import CRASH_STATUS, InputError, OnnxAmpError
from onnx_amp.exporters.onnx_folder import FolderSource
from onnx_amp.files import DEFAULT_ROOT, STANDARD_OUTPUT, StrPath, require_writable, same_file
from onnx_amp.guard import protect, source_files
from onnx_amp.metrics import Metric
from onnx_amp.operations.build import build
from onnx_amp.operations.convert import convert
from onnx_amp.options import ReportOptions, RunOptions
from onnx_amp.pipeline.cache import Cache, default_folder
from onnx_amp.pipeline.cache_keys import library_versions
from onnx_amp.pipeline.definition import Stage, find_pipeline
from onnx_amp.pipeline.gate import run_stages
from onnx_amp.pipeline.job import Job
from onnx_amp.pipeline.out_folder import OutFolder
from onnx_amp.pipeline.package import package_files
from onnx_amp.pipeline.stages import Stages
from onnx_amp.recipe import find_recipe, name_for
from onnx_amp.reports import write
from onnx_amp.reports.earlier import remove_earlier_reports
from onnx_amp.reports.report import FileEntry, Report, Stop
from onnx_amp.reports.write import Destinations, Format
from onnx_amp.samples import Data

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
    **options: Any,
) -> Report:
    """Run a pipeline on a recipe, or on any source that `export` takes, into `out` (build/NAME).

    It takes every option of `convert` and `build` too. They replace the recipe's, and lists add to them.

    A missed budget, a regression against the report at `compare`, or a required stage that could not run
    gives a report whose `passed` is False. Bad input raises InputError. The reports are written either way.
    """
    keywords = {**locals(), **options, "cache": bool(cache)}
    run.__signature__.bind(model, **options)  # type: ignore[attr-defined]  # a TypeError for an unknown keyword
    if not isinstance(model, str | os.PathLike):
        raise InputError(f"run takes a recipe or a path, not a {type(model).__name__}. Export it first.")
    name = _name_of(model)
    folder = OutFolder(DEFAULT_ROOT / name if out is None else Path(out), of_graphs=_is_of_graphs(model))
    # An iterator can be read only once.
    keywords = {key: list(value) if isinstance(value, Iterator) else value for key, value in keywords.items()}
    # The files are guarded first, since a mistake in any other option is written to the reports.
    files = RunOptions.among({key: keywords.get(key) for key, each in RunOptions.declared().items() if each.type.use})
    asked = write.destinations(files)
    report = Report(command="run", model=name, pipeline=Path(pipeline).stem, versions=library_versions())
    _protect(model, pipeline, files, folder, report)

    with ExitStack() as stack:
        try:
            job = Job(model, RunOptions.among(keywords), folder)
            store = Cache(job.options.cache_dir or default_folder(), refresh=job.options.refresh) if cache else None
            usual = [(kind, folder.report(kind)) for kind in (Format.JSON, *map(Format, job.pipeline.reports))]
            stack.enter_context(folder.held())
            named = _in_usual_places(asked, folder)
            report.warnings += folder.start([*_outputs(job, name), *dict(usual).values(), *named], given_up=named)
        except OnnxAmpError as error:
            stack.close()
            _record_false_start(report, error, folder, asked)
            raise
        _carry_out(Stages(job, report, store), _merged(usual, asked))
    return report


def _with_every_option() -> inspect.Signature:
    """What `help(run)` shows: in place of `**options`, the keywords of `convert` and `build`."""
    own = inspect.signature(run)
    parameters = {name: each for name, each in own.parameters.items() if each.kind is not each.VAR_KEYWORD}
    for function in convert, build:
        for name, each in inspect.signature(function).parameters.items():
            if name in RunOptions.declared():
                parameters.setdefault(name, each.replace(default=None))
    return own.replace(parameters=list(parameters.values()))


run.__signature__ = _with_every_option()  # type: ignore[attr-defined]


def refuse(error: OnnxAmpError, words: Sequence[str], out: Path | None, reports: ReportOptions) -> None:
    """Ends a run whose command line was not understood. Any of its `words` may be the model, or another input."""
    words = [word for word in words if not word.startswith("-")]
    inputs = [file for word in words for file in source_files(word)]
    for path in [out] if out else [DEFAULT_ROOT / _name_of(word) for word in words]:
        folder = OutFolder(path)
        if not any(same_file(owned, file) for owned in folder.owned() for file in inputs):
            _record_false_start(Report(command="run", model=path.name), error, folder, [])
    remove_earlier_reports(reports.given.values(), inputs=inputs)


def _name_of(model: StrPath) -> str:
    return Path(model).stem if Path(model).suffix.lower() == ".toml" else name_for(os.fspath(model))


def _is_of_graphs(model: StrPath) -> bool:
    try:
        return find_recipe(model).is_of_graphs
    except OnnxAmpError:  # `Job` tells of it
        return False


def _protect(model: StrPath, pipeline: StrPath, files: RunOptions, folder: OutFolder, report: Report) -> None:
    """A clash of paths changes nothing, since it leaves in doubt which files the user means to keep."""
    read = list(source_files(model, with_written=False))
    with suppress(InputError):  # `Job` tells of these, and then they are recorded too
        read.append(find_pipeline(pipeline))
    with suppress(InputError):
        files = find_recipe(model).options.updated(**files.given)
    earlier = filter(os.path.isfile, folder.owned())
    artifacts = [path for path in folder.artifacts(*PrecisionName) if path not in folder.wholes]
    if folder.of_graphs:
        _keep_folders_apart(model, files, folder)
    outputs = dict.fromkeys([*artifacts, *map(folder.report, Format), *earlier])
    named = _in_usual_places(write.destinations(files), folder)
    packaged = chain(*(package_files(folder.package, report.model, precision) for precision in PrecisionName))
    reserved = [*packaged, *folder.bookkeeping]
    unwritable = {name: error for name in files.given if files.is_written(name) and (error := _unwritable(files, name))}
    others = RunOptions(**{name: value for name, value in files.given.items() if name not in unwritable})
    protect(others, reads=read, writes=[path for path in outputs if path not in named], reserved=reserved)
    for error in unwritable.values():
        _record_false_start(report, error, folder, write.destinations(others))
        raise error


def _keep_folders_apart(model: StrPath, files: RunOptions, folder: OutFolder) -> None:
    """Any file in a folder of graphs is part of the model, so nothing else may be written there."""
    source = find_recipe(model).source()
    models = [*folder.wholes, *([source.path] if isinstance(source, FolderSource) else [])]
    for path in [folder.plan, *(Path(value) for name, value in files.given.items() if files.is_written(name))]:
        if path != STANDARD_OUTPUT and (inside := next((m for m in models if same_file(path.parent, m)), None)):
            raise InputError(f"Cannot write {path}: it would become part of the model in {inside}.")


def _unwritable(files: RunOptions, name: str) -> InputError | None:
    try:
        require_writable(files.given[name])
    except InputError as error:
        return error
    return None


def _in_usual_places(asked: Destinations, folder: OutFolder) -> list[Path]:
    return [folder.report(kind) for kind, path in asked if same_file(path, folder.report(kind))]


def _outputs(job: Job, name: str) -> list[Path]:
    packages = Stage.PACKAGE in job.pipeline.stages and not job.folder.of_graphs  # the export claims a folder's
    package = package_files(job.folder.package, name, job.precision) if packages else []
    return [*job.folder.artifacts(job.precision), *package]


def _carry_out(stages: Stages, wanted: Destinations) -> None:
    report = stages.report
    on_disk = [(kind, path) for kind, path in wanted if path != STANDARD_OUTPUT]

    unfinished = Report(command="run", model=report.model, stop=_UNFINISHED, files=_entries(on_disk))
    write.write(unfinished, [(kind, path) for kind, path in on_disk if path.is_file() or not path.exists()])
    stages.job.folder.note_written()
    try:
        run_stages(stages)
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
        folder.withdraw([folder.package, *folder.shippable(stages.job.precision)])
        report.files = {role: file for role, file in report.files.items() if role in ("source", "plan")}
    elif not report.passed:
        folder.withdraw([folder.package])
        report.files.pop("package", None)
    if stages.cache:
        stages.cache.evict()
        report.warnings += stages.cache.warnings


def _record_false_start(report: Report, error: OnnxAmpError, folder: OutFolder, asked: Destinations) -> None:
    """The last run's verdict and outputs must not stand for this one. A mistyped name makes no folder."""
    report.stop = _stop_for(error)
    with suppress(OnnxAmpError):  # the first error is the one to tell
        earlier = [(kind, folder.report(kind)) for kind in Format if folder.report(kind) in folder.owned()]
        wanted = _merged(earlier, asked)
        report.files = _entries((kind, path) for kind, path in wanted if path != STANDARD_OUTPUT)
        with folder.held() if earlier else nullcontext():
            if earlier:
                named = _in_usual_places(wanted, folder)
                report.warnings += folder.start(named, given_up=named)
            write.write(report, wanted)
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
