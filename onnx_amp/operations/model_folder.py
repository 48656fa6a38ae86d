"""The output folder of `convert` or `export --whole`, in which every graph and setting is read as part of one model."""

import os
from collections.abc import Collection
from pathlib import Path

from onnx_amp.errors import InputError
from onnx_amp.exporters.hub_files import is_companion
from onnx_amp.graph.model import files_in, is_graph
from onnx_amp.outputs.ledger import GRAPHS_LEDGER, Ledger
from onnx_amp.text import some


def refuse_strays_in(folder: Path, names: Collection[str], *, command: str) -> None:
    """Refuses a folder in which a part of another model would stay beside the new files, whose `names` are given.

    What the folder's ledger lists is removed by the commit, unless the user has edited it. Without a ledger, nothing
    says whose a graph or a tokenizer is.
    """
    if not os.path.isdir(folder):
        return
    others = [path for path in files_in(folder) if path.name not in names]
    if ledger := Ledger.read(folder / GRAPHS_LEDGER):
        strays = [path for path in others if path.name in ledger.files and not ledger.is_intact(folder, path)]
        which = "which was edited after an earlier run, and"
    else:
        strays, which = [path for path in others if is_graph(path) or is_companion(path)], "which"
    if strays:
        raise InputError(
            f"{folder} holds {some([path.name for path in strays])}, {which} this {command} would not replace. "
            "It would be read as part of the new model, so move it away, or name a new folder."
        )
