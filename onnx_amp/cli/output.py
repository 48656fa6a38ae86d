"""Where every command's result goes: the closing table, the report files, and the exit status."""

from contextlib import nullcontext
from typing import TYPE_CHECKING

import typer

from onnx_amp.files import STANDARD_OUTPUT
from onnx_amp.options.declared import JsonOption
from onnx_amp.outputs.publish import Publication
from onnx_amp.text import visible

if TYPE_CHECKING:
    from onnx_amp.reports.report import Report


def finish(report: "Report", reports: JsonOption, publication: Publication | None = None) -> None:
    """The reports are published together with the outputs that `publication` holds."""
    from onnx_amp.reports import write

    with nullcontext(publication) if publication else Publication() as publishing:
        write.write(report, write.destinations(reports), publishing)
    conclude(report, reports)


def conclude(report: "Report", reports: JsonOption) -> None:
    """Where standard output carries a document, only a refusal is shown, on standard error."""
    from onnx_amp.reports.headline import headline
    from onnx_amp.reports.terminal import show

    if STANDARD_OUTPUT not in reports.given.values():
        show(report)
    elif not report.passed and (verdict := headline(report)):
        typer.echo(f"{verdict.word}: {visible(verdict.sentence)}", err=True)
    if not report.passed:
        raise typer.Exit(report.exit_status)
