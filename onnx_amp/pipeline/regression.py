"""Compares a run with an earlier report, like with like."""

import math
from collections.abc import Iterator

from onnx_amp.checks import Check, Status
from onnx_amp.errors import InputError
from onnx_amp.files import StrPath
from onnx_amp.metrics.result import OutputResult, Validation
from onnx_amp.options.choices import Precision
from onnx_amp.pipeline.definition import Margins
from onnx_amp.pipeline.score_regression import measured_once, score_regressions
from onnx_amp.reports.engines import engines_of, first_manifest, kernel_count, last_timings
from onnx_amp.reports.report import Report
from onnx_amp.text import number, percent

_DRIFT_CHECK = "drift regression"
_FP32_NOISE = 1e-6  # FP32 kernels on two CPUs differ by about this, so a smaller rise means nothing.


def load_earlier(path: StrPath) -> Report:
    """Reads the report given to --compare, and refuses one that cannot serve as a baseline."""
    earlier = Report.load(path)
    if not (earlier.summary or earlier.validation):
        raise InputError(
            f"{path} has no figures to compare with: its run converted and validated nothing. "
            "Give --compare the report of a run that passed."
        )
    if not earlier.passed:
        raise InputError(
            f"{path} is no baseline for --compare, since its verdict is '{earlier.verdict}'. "
            "Give the report of the last release that passed."
        )
    return earlier


def regressions(now: Report, earlier: Report, margins: Margins) -> list[Check]:
    """Returns a check for each figure that either run has. One that cannot be compared is not run, and says why."""
    checks = [
        *score_regressions(now, earlier, margins.score),
        _drift_check(now, earlier, margins),
        _share_check(now, earlier, margins.share),
        _proof_check(now, earlier),
        _kernel_check(now, earlier, margins.kernels),
        _latency_check(now, earlier, margins.latency),
    ]
    return [check for check in checks if check]


def _proof_check(now: Report, earlier: Report) -> Check | None:
    """Checks that overflow is still ruled out. Only a proof that the earlier run had can be lost."""
    if not (now.proof and earlier.proof) or earlier.proof.first:
        return None
    lost = now.proof.first
    detail = f"it was proved impossible, and now '{lost.tensor}' is not" if lost else "it is still proved impossible"
    return Check.judged("overflow regression", not lost, detail)


def _drift_check(now: Report, earlier: Report, margins: Margins) -> Check | None:
    """Checks the drift of the output that fares worst.

    Retraining moves a small drift by a large factor, so a rise counts only once it nears the budget.
    """
    new, old = _by_emulated(now), _by_emulated(earlier)
    if not (new and old):
        return _not_comparable(_DRIFT_CHECK, bool(new), bool(old))
    checks = [check for kind in new.keys() & old.keys() for check in _output_drifts(now, new[kind], old[kind], margins)]
    if not checks:
        return Check.not_run(_DRIFT_CHECK, "the two runs measured no output on the same kind of runtime")
    return max(checks, key=lambda c: (c.status is Status.FAILED, (c.value or 0.0) / (c.limit or 1.0)))


def _output_drifts(now: Report, new: Validation, old: Validation, margins: Margins) -> Iterator[Check]:
    """Yields a check for each output of `new` that had a finite drift in `old`."""
    earlier_drifts = {output.name: output.drift for output in old.outputs}
    data = "" if new.data == old.data else f"; the earlier data was {old.data}"
    for output in new.outputs:
        was = earlier_drifts.get(output.name)
        if was is not None and math.isfinite(was):
            limit = max(was * (1 + margins.drift) + _FP32_NOISE, margins.drift_floor * _budget(output, now))
            drift = output.drift or 0.0
            detail = f"{output.name}: {number(drift)}, was {number(was)}, limit {number(limit)} ({new.runtime}){data}"
            yield Check.judged(_DRIFT_CHECK, drift <= limit, detail, drift, limit)


def _budget(output: OutputResult, report: Report) -> float:
    """Returns the output's limit on drift.

    The precision's default stands in where there is none, as when a task's limits replace it.
    """
    if output.drift_limit is not None and math.isfinite(output.drift_limit):
        return output.drift_limit
    return (report.plan.asked_for if report.plan else Precision.FP16).default_drift


def _by_emulated(report: Report) -> dict[bool, Validation]:
    """Returns the report's validations by whether they were emulated.

    A new TensorRT or GPU still compares, since that is when drift tends to move.
    """
    found = (validation for validation in (report.prediction, report.validation) if validation)
    return {validation.emulated: validation for validation in found}


def _share_check(now: Report, earlier: Report, margin: float) -> Check | None:
    name = "16-bit share regression"
    if not (now.summary and earlier.summary):
        return _not_comparable(name, bool(now.summary), bool(earlier.summary))
    new, old = now.summary.mac_share, earlier.summary.mac_share
    limit = max(old - margin, 0.0)
    detail = f"{percent(new)} of multiply-accumulates, was {percent(old)}, floor {percent(limit)}"
    return Check.judged(name, new >= limit, detail, new, limit)


def _kernel_check(now: Report, earlier: Report, margin: float) -> Check | None:
    name = "kernel regression"
    count, was = kernel_count(now), kernel_count(earlier)
    if count is None or was is None:
        return _not_comparable(name, count is not None, was is not None)
    new, old = first_manifest(now), first_manifest(earlier)
    if (new.flavor, new.target) != (old.flavor, old.target):
        return Check.not_run(name, f"the earlier engine was built by {old.runtime} for {old.target}")
    if _profiles_listed(now) != _profiles_listed(earlier):
        return Check.not_run(name, "the earlier run built other graphs, or another number of profiles")
    limit = math.floor(round(was * (1 + margin), 6))
    detail = f"{count} kernels, was {was}, limit {limit} ({new.runtime})"
    return Check.judged(name, count <= limit, detail, count, limit)


def _profiles_listed(report: Report) -> dict[str, int]:
    return {graph: len(engine.audit.kernel_counts) for graph, engine in engines_of(report).items() if engine.audit}


def _latency_check(now: Report, earlier: Report, margin: float) -> Check | None:
    """Checks the worst of the cases that both runs timed at the same shapes."""
    name = "latency regression"
    if not (now.timings and earlier.timings):
        return _not_comparable(name, bool(now.timings), bool(earlier.timings))
    if now.timings[-1].gpu != earlier.timings[-1].gpu:
        return Check.not_run(name, f"the earlier run was timed on another GPU: {earlier.timings[-1].runtime}")
    before = last_timings(earlier)
    pairs = [(new, before[case]) for case, new in last_timings(now).items() if case in before]
    pairs = [(new, old) for new, old in pairs if new.shapes == old.shapes]
    if not pairs:
        return Check.not_run(name, "the earlier run was timed at other input shapes")
    new, old = max(pairs, key=lambda pair: pair[0].median_ms / pair[1].median_ms)
    limit = old.median_ms * (1 + margin)
    case = f"{new.case}: " if new.case else ""
    detail = f"{case}{new.median_ms:.3f} ms, was {old.median_ms:.3f}, limit {limit:.3f} ({new.runtime})"
    return Check.judged(name, new.median_ms <= limit, detail, new.median_ms, limit)


def _not_comparable(name: str, has_new: bool, has_old: bool) -> Check | None:
    """Returns a check that did not run if one run has the figure, and None if neither has."""
    return measured_once(name, has_new=has_new) if has_new or has_old else None
