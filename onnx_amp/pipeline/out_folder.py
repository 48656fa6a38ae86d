"""Says where a run's outputs lie in its folder.

A run names its outputs before it has exported a `Model`, so only this module asks whether they are files or folders.
"""

import itertools
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

from onnx_amp.errors import InputError, OnnxAmpError
from onnx_amp.exporters.onnx_folder import FolderSource
from onnx_amp.files import STANDARD_OUTPUT, same_file
from onnx_amp.graph.layout import files_in
from onnx_amp.graph.save import with_data
from onnx_amp.operations.recipe import RecipeFile
from onnx_amp.options.choices import PrecisionName
from onnx_amp.outputs.ledger import RUN_LEDGER
from onnx_amp.reports.write import Format
from onnx_amp.runtimes.tensorrt.manifest import with_manifest

LAST_GOOD = ".last-good"
_SUFFIXES = {Format.JSON: "json", Format.HTML: "html", Format.JUNIT: "xml", Format.MARKDOWN: "md"}


@dataclass(frozen=True)
class OutFolder:
    """Names each output of a run. The stages are given one whose `path` is the staging folder."""

    path: Path
    of_graphs: bool = False
    """The model is a folder of graphs."""
    source_folder: Path | None = None
    """The run reads its graphs from this folder, if they are ONNX already."""

    @classmethod
    def of(cls, path: Path, recipe: RecipeFile | None) -> Self:
        """Lays the folder out for the recipe's model. One that cannot be read counts as a lone graph."""
        with suppress(OnnxAmpError):  # `Job` reports the error.
            if recipe and recipe.is_of_graphs:
                source = recipe.source()
                source_folder = source.path if isinstance(source, FolderSource) else None
                return cls(path, of_graphs=True, source_folder=source_folder)
        return cls(path)

    @property
    def ledger(self) -> Path:
        return self.path / RUN_LEDGER

    @property
    def last_good(self) -> Path:
        """Returns where the last good outputs are kept. It is hidden, so that `out/*` and CI's uploads leave it out."""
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

    def _converted_files(self, precision: PrecisionName) -> list[Path]:
        engine, model = self.engine(precision), self.model(precision)
        return [engine, model] if self.of_graphs else [*with_manifest(engine), *with_data(model)]

    def artifacts(self, *precisions: PrecisionName) -> list[Path]:
        """Returns the paths of the exported model, the plan, and the model and engine of each precision."""
        source = [self.source] if self.of_graphs else with_data(self.source)
        return [*source, self.plan, *itertools.chain(*map(self._converted_files, precisions))]

    def require_outside_models(self, written: Iterable[Path]) -> None:
        """Refuses to write into a folder of graphs, since any file there is part of the model."""
        if not self.of_graphs:
            return
        models = [*self.model_folders, self.source_folder] if self.source_folder else self.model_folders
        for path in self.plan, *written:
            for model in models:
                if path != STANDARD_OUTPUT and same_file(path.parent, model):
                    raise InputError(f"Cannot write {path}: it would become part of the model in {model}.")

    @cached_property
    def model_folders(self) -> list[Path]:
        """Lists the folders that a run on a folder of graphs keeps to itself. Any file in one is part of the model."""
        return [path for path in OutFolder(self.path, of_graphs=True).artifacts(*PrecisionName) if path != self.plan]


def files_of_model(model: Path) -> list[Path]:
    """Returns the files of a model that a stage wrote: those of a folder, or a graph with its external data."""
    return files_in(model) if model.is_dir() else list(filter(Path.exists, with_data(model)))
