"""A model is one or more named graphs: a lone graph, or a folder of them with their settings, as Optimum writes it."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import onnx_ir as ir

from onnx_amp.errors import InputError
from onnx_amp.files import StrPath
from onnx_amp.graph.layout import files_in, graphs_in, is_framework_weights, is_graph, variants_among
from onnx_amp.graph.load import ModelSource, describe, load, model_files
from onnx_amp.graph.prepare import Prepared, prepare
from onnx_amp.graph.save import stage_model, with_data
from onnx_amp.options.documents import read_json
from onnx_amp.outputs.ledger import recorded_files
from onnx_amp.outputs.publish import Publication
from onnx_amp.text import some

LONE = ""
"""The name of a lone graph. Joining it to a path, or qualifying a node's name by it, changes nothing."""


class Model(ABC):
    """A model's graphs and files. Each subclass knows how it lies on disk, so callers only loop over the graphs."""

    def __init__(self, source: ModelSource, graphs: Mapping[str, ModelSource]) -> None:
        self.source, self.graphs, self.label = source, graphs, describe(source)
        self.path = Path(source) if isinstance(source, str | os.PathLike) else None
        self.variants: list[str] = []
        """These other versions of its graphs lie beside them, and are no part of it."""

    @staticmethod
    def at(source: ModelSource) -> "Model":
        return Folder.open(str(source)) if _is_folder(source) else LoneGraph(source)

    def load(self) -> dict[str, ir.Model]:
        return {name: load(graph) for name, graph in self.graphs.items()}

    @cached_property
    def prepared(self) -> dict[str, Prepared]:
        return {name: prepare(graph) for name, graph in self.graphs.items()}

    @property
    def prepared_graphs(self) -> dict[str, ir.Model]:
        return {name: each.model for name, each in self.prepared.items()}

    @property
    def files(self) -> list[Path]:
        """Returns all of its files, external data included."""
        return [*self._graph_files, *self.companions]

    @property
    def _graph_files(self) -> list[Path]:
        return [file for name in self.graphs if self.path for file in model_files(self.path / name)]

    def copied_to(self, output: StrPath) -> list[Path]:
        """Returns the files that writing a version of it to `output` may make."""
        graphs = [file for name in self.graphs for file in with_data(Path(output, name))]
        return [*graphs, *(self.place_in(output, file) for file in self.companions)]

    def place_in(self, output: StrPath, companion: Path) -> Path:
        """Returns where a companion lies in a version of the model at `output`."""
        return Path(output, companion.relative_to(self.path or ""))

    @cached_property
    def companions(self) -> list[Path]:
        """Returns the files that go with its graphs and are not their weights, such as a tokenizer's."""
        return []

    def settings(self) -> dict[str, Any] | None:
        """Returns how its graphs are meant to run together, or None if it has no place for that."""
        return None

    @abstractmethod
    def require_lone(self, refusal: str) -> None:
        """Raises `refusal` for a model that is not a lone graph."""

    @abstractmethod
    def counterpart(self, source: ModelSource) -> "Model":
        """Returns another version of it, with the same names for its graphs. Any of them may be an engine."""

    @abstractmethod
    def replaced_files(self, output: StrPath, ledger: str, new: Sequence[Path]) -> list[Path]:
        """Returns all that a command may write or remove, if it makes the `new` files from the model's graphs."""

    @abstractmethod
    def stage(self, publication: Publication, output: StrPath, ledger: str, new: Iterable[Path]) -> Path:
        """Returns where such a command writes in place of `output`."""


class LoneGraph(Model):
    def __init__(self, source: ModelSource) -> None:
        super().__init__(source, {LONE: source})

    def require_lone(self, refusal: str) -> None:
        pass

    def counterpart(self, source: ModelSource) -> Model:
        if _is_folder(source):
            raise _unlike(self, source)
        return LoneGraph(source)

    def replaced_files(self, output: StrPath, ledger: str, new: Sequence[Path]) -> list[Path]:
        return list(new)

    def stage(self, publication: Publication, output: StrPath, ledger: str, new: Iterable[Path]) -> Path:
        return stage_model(publication, output)


class Folder(Model):
    """A folder of graphs, each named by its path in the folder, such as "encoder.onnx" or "onnx/model.onnx"."""

    path: Path

    @classmethod
    def open(cls, source: StrPath) -> "Folder":
        path = Path(source)
        try:
            next(path.iterdir(), None)
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from error
        if not (graphs := graphs_in(path)):
            below = sorted({str(file.parent) for file in path.glob("*/*.onnx")})
            hint = f" Did you mean {some(below, 8)}?" if below else " For a transformers model, export it first."
            raise InputError(f"{path} is a folder with no .onnx file in it.{hint}")
        variants = variants_among(graphs)
        folder = cls(source, {file.relative_to(path).as_posix(): file for file in graphs if file not in variants})
        folder.variants = [file.relative_to(path).as_posix() for file in variants]
        return folder

    @cached_property
    def companions(self) -> list[Path]:
        used = {file.resolve() for file in self._graph_files}
        is_flat = not any("/" in name for name in self.graphs)

        def belongs(file: Path) -> bool:
            # The data of a variant starts with its name.
            is_other = file.relative_to(self.path).as_posix().startswith(tuple(self.variants)) or is_graph(file)
            return not (is_other or file.resolve() in used) and (is_flat or not is_framework_weights(file))

        return [file for file in files_in(self.path) if os.path.isfile(file) and belongs(file)]

    def settings(self) -> dict[str, Any]:
        settings: dict[str, Any] = {}
        for path in filter(Path.is_file, (self.path / "config.json", self.path / "generation_config.json")):
            if not isinstance(content := read_json(path), dict):
                raise InputError(f"{path} must hold a table of settings.")
            settings |= {key: value for key, value in content.items() if value is not None}
        return settings

    def require_lone(self, refusal: str) -> None:
        raise InputError(refusal)

    def counterpart(self, source: ModelSource) -> Model:
        if not _is_folder(source):
            raise _unlike(self, source)
        graphs = {}
        for name in self.graphs:
            path = Path(str(source), name)
            if not (present := list(filter(os.path.isfile, (path, path.with_suffix(".engine"))))):
                raise InputError(
                    f"{source} has no {name}, which {self.label} has. They are not two versions of one model."
                )
            graphs[name] = present[0]
        return Folder(source, graphs)

    def replaced_files(self, output: StrPath, ledger: str, new: Sequence[Path]) -> list[Path]:
        if os.path.lexists(output) and not _is_folder(output):
            raise InputError(f"{self.label} is a folder, so the output must be one too, and {output} is a file.")
        return list(dict.fromkeys([*new, *recorded_files(Path(output), ledger)]))

    def stage(self, publication: Publication, output: StrPath, ledger: str, new: Iterable[Path]) -> Path:
        return publication.folder(output, ledger, replaces=new)


def _is_folder(source: ModelSource) -> bool:
    return isinstance(source, str | os.PathLike) and os.path.isdir(source)


def _unlike(model: Model, source: ModelSource) -> InputError:
    return InputError(f"{model.label} and {describe(source)} must both be folders, or neither.")
