"""Defines the kinds of thing that can be exported. A framework is imported only by the methods that need it."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from onnx_amp.errors import InputError, import_extra
from onnx_amp.exporters import paddle_model
from onnx_amp.exporters.captured import Captured, CapturedWhole, Original, OriginalGenerator
from onnx_amp.exporters.hub_files import HubFiles, files_fingerprint
from onnx_amp.exporters.hub_preprocess import hub_preprocessor
from onnx_amp.exporters.image_preprocess import timm_preprocessor
from onnx_amp.exporters.paddle_process import PaddleProcess, paddle_versions
from onnx_amp.exporters.preprocess import Preprocessor
from onnx_amp.exporters.quiet import step
from onnx_amp.exporters.whole_layout import GENERATION_CONFIG
from onnx_amp.graph.load import load, model_files
from onnx_amp.options.declared import ExportOptions
from onnx_amp.options.scripts import Script

if TYPE_CHECKING:
    from onnx_amp.exporters.torch_module import TorchModel

_GRAPH_OPTIONS = frozenset({"opset", "fold_batchnorm"})
_NAME_OPTIONS = frozenset({"input_names", "output_names"})
_MODULE_OPTIONS = _GRAPH_OPTIONS | _NAME_OPTIONS | {"exporter", "dynamic_axes"}


class Source(ABC):
    kind: ClassVar[str]
    accepted: ClassVar[frozenset[str]]
    """The export options that apply to this kind of source."""

    @abstractmethod
    def trace(self, options: ExportOptions) -> AbstractContextManager[Captured]:
        """Exports the model. The framework's own model can be run until the block ends."""

    def preprocessor(self, max_length: int | None = None) -> Preprocessor | None:
        return None

    def files(self) -> list[Path]:
        """Returns the user's own files, which an export must not overwrite."""
        return []

    def check(self, options: ExportOptions) -> None:
        """Refuses an option that was given and does not apply to this source."""
        if ignored := [name for name in options.changed() if name not in self.accepted]:
            raise InputError(f"The option '{ignored[0]}' does not apply to {self.kind}.")


class StoredSource(Source):
    """A source whose files describe the model in full, so that its export can be cached.

    A script or a module in memory is not one, since code may read anything.
    """

    @abstractmethod
    def fingerprint(self) -> str | None:
        """Returns a text that changes whenever the model does, or None where the files turn out not to tell."""

    @abstractmethod
    def original(self, options: ExportOptions) -> AbstractContextManager[Original]:
        """Loads the framework's model without tracing it, to check an earlier export on new samples."""


@dataclass(frozen=True)
class ModuleSource(Source):
    kind = "a PyTorch module"
    accepted = _MODULE_OPTIONS
    module: Any
    example: Any

    def trace(self, options: ExportOptions) -> AbstractContextManager[Captured]:
        _import_frameworks()
        from onnx_amp.exporters.torch_entry import trace_object

        return nullcontext(trace_object(self.module, self.example, options))


@dataclass(frozen=True)
class ScriptSource(Source):
    kind = "a PyTorch module"
    accepted = _MODULE_OPTIONS
    script: Script
    example: Any = None

    def trace(self, options: ExportOptions) -> AbstractContextManager[Captured]:
        _import_frameworks()
        from onnx_amp.exporters.torch_entry import traced_script

        return traced_script(self.script, self.example, options)

    def files(self) -> list[Path]:
        return [self.script.path]


@dataclass(frozen=True)
class ProgramSource(StoredSource):
    kind = "a .pt2 file, whose shapes were settled when it was saved"
    accepted = _GRAPH_OPTIONS | _NAME_OPTIONS
    path: Path

    def trace(self, options: ExportOptions) -> AbstractContextManager[Captured]:
        _import_frameworks()
        from onnx_amp.exporters.torch_program import load_program, trace_program

        return nullcontext(trace_program(load_program(self.path), options))

    def original(self, options: ExportOptions) -> AbstractContextManager[Original]:
        _import_frameworks()
        from onnx_amp.exporters.torch_program import load_program, original_of_program

        return nullcontext(original_of_program(load_program(self.path), options))

    def fingerprint(self) -> str:
        return files_fingerprint(self.files())

    def files(self) -> list[Path]:
        return [self.path]


@dataclass(frozen=True)
class HubSource(StoredSource):
    """A PyTorch model whose files lie on the hub, or in a folder of the same layout."""

    hub: HubFiles

    @abstractmethod
    def load(self, options: ExportOptions) -> "TorchModel": ...

    def trace(self, options: ExportOptions) -> AbstractContextManager[Captured]:
        return nullcontext(self.load(options).trace())

    def original(self, options: ExportOptions) -> AbstractContextManager[Original]:
        return nullcontext(self.load(options).original())

    def fingerprint(self) -> str | None:
        return self.hub.fingerprint(weights=True)

    def files(self) -> list[Path]:
        return self.hub.local_files(weights=True)


class TransformersSource(HubSource):
    kind = "a transformers model"
    accepted = (_MODULE_OPTIONS - {"input_names"}) | {"task", "revision", "trust_remote_code", "whole"}

    def load(self, options: ExportOptions) -> "TorchModel":
        self._check_and_import()
        from onnx_amp.exporters.hub_model import load_hub_model

        return load_hub_model(self.hub, options)

    def original_generator(self, options: ExportOptions) -> OriginalGenerator:
        self._check_and_import()
        from onnx_amp.exporters.whole_model import load_generator

        return load_generator(self.hub, options)

    def trace_whole(self, options: ExportOptions) -> CapturedWhole:
        self._check_and_import()
        from onnx_amp.exporters.whole_model import trace_whole_model

        return trace_whole_model(self.hub, options)

    def graph_names(self) -> list[str]:
        """Returns the file names of the graphs that a whole export writes."""
        self._check_and_import()
        from onnx_amp.exporters.whole_model import graph_names

        return graph_names(self.hub)

    def companion_names(self) -> list[str]:
        """Returns the files that a whole export has beside its graphs."""
        return sorted({GENERATION_CONFIG, *(path.name for path in self.hub.companions())})

    def check(self, options: ExportOptions) -> None:
        super().check(options)
        if not options.whole:
            return
        if fixed := [name for name in options.changed() if name in ("output_names", "dynamic_axes")]:
            raise InputError(f"The option '{fixed[0]}' does not apply to a whole export, which has Optimum's names.")
        if options.exporter == "torchscript":
            raise InputError("A whole export needs the dynamo exporter. Leave out --exporter.")

    def _check_and_import(self) -> None:
        config = self.hub.settings("config.json")
        if not isinstance(config, dict):
            raise InputError(
                f"{self.hub.location} has no config.json, so it is not a transformers model. "
                "Export it from Python, or as file.py:function."
            )
        if "pretrained_cfg" in config and "model_type" not in config:
            raise InputError(f"{self.hub.location} is a timm model. Give it as timm:{self.hub.location}.")
        _import_frameworks("transformers")

    def fingerprint(self) -> str | None:
        """Returns None for a model with its own code, which may load anything, and for an adapter.

        An adapter's base model lies elsewhere.
        """
        if self.hub.with_code or (self.hub.folder / "adapter_config.json").exists():
            return None
        return super().fingerprint()

    def preprocessor(self, max_length: int | None = None) -> Preprocessor | None:
        return hub_preprocessor(self.hub, max_length)


class TimmSource(HubSource):
    kind = "a timm model"
    accepted = _MODULE_OPTIONS | {"revision"}

    def load(self, options: ExportOptions) -> "TorchModel":
        _import_frameworks("timm", extra="timm")
        from onnx_amp.exporters.timm_model import load_timm_model

        return load_timm_model(self.hub, options)

    def preprocessor(self, max_length: int | None = None) -> Preprocessor | None:
        return timm_preprocessor(self.hub.settings("config.json") or {})


@dataclass(frozen=True)
class PaddleSource(StoredSource):
    kind = "a saved Paddle model"
    accepted = _GRAPH_OPTIONS | _NAME_OPTIONS
    graph: Path

    @contextmanager
    def trace(self, options: ExportOptions) -> Iterator[Captured]:
        with self.original(options) as process:
            yield paddle_model.trace_loaded(process, options)

    def original(self, options: ExportOptions) -> AbstractContextManager[PaddleProcess]:
        return paddle_model.start_saved(self.graph, options)

    def fingerprint(self) -> str:
        return f"{files_fingerprint(self.files())} {paddle_versions()}"

    def files(self) -> list[Path]:
        return [self.graph, self.graph.with_suffix(".pdiparams")]


@dataclass(frozen=True)
class PaddleVisionSource(StoredSource):
    kind = "a Paddle architecture"
    accepted = _GRAPH_OPTIONS | {"weights", "revision"}
    architecture: str
    weights: TimmSource | None

    @contextmanager
    def trace(self, options: ExportOptions) -> Iterator[Captured]:
        with self.original(options) as process:
            yield paddle_model.trace_architecture(process, self.weights.hub if self.weights else None, options)

    def original(self, options: ExportOptions) -> AbstractContextManager[PaddleProcess]:
        return paddle_model.start_architecture(self.architecture, self.weights.hub if self.weights else None, options)

    def fingerprint(self) -> str:
        return f"{self.architecture} {paddle_versions()} {self.weights.fingerprint() if self.weights else 'untrained'}"

    def preprocessor(self, max_length: int | None = None) -> Preprocessor | None:
        return self.weights.preprocessor() if self.weights else None

    def files(self) -> list[Path]:
        return self.weights.files() if self.weights else []


@dataclass(frozen=True)
class OnnxSource(Source):
    kind = "an ONNX model"
    accepted = frozenset({"fold_batchnorm"})
    path: Path

    def trace(self, options: ExportOptions) -> AbstractContextManager[Captured]:
        return nullcontext(Captured(load(self.path), "none", []))

    def files(self) -> list[Path]:
        return model_files(self.path)


def _import_frameworks(*others: str, extra: str = "export") -> None:
    with step("Loading PyTorch"):
        for module in ("torch", "onnxscript", *others):
            import_extra(module, extra)
