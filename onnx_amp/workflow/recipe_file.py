"""The recipe format, and where recipes are looked for."""

import importlib.resources
import os
import re
from dataclasses import dataclass
from glob import glob
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeFloat, PositiveFloat, PositiveInt

from onnx_amp.documents import parse_document
from onnx_amp.errors import InputError, near_names
from onnx_amp.exporters.options import ExportOptions, ImageSteps, Table
from onnx_amp.exporters.sources import SPELLINGS, Source, find_source
from onnx_amp.files import StrPath, read_toml, same_file
from onnx_amp.precision import IO, Level, Precision, Target
from onnx_amp.runtimes.tensorrt.choices import Compatibility, Flavor
from onnx_amp.runtimes.tensorrt.profile import parse_shapes
from onnx_amp.runtimes.tensorrt.settings import parse_capabilities


def _readable_shapes(shapes: Any) -> Any:
    parse_shapes(shapes, "not a shape")
    return shapes


_Names = Annotated[list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]
_Shapes = Annotated[Any, AfterValidator(_readable_shapes)]


class PreprocessTable(Table):
    like: str | None = None
    """A hub model or folder to take the preprocessing from, in place of the source's own."""
    image: ImageSteps | None = None
    max_length: PositiveInt | None = None
    """Tokens kept of each text."""


class SamplesTable(Table):
    data: str | None = None
    batch_size: PositiveInt = 8
    limit: PositiveInt | None = None


class ConvertTable(Table):
    precision: Annotated[Precision, BeforeValidator(Precision.parse)] | None = None
    level: Annotated[Level, BeforeValidator(Level.parse)] | None = None
    target: Annotated[Target, BeforeValidator(Target.parse)] | None = None
    io: Annotated[IO, BeforeValidator(IO.parse)] | None = None
    keep_ops: _Names | None = None
    keep_nodes: _Names | None = None
    lower_ops: _Names | None = None
    lower_nodes: _Names | None = None
    weights_only: bool | None = None
    time_limit: PositiveFloat | None = None
    policy: str | None = None
    plan: str | None = None


class BudgetTable(Table):
    max_drift: NonNegativeFloat | None = None
    metric: _Names | None = None
    min_share: Annotated[float, Field(ge=0, le=1)] | None = None


class BuildTable(Table):
    shapes: _Shapes = None
    min_shapes: _Shapes = None
    opt_shapes: _Shapes = None
    max_shapes: _Shapes = None
    flavor: Annotated[Flavor, BeforeValidator(Flavor.parse)] | None = None
    workspace: PositiveInt | None = None
    """In MiB."""
    optimization_level: Annotated[int, Field(ge=0, le=5)] | None = None
    tf32: bool | None = None
    timing_cache: str | None = None
    plugins: _Names | None = None
    hardware_compatibility: Annotated[Compatibility, BeforeValidator(Compatibility.parse)] | None = None
    compute_capabilities: Annotated[list[str], BeforeValidator(parse_capabilities)] | None = None


class RecipeContent(Table):
    version: Literal[1] = 1
    description: str = ""
    source: str
    depends_on: _Names = Field(default_factory=list)
    """Patterns for the files that a `file.py:function` reads. Without them, its export is never cached."""
    export: ExportOptions = Field(default_factory=ExportOptions)
    preprocess: PreprocessTable = Field(default_factory=PreprocessTable)
    samples: SamplesTable = Field(default_factory=SamplesTable)
    convert: ConvertTable = Field(default_factory=ConvertTable)
    budget: BudgetTable = Field(default_factory=BudgetTable)
    build: BuildTable = Field(default_factory=BuildTable)


@dataclass(frozen=True)
class RecipeFile:
    name: str
    content: RecipeContent
    path: Path | None = None
    """None for a bare source, which stands for a recipe with every default."""

    @property
    def folder(self) -> Path:
        """What the recipe's relative paths start from."""
        return self.path.parent if self.path else Path()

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
    """By name. Those in ./models hide the bundled ones."""
    paths = [*_bundled_folder().glob("*.toml"), *Path("models").glob("[!.]*.toml")]
    return dict(sorted({path.stem: path for path in paths}.items()))


def is_bundled(path: Path) -> bool:
    return same_file(path.parent, _bundled_folder())


def _bundled_folder() -> Path:
    return Path(str(importlib.resources.files("onnx_amp.zoo")))


def read_recipe(path: Path) -> RecipeFile:
    return RecipeFile(path.stem, parse_document(RecipeContent, read_toml(path), path), path)


def find_recipe(model: StrPath) -> RecipeFile:
    """A recipe's path, then any source, then a recipe's name."""
    text = os.fspath(model)
    if text.lower().endswith(".toml"):
        return read_recipe(Path(text).expanduser())
    if text and find_source(text, ExportOptions()):
        return RecipeFile(name_for(text), RecipeContent(source=text))
    known = recipe_paths()
    if text in known:
        return read_recipe(known[text])
    hint = f" Did you mean 'hf:{text}'?" if re.fullmatch(r"\w[\w.-]*/[\w.-]+", text) else near_names(text, known)
    raise InputError(
        f"Unknown model '{text}'.{hint} The recipes are {', '.join(known)}. "
        f"A model may also be a .toml recipe, {SPELLINGS}."
    )


def name_for(source: str) -> str:
    """A folder's name: "hf:owner/net" gives "net", and "dir/net.py:build" gives "net"."""
    text = re.sub(r"^(hf|timm|paddle):|\.(py:.*|onnx|pt2|json|pdmodel|pdiparams)$", "", source, flags=re.I)
    return re.sub(r"[^\w.-]+", "-", Path(text).resolve().name).strip(".-") or "model"
