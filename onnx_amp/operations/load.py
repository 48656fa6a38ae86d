"""`load`: finds what to run at a path, and the runtime to run it on."""

import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import onnx_ir as ir

from onnx_amp.errors import InputError, UnavailableError
from onnx_amp.execution.drivers import choose_driver
from onnx_amp.execution.generator import Generator
from onnx_amp.execution.runners import choose_runner
from onnx_amp.exporters.hub_files import is_companion
from onnx_amp.graph.layout import files_in, is_graph
from onnx_amp.graph.load import ModelSource
from onnx_amp.graph.model import Folder, LoneGraph, Model
from onnx_amp.operations.loaded import LoadedModel
from onnx_amp.options.choices import Runtime, Target
from onnx_amp.options.declared import ValidateOptions
from onnx_amp.runtimes.results import Port
from onnx_amp.runtimes.runner import Runner
from onnx_amp.runtimes.tensorrt.manifest import is_engine, read_manifest
from onnx_amp.runtimes.tensorrt.rebuilding import RebuildingRunner
from onnx_amp.runtimes.tensorrt.runner import TensorRTRunner
from onnx_amp.text import some


def load(path: ModelSource, *, runtime: str | None = None) -> LoadedModel:
    """Opens an engine, an ONNX model or a folder of either, to be called with arrays by keyword.

    An engine runs on the flavour of TensorRT that built it. An ONNX model runs on ONNX Runtime's CUDA provider, or
    else on TensorRT, or with no GPU on the emulator. `runtime` asks for one of those: "cuda", "tensorrt" or "emulated".
    """
    asked = ValidateOptions.among({"runtime": runtime}).runtime
    engines = _engines_at(path, asked)
    model = engines or Model.at(path)
    graphs = {name: _interface(Path(str(each))) for name, each in model.graphs.items()} if engines else model.load()
    driver = choose_driver(model, graphs)
    if isinstance(driver, Generator):  # A folder may hold its decoder twice, and one copy is enough.
        needed = [name for name in graphs if name in (driver.encoder, *driver.routes[0])]
    elif (needed := list(graphs))[1:]:
        raise InputError(f"The graphs in {model.label} are not a generator's. Load one of them: {some(needed, 8)}.")
    runner = TensorRTRunner if engines else _runner_for_onnx(asked, is_generator=isinstance(driver, Generator))
    return LoadedModel(driver, {name: runner.open(model.graphs[name], ()) for name in needed})


class _EngineFolder(Folder):
    @cached_property
    def companions(self) -> list[Path]:
        return list(filter(is_companion, files_in(self.path)))


def _engines_at(path: ModelSource, asked: Runtime) -> Model | None:
    """Returns None if ONNX graphs are to run. A folder that holds both runs its engines, where they can run."""
    if not isinstance(path, str | os.PathLike):
        return None
    if not os.path.exists(path):
        raise InputError(f"Cannot read {path}: there is no such file or folder.")
    files = files_in(Path(path)) if os.path.isdir(path) else [Path(path)]
    engines = {os.path.relpath(file, path): file for file in files if is_engine(file)}
    may_run = asked in (Runtime.AUTO, Runtime.TENSORRT)
    if not engines or (any(map(is_graph, files)) and (not may_run or TensorRTRunner.unavailable())):
        return None
    if not may_run:
        raise InputError(f"{path} is built for TensorRT, so the {asked} runtime cannot run it. Give its ONNX model.")
    return _EngineFolder(path, engines) if os.path.isdir(path) else LoneGraph(path)


def _interface(engine: Path) -> ir.Model:
    """Returns a graph that has only the engine's inputs and outputs, which is all that a driver reads."""

    def values(ports: Sequence[Port]) -> list[ir.Value]:
        return [ir.val(port.name, ir.DataType.from_numpy(np.dtype(port.dtype)), port.shape) for port in ports]

    if manifest := read_manifest(engine):
        inputs, outputs = manifest.inputs, manifest.outputs
    else:
        with TensorRTRunner(engine) as runner:
            inputs, outputs = runner.inputs, runner.outputs
    return ir.Model(ir.Graph(values(inputs), values(outputs), nodes=[]), ir_version=10)


def _runner_for_onnx(asked: Runtime, *, is_generator: bool) -> type[Runner]:
    """Chooses the runtime for an ONNX model. ONNX Runtime comes first, since it takes any shape with no build."""
    runner = choose_runner(asked, target=Target.ONNXRUNTIME)
    runner = choose_runner(asked) if runner.is_emulated else runner
    if runner is TensorRTRunner and is_generator:
        raise UnavailableError(
            "A generator's shapes change at every step, so TensorRT needs their ranges first. Run `onnx_amp build` "
            "and load the engines, or give runtime='cuda' or runtime='emulated'."
        )
    return RebuildingRunner if runner is TensorRTRunner else runner
