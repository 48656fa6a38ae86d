"""Does the native half of a build, in the builder's process: `parse`, and then `compile_parsed`."""

import glob
import pickle
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnx_amp.errors import InputError
from onnx_amp.options.choices import Compatibility, Flavor, Precision, PrecisionName
from onnx_amp.runtimes.results import Port, Profile, Settings, ShapeRange
from onnx_amp.runtimes.tensorrt.library import Library, Log, bind
from onnx_amp.runtimes.tensorrt.network import Network, load_plugins


@dataclass(frozen=True)
class Parsed:
    inputs: list[Port]
    outputs: list[Port]
    precision: Precision
    eight_bit: PrecisionName | None
    low_tensors: set[str]
    has_attention: bool
    warnings: list[str]


@dataclass(frozen=True)
class Compiled:
    serialized: Any
    """Holds the engine's bytes, or None when the build failed."""
    seconds: float
    log: Log


_network: Network | None = None  # It waits here while the caller works out the profiles.


def parse(flavor: Flavor, path: Path, plugins: Sequence[str]) -> Parsed:
    global _network
    _network = None  # The last network's memory is freed before the next is read.
    library = bind(flavor)
    with library.listening(aloud=True) as log:
        load_plugins(library, plugins)
        _network = network = Network(library, path)
    return Parsed(
        inputs=network.inputs,
        outputs=network.outputs,
        precision=network.precision,
        eight_bit=network.eight_bit,
        low_tensors=set(network.low_tensors),
        has_attention=network.has_attention,
        warnings=log.warnings,
    )


def compile_parsed(flavor: Flavor, profiles: Sequence[Profile], settings: Settings) -> Compiled:
    from polygraphy.exception import PolygraphyException

    global _network
    network, _network = _network, None
    library = bind(flavor)
    assert network is not None
    with library.listening(aloud=True) as log:
        started = time.perf_counter()
        config = configure(library, network, profiles, settings)
        try:
            engine = library.loaders.engine_bytes_from_network(
                (network.builder, network.definition), config, save_timing_cache=settings.timing_cache
            )
        except PolygraphyException:
            engine = None
        except OSError as error:
            raise InputError(f"Cannot write the timing cache {settings.timing_cache}: {error}.") from error
    return Compiled(None if engine is None else pickle.PickleBuffer(engine), time.perf_counter() - started, log)


def _polygraphy_profile(library: Library, network: Network, profile: Profile) -> Any:
    shapes = library.loaders.Profile()
    for port in network.inputs:
        limits = profile.get(port.name) or ShapeRange(min=port.shape, opt=port.shape, max=port.shape)
        shapes.add(glob.escape(port.name), limits.min, limits.opt, limits.max)  # Polygraphy's keys are patterns.
    return shapes


def configure(library: Library, network: Network, profiles: Sequence[Profile], settings: Settings) -> Any:
    trt = library.trt
    options = {
        "profiles": [_polygraphy_profile(library, network, profile) for profile in profiles],
        "profiling_verbosity": trt.ProfilingVerbosity.DETAILED,  # The audit has nothing to read otherwise.
        "builder_optimization_level": settings.optimization_level,
        "load_timing_cache": settings.timing_cache,
    }
    if settings.workspace_mib is not None:
        options["memory_pool_limits"] = {trt.MemoryPoolType.WORKSPACE: settings.workspace_mib << 20}
    if settings.hardware_compatibility is not Compatibility.NONE:
        options["hardware_compatibility_level"] = _compatibility_level(library, settings.hardware_compatibility)
    if library.flavor is Flavor.RTX:
        from polygraphy.backend.tensorrt_rtx import CreateConfigRTX

        capabilities = [tuple(map(int, name.split("."))) for name in settings.compute_capabilities]
        create = CreateConfigRTX(compute_capabilities=capabilities or None, **options)
    else:
        create = library.loaders.CreateConfig(**options)
    try:
        config = create(network.builder, network.definition)
    except OSError as error:
        raise InputError(f"Cannot read the timing cache {settings.timing_cache}: {error}.") from error
    # The two loaders have opposite defaults.
    (config.set_flag if settings.tf32 else config.clear_flag)(trt.BuilderFlag.TF32)
    return config


def _compatibility_level(library: Library, wanted: Compatibility) -> Any:
    levels = library.trt.HardwareCompatibilityLevel.__members__
    if wanted.name not in levels:
        raise InputError(f"{library.name} has no hardware compatibility level '{wanted}'.")
    return levels[wanted.name]
