"""Puts a report in files, in the formats asked for."""

import os
import sys
from enum import StrEnum
from pathlib import Path

from onnx_amp.files import STANDARD_OUTPUT, is_stream, writing
from onnx_amp.options.declared import JsonOption
from onnx_amp.outputs.publish import Publication
from onnx_amp.outputs.staging import as_published
from onnx_amp.reports.junit import to_junit
from onnx_amp.reports.markdown import to_markdown
from onnx_amp.reports.privacy import hide_samples
from onnx_amp.reports.report import Report
from onnx_amp.reports.strings import map_strings


class Format(StrEnum):
    JSON = "json"
    JUNIT = "junit"
    MARKDOWN = "markdown"
    HTML = "html"


Destinations = list[tuple[Format, Path]]
_WITHOUT_PATHS = {"plan", "peaks", "bounds"}  # These parts of a report are large, and name no file.


def destinations(options: JsonOption) -> Destinations:
    """Returns each format that the options ask for, with its path."""
    return [(kind, options.given[kind]) for kind in Format if kind in options.given]


def render(report: Report, kind: Format) -> str:
    match kind:
        case Format.JSON:
            return report.to_json()
        case Format.JUNIT:
            return to_junit(report)
        case Format.MARKDOWN:
            return to_markdown(report)
        case Format.HTML:
            from onnx_amp.reports.html import to_html  # Most runs need no template engine.

            return to_html(report)


def write(report: Report, wanted: Destinations, publication: Publication) -> None:
    """Publishes the report together with whatever else is staged."""
    stage_files(report, wanted, publication)
    publication.commit()
    send_to_streams(report, wanted)


def stage_files(report: Report, wanted: Destinations, publication: Publication) -> list[Path]:
    """Gives the report its final paths, and stages it under each name that is a file's. Returns the staged files."""
    if report.passed:
        publication.require(Path(entry.path) for entry in report.files.values())
    for name in type(report).model_fields.keys() - _WITHOUT_PATHS:
        setattr(report, name, map_strings(as_published, getattr(report, name)))
    staged = []
    for kind, path in reversed(files_among(wanted)):  # Programs wait for the JSON, so it must arrive last.
        staged.append(publication.file(path, has_verdict=True))
        _write_file(report, kind, staged[-1])
    return staged


def send_to_streams(report: Report, wanted: Destinations) -> None:
    """Writes to standard output and to pipes. That cannot be undone, so it comes after the commit."""
    for kind, path in wanted:
        if path == STANDARD_OUTPUT:
            sys.stdout.flush()
            sys.stdout.buffer.write(render(report, kind).encode(errors="backslashreplace"))
            sys.stdout.buffer.flush()
        elif is_stream(path):
            _write_file(report, kind, path)


def files_among(wanted: Destinations) -> Destinations:
    """Returns the destinations that are ordinary files, and not standard output or a pipe."""
    return [(kind, path) for kind, path in wanted if path != STANDARD_OUTPUT and not is_stream(path)]


def _write_file(report: Report, kind: Format, path: Path) -> None:
    with writing(path):
        path.write_text(render(report, kind), encoding="utf-8", errors="backslashreplace")


def append_job_summary(report: Report) -> None:
    """Appends the report to the job summary.

    GitHub Actions shows the summary on the run's page, so the samples are always hidden.
    """
    if summary := os.environ.get("GITHUB_STEP_SUMMARY"):
        try:
            with Path(summary).open("a", encoding="utf-8", errors="backslashreplace") as file:
                file.write(f"{to_markdown(hide_samples(report.model_copy()))}\n")
        except OSError as error:  # A verdict must not depend on its decoration.
            print(f"warning: cannot append to GITHUB_STEP_SUMMARY: {error.strerror}.", file=sys.stderr)
