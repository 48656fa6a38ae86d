"""Between our precisions and ONNX's element types."""

import onnx_ir as ir

from onnx_amp.options.choices import Precision

FLOAT = ir.DataType.FLOAT
DTYPES = {Precision.FP32: FLOAT, Precision.FP16: ir.DataType.FLOAT16, Precision.BF16: ir.DataType.BFLOAT16}
PRECISIONS = {dtype: precision for precision, dtype in DTYPES.items()}
LOW_DTYPES = frozenset(PRECISIONS) - {FLOAT}


def tensor_dtype(value: ir.Value | None) -> ir.DataType | None:
    """None for an omitted input, a sequence, an optional, or an unknown type."""
    kind = value.type if value is not None else None
    return kind.dtype if type(kind) is ir.TensorType else None


def is_float(value: ir.Value | None) -> bool:
    """A tensor of FP32, FP16 or BF16. Doubles and 8-bit floats are never converted."""
    return tensor_dtype(value) in PRECISIONS


def retype(value: ir.Value, dtype: ir.DataType) -> None:
    """Give the value a new type object. Clones of a model share the old one, so it must not be edited."""
    value.type = _with_element(value.type, dtype)


def _with_element(kind: ir.TypeProtocol | None, dtype: ir.DataType) -> ir.TypeProtocol:
    if type(kind) is ir.SequenceType or type(kind) is ir.OptionalType:
        return type(kind)(_with_element(kind.elem_type, dtype), denotation=kind.denotation)
    return ir.TensorType(dtype, denotation=kind.denotation if kind else None)
