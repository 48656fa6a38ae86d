"""The one result object. Every command that reports fills in the parts that it ran."""

from typing import Literal

from onnx_amp.accuracy.findings import Diagnosis, SearchSummary, TensorPeak
from onnx_amp.checks import Check, Record, Status
from onnx_amp.graph.summary import Summary
from onnx_amp.plan import Plan


class FileEntry(Record):
    path: str
    size: int
    """In bytes, external data included."""


class Report(Record):
    version: Literal[1] = 1
    command: str
    model: str
    checks: list[Check] = []
    """All that the verdict rests on."""
    warnings: list[str] = []
    files: dict[str, FileEntry] = {}
    """By role: source, model, plan, engine, report, package."""
    summary: Summary | None = None
    plan: Plan | None = None
    peaks: list[TensorPeak] = []
    search: SearchSummary | None = None
    diagnosis: Diagnosis | None = None

    @property
    def passed(self) -> bool:
        return all(check.status is not Status.FAILED for check in self.checks)
