"""Compares a run with an earlier report, like with like."""

import math

from onnx_amp.checks import Check, Status
from onnx_amp.errors import InputError
from onnx_amp.files import StrPath
from onnx_amp.metrics.result import OutputResult, Validation
from onnx_amp.options.choices import Precision
from onnx_amp.pipeline.definition import Margins
from onnx_amp.pipeline.score_regression import measured_once, score_regressions
from onnx_amp.reports.engines import engines_of, kernel_count, last_timings
from onnx_amp.reports.report import Report
from onnx_amp.text import number, percent

_FP32_NOISE = 1e-6  # FP32 kernels on two CPUs differ by about this, so a smaller rise means nothing.


def load_earlier(path: StrPath) -> Report:
    earlier = Report.load(path)
    if not (earlier.summary or earlier.validation):
        raise InputError(
            f"{path} has no figures to compare with: its run converted and validated nothing. "
            "Give --compare the report of a run that passed."
        )
    return earlier


def regressions(now: Report, earlier: Report, margins: Margins) -> list[Check]:
    """Returns a check for each figure that either run has. One that cannot be compared is not run, and says why."""
    checks = [
        *score_regressions(now, earlier, margins.score),
        _drift(now, earlier, margins),
        _share(now, earlier, margins.share),
        _proof(now, earlier),
        _kernels(now, earlier, margins.kernels),
        _latency(now, earlier, margins.latency),
    ]
    return [check for check in checks if check]


def _proof(now: Report, earlier: Report) -> Check | None:
    """Checks that overflow is still ruled out. Only a proof that the earlier run had can be lost."""
    if not (now.proof and earlier.proof) or earlier.proof.first:
        return None
    lost = now.proof.first
    detail = f"it was proved impossible, and now '{lost.tensor}' is not" if lost else "it is still proved impossible"
    return Check.judged("overflow regression", not lost, detail, None, None)


def _drift(now: Report, earlier: Report, margins: Margins) -> Check | None:
    """Checks the drift of the output that fares worst.

    Retraining moves a small drift by a large factor, so a rise counts only once it nears the budget.
    """
    name = "drift regression"
    new, old = _by_hardware(now), _by_hardware(earlier)
    if not (new and old):
        return _one_sided(name, bool(new), bool(old))
    pairs = [
        (output, before.drift, new[kind], old[kind])
        for kind in new.keys() & old.keys()
        for output in new[kind].outputs
        for before in old[kind].outputs
        if output.name == before.name and before.drift is not None and math.isfinite(before.drift)
    ]
    checks = []
    for output, was, validation, past in pairs:
        limit = max(was * (1 + margins.drift) + _FP32_NOISE, margins.drift_floor * _budget(output, now))
        drift = output.drift or 0.0
        data = "" if validation.data == past.data else f"; the earlier data was {past.data}"
        detail = f"{output.name}: {number(drift)}, was {number(was)}, limit {number(limit)}"
        checks.append(Check.judged(name, drift <= limit, f"{detail} ({validation.runtime}){data}", drift, limit))
    if not checks:
        return Check.not_run(name, "the two runs measured no output on the same kind of runtime")
    return max(checks, key=lambda c: (c.status is Status.FAILED, (c.value or 0.0) / (c.limit or 1.0)))


def _budget(output: OutputResult, report: Report) -> float:
    """Returns the output's limit on drift.

    The precision's default stands in where there is none, as when a task's limits replace it.
    """
    if output.drift_limit is not None and math.isfinite(output.drift_limit):
        return output.drift_limit
    return (report.plan.asked_for if report.plan else Precision.FP16).default_drift


def _by_hardware(report: Report) -> dict[bool, Validation]:
    """Returns the report's validations by whether they were emulated.

    A new TensorRT or GPU still compares, since that is when drift tends to move.
    """
    found = (validation for validation in (report.prediction, report.validation) if validation)
    return {validation.emulated: validation for validation in found}


def _share(now: Report, earlier: Report, margin: float) -> Check | None:
    name = "16-bit share regression"
    if not (now.summary and earlier.summary):
        return _one_sided(name, bool(now.summary), bool(earlier.summary))
    new, old = now.summary.mac_share, earlier.summary.mac_share
    limit = max(old - margin, 0.0)
    detail = f"{percent(new)} of multiply-accumulates, was {percent(old)}, floor {percent(limit)}"
    return Check.judged(name, new >= limit, detail, new, limit)


def _kernels(now: Report, earlier: Report, margin: float) -> Check | None:
    name = "kernel regression"
    count, was = kernel_count(now), kernel_count(earlier)
    if count is None or was is None:
        return _one_sided(name, count is not None, was is not None)
    new, old = (next(iter(engines_of(report).values())).manifest for report in (now, earlier))
    if (new.flavor, new.target) != (old.flavor, old.target):
        return Check.not_run(name, f"the earlier engine was built by {old.runtime} for {old.target}")
    if _profiles_listed(now) != _profiles_listed(earlier):
        return Check.not_run(name, "the earlier run built other graphs, or another number of profiles")
    limit = math.floor(round(was * (1 + margin), 6))
    detail = f"{count} kernels, was {was}, limit {limit} ({new.runtime})"
    return Check.judged(name, count <= limit, detail, count, limit)


def _profiles_listed(report: Report) -> dict[str, int]:
    return {graph: len(engine.audit.kernel_counts) for graph, engine in engines_of(report).items() if engine.audit}


def _latency(now: Report, earlier: Report, margin: float) -> Check | None:
    """Checks the worst of the cases that both runs timed at the same shapes."""
    name = "latency regression"
    if not (now.timings and earlier.timings):
        return _one_sided(name, bool(now.timings), bool(earlier.timings))
    if now.timings[-1].gpu != earlier.timings[-1].gpu:
        return Check.not_run(name, f"the earlier run was timed on another GPU: {earlier.timings[-1].runtime}")
    before = last_timings(earlier)
    pairs = [(new, before[case]) for case, new in last_timings(now).items() if case in before]
    if not (pairs := [(new, old) for new, old in pairs if new.shapes == old.shapes]):
        return Check.not_run(name, "the earlier run was timed at other input shapes")
    new, old = max(pairs, key=lambda pair: pair[0].median_ms / pair[1].median_ms)
    limit, case = old.median_ms * (1 + margin), f"{new.case}: " if new.case else ""
    detail = f"{case}{new.median_ms:.3f} ms, was {old.median_ms:.3f}, limit {limit:.3f} ({new.runtime})"
    return Check.judged(name, new.median_ms <= limit, detail, new.median_ms, limit)


def _one_sided(name: str, has_new: bool, has_old: bool) -> Check | None:
    return measured_once(name, has_new=has_new) if has_new or has_old else None
