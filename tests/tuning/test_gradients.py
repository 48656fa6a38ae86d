"""Every rule against finite differences: along a random direction, g . d must be the change in the seeded outputs."""

import numpy as np
import onnx
import pytest

from onnx_amp.graph.ops import op_of
from onnx_amp.graph.prepare import prepare
from onnx_amp.graph.walk import all_nodes
from onnx_amp.runtimes.kernels import NodeRunner
from onnx_amp.tuning.backward import Backward, Seeds
from onnx_amp.tuning.gradients.call import RULES
from onnx_amp.tuning.tape import Tape
from tests.graphs import normal, parse


def inside(*shape, low=0.2, high=0.8):
    return np.random.default_rng(shape).uniform(low, high, shape).astype(np.float32)


def apart(*shape):
    """No two values are near each other or near zero, so that a small step changes no maximum and no sign."""
    size = int(np.prod(shape))
    return (np.random.default_rng(shape).permutation(size).reshape(shape) - size / 2 + 0.25).astype(np.float32) / 4


def case(body, opset=21, constants=None, **variables):
    """A variable is an array, or the shape of a normal one. The results are the names that start with y."""
    arrays = {
        name: np.asarray(normal(*each, seed=seed)) if isinstance(each, tuple) else each
        for seed, (name, each) in enumerate(variables.items())
    }
    return pytest.param(body, opset, constants or {}, arrays, id=body[:70])


SMOOTH = "Asinh Atan Celu Cos Cosh Erf Exp Gelu Mish Neg Sigmoid Sin Sinh Softplus Tanh"
KINKED = "Abs Elu HardSigmoid HardSwish LeakyRelu Relu Selu Softsign"
REDUCTIONS = "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare"
IMAGE, SCALES = (2, 4, 7, 6), {"s": inside(4), "b": normal(4)}
LSTM = {"w": normal(2, 12, 4, scale=0.5), "r": normal(2, 12, 3, scale=0.5), "b": normal(2, 24, scale=0.5)}
CASES = [
    *(case(f"y = {op}(x)", x=(3, 5)) for op in SMOOTH.split()),
    *(case(f"y = {op}(x)", x=apart(4, 6)) for op in KINKED.split()),
    *(case(f"y = {op}(x)", x=inside(3, 5)) for op in ("Acos", "Asin", "Atanh", "Log", "Reciprocal", "Sqrt", "Tan")),
    case("y = Acosh(x)", x=inside(3, 5) + 2),
    case("y = Swish(x)", 24, x=(3, 5)),
    *(case(f"y = com.microsoft.{op}(x)", x=(3, 5)) for op in ("Gelu", "QuickGelu")),
    *(case(f"y = com.microsoft.{op}(x, b)", x=(3, 5), b=(5,)) for op in ("BiasGelu", "FastGelu")),
    *(case(f"y = {op}(a, b)", a=(2, 1, 5), b=(3, 1)) for op in ("Add", "Max", "Mean", "Min", "Mul", "Sub", "Sum")),
    *(case(f"y = {op}(a, b)", a=inside(2, 3, 5), b=inside(3, 1) + 1) for op in ("Div", "Pow")),
    case("y = Pow(x, two)", constants={"two": 2}, x=(3, 5)),
    case("y = Mod<fmod=1>(a, b)", a=apart(3, 5) * 3, b=np.float32([1.1])),
    case("y = PRelu(x, a)", x=apart(3, 5), a=(5,)),
    case("y = Clip(x, a, b)", x=apart(3, 5), a=np.array(-1, np.float32), b=np.array(1, np.float32)),
    case("y = Where(c, a, b)", constants={"c": normal(3, 5) > 0}, a=(5,), b=(2, 3, 1)),
    case("d = Cast<to=11>(x) e = Mul(d, d) f = CastLike(e, x) g = Dropout(f) y = Identity(g)", x=(3, 5)),
    case(
        "a = Unsqueeze(x, one) b = Squeeze(a, one) c = Flatten<axis=2>(b) y = Reshape(c, all)",
        constants={"one": [1], "all": [-1]},
        x=IMAGE,
    ),
    case("y = Transpose<perm=[2,0,3,1]>(x) y2 = Transpose(x)", x=IMAGE),
    case("y = Expand(x, s) y2 = Tile(x, t)", constants={"s": [2, 3, 4], "t": [2, 3]}, x=(3, 1)),
    case("y = Concat<axis=-1>(a, b, a)", a=(2, 3), b=(2, 4)),
    case("y, unused, y2 = Split<axis=1>(x, s)", constants={"s": [1, 2, 1]}, x=IMAGE),
    case("y = Slice(x, a, b, c, d)", constants={"a": [5], "b": [0], "c": [2], "d": [-2]}, x=IMAGE),
    case("y = Gather<axis=1>(x, i) y2 = GatherElements(x, i) y3 = GatherND(x, i)", constants={"i": [[1, 1]]}, x=(3, 2)),
    case('y = Pad<mode="reflect">(x, p) y2 = Pad(x, p, v)', constants={"p": [1, 2, 0, 1]}, x=(3, 4), v=()),
    case("y = CenterCropPad(x, s) y2 = Trilu(x)", constants={"s": [2, 6]}, x=(4, 4)),
    case("y = Compress<axis=0>(x, c)", constants={"c": [True, False, True]}, x=(3, 4)),
    case("y = ReverseSequence(x, n)", constants={"n": [3, 2]}, x=(3, 2)),
    case("a = DepthToSpace<blocksize=2>(x) y = Sin(a) y2 = SpaceToDepth<blocksize=2>(y)", x=IMAGE),
    case(
        "s = SplitToSequence(x) t = SequenceInsert(s, z) u = SequenceErase(t, i) y = ConcatFromSequence<axis=0>(u) "
        "v = SequenceConstruct(z, x) y2 = SequenceAt(v, i)",
        constants={"i": 1},
        x=(3, 4),
        z=(2, 4),
    ),
    *(
        case(f'y = {op}<reduction="{how}">(x, i, u)', constants={"i": [[2], [0]]}, x=(3, 4), u=updates)
        for op, updates in (("ScatterND", (2, 4)), ("ScatterElements", (2, 1)))
        for how in ("none", "add")
    ),
    case("y, i = TopK(x, k)", constants={"k": [2]}, x=apart(3, 5)),
    case("y = MaxPool<kernel_shape=[3,2], strides=[2,1], pads=[1,0,1,1]>(x)", x=apart(*IMAGE)),
    case("y = AveragePool<kernel_shape=[3,2], strides=[2,1], pads=[1,0,1,1], ceil_mode=1>(x)", x=IMAGE),
    case("y = AveragePool<kernel_shape=[3], pads=[1,1], count_include_pad=1>(x)", x=(2, 3, 8)),
    case("y = GlobalAveragePool(x) y2 = GlobalMaxPool(x)", x=apart(*IMAGE)),
    *(
        case(f"y = MatMul(a, b) # {first} {second}", a=first, b=second)
        for first, second in (((2, 3, 4), (4, 5)), ((2, 1, 3, 4), (6, 4, 5)), ((4,), (2, 4, 5)), ((2, 3, 4), (4,)))
    ),
    case("y = Gemm<alpha=2.0, beta=3.0>(a, b, c)", a=(3, 4), b=(4, 5), c=(5,)),
    case("y = Gemm<transA=1, transB=1>(a, b)", a=(4, 3), b=(5, 4)),
    case('y = Einsum<equation="...ij,...kj->...ik">(a, b) y2 = Einsum<equation="bij->i">(a)', a=(2, 3, 4), b=(1, 5, 4)),
    *(
        case(f"y = {op}<{settings}>(x, w)", constants={"w": normal(4, 2 if halved else 4, 3, 2)}, x=IMAGE)
        for op in ("Conv", "ConvTranspose")
        for settings, halved in (
            ("pads=[1,0,2,1], dilations=[2,1]", False),
            ("strides=[3,2], pads=[0,1,1,0], group=2", True),
            ('strides=[2,1], auto_pad="SAME_UPPER"', False),
            ('auto_pad="SAME_LOWER"', False),
        )
    ),
    case("y = ConvTranspose<strides=[3], output_padding=[2]>(x, w)", constants={"w": normal(3, 2, 4)}, x=(2, 3, 5)),
    case("y = Attention<is_causal=1>(q, k, v, m)", 23, q=(2, 4, 3, 8), k=(2, 2, 3, 8), v=(2, 2, 3, 6), m=(3, 3)),
    case(
        "y = Attention<q_num_heads=4, kv_num_heads=2, scale=0.3>(q, k, v)", 23, q=(2, 3, 16), k=(2, 5, 8), v=(2, 5, 8)
    ),
    case("y = RotaryEmbedding(x, c, s)", 23, {"c": normal(2, 3, 4), "s": inside(2, 3, 4)}, x=(2, 2, 3, 8)),
    *(
        case(f"y = Reduce{kind}<keepdims=0>(x, a)", constants={"a": [-1]}, x=apart(2, 3, 2) / 2 + 1.5)
        for kind in REDUCTIONS.split()
    ),
    case("y = ReduceMean<axes=[0,2]>(x) y2 = ReduceMean(x)", 13, x=IMAGE),
    case("y = CumSum<exclusive=1>(x, a) y2 = CumSum<reverse=1>(x, a)", constants={"a": 1}, x=(3, 5)),
    *(case(f"y = {op}<axis=1>(x) # {n}", n, x=(2, 3, 4)) for op in ("Softmax", "LogSoftmax") for n in (11, 13)),
    case("y = BatchNormalization(x, s, b, b, s)", constants=SCALES, x=IMAGE),
    case(
        "y = InstanceNormalization(x, s, b) y2 = GroupNormalization<num_groups=2>(x, s, b)", constants=SCALES, x=IMAGE
    ),
    case("y = LayerNormalization<axis=1>(x, s, b)", x=(2, 3, 4), s=(3, 4), b=(3, 4)),
    case("y = RMSNormalization(x, s)", 23, x=(2, 3, 4), s=(4,)),
    case("y = SimplifiedLayerNormalization(x, s)", 14, x=(2, 3, 4), s=(4,)),
    *(
        case(f"y, m, v, y2 = com.microsoft.{op}(x, z, s, b)", constants=SCALES, x=(2, 3, 4), z=(2, 3, 4))
        for op in ("SkipLayerNormalization", "SkipSimplifiedLayerNormalization")
    ),
    case("y = LpNormalization(x) y2 = LpNormalization<p=1, axis=0>(x)", x=apart(3, 5)),
    *(
        case(f'y = Resize<mode="{mode}">(x, , s)', constants={"s": [1, 1, 2.5, 0.7]}, x=IMAGE)
        for mode in ("nearest", "linear")
    ),
    case("y = Upsample(x, s)", 9, {"s": [1.0, 1, 2, 3]}, x=IMAGE),
    *(
        case(f"y = GridSample<{settings}>(x, g)", x=IMAGE, g=inside(2, 2, 3, 2, low=-1.2, high=1.2))
        for settings in ("align_corners=1", 'padding_mode="border"')
    ),
    case("y = STFT(x, n, w)", constants={"n": 3, "w": inside(8)}, x=(2, 30, 1)),
    case(
        'y, y2, y3 = LSTM<hidden_size=3, direction="bidirectional">(x, w, r, b, , h, c)',
        constants=LSTM,
        x=(5, 2, 4),
        h=(2, 2, 3),
        c=(2, 2, 3),
    ),
    case(
        "y = If(c) <then_branch = a () => (float[3,5] t) { s = Sin(x) t = Mul(s, x) }, "
        "else_branch = b () => (float[3,5] e) { e = Neg(x) }>",
        constants={"c": True},
        x=(3, 5),
    ),
]


def model_of(body, opset, constants, variables):
    inputs = ", ".join(f"float{list(each.shape) if each.ndim else ''} {name}" for name, each in variables.items())
    model = parse(f"g ({inputs}) => (y) {{ {body} \n}}", opset=opset, imports='"com.microsoft" : 1', **constants)
    others = (name for node in model.graph.node for name in node.output if name in ("y2", "y3"))
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in others)
    return prepare(model).model


def recorded(model, feeds):
    tape = Tape(model.graph, NodeRunner(model), feeds)
    list(tape.record())
    return tape


@pytest.mark.parametrize(("body", "opset", "constants", "variables"), CASES)
def test_a_rule_agrees_with_finite_differences(body, opset, constants, variables):
    model = model_of(body, opset, constants, variables)
    seeds = Seeds(dict.fromkeys(model.graph.outputs, 1.0))
    backward = Backward(recorded(model, variables), seeds, 1, lambda value: value.is_initializer())
    gradients = dict.fromkeys(variables, 0)
    for visit in backward:
        for index, [gradient] in visit.of_inputs.items():
            if (name := visit.values[index].name) in variables:
                assert gradient.shape == variables[name].shape
                gradients[name] = gradients[name] + gradient
    assert not backward.blind

    def seeded(feeds):
        outputs = recorded(model, feeds).alive
        return sum(np.sum(outputs[value] * seed, dtype=np.float64) for value, [seed] in backward.of_outputs.items())

    for name, array in variables.items():
        for draw in range(2):
            step = np.asarray(normal(*array.shape, seed=100 + draw, scale=2e-3))
            above, below = (seeded(variables | {name: np.asarray(array + sign * step)}) for sign in (1, -1))
            terms = gradients[name] * step
            assert np.abs(terms).max() > 0
            assert abs(terms.sum() - (above - below) / 2) < 0.01 * np.linalg.norm(terms) + 2e-7, name


def test_every_rule_is_checked():
    checked = {op_of(node) for each in CASES for node in all_nodes(model_of(*each.values).graph)}
    assert RULES.keys() - checked == set()
