"""Spells a build as a trtexec command, for a machine that has TensorRT and no onnx_amp."""

import shlex
from collections.abc import Iterator

from onnx_amp.options.choices import Compatibility
from onnx_amp.options.shapes import spell_shape
from onnx_amp.runtimes.results import Manifest, Profile

_COMPATIBILITY = {
    Compatibility.AMPERE_PLUS: "ampere+",
    Compatibility.SAME_COMPUTE_CAPABILITY: "sameComputeCapability",
}


def command_line(manifest: Manifest, model: str, engine: str, *, has_attention: bool) -> str:
    settings = manifest.settings
    options = {
        "memPoolSize": None if settings.workspace_mib is None else f"workspace:{settings.workspace_mib}",
        "builderOptimizationLevel": settings.optimization_level,
        "timingCacheFile": settings.timing_cache,
        "hardwareCompatibilityLevel": _COMPATIBILITY.get(settings.hardware_compatibility),
        "decomposableAttentions": "*" if has_attention else None,
    }
    return shlex.join(
        [
            "trtexec",
            f"--onnx={model}",
            f"--saveEngine={engine}",
            "--stronglyTyped",
            *([] if settings.tf32 else ["--noTF32"]),
            *_profile_flags(manifest),
            *(f"--{name}={value}" for name, value in options.items() if value is not None),
            *(f"--staticPlugins={plugin}" for plugin in settings.plugins),
            "--profilingVerbosity=detailed",
            "--skipInference",
        ]
    )


def _profile_flags(manifest: Manifest) -> Iterator[str]:
    for index, profile in enumerate(manifest.profiles):
        if manifest.other_profiles:
            yield f"--profile={index}"
        if profile:
            yield from (f"--{bound}Shapes={_spell_shapes(profile, bound)}" for bound in ("min", "opt", "max"))


def _spell_shapes(profile: Profile, bound: str) -> str:
    return ",".join(f"{_quoted(name)}:{spell_shape(getattr(limits, bound))}" for name, limits in profile.items())


def _quoted(name: str) -> str:
    """Puts a name that has a colon in single quotes, since trtexec would otherwise split it there."""
    return f"'{name}'" if ":" in name else name
