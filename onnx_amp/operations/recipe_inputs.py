"""A recipe's preprocessing and samples, which `export` and `run` both feed to its model."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, partial

from onnx_amp.errors import InputError
from onnx_amp.execution.driver import Driver
from onnx_amp.exporters.hub_preprocess import HubPreprocessor
from onnx_amp.exporters.image_preprocess import ImagePreprocessor, height_and_width
from onnx_amp.exporters.preprocess import Preprocessor
from onnx_amp.exporters.sources import Source
from onnx_amp.files import in_home
from onnx_amp.operations.recipe import RecipeFile
from onnx_amp.options.declared import ExportOptions
from onnx_amp.samples.sample import Data, Samples
from onnx_amp.samples.sources import BUILT_IN, require_data
from onnx_amp.validation.recording import samples_for

DEFAULT_DATA = {"image": "photos", "text": "sentences", "audio": "speech"}


class RecipeInputs:
    def __init__(self, file: RecipeFile, source: Source) -> None:
        self._file, self._content, self._source = file, file.content, source

    @cached_property
    def preprocessor(self) -> Preprocessor | None:
        found, size = self._named_preprocessor(), self._content.preprocess.image_size
        if size is None:
            return found
        if not isinstance(found, HubPreprocessor) or found.modality != "image":
            problem = "It applies to a transformers image processor. For others, set 'size' in [preprocess.image]."
            raise self._file.mistake("preprocess.image_size", problem)
        return found.at_size(*height_and_width(size))

    def _named_preprocessor(self) -> Preprocessor | None:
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

    @cached_property
    def data(self) -> str | None:
        """Names the recipe's own samples, or else the built-in set that suits its preprocessing."""
        named = self._content.samples.data or (self.preprocessor and DEFAULT_DATA[self.preprocessor.modality])
        if not named:
            return None
        if (name := named.removeprefix("builtin:")) in BUILT_IN:  # whatever lies in the working folder
            return f"builtin:{name}"
        path = str((self._file.folder / in_home(named)).absolute())
        with self._blaming_data():
            require_data(path)
        return path

    def samples(self, driver: Driver, data: Data | None = None) -> Samples | None:
        """Opens `data` if it is given, and else the recipe's own."""
        table = self._content.samples
        opened = partial(samples_for, driver, preprocessor=self.preprocessor, batch_size=table.batch_size)
        if data is not None:
            return opened(data)
        if self.data is None:
            return None
        with self._blaming_data():
            return opened(self.data, limit=table.limit)

    @contextmanager
    def _blaming_data(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            raise self._file.mistake("samples.data", error) from error
