"""States the verdict in a word, and says in a few sentences whether the model may be shipped and on what evidence."""

import math
from typing import NamedTuple

from onnx_amp.analysis.proof import OVERFLOW_CHECK, Proof
from onnx_amp.checks import Check, Status
from onnx_amp.metrics.result import Validation
from onnx_amp.reports.report import Report, Verdict
from onnx_amp.text import counted, number

# These metrics can stand for a whole task. Scores against labels come first, and then those against FP32's answers.
_LEADING_METRICS = (
    *("accuracy", "map", "miou", "wer", "cer", "few-shot", "recall", "f1", "exact-match", "ndcg"),
    *("f1-vs-fp32", "exact-match-vs-fp32", "ndcg-vs-fp32", "map-vs-fp32", "iou", "psnr", "same-token", "word-error"),
    *("neighbours", "mean-cosine", "answers-changed", "clear-answers", "clear-flips", "mismatch"),
)
SENTENCE_METRICS = "answers-changed", "clear-flips"  # Their figures say what they count.


class Headline(NamedTuple):
    word: str
    sentence: str


class LeadingFigure(NamedTuple):
    """Holds the one figure that stands for the model's task. Both fields are empty if there is none."""

    check_name: str
    text: str


def headline(report: Report) -> Headline | None:
    """Returns the headline, or None for a command that only looks and found nothing to say."""
    word, *sentences = _word_and_sentences(report)
    if any(search.timed_out for search in report.searches):
        sentences.append("The search was cut short by --time-limit.")
    if report.export and report.export.left_out:  # The verdict is not about the whole of the model that was named.
        hint = " Use --whole to export all of it." if report.export.is_encoder_alone else ""
        sentences.append(f"The export leaves out {report.export.left_out}.{hint}")
    sentence = " ".join(filter(None, sentences))
    return Headline(word, sentence) if sentence else None


def check_detail(check: Check, report: Report) -> str:
    """Returns a check's detail as it is shown, without the runtime's name if the headline gives the same one."""
    if report.validation is None:
        return check.detail
    is_unproved = check.name == OVERFLOW_CHECK and check.status is Status.NOT_RUN
    detail = check.detail.replace(f" ({report.validation.runtime})", "")
    return f"tested on the samples only; {detail}" if is_unproved else detail


def leading_figure(validation: Validation) -> LeadingFigure:
    """Returns the figure that best stands for the model's task.

    A labelled score that the user has limited comes first. One that may mean nothing is never chosen.
    """
    checked = {check.name for check in validation.checks}
    by_rank: dict[tuple[bool, int], list[tuple[str, str, str]]] = {}
    for metric, output, figure in validation.figures():
        kind = metric.partition("(")[0]
        if kind in _LEADING_METRICS and not figure.doubt:
            name = f"{metric} of {output}"
            text = figure.text if kind in SENTENCE_METRICS else f"{metric} {figure.text}"
            is_limited_score = figure.candidate is not None and name in checked
            by_rank.setdefault((not is_limited_score, _LEADING_METRICS.index(kind)), []).append((name, output, text))
    if not by_rank:
        return LeadingFigure("", "")
    (name, output, text), *others = by_rank[min(by_rank)]
    # One output's figure must not pass for that of them all.
    return LeadingFigure(name, f"in {output}, {text}" if others else text)


def _word_and_sentences(report: Report) -> list[str]:
    """Returns the verdict's word, and then its sentences."""
    skipped = [check.name for check in report.checks_that(Status.NOT_RUN) if check.name != OVERFLOW_CHECK]
    not_run = f"Not run: {', '.join(skipped)}." if skipped else ""
    proof, validation = report.proof, report.validation
    overflow = _overflow(proof) if proof else ""
    if failed := report.checks_that(Status.FAILED):
        first = f"{failed[0].name}: {check_detail(failed[0], report).rstrip('.')}."
        others = f"And {counted(len(failed) - 1, 'more failed check')}." if len(failed) > 1 else ""
        return ["Failed", "Do not ship it.", first, others, _evidence(report)]
    if report.stop:
        return ["Blocked", report.stop.message, _evidence(report)]
    is_passed = report.verdict is Verdict.PASSED
    if validation and is_passed:
        proved = "" if proof and proof.first else overflow  # The table of checks says what was tested instead.
        return ["Passed", _shipping_advice(report, validation), _evidence(report), proved, not_run]
    if report.command in ("convert", "run"):
        return ["Not validated", "Do not ship it yet: with no samples, its accuracy was not measured.", overflow]
    outcome = f"{counted(len(report.checks_that(Status.PASSED)), 'check')} passed." if is_passed else ""
    if report.command == "build":
        outcome = "The engine was built. Do not ship it yet: only a run on a GPU shows the engine's accuracy."
    return ["Passed" if is_passed else "Done", outcome, overflow, not_run]


def _overflow(proof: Proof) -> str:
    if proof.first:
        return "Overflow is not ruled out for every input."
    return f"Overflow is {proof.claim}{', which --verbose lists' if proof.assumptions else ''}."


def _shipping_advice(report: Report, validation: Validation) -> str:
    """Says whether a model that passed may be shipped. It claims no more than was limited, checked and run."""
    if not any(check.limit is not None and check.limit < math.inf for check in validation.checks):
        return "Nothing broke, but no limit was set on the error, so judge the figures yourself."
    if validation.weak_evidence:
        return "Within budget, but on synthetic inputs: try real ones before you ship it."
    if any(check.status is Status.NOT_RUN for check in validation.checks):
        return "Within budget, but only partly checked: see what was not run before you ship it."
    if validation.warnings:
        count = len({*report.warnings, *validation.warnings})
        return f"Within budget, with {counted(count, 'warning')} to read before you ship it."
    if report.command == "diagnose":  # That command makes fewer checks than validate does.
        return "Within budget."
    return "Accurate enough to ship, as far as the CPU can show." if validation.emulated else "Accurate enough to ship."


def _evidence(report: Report) -> str:
    """Gives the task's figure and the drift, and says on what and by what they were measured."""
    if (validation := report.validation) is None:
        return ""
    budget, task = validation.drift_limit, validation.task
    name, figure = leading_figure(validation)
    failed = [check.name for check in report.checks_that(Status.FAILED)]  # Those give their own figures.
    figures = [figure] if figure and name not in failed else []
    drift = number(validation.drift)
    if (validation.drift_on_all or 0) > validation.drift:  # The search takes the worst sample, so it is not held out.
        drift += f" ({number(validation.drift_on_all or 0)} on all the samples)"
    if task and task.replaces_limits:
        figures.append(f"judged by the limits for {task.name}, and not by its drift of {drift}")
    elif budget is not None and not failed:
        figures.append(f"drift {drift}, budget {number(budget)}")
    noun = "built-in sample" if validation.data.startswith("built-in") else "sample"
    noun = noun if validation.drift_on_all is None else f"held-out {noun}"
    items = counted(validation.items or validation.samples, "synthetic input" if validation.weak_evidence else noun)
    stress = f" and {counted(len(validation.stress), 'stress input')}" if validation.stress else ""
    result = f"Result: {'; '.join(figures)}. " if figures else ""
    return f"{result}Measured on {items}{stress} ({validation.runtime})."
