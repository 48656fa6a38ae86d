"""Engines that "run" with no GPU, so that Polygraphy's real TrtRunner, traps and all, can drive them.

The real builder still makes every engine, in its own process. Loading one gives a double, specced from
TensorRT's classes, that evaluates the ONNX model with onnx.reference. No figure may come from here.
"""

import ctypes
import json
from dataclasses import dataclass
from types import SimpleNamespace
from unittest.mock import create_autospec

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from onnx_amp.options.choices import Flavor, Precision, PrecisionName
from onnx_amp.runtimes.child import Child
from onnx_amp.runtimes.tensorrt import compiler, library, loader, timing
from tests.runtimes.doubles import nvml
from tests.runtimes.doubles.cudart import Device

SECONDS = 0.004
"""What a run of any engine takes, unless a test sets `Machine.seconds`."""
_TYPE_NAMES = {"float32": "FLOAT", "float16": "HALF", "bfloat16": "BF16"}


@dataclass
class Blueprint:
    model: onnx.ModelProto
    inputs: list
    outputs: list
    profiles: list
    precision: Precision | PrecisionName
    layout: str = "LINEAR"


class Machine:
    def __init__(self, monkeypatch, card=nvml.ADA, flavor=Flavor.RTX, driver=nvml.NEW_DRIVER):
        nvml.plug_in(monkeypatch, card, driver=driver)
        self.library = library.bind(flavor)
        self.seconds = dict.fromkeys(PrecisionName, SECONDS)
        self.trt = self.library.trt
        self.device = Device(monkeypatch)
        self.blueprints = {}
        self.inspector_text = json.dumps({"Layers": []})
        self.fails_to_run = None
        self.fails_to_load = "IRuntime::deserializeCudaEngine: Error Code 1: Serialization (Magic tag does not match)"
        monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: self.device.clock))
        runtime = create_autospec(self.trt.Runtime, instance=True)
        runtime.deserialize_cuda_engine.side_effect = self._deserialize
        monkeypatch.setattr(self.trt, "Runtime", lambda logger: runtime)
        self._watch_builds(monkeypatch)

    def _watch_builds(self, monkeypatch):
        real_call, parsed = Child.call, []

        def call(child, function, *arguments):
            inspects = function is loader.inspect_engine and arguments[1].flavor is self.library.flavor
            if inspects or function is library.missing_cudart:  # these need the doubles, which are in this process
                return function(*arguments)
            result = real_call(child, function, *arguments)
            if function is compiler.parse:
                parsed[:] = onnx.load(arguments[1]), result
            if function is compiler.compile_parsed and result.serialized is not None:
                model, network = parsed
                precision = network.eight_bit or network.precision
                blueprint = Blueprint(model, network.inputs, network.outputs, list(arguments[1]), precision)
                self.blueprints[bytes(result.serialized)] = blueprint
            return result

        monkeypatch.setattr(Child, "call", call)

    def _log_error(self, message):
        self.library.logger.log(self.trt.ILogger.ERROR, message)

    def _deserialize(self, serialized):
        if bytes(serialized) in self.blueprints:
            return self._engine(self.blueprints[bytes(serialized)])
        self._log_error(self.fails_to_load)
        return None

    def _engine(self, blueprint):
        trt = self.trt
        ports = {port.name: port for port in (*blueprint.inputs, *blueprint.outputs)}
        engine = create_autospec(trt.ICudaEngine, instance=True)
        engine.num_io_tensors = len(ports)
        engine.num_optimization_profiles = len(blueprint.profiles)
        engine.get_tensor_name.side_effect = list(ports).__getitem__
        engine.get_tensor_shape.side_effect = lambda name: trt.Dims(ports[name].shape)
        engine.get_tensor_mode.side_effect = lambda name: (
            trt.TensorIOMode.INPUT if ports[name] in blueprint.inputs else trt.TensorIOMode.OUTPUT
        )
        engine.get_tensor_dtype.side_effect = lambda name: getattr(
            trt.DataType, _TYPE_NAMES.get(ports[name].dtype, ports[name].dtype.upper())
        )
        engine.get_tensor_format.return_value = getattr(trt.TensorFormat, blueprint.layout)
        engine.get_aliased_input_tensor.return_value = None
        engine.is_shape_inference_io.side_effect = lambda name: ports[name].is_shape_tensor

        def bounds(name, index):
            return list(blueprint.profiles[index][name].model_dump().values())

        engine.get_tensor_profile_shape.side_effect = lambda name, index: list(map(trt.Dims, bounds(name, index)))
        engine.get_tensor_profile_values.side_effect = lambda index, name: bounds(name, index)
        engine.create_execution_context.side_effect = lambda: self._context(blueprint)
        inspector = create_autospec(trt.EngineInspector, instance=True)
        inspector.get_engine_information.side_effect = lambda format: self.inspector_text
        engine.create_engine_inspector.return_value = inspector
        return engine

    def _context(self, blueprint):
        shapes = {port.name: tuple(port.shape) for port in blueprint.inputs}
        addresses, allocators, unset = {}, {}, set()
        context = create_autospec(self.trt.IExecutionContext, instance=True)
        context.active_optimization_profile = 0

        def set_shape(name, shape):
            limits = blueprint.profiles[context.active_optimization_profile].get(name)
            if limits is None or np.any(np.less(shape, limits.min)) or np.any(np.greater(shape, limits.max)):
                return False
            shapes[name] = tuple(shape)
            unset.discard(name)
            return True

        def read(port):
            assert port.name not in unset, "after a change of profile, every dynamic shape must be set again"
            assert addresses[port.name], "TensorRT refuses a null address, even for an empty input"
            assert (addresses[port.name] in self.device.memory) != port.is_shape_tensor
            size = int(np.prod(shapes[port.name])) * np.dtype(port.dtype).itemsize
            data = ctypes.string_at(addresses[port.name], size)
            return np.frombuffer(data, port.dtype).reshape(shapes[port.name])

        def execute(stream):
            if self.fails_to_run:
                self._log_error(self.fails_to_run)
                return False
            # Output shapes are due before the call returns, so the uploads have to land first.
            self.device._synchronize(stream)
            with np.errstate(all="ignore"):
                results = evaluator.run(None, {port.name: read(port) for port in blueprint.inputs})
            for port, result in zip(blueprint.outputs, results, strict=True):
                data = np.asarray(result, port.dtype).tobytes()
                address = allocators[port.name].reallocate_output(port.name, 0, len(data) + 256, 256)
                allocators[port.name].notify_shape(port.name, np.shape(result))
                self.device.enqueue(lambda to=address, data=data: ctypes.memmove(to, data, len(data)), 0)
            self.device.enqueue(lambda: None, self.seconds[blueprint.precision])
            return True

        def select_profile(index, stream):
            context.active_optimization_profile = index
            unset.update(port.name for port in blueprint.inputs if -1 in port.shape)
            return True

        evaluator = ReferenceEvaluator(blueprint.model)
        context.get_tensor_shape.side_effect = shapes.__getitem__
        context.set_input_shape.side_effect = set_shape
        context.get_tensor_address.side_effect = addresses.get
        context.set_tensor_address.side_effect = lambda name, address: not addresses.update({name: address})
        context.set_output_allocator.side_effect = lambda name, allocator: not allocators.update({name: allocator})
        context.set_optimization_profile_async.side_effect = select_profile
        context.execute_async_v3.side_effect = execute
        return context
