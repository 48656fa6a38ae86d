"""Runs a whole pipeline, from a model's source to its reports."""

import inspect
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

from onnx_amp.errors import CRASH_STATUS, InputError, OnnxAmpError
from onnx_amp.files import StrPath, require_writable, unwound_when_cancelled
from onnx_amp.metrics.specs import Metric
from onnx_amp.operations.build import build
from onnx_amp.operations.convert import convert
from onnx_amp.operations.guard import protect, source_files
from onnx_amp.operations.recipe import find_recipe
from onnx_amp.options.choices import PrecisionName
from onnx_amp.options.declared import ReportOptions, RunOptions
from onnx_amp.pipeline.cache_keys import library_versions
from onnx_amp.pipeline.definition import Stage, find_pipeline
from onnx_amp.pipeline.gate import run_stages
from onnx_amp.pipeline.job import Job
from onnx_amp.pipeline.origin import ModelIdentity
from onnx_amp.pipeline.package import package_files
from onnx_amp.pipeline.run_outputs import RunOutputs, merged_destinations, stop_for
from onnx_amp.pipeline.stage_cache import StageCache
from onnx_amp.pipeline.stages import Stages
from onnx_amp.reports import write
from onnx_amp.reports.earlier import remove_earlier_reports
from onnx_amp.reports.privacy import hide_samples
from onnx_amp.reports.report import Report, Stop
from onnx_amp.reports.write import Destinations, Format
from onnx_amp.samples.sample import Data
from onnx_amp.samples.sources import sample_files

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
    show_samples: bool = True,
    cache: bool = True,
    cache_dir: StrPath | None = None,
    refresh: bool = False,
    json: StrPath | None = None,
    junit: StrPath | None = None,
    markdown: StrPath | None = None,
    html: StrPath | None = None,
    **options: Any,
) -> Report:
    """Runs a pipeline on a recipe, or on any source that `export` takes, into `out` (build/NAME).

    It takes every option of `convert` and `build` too. They replace the recipe's, and lists add to them.

    A missed budget, a regression against the report at `compare`, or a required stage that could not run
    gives a report whose `passed` is False. Bad input raises InputError. The reports are written either way.
    """
    keywords = {**locals(), **options, "cache": bool(cache)}
    with unwound_when_cancelled():
        try:
            run.__signature__.bind(model, **options)  # type: ignore[attr-defined]  # It refuses an unknown keyword.
            if not isinstance(model, str | os.PathLike):
                raise InputError(f"run takes a recipe or a path, not a {type(model).__name__}. Export it first.")
            # An iterator can be read only once.
            keywords = {key: list(value) if isinstance(value, Iterator) else value for key, value in keywords.items()}
            origin = ModelIdentity.of(model)
            files = _file_options(model, keywords)
            reads = _files_read(model, pipeline)
            report = Report(command="run", model=origin.name, pipeline=Path(pipeline).stem, versions=library_versions())
        except BaseException as error:
            report_bad_options(error, model, keywords)
            raise
        with RunOutputs.opened(origin, out, files, reads) as outputs:
            stages, wanted = _start(model, keywords, files, reads, outputs, report)
            _carry_out(stages, outputs, wanted)
    return report


def _signature_with_every_option() -> inspect.Signature:
    """Returns what `help(run)` shows, with the keywords of `convert` and `build` in place of `**options`."""
    own = inspect.signature(run)
    parameters = {name: each for name, each in own.parameters.items() if each.kind is not each.VAR_KEYWORD}
    for function in convert, build:
        for name, each in inspect.signature(function).parameters.items():
            if name in RunOptions.declared():
                parameters.setdefault(name, each.replace(default=None))
    return own.replace(parameters=list(parameters.values()))


run.__signature__ = _signature_with_every_option()  # type: ignore[attr-defined]


def report_bad_options(error: BaseException, model: object, given: Mapping[str, Any]) -> None:
    """Ends a run whose options could not be read, so that the last run's verdict does not stand for it.

    Any path among the `given` values may be an input, except those of the folder and the reports.
    """
    paths = {name: _paths_in(value) for name, value in given.items()}
    out = next(iter(paths.pop("out", [])), None)
    with suppress(OnnxAmpError):  # The user is told of the first error.
        reports = ReportOptions(**{name: path for name in ReportOptions.declared() for path in paths.pop(name, [])})
        reads = [file for path in chain(*paths.values()) for file in sample_files(path)]
        named = model if isinstance(model, str | os.PathLike) else None
        reads += source_files(named) if named else []
        if named is None and out is None:
            remove_earlier_reports(reports.given.values(), inputs=reads)
            return
        origin = ModelIdentity.of(named) if named else ModelIdentity()
        with RunOutputs.opened(origin, out, RunOptions(**reports.given), reads) as outputs:
            outputs.publish_error(Report(command="run", model=origin.name), error, [])


def _paths_in(value: object) -> list[StrPath]:
    entries = value if isinstance(value, list | tuple) else [value]
    return [entry for entry in entries if isinstance(entry, str | os.PathLike) and entry]


def _file_options(model: StrPath, keywords: Mapping[str, Any]) -> RunOptions:
    """Returns the options that name files, the recipe's included."""
    files = RunOptions.among({key: keywords.get(key) for key, each in RunOptions.declared().items() if each.type.use})
    with suppress(InputError):  # `Job` reports the error.
        return find_recipe(model).options.updated(**files.given)
    return files


def _files_read(model: StrPath, pipeline: StrPath) -> list[Path]:
    """Returns the files that the model's source and the pipeline are read from."""
    reads = list(source_files(model, with_written=False))
    with suppress(InputError):  # `Job` reports the error.
        reads.append(find_pipeline(pipeline))
    return reads


def _start(
    model: StrPath,
    keywords: Mapping[str, Any],
    files: RunOptions,
    reads: list[Path],
    outputs: RunOutputs,
    report: Report,
) -> tuple[Stages, Destinations]:
    """Checks all that can be checked before any work, and publishes reports that say the run is under way."""
    folder = outputs.folder
    asked: Destinations = []
    try:
        # The files are guarded first, since a mistake in any other option is written to the reports.
        unwritable = {name: error for name in files.given if (error := _write_error(files, name))}
        files = RunOptions(**{name: value for name, value in files.given.items() if name not in unwritable})
        _protect(files, reads, outputs, report.model)
        asked = write.destinations(files)
        if outputs.origin.recipe is None:  # The guard does not know what the recipe names, so no content is replaced.
            asked = [(kind, path) for kind, path in asked if not (os.path.isfile(path) and path.stat().st_size)]
        if unwritable:
            raise next(iter(unwritable.values()))
        job = Job(model, RunOptions.among(keywords), outputs.staged)
        cache = StageCache(job)
        usual = [(kind, folder.report(kind)) for kind in dict.fromkeys(map(Format, ["json", *job.pipeline.reports]))]
        # The package of a folder of graphs gets its names only after the export.
        is_package_known = Stage.PACKAGE in job.pipeline.stages and not folder.of_graphs
        package = package_files(folder.package, report.model, job.precision) if is_package_known else []
        outputs.refuse_to_overwrite([*folder.artifacts(job.precision), *package, *(path for _, path in usual)])
        wanted = merged_destinations(usual, asked)
        outputs.publish(Report(command="run", model=report.model, stop=_UNFINISHED), write.files_among(wanted))
    except BaseException as error:
        outputs.publish_error(report, error, asked)
        raise
    return Stages(job, report, cache), wanted


def _protect(files: RunOptions, reads: list[Path], outputs: RunOutputs, name: str) -> None:
    """Refuses a run whose outputs would replace one of its inputs, or each other."""
    folder = outputs.folder
    folder.require_outside_models(Path(value) for option, value in files.given.items() if files.is_written(option))
    artifacts = [path for path in folder.artifacts(*PrecisionName) if path not in folder.model_folders]
    writes = dict.fromkeys([*artifacts, *folder.reports, *outputs.earlier_files()])
    packaged = chain(*(package_files(folder.package, name, precision) for precision in PrecisionName))
    writes_unnamed = [path for path in writes if path not in outputs.named_reports]
    protect(files, reads=reads, writes=writes_unnamed, reserved=[*packaged, folder.ledger, folder.last_good])


def _write_error(files: RunOptions, name: str) -> InputError | None:
    """Returns why the option's file cannot be written, or None if it can be or is only read."""
    try:
        if files.is_written(name):
            require_writable(files.given[name])
    except InputError as error:
        return error
    return None


def _carry_out(stages: Stages, outputs: RunOutputs, wanted: Destinations) -> None:
    """Runs the stages, and publishes the result however they end."""
    report = stages.report
    store = stages.cache.store
    try:
        run_stages(stages)
        missed = report.validation is not None and not report.validation.passed
        if missed or any(kind is Format.HTML for kind, _ in wanted):
            stages.diagnose()
        if store:
            store.evict()
    except BaseException as error:
        report.stop = stop_for(error)
        outputs.add_last_good_note(error)
        raise
    finally:
        report.warnings += store.warnings if store else []
        if not stages.job.options.show_samples:
            hide_samples(report)
        outputs.publish_result(report, wanted, stages.job.options.save_plan)
