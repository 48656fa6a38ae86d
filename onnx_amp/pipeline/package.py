"""Writes a Triton model repository, with a manifest of what it holds and which checks that has passed."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

import onnx_ir as ir

from onnx_amp.checks import Check, Record
from onnx_amp.errors import InputError
from onnx_amp.exporters.hub_files import is_companion
from onnx_amp.exporters.preprocess import Preprocessor
from onnx_amp.exporters.saved_preprocess import preprocessor_files
from onnx_amp.files import copy_file, sha256
from onnx_amp.graph.interface import input_specs, output_specs
from onnx_amp.graph.load import deserialise, model_files, open_model
from onnx_amp.graph.model import Model
from onnx_amp.graph.save import data_path
from onnx_amp.options.choices import Precision, PrecisionName
from onnx_amp.outputs.publish import publish_text
from onnx_amp.outputs.staging import final_path
from onnx_amp.pipeline import triton
from onnx_amp.pipeline.batching import keeps_requests_apart, largest_batch
from onnx_amp.pipeline.loadable import loaded_shapes, why_no_engine
from onnx_amp.reports.engines import engines_of
from onnx_amp.reports.report import Report, Verdict
from onnx_amp.runtimes.results import Manifest
from onnx_amp.runtimes.sessions import Serving
from onnx_amp.runtimes.tensorrt.manifest import engine_for, source_hash
from onnx_amp.samples.sample import Sample
from onnx_amp.text import some

MANIFEST = "manifest.json"
_CONFIG, _ENGINE, _MODEL = "config.pbtxt", "1/model.plan", "1/model.onnx"
# Triton ignores a folder whose name is not a number.
_PREPROCESSING, _PLUGINS = "preprocessing", "plugins"
_OLDEST_READS_OPSET, _OLDEST_READS_IR = 25, 13  # These are the limits of ONNX Runtime 1.24.

Layout = dict[str, Path | str]
"""A layout gives the file to copy or the text to write, by its path in a model's folder."""


class PackageManifest(Record):
    version: Literal[1] = 1
    model: str
    graph: str | None = None
    """This is the graph's file name, where the model is a folder. The verdict and the drift are the whole folder's."""
    platform: str
    verdict: Verdict
    engine_was_run: bool
    notes: list[str]
    precision: Precision | None
    runtime: str | None
    """This runtime measured `drift`."""
    data: str | None
    drift: float | None
    checks: list[Check]
    files: dict[str, str]
    """This holds each file's SHA-256, by its path within the model's folder."""
    source_sha256: str
    """This is the digest of the FP32 model."""
    engine: Manifest | None
    versions: dict[str, str]


@dataclass(frozen=True)
class _Part:
    """A part is one graph of the run, which becomes one Triton model."""

    graph: str
    """This is the graph's file name in a folder. A lone model's graph has none."""
    engine: Manifest | None
    was_run: bool

    @property
    def why_no_engine(self) -> str | None:
        """Returns why Triton gets the ONNX model in place of an engine."""
        ports = (*self.engine.inputs, *self.engine.outputs) if self.engine else ()
        return why_no_engine(self.engine.flavor if self.engine else None, [p.name for p in ports if not p.shape])

    @property
    def plugins(self) -> dict[str, Path]:
        """Returns the libraries that its engine needs, by their paths in the package."""
        libraries = self.engine.settings.plugins if self.engine and self.serves_engine else []
        return {f"{_PLUGINS}/{path.name}": path for path in map(Path, libraries)}

    @property
    def serves_engine(self) -> bool:
        return self.why_no_engine is None

    @property
    def platform(self) -> str:
        return triton.ENGINE_PLATFORM if self.serves_engine else triton.ONNX_PLATFORM


class _Config(NamedTuple):
    text: str
    notes: list[str]


def package_files(repository: Path, model: str, precision: PrecisionName) -> list[Path]:
    """Returns every file that packaging may write for a lone graph."""
    data = data_path(f"model.{precision}.onnx")
    names = _CONFIG, MANIFEST, _ENGINE, _MODEL, f"{_MODEL}/model.onnx", f"{_MODEL}/{data}"
    return [repository / triton.model_name(model) / name for name in names]


def package(
    report: Report,
    repository: Path,
    *,
    were_run: Collection[str],
    samples: Iterable[Sample] = (),
    preprocessor: Preprocessor | None = None,
) -> tuple[list[Path], list[str]]:
    """Adds a model for each graph to the repository. Returns the files, and what whoever serves them should know.

    `were_run` names the graphs whose engines ran on a GPU. The `samples` show whether the first axis is a batch,
    and `preprocessor` made them. A graph that Triton could not load raises InputError before anything is written.
    """
    parts = _parts(report, were_run)
    shared = _preprocessing_files(report, preprocessor)
    if len({_triton_name(report.model, part.graph) for part in parts}) < len(parts):
        raise InputError(
            "Two graphs would have one name in Triton, which takes only letters, digits and '_.-'. "
            "Rename one of their files."
        )
    configs = [_config(report, part, samples) for part in parts]
    files = []
    graphs_by_note = defaultdict(list)
    for part, config in zip(parts, configs, strict=True):
        layout = {**shared, **part.plugins, **_model_files(report, part)}
        written, notes = _write_model(report, part, config, layout, repository / _triton_name(report.model, part.graph))
        files += written
        for note in notes:
            graphs_by_note[note].append(part.graph)
    return files, [
        note if len(graphs) == len(parts) else f"{', '.join(graphs)}: {note}" for note, graphs in graphs_by_note.items()
    ]


def _parts(report: Report, were_run: Collection[str]) -> list[_Part]:
    engines = {graph: engine.manifest for graph, engine in engines_of(report).items()}
    graphs = Model.at(report.files["model"].path).graphs
    return [_Part(graph, engines.get(graph), graph in were_run) for graph in graphs]


def _triton_name(model: str, graph: str) -> str:
    part = graph.removeprefix("onnx/").rpartition(".")[0]
    return triton.model_name(f"{model}_{part}" if graph else model)


def _write_model(
    report: Report, part: _Part, config: _Config, layout: Layout, folder: Path
) -> tuple[list[Path], list[str]]:
    """Writes one Triton model's folder. Returns its files, and the notes for whoever serves it."""
    notes = [*_notes(report, part), *config.notes]
    served = final_path(folder)
    if later := sorted(path.name for path in served.glob("*") if path.name.isdecimal() and int(path.name) > 1):
        notes.append(f"This is version 1, and {served} also holds {some(later)}. Triton serves the highest by default.")
    for name, content in layout.items():
        if isinstance(content, str):
            publish_text(folder / name, content)
        else:
            copy_file(content, folder / name)
    caveat = "" if part.was_run else f"# The engine was never run on a GPU: see {MANIFEST}.\n"
    publish_text(folder / _CONFIG, caveat + config.text)
    manifest = PackageManifest(
        model=report.model,
        graph=part.graph or None,
        platform=part.platform,
        verdict=report.verdict,
        engine_was_run=part.was_run,
        notes=notes,
        precision=report.plan.precision if report.plan else None,
        runtime=report.validation.runtime if report.validation else None,
        data=report.validation.data if report.validation else None,
        drift=report.validation.drift if report.validation else None,
        checks=report.checks,
        files={name: sha256(folder / name) for name in sorted([*layout, _CONFIG])},
        source_sha256=source_hash(model_files(Path(report.files["source"].path, part.graph))),
        engine=part.engine,
        versions=report.versions,
    )
    publish_text(folder / MANIFEST, manifest.to_json())  # The manifest comes last, so it marks a whole package.
    return [folder / name for name in (*manifest.files, MANIFEST)], notes


def _preprocessing_files(report: Report, preprocessor: Preprocessor | None) -> Layout:
    """Returns the files that a client needs to prepare its inputs.

    A folder's tokenizer and settings come along whatever the samples were, since its client has to decode.
    """
    model = Model.at(report.files["model"].path)
    files: Layout = {model.place_in("", path).as_posix(): path for path in model.companions if is_companion(path)}
    if preprocessor and report.ingredients and (described := report.ingredients.preprocessing):
        files |= {**preprocessor_files(preprocessor, described), "preprocessing.json": described.to_json()}
    return {f"{_PREPROCESSING}/{name}": content for name, content in files.items()}


def _model_files(report: Report, part: _Part) -> dict[str, Path]:
    """Returns the engine, or else the ONNX model, by path in the package. Weights come before their graph."""
    if part.serves_engine:
        return {_ENGINE: engine_for(part.graph, report.files["engine"].path)}
    model, *data = model_files(Path(report.files["model"].path, part.graph))
    if not data:
        return {_MODEL: model}
    return {**{f"{_MODEL}/{file.name}": file for file in data}, f"{_MODEL}/model.onnx": model}


def _config(report: Report, part: _Part, samples: Iterable[Sample]) -> _Config:
    """Returns a part's config.pbtxt with its notes, or raises InputError if Triton could not load the part."""
    path, source = (Path(report.files[role].path, part.graph) for role in ("model", "source"))
    opened = open_model(path)
    model = deserialise(opened, str(path))
    name = _triton_name(report.model, part.graph)
    inputs = [spec for spec in input_specs(model) if not spec.has_default]
    outputs = output_specs(model)
    if part.serves_engine and (engine := part.engine):
        batch = largest_batch(inputs, outputs, engine)
        notes = []
        # A folder's samples are prompts, and no graph's feeds.
        if batch > 1 and not keeps_requests_apart(source, inputs, engine.profile, () if part.graph else samples):
            batch = 0
            notes.append("Triton's batching is off, since the rows of the first axis were not found independent.")
        text = triton.config(name, part.platform, batch, engine.inputs, engine.outputs, len(engine.profiles))
        return _Config(text, notes)

    serving = Serving.of(opened.proto)
    try:
        inferred = loaded_shapes(path, model, serving)
    except InputError as error:
        raise InputError(
            f"Triton could not load {part.graph or 'the package'}. {str(error).rstrip('.')}. "
            f"An engine would not need ONNX Runtime, but {part.why_no_engine}."
        ) from error
    input_ports = [triton.port_of(spec) for spec in inputs]
    output_ports = [triton.port_of(spec, inferred.get(spec.name)) for spec in outputs]
    # An ONNX model takes a batch of any size, and any max_batch_size but 0 would refuse some.
    text = triton.config(name, part.platform, 0, input_ports, output_ports) + triton.onnx_settings(serving)
    return _Config(text, list(_format_notes(model)))


def _format_notes(model: ir.Model) -> Iterator[str]:
    """Warns of a format so new that the server's ONNX Runtime may not read it, although this machine's does."""
    opset = model.opset_imports.get("", 0)
    if opset > _OLDEST_READS_OPSET or model.ir_version > _OLDEST_READS_IR:
        yield f"Serve it from a Triton whose ONNX Runtime reads opset {opset} and IR version {model.ir_version}."


def _notes(report: Report, part: _Part) -> Iterator[str]:
    on_gpu = report.validation is not None and report.prediction is not None
    if not part.was_run and on_gpu:
        how = "with the other graphs" if engines_of(report) else "on the ONNX model"
        yield f"The engine was never run on a GPU: drift was measured {how}."
    elif not part.was_run:
        timed = "" if report.timings else ", and speed was not measured"
        yield f"The engine was never run on a GPU: drift comes from the emulator{timed}."
    if report.validation and report.validation.weak_evidence:
        yield "Drift was measured on synthetic inputs, which says little about real ones."
    if part.engine and part.serves_engine:
        yield f"Serve it from a Triton that has {part.engine.runtime}."
    else:
        yield f"The package holds the ONNX model: {part.why_no_engine}."
    if part.plugins:
        yield f"Give Triton the full paths of {', '.join(part.plugins)} in --backend-config=tensorrt,plugins=A;B."
