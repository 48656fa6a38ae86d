"""Families of ONNX operators, by what they do. Which precision they get is the planner's business."""

import onnx_ir as ir


def ops(names: str) -> frozenset[str]:
    return frozenset(names.split())


def of_onnx_runtime(names: str) -> frozenset[str]:
    return frozenset(f"com.microsoft.{name}" for name in names.split())


def op_of(node: ir.Node) -> str:
    """Returns the op type, qualified outside ONNX's own domain so that a namesake is never mistaken for it."""
    return f"{node.domain}.{node.op_type}" if node.domain else node.op_type


LINEAR_OPS = ops("Conv ConvTranspose Einsum Gemm MatMul")
"""These are linear in each of two operands, plus an optional bias."""
MATRIX_OPS = ops("Einsum Gemm MatMul")
RECURRENT_OPS = ops("GRU LSTM RNN")
MAC_OPS = LINEAR_OPS | RECURRENT_OPS | ops("Attention DeformConv")
"""These hold a model's multiply-accumulates (MACs)."""
FUSED_PRODUCTS = of_onnx_runtime(
    "Attention FusedMatMul GroupQueryAttention MatMulBnb4 MatMulNBits MultiHeadAttention NhwcConv TransposeMatMul"
)
FUSED_NORMS = of_onnx_runtime("EmbedLayerNormalization SkipLayerNormalization SkipSimplifiedLayerNormalization")
FUSED_POINTWISE = of_onnx_runtime(
    "BiasAdd BiasGelu BiasSplitGelu FastGelu GatherBlockQuantized Gelu QuickGelu RotaryEmbedding Trilu"
)
"""These three sets are ONNX Runtime's own, and have FP16 kernels in the CUDA provider of each release from 1.24."""
INTEGER_PRODUCTS = ops("ConvInteger MatMulInteger QLinearConv QLinearMatMul") | of_onnx_runtime(
    "DynamicQuantizeMatMul MatMulIntegerToFloat QAttention QGemm"
)
"""They multiply in 8 bits, whatever the type of their result."""

COPYING_OPS = ops("Identity Transpose")
"""Exporters put these between a layer and weights that it shares."""
RESHAPE_OPS = ops("DepthToSpace Flatten Identity Reshape SpaceToDepth Squeeze Transpose Unsqueeze")
"""The result holds exactly the values of the first input."""
MOVEMENT_OPS = RESHAPE_OPS | ops(
    "CenterCropPad Compress Concat Dropout Expand Gather GatherElements GatherND Pad ReverseSequence Slice "
    "Split Tile Trilu Where"
)
"""The result holds values of the inputs."""
EXACT_OPS = MOVEMENT_OPS | ops("Abs GlobalMaxPool Max MaxPool Min Neg ReduceMax ReduceMin Relu Sign")
"""The result never needs rounding."""
SHAPE_OPS = ops("Shape Size")
"""They read no values."""
SOFTMAXES = ops("LogSoftmax Softmax")
CAST_OPS = ops("Cast CastLike")
RANDOM_OPS = ops("Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike")

BROADCASTING_OPS = ops(
    "Add And Div Equal Greater GreaterOrEqual Less LessOrEqual Max Mean Min Mod Mul Or Pow PRelu Sub Sum Where Xor"
)
SAME_SHAPE_OPS = CAST_OPS | ops(
    "Abs Atan BatchNormalization Ceil Celu Clip Cos CumSum Dropout Elu Erf Exp Floor Gelu GroupNormalization "
    "HardSigmoid HardSwish Identity InstanceNormalization IsInf IsNaN LayerNormalization LeakyRelu Log LogSoftmax "
    "LpNormalization Mish Neg Not Reciprocal Relu RMSNormalization RotaryEmbedding Round ScatterElements ScatterND "
    "Selu Sigmoid Sign SimplifiedLayerNormalization Sin Softmax Softplus Softsign Sqrt Swish Tanh Trilu"
)
"""The first result has the shape of the first input."""
CHANNELWISE_OPS = ops("AveragePool GlobalAveragePool GlobalMaxPool MaxPool")
"""They work on each channel of each image apart."""
REDUCE_OPS = ops(
    "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare"
)
