"""Which types an operator takes, by its schema, and which of its tensors change type together."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import onnx
import onnx_ir as ir

from onnx_amp.graph.dtypes import is_float
from onnx_amp.graph.ops import op_of

_DTYPES_BY_TEXT = {f"tensor({dtype.name.lower()})": dtype for dtype in ir.DataType}
# Their results have a type variable of their own, which an attribute sets or which follows the operands.
_RESULTS_THAT_FOLLOW = ("Cast", "ConstantOfShape", "DequantizeLinear", "com.microsoft.GroupQueryAttention")
_is_defined = cache(onnx.defs.has)
# Inputs that say where or how much, have a type variable of their own, and gain nothing from 16 bits.
_SETTINGS = {"Dropout": (1,), "OneHot": (0, 1), "Resize": (1, 2)}


class Parameter(NamedTuple):
    variable: str
    dtypes: frozenset[ir.DataType]


@dataclass(frozen=True)
class Signature:
    inputs: tuple[Parameter, ...]
    outputs: tuple[Parameter, ...]

    def input(self, index: int) -> Parameter:
        return self.inputs[min(index, len(self.inputs) - 1)]  # the last one may be variadic

    def output(self, index: int) -> Parameter:
        return self.outputs[min(index, len(self.outputs) - 1)]


class Slots(NamedTuple):
    """Positions of the inputs and outputs that take a node's precision. The others keep their types."""

    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


def is_standard(node: ir.Node | onnx.NodeProto, opsets: Mapping[str, int]) -> bool:
    """Returns whether ONNX itself defines the node's operator, at the model's opset."""
    return _is_defined(node.op_type, opsets.get(node.domain, 1), node.domain)


def signature_of(node: ir.Node, opsets: Mapping[str, int]) -> Signature | None:
    """Returns None for an operator that neither ONNX nor ONNX Runtime defines, or a node that does not fit it."""
    signature = lookup(node.domain, node.op_type, opsets.get(node.domain, 1))
    return signature if signature and (signature.inputs or not node.inputs) else None


@cache
def lookup(domain: str, op_type: str, opset: int) -> Signature | None:
    if onnx.defs.has(op_type, opset, domain):
        schema: Any = onnx.defs.get_schema(op_type, opset, domain)
        variable = "type_str"
    else:
        versions = [s for s in _contrib_schemas().get((domain, op_type), []) if s.since_version <= opset]
        if not versions:
            return None
        schema, variable = max(versions, key=lambda s: s.since_version), "typeStr"

    def parameters(formals: Any) -> tuple[Parameter, ...]:
        return tuple(
            Parameter(getattr(formal, variable), frozenset(filter(None, map(_DTYPES_BY_TEXT.get, formal.types))))
            for formal in formals
        )

    return Signature(parameters(schema.inputs), parameters(schema.outputs))


@cache
def _contrib_schemas() -> dict[tuple[str, str], list[Any]]:
    from onnxruntime.capi import _pybind_state

    schemas: dict[tuple[str, str], list[Any]] = {}
    for schema in _pybind_state.get_all_operator_schema():
        schemas.setdefault((schema.domain, schema.name), []).append(schema)
    return schemas


def slots_for(node: ir.Node, dtype: ir.DataType, opsets: Mapping[str, int]) -> Slots | None:
    """Returns the tensors that change type if the node runs in `dtype`, or None if its schema forbids that.

    With no schema, all floats change.
    """
    floats = Slots(
        tuple(index for index, value in enumerate(node.inputs) if is_float(value)),
        tuple(index for index, value in enumerate(node.outputs) if is_float(value)),
    )
    if signature_of(node, opsets) is None:
        return floats
    return _slots(node.domain, node.op_type, op_of(node), opsets.get(node.domain, 1), floats, dtype)


@cache
def _slots(domain: str, op_type: str, op: str, opset: int, floats: Slots, dtype: ir.DataType) -> Slots | None:
    signature = lookup(domain, op_type, opset)
    assert signature is not None
    data = [index for index in floats.inputs if index not in _SETTINGS.get(op, ())]
    moving = {signature.input(index).variable for index in data if dtype in signature.input(index).dtypes}
    if op in _RESULTS_THAT_FOLLOW:
        moving.update(result.variable for result in signature.outputs if dtype in result.dtypes)
    slots = Slots(
        tuple(index for index in floats.inputs if signature.input(index).variable in moving),
        tuple(index for index in floats.outputs if signature.output(index).variable in moving),
    )
    # A result with a variable of its own gets its type by a rule that only the operator knows.
    if any(index not in slots.outputs and dtype in signature.output(index).dtypes for index in floats.outputs):
        return None
    main_input_moves = not data or data[0] in slots.inputs
    main_output_moves = not floats.outputs or floats.outputs[0] in slots.outputs
    return slots if main_input_moves and main_output_moves and any(slots) else None
