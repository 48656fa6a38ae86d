"""An execution context that evaluates the ONNX model with onnx.reference, and refuses what TensorRT's does."""

import ctypes
from unittest.mock import create_autospec

import numpy as np
from onnx.reference import ReferenceEvaluator

CALLBACK_SECONDS = 0.00002
"""A call from TensorRT into an output allocator that is written in Python takes this long."""


class RefusalError(Exception):
    """TensorRT logs this message, and its call returns False."""


class Context:
    """`api` has the signatures of TensorRT's class, and calls the methods of the same names here."""

    def __init__(self, machine, blueprint, engine, *, is_eager):
        self._machine, self._blueprint, self._is_eager = machine, blueprint, is_eager
        self._inputs = {name: each for name, each in blueprint.bindings.items() if each.is_input}
        self._shapes = {name: each.shape for name, each in blueprint.bindings.items()}
        self._addresses, self._allocators, self._unset, self._met = {}, {}, set(), set()
        model = machine.compiles(blueprint.model)
        self._evaluator = ReferenceEvaluator(model)
        branching = [node for node in model.graph.node if node.op_type == "If"]
        self._switches = {node.input[0] for node in branching} & self._inputs.keys()
        self._shaped_late = {name for node in branching for name in node.output}

        self.api = create_autospec(machine.trt.IExecutionContext, instance=True)
        self.api.engine, self.api.active_optimization_profile = engine, 0
        self.api.get_tensor_shape.side_effect = self._shapes.__getitem__
        self.api.get_tensor_address.side_effect = self._addresses.get
        self.api.set_tensor_address.side_effect = lambda name, address: not self._addresses.update({name: address})
        self.api.set_output_allocator.side_effect = lambda name, each: not self._allocators.update({name: each})
        for method in self.set_input_shape, self.set_optimization_profile_async, self.execute_async_v3:
            getattr(self.api, method.__name__).side_effect = self._logging_refusals(method)

    def _logging_refusals(self, method):
        def call(*arguments):
            try:
                method(*arguments)
            except RefusalError as refusal:
                self._machine.log_error(str(refusal))
                return False
            return True

        return call

    def set_input_shape(self, name, shape):
        _require_within(name, shape, self._inputs[name].ranges[self.api.active_optimization_profile])
        self._shapes[name] = tuple(shape)
        self._unset.discard(name)

    def set_optimization_profile_async(self, index, stream):
        self.api.active_optimization_profile = index
        self._unset = {name for name, each in self._inputs.items() if -1 in each.shape}

    def execute_async_v3(self, stream):
        machine = self._machine
        if machine.fails_to_run:
            raise RefusalError(machine.fails_to_run)
        machine.device.synchronize(stream)  # Output shapes are due before the call returns, so the uploads must land.
        feeds = {name: self._read(each) for name, each in self._inputs.items()}
        if (shapes := tuple(feed.shape for feed in feeds.values())) not in self._met:
            self._check_shapes(feeds)
            self._met.add(shapes)
            is_dynamic = any(-1 in each.shape for each in self._inputs.values())
            machine.fallback_runs += is_dynamic and not self._is_eager
        for name, result in zip(self._evaluator.output_names, self._evaluate(feeds), strict=True):
            self._write(name, np.asarray(result, self._blueprint.bindings[name].dtype))
        machine.device.enqueue(lambda: None, machine.seconds[self._blueprint.precision])

    def _check_shapes(self, feeds):
        """TensorRT holds the dimensions of one name equal, and works out the shapes in both branches of an If."""
        sizes = {}
        for value in (value for value in self._blueprint.model.graph.input if value.name in feeds):
            for dim, size in zip(value.type.tensor_type.shape.dim, feeds[value.name].shape, strict=True):
                if dim.dim_param and sizes.setdefault(dim.dim_param, size) != size:
                    raise RefusalError(f"Dimensions with name {dim.dim_param} must be equal.")
        for switch in self._switches:
            self._evaluate(feeds | {switch: ~feeds[switch]})

    def _evaluate(self, feeds):
        try:
            with np.errstate(all="ignore"):
                return self._evaluator.run(None, feeds)
        except (ValueError, TypeError, RuntimeError) as error:
            raise RefusalError(f"Shape calculation failed: {error}") from error

    def _read(self, binding):
        name, shape, address = binding.name, self._shapes[binding.name], self._addresses.get(binding.name)
        if name in self._unset or -1 in shape:
            raise RefusalError(f"Not all shapes are specified: {name}.")
        if not address:  # Even an empty input needs one.
            raise RefusalError(f"Address is not set for input tensor {name}.")
        assert (address in self._machine.device.memory) != binding.is_on_host
        data = ctypes.string_at(address, int(np.prod(shape)) * np.dtype(binding.dtype).itemsize)
        array = np.frombuffer(data, binding.dtype).reshape(shape)
        if binding.is_shape_tensor:
            _require_within(name, array.ravel(), self._blueprint.values(name, self.api.active_optimization_profile))
        return array

    def _write(self, name, result):
        device, data = self._machine.device, result.tobytes()
        if name not in self._shaped_late:
            self._shapes[name] = result.shape
        if allocator := self._allocators.get(name):
            address = allocator.reallocate_output(name, 0, len(data) + 256, 256)
            allocator.notify_shape(name, result.shape)
            device.clock += 2 * CALLBACK_SECONDS
        elif not (address := self._addresses.get(name)):
            raise RefusalError(f"Neither address or allocator is set for output tensor {name}.")
        assert len(data) <= len(device.memory[address])
        device.enqueue(lambda: ctypes.memmove(address, data, len(data)), 0)


def _require_within(name, sizes, bounds):
    least, _, most = bounds
    if len(sizes) != len(least) or np.any(np.less(sizes, least)) or np.any(np.greater(sizes, most)):
        raise RefusalError(f"{list(sizes)} for tensor {name} does not satisfy the profile: {least}..{most}.")
