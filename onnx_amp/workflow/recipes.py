"""A recipe at work: its export, its samples, and the options that it gives each stage."""

import hashlib
import uuid
from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from onnx_amp.accuracy.metrics import Budget
from onnx_amp.accuracy.samples import BUILT_IN, Data, Samples, open_samples
from onnx_amp.errors import InputError
from onnx_amp.exporters.hub_files import files_fingerprint
from onnx_amp.exporters.image_preprocess import ImagePreprocessor
from onnx_amp.exporters.options import ExportOptions
from onnx_amp.exporters.preprocess import Preprocessor
from onnx_amp.exporters.result import Export
from onnx_amp.files import StrPath
from onnx_amp.graph.interface import TensorSpec
from onnx_amp.precision import Precision
from onnx_amp.workflow.cache_keys import installed_versions
from onnx_amp.workflow.export import export_source
from onnx_amp.workflow.inputs import METRIC_SCRIPT
from onnx_amp.workflow.recipe_file import RecipeFile, find_recipe

DEFAULT_DATA = {"image": "photos", "text": "sentences", "audio": "speech"}
_EXPORTING_PACKAGES = ("torch", "transformers", "timm", "onnxscript")


class Recipe:
    def __init__(self, file: RecipeFile) -> None:
        self.name = file.name
        self._file, self._content = file, file.content
        self._source = file.source()
        if metric := self.budget_options.get("metric"):
            try:
                Budget.parse(Precision.FP16, metric=metric)  # now, and not after minutes of export
            except InputError as error:
                raise file.mistake("budget.metric", error) from error

    def export(self, path: StrPath) -> Export:
        return export_source(self._source, self._content.source, self._content.export, path)[1]

    def source_fingerprint(self) -> str:
        """Changes whenever the export might. It is new on every call where that cannot be known."""
        weights = self._source.fingerprint()
        depends = self._file.dependencies()
        if weights is None and not depends:
            return uuid.uuid4().hex
        files = files_fingerprint([*depends, *self._source.files()]) if depends else ""
        parts = (
            self._content.source,
            weights,
            files,
            self._content.export.model_dump_json(),
            installed_versions(_EXPORTING_PACKAGES),
        )
        return hashlib.sha256(repr(parts).encode()).hexdigest()

    @cached_property
    def preprocessor(self) -> Preprocessor | None:
        table = self._content.preprocess
        if table.like and table.image:
            raise self._file.mistake("preprocess", "Give 'like' or 'image', not both.")
        if table.image:
            return ImagePreprocessor(table.image)
        if not table.like:
            return self._source.preprocessor(table.max_length)
        trust = ExportOptions(trust_remote_code=self._content.export.trust_remote_code)
        found = self._file.source_at("preprocess.like", table.like, trust).preprocessor(table.max_length)
        if found is None:
            raise self._file.mistake("preprocess.like", f"'{table.like}' has no tokenizer or processor.")
        return found

    def samples(self, inputs: Sequence[TensorSpec], data: Data | None = None) -> Samples | None:
        """`data` if given, else the recipe's, else the built-in set that suits its preprocessing."""
        table, preprocessor = self._content.samples, self.preprocessor
        if data is not None:
            return open_samples(data, inputs, preprocessor=preprocessor, batch_size=table.batch_size)
        own = table.data or (DEFAULT_DATA[preprocessor.modality] if preprocessor else None)
        if own is None:
            return None
        try:
            return open_samples(
                self._located(own),
                inputs,
                preprocessor=preprocessor,
                batch_size=table.batch_size,
                limit=table.limit,
            )
        except InputError as error:
            raise self._file.mistake("samples.data", error) from error

    @property
    def convert_options(self) -> dict[str, Any]:
        options = self._content.convert.model_dump(exclude_none=True)
        return options | {key: self._path(options[key]) for key in ("policy", "plan") if key in options}

    @property
    def budget_options(self) -> dict[str, Any]:
        options = self._content.budget.model_dump(exclude_none=True)
        if "metric" in options:
            beside = partial(METRIC_SCRIPT.sub, lambda script: str(self._path(script[0])))
            options["metric"] = [beside(spec) for spec in options["metric"]]
        return options

    @property
    def build_options(self) -> dict[str, Any]:
        options = self._content.build.model_dump(exclude_none=True)
        if "plugins" in options:
            options["plugins"] = [self._path(plugin) for plugin in options["plugins"]]
        if "timing_cache" in options:  # as text: every build rewrites it, so its content must not key the cache
            options["timing_cache"] = str(self._path(options["timing_cache"]))
        return options

    def _path(self, text: str) -> Path:
        return self._file.folder / Path(text).expanduser()

    def _located(self, data: str) -> str:
        """A built-in set's name means that set, whatever lies in the working folder."""
        name = data.removeprefix("builtin:")
        return f"builtin:{name}" if name in BUILT_IN else str(self._path(data).absolute())


def load_recipe(model: StrPath) -> Recipe:
    """From a recipe's name or path, or from any source that `export` takes, an .onnx file included."""
    return Recipe(find_recipe(model))
