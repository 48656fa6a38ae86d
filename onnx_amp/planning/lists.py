"""The default precision of each operator. One that is on no list stays FP32, except at level O2."""

import onnx_ir as ir

from onnx_amp.graph.composite import SCATTERS, is_unmeasurable, reduction_of
from onnx_amp.graph.ops import CAST_OPS, EXACT_OPS, MAC_OPS, SOFTMAXES, op_of, ops
from onnx_amp.options.choices import Level

ALLOW = MAC_OPS
"""These go low, since this is where 16 bits buy speed."""

NORMS = ops(
    "BatchNormalization GroupNormalization InstanceNormalization LayerNormalization LpNormalization LRN "
    "MeanVarianceNormalization RMSNormalization SimplifiedLayerNormalization"
)
SUMS = ops("CumProd CumSum GlobalLpPool LpPool ReduceL1 ReduceL2 ReduceProd ReduceSum ReduceSumSquare")
GROWTH = ops("Cosh Exp Expm1 Pow Reciprocal Sinh Tan")

DENY = {
    **dict.fromkeys(NORMS, "its statistics need FP32"),
    **dict.fromkeys(SOFTMAXES, "it sums exponentials"),
    **dict.fromkeys(SUMS | ops("GlobalAveragePool ReduceMean"), "it accumulates many terms"),
    **dict.fromkeys(GROWTH, "it magnifies errors and can overflow"),
    **dict.fromkeys(ops("Log Log1p LogCumSumExp ReduceLogSum ReduceLogSumExp Softplus"), "it needs the range of FP32"),
    **dict.fromkeys(ops("NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss"), "it is a loss"),
}
"""These stay FP32, each for the reason given."""
_DENY_AT_O2 = ops("BatchNormalization")

FOLLOW = (EXACT_OPS | CAST_OPS) | ops(
    "Add ArgMax ArgMin AveragePool Celu Clip Col2Im ConstantOfShape Div Elu Equal Erf GeGLU Gelu Greater "
    "GreaterOrEqual HardSigmoid HardSwish IsInf IsNaN LeakyRelu Less LessOrEqual MaxUnpool Mean Mish Mul "
    "PRelu Resize RotaryEmbedding Scatter ScatterElements ScatterND Selu Shrink Sigmoid Softsign Sqrt Sub Sum "
    "SwiGLU Swish Tanh TensorScatter ThresholdedRelu Upsample"
)
"""These take the precision of their neighbours, so that casts are few."""

WIDE = SUMS | GROWTH | SCATTERS
"""The result may not fit 16 bits, so what reads it stays FP32 too."""
BOUNDED = NORMS | SOFTMAXES | ops("Cos Erf Hardmax HardSigmoid Log Sigmoid Sign Sin Softsign Tanh")
"""The result is modest whatever comes in, so FP32 need not spread past them."""


def denial(node: ir.Node, level: Level, opset: int) -> str | None:
    """Returns why the node stays FP32 at this level, if the lists say that it does."""
    if reduction_of(node) == "add":
        return "it adds to a running total, which a kernel keeps in the type of its result"
    if is_unmeasurable(node, opset):
        return "it rounds values inside itself, where they cannot be measured"
    return DENY.get(op_of(node)) if level is not Level.O2 or op_of(node) in _DENY_AT_O2 else None
