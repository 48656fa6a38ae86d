"""Where a run's outputs lie in its folder."""

import itertools
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from onnx_amp.graph.save import with_data
from onnx_amp.options.choices import PrecisionName
from onnx_amp.outputs.ledger import RUN_LEDGER
from onnx_amp.reports.write import Format
from onnx_amp.runtimes.tensorrt.manifest import with_manifest

LAST_GOOD = ".last-good"
_SUFFIXES = {Format.JSON: "json", Format.HTML: "html", Format.JUNIT: "xml", Format.MARKDOWN: "md"}


@dataclass(frozen=True)
class OutFolder:
    """The stages are given one whose `path` is the staging folder."""

    path: Path
    of_graphs: bool = False
    """The model is a folder of graphs."""

    @property
    def ledger(self) -> Path:
        return self.path / RUN_LEDGER

    @property
    def last_good(self) -> Path:
        """It is hidden, so that `out/*` and the uploads of CI leave it out."""
        return self.path / LAST_GOOD

    @property
    def source(self) -> Path:
        return self.path / ("model" if self.of_graphs else "model.onnx")

    @property
    def plan(self) -> Path:
        return self.path / "plan.json"

    @property
    def package(self) -> Path:
        return self.path / "triton"

    def model(self, precision: PrecisionName) -> Path:
        return self.path / f"model.{precision}{'' if self.of_graphs else '.onnx'}"

    def engine(self, precision: PrecisionName) -> Path:
        return self.path / f"model.{precision}.{'engines' if self.of_graphs else 'engine'}"

    def report(self, kind: Format = Format.JSON) -> Path:
        return self.path / f"report.{_SUFFIXES[kind]}"

    @property
    def reports(self) -> list[Path]:
        return list(map(self.report, Format))

    def shippable(self, precision: PrecisionName) -> list[Path]:
        engine, model = self.engine(precision), self.model(precision)
        return [engine, model] if self.of_graphs else [*with_manifest(engine), *with_data(model)]

    def artifacts(self, *precisions: PrecisionName) -> list[Path]:
        source = [self.source] if self.of_graphs else with_data(self.source)
        return [*source, self.plan, *itertools.chain(*map(self.shippable, precisions))]

    @cached_property
    def wholes(self) -> list[Path]:
        """Lists the folders that a run on a folder of graphs keeps to itself. Any file in one is part of the model."""
        return [path for path in OutFolder(self.path, of_graphs=True).artifacts(*PrecisionName) if path != self.plan]
