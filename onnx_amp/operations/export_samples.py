"""The user's samples, as an export is checked on them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import onnx_ir as ir

from onnx_amp.checks import Check
from onnx_amp.errors import InputError
from onnx_amp.exporters.captured import CapturedWhole, Original
from onnx_amp.exporters.sources import StoredSource, TransformersSource
from onnx_amp.files import scratch_folder, using_temporary_space
from onnx_amp.graph.folder import Folder, open_folder
from onnx_amp.graph.interface import input_specs
from onnx_amp.graph.load import load
from onnx_amp.graph.save import save
from onnx_amp.operations.recipe_inputs import RecipeInputs
from onnx_amp.options.declared import ExportOptions
from onnx_amp.samples import Data, Samples, open_samples
from onnx_amp.validation.export_check import check_prompts, check_samples

_FIXED_AXES = (
    "An axis that was not exported as dynamic keeps the example's size. Give samples of that size, or make it dynamic: "
    "with `export --dynamic`, with a recipe's export.dynamic_axes, or where the .pt2 or Paddle model is saved."
)


@dataclass
class UserSamples:
    """They can be opened only once there is a graph. They are opened once, so that every stage sees the same ones."""

    data: Data | None
    """None stands for the recipe's own."""
    recipe: RecipeInputs | None = None
    state: Sequence[str] = ()
    _opened: Samples | None = field(default=None, init=False)

    def of(self, model: ir.Model | Folder) -> Samples:
        if self._opened is None:
            self._opened = self._open(model)
        assert self._opened is not None
        return self._opened

    def at(self, path: Path) -> Samples:
        """The same for a model on disk."""
        return self._opened or self.of(open_folder(path) if path.is_dir() else load(path))

    def _open(self, model: ir.Model | Folder) -> Samples | None:
        if self.recipe is None:
            assert isinstance(model, ir.Model) and self.data is not None
            return open_samples(self.data, input_specs(model))
        if isinstance(model, Folder):
            return self.recipe.prompts(model, self.data)
        if self.state:
            return self.recipe.stream(model, self.state, self.data)
        return self.recipe.samples(input_specs(model), self.data)

    def check(self, model: ir.Model, original: Original) -> Check:
        try:
            return check_samples(model, original, self.of(model), self.state)
        except InputError as error:
            if "has the wrong shape" in str(error):  # the reader does not know that the user can change the model's
                raise InputError(f"{error}\n{_FIXED_AXES}") from error
            raise

    def check_whole(self, whole: CapturedWhole) -> Check:
        """Prompts are opened for a folder, and the real one is not written before the check has passed."""
        with scratch_folder() as folder:
            for name, model in whole.models.items():
                save(model, folder / name)
            with using_temporary_space():
                for name, content in whole.beside.items():
                    (folder / name).write_bytes(content)
            return check_prompts(whole.models, whole.original, self.at(folder))

    def check_earlier(self, path: Path, source: StoredSource, options: ExportOptions) -> Check:
        """Checks an export that was made before, such as a cached one."""
        if options.whole and isinstance(source, TransformersSource):
            graphs = {name: load(graph) for name, graph in open_folder(path).graphs.items()}
            return check_prompts(graphs, source.original_generator(options), self.at(path))
        with source.original(options) as original:
            return self.check(load(path), original)
