"""From an ONNX model, or a folder of them, to TensorRT engines with their manifests and audits."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

import onnx_ir as ir

from onnx_amp.checks import Check
from onnx_amp.errors import InputError
from onnx_amp.exporters.hub_files import is_companion
from onnx_amp.files import StrPath, copy_file, is_stream, real_path, writing
from onnx_amp.formats.plan import Plan, plan_from
from onnx_amp.graph.interface import input_specs, output_specs
from onnx_amp.graph.load import ModelSource, describe
from onnx_amp.graph.model import Model
from onnx_amp.graph.ops import op_of
from onnx_amp.graph.save import on_disk
from onnx_amp.operations.beside_fp16 import beside_fp16, doubts_about
from onnx_amp.operations.guard import protect
from onnx_amp.options.choices import Flavor
from onnx_amp.options.declared import BuildOptions
from onnx_amp.options.shapes import Shapes
from onnx_amp.options.tables import Options
from onnx_amp.outputs.ledger import ENGINES_LEDGER, recorded_files
from onnx_amp.outputs.publish import Publication
from onnx_amp.outputs.staging import final_path
from onnx_amp.reports.engines import set_engines
from onnx_amp.reports.report import FileEntry, Report
from onnx_amp.runtimes import devices
from onnx_amp.runtimes.results import BesideFp16, Engine, Manifest, Settings
from onnx_amp.runtimes.runner import Arrays
from onnx_amp.runtimes.tensorrt import audit, library, trtexec
from onnx_amp.runtimes.tensorrt.alternatives import stand_ins
from onnx_amp.runtimes.tensorrt.axes import declared_inputs
from onnx_amp.runtimes.tensorrt.builder import BuiltEngine, build_engine
from onnx_amp.runtimes.tensorrt.manifest import engine_for, manifest_path, with_manifest, write_manifest
from onnx_amp.runtimes.tensorrt.profile import ShapeRequest
from onnx_amp.runtimes.tensorrt.resolution import ResolvedProfiles, spanning_profile, widening_advice
from onnx_amp.runtimes.tensorrt.settings import settings_from

if TYPE_CHECKING:
    from onnx_amp.samples.sample import Data


def build(
    model: ModelSource,
    output: StrPath | None = None,
    *,
    shapes: Shapes | None = None,
    min_shapes: Shapes | None = None,
    opt_shapes: Shapes | None = None,
    max_shapes: Shapes | None = None,
    profiles: str | Iterable[str] = (),
    data: "Data | None" = None,
    max_new_tokens: int | None = None,
    flavor: str | None = None,
    plan: Plan | StrPath | None = None,
    workspace: int | None = None,
    optimization_level: int | None = None,
    tf32: bool = False,
    timing_cache: StrPath | None = None,
    plugins: Iterable[StrPath] = (),
    hardware_compatibility: str | None = None,
    compute_capabilities: str | Iterable[str] = (),
) -> Report:
    """Builds a strongly typed engine, and writes it to `output` with its manifest beside it.

    For a folder of graphs, `output` is a folder that gets an engine for each, and `data` holds prompts, on
    which the model generates up to `max_new_tokens`.

    A dynamic input takes its range from the `profiles`, each of which gives ranges by axis name, from the
    shapes, or else from the samples in `data`. Given the `plan` of the conversion, the report fails if an engine
    narrows a node that the plan protects, and then nothing is written. `workspace` is in MiB.
    """
    options = BuildOptions.among(locals())
    request = ShapeRequest.of(options)
    source = Model.at(model)
    protect_build(source, output, options)
    settings = settings_from(options)
    graphs = _graphs_of(source, request, cache(partial(_feeds, source, data, options.max_new_tokens)), plan_from(plan))

    report = Report(command="build", model=describe(model))
    built = _build_each(graphs, library.choose(options.flavor), settings, report)
    remarks: dict[str, list[str]] = {}
    compared = {name: beside_fp16(graphs[name].source, result) for name, result in built.items()}
    for name, result in built.items():
        of_fewer_bits = audit.eight_bit_verdict(result.audit), audit.unpacking_verdict(result.audit)
        for check in filter(None, (audit.verdict(result.audit, graphs[name].plan), *of_fewer_bits)):
            report.checks.append(check.model_copy(update={"name": f"{check.name} of {name}"}) if name else check)
        doubts = doubts_about(result, compared[name])
        for remark in (*_changed_types(graphs[name].model, result.manifest), *result.warnings, *doubts):
            remarks.setdefault(remark, []).append(name)
    report.warnings += [f"{', '.join(names)}: {remark}" if any(names) else remark for remark, names in remarks.items()]
    report.warnings += _on_ranges([result.ranges for result in built.values()])
    engines = {
        name: _described(each, compared[name], name, graphs[name].source, output) for name, each in built.items()
    }
    set_engines(report, engines)
    if source.path:
        report.files["model"] = FileEntry(path=str(source.path), size=sum(f.stat().st_size for f in set(source.files)))
    if output is not None and report.passed:
        _write(built, source, output, report)
    return report


def default_output(model: Path) -> Path:
    """Returns a place beside the model."""
    if not os.path.isdir(model):
        return model.parent / f"{model.stem}.engine"
    named = model if model.name not in ("", "..") else real_path(model)
    return named.parent / f"{named.name}.engines"


def protect_build(model: Model, output: StrPath | None, *options: Options) -> None:
    """Refuses outputs that would replace inputs.

    A folder's earlier engines may lie among its graphs, and are no inputs.
    """
    writes = [] if output is None else model.replaced_files(output, ENGINES_LEDGER, _engine_files(model, output))
    replaced = {real_path(final_path(path)) for path in writes}
    others = [file for file in model.companions if real_path(final_path(file)) not in replaced]
    protect(*options, models=model.graphs.values(), reads=others, writes=writes)


def stage_engines(publication: Publication, model: Model, output: StrPath) -> Path:
    """Returns where to build. A graph that fails to build must not keep the engine of an earlier build."""
    return model.stage(publication, output, ENGINES_LEDGER, _engine_files(model, output))


def _engine_files(model: Model, output: StrPath) -> list[Path]:
    engines = [file for name in model.graphs for file in with_manifest(engine_for(name, output))]
    return [*engines, *(model.place_in(output, file) for file in _settings_to_copy(model, output))]


def _settings_to_copy(model: Model, output: StrPath) -> list[Path]:
    """Returns the tokenizer and the settings, which `load` needs beside the engines. A user's own file there stays."""
    folder = final_path(Path(output))
    places = {file: model.place_in(folder, file) for file in filter(is_companion, model.companions)}
    recorded = recorded_files(folder, ENGINES_LEDGER)
    return [file for file, place in places.items() if place in recorded or not os.path.lexists(place)]


@dataclass(frozen=True)
class _Graph:
    """Holds what one engine is built from."""

    source: ModelSource
    model: ir.Model
    request: ShapeRequest
    feeds: Iterable[Arrays]
    plan: Plan | None


def _feeds(model: Model, data: "Data | None", most: int) -> Mapping[str, Iterable[Arrays]]:
    if data is None:
        return {}
    from onnx_amp.execution.drivers import choose_driver  # A build from shapes alone needs no ONNX Runtime.
    from onnx_amp.validation.recording import feeds_by_graph

    return feeds_by_graph(choose_driver(model, model.load()), data, most)


def _graphs_of(
    source: Model, request: ShapeRequest, all_feeds: Callable[[], Mapping[str, Iterable[Arrays]]], plan: Plan | None
) -> dict[str, _Graph]:
    """Returns what each engine is built from. The samples are opened only if the shapes leave a range to them."""
    models = source.load()
    requests = dict.fromkeys(models, request)
    if len(models) > 1:  # One graph's names are checked when TensorRT has parsed it, and knows its shape tensors.
        inputs = {name: declared_inputs(input_specs(model)) for name, model in models.items()}
        request.check_names([port for ports in inputs.values() for port in ports])
        requests = {name: request.for_inputs(ports) for name, ports in inputs.items()}

    def feeds(name: str) -> Iterator[Arrays]:
        yield from all_feeds().get(name, ())

    return {
        name: _Graph(source.graphs[name], model, requests[name], feeds(name), plan and _part_of(plan, name, model))
        for name, model in models.items()
    }


def _build_each(
    graphs: Mapping[str, _Graph], flavor: Flavor, settings: Settings, report: Report
) -> dict[str, BuiltEngine]:
    """Builds the engines. A graph may fail to build only if the other form of the same decoder did build."""
    models = {name: graph.model for name, graph in graphs.items()}
    built, failed = {}, {}
    for name, graph in graphs.items():
        try:
            with on_disk(graph.source) as path:
                built[name] = build_engine(
                    flavor, path, shapes=graph.request, samples=graph.feeds, settings=settings, plan=graph.plan
                )
        except InputError as error:
            if not name:
                raise
            failed[name] = error
        hoped_for = [other for other in graphs if other not in failed]
        if needed := next((each for each in failed if not stand_ins(each, hoped_for, models)), None):
            raise type(failed[needed])(f"{needed}: {failed[needed]}") from failed[needed]
    for name, reason in failed.items():
        others = " and ".join(stand_ins(name, built, models))
        report.checks.append(Check.not_run(f"build of {name}", " ".join(str(reason).split()).rstrip(".")))
        report.warnings.append(f"{name} did not build, and has no engine. Use {others} in its place.")
    return built


def _on_ranges(ranges: Sequence[ResolvedProfiles]) -> list[str]:
    """Returns the warnings about narrow shape ranges. A flag holds for every graph, so a folder gets only one."""
    if not ranges[1:]:
        return ranges[0].remarks
    narrow = [profile for each in ranges for profile in each.narrow]
    return [widening_advice([spanning_profile(narrow)])] if narrow else []


def _described(
    built: BuiltEngine, compared: BesideFp16 | None, name: str, source: ModelSource, output: StrPath | None
) -> Engine:
    model = str(Path(source)) if isinstance(source, str | os.PathLike) else "model.onnx"
    engine = os.fspath(engine_for(name, output or "") if name else output or "model.engine")
    return Engine(
        manifest=built.manifest,
        audit=built.audit,
        size=len(built.serialized),
        seconds=built.seconds,
        trtexec=trtexec.command_line(built.manifest, model, engine, has_attention=built.has_attention),
        beside_fp16=compared,
    )


def _write(built: Mapping[str, BuiltEngine], model: Model, output: StrPath, report: Report) -> None:
    with Publication() as publication:
        staged = stage_engines(publication, model, output)
        for name, each in built.items():
            with writing(engine := engine_for(name, staged)):
                engine.write_bytes(each.serialized)
            if not is_stream(engine):
                write_manifest(each.manifest, engine)
        for file in _settings_to_copy(model, output):
            copy_file(file, model.place_in(staged, file))
        publication.commit()
    size = sum(len(each.serialized) for each in built.values())
    report.files["engine"] = FileEntry(path=os.fspath(output), size=size)
    manifest = manifest_path(output)
    if manifest in _engine_files(model, output) and manifest.is_file():
        report.files["manifest"] = FileEntry.of(manifest)


def builder_identity(flavor: Flavor) -> dict[str, str]:
    """Returns what an engine depends on besides its model and options, without loading TensorRT."""
    chosen = library.choose(flavor)
    gpu = next((f"{gpu.name} ({gpu.capability})" for gpu in devices.gpus()), "none")
    return {"flavor": chosen.value, "version": library.installed_version(chosen), "gpu": gpu}


def _part_of(plan: Plan, graph: str, model: ir.Model) -> Plan:
    part = plan.part(graph)
    if plan.nodes and not part.nodes:
        raise InputError(
            f"The plan is for another model: it has no node of {graph}. "
            "Give the plan that --save-plan wrote when this model was converted."
        )
    ops = {node.name: op_of(node) for node in model.graph.all_nodes()}
    # Conversion may drop a Cast or a Constant, so a few nodes may be missing from the right model.
    missing = [name for name, decision in part.nodes.items() if ops.get(name) != decision.op]
    if len(missing) > len(part.nodes) / 2:
        raise InputError(
            f"The plan is for another model: this one has no node {missing[0]!r}, among others. "
            "Give the plan that --save-plan wrote when this model was converted."
        )
    return part


def _changed_types(model: ir.Model, manifest: Manifest) -> Iterator[str]:
    """Yields a warning for each input or output whose type TensorRT changed. A client would misread its buffer."""
    declared = {spec.name: spec.dtype for spec in (*input_specs(model), *output_specs(model))}
    for port in (*manifest.inputs, *manifest.outputs):
        if (dtype := declared.get(port.name)) is not None and dtype.name != port.dtype:
            yield f"{port.name!r} is {dtype.name} in the model and {port.dtype} in the engine."
