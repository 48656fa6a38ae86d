"""Converts and scales constants. Large ones are done a piece at a time, when they are written."""

from functools import cache
from typing import Any

import numpy as np
import onnx.parser
import onnx_ir as ir
from numpy.typing import NDArray

from onnx_amp.graph.tensors import Bytes, StreamedTensor

_FP16_PAIRS = {(ir.DataType.FLOAT, ir.DataType.FLOAT16), (ir.DataType.FLOAT16, ir.DataType.FLOAT)}
_WORTH_A_SESSION = 1 << 14  # elements


def converted(tensor: ir.TensorProtocol, dtype: ir.DataType, factor: float = 1.0) -> ir.TensorProtocol:
    """`tensor * factor`, rounded to nearest. A value out of range becomes infinite; nothing is clamped."""
    source = tensor.dtype

    def convert(array: NDArray[Any]) -> NDArray[Any]:
        return _cast(array if factor == 1 else array * array.dtype.type(factor), source, dtype)

    if type(tensor) is not StreamedTensor:
        array = tensor.numpy()
        return ir.Tensor(
            convert(array.ravel()).reshape(array.shape),
            dtype,
            name=tensor.name,
            doc_string=tensor.doc_string,
            metadata_props=dict(tensor.metadata_props),
        )

    def read(start: int, stop: int) -> Bytes:
        first, last = (int(offset // dtype.itemsize * source.itemsize) for offset in (start, stop))
        return convert(tensor.read(first, last).view(source.numpy())).view(np.uint8)

    return StreamedTensor(read, tensor, dtype)


def replace_constant(value: ir.Value, tensor: ir.TensorProtocol) -> None:
    """Store `tensor` where the value's content was: in an initializer, or in a Constant node."""
    if producer := value.producer():
        producer.attributes.clear()
        producer.attributes.add(ir.AttrTensor("value", tensor))
    else:
        value.const_value = tensor


def _cast(flat: NDArray[Any], source: ir.DataType, dtype: ir.DataType) -> NDArray[Any]:
    if flat.size >= _WORTH_A_SESSION and (source, dtype) in _FP16_PAIRS:
        result: NDArray[Any] = _cast_session(source, dtype).run(None, {"x": flat})[0]
        return result
    with np.errstate(over="ignore"):
        return flat.astype(dtype.numpy(), copy=False)


@cache
def _cast_session(source: ir.DataType, dtype: ir.DataType) -> Any:
    """ONNX Runtime's Cast gives NumPy's bits, from 15 to 300 times as fast."""
    import onnxruntime as ort

    model = onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["" : 17]> cast ({source.name.lower()}[N] x) => ({dtype.name.lower()}[N] y)'
        f" {{ y = Cast<to = {int(dtype)}>(x) }}"
    )
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1  # pieces are cast in parallel already
    return ort.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
