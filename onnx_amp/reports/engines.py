"""Reads a report's engines and timings, the same way for a lone model as for a folder."""

from onnx_amp.reports.report import Report
from onnx_amp.runtimes.results import Engine, Manifest, Timing


def engines_of(report: Report) -> dict[str, Engine]:
    """Returns the engines by their graphs' file names. A lone model's graph has no name."""
    return {"": report.engine} if report.engine else report.engines


def set_engines(report: Report, engines: dict[str, Engine]) -> None:
    report.engine = engines.get("")
    report.engines = {graph: engine for graph, engine in engines.items() if graph}


def first_manifest(report: Report) -> Manifest:
    """Returns the first engine's manifest. One build made all the engines, so they share its runtime and target."""
    return next(iter(engines_of(report).values())).manifest


def kernel_count(report: Report) -> int | None:
    """Counts the kernels of every graph and profile. Returns None unless all of them were listed."""
    audits = [engine.audit for engine in engines_of(report).values()]
    return sum(sum(audit.kernel_counts) for audit in audits if audit) if audits and all(audits) else None


def last_timings(report: Report) -> dict[str, Timing]:
    """Returns, for each case, the timing of the model that is compared with the first."""
    return {timing.case: timing for timing in report.timings}


def least_speedup(report: Report) -> Timing | None:
    """Returns the timing of the case that gains least, or None unless two models were timed."""
    if len(report.timings) < 2:
        return None
    return min(last_timings(report).values(), key=lambda timing: timing.speedup)
