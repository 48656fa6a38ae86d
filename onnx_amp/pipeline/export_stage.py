"""The export stage. The export and its check on the samples are cached apart, so new samples need no new trace."""

import gc
from collections.abc import Callable, Sequence
from pathlib import Path

from onnx_amp.checks import Check
from onnx_amp.exporters.result import ON_SAMPLES, Export
from onnx_amp.operations.export_samples import UserSamples
from onnx_amp.pipeline.cache import Made
from onnx_amp.pipeline.definition import Stage
from onnx_amp.pipeline.recipes import Recipe
from onnx_amp.reports.report import Report

Get = Callable[[str, Sequence[object] | None, Callable[[], Made]], tuple[Report, bool]]
"""Fetches or makes a stage's result, and says whether the cache had it."""


class _ChangedError(Exception):
    """The source's files changed during the export, whose result must not be stored as that of the old files."""

    def __init__(self, report: Report) -> None:
        self.report = report


def export_checked(
    recipe: Recipe,
    path: Path,
    samples: UserSamples | None,
    samples_key: Callable[[], object],
    get: Get,
    files_of: Callable[[Path], list[Path]],
) -> tuple[Export, bool]:
    """Puts the export at `path`, and says whether it came from the cache. `samples_key` may read that file."""
    fingerprint = recipe.source_fingerprint()
    on_samples: list[Check] = []

    def export() -> Made:
        done = recipe.export(path, samples)
        on_samples.extend(check for check in done.checks if check.name.startswith(ON_SAMPLES))
        done.checks = [check for check in done.checks if check not in on_samples]
        report = Report(command="export", model=done.source, export=done)
        if fingerprint and recipe.source_fingerprint() != fingerprint:
            raise _ChangedError(report)
        return Made(report, files_of(path))

    def check() -> Made:
        if samples and not on_samples:
            on_samples.append(recipe.check_earlier_export(path, samples))
        return Made(Report(command="export", model=recipe.name, checks=on_samples))

    try:
        made, hit = get(Stage.EXPORT, [fingerprint] if fingerprint else None, export)
    except _ChangedError as changed:
        made, hit, fingerprint = changed.report, False, None
    if samples and fingerprint:
        depends = [fingerprint, samples_key(), samples.state]
        on_samples = get("export-check", depends, check)[0].checks
    gc.collect()  # a framework's model is full of cycles, and its memory is wanted for the conversion
    assert made.export is not None
    return made.export.model_copy(update={"path": str(path), "checks": [*made.export.checks, *on_samples]}), hit
