"""onnxconverter-common's `convert_float_to_float16`, so that its users switch by changing one import."""

import warnings
from collections.abc import Iterable

import onnx

from onnx_amp.errors import OnnxAmpWarning
from onnx_amp.graph.prepare import prepare
from onnx_amp.graph.walk import all_nodes, name_of
from onnx_amp.operations.convert import convert
from onnx_amp.options.choices import IO, Level, Target

__all__ = ["convert_float_to_float16"]

_MIN_POSITIVE, _MAX_FINITE = 1e-7, 1e4


def convert_float_to_float16(
    model: onnx.ModelProto,
    min_positive_val: float = _MIN_POSITIVE,
    max_finite_val: float = _MAX_FINITE,
    keep_io_types: bool = False,
    disable_shape_infer: bool = False,
    op_block_list: Iterable[str] | None = None,
    node_block_list: Iterable[str] | None = None,
    check_fp16_ready: bool = True,
) -> onnx.ModelProto:
    """Returns a copy of `model` at level O2 for ONNX Runtime. docs/migrating.md lists the deliberate differences."""
    if not isinstance(model, onnx.ModelProto):
        raise ValueError(f"Expected an ONNX ModelProto, not {type(model)}.")
    if (min_positive_val, max_finite_val) != (_MIN_POSITIVE, _MAX_FINITE):
        message = "min_positive_val and max_finite_val are ignored: what does not fit FP16 stays FP32, unclamped."
        warnings.warn(message, OnnxAmpWarning, stacklevel=2)
    # Block lists are usually shared between models, so an entry that matches nothing is no error here.
    ops, names = set(op_block_list or ()), set(node_block_list or ())
    nodes = all_nodes(prepare(model).model.graph) if ops or names else []
    blocked = [name_of(node) for node in nodes if node.op_type in ops or node.name in names]
    io = IO.KEEP if keep_io_types else IO.LOW
    return convert(model, level=Level.O2, target=Target.ONNXRUNTIME, io=io, keep_nodes=blocked).model
