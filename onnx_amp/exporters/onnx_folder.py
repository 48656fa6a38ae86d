"""Makes a source of a folder of ONNX graphs, as Optimum writes it. `run` takes one, and there is nothing to export."""

from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from onnx_amp.errors import InputError
from onnx_amp.exporters.hub_files import HubFiles
from onnx_amp.exporters.hub_preprocess import hub_preprocessor
from onnx_amp.exporters.preprocess import Preprocessor
from onnx_amp.exporters.sources import OnnxSource, Source
from onnx_amp.graph.layout import graphs_in
from onnx_amp.graph.model import Folder
from onnx_amp.options.declared import ExportOptions


@dataclass(frozen=True)
class FolderSource(Source):
    kind = "a folder of ONNX graphs"
    accepted = OnnxSource.accepted
    path: Path
    with_code: bool = False

    def trace(self, options: ExportOptions) -> NoReturn:
        raise InputError(f"{self.path} holds ONNX graphs already. Give it to convert, build or run, or name one graph.")

    def preprocessor(self, max_length: int | None = None) -> Preprocessor | None:
        return hub_preprocessor(HubFiles(self.path, with_code=self.with_code), max_length)

    def files(self) -> list[Path]:
        return Folder.open(self.path).files


def holds_only_graphs(path: Path) -> bool:
    """Returns whether the folder has ONNX graphs and no framework's weights.

    Beside such weights, ONNX files are by-products, and the weights are the source.
    """
    hub = HubFiles(path)
    has_weights = set(hub.local_files(weights=True)) != set(hub.local_files(weights=False))
    return not has_weights and bool(graphs_in(path))
