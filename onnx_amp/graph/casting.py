"""Casts arrays between FP32 and the 16-bit types."""

from functools import cache
from typing import Any

import numpy as np
import onnx.parser
import onnx_ir as ir
from numpy.typing import NDArray

_FP16_PAIRS = {(ir.DataType.FLOAT, ir.DataType.FLOAT16), (ir.DataType.FLOAT16, ir.DataType.FLOAT)}
_WORTH_A_SESSION = 1 << 14  # elements


def rounded_to(array: NDArray[Any], dtype: ir.DataType) -> NDArray[Any]:
    """Returns the FP32 array as it reads after it has been stored in this type."""
    return cast_flat(cast_flat(array.ravel(), ir.DataType.FLOAT, dtype), dtype, ir.DataType.FLOAT).reshape(array.shape)


def cast_flat(flat: NDArray[Any], source: ir.DataType, dtype: ir.DataType) -> NDArray[Any]:
    if flat.size >= _WORTH_A_SESSION and (source, dtype) in _FP16_PAIRS:
        result: NDArray[Any] = _cast_session(source, dtype).run(None, {"x": flat})[0]
        return result
    with np.errstate(over="ignore"):
        return flat.astype(dtype.numpy(), copy=False)


@cache
def _cast_session(source: ir.DataType, dtype: ir.DataType) -> Any:
    """Returns a session of one Cast. ONNX Runtime gives NumPy's bits, from 15 to 300 times as fast."""
    import onnxruntime as ort

    model = onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["" : 17]> cast ({source.name.lower()}[N] x) => ({dtype.name.lower()}[N] y)'
        f" {{ y = Cast<to = {int(dtype)}>(x) }}"
    )
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1  # pieces are cast in parallel already
    return ort.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
