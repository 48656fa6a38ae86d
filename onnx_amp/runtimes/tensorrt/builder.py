"""Builds an engine from an ONNX file, and audits what came out."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx_ir as ir
from numpy.typing import NDArray

from onnx_amp import progress
from onnx_amp.formats.plan import Plan
from onnx_amp.graph.interface import input_specs
from onnx_amp.graph.load import load, model_files
from onnx_amp.options.choices import Flavor
from onnx_amp.runtimes import devices
from onnx_amp.runtimes.child import Child, CrashError
from onnx_amp.runtimes.results import Audit, Gpu, Manifest, Profile, Settings
from onnx_amp.runtimes.tensorrt import audit, compiler, failures, listing
from onnx_amp.runtimes.tensorrt.attention import unfused_warnings
from onnx_amp.runtimes.tensorrt.axes import name_axes
from onnx_amp.runtimes.tensorrt.library import Log, Release, release_of
from onnx_amp.runtimes.tensorrt.loader import inspect_engine
from onnx_amp.runtimes.tensorrt.manifest import incompatibilities, source_hash, this_platform
from onnx_amp.runtimes.tensorrt.placeholders import without_placeholders
from onnx_amp.runtimes.tensorrt.process import process_for
from onnx_amp.runtimes.tensorrt.profile import ShapeRequest
from onnx_amp.runtimes.tensorrt.resolution import ResolvedProfiles, resolve_profiles
from onnx_amp.runtimes.tensorrt.settings import fit_to_release, fit_to_scheme, target_gpus


@dataclass(frozen=True)
class BuiltEngine:
    serialized: bytes
    manifest: Manifest
    audit: Audit | None
    seconds: float
    has_attention: bool
    warnings: list[str]
    ranges: ResolvedProfiles


def build_engine(
    flavor: Flavor,
    path: Path,
    *,
    shapes: ShapeRequest | list[Profile] | None = None,
    samples: Iterable[Mapping[str, NDArray[Any]]] = (),
    settings: Settings | None = None,
    plan: Plan | None = None,
    audited: bool = True,
) -> BuiltEngine:
    """Builds and audits an engine. `flavor` is not `auto`, and TensorRT itself is loaded only in a child process."""
    settings = settings or Settings()
    gpu = next(iter(devices.gpus()), None)
    model = load(path)
    with without_placeholders(path) as (readable, remarks), process_for(flavor, settings.plugins) as child:
        release = child.call(release_of, flavor)
        settings = fit_to_release(release, settings, gpu)
        with progress.task(f"Building the engine with {release.name}"):
            with _explaining_crashes(release, "reading", model):
                parsed = child.call(compiler.parse, flavor, readable.absolute(), settings.plugins)
            if parsed.eight_bit and (scheme := parsed.eight_bit.scheme) and scheme.least_capability:
                settings = fit_to_scheme(scheme, release, settings, gpu)
            name_axes(parsed.inputs, input_specs(model))
            if isinstance(shapes, list):
                ranges = ResolvedProfiles(shapes, [], [])
            else:
                ranges = resolve_profiles(parsed.inputs, shapes or ShapeRequest(), samples)
            profiles = ranges.profiles
            with _explaining_crashes(release, "building", model):
                compiled = child.call(compiler.compile_parsed, flavor, profiles, _with_absolute_paths(settings))
        if compiled.serialized is None:
            raise failures.build_failure(release, compiled.log.errors, model)

        serialized, log = compiled.serialized, compiled.log
        in_words, capabilities = target_gpus(release, settings, gpu)
        manifest = Manifest(
            flavor=flavor,
            tensorrt_version=release.version,
            platform=this_platform(),
            target=in_words,
            compute_capabilities=capabilities,
            precision=parsed.precision,
            eight_bit=parsed.eight_bit,
            source_sha256=source_hash(model_files(path)),
            engine_sha256=hashlib.sha256(serialized).hexdigest(),
            settings=settings,
            profile=profiles[0],
            other_profiles=profiles[1:],
            inputs=parsed.inputs,
            outputs=parsed.outputs,
        )
        kernel_audit, layers = _read_kernels(child, serialized, manifest, gpu, log, model) if audited else (None, [])
    if kernel_audit:
        audit.compare_with_model(kernel_audit, layers, model, plan, parsed.low_tensors)
        remarks += unfused_warnings(kernel_audit)
    remarks += [
        f"TensorRT built the engine, but said: {each}" for each in failures.causes([*parsed.warnings, *log.warnings])
    ]
    if kernel_audit and (listed := len(kernel_audit.kernel_counts)) < len(profiles):
        remarks.append(f"The audit covers {listed} of {len(profiles)} profiles: no more were listed.")
    if settings.timing_cache and flavor is Flavor.RTX:
        remarks.append("TensorRT-RTX times no kernels, so the timing cache saves nothing.")
    return BuiltEngine(serialized, manifest, kernel_audit, compiled.seconds, parsed.has_attention, remarks, ranges)


@contextmanager
def _explaining_crashes(release: Release, doing: str, model: ir.Model) -> Iterator[None]:
    try:
        yield
    except CrashError as crash:
        raise failures.crash_failure(release, doing, crash, model) from None
    except MemoryError as error:
        raise failures.out_of_memory(release, f"an allocation failed while {doing} the model") from error


def _with_absolute_paths(settings: Settings) -> Settings:
    """Returns the settings with absolute paths, since the child may have started in another folder."""
    cache = settings.timing_cache
    return settings.model_copy(update={"timing_cache": cache and str(Path(cache).absolute())})


def _read_kernels(
    child: Child, serialized: bytes, manifest: Manifest, gpu: Gpu | None, log: Log, model: ir.Model
) -> tuple[Audit | None, list[listing.ListedLayer]]:
    """Reads the kernels from the inspector where the engine loads.

    Otherwise, or if the inspector leaves out a profile, it reads them from the log.
    """
    names = [node.name for node in model.graph.all_nodes() if node.name]
    memory = listing.logged_bytes(log.summary, "Weights"), listing.logged_bytes(log.summary, "Activation")
    inspected = None
    if gpu and not incompatibilities(manifest, manifest.flavor, manifest.tensorrt_version, gpu):
        inspected = listing.from_inspector(_inspector_json(child, serialized, manifest), names)
    if listing.profile_count(inspected) < len(manifest.profiles):
        logged = listing.from_log(log.summary, names)
        if logged is not None and listing.profile_count(logged) > listing.profile_count(inspected):
            return audit.from_listing(logged, "build log", *memory), logged
    return (None, []) if inspected is None else (audit.from_listing(inspected, "inspector", *memory), inspected)


def _inspector_json(child: Child, serialized: bytes, manifest: Manifest) -> str:
    """Returns the inspector's JSON. It is empty when the inspector crashes, which need not spoil a good build."""
    try:
        return child.call(inspect_engine, serialized, manifest)
    except CrashError:
        return ""
