"""Asks ONNX for the shapes of one node's results, given only what is certain of its operands.

It is asked only about operators whose inference is known to agree with the runtimes.
"""

import numpy as np
import onnx
import onnx_ir as ir

from onnx_amp.analysis.shape_rules import LONGEST_CONTENT, Content, ShapeRules, UnknownError
from onnx_amp.analysis.sizes import Size
from onnx_amp.graph.constants import constant_of
from onnx_amp.graph.dtypes import tensor_dtype
from onnx_amp.graph.ops import CHANNELWISE_OPS, RECURRENT_OPS, op_of, ops
from onnx_amp.graph.walk import name_of, present_inputs

_WINDOW_OPS = CHANNELWISE_OPS | ops("Conv ConvTranspose GlobalLpPool LpPool")
_RESIZE_OPS = ops("Resize Upsample")
_OTHER_OPS = ops(
    "ArgMax ArgMin Attention DepthToSpace EyeLike GatherND GridSample NonMaxSuppression NonZero OneHot Pad RoiAlign "
    "SpaceToDepth Tile TopK"
)
INFERRED_OPS = _WINDOW_OPS | _RESIZE_OPS | RECURRENT_OPS | _OTHER_OPS
_FINEST_SCALE = 2.0**-6  # FP32 multiplies a size by any multiple of this exactly, so no runtime rounds differently
_REFUSALS = onnx.shape_inference.InferenceError, onnx.checker.ValidationError, onnx.defs.SchemaError, ValueError


def inferred_shapes(node: ir.Node, opset: int, shapes: ShapeRules) -> list[Content | None]:
    """Returns a shape for each result, with None for a rank or a size that is not certain."""
    operands = present_inputs(node)
    symbols = {str(size): size for value in operands for size in shapes.certain(value) or ()}
    types = {name_of(value): _type_of(value, shapes) for value in operands}
    numbers = {
        name_of(value): tensor
        for index, value in enumerate(node.inputs)
        if index and value is not None and (tensor := _numbers(node, index, shapes))
    }
    try:
        schema, opsets = onnx.defs.get_schema(node.op_type, opset), [onnx.helper.make_opsetid("", opset)]
        results = onnx.shape_inference.infer_node_outputs(
            schema, ir.serde.serialize_node(node), types, numbers, opset_imports=opsets
        )
    except _REFUSALS:
        raise UnknownError from None
    found = [_sizes(results.get(name_of(value)), symbols) for value in node.outputs]
    if op_of(node) in _WINDOW_OPS and _has_disputed_edges(node):
        return [sizes and [*sizes[:2], *[None] * len(sizes[2:])] for sizes in found]
    if op_of(node) in _RESIZE_OPS:
        return [found[0] and _resized(node, found[0], shapes)]
    return found


def _type_of(value: ir.Value, shapes: ShapeRules) -> onnx.TypeProto:
    shape, dtype = shapes.certain(value), tensor_dtype(value)
    if dtype is None:
        raise UnknownError
    sizes = None if shape is None else [size if isinstance(size, int) else str(size) for size in shape]
    return onnx.helper.make_tensor_type_proto(dtype, sizes)


def _numbers(node: ir.Node, index: int, shapes: ShapeRules) -> onnx.TensorProto | None:
    """Returns an operand that may hold pads, scales, sizes or a count, if it is fixed."""
    value = node.inputs[index]
    tensor, shape = constant_of(value), shapes.certain(value)
    if shape is None or len(shape) > 1 or op_of(node) in _WINDOW_OPS:
        return None
    if tensor is not None:
        return onnx.numpy_helper.from_array(tensor.numpy()) if tensor.size <= LONGEST_CONTENT else None
    if tensor_dtype(value) is ir.DataType.INT64 and (integers := shapes.integers(node, index)):
        return onnx.numpy_helper.from_array(np.array(integers if shape else integers[0], np.int64))
    return None


def _sizes(result: onnx.TypeProto | None, symbols: dict[str, Size]) -> Content | None:
    if result is None or not result.tensor_type.HasField("shape"):
        return None
    return [
        size.dim_value if size.dim_value > 0 else symbols.get(size.dim_param) for size in result.tensor_type.shape.dim
    ]


def _has_disputed_edges(node: ir.Node) -> bool:
    """Returns whether ONNX and the runtimes may count the windows along an axis differently."""
    settings = node.attributes
    is_dilated = any(step > 1 for step in settings.get_ints("dilations", ()))
    is_padded_by_rule = settings.get_string("auto_pad", "NOTSET") != "NOTSET"
    if op_of(node) == "ConvTranspose":
        return is_padded_by_rule or "output_shape" in settings
    return bool(settings.get_int("ceil_mode", 0)) or (is_padded_by_rule and (is_dilated or "pads" in settings))


def _resized(node: ir.Node, sizes: Content, shapes: ShapeRules) -> Content:
    """Keeps the sizes that involve no rounding."""
    settings, unknown = node.attributes, [None] * len(sizes)
    if settings.get_string("keep_aspect_ratio_policy", "stretch") != "stretch":
        return unknown
    if (wanted := shapes.content(node, 3)) is None:
        return unknown
    if wanted:  # it is given sizes, and not scales
        return wanted if len(wanted) == len(sizes) and "axes" not in settings else sizes
    tensor = constant_of(node.inputs[1:3][-1]) if node.inputs[1:] else None  # opset 11 put a region before them
    scales = settings.get_floats("scales", []) if tensor is None else tensor.numpy().ravel().tolist()
    is_cropped = settings.get_string("coordinate_transformation_mode", "") == "tf_crop_and_resize"
    operand = shapes.certain(node.inputs[0])
    if is_cropped or "axes" in settings or operand is None or not len(scales) == len(sizes) == len(operand):
        return unknown
    return [
        own if scale == 1 else size if scale % _FINEST_SCALE == 0 else None
        for own, size, scale in zip(operand, sizes, scales, strict=True)
    ]
