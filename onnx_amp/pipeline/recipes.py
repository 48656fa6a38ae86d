"""Puts a recipe to work: exports its model, and gives its preprocessing and its samples."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

from onnx_amp.checks import Check
from onnx_amp.errors import InputError, installed_versions
from onnx_amp.exporters.hub_files import files_fingerprint
from onnx_amp.exporters.onnx_folder import FolderSource
from onnx_amp.exporters.preprocess import Preprocessor
from onnx_amp.exporters.result import Export
from onnx_amp.exporters.sources import StoredSource
from onnx_amp.files import StrPath
from onnx_amp.graph.interface import TensorSpec
from onnx_amp.graph.model import Folder
from onnx_amp.metrics.budget import Budget
from onnx_amp.operations.export import export_source
from onnx_amp.operations.export_samples import UserSamples
from onnx_amp.operations.recipe import RecipeFile, find_recipe
from onnx_amp.operations.recipe_inputs import RecipeInputs
from onnx_amp.options.choices import Precision
from onnx_amp.options.scripts import forget_imports
from onnx_amp.pipeline.folder_copy import copy_folder
from onnx_amp.samples.pixel_range import pixel_ranges

_EXPORTING_PACKAGES = ("torch", "torchvision", "transformers", "timm", "onnxscript")


class Recipe(RecipeInputs):
    def __init__(self, file: RecipeFile) -> None:
        super().__init__(file, file.source())
        self.name, self.options = file.name, file.options
        forget_imports()
        if metric := self.options.metric:
            try:
                Budget.parse(Precision.FP16, metric=metric)  # A mistake must not wait for minutes of export.
            except InputError as error:
                raise file.mistake("budget.metric", error) from error

    def export(self, path: StrPath, samples: UserSamples | None = None) -> Export:
        """Exports the model to `path`, which is a folder if the model is a folder of graphs."""
        if isinstance(self._source, FolderSource):
            return copy_folder(Folder.open(self._source.path), self._content.source, self._content.export, Path(path))
        return export_source(self._source, self._content.source, self._content.export, path, samples)[1]

    def check_earlier_export(self, path: Path, samples: UserSamples) -> Check:
        """Checks a cached export on the samples.

        The source must have a fingerprint, since only then does it give the same model each time.
        """
        assert isinstance(self._source, StoredSource)
        return samples.check_earlier(path, self._source, self._content.export)

    def source_fingerprint(self) -> str | None:
        """Returns a hash that changes whenever the export might, or None if the export is not to be cached.

        Code is not cached, since it may read any file. Nor is an ONNX model, since copying it is as quick as a hit.
        """
        dependencies = self._file.dependencies()
        if not isinstance(self._source, StoredSource) or (weights := self._source.fingerprint()) is None:
            return None
        parts = (
            self._content.source,
            weights,
            files_fingerprint(dependencies),
            sorted(self._content.export.changed().items()),
            installed_versions(_EXPORTING_PACKAGES),
        )
        return hashlib.sha256(repr(parts).encode()).hexdigest()

    def input_ranges(self, inputs: Sequence[TensorSpec]) -> list[str]:
        """Returns the ranges that the recipe's image preprocessing can give, in the form of --input-range."""
        return pixel_ranges(steps, inputs) if (steps := self._image_steps) else []

    @property
    def image_steps_key(self) -> str | None:
        return self._image_steps.fingerprint if self._image_steps else None

    @property
    def _image_steps(self) -> Preprocessor | None:
        return self.preprocessor if self.preprocessor and self.preprocessor.modality == "image" else None


def load_recipe(model: StrPath) -> Recipe:
    """Takes a recipe's name or path, or any source that `export` takes, an .onnx file included."""
    return Recipe(find_recipe(model))
