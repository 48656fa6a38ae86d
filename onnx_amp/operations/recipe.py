"""The recipe format, and where recipes are looked for."""

import importlib.resources
import os
import re
from dataclasses import dataclass
from glob import glob
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, PositiveInt

from onnx_amp.errors import InputError, near_names
from onnx_amp.exporters.image_preprocess import ImageSize, ImageSteps
from onnx_amp.exporters.onnx_folder import FolderSource
from onnx_amp.exporters.sources import Source
from onnx_amp.exporters.spelling import SPELLINGS, find_source
from onnx_amp.files import StrPath, in_home, read_toml, real_path, same_file
from onnx_amp.options.declared import BudgetTable, BuildTable, ConvertTable, ExportOptions, RunOptions
from onnx_amp.options.documents import WRITES_OPTIONS, UserModel, parse_document, reads_options
from onnx_amp.options.scripts import SCRIPT_IN_METRIC, Script
from onnx_amp.options.tables import FileUse
from onnx_amp.options.values import PATTERNS
from onnx_amp.samples.sources import BATCH_SIZE


class PreprocessTable(UserModel):
    like: str | None = None
    """This names a hub model or folder to take the preprocessing from, in place of the source's own."""
    image: ImageSteps | None = None
    image_size: ImageSize | None = None
    """This replaces the size that a hub model's processor has."""
    max_length: PositiveInt | None = None
    """This many tokens are kept of each text or pair. The default is as many as the model takes."""


class SamplesTable(UserModel):
    data: str | None = None
    batch_size: PositiveInt = BATCH_SIZE
    limit: PositiveInt | None = None


class RecipeContent(UserModel):
    version: Literal[1] = 1
    description: str = ""
    source: str
    depends_on: Annotated[list[str], BeforeValidator(PATTERNS.check)] = []
    """These patterns name further files that the model comes from. No output may replace them."""
    export: Annotated[ExportOptions, reads_options(ExportOptions), WRITES_OPTIONS] = ExportOptions()
    preprocess: PreprocessTable = PreprocessTable.model_construct()
    samples: SamplesTable = SamplesTable.model_construct()
    convert: Annotated[ConvertTable, reads_options(ConvertTable), WRITES_OPTIONS] = ConvertTable()
    budget: Annotated[BudgetTable, reads_options(BudgetTable), WRITES_OPTIONS] = BudgetTable()
    build: Annotated[BuildTable, reads_options(BuildTable), WRITES_OPTIONS] = BuildTable()


@dataclass(frozen=True)
class RecipeFile:
    name: str
    content: RecipeContent
    path: Path | None = None
    """This is None for a bare source, which stands for a recipe with every default."""

    @property
    def folder(self) -> Path:
        """Returns the folder that the recipe's relative paths start from."""
        return self.path.parent if self.path else Path()

    @property
    def is_of_graphs(self) -> bool:
        """Returns whether the recipe's model is a folder of graphs."""
        return isinstance(self.source(), FolderSource) or self.content.export.whole

    @property
    def options(self) -> RunOptions:
        """Joins [convert], [budget] and [build], with their paths as seen from the working folder."""
        content, declared = self.content, RunOptions.declared()
        given = {**content.convert.given, **content.budget.given, **content.build.given}
        return RunOptions(**{name: self._located(value, declared[name].type.use) for name, value in given.items()})

    def _located(self, value: Any, use: FileUse | None) -> Any:
        if isinstance(value, list):
            return [self._located(entry, use) for entry in value]
        if use is FileUse.METRICS and isinstance(value, str):
            return SCRIPT_IN_METRIC.sub(lambda found: str(Script.parse(found[0], self.folder)), value)
        return self.folder / in_home(value) if isinstance(value, Path) else value

    def source(self, options: ExportOptions | None = None) -> Source:
        source = self.source_at("source", self.content.source, options)
        try:
            source.check(self.content.export)
        except InputError as error:
            raise self.mistake("export", error) from error
        return source

    def source_at(self, key: str, text: str, options: ExportOptions | None = None) -> Source:
        try:
            source = find_source(text, options or self.content.export, self.folder)
        except InputError as error:
            raise self.mistake(key, error) from error
        if source is None:
            raise self.mistake(key, f"Found no model at '{text}'. Expected {SPELLINGS}.")
        return source

    def dependencies(self) -> list[Path]:
        found = []
        for pattern in self.content.depends_on:
            # Path.glob refuses absolute patterns.
            matches = glob(pattern, root_dir=self.folder, recursive=True)  # noqa: PTH207
            paths = [self.folder / match for match in matches]
            files = [file for path in paths for file in (path, *path.rglob("*")) if file.is_file()]
            if not files:
                raise self.mistake("depends_on", f"No file matches '{pattern}'.")
            found += [file for file in files if "__pycache__" not in file.parts]
        return found

    def mistake(self, key: str, problem: str | Exception) -> InputError:
        return InputError(f"{self.path}: key '{key}': {problem}" if self.path else str(problem))


def recipe_paths() -> dict[str, Path]:
    """Returns the recipes by name. Those in ./models hide the bundled ones."""
    paths = [*_bundled_folder().glob("*.toml"), *Path("models").glob("[!.]*.toml")]
    return dict(sorted({path.stem: path for path in paths}.items()))


def is_bundled(path: Path) -> bool:
    return same_file(path.parent, _bundled_folder())


def _bundled_folder() -> Path:
    return Path(str(importlib.resources.files("onnx_amp.zoo")))


def read_recipe(path: Path) -> RecipeFile:
    return RecipeFile(path.stem, parse_document(RecipeContent, read_toml(path), path), path)


def find_recipe(model: StrPath) -> RecipeFile:
    """Reads it as a recipe's path, or else as a source, or else as a recipe's name."""
    text = os.fspath(model)
    if text.lower().endswith(".toml"):
        return read_recipe(in_home(text))
    source, known = find_source(text, ExportOptions()) if text else None, recipe_paths()
    # A folder of graphs under a recipe's name is most likely that recipe's output.
    if source and not (isinstance(source, FolderSource) and text in known):
        return RecipeFile(name_for(text), RecipeContent(source=text))
    if text in known:
        return read_recipe(known[text])
    hint = f" Did you mean 'hf:{text}'?" if re.fullmatch(r"\w[\w.-]*/[\w.-]+", text) else near_names(text, known)
    raise InputError(
        f"Unknown model '{text}'.{hint} The recipes are {', '.join(known)}. "
        f"A model may also be a .toml recipe, {SPELLINGS}."
    )


def name_for(source: str) -> str:
    """Returns a name for its folder: "hf:owner/net" gives "net", and "dir/net.py:build" gives "net"."""
    text = str(script.path) if (script := Script.parse(source)) else source
    text = re.sub(r"^(hf|timm|paddle):|\.(py|onnx|pt2|json|pdmodel|pdiparams)$", "", text, flags=re.I)
    return re.sub(r"[^\w.-]+", "-", real_path(text).name).strip(".-") or "model"
