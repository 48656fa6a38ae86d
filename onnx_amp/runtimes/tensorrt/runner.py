"""Runs an engine on the GPU, through Polygraphy's runner."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from onnx_amp.errors import InputError, ShapeError, UnavailableError
from onnx_amp.graph.load import ModelSource, describe
from onnx_amp.graph.save import on_disk
from onnx_amp.options.choices import Flavor, Precision, Target
from onnx_amp.options.shapes import spell_shape
from onnx_amp.runtimes import devices
from onnx_amp.runtimes.arrays import feed_as, widened_array
from onnx_amp.runtimes.results import Manifest, Port, Profile, ShapeRange
from onnx_amp.runtimes.runner import Arrays, Candidate, Runner, source_of
from onnx_amp.runtimes.tensorrt import failures, library, timing
from onnx_amp.runtimes.tensorrt.builder import build_engine
from onnx_amp.runtimes.tensorrt.loader import load_engine
from onnx_amp.runtimes.tensorrt.manifest import is_engine, read_manifest
from onnx_amp.runtimes.tensorrt.network import dtype_name
from onnx_amp.runtimes.tensorrt.process import process_for
from onnx_amp.runtimes.tensorrt.profile import ShapeRequest, covers, distance, extent, needs_range, spell_range


def unavailable(flavor: Flavor = Flavor.AUTO) -> str | None:
    """Returns why engines cannot run here, or None when they can. Asking binds this process to no flavour."""
    if reason := devices.why_no_gpu():
        return reason
    try:
        if reason := library.gpu_obstacle(flavor := _flavor_to_run(flavor)):
            return reason
        with process_for(flavor) as child:
            release, no_cudart = child.call(library.release_of, flavor), child.call(library.missing_cudart)
    except UnavailableError as error:
        return str(error).removesuffix(".")
    if not release.runs_on(gpu := devices.gpus()[0]):
        return f"{release.name} has no code for {gpu.name} ({gpu.capability}). Install onnx_amp[tensorrt]"
    return no_cudart


def _flavor_to_run(wanted: Flavor) -> Flavor:
    """Returns the flavour to run with. A process can load only one, so `auto` keeps to the one that it has."""
    return library.choose((library.bound_flavor() or wanted) if wanted is Flavor.AUTO else wanted)


class TensorRTRunner(Runner):
    only_for = Target.TENSORRT
    unavailable = staticmethod(unavailable)

    def __init__(
        self,
        source: ModelSource,
        samples: Iterable[Arrays] = (),
        *,
        shapes: ShapeRequest | None = None,
        flavor: Flavor = Flavor.AUTO,
    ) -> None:
        """`source` is an engine's path, or an ONNX model to build with `flavor` for the `shapes` or the `samples`."""
        self._source, self._samples, self._shapes = source, samples, shapes
        self._path = Path(source) if is_engine(source) else None
        self._manifest: Manifest | None = read_manifest(self._path) if self._path else None
        flavor = self._manifest.flavor if self._manifest else flavor
        if reason := unavailable(flavor):
            raise UnavailableError(f"Cannot run {describe(source)} on TensorRT: {reason}.")
        self._library = library.bind(_flavor_to_run(flavor))
        self.name = f"{self._library.name} on {devices.gpus()[0].name}"
        self.inputs: list[Port] = []
        self.outputs: list[Port] = []
        self.profiles: list[Profile] = []
        self._runner: Any = None
        self._config: Any = None

    @classmethod
    def open(cls, candidate: Candidate, feeds: Iterable[Arrays]) -> Runner:
        return cls(source_of(candidate), feeds)

    @property
    def precision(self) -> Precision | None:
        return self._manifest.precision if self._manifest else None

    @property
    def declared_inputs(self) -> list[Port]:
        """Returns the inputs with the model's dynamic axes. The engine makes one static if it has only one size."""
        return self._manifest.inputs if self._manifest else self.inputs

    def __enter__(self) -> Self:
        label = describe(self._source)
        engine = load_engine(self._library, self._read_or_build(), self._manifest, label)
        self.inputs, self.outputs = _engine_ports(engine, "INPUT", label), _engine_ports(engine, "OUTPUT", label)
        self.profiles = [_engine_profile(engine, i, self.inputs) for i in range(engine.num_optimization_profiles)]
        runner = self._library.loaders.TrtRunner(partial(self._create_context, engine))
        with self._explaining_errors():
            runner.activate()
        self._runner = runner
        return self

    def __exit__(self, *exception: object) -> None:
        runner, self._runner = self._runner, None
        outputs = list(runner.output_allocator.buffers.values())
        with self._explaining_errors():
            runner.deactivate()
            for buffer in outputs:  # Polygraphy frees only the inputs, and a search opens many engines.
                buffer.free()
        self._config = None

    def infer(self, feeds: Mapping[str, NDArray[Any]]) -> Arrays:
        engine = self._runner.engine
        return {
            name: widened_array(raw.array.view(dtype_name(engine.get_tensor_dtype(name))).reshape(tuple(raw.shape)))
            for name, raw in self._run(self._prepare_inputs(feeds)).items()
            if hasattr(raw, "array")  # Tensors that the engine marks for debugging come too.
        }

    def time(self, feeds: Mapping[str, NDArray[Any]], *, warmup: float, duration: float) -> timing.Times:
        inputs = self._prepare_inputs(feeds)
        outputs = self._run(inputs)  # This leaves the inputs on the device, and every address set.
        with self._explaining_errors():
            return timing.time_engine(self._runner, inputs, outputs, warmup=warmup, duration=duration)

    def _create_context(self, engine: Any) -> Any:
        """Returns an execution context that compiles a new shape's kernels before it runs.

        By default, TensorRT-RTX meets a new shape with a fallback kernel, while it compiles the real one.
        """
        if self._library.flavor is not Flavor.RTX:
            return engine.create_execution_context()
        self._config = engine.create_runtime_config()  # It must outlive the context.
        eager = self._library.trt.DynamicShapesKernelSpecializationStrategy.EAGER
        self._config.dynamic_shapes_kernel_specialization_strategy = eager
        return engine.create_execution_context(self._config)

    def _read_or_build(self) -> bytes:
        if self._path:
            try:
                return self._path.read_bytes()
            except OSError as error:
                raise InputError(f"Cannot read {self._path}: {error.strerror}.") from error
        with on_disk(self._source) as path:
            built = build_engine(self._library.flavor, path, shapes=self._shapes, samples=self._samples, audited=False)
        self._manifest = built.manifest
        return built.serialized

    def _prepare_inputs(self, feeds: Mapping[str, NDArray[Any]]) -> dict[str, Any]:
        """Selects the profile, and returns each input as bytes and a shape, as Polygraphy knows no BF16 arrays."""
        from polygraphy.common import FormattedArray

        arrays = {port.name: feed_as(feeds, port.name, np.dtype(port.dtype)) for port in self.inputs}
        self._select_profile(arrays)
        return {name: FormattedArray(_as_bytes(array), array.shape) for name, array in arrays.items()}

    def _select_profile(self, arrays: Arrays) -> None:
        """Activates the profile that takes these inputs and is tuned nearest to them, or raises ShapeError."""
        shapes = {port.name: extent(port, arrays[port.name]) for port in self.inputs}
        outside = [_why_outside(self.inputs, profile, shapes) for profile in self.profiles]
        if all(outside):
            reasons = [f"in profile {index}, {why}" for index, why in enumerate(outside)]
            told = "; ".join(reasons) if len(outside) > 1 else outside[0]
            is_dynamic = any(map(needs_range, self.declared_inputs))
            advice = " Build with --data, or with wider --min-shapes and --max-shapes, or --profile."
            raise ShapeError(f"A sample does not fit {describe(self._source)}: {told}.{advice if is_dynamic else ''}")
        fitting = [index for index, why in enumerate(outside) if why is None]
        best = min(fitting, key=lambda index: distance(self.profiles[index], shapes))
        if best != self._runner.context.active_optimization_profile:
            with self._explaining_errors():
                self._runner.set_profile(best)
                # A new profile needs every dynamic shape again, and Polygraphy sets only those that changed.
                for port in (port for port in self.inputs if -1 in port.shape):
                    self._runner.context.set_input_shape(port.name, arrays[port.name].shape)

    def _run(self, inputs: dict[str, Any]) -> dict[str, Any]:
        with self._explaining_errors():
            return dict(self._runner.infer(inputs, check_inputs=False, return_raw_buffers=True))

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        from polygraphy.exception import PolygraphyException

        with self._library.listening() as log:
            try:
                yield
            except PolygraphyException as error:
                if outdated := failures.outdated_machine(self._library, [*log.errors, str(error)]):
                    raise outdated from error
                cause = failures.summarise_causes([*log.errors, str(error)])
                # A CUDA error, such as running out of memory, is the machine's doing and not the input's.
                error_type = UnavailableError if "cuda" in cause.casefold() else InputError
                raise error_type(f"{self.name} cannot run {describe(self._source)}: {cause}.") from error


def _engine_ports(engine: Any, mode: str, label: str) -> list[Port]:
    names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
    for name in names:
        if (layout := engine.get_tensor_format(name).name) != "LINEAR":
            raise InputError(f"{label} lays {name!r} out as {layout}. Only linear inputs and outputs are read.")
    return [
        Port(
            name=name,
            dtype=dtype_name(engine.get_tensor_dtype(name)),
            shape=list(engine.get_tensor_shape(name)),
            is_shape_tensor=engine.is_shape_inference_io(name),
        )
        for name in names
        if engine.get_tensor_mode(name).name == mode
    ]


def _engine_profile(engine: Any, index: int, inputs: Iterable[Port]) -> Profile:
    def bounds(port: Port) -> Any:
        if port.is_shape_tensor:
            return engine.get_tensor_profile_values(index, port.name)  # Its arguments are in the other order.
        return engine.get_tensor_profile_shape(port.name, index) if needs_range(port) else [port.shape] * 3

    ranges = {port.name: [list(bound) for bound in bounds(port)] for port in inputs}
    return {name: ShapeRange(min=low, opt=usual, max=high) for name, (low, usual, high) in ranges.items()}


def _why_outside(inputs: Iterable[Port], profile: Profile, shapes: Mapping[str, list[int]]) -> str | None:
    """Returns which input's shape the profile does not take, or None if it takes them all."""
    for port in inputs:
        limits, shape = profile[port.name], shapes[port.name]
        if not covers(limits, shape):
            return f"{port.name!r} is {spell_shape(shape)}, and the engine takes {spell_range(limits)}"
    return None


def _as_bytes(array: NDArray[Any]) -> NDArray[np.uint8]:
    """Returns the array's bytes. An empty input, such as a first step's cache, gets one, as it needs an address."""
    return array.reshape(-1).view(np.uint8) if array.size else np.zeros(1, np.uint8)
