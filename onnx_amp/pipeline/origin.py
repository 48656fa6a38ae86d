"""Identifies the model of a run, and so chooses its folder when the user names none."""

import hashlib
import os
import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from onnx_amp.errors import OnnxAmpError
from onnx_amp.files import DEFAULT_ROOT, StrPath, in_home, same_file
from onnx_amp.operations.recipe import RecipeFile, find_recipe, name_for, recipe_paths
from onnx_amp.outputs.ledger import Ledger
from onnx_amp.pipeline.out_folder import OutFolder
from onnx_amp.reports.report import Report

_HUB = re.compile(r"(hf|timm|paddle):")


@dataclass(frozen=True)
class ModelIdentity:
    name: str = "model"
    places: list[str] = field(default_factory=list)
    """These are the recipe's file, if there is one, and the source. Two runs that share either are of one model."""
    is_listed: bool = False
    """The recipe is bundled, or lies in ./models. Their names are unique, so it always gets build/NAME."""
    recipe: RecipeFile | None = None
    """This is None where the model could not be read."""

    @classmethod
    def of(cls, model: StrPath) -> Self:
        text = os.fspath(model)
        name = _name_of(text)
        listed = recipe_paths().get(name)
        try:
            recipe = find_recipe(model)
        except OnnxAmpError:  # `Job` reports the error.
            is_listed = listed is not None and (text == name or same_file(text, listed))
            return cls(name, [_place(text)], is_listed)
        source = _place(recipe.content.source, recipe.folder)
        places = [_place(str(recipe.path)), source] if recipe.path else [source]
        is_listed = bool(listed and recipe.path and same_file(recipe.path, listed))
        return cls(name, places, is_listed, recipe)

    @property
    def usual_folder(self) -> Path:
        return DEFAULT_ROOT / self.name

    def default_folder(self) -> Path:
        """Returns build/NAME, unless another model has it. A model keeps the folder that it once got."""
        if self.is_listed:
            return self.usual_folder
        folders = _folders_for(self.name, self.places[0])
        holders = {folder: self._holder_of(folder) for folder in folders}
        holder = holders[self.usual_folder]
        if holder and self.usual_folder not in _folders_for(_name_of(holder[0]), holder[0]):
            holders[self.usual_folder] = []  # That model could not have got it by default, so --out sent it there.
        own = [folder for folder in folders if any(same_file(a, b) for a in holders[folder] for b in self.places)]
        free = [folder for folder in folders if not holders[folder]]
        return (own or free or folders[-1:])[0]

    def _holder_of(self, path: Path) -> list[str]:
        """Returns the places of the model that was last run into the folder, or none if they are not known."""
        folder = OutFolder(path)
        if (ledger := Ledger.read(folder.ledger)) and ledger.origins:
            return ledger.origins
        # A report names the source and not the recipe, so it can tell only two bare sources apart.
        if len(self.places) == 1 and self.recipe:
            with suppress(OnnxAmpError):
                if (export := Report.load(folder.report()).export) and name_for(export.source) == self.name:
                    return [_place(export.source)]
        return []


def _folders_for(name: str, place: str) -> list[Path]:
    """Returns the default folders that a model may get, in the order in which they are tried."""
    parent = name_for(str(Path(_HUB.sub("", place)).parent))
    digest = hashlib.sha256(os.fsencode(place)).hexdigest()[:8]
    return [DEFAULT_ROOT / each for each in (name, f"{parent}-{name}", f"{parent}-{name}-{digest}")]


def _name_of(model: str) -> str:
    return Path(model).stem if Path(model).suffix.lower() == ".toml" else name_for(model)


def _place(source: str, folder: Path = Path()) -> str:
    """Returns a source in the form that a ledger stores. A path in the project is relative, so the project can move."""
    if _HUB.match(source):
        return source
    path = Path(os.path.normpath((folder / in_home(source)).absolute()))
    return (path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path).as_posix()
