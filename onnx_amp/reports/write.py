"""Puts a report in files, in the formats asked for."""

import os
import sys
from collections.abc import Iterable
from enum import StrEnum
from pathlib import Path

from onnx_amp.errors import InputError
from onnx_amp.files import StrPath, same_file, write_text
from onnx_amp.reports.junit import to_junit
from onnx_amp.reports.markdown import to_markdown
from onnx_amp.reports.report import Report

STANDARD_OUTPUT = Path("-")
_NEVER_READ = ".html", ".md", ".xml"


class Format(StrEnum):
    JSON = "json"
    JUNIT = "junit"
    MARKDOWN = "markdown"
    HTML = "html"


Destinations = list[tuple[Format, Path]]


def destinations(**paths: StrPath | None) -> Destinations:
    """From keywords named after the formats. No two may share a file, or standard output."""
    asked = [(Format(name), Path(path)) for name, path in paths.items() if path is not None]
    for index, (kind, path) in enumerate(asked):
        for earlier, taken in asked[:index]:
            if same_file(path, taken):
                raise InputError(f"--{earlier} and --{kind} both write to {path}. Give each its own file.")
    return asked


def refuse_to_overwrite(wanted: Destinations, kept: Iterable[StrPath]) -> None:
    """A folder in `kept` stands for the files that it holds. `kept` is not read unless a file is wanted."""
    on_disk = [(kind, path) for kind, path in wanted if path != STANDARD_OUTPUT]
    for kind, path in on_disk:
        if os.path.isdir(path):  # noqa: PTH112 - Path's raises on long names
            raise InputError(f"Cannot write the {kind} report to {path}: it is a folder.")
    for other in kept if on_disk else ():
        for kind, path in on_disk:
            if same_file(path, other):
                raise InputError(f"The {kind} report would overwrite {other}. Give it another name.")
            if _is_read_from(path, other):
                raise InputError(f"The {kind} report would overwrite {path}, in the input folder {other}.")


def _is_read_from(path: Path, folder: StrPath) -> bool:
    inside = (path.parent.resolve() / path.name).is_relative_to(Path(folder).resolve())
    return inside and path.suffix not in _NEVER_READ and os.path.isfile(path)  # noqa: PTH113


def render(report: Report, kind: Format) -> str:
    match kind:
        case Format.JSON:
            return report.model_dump_json(indent=2) + "\n"
        case Format.JUNIT:
            return to_junit(report)
        case Format.MARKDOWN:
            return to_markdown(report)
        case Format.HTML:
            from onnx_amp.reports.html import to_html  # most runs need no template engine

            return to_html(report)


def write(report: Report, wanted: Destinations) -> None:
    for kind, path in wanted:
        if path == STANDARD_OUTPUT:
            sys.stdout.flush()
            sys.stdout.buffer.write(render(report, kind).encode())
            sys.stdout.buffer.flush()
        else:
            write_text(path, render(report, kind))


def append_job_summary(report: Report) -> None:
    """GitHub Actions shows this file on the run's page."""
    if summary := os.environ.get("GITHUB_STEP_SUMMARY"):
        try:
            with Path(summary).open("a", encoding="utf-8") as file:
                file.write(f"{to_markdown(report)}\n")
        except OSError as error:  # a verdict must not depend on its decoration
            print(f"warning: cannot append to GITHUB_STEP_SUMMARY: {error.strerror}.", file=sys.stderr)
