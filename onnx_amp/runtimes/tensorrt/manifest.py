"""Reads and writes the file beside an engine that says what it is, and whether it fits this machine."""

import hashlib
import os
import platform
from collections.abc import Sequence
from pathlib import Path
from typing import TypeGuard

from onnx_amp.files import StrPath, sha256, writing
from onnx_amp.graph.load import ENGINE_MAGIC
from onnx_amp.options.choices import Flavor, Precision, PrecisionName
from onnx_amp.options.documents import parse_document, read_json
from onnx_amp.runtimes.results import Gpu, Manifest

_SUFFIXES = frozenset({".engine", ".plan", ".trt"})


def is_engine(source: object) -> TypeGuard[StrPath]:
    """Returns whether this is an engine, by its first bytes or its suffix, so that a damaged one still counts."""
    if not isinstance(source, str | os.PathLike):
        return False
    try:
        with Path(source).open("rb") as file:
            start = file.read(4)
    except OSError:
        start = b""
    return start in ENGINE_MAGIC or Path(source).suffix.lower() in _SUFFIXES


def manifest_path(engine: StrPath) -> Path:
    return Path(f"{Path(engine)}.json")


def engine_for(graph: str, output: StrPath) -> Path:
    """Returns where a graph's engine lies in a folder of engines.

    A lone model's graph has no name, and its engine is `output` itself.
    """
    return Path(output, graph).with_suffix(".engine") if graph else Path(output)


def with_manifest(engine: StrPath | None) -> list[Path]:
    """Returns the files that building to `engine` writes."""
    return [] if engine is None else [Path(engine), manifest_path(engine)]


def write_manifest(manifest: Manifest, engine: StrPath) -> None:
    with writing(path := manifest_path(engine)):
        path.write_text(manifest.to_json(), encoding="utf-8")


def read_manifest(engine: StrPath) -> Manifest | None:
    """Returns the engine's manifest, or None when there is none or another tool has since replaced the engine."""
    path = manifest_path(engine)
    if not os.path.isfile(path) or not os.path.isfile(engine):
        return None
    content = read_json(path)
    if not isinstance(content, dict) or "engine_sha256" not in content:  # This is another tool's file of that name.
        return None
    manifest = parse_document(Manifest, content, path)
    return manifest if manifest.engine_sha256 == sha256(engine) else None


def engine_precision(engine: StrPath) -> Precision | PrecisionName | None:
    manifest = read_manifest(engine)
    return (manifest.eight_bit or manifest.precision) if manifest else None


def source_hash(files: Sequence[Path]) -> str:
    """Returns a lone file's own SHA-256. With external data, it is that of the files' digests in turn."""
    digests = [sha256(file) for file in files]
    return digests[0] if len(digests) == 1 else hashlib.sha256("".join(digests).encode()).hexdigest()


def this_platform() -> str:
    return f"{platform.system()} {platform.machine()}"


def incompatibilities(manifest: Manifest, flavor: Flavor, version: str, gpu: Gpu) -> list[str]:
    """Returns the known reasons why the engine would not load with this TensorRT on this GPU."""
    reasons = []
    if (manifest.flavor, manifest.tensorrt_version) != (flavor, version):
        reasons.append(f"it was built by {manifest.runtime}, and this is {flavor.product} {version}")
    if not any(_covers(capability, gpu) for capability in manifest.compute_capabilities):
        reasons.append(f"it was built for {manifest.target}, and this is {gpu.name} ({gpu.capability})")
    if manifest.flavor is Flavor.TENSORRT and manifest.platform != this_platform():  # RTX plans are portable.
        reasons.append(f"it was built on {manifest.platform}, and this is {this_platform()}")
    return reasons


def _covers(capability: str, gpu: Gpu) -> bool:
    if capability.endswith("+"):
        return gpu.compute_capability >= tuple(map(int, capability.removesuffix("+").split(".")))
    return capability == gpu.capability
