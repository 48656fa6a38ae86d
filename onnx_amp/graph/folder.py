"""Graphs that work together, in one folder with their settings and their tokenizer, as Optimum writes them."""

import os
from dataclasses import dataclass
from pathlib import Path

from onnx_amp.errors import InputError
from onnx_amp.files import StrPath
from onnx_amp.graph.load import model_files
from onnx_amp.graph.save import stage_model, with_data
from onnx_amp.outputs.ledger import GRAPHS_LEDGER, recorded_files
from onnx_amp.outputs.publish import Publication


@dataclass(frozen=True)
class Folder:
    path: Path
    graphs: dict[str, Path]
    """By file name."""
    others: list[Path]
    """The files beside them that are not their weights."""

    @property
    def files(self) -> list[Path]:
        """All of it, external data included."""
        return [*(file for graph in self.graphs.values() for file in model_files(graph)), *self.others]


def is_folder(source: object) -> bool:
    return isinstance(source, str | os.PathLike) and os.path.isdir(source)


def is_graph(file: Path) -> bool:
    return file.suffix.lower() == ".onnx"


def files_in(folder: Path) -> list[Path]:
    """As in a folder of graphs, subfolders and hidden files do not count."""
    return sorted(path for path in folder.glob("[!.]*") if not path.is_dir())


def open_folder(source: StrPath) -> Folder:
    """Subfolders and hidden files are no part of it."""
    path = Path(source)
    try:
        files = sorted(file for file in path.iterdir() if os.path.isfile(file) and not file.name.startswith("."))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    graphs = {file.name: file for file in files if is_graph(file)}
    if not graphs:
        below = next(iter(sorted(path.glob("*/*.onnx"))), None)
        hint = f" Did you mean {below.parent}?" if below else " For a transformers model, export it first."
        raise InputError(f"{path} is a folder with no .onnx file in it.{hint}")
    used = {file.resolve() for graph in graphs.values() for file in model_files(graph)}
    return Folder(path, graphs, [file for file in files if file.resolve() not in used])


def written_files(source: object, output: StrPath | None) -> list[Path]:
    """All that converting a model or a folder to `output` may write or remove."""
    if output is None or not is_folder(source):
        return with_data(output)
    if os.path.lexists(output) and not is_folder(output):
        raise InputError(f"{source} is a folder, so the output must be one too, and {output} is a file.")
    new = [Path(output, name) for name in converted_names(str(source))]
    return list(dict.fromkeys([*new, *recorded_files(Path(output), GRAPHS_LEDGER)]))


def converted_names(source: StrPath) -> list[str]:
    """Returns the names that the conversion of a folder may write."""
    folder = open_folder(source)
    return [file.name for file in (*(file for name in folder.graphs for file in with_data(name)), *folder.others)]


def stage_converted(publication: Publication, source: object, output: StrPath) -> Path:
    """Returns where to write the conversion of a model or a folder."""
    if not is_folder(source):
        return stage_model(publication, output)
    return publication.folder(output, GRAPHS_LEDGER, replaces=map(Path, converted_names(str(source))))
