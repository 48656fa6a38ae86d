"""Engines that "run" with no GPU, so that Polygraphy's real TrtRunner, traps and all, can drive them.

The real builder still makes every engine, in its own process. Loading one gives a double, specced from TensorRT's
classes, with the bindings and the profiles that the builder logged. No figure may come from here.
"""

import json
from dataclasses import dataclass
from types import SimpleNamespace
from unittest.mock import create_autospec

import onnx

from onnx_amp.options.choices import Flavor, Precision, PrecisionName
from onnx_amp.runtimes.child import Child
from onnx_amp.runtimes.tensorrt import compiler, library, loader, timing
from tests.runtimes.doubles import nvml
from tests.runtimes.doubles.bindings import logged_bindings
from tests.runtimes.doubles.context import Context
from tests.runtimes.doubles.cudart import Device

SECONDS = 0.004
"""What a run of any engine takes, unless a test sets `Machine.seconds`."""
_TYPE_NAMES = {"float32": "FLOAT", "float16": "HALF", "bfloat16": "BF16"}


@dataclass
class Blueprint:
    model: onnx.ModelProto
    bindings: dict
    asked: list
    """These are the profiles that the builder was given."""
    precision: Precision | PrecisionName
    layout: str = "LINEAR"

    def values(self, name, profile):
        """Returns the bounds on a shape tensor's values, which are all that the log leaves out."""
        limits = self.asked[profile][name]
        return [limits.min, limits.opt, limits.max]


class Machine:
    def __init__(self, monkeypatch, card=nvml.ADA, flavor=Flavor.RTX, driver=nvml.NEW_DRIVER):
        nvml.plug_in(monkeypatch, card, driver=driver)
        self.library = library.bind(flavor)
        self.seconds = dict.fromkeys(PrecisionName, SECONDS)
        self.trt = self.library.trt
        self.device = Device(monkeypatch)
        self.blueprints = {}
        self.builds = 0
        self.fallback_runs = 0
        """Counts the runs that met a new shape with a fallback kernel, as TensorRT-RTX does by default."""
        self.compiles = lambda model: model
        """Returns the model that an engine really computes. A test gives TensorRT a fault by replacing this."""
        self.inspector_text = json.dumps({"Layers": []})
        self.fails_to_run = None
        self.fails_to_load = "IRuntime::deserializeCudaEngine: Error Code 1: Serialization (Magic tag does not match)"
        monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: self.device.clock))
        runtime = create_autospec(self.trt.Runtime, instance=True)
        runtime.deserialize_cuda_engine.side_effect = self._deserialize
        monkeypatch.setattr(self.trt, "Runtime", lambda logger: runtime)
        self._watch_builds(monkeypatch)

    def log_error(self, message):
        self.library.logger.log(self.trt.ILogger.ERROR, message)

    def _watch_builds(self, monkeypatch):
        real_call, parsed = Child.call, []

        def call(child, function, *arguments):
            inspects = function is loader.inspect_engine and arguments[1].flavor is self.library.flavor
            if inspects or function is library.missing_cudart:  # these need the doubles, which are in this process
                return function(*arguments)
            result = real_call(child, function, *arguments)
            if function is compiler.parse:
                parsed[:] = onnx.load(arguments[1]), result.eight_bit or result.precision
            if function is compiler.compile_parsed and result.serialized is not None:
                model, precision = parsed
                bindings = logged_bindings(result.log.summary)
                self.blueprints[bytes(result.serialized)] = Blueprint(model, bindings, list(arguments[1]), precision)
                self.builds += 1
            return result

        monkeypatch.setattr(Child, "call", call)

    def _deserialize(self, serialized):
        if bytes(serialized) in self.blueprints:
            return self._engine(self.blueprints[bytes(serialized)])
        self.log_error(self.fails_to_load)
        return None

    def _engine(self, blueprint):
        trt, bindings = self.trt, blueprint.bindings
        engine = create_autospec(trt.ICudaEngine, instance=True)
        engine.num_io_tensors = len(bindings)
        engine.num_optimization_profiles = max(1, *(len(each.ranges) for each in bindings.values()))
        # These are called for every tensor in every run, and a mock would be slow and remember each call.
        engine.get_tensor_name = list(bindings).__getitem__
        engine.get_tensor_shape = lambda name: trt.Dims(bindings[name].shape)
        engine.get_tensor_mode = lambda name: getattr(trt.TensorIOMode, ["OUTPUT", "INPUT"][bindings[name].is_input])
        engine.get_tensor_dtype = lambda name: getattr(
            trt.DataType, _TYPE_NAMES.get(bindings[name].dtype, bindings[name].dtype.upper())
        )
        engine.is_shape_inference_io = lambda name: bindings[name].is_shape_tensor
        engine.get_tensor_format.return_value = getattr(trt.TensorFormat, blueprint.layout)
        engine.get_aliased_input_tensor.return_value = None
        engine.get_tensor_profile_shape.side_effect = lambda name, at: list(map(trt.Dims, bindings[name].ranges[at]))
        engine.get_tensor_profile_values.side_effect = lambda at, name: blueprint.values(name, at)

        strategies = trt.DynamicShapesKernelSpecializationStrategy

        def runtime_config():
            config = create_autospec(trt.IRuntimeConfig, instance=True, spec_set=True)
            config.dynamic_shapes_kernel_specialization_strategy = strategies.LAZY
            return config

        def context(config=None):
            is_eager = config is not None and config.dynamic_shapes_kernel_specialization_strategy == strategies.EAGER
            return Context(self, blueprint, engine, is_eager=is_eager).api

        engine.create_runtime_config.side_effect = runtime_config
        engine.create_execution_context.side_effect = context
        inspector = create_autospec(trt.EngineInspector, instance=True)
        inspector.get_engine_information.side_effect = lambda format: self.inspector_text
        engine.create_engine_inspector.return_value = inspector
        return engine
