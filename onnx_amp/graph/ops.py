"""Families of ONNX operators, by what they do. Which precision they get is the planner's business."""

import onnx_ir as ir


def ops(names: str) -> frozenset[str]:
    return frozenset(names.split())


def op_of(node: ir.Node) -> str:
    """The op type, qualified outside ONNX's own domain so that a namesake is never mistaken for it."""
    return f"{node.domain}.{node.op_type}" if node.domain else node.op_type


LINEAR_OPS = ops("Conv ConvTranspose Einsum Gemm MatMul")
"""Linear in each of two operands, plus an optional bias."""
RECURRENT_OPS = ops("GRU LSTM RNN")
MAC_OPS = LINEAR_OPS | RECURRENT_OPS | ops("Attention DeformConv")
"""Where the multiply-accumulates are."""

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
CAST_OPS = ops("Cast CastLike")
RANDOM_OPS = ops("Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike")
