"""Runs one node at a time on ONNX Runtime's CPU provider, for code that needs to see or change every tensor."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
from numpy.typing import NDArray

from onnx_amp.errors import InputError
from onnx_amp.graph.dtypes import FLOAT, LOW_DTYPES
from onnx_amp.graph.ops import MAC_OPS
from onnx_amp.graph.signatures import signature_of
from onnx_amp.graph.walk import captured_by, name_of
from onnx_amp.runtimes.cpu import cpu_options, pin_seeds
from onnx_amp.runtimes.sessions import cause_of

Content = Any
"""A value holds an array, a list of them for a sequence, or None where it is left out."""


class KernelError(InputError):
    """A node does not run by itself on these inputs."""


class NodeRunner:
    """Runs single nodes of one model.

    Nodes with the same operator, attributes and input types share a session, so a graph needs only a few dozen.
    """

    def __init__(self, model: ir.Model) -> None:
        self._opsets = [onnx.helper.make_opsetid(domain, version) for domain, version in model.opset_imports.items()]
        self._ir_version, self.opset = model.ir_version, model.opset_imports.get("", 0)
        self._serialized: dict[ir.Node, bytes] = {}
        self._sessions: dict[object, Any] = {}

    def run(self, node: ir.Node, inputs: Sequence[Content], *, results: int | None = None) -> list[Content]:
        """Returns the node's outputs, given the contents of `reads(node)`. An output that is left out is None.

        `results` asks for that many outputs, which may include optional ones that the node lacks.
        """
        if node not in self._serialized:
            self._serialized[node] = _without_names(node).SerializeToString()
        wanted = [True] * results if results else [bool(value.name) for value in node.outputs]
        names = [*map(_input_name, range(len(node.inputs))), *map(name_of, captured_by(node))]
        return self._run(self._serialized[node], len(node.inputs), dict(zip(names, inputs, strict=True)), wanted)

    def compute(self, op: str, *inputs: Content, **attributes: Any) -> NDArray[Any]:
        """Returns the result of one of ONNX's own operators."""
        serialized = onnx.helper.make_node(op, [], [], **attributes).SerializeToString()
        named = {_input_name(index): each for index, each in enumerate(inputs)}
        return np.asarray(self._run(serialized, len(inputs), named, [True])[0])

    def _run(self, serialized: bytes, count: int, inputs: Mapping[str, Content], wanted: list[bool]) -> list[Content]:
        present = {name: each for name, each in inputs.items() if each is not None}
        feeds = {name: each if isinstance(each, list) else np.asarray(each) for name, each in present.items()}
        key = serialized, tuple(wanted), *((name, *_type_of(each)) for name, each in feeds.items())
        try:
            if key not in self._sessions:
                self._sessions[key] = self._open(serialized, count, feeds, wanted)
            results = iter(self._sessions[key].run(None, feeds))
        except Exception as error:  # ONNX Runtime's errors share no narrower base.
            op = onnx.NodeProto.FromString(serialized).op_type
            raise KernelError(f"ONNX Runtime cannot run {op} by itself: {cause_of(error)}") from error
        return [next(results) if is_wanted else None for is_wanted in wanted]

    def _open(self, serialized: bytes, count: int, feeds: Mapping[str, Content], wanted: list[bool]) -> Any:
        node = onnx.NodeProto.FromString(serialized)
        node.input.extend(name if name in feeds else "" for name in map(_input_name, range(count)))
        node.output.extend(f"#output{index}" if is_wanted else "" for index, is_wanted in enumerate(wanted))
        outputs = [onnx.ValueInfoProto(name=name) for name in node.output if name]
        graph = onnx.helper.make_graph([node], "node", [_value_info(*each) for each in feeds.items()], outputs)
        model = onnx.helper.make_model(graph, opset_imports=self._opsets, ir_version=self._ir_version)
        pin_seeds(model)
        options = cpu_options()
        options.enable_cpu_mem_arena = False  # Each session's arena would keep the largest tensor that it ever made.
        if node.op_type not in MAC_OPS:
            options.intra_op_num_threads = 1  # Each session has threads of its own, and those of a scatter may race.
        return ort.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])


def has_kernel(node: ir.Node, model: ir.Model) -> bool:
    """Returns whether the CPU provider has the operator, in FP32. A node that is itself at fault has a kernel."""
    if signature_of(node, model.opset_imports) is None:
        return False
    alone, graph = _without_names(node), onnx.GraphProto(name="node")
    for values, names, infos in (node.inputs, alone.input, graph.input), (node.outputs, alone.output, graph.output):
        for value in values:
            names.append(f"#{len(alone.input) + len(alone.output)}" if value and value.name else "")
            if value and value.name:
                dtype = FLOAT if value.dtype is None or value.dtype in LOW_DTYPES else value.dtype
                infos.append(onnx.helper.make_tensor_value_info(names[-1], dtype, None))
    graph.node.append(alone)
    imports = [onnx.helper.make_opsetid(*each) for each in model.opset_imports.items()]
    single = onnx.helper.make_model(graph, opset_imports=imports, ir_version=model.ir_version)
    return _is_implemented(single.SerializeToString())


@cache
def _is_implemented(model: bytes) -> bool:
    """Returns False only if the model fails to load for want of a kernel."""
    try:
        ort.InferenceSession(model, cpu_options(), providers=["CPUExecutionProvider"])
    except Exception as error:  # ONNX Runtime's errors share no narrower base.
        return "NOT_IMPLEMENTED" not in str(error)
    return True


def reads(node: ir.Node) -> list[ir.Value | None]:
    """Returns the node's inputs, and then the outer values that its subgraphs read."""
    return [*node.inputs, *captured_by(node)]


def _input_name(index: int) -> str:
    return f"#input{index}"


def _without_names(node: ir.Node) -> onnx.NodeProto:
    attributes = map(ir.serde.serialize_attribute, node.attributes.values())
    return onnx.NodeProto(op_type=node.op_type, domain=node.domain, attribute=attributes)


def _type_of(content: Content) -> tuple[np.dtype[Any], bool]:
    """Returns the element type, and whether the content is a sequence. An empty sequence is taken to hold floats."""
    if isinstance(content, list):
        return content[0].dtype if content else np.dtype(np.float32), True
    return content.dtype, False


def _value_info(name: str, content: Content) -> onnx.ValueInfoProto:
    dtype, is_sequence = _type_of(content)
    declare = onnx.helper.make_tensor_sequence_value_info if is_sequence else onnx.helper.make_tensor_value_info
    return declare(name, onnx.helper.np_dtype_to_tensor_dtype(dtype), None)
