"""`cast`: a whole-model conversion in the manner of Paddle's `layer.float16(excluded_layers=...)`."""

import os
import warnings
from collections.abc import Sequence
from typing import Any, overload

import numpy as np
import onnx
import onnx_ir as ir

from onnx_amp.errors import InputError, OnnxAmpWarning
from onnx_amp.graph.load import load
from onnx_amp.graph.maps import to_proto
from onnx_amp.graph.prepare import prepare
from onnx_amp.graph.summary import precision_of
from onnx_amp.graph.walk import all_nodes, name_of
from onnx_amp.operations.convert import convert
from onnx_amp.options.choices import Level, Precision
from onnx_amp.planning.layers import LayerKind, nodes_of_layers
from onnx_amp.runtimes.devices import is_bfloat16_supported, is_float16_supported

LayerKinds = LayerKind | Sequence[LayerKind] | None
_PRECISIONS = {
    **dict.fromkeys(["float16", "fp16", "half"], Precision.FP16),
    **dict.fromkeys(["bfloat16", "bf16"], Precision.BF16),
    **dict.fromkeys(["float32", "fp32", "float"], Precision.FP32),
}
_BATCH_NORM = "BatchNormalization"


@overload
def cast(  # type: ignore[overload-overlap]
    model: ir.Model, dtype: object = ..., excluded_layers: LayerKinds = ..., device: str | None = ...
) -> ir.Model: ...
@overload
def cast(
    model: object,
    dtype: object = ...,
    excluded_layers: LayerKinds = ...,
    device: str | None = ...,
    *,
    example_inputs: Any = ...,
) -> onnx.ModelProto: ...
def cast(
    model: Any,
    dtype: object = "float16",
    excluded_layers: LayerKinds = None,
    device: str | None = None,
    *,
    example_inputs: Any = None,
) -> onnx.ModelProto | ir.Model:
    """Returns a copy with every layer in "float16", "bfloat16" or "float32", except the excluded ones.

    `model` is an ONNX model, or a PyTorch module with its `example_inputs`, which is exported first. `dtype` may
    also be a framework's own, such as `torch.float16`.

    `excluded_layers` is an op type or a module class, or a list of them. A class covers its subclasses. It replaces
    the default, which is BatchNorm, or nothing when widening. What is illegal or numerically unsafe in 16 bits stays
    FP32 regardless. If `device` is given and lacks the type, this warns and returns the model as it was.
    """
    precision, layers = _precision_of(dtype), _as_list(excluded_layers)
    gives_ir = isinstance(model, ir.Model)
    model = _as_onnx(model, example_inputs)
    supported = is_bfloat16_supported if precision is Precision.BF16 else is_float16_supported
    if device is not None and not supported(device) and precision is not Precision.FP32:
        warnings.warn(
            f"The device {device!r} does not support {_name_of(dtype)}, so the model is unchanged.",
            OnnxAmpWarning,
            stacklevel=2,
        )
        return model if gives_ir or isinstance(model, onnx.ModelProto) else to_proto(load(model))

    prepared = prepare(model).model
    excluded = nodes_of_layers(prepared, layers or ())
    if precision is Precision.FP32:
        stay_low = [name_of(node) for node in excluded if precision_of(node) not in (None, Precision.FP32)]
        result = convert(model, precision=precision, lower_nodes=sorted(stay_low))
    else:
        nodes = all_nodes(prepared.graph)
        already_low = {node for node in nodes if precision_of(node) is precision}
        if already_low:  # `convert` leaves a mixed model's FP32 nodes alone, while Paddle casts them too
            model = convert(model, precision=Precision.FP32).model
        # An excluded layer keeps the type that it has.
        norms = {node for node in nodes if node.op_type == _BATCH_NORM}
        kept = norms if layers is None else excluded
        result = convert(
            model,
            precision=precision,
            level=Level.O2,
            keep_nodes=sorted(map(name_of, excluded - already_low)),
            lower_nodes=sorted(map(name_of, (norms - kept) | (kept & already_low))),
        )
    return ir.from_proto(result.model) if gives_ir else result.model


def _precision_of(dtype: object) -> Precision:
    if (name := _name_of(dtype)) not in _PRECISIONS:
        if not isinstance(dtype, str | type | np.dtype) and hasattr(type(dtype), "__len__"):
            raise InputError("The second argument is the dtype. Pass the inputs by keyword, as example_inputs.")
        raise InputError(f"Unknown dtype {dtype!r}: choose from float16, bfloat16, float32.")
    return _PRECISIONS[name]


def _name_of(dtype: object) -> str:
    """Returns the type's name.

    Frameworks spell one as torch.float16, VarType.FP16, a NumPy class or dtype, or ONNX's number for it.
    """
    if type(dtype) is int and dtype in set(ir.DataType):
        dtype = ir.DataType(dtype)
    name = getattr(dtype, "__name__", None) or getattr(dtype, "name", None) or dtype
    return str(name).rpartition(".")[2].casefold()


def _as_onnx(model: Any, example_inputs: Any) -> Any:
    if not isinstance(model, str | os.PathLike | onnx.ModelProto | ir.Model):
        from onnx_amp.operations.export import export  # most callers need no exporter

        return export(model, example_inputs).model
    if example_inputs is not None:
        raise InputError("Example inputs are for a PyTorch module, and this model is ONNX already.")
    return model


def _as_list(layers: object) -> list[LayerKind] | None:
    if layers is None:
        return None
    listed: list[Any] = list(layers) if isinstance(layers, list | tuple) else [layers]
    for layer in listed:
        if not isinstance(layer, str | type):
            raise TypeError(f"excluded_layers takes op types or module classes, one or a list, not {layer!r}.")
    return listed
