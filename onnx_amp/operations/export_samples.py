"""The user's samples, as an export is checked on them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import onnx_ir as ir

from onnx_amp.checks import Check
from onnx_amp.errors import InputError
from onnx_amp.execution.drivers import load_driver
from onnx_amp.exporters.captured import CapturedWhole, Original
from onnx_amp.exporters.sources import StoredSource, TransformersSource
from onnx_amp.files import scratch_folder, using_temporary_space
from onnx_amp.graph.load import ModelSource, load
from onnx_amp.graph.model import Model
from onnx_amp.graph.save import save
from onnx_amp.operations.recipe_inputs import RecipeInputs
from onnx_amp.options.declared import ExportOptions
from onnx_amp.samples.sample import Data, Samples
from onnx_amp.validation.export_check import check_prompts, check_samples
from onnx_amp.validation.recording import samples_for

_FIXED_AXES = (
    "An axis that was not exported as dynamic keeps the example's size. Give samples of that size, or make it dynamic: "
    "with `export --dynamic`, with a recipe's export.dynamic_axes, or where the .pt2 or Paddle model is saved."
)


@dataclass
class UserSamples:
    """Opens the samples as soon as there is a graph, and only once, so that every stage sees the same ones."""

    data: Data | None
    """None stands for the recipe's own samples."""
    recipe: RecipeInputs | None = None
    state: Sequence[str] = ()
    _opened: Samples | None = field(default=None, init=False)

    def of(self, model: ModelSource) -> Samples:
        if self._opened is None:
            driver = load_driver(model, self.state)
            if self.recipe:
                self._opened = self.recipe.samples(driver, self.data)
            elif self.data is not None:
                self._opened = samples_for(driver, self.data)
        assert self._opened is not None
        return self._opened

    def check(self, model: ir.Model, original: Original) -> Check:
        try:
            return check_samples(model, original, self.of(model), self.state)
        except InputError as error:
            if "has the wrong shape" in str(error):  # the reader does not know that the user can change the model's
                raise InputError(f"{error}\n{_FIXED_AXES}") from error
            raise

    def check_whole(self, whole: CapturedWhole) -> Check:
        """Checks a generator on the prompts.

        They need a folder, and the real one is written only after this has passed.
        """
        with scratch_folder() as folder:
            for name, model in whole.models.items():
                save(model, folder / name)
            with using_temporary_space():
                for name, content in whole.beside.items():
                    (folder / name).write_bytes(content)
            return check_prompts(whole.models, whole.original, self.of(folder))

    def check_earlier(self, path: Path, source: StoredSource, options: ExportOptions) -> Check:
        """Checks an export that was made before, such as a cached one."""
        if options.whole and isinstance(source, TransformersSource):
            return check_prompts(Model.at(path).load(), source.original_generator(options), self.of(path))
        with source.original(options) as original:
            return self.check(load(path), original)
