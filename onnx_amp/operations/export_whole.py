"""From a hub generator to a folder of checked FP32 graphs, laid out as Optimum's."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path

import onnx_ir as ir

from onnx_amp import progress
from onnx_amp.errors import InputError
from onnx_amp.exporters import tidy
from onnx_amp.exporters.captured import CapturedWhole
from onnx_amp.exporters.quiet import step
from onnx_amp.exporters.result import Export
from onnx_amp.exporters.sources import TransformersSource
from onnx_amp.exporters.whole_layout import CAUSAL, DECODER, GRAPHS, summarise_layers
from onnx_amp.files import StrPath, writing
from onnx_amp.graph.batchnorms import batchnorms
from onnx_amp.graph.interface import TensorSpec, input_specs, output_specs
from onnx_amp.graph.load import load
from onnx_amp.graph.save import data_path, save, with_data
from onnx_amp.operations.export_samples import UserSamples
from onnx_amp.operations.model_folder import refuse_strays_in
from onnx_amp.options.declared import ExportOptions
from onnx_amp.outputs.ledger import GRAPHS_LEDGER, recorded_files
from onnx_amp.outputs.publish import Publication
from onnx_amp.outputs.staging import final_path
from onnx_amp.text import qualified
from onnx_amp.validation.export_check import check_generations


def whole_export_files(source: TransformersSource, folder: StrPath) -> list[Path]:
    """Returns every file that the export may write or remove, before any work."""
    if Path(folder).suffix.lower() == ".onnx" and not os.path.isdir(folder):
        raise InputError(f"A whole export is a folder of files. Name one in place of {folder}.")
    graphs = [file for name in GRAPHS for file in with_data(Path(folder, name))]
    companions = [Path(folder, name) for name in source.companion_names()]
    return list(dict.fromkeys([*graphs, *companions, *recorded_files(Path(folder), GRAPHS_LEDGER)]))


def refuse_strays(source: TransformersSource, folder: StrPath | None) -> None:
    if folder is not None:
        refuse_strays_in(final_path(Path(folder)), {*source.graph_names(), *source.companion_names()}, command="export")


def stage_whole(publication: Publication, folder: StrPath) -> Path:
    """Returns where to export.

    With no ledger, an earlier export's weights are removed by name, or they would pass for a setting.
    """
    has_ledger = os.path.isfile(Path(folder, GRAPHS_LEDGER))
    old_weights = [] if has_ledger else [data_path(Path(folder, graph)) for graph in GRAPHS]
    return publication.folder(folder, GRAPHS_LEDGER, replaces=old_weights)


def first_with_logits(graphs: Mapping[str, ir.Model]) -> ir.Model:
    return graphs[CAUSAL if CAUSAL in graphs else DECODER]


def export_whole(
    source: TransformersSource, label: str, options: ExportOptions, folder: StrPath | None, samples: UserSamples | None
) -> tuple[dict[str, ir.Model], Export]:
    """Returns the graphs by file name, and the export's record."""
    source.check(options)
    whole = source.trace_whole(options)
    graphs = whole.models
    unfolded = _batchnorms(graphs)
    if options.fold_batchnorm:
        with step("Folding BatchNorm"):
            for model in graphs.values():
                tidy.fold_batchnorms_in_fp32(model)
    checks = check_generations(whole) + ([samples.check_whole(whole)] if samples else [])
    size = 0
    if folder is not None:
        size = _write(whole, Path(folder))
        graphs = {name: load(Path(folder, name)) for name in graphs}
    first = next(iter(whole.graphs.values()))
    return graphs, Export(
        source=label,
        exporter=first.exporter,
        path="" if folder is None else os.fspath(folder),
        size=size,
        opset=first.model.opset_imports.get("", 0),
        inputs=_listed(graphs, input_specs),
        outputs=_listed(graphs, output_specs),
        task=whole.task,
        revision=whole.revision,
        batchnorms=_batchnorms(graphs),
        folded_batchnorms=unfolded - _batchnorms(graphs),
        checks=checks,
        notes=[note for traced in whole.graphs.values() for note in traced.notes],
    )


def _write(whole: CapturedWhole, folder: Path) -> int:
    size = 0
    with Publication() as publication:
        staged = stage_whole(publication, folder)
        for name, traced in whole.graphs.items():
            with progress.task(f"Writing {folder / name}"):
                size += save(traced.model, staged / name)
        for name, content in whole.beside.items():
            with writing(staged / name):
                size += (staged / name).write_bytes(content)
        publication.commit()
    return size


def _batchnorms(graphs: Mapping[str, ir.Model]) -> int:
    return sum(len(batchnorms(model)) for model in graphs.values())


def _listed(graphs: Mapping[str, ir.Model], specs: Callable[[ir.Model], list[TensorSpec]]) -> list[str]:
    return [
        qualified(name if len(graphs) > 1 else "", line)
        for name, model in graphs.items()
        for line in summarise_layers(specs(model))
    ]
