"""Judges each candidate by its engines, which are built just as those that will be shipped."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnx_amp.files import using_temporary_space
from onnx_amp.graph.load import model_files
from onnx_amp.graph.save import on_disk
from onnx_amp.metrics.result import Validation
from onnx_amp.runtimes.results import Manifest
from onnx_amp.runtimes.runner import Candidate, source_of
from onnx_amp.runtimes.tensorrt.builder import build_engine
from onnx_amp.runtimes.tensorrt.manifest import source_hash, write_manifest
from onnx_amp.validation.judge import Judge


class EngineStore:
    """Builds each graph with the profiles and settings of its manifest. The same graph is never built twice."""

    def __init__(self, manifests: Mapping[str, Manifest], folder: Path) -> None:
        self._manifests, self._folder = manifests, folder
        self._built: set[tuple[Path, ...]] = set()

    @property
    def builds(self) -> int:
        """Counts the candidates that were built. All the graphs of a folder count as one."""
        return len(self._built)

    def engines_of(self, candidates: Mapping[str, Candidate]) -> dict[str, Path]:
        engines = {name: self._engine(self._manifests[name], each) for name, each in candidates.items()}
        self._built.add(tuple(engines.values()))
        return engines

    def _engine(self, manifest: Manifest, candidate: Candidate) -> Path:
        with on_disk(source_of(candidate)) as path:
            if not (engine := self._folder / f"{source_hash(model_files(path))}.engine").exists():
                built = build_engine(
                    manifest.flavor, path, shapes=manifest.profiles, settings=manifest.settings, audited=False
                )
                with using_temporary_space():
                    engine.write_bytes(built.serialized)
                write_manifest(built.manifest, engine)
        return engine


@dataclass(frozen=True)
class EngineJudge(Judge):
    store: EngineStore

    def __call__(self, candidates: Mapping[str, Candidate], *arguments: Any, **keywords: Any) -> Validation:
        return super().__call__(self.store.engines_of(candidates), *arguments, **keywords)
