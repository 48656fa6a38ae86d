"""Sends a command's result to the closing table, the report files and the exit status."""

from contextlib import nullcontext
from typing import TYPE_CHECKING

import typer

from onnx_amp.files import STANDARD_OUTPUT
from onnx_amp.options.declared import JsonOption
from onnx_amp.outputs.publish import Publication

if TYPE_CHECKING:
    from onnx_amp.reports.report import Report


def finish(
    report: "Report", reports: JsonOption, publication: Publication | None = None, *, verbose: bool = False
) -> None:
    """Publishes the reports together with the outputs that `publication` holds."""
    from onnx_amp.reports import write

    with nullcontext(publication) if publication else Publication() as publishing:
        write.write(report, write.destinations(reports), publishing)
    conclude(report, reports, verbose=verbose)


def conclude(report: "Report", reports: JsonOption, *, verbose: bool = False) -> None:
    """Shows the result and exits.

    If standard output carries a document, the table goes to standard error, and only on a refusal or on request.
    """
    from rich.console import Console

    from onnx_amp.reports.terminal import show

    if STANDARD_OUTPUT not in reports.given.values():
        show(report, verbose=verbose)
    elif verbose or not report.passed:
        show(report, Console(stderr=True), verbose=verbose)
    if not report.passed:
        raise typer.Exit(report.exit_status)
