"""Runs models on ONNX Runtime's CPU provider, which gives the FP32 reference and executes the emulator's graphs.

It must never be given a 16-bit graph to judge. It computes most FP16 nodes in FP32 and drops the Casts between them, so
overflow and rounding go unseen.
"""

import zlib
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any, Self

import numpy as np
import onnx
import onnxruntime as ort
from numpy.typing import NDArray

from onnx_amp.errors import InputError
from onnx_amp.graph.load import ModelSource, describe, open_model
from onnx_amp.graph.ops import RANDOM_OPS, SHAPE_OPS
from onnx_amp.graph.save import scratch_copy
from onnx_amp.graph.walk import proto_graphs, proto_nodes, proto_subgraphs
from onnx_amp.runtimes.runner import Arrays
from onnx_amp.runtimes.sessions import SessionRunner, cause_of, quiet_options, run_error_for


class CpuRunner(SessionRunner):
    def __init__(
        self,
        source: ModelSource,
        *,
        name: str | None = None,
        label: str | None = None,
        in_order: bool = False,
    ) -> None:
        """`name` is the runtime's name in reports, and `label` is the model's in errors.

        `in_order` runs nodes as they are listed and unfused, so that each probe frees its tensor at once.
        """
        super().__init__(source)
        self.name = name or f"ONNX Runtime {ort.__version__} CPU"
        self._label = label or describe(source)
        self._in_order = in_order

    def __enter__(self) -> Self:
        options = cpu_options()
        if self._in_order:
            options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
        model = open_model(self._source)
        pin_seeds(model.proto)
        if _has_racing_scatter(model.proto):
            options.intra_op_num_threads = 1
        self._input_types = {value.name: value.type.tensor_type.elem_type for value in model.proto.graph.input}
        with ExitStack() as files:
            path = files.enter_context(scratch_copy(model))
            try:
                self._session = ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])
            except Exception as error:  # ONNX Runtime's errors share no narrower base.
                raise InputError(f"ONNX Runtime cannot load {self._label}: {cause_of(error)}") from error
            self._files = files.pop_all()
        return self

    def infer(self, feeds: Mapping[str, NDArray[Any]]) -> Arrays:
        fed = {name: self._as_declared(name, array) for name, array in feeds.items()}
        names = [output.name for output in self._session.get_outputs()]
        try:
            results = self._session.run(names, fed)
        except Exception as error:
            error_type = run_error_for(self._session, fed)
            raise error_type(f"ONNX Runtime cannot run {self._label}: {cause_of(error)}") from error
        return {
            name: result.astype(np.float32) if getattr(result, "dtype", None) == np.float16 else result
            for name, result in zip(names, results, strict=True)
        }

    def _as_declared(self, name: str, array: NDArray[Any]) -> NDArray[Any]:
        element = self._input_types.get(name)
        if element in (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16):
            return np.asarray(array, onnx.helper.tensor_dtype_to_np_dtype(element))
        return array


def cpu_options() -> Any:
    """Returns the settings of a session that computes what the graph says, in little memory."""
    options = quiet_options()
    options.enable_mem_pattern = False  # It plans one block for all tensors, which doubles the peak.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    # A second, packed copy of each weight pays back only over many more runs than a validation makes.
    options.add_session_config_entry("session.disable_prepacking", "1")
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return options


def pin_seeds(model: onnx.ModelProto) -> None:
    """Seeds each random operator that has no seed, since models compare only if they draw the same numbers."""
    draws = (node for node in proto_nodes(model) if node.op_type in RANDOM_OPS and not node.domain)
    for position, node in enumerate(draws):
        if all(attribute.name != "seed" for attribute in node.attribute):
            seed = zlib.crc32(f"{node.op_type}{position}".encode()) >> 8  # 24 bits fit a float's mantissa.
            node.attribute.append(onnx.helper.make_attribute("seed", float(seed)))


def _has_racing_scatter(model: onnx.ModelProto) -> bool:
    """Returns whether a ScatterND may write to one place twice. ONNX Runtime's threads then lose updates at random.

    One that only overwrites is safe at places that follow from shapes alone, as in an assignment to a slice, and at
    those that NonZero lists, as in an assignment under a mask.
    """
    scatters = [node for node in proto_nodes(model) if node.op_type == "ScatterND"]
    if any(attribute.s != b"none" for node in scatters for attribute in node.attribute):
        return True
    from_data = {value.name for graph in proto_graphs(model) for value in graph.input}
    from_nonzero, distinct_indices = set[str](), set[str]()
    for node in proto_nodes(model) if scatters else ():
        has_body = any(proto_subgraphs(node))
        if has_body or (node.op_type not in SHAPE_OPS and not from_data.isdisjoint(node.input)):
            from_data.update(node.output)
        if node.op_type == "NonZero":
            from_nonzero.update(node.output)
        elif node.op_type == "Transpose" and node.input[0] in from_nonzero and _swaps_two_axes(node):
            distinct_indices.update(node.output)
    return any(node.input[1] in from_data - distinct_indices for node in scatters)


def _swaps_two_axes(transpose: onnx.NodeProto) -> bool:
    return all(attribute.ints == [1, 0] for attribute in transpose.attribute)
