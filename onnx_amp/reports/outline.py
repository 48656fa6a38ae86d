"""Decides which sections a report has, and in what order: a screenful for the terminal, or all of them."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice

from onnx_amp.checks import Check, Status
from onnx_amp.reports import accuracy_sections, change_sections, closing_sections, model_sections, runtime_sections
from onnx_amp.reports.headline import check_detail, headline
from onnx_amp.reports.report import Report, StageRun
from onnx_amp.reports.section import Block, Section, Table
from onnx_amp.reports.terms import glossary
from onnx_amp.text import counted, size

_Outline = dict[str, Callable[[Report], Iterable[Block]]]
_FILES_TO_USE = {
    "convert": ("model", "plan"),
    "build": ("engine",),
    "run": ("model", "engine", "package", "last_good", "html", "report"),
    "validate": (),
    "diagnose": (),
}
"""These commands end with a closing table. Each has the roles of the files that the user goes on with."""


def check_table(checks: Iterable[Check], report: Report) -> Table:
    """Returns the checks with failures first."""
    ordered = sorted(checks, key=lambda check: check.status is not Status.FAILED)
    rows = [(check.status, check.name, check_detail(check, report)) for check in ordered]
    return Table(("Result", "Check", "Detail"), rows, self_evident=True)


def _notable_checks(report: Report) -> Iterator[Block]:
    """Yields each check that failed or did not run, except the failure that the verdict line gives.

    Passed checks are only counted. Those of --compare are listed, since a user who gave that option looks for them.
    """
    told = report.checks_that(Status.FAILED)[:1]
    hidden = [check for check in report.checks_that(Status.PASSED) if "regression" not in check.name]
    if shown := [check for check in report.checks if check not in told and check not in hidden]:
        yield check_table(shown, report)
    if hidden:
        yield f"{counted(len(hidden), 'other check' if told or shown else 'check')} passed, which --verbose lists."


def _diagnosis(report: Report, blocks_after_failure: int | None = None) -> Iterable[Block]:
    """Returns the diagnosis if the user asked for it or a check failed. A pipeline traces every model for its page."""
    blocks = accuracy_sections.diagnosis(report)
    if report.command == "diagnose":
        return blocks
    return islice(blocks, blocks_after_failure) if report.checks_that(Status.FAILED) else []


def files(report: Report, roles: Iterable[str] | None = None) -> Iterator[Block]:
    """Yields a table of the report's files: those in the given `roles`, or all of them."""
    shown = {role: file for role, file in report.files.items() if roles is None or role in roles}
    if rows := [(role, size(file.size) if file.size else "", file.path) for role, file in shown.items()]:
        yield Table(("File", "Size", "Path"), rows, figures=(1,), self_evident=True)


def stages(report: Report) -> Iterator[Block]:
    def outcome(stage: StageRun) -> str:
        return f"{stage.seconds:.1f} s" if stage.outcome == "done" and stage.seconds >= 0.05 else stage.outcome

    if report.stages:
        yield ", ".join(f"{stage.name} {outcome(stage)}" for stage in report.stages)


def _cached_stages(report: Report) -> Iterator[str]:
    if cached := [stage.name for stage in report.stages if stage.outcome == "cached"]:
        yield f"These stages came from the cache, and --refresh runs them again: {', '.join(cached)}."


_GAIN_AND_COST: _Outline = {"Gained": closing_sections.gained, "Cost": closing_sections.cost}
_TAKEAWAYS: _Outline = {**_GAIN_AND_COST, "Next": closing_sections.next_steps}
_CLOSING: _Outline = {
    "Checks": _notable_checks,
    "Warnings": lambda report: report.warnings,
    "Notes": lambda report: [*accuracy_sections.caveats(report), *_cached_stages(report)],
    "Diagnosis": lambda report: _diagnosis(report, blocks_after_failure=1),
    "Changes": change_sections.changed_parts,
    **_GAIN_AND_COST,
    "Baseline": accuracy_sections.baseline,
    "Files": lambda report: files(report, _FILES_TO_USE[report.command]),
    "Next": closing_sections.next_steps,
}
_DETAILS: _Outline = {
    "Versions": runtime_sections.versions,
    "Devices": runtime_sections.devices,
    "Findings": runtime_sections.findings,
    "Export": model_sections.export_facts,
    "Precision": model_sections.precision,
    "Kept FP32": model_sections.kept_in_fp32,
    "Task": accuracy_sections.task_figures,
    "Drift": accuracy_sections.drift,
    "Baseline": accuracy_sections.baseline,
    "Diagnosis": _diagnosis,
    "Engine": runtime_sections.engine,
    "Speed": runtime_sections.speed,
    "Changes": change_sections.since_earlier,
    "Checks": lambda report: [check_table(report.checks, report)] if report.checks else [],
    "Proof": model_sections.proof,
    "Warnings": lambda report: report.warnings,
    "Stages": stages,
    "Files": files,
}


def has_closing_table(report: Report) -> bool:
    """Returns whether the command ends with a screenful of results, and not with every section."""
    return report.command in _FILES_TO_USE


def takeaways(report: Report) -> list[Section]:
    """Returns the gain, the cost and the next step, for a command that makes or judges a model."""
    return _sections_of(report, _TAKEAWAYS) if has_closing_table(report) else []


def sections(report: Report, *, in_full: bool = True) -> list[Section]:
    """Returns every section, or else those of the closing table. The last explains the terms that they use."""
    found = _sections_of(report, _DETAILS) + takeaways(report) if in_full else _sections_of(report, _CLOSING)
    _, sentence = headline(report) or ("", "")
    blocks = (block for section in found if section.title not in ("Files", "Next") for block in section.blocks)
    return found + _sections_of(report, {"Terms": lambda _: glossary(sentence, blocks)})


def _sections_of(report: Report, outline: _Outline) -> list[Section]:
    return [Section(title, blocks) for title, part in outline.items() if (blocks := list(part(report)))]
