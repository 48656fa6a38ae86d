"""Defines `Report`, the result of every command. A command fills in the parts that it ran."""

import warnings
from enum import StrEnum
from pathlib import Path
from typing import Literal, Self

from pydantic import Field, computed_field

from onnx_amp.analysis.proof import Proof
from onnx_amp.checks import Check, Record, Status
from onnx_amp.errors import BudgetError, OnnxAmpWarning
from onnx_amp.exporters.result import Export
from onnx_amp.files import StrPath
from onnx_amp.formats.plan import Plan
from onnx_amp.graph.model import Model
from onnx_amp.graph.summary import Summary
from onnx_amp.metrics.result import Validation
from onnx_amp.options.documents import parse_document, read_json
from onnx_amp.reports.release import Changes, Ingredients
from onnx_amp.runtimes.results import Engine, Environment, Timing
from onnx_amp.tuning.findings import Diagnosis, Quantising, SearchSummary, TensorPeak


class Verdict(StrEnum):
    PASSED = "passed"
    FAILED = "failed"
    BLOCKED = "blocked"
    """The work stopped short: something required was missing or wrong."""
    UNCHECKED = "unchecked"
    """The work was done, and nothing measured its accuracy."""


class FileEntry(Record):
    path: str
    size: int | None = None
    """The size is in bytes, with external data. It is None for a report, which cannot know its own size."""
    sha256: str | None = None
    """Only the outputs of `run` have a digest. For several files, it is the hash of their digests in order."""

    @classmethod
    def of(cls, path: StrPath, *companions: Path) -> Self:
        return cls(path=str(path), size=sum(file.stat().st_size for file in {Path(path), *companions}))


class StageRun(Record):
    name: str
    outcome: Literal["done", "cached", "failed", "not run"]
    seconds: float = 0.0


class Stop(Record):
    """Says why a pipeline ended before its last stage, other than a failed check."""

    message: str
    exit_status: int
    quoted: list[str] = Field([], exclude=True)
    """These passages of the message may hold a sample."""


class Report(Record):
    version: Literal[1] = 1
    command: str
    model: str
    checks: list[Check] = []
    """The verdict rests on these checks alone."""
    stop: Stop | None = None
    warnings: list[str] = []
    files: dict[str, FileEntry] = {}
    """The keys are roles: source, model, plan, engine, package, last_good, report, and the other formats' names."""
    pipeline: str | None = None
    stages: list[StageRun] = []
    versions: dict[str, str] = {}
    """These are the versions of the packages that a pipeline ran with."""
    ingredients: Ingredients | None = None
    changes: Changes | None = None
    export: Export | None = None
    summary: Summary | None = None
    proof: Proof | None = None
    search: SearchSummary | None = None
    quantising: Quantising | None = None
    validation: Validation | None = None
    prediction: Validation | None = None
    """This is the emulator's result, when `validation` comes from a GPU."""
    baseline: Validation | None = None
    """This is the result of onnxconverter-common's conversion, on the same samples."""
    baseline_summary: Summary | None = None
    baseline_error: str | None = None
    engine: Engine | None = None
    engines: dict[str, Engine] = {}
    """A folder has these in place of `engine`. The keys are its graphs' file names."""
    timings: list[Timing] = []
    environment: Environment | None = None
    diagnosis: Diagnosis | None = None
    plan: Plan | None = None
    peaks: list[TensorPeak] = []
    """These are the largest magnitudes that the tensors took on the samples."""
    bounds: list[TensorPeak] = []
    """These are the largest magnitudes that any input can give, for the tensors that have a bound."""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def verdict(self) -> Verdict:
        if self.checks_that(Status.FAILED):
            return Verdict.FAILED
        if self.stop:
            return Verdict.BLOCKED
        unvalidated = self.command in ("convert", "inspect", "run") and self.validation is None
        return Verdict.UNCHECKED if unvalidated or not self.checks_that(Status.PASSED) else Verdict.PASSED

    @property
    def passed(self) -> bool:
        """Returns whether no check failed and nothing required was left out. `verdict` says how much was checked."""
        return self.exit_status == 0

    @property
    def exit_status(self) -> int:
        if self.checks_that(Status.FAILED):
            return BudgetError.exit_status
        return self.stop.exit_status if self.stop else 0

    @property
    def searches(self) -> list[SearchSummary]:
        return [each for each in (self.search, self.quantising and self.quantising.search) if each]

    def checks_that(self, status: Status) -> list[Check]:
        return [check for check in self.checks if check.status == status]

    @classmethod
    def load(cls, path: StrPath) -> Self:
        return parse_document(cls, read_json(path), path)


def model_entries(**roles: Model) -> dict[str, FileEntry]:
    """Returns an entry for each model that lies on disk."""
    entries = {}
    for role, model in roles.items():
        if model.path:
            weights = (file for prepared in model.prepared.values() for file in prepared.data_files)
            files = {*(model.path / name for name in model.graphs), *weights, *model.companions}
            entries[role] = FileEntry(path=model.label, size=sum(file.stat().st_size for file in files))
    return entries


def issue_warnings(report: Report) -> None:
    """Issues the report's warnings through `warnings`, since a Python caller may never read the report."""
    for message in report.warnings:
        warnings.warn(message, OnnxAmpWarning, stacklevel=3)
