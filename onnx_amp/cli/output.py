"""Where every command's result goes: the closing table, the report files, and the exit status."""

from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

import typer

if TYPE_CHECKING:
    from onnx_amp.reports.report import Report


def protect(*kept: Iterable[Path | None], **reports: Path | None) -> None:
    """Before the work: no report may replace one of the command's inputs or other outputs."""
    from onnx_amp.reports import write

    write.refuse_to_overwrite(write.destinations(**reports), filter(None, chain(*kept)))


def finish(
    report: "Report",
    *,
    json: Path | None = None,
    junit: Path | None = None,
    markdown: Path | None = None,
    html: Path | None = None,
) -> None:
    from onnx_amp.reports import write

    wanted = write.destinations(json=json, junit=junit, markdown=markdown, html=html)
    write.refuse_to_overwrite(wanted, (file.path for file in report.files.values()))
    write.write(report, wanted)
    if report.command == "validate":
        write.append_job_summary(report)
    conclude(report, quiet=write.STANDARD_OUTPUT in (json, junit, markdown, html))


def conclude(report: "Report", *, quiet: bool) -> None:
    """With `quiet`, standard output carries a document, so only a refusal is shown, on standard error."""
    from onnx_amp.phrases import visible
    from onnx_amp.reports.headline import headline
    from onnx_amp.reports.terminal import show

    if not quiet:
        show(report)
    elif not report.passed and (verdict := headline(report)):
        typer.echo(f"{verdict.word}: {visible(verdict.sentence)}", err=True)
    if not report.passed:
        raise typer.Exit(report.exit_status)
