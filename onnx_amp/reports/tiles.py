"""Chooses the few figures at the top of the page."""

from collections.abc import Iterator
from typing import NamedTuple

from onnx_amp.reports.engines import engines_of, first_manifest, kernel_count, least_speedup
from onnx_amp.reports.report import Report
from onnx_amp.text import counted, number, percent, size


class Tile(NamedTuple):
    label: str
    figure: str
    note: str


def tiles(report: Report) -> Iterator[Tile]:
    if (validation := report.validation) and any(output.drift is not None for output in validation.outputs):
        budget = validation.drift_limit
        against = "relative L2" if budget is None else f"budget {number(budget)}"
        yield Tile("Drift from FP32", number(validation.drift), f"{against}; {validation.runtime}")
    if (summary := report.summary) and summary.eight_bit:
        yield Tile("8-bit arithmetic", percent(summary.eight_bit_share), "of multiply-accumulates")
    elif summary and summary.macs:
        yield Tile("16-bit arithmetic", percent(summary.mac_share), "of multiply-accumulates")
    source, model = report.files.get("source"), report.files.get("model")
    if source and source.size and model and model.size:
        yield Tile("Model size", size(model.size), f"from {size(source.size)}")
    if timing := least_speedup(report):
        least = f"the least: {timing.case}; " if timing.case else ""
        yield Tile("Speed-up", f"{timing.speedup:.2f}x", f"{least}{timing.median_ms:.3f} ms; {timing.runtime}")
    elif engines := engines_of(report).values():
        count = kernel_count(report)
        kernels = "" if count is None else f"{counted(count, 'kernel')}; "
        label = counted(len(engines), "engine") if len(engines) > 1 else "Engine"
        yield Tile(label, size(sum(engine.size for engine in engines)), f"{kernels}{first_manifest(report).runtime}")
