"""Which files of a folder make up a model.

Optimum puts the graphs beside their settings. The hub has the settings at the root and the graphs in `onnx/`, and
diffusers has a subfolder for each part. The hub and Optimum's tools also leave other versions beside a graph.
"""

import os
import re
from collections.abc import Collection
from pathlib import Path

from onnx_amp.outputs.ledger import ENGINES_LEDGER, GRAPHS_LEDGER, RUN_LEDGER

_SUFFIXES = r"quant(ized)?|b?fp?16|q?u?int[48](_\w+)?|q[248](f16)?|bnb4|O[1-4]|opt(imized)?"
_VARIANT = re.compile(rf"(?P<original>.+?)([._-]({_SUFFIXES}))+\.onnx", re.IGNORECASE)
_FRAMEWORK_WEIGHTS = "*.safetensors*", "*pytorch_model*", "tf_model*", "flax_model*", "rust_model*", "openvino_*"


def is_graph(file: Path) -> bool:
    return file.suffix.lower() == ".onnx"


def files_in(folder: Path) -> list[Path]:
    """Returns the files that would be part of a model in that folder, and none if it cannot be read.

    Subfolders count only if the root has no graph or engine, and never one that is the output of another command.
    """
    files = [path for path in folder.glob("[!.]*") if not path.is_dir()]
    if not any(is_graph(file) or file.suffix == ".engine" for file in files):
        files += [path for path in folder.glob("[!.]*/[!.]*") if not (path.is_dir() or _is_an_output(path.parent))]
    return sorted(files)


def graphs_in(folder: Path) -> list[Path]:
    """Returns the graphs of the model in the folder, with any other versions of them."""
    graphs = [file for file in files_in(folder) if is_graph(file) and os.path.isfile(file)]
    has_parts = os.path.isfile(folder / "model_index.json")
    return [graph for graph in graphs if has_parts or graph.parent in (folder, folder / "onnx")]


def variants_among(graphs: Collection[Path]) -> list[Path]:
    """Returns those that are named as a quantised or optimised version of another, as model_q4.onnx is."""
    found = ((graph, _VARIANT.fullmatch(graph.name)) for graph in graphs)
    return [graph for graph, name in found if name and graph.with_name(f"{name['original']}{graph.suffix}") in graphs]


def is_framework_weights(file: Path) -> bool:
    return any(map(file.match, _FRAMEWORK_WEIGHTS))


def _is_an_output(folder: Path) -> bool:
    return any(os.path.isfile(folder / ledger) for ledger in (ENGINES_LEDGER, GRAPHS_LEDGER, RUN_LEDGER))
