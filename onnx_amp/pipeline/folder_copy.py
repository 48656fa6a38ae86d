"""Carries out the export stage for a folder that is ONNX already."""

from pathlib import Path

from onnx_amp.exporters.result import Export
from onnx_amp.exporters.sources import OnnxSource
from onnx_amp.files import copy_file
from onnx_amp.graph.model import Folder
from onnx_amp.operations.export import export_source
from onnx_amp.options.declared import ExportOptions
from onnx_amp.text import qualified


def copy_folder(folder: Folder, label: str, options: ExportOptions, output: Path) -> Export:
    """Copies each graph as a lone ONNX model is copied, so that its weights end up beside it, wherever they lay."""
    parts = {
        name: export_source(OnnxSource(folder.path / name), label, options, output / name)[1] for name in folder.graphs
    }
    for file in folder.companions:
        copy_file(file, folder.place_in(output, file))
    return Export(
        source=label,
        exporter="none",
        path=str(output),
        size=sum(part.size for part in parts.values()) + sum(file.stat().st_size for file in folder.companions),
        opset=max(part.opset for part in parts.values()),
        inputs=[qualified(name, spec) for name, part in parts.items() for spec in part.inputs],
        outputs=[qualified(name, spec) for name, part in parts.items() for spec in part.outputs],
        batchnorms=sum(part.batchnorms for part in parts.values()),
        folded_batchnorms=sum(part.folded_batchnorms for part in parts.values()),
    )
