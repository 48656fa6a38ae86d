"""Checks the build settings, and works out the GPUs that they aim at."""

import os
from pathlib import Path

from onnx_amp.errors import InputError
from onnx_amp.files import read_text, real_path
from onnx_amp.formats.scheme import Scheme
from onnx_amp.options.choices import Compatibility, Flavor
from onnx_amp.options.declared import BuildTable
from onnx_amp.runtimes.results import Gpu, Settings
from onnx_amp.runtimes.tensorrt.library import Release

_TURING = "7.5"  # RTX has code for it, but only on request.


def settings_from(options: BuildTable) -> Settings:
    cache = options.timing_cache
    if cache and not os.path.isdir(cache.parent):
        raise InputError(f"The timing cache {cache} must be a file in a folder that exists.")
    if cache and _holds_text(cache):
        raise InputError(
            f"{cache} is a text file, and a timing cache would replace it. Give --timing-cache another name."
        )
    for plugin in options.plugins:
        if not os.path.isfile(plugin):
            raise InputError(f"The plugin library {plugin} does not exist.")
    return Settings(
        workspace_mib=options.workspace,
        optimization_level=options.optimization_level,
        tf32=options.tf32,
        timing_cache=str(cache) if cache else None,
        plugins=[str(real_path(plugin)) for plugin in options.plugins],
        hardware_compatibility=options.hardware_compatibility,
        compute_capabilities=options.compute_capabilities,
    )


def refuse_ignored(flavor: Flavor, settings: Settings) -> None:
    if flavor is Flavor.TENSORRT and settings.compute_capabilities:
        raise InputError(
            "Only TensorRT-RTX takes --compute-capability. TensorRT builds for the GPU that it runs on; "
            "widen that with --hardware-compatibility."
        )
    if flavor is Flavor.RTX and settings.hardware_compatibility is not Compatibility.NONE:
        raise InputError("TensorRT-RTX ignores --hardware-compatibility. Name GPUs with --compute-capability.")


def fit_to_release(release: Release, settings: Settings, gpu: Gpu | None) -> Settings:
    """Refuses what this flavour cannot do, and aims at this machine's GPU where the default would not."""
    refuse_ignored(release.flavor, settings)
    if release.flavor is Flavor.TENSORRT:
        return settings
    for capability in settings.compute_capabilities:
        if capability not in release.rtx_targets:
            raise InputError(
                f"{release.name} has no code for compute capability {capability}, only for "
                f"{', '.join(release.rtx_targets)}. Build on that GPU with --flavor tensorrt."
            )
    if gpu and gpu.capability == _TURING and not settings.compute_capabilities:
        return settings.model_copy(update={"compute_capabilities": [_TURING]})
    return settings


def fit_to_scheme(scheme: Scheme, release: Release, settings: Settings, gpu: Gpu | None) -> Settings:
    """Refuses GPUs that lack the scheme, or leaves them out of TensorRT-RTX's default targets."""
    _, aimed_at = target_gpus(release, settings, gpu)
    able = [each for each in aimed_at if float(each.rstrip("+")) >= scheme.least_capability]
    if release.flavor is Flavor.RTX and not settings.compute_capabilities:
        return settings.model_copy(update={"compute_capabilities": able})
    if unable := [each for each in aimed_at if each not in able]:
        raise InputError(
            f"{scheme.name.upper()} needs compute capability {scheme.least_capability} or later, "
            f"and this build is for {', '.join(unable)}. Convert with --precision int8."
        )
    return settings


def target_gpus(release: Release, settings: Settings, gpu: Gpu | None) -> tuple[str, list[str]]:
    """Returns the GPUs that the engine will run on: in words, and as compute capabilities."""
    if release.flavor is Flavor.RTX or gpu is None:
        capabilities = settings.compute_capabilities or [c for c in release.rtx_targets if c != _TURING]
        return f"compute capability {', '.join(capabilities)}", capabilities
    if settings.hardware_compatibility is Compatibility.AMPERE_PLUS:
        return "Ampere and later GPUs", ["8.0+"]
    if settings.hardware_compatibility is Compatibility.SAME_COMPUTE_CAPABILITY:
        return f"compute capability {gpu.capability}", [gpu.capability]
    return f"{gpu.name} ({gpu.capability})", [gpu.capability]


def _holds_text(path: Path) -> bool:
    try:
        return bool(read_text(path))
    except InputError:
        return False
