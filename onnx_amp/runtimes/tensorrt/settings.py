"""Checks the build settings, and works out the GPUs that they aim at."""

import re
from collections.abc import Iterable
from pathlib import Path

from onnx_amp.errors import InputError
from onnx_amp.files import StrPath
from onnx_amp.runtimes.results import Gpu, Settings
from onnx_amp.runtimes.tensorrt.choices import Compatibility, Flavor
from onnx_amp.runtimes.tensorrt.library import Library

_CAPABILITY = re.compile(r"(?:sm_?)?([0-9]{1,2})\.?([0-9])", re.IGNORECASE)
_TURING = "7.5"  # RTX has code for it, but only on request


def parse_settings(
    *,
    workspace_mib: int | None = None,
    optimization_level: int | None = None,
    tf32: bool = False,
    timing_cache: StrPath | None = None,
    plugins: Iterable[StrPath] = (),
    hardware_compatibility: str | None = None,
    compute_capabilities: str | Iterable[str | float] = (),
) -> Settings:
    if workspace_mib is not None and not (isinstance(workspace_mib, int) and 0 < workspace_mib < 2**40):
        raise InputError(f"The workspace must be a positive number of MiB, not {workspace_mib!r}.")
    if optimization_level not in (None, *range(6)):
        raise InputError(f"The optimization level must be 0 to 5, not {optimization_level!r}.")
    if timing_cache is not None and (Path(timing_cache).is_dir() or not Path(timing_cache).parent.is_dir()):
        raise InputError(f"The timing cache {timing_cache} must be a file in a folder that exists.")
    libraries = [Path(plugin) for plugin in ([plugins] if isinstance(plugins, str | Path) else plugins)]
    for plugin in libraries:
        if not plugin.is_file():
            raise InputError(f"The plugin library {plugin} does not exist.")
    return Settings(
        workspace_mib=workspace_mib,
        optimization_level=optimization_level,
        tf32=tf32,
        timing_cache=None if timing_cache is None else str(timing_cache),
        plugins=[str(plugin.resolve()) for plugin in libraries],
        hardware_compatibility=Compatibility.parse(hardware_compatibility or "none"),
        compute_capabilities=parse_capabilities(compute_capabilities),
    )


def parse_capabilities(given: object) -> list[str]:
    """From one, several, or several joined by commas."""
    listed = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    return list(dict.fromkeys(_capability(part) for entry in listed for part in str(entry).split(",")))


def fit_to(library: Library, settings: Settings, gpu: Gpu | None) -> Settings:
    """Refuse what this flavour would ignore, and aim at this machine's GPU where the default would not."""
    if library.flavor is Flavor.TENSORRT:
        if settings.compute_capabilities:
            raise InputError(
                "Only TensorRT-RTX takes --compute-capability. TensorRT builds for the GPU that it runs on; "
                "widen that with --hardware-compatibility."
            )
        return settings
    if settings.hardware_compatibility is not Compatibility.NONE:
        raise InputError("TensorRT-RTX ignores --hardware-compatibility. Name GPUs with --compute-capability.")
    for capability in settings.compute_capabilities:
        if capability not in library.rtx_targets:
            raise InputError(
                f"{library.name} has no code for compute capability {capability}, only for "
                f"{', '.join(library.rtx_targets)}. Build on that GPU with --flavor tensorrt."
            )
    if gpu and gpu.capability == _TURING and not settings.compute_capabilities:
        return settings.model_copy(update={"compute_capabilities": [_TURING]})
    return settings


def target(library: Library, settings: Settings, gpu: Gpu | None) -> tuple[str, list[str]]:
    """The GPUs that the engine will run on: in words, and as compute capabilities."""
    if library.flavor is Flavor.RTX or gpu is None:
        capabilities = settings.compute_capabilities or [c for c in library.rtx_targets if c != _TURING]
        return f"compute capability {', '.join(capabilities)}", capabilities
    if settings.hardware_compatibility is Compatibility.AMPERE_PLUS:
        return "Ampere and later GPUs", ["8.0+"]
    if settings.hardware_compatibility is Compatibility.SAME_COMPUTE_CAPABILITY:
        return f"compute capability {gpu.capability}", [gpu.capability]
    return f"{gpu.name} ({gpu.capability})", [gpu.capability]


def _capability(text: str) -> str:
    match = _CAPABILITY.fullmatch(text.strip())
    if match is None:
        raise InputError(f"{text!r} is not a compute capability. Write it as 8.9, 89 or sm_89.")
    return f"{match[1]}.{match[2]}"
