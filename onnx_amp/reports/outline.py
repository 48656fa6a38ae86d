"""Decides which sections a report has, and in what order."""

from collections.abc import Callable, Iterable, Iterator

from onnx_amp.checks import Check, Status
from onnx_amp.reports import accuracy_sections, change_sections, model_sections, runtime_sections
from onnx_amp.reports.report import Report, StageRun
from onnx_amp.reports.section import Block, Section, Table
from onnx_amp.text import counted, size

_CHECKS_SHOWN = 10


def check_table(checks: Iterable[Check], report: Report) -> Table:
    """Returns the checks with failures first. The section on drift names the runtime, so the rows do not repeat it."""
    ordered = sorted(checks, key=lambda check: check.status is not Status.FAILED)
    named = f" ({report.validation.runtime})" if report.validation else ""
    rows = [(check.status, check.name, check.detail.removesuffix(named)) for check in ordered]
    return Table(("Result", "Check", "Detail"), rows, self_evident=True)


def _checks(report: Report) -> Iterator[Block]:
    """Yields the checks.

    Only passes are left out: those that the export's line sums up, and those of very many outputs.
    """
    told = report.export.checks if report.export and report.command == "run" else []
    passes = [check for check in report.checks_that(Status.PASSED) if check not in told]
    passes.sort(key=lambda check: "regression" not in check.name)  # Whoever gave --compare looks for these.
    others = [check for check in report.checks if check.status is not Status.PASSED]
    room = max(0, _CHECKS_SHOWN - len(others))
    if shown := passes[:room] + others:
        yield check_table(shown, report)
    if hidden := passes[room:]:
        yield f"{counted(len(hidden), 'more check')} passed."


def _diagnosis(report: Report) -> Iterator[Block]:
    """Yields the diagnosis only where it is wanted.

    A pipeline traces every model for its page, but a pass needs no explaining.
    """
    if report.command == "diagnose" or report.checks_that(Status.FAILED):
        yield from accuracy_sections.diagnosis(report)


def files(report: Report) -> Iterator[Block]:
    if report.files:
        rows = [(role, size(file.size) if file.size else "", file.path) for role, file in report.files.items()]
        yield Table(("File", "Size", "Path"), rows, figures=(1,), self_evident=True)


def stages(report: Report) -> Iterator[Block]:
    def outcome(stage: StageRun) -> str:
        return f"{stage.seconds:.1f} s" if stage.outcome == "done" and stage.seconds >= 0.05 else stage.outcome

    if report.stages:
        yield ", ".join(f"{stage.name} {outcome(stage)}" for stage in report.stages)


_OUTLINE: dict[str, Callable[[Report], Iterable[Block]]] = {
    "Versions": runtime_sections.versions,
    "Devices": runtime_sections.devices,
    "Findings": runtime_sections.findings,
    "Export": model_sections.export_facts,
    "Precision": model_sections.precision,
    "Kept FP32": model_sections.kept,
    "Task": accuracy_sections.task_figures,
    "Drift": accuracy_sections.drift,
    "Baseline": accuracy_sections.baseline,
    "Diagnosis": _diagnosis,
    "Engine": runtime_sections.engine,
    "Speed": runtime_sections.speed,
    "Changes": change_sections.since_earlier,
    "Checks": _checks,
    "Assumed": model_sections.assumed,
    "Warnings": lambda report: report.warnings,
    "Stages": stages,
    "Files": files,
}


def sections(report: Report) -> list[Section]:
    return [Section(title, blocks) for title, part in _OUTLINE.items() if (blocks := list(part(report)))]
