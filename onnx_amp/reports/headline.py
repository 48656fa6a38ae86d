"""States the verdict in a word, and says in a few sentences whether the model may be shipped and on what evidence."""

import math
from typing import NamedTuple

from onnx_amp.analysis.proof import OVERFLOW_CHECK
from onnx_amp.checks import Check, Status
from onnx_amp.metrics.result import Validation
from onnx_amp.reports.report import Report, Verdict
from onnx_amp.text import counted, number

# These metrics can stand for a whole task. Scores against labels come first, and then those against FP32's answers.
_LEADING = (
    *("accuracy", "map", "miou", "wer", "cer", "few-shot", "recall", "f1", "exact-match", "ndcg"),
    *("f1-vs-fp32", "exact-match-vs-fp32", "ndcg-vs-fp32", "map-vs-fp32", "iou", "psnr", "same-token", "word-error"),
    *("neighbours", "mean-cosine", "answers-changed", "clear-answers", "clear-flips", "mismatch"),
)
SENTENCES = "answers-changed", "clear-flips"  # Their figures say what they count.


class Headline(NamedTuple):
    word: str
    sentence: str


def headline(report: Report) -> Headline | None:
    """Returns the headline, or None for a command that only looks and found nothing to say."""
    word, *sentences = _verdict(report)
    if any(search.timed_out for search in report.searches):
        sentences.append("The search was cut short by --time-limit.")
    if report.export and report.export.left_out:  # The verdict is not about the whole of the model that was named.
        hint = " Use --whole to export all of it." if report.export.is_encoder_alone else ""
        sentences.append(f"The export leaves out {report.export.left_out}.{hint}")
    return Headline(word, sentence) if (sentence := " ".join(filter(None, sentences))) else None


def detail_of(check: Check, report: Report) -> str:
    """Returns a check's detail as it is shown. It names its runtime only if the verdict line names another."""
    if report.validation is None:
        return check.detail
    is_unproved = check.name == OVERFLOW_CHECK and check.status is Status.NOT_RUN
    detail = check.detail.replace(f" ({report.validation.runtime})", "")
    return f"tested on the samples only; {detail}" if is_unproved else detail


def task_figure(validation: Validation) -> tuple[str, str]:
    """Returns the name that a check on the task's own figure has, and that figure in words. Both may be empty.

    A labelled score that the user has limited comes first. One that may mean nothing is never chosen.
    """
    checked = {check.name for check in validation.checks}
    ranked: dict[tuple[bool, int], list[tuple[str, str, str]]] = {}
    for metric, output, figure in validation.figures():
        if (kind := metric.partition("(")[0]) in _LEADING and not figure.doubt:
            name, text = f"{metric} of {output}", figure.text if kind in SENTENCES else f"{metric} {figure.text}"
            rank = figure.candidate is None or name not in checked, _LEADING.index(kind)
            ranked.setdefault(rank, []).append((name, output, text))
    (name, output, text), *others = ranked[min(ranked)] if ranked else [("", "", "")]
    return name, f"in {output}, {text}" if others else text  # One output's figure must not pass for all of theirs.


def _verdict(report: Report) -> list[str]:
    """Returns the verdict's word, and then its sentences."""
    skipped = [check.name for check in report.checks_that(Status.NOT_RUN) if check.name != OVERFLOW_CHECK]
    not_run = f"Not run: {', '.join(skipped)}." if skipped else ""
    proof, validation = report.proof, report.validation
    overflow = f"Overflow is {'not ruled out for every input' if proof.first else proof.claim}." if proof else ""
    if failed := report.checks_that(Status.FAILED):
        first = f"{failed[0].name}: {detail_of(failed[0], report).rstrip('.')}."
        others = f"And {counted(len(failed) - 1, 'more failed check')}." if failed[1:] else ""
        return ["Failed", "Do not ship it.", first, others, _measured(report)]
    if report.stop:
        return ["Blocked", report.stop.message, _measured(report)]
    is_passed = report.verdict is Verdict.PASSED
    if validation and is_passed:
        proved = "" if proof and proof.first else overflow  # The table of checks says what was tested instead.
        return ["Passed", _permission(report.command, validation), _measured(report), proved, not_run]
    if report.command in ("convert", "run"):
        return ["Not validated", "Do not ship it yet: with no samples, its accuracy was not measured.", overflow]
    outcome = f"{counted(len(report.checks_that(Status.PASSED)), 'check')} passed." if is_passed else ""
    if report.command == "build":
        outcome = "The engine was built. Do not ship it yet: build does not measure accuracy."
    return ["Passed" if is_passed else "Done", outcome, overflow, not_run]


def _permission(command: str, validation: Validation) -> str:
    """Says whether a model that passed may be shipped. It claims no more than was limited, checked and run."""
    if not any(check.limit is not None and check.limit < math.inf for check in validation.checks):
        return "Nothing broke, but no limit was set on the error, so judge the figures yourself."
    if validation.weak_evidence:
        return "Within budget, but on synthetic inputs: try real ones before you ship it."
    if any(check.status is Status.NOT_RUN for check in validation.checks):
        return "Within budget, but only partly checked: see what was not run before you ship it."
    if validation.warnings:
        return f"Within budget, with {counted(len(validation.warnings), 'warning')} to read before you ship it."
    if command == "diagnose":  # It makes fewer checks than validate does.
        return "Within budget."
    return "Accurate enough to ship, as far as the CPU can show." if validation.emulated else "Accurate enough to ship."


def _measured(report: Report) -> str:
    """Gives the task's figure and the drift, and says on what and by what they were measured."""
    if (validation := report.validation) is None:
        return ""
    budget, task = validation.drift_limit, validation.task
    name, figure = task_figure(validation)
    failed = [check.name for check in report.checks_that(Status.FAILED)]  # Those give their own figures.
    figures = [figure] if figure and name not in failed else []
    if task and task.replaces_limits:
        figures.append(f"judged as {task.name}, at a drift of {number(validation.drift)}")
    elif budget is not None and not failed:
        figures.append(f"drift {number(validation.drift)}, budget {number(budget)}")
    items = counted(validation.items or validation.samples, "synthetic input" if validation.weak_evidence else "sample")
    stress = f" and {counted(len(validation.stress), 'stress input')}" if validation.stress else ""
    result = f"Result: {'; '.join(figures)}. " if figures else ""
    return f"{result}Measured on {items}{stress} ({validation.runtime})."
