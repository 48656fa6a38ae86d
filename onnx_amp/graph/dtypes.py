"""Translates between the number formats and ONNX's element types."""

import numpy as np
import onnx_ir as ir

from onnx_amp.formats.scheme import SCHEMES, Scheme
from onnx_amp.options.choices import Precision

FLOAT = ir.DataType.FLOAT
DTYPES = {Precision.FP32: FLOAT, Precision.FP16: ir.DataType.FLOAT16, Precision.BF16: ir.DataType.BFLOAT16}
PRECISIONS = {dtype: precision for precision, dtype in DTYPES.items()}
LOW_DTYPES = frozenset(PRECISIONS) - {FLOAT}


def dtype_of(scheme: Scheme) -> ir.DataType:
    return ir.DataType.from_numpy(np.dtype(scheme.dtype))


def scheme_of(dtype: ir.DataType | None) -> Scheme | None:
    """Returns the scheme that stores this type. Other tools also use unsigned integers, which count as signed ones."""
    name = dtype.numpy().name.removeprefix("u") if dtype else None
    return next((scheme for scheme in SCHEMES.values() if scheme.dtype == name), None)


def tensor_dtype(value: ir.Value | None) -> ir.DataType | None:
    """Returns None for an omitted input, a sequence, an optional, or an unknown type."""
    kind = value.type if value is not None else None
    return kind.dtype if type(kind) is ir.TensorType else None


def is_float(value: ir.Value | None) -> bool:
    """Returns whether it is a tensor of FP32, FP16 or BF16. Doubles and 8-bit floats are never converted."""
    return tensor_dtype(value) in PRECISIONS


def retype(value: ir.Value, dtype: ir.DataType) -> None:
    """Gives the value a new type object. Clones of a model share the old one, so it must not be edited."""
    value.type = _with_element(value.type, dtype)


def _with_element(kind: ir.TypeProtocol | None, dtype: ir.DataType) -> ir.TypeProtocol:
    if type(kind) is ir.SequenceType or type(kind) is ir.OptionalType:
        return type(kind)(_with_element(kind.elem_type, dtype), denotation=kind.denotation)
    return ir.TensorType(dtype, denotation=kind.denotation if kind else None)
