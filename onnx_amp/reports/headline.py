"""States the verdict in a word and a sentence."""

from typing import NamedTuple

from onnx_amp.analysis.proof import OVERFLOW_CHECK, Proof
from onnx_amp.checks import Status
from onnx_amp.metrics.result import Validation
from onnx_amp.reports.report import Report, Verdict
from onnx_amp.text import counted, number, percent

_WORTH_EIGHT_BITS = 0.5  # Whole models gain 1.3 to 1.9 times, so with less there is little left to pay for the borders.
_MOST = 0.5
_CONFIDENCE = 0.95


class Headline(NamedTuple):
    word: str
    sentence: str


def headline(report: Report) -> Headline | None:
    """Returns the headline, or None for a command that only looks and found nothing to say."""
    verdict = _verdict(report)
    if verdict and any(search.timed_out for search in report.searches):
        verdict = verdict._replace(sentence=f"{verdict.sentence} The search was cut short by --time-limit.")
    if not (report.export and report.export.left_out):
        return verdict
    # Whatever the verdict, it is not about the whole of the model that the user named.
    word, sentence = verdict or Headline("Done", "")
    hint = " Use --whole to export all of it." if report.export.is_encoder_alone else ""
    return Headline(word, f"{sentence} The export leaves out {report.export.left_out}.{hint}".lstrip())


def _verdict(report: Report) -> Headline | None:
    passed, overflow = report.checks_that(Status.PASSED), _overflow(report.proof)
    skipped = [check for check in report.checks_that(Status.NOT_RUN) if check.name != OVERFLOW_CHECK]
    not_run = f" Not run: {', '.join(check.name for check in skipped)}." if skipped else ""
    if failed := report.checks_that(Status.FAILED):
        # The second check often says where: in which channel, or on which sample.
        told = " ".join(f"{check.name}: {check.detail.rstrip('.')}." for check in failed[:2])
        others = f" And {counted(len(failed) - 2, 'more failed check')}." if failed[2:] else ""
        return Headline("Failed", f"{told}{others}")
    if report.stop:
        return Headline("Blocked", report.stop.message)
    if report.verdict is Verdict.PASSED:
        measured = f"{_drift(report.validation)}{_reach(report)}{_little_gained(report)}"
        return Headline("Passed", f"{counted(len(passed), 'check')} passed.{measured}{overflow}{not_run}")
    if report.command in ("convert", "run"):
        return Headline("Not validated", f"Drift was not measured. Give sample inputs with --data.{overflow}")
    return Headline("Done", f"{overflow}{not_run}".strip()) if overflow or not_run else None


def _little_gained(report: Report) -> str:
    if not ((summary := report.summary) and summary.macs):
        return ""
    if report.search and not summary.low_macs:
        return " The search had to keep every layer in FP32."
    if report.plan and (scheme := report.plan.scheme) and scheme.is_for_weights:
        packed = summary.share_in(scheme)
        return f" Only {percent(packed)} of the work reads {scheme.bits}-bit weights." if packed < _MOST else ""
    is_asked_for = summary.eight_bit or (report.plan and report.plan.scheme)
    if not is_asked_for or summary.eight_bit_share >= _WORTH_EIGHT_BITS:
        return ""
    share = f" Only {percent(summary.eight_bit_share)} of the work is in 8 bits, so FP16 is the better choice."
    is_by_drift = (
        report.quantising
        and report.quantising.search.kept
        and report.validation
        and not report.validation.is_judged_by_task
    )
    return f"{share} Drift decided that; a --task with no --max-drift may allow more." if is_by_drift else share


def _reach(report: Report) -> str:
    """The error of 8 bits depends on the input far more than that of 16, so a rare input may well be the worst."""
    validation, summary = report.validation, report.summary
    if not (validation and validation.items and summary and (summary.eight_bit or report.quantising)):
        return ""
    rarest = 1 - (1 - _CONFIDENCE) ** (1 / validation.items)
    return f" So many samples show the usual error, but can miss one that strikes under {percent(rarest)} of inputs."


def _overflow(proof: Proof | None) -> str:
    if proof is None:
        return ""
    return f" Overflow is {'not ruled out for every input' if proof.first else proof.claim}."


def _drift(validation: Validation | None) -> str:
    if validation is None:
        return ""
    budget, task, runtime = validation.drift_limit, validation.task, validation.runtime
    if task and task.replaces_limits:
        measured = f"Judged as {task.name}, at a drift of {number(validation.drift)} ({runtime})"
    elif budget is None:
        measured = f"Runtime: {runtime}"
    else:
        measured = f"Drift {number(validation.drift)}, budget {number(budget)} ({runtime})"
    return f" {measured}, on {_evidence(validation)}."


def _evidence(validation: Validation) -> str:
    """Says what the verdict rests on."""
    items = counted(validation.items or validation.samples, "synthetic input" if validation.weak_evidence else "sample")
    stress = f" and {counted(len(validation.stress), 'stress input')}" if validation.stress else ""
    doubts = f", with {counted(len(validation.warnings), 'warning')}" if validation.warnings else ""
    return f"{items}{stress}{doubts}"
