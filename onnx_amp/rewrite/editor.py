"""Small graph edits that keep the model sorted, uniquely named and with its interface intact."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike, NDArray

from onnx_amp.graph.dtypes import FLOAT
from onnx_amp.graph.names import Names
from onnx_amp.graph.walk import all_nodes, all_values, graph_of, name_of

Operand = ir.Value | NDArray[Any] | np.generic
Use = tuple[ir.Node, int]
"""A use is a node, and the index of one of its inputs."""
_FIRST_OPSET_WITH_AXES_AS_INPUTS = 18


class Editor:
    def __init__(self, model: ir.Model) -> None:
        self.model = model
        self.nodes = all_nodes(model.graph)
        """These are the nodes that the model had when editing began."""
        self._node_names = Names(self.nodes)
        self._value_names = Names(all_values(model.graph, self.nodes))

    def value(self, name: str, dtype: ir.DataType, shape: Sequence[int] | None = None) -> ir.Value:
        sizes = None if shape is None else ir.Shape(shape)
        return ir.Value(name=self._value_names.fresh(name), type=ir.TensorType(dtype), shape=sizes)

    def node(
        self, op: str, inputs: Sequence[ir.Value], name: str, dtype: ir.DataType, **settings: int | list[int]
    ) -> ir.Node:
        """Returns a node with one result, which is not yet in a graph."""
        result = self.value(name, dtype)
        attributes = [
            ir.AttrInt64(key, setting) if isinstance(setting, int) else ir.AttrInt64s(key, setting)
            for key, setting in settings.items()
        ]
        return ir.Node("", op, inputs, attributes, outputs=[result], name=self._node_names.fresh(f"{op}_{name}"))

    def derive(
        self,
        op: str,
        inputs: Sequence[ir.Value],
        suffix: str,
        dtype: ir.DataType = FLOAT,
        after: ir.Value | None = None,
        **settings: int | list[int],
    ) -> ir.Value:
        """Inserts `op(*inputs)` straight after the first input is made, and so outside any loop that only reads it.

        `after` is another input, if that is made later.
        """
        value = after or inputs[0]
        node = self.node(op, inputs, f"{inputs[0].name}_{suffix}", dtype, **settings)
        graph = graph_of(value)
        if producer := value.producer():
            graph.insert_after(producer, node)
        elif len(graph):
            graph.insert_before(graph[0], node)
        else:
            graph.append(node)
        return node.outputs[0]

    def add_output(self, node: ir.Node, suffix: str) -> ir.Value:
        """Adds one more FP32 result to a node that takes any number of them."""
        node.resize_outputs(len(node.outputs) + 1)
        result = node.outputs[-1]
        result.name, result.type = self._value_names.fresh(f"{node.name}_{suffix}"), ir.TensorType(FLOAT)
        return result

    def cast(self, value: ir.Value, dtype: ir.DataType, suffix: str) -> ir.Value:
        return self.derive("Cast", [value], suffix, dtype, to=int(dtype))

    def initializer(self, tensor: ir.TensorProtocol, name: str, graph: ir.Graph) -> ir.Value:
        value = self.value(name, tensor.dtype, tensor.shape.numpy())
        value.const_value = tensor
        graph.register_initializer(value)
        return value

    def scalar(self, number: float, name: str, graph: ir.Graph, dtype: ir.DataType = FLOAT) -> ir.Value:
        return self.initializer(ir.Tensor(np.array(number, dtype.numpy())), name, graph)

    def hand_over(self, old: ir.Value, new: ir.Value, suffix: str) -> None:
        """Gives `new` the name, the declaration and any place among the graph's outputs of `old`."""
        name = name_of(old)
        old.name = self._value_names.fresh(f"{name}_{suffix}")
        new.name, new.shape, new.doc_string = name, old.shape, old.doc_string
        new.metadata_props.update(old.metadata_props)
        old.metadata_props.clear()
        old.doc_string = None
        if old.producer():
            old.shape = None  # an output's declared shape is often wrong, and must not spread
        replace_output(old, new)

    def interpose(self, old: ir.Value, new: ir.Value, readers: Iterable[Use], suffix: str) -> None:
        """Puts `new`, which is computed from `old`, in its place for `readers` and in name."""
        redirect(readers, new)
        self.hand_over(old, new, suffix)


class Writer:
    """Adds nodes in order, just before a node or just after it. An operand that is an array becomes a constant."""

    def __init__(self, editor: Editor, node: ir.Node, *, is_after: bool = False) -> None:
        assert isinstance(node.graph, ir.Graph)
        self._editor, self._graph, self._node = editor, node.graph, node
        self._last = node if is_after else None

    def __call__(
        self, op: str, *operands: Operand | None, dtype: ir.DataType = FLOAT, name: str = "", **settings: Any
    ) -> ir.Value:
        inputs = [each if isinstance(each, ir.Value) else self.constant(each) for each in operands if each is not None]
        added = self._editor.node(op, inputs, f"{self._node.name}_{name or op}", dtype, **settings)
        if self._last:
            self._graph.insert_after(self._last, added)
            self._last = added
        else:
            self._graph.insert_before(self._node, added)
        return added.outputs[0]

    def constant(self, content: ArrayLike) -> ir.Value:
        return self._editor.initializer(ir.Tensor(np.asarray(content)), f"{self._node.name}_constant", self._graph)

    def reduced(self, op: str, value: ir.Value, axis: int) -> ir.Value:
        is_input = self._editor.model.opset_imports[""] >= _FIRST_OPSET_WITH_AXES_AS_INPUTS
        return self(op, value, np.array([axis])) if is_input else self(op, value, axes=[axis])


def redirect(readers: Iterable[Use], new: ir.Value) -> None:
    for reader, index in readers:
        reader.replace_input_with(index, new)


def replace_output(old: ir.Value, new: ir.Value) -> None:
    if old.is_graph_output():
        outputs = graph_of(old).outputs
        for index in [index for index, output in enumerate(outputs) if output is old]:
            outputs[index] = new
