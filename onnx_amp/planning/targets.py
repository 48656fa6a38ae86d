"""What each runtime rejects although ONNX allows it."""

import math

import onnx_ir as ir

from onnx_amp.formats.plan import Decision
from onnx_amp.graph.ops import LINEAR_OPS, RECURRENT_OPS, of_onnx_runtime, op_of, ops
from onnx_amp.graph.walk import nodes_inside
from onnx_amp.options.choices import Precision, Target

# Seen with the TensorRT-RTX 1.7 parser and builder. TensorScatter updates a network input in place, so no
# Cast may come before it. DeformConv, NonZero and RoiAlign are plugins that RTX lacks, so are untried.
# STFT and GridSample are as the parser's own table of operators gives them.
_TENSORRT_LACKS = ops("Celu MeanVarianceNormalization Range STFT TensorScatter")
_TENSORRT_LACKS_BF16 = ops(
    "ConvTranspose DeformConv GlobalLpPool GridSample GRU HardSwish LpNormalization LpPool Mish NonZero RoiAlign Shrink"
)
# TensorRT folds a Cast into the FP32 node beside it. A product then becomes a 16-bit one. With the others, the
# builder fails or crashes. An Add of zero between the two prevents it.
GUARDED_OPS = LINEAR_OPS | RECURRENT_OPS | ops("Attention If Loop Scan")

# ONNX Runtime refuses a model with a BF16 node that has no kernel. The release that will load the model is not
# known, so these are the operators that have one in the CUDA provider of 1.24, of 1.27 and of 1.32.
_ONNXRUNTIME_HAS_BF16 = ops(
    "Abs Add AveragePool Cast Concat ConstantOfShape Conv Div Erf Exp Expand Flatten Gather GatherElements GatherND "
    "Gelu Gemm HardSigmoid HardSwish Identity IsInf IsNaN LayerNormalization MatMul Max Min Mod Mul Neg Pow ReduceSum "
    "Relu Reshape RMSNormalization RotaryEmbedding ScatterElements ScatterND Sigmoid Sign Slice Softmax Split Sqrt "
    "Squeeze Sub Sum Tanh Tile Transpose Trilu Unsqueeze Where"
) | of_onnx_runtime(
    "Attention BiasGelu FastGelu FusedMatMul GatherBlockQuantized Gelu GroupQueryAttention MatMulBnb4 MatMulNBits "
    "MoE MultiHeadAttention PagedAttention QMoE QuickGelu RotaryEmbedding SkipLayerNormalization "
    "SkipSimplifiedLayerNormalization SparseAttention TransposeMatMul Trilu UnfoldTensor"
)
# The planner leaves these alone, but they too load with a BF16 tensor. Constant and CastLike need no kernel.
_ONNXRUNTIME_PASSES_BF16 = ops(
    "CastLike Constant If Loop Optional OptionalGetElement OptionalHasElement Scan SequenceAt SequenceConstruct Shape "
    "SimplifiedLayerNormalization Size"
)
# An FP16 node that has no kernel does load, but on the CPU. These have only an FP32 one before the given opset.
_ONNXRUNTIME_HAS_FP16_FROM = {"Clip": 12, "EyeLike": 22, "GridSample": math.inf, "Range": math.inf, "RoiAlign": 16}


def target_lacks(target: Target, node: ir.Node, opset: int, precision: Precision) -> bool:
    return (target.covers(Target.TENSORRT) and _tensorrt_lacks(node, precision)) or (
        target.covers(Target.ONNXRUNTIME) and _onnxruntime_lacks(op_of(node), opset, precision)
    )


def lack_reason(target: Target, precision: Precision) -> str:
    subject = "one of the two targets" if target is Target.BOTH else f"the {target} target"
    return f"{subject} has no {precision.name} version of it"


def onnxruntime_loads_in_bf16(node: ir.Node) -> bool:
    return op_of(node) in _ONNXRUNTIME_HAS_BF16 or op_of(node) in _ONNXRUNTIME_PASSES_BF16


def _tensorrt_lacks(node: ir.Node, precision: Precision) -> bool:
    op = op_of(node)
    if op in RECURRENT_OPS and any(lengths and lengths.name for lengths in node.inputs[4:5]):
        return True  # the parser pads short sequences with FP32 zeros, whatever the node's type
    return op in _TENSORRT_LACKS or (precision is Precision.BF16 and op in _TENSORRT_LACKS_BF16)


def _onnxruntime_lacks(op: str, opset: int, precision: Precision) -> bool:
    if precision is Precision.BF16:
        return op not in _ONNXRUNTIME_HAS_BF16
    return opset < _ONNXRUNTIME_HAS_FP16_FROM.get(op, 0)


def minds_a_cast(node: ir.Node, decision: Decision) -> bool:
    """Returns whether it would do harm if TensorRT folded a Cast into this node, which is one of the GUARDED_OPS."""
    if node.op_type in LINEAR_OPS:
        return decision.is_protected
    # A branch fails over the layout that TensorRT picks for a convolution, if that reaches its result.
    if node.op_type == "If" and not any(inner.op_type in ("Conv", "ConvTranspose") for inner in nodes_inside(node)):
        return False
    return decision.precision is Precision.FP32
