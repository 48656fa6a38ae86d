"""A Triton model repository, with a manifest of what is in it and what it has been through."""

import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from onnx_amp.checks import Check, Record
from onnx_amp.errors import InputError
from onnx_amp.files import sha256
from onnx_amp.graph.interface import input_specs, output_specs
from onnx_amp.graph.load import load, model_files
from onnx_amp.precision import Precision, Target
from onnx_amp.reports.report import Report, Verdict
from onnx_amp.runtimes.results import Manifest
from onnx_amp.runtimes.tensorrt.choices import Flavor
from onnx_amp.runtimes.tensorrt.manifest import source_hash
from onnx_amp.workflow import triton

MANIFEST = "manifest.json"


class PackageManifest(Record):
    version: Literal[1] = 1
    model: str
    platform: str
    verdict: Verdict
    engine_was_run: bool
    notes: list[str]
    precision: Precision | None
    runtime: str | None
    """The one that measured `drift`."""
    data: str | None
    drift: float | None
    checks: list[Check]
    files: dict[str, str]
    """SHA-256, by path within the model's folder."""
    source_sha256: str
    """Of the FP32 model."""
    engine: Manifest | None
    versions: dict[str, str]


def package(report: Report, repository: Path, *, engine_was_run: bool) -> list[str]:
    """Write the repository whole or not at all. Returns what whoever serves it should know."""
    name = triton.model_name(report.model)
    scratch = _scratch(repository)
    folder = scratch / name
    # Triton has no backend for TensorRT-RTX.
    as_engine = report.engine is not None and report.engine.manifest.flavor is Flavor.TENSORRT
    platform = triton.ENGINE_PLATFORM if as_engine else triton.ONNX_PLATFORM
    notes = list(_notes(report, as_engine=as_engine, engine_was_run=engine_was_run))
    config = _config(report, name, platform)
    try:
        shutil.rmtree(scratch, ignore_errors=True)
        for source, destination in _layout(report, as_engine=as_engine).items():
            (folder / destination).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, folder / destination)
        caveat = "" if engine_was_run else f"# The engine was never run on a GPU: see {MANIFEST}.\n"
        (folder / "config.pbtxt").write_text(caveat + config, encoding="utf-8")
        manifest = PackageManifest(
            model=report.model,
            platform=platform,
            verdict=report.verdict,
            engine_was_run=engine_was_run,
            notes=notes,
            precision=report.plan.precision if report.plan else None,
            runtime=report.validation.runtime if report.validation else None,
            data=report.validation.data if report.validation else None,
            drift=report.validation.drift if report.validation else None,
            checks=report.checks,
            files={p.relative_to(folder).as_posix(): sha256(p) for p in sorted(folder.rglob("*")) if p.is_file()},
            source_sha256=source_hash(model_files(report.files["source"].path)),
            engine=report.engine.manifest if report.engine else None,
            versions=report.versions,
        )
        (folder / MANIFEST).write_text(manifest.model_dump_json(indent=2) + "\n", encoding="utf-8")
        scratch.rename(repository)
    except OSError as error:
        raise InputError(f"Cannot write {repository}: {error.strerror or error}.") from error
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    return notes


def is_package(repository: Path) -> bool:
    """True only where all that the folder holds was written by `package`."""
    models = list(repository.iterdir()) if repository.is_dir() and not repository.is_symlink() else []
    try:
        return len(models) == 1 and b'"engine_was_run"' in (models[0] / MANIFEST).read_bytes()
    except OSError:
        return False


def remove_package(repository: Path) -> None:
    """Renamed first, so that a kill cannot leave half of it in place."""
    shutil.rmtree(_scratch(repository), ignore_errors=True)
    if is_package(repository):
        shutil.rmtree(repository.rename(_scratch(repository)))


def _scratch(repository: Path) -> Path:
    return repository.with_name(f".{repository.name}.unfinished")


def _layout(report: Report, *, as_engine: bool) -> dict[Path, str]:
    if as_engine:
        return {Path(report.files["engine"].path): "1/model.plan"}
    model, *data = model_files(report.files["model"].path)
    if not data:
        return {model: "1/model.onnx"}
    return {model: "1/model.onnx/model.onnx", **{file: f"1/model.onnx/{file.name}" for file in data}}


def _config(report: Report, name: str, platform: str) -> str:
    model = load(report.files["model"].path)
    inputs, outputs = [spec for spec in input_specs(model) if not spec.has_default], output_specs(model)
    built = report.engine.manifest if report.engine else None
    batch = triton.max_batch_size(inputs, outputs, built.profile) if built else 0
    if built and platform == triton.ENGINE_PLATFORM:
        ports = [*built.inputs, *built.outputs]
        batches = all(port.shape[:1] == [-1] and not port.is_shape_tensor for port in ports)
        return triton.config(name, platform, batch if batches else 0, built.inputs, built.outputs)
    return triton.config(name, platform, batch, list(map(triton.port_of, inputs)), list(map(triton.port_of, outputs)))


def _notes(report: Report, *, as_engine: bool, engine_was_run: bool) -> Iterator[str]:
    if not engine_was_run:
        timed = "" if report.timings else ", and speed was not measured"
        yield f"The engine was never run on a GPU: drift comes from the emulator{timed}."
    if report.validation and report.validation.weak_evidence:
        yield "Drift was measured on synthetic inputs, which says little about real ones."
    if report.engine and as_engine:
        yield f"Serve it from a Triton that has {report.engine.manifest.runtime}."
        return
    built = f"Triton does not load {report.engine.manifest.flavor.product} engines" if report.engine else ""
    yield f"The package holds the ONNX model: {built or 'no engine was built'}."
    if report.plan and report.plan.precision is Precision.BF16 and report.plan.target is Target.TENSORRT:
        yield "ONNX Runtime lacks many BF16 kernels. To serve with it, convert with target = 'onnxruntime'."
