"""Exports the model and checks it on the samples. The two are cached apart, so new samples need no new trace."""

import gc

from onnx_amp.checks import Check
from onnx_amp.exporters.result import ON_SAMPLES, Export
from onnx_amp.pipeline.cache import StageOutput
from onnx_amp.pipeline.definition import Stage
from onnx_amp.pipeline.job import Job
from onnx_amp.pipeline.out_folder import files_of_model
from onnx_amp.pipeline.stage_cache import StageCache
from onnx_amp.reports.report import Report


class _SourceChangedError(Exception):
    """The source's files changed during the export, whose result must not be stored as that of the old files."""

    def __init__(self, report: Report) -> None:
        self.report = report


def export_checked(job: Job, cache: StageCache) -> tuple[Export, bool]:
    """Puts the export in the job's folder. Returns its record, and whether it came from the cache."""
    recipe = job.recipe
    samples = job.user_samples
    path = job.folder.source
    fingerprint = recipe.source_fingerprint()
    on_samples: list[Check] = []

    def export() -> StageOutput:
        exported = recipe.export(path, samples)
        on_samples.extend(check for check in exported.checks if check.name.startswith(ON_SAMPLES))
        exported.checks = [check for check in exported.checks if check not in on_samples]
        report = Report(command="export", model=exported.source, export=exported)
        if fingerprint and recipe.source_fingerprint() != fingerprint:
            raise _SourceChangedError(report)
        return StageOutput(report, files_of_model(path))

    def check() -> StageOutput:
        if samples and not on_samples:
            on_samples.append(recipe.check_earlier_export(path, samples))
        return StageOutput(Report(command="export", model=recipe.name, checks=on_samples))

    try:
        made, is_cached = cache.get(Stage.EXPORT, [fingerprint] if fingerprint else None, export)
    except _SourceChangedError as changed:
        made, is_cached = changed.report, False
        fingerprint = None
    if samples and fingerprint:
        depends = [fingerprint, cache.samples_key, samples.state]
        on_samples = cache.get("export-check", depends, check).report.checks
    gc.collect()  # A framework's model is full of cycles, and the conversion needs its memory.
    assert made.export is not None
    checks = [*made.export.checks, *on_samples]
    return made.export.model_copy(update={"path": str(path), "checks": checks}), is_cached
