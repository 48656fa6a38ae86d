"""The output folder of `convert` or `export --whole`, in which every graph and setting is read as part of one model."""

import os
from collections.abc import Collection
from pathlib import Path

from onnx_amp.errors import InputError
from onnx_amp.exporters.hub_files import is_companion
from onnx_amp.graph.layout import files_in, is_graph
from onnx_amp.outputs.ledger import GRAPHS_LEDGER, Ledger
from onnx_amp.text import some


def refuse_strays_in(folder: Path, names: Collection[str], *, command: str) -> None:
    """Refuses a folder in which a part of another model would stay beside the new files, whose `names` are given.

    What the folder's ledger lists is removed by the commit, unless the user has edited it. Without a ledger, nothing
    says whose a graph or a tokenizer is.
    """
    if not os.path.isdir(folder):
        return
    present = {path.relative_to(folder).as_posix(): path for path in files_in(folder)}
    # A subfolder that the new model does not use is no part of it.
    used = {Path(), *(Path(name).parent for name in names)}
    others = {name: path for name, path in present.items() if name not in names and Path(name).parent in used}
    if ledger := Ledger.read(folder / GRAPHS_LEDGER):
        strays = [name for name, path in others.items() if name in ledger.files and not ledger.is_intact(folder, path)]
        which = "which was edited after an earlier run, and"
    else:
        strays, which = [name for name, path in others.items() if is_graph(path) or is_companion(path)], "which"
    if strays:
        raise InputError(
            f"{folder} holds {some(strays)}, {which} this {command} would not replace. "
            "It would be read as part of the new model, so move it away, or name a new folder."
        )
