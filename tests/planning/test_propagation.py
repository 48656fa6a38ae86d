import numpy as np
import pytest

from tests.conversion import casts, converted, kept, low, stored_types
from tests.graphs import normal, parse, weight

X = {"x": normal(4, 16)}


def chain(body, **weights):
    text = f"g (float[4,16] x) => (float[4,16] y) {{ {body} }}"
    return parse(text, w1=weight(16, 16), w2=weight(16, 16, seed=2), **weights)


LAYERS = """
    before = Tanh(x) allow1 = MatMul(before, w1) follow1 = Sigmoid(allow1) deny1 = Softmax(follow1)
    follow2 = Tanh(deny1) allow2 = MatMul(follow2, w2) exact1 = Relu(allow2) y = Tanh(exact1)
"""


@pytest.mark.parametrize(
    ("level", "expected"),
    [
        ("OD", {"allow1", "allow2"}),
        ("O1", {"allow1", "follow1", "follow2", "allow2", "exact1"}),
        ("O2", {"before", "allow1", "follow1", "deny1", "follow2", "allow2", "exact1", "y"}),
    ],
)
def test_levels(level, expected):
    result = converted(chain(LAYERS), X, level=level)
    assert low(result) == expected
    assert all(decision.reason for decision in result.plan.nodes.values())
    assert stored_types(result.model) == {"w1": "float16", "w2": "float16"}


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_batchnorm_and_its_statistics_stay_fp32(level):
    model = parse(
        """g (float[2,4,6,6] x) => (float[2,4,6,6] y) {
            allow1 = Conv(x, k) deny1 = BatchNormalization(allow1, s, b, m, v) follow1 = Relu(deny1)
            y = Conv(follow1, k) }""",
        k=normal(4, 4, 1, 1),
        s=np.ones(4),
        b=np.zeros(4),
        m=np.zeros(4),
        v=[1e-10, 1, 1, 4e6],
    )
    result = converted(model, {"x": normal(2, 4, 6, 6)}, level=level)
    assert kept(result) == {"deny1"}
    assert stored_types(result.model) == {"k": "float16", **dict.fromkeys("sbmv", "float32")}


def test_a_wide_result_stays_fp32_until_it_is_bounded():
    model = chain(
        """allow1 = MatMul(x, w1) big = Mul(allow1, c) deny1 = Exp(big) spread = Add(deny1, c)
        bounds = Tanh(spread) follow1 = Mul(bounds, allow1) y = MatMul(follow1, w2)""",
        c=8.0,
    )
    assert kept(converted(model, X)) == {"deny1", "spread", "bounds"}


def test_a_lone_node_between_fp32_nodes_is_not_worth_two_casts():
    model = chain("allow1 = MatMul(x, w1) a = Softmax(allow1) lone = Tanh(a) b = Softmax(lone) y = MatMul(b, w2)")
    assert kept(converted(model, X)) == {"a", "lone", "b"}


def test_a_residual_stream_stays_fp32():
    model = chain(
        """n1 = LayerNormalization(x, s) allow1 = MatMul(n1, w1) bias = Add(allow1, s) stream1 = Add(x, bias)
        n2 = LayerNormalization(stream1, s) allow2 = MatMul(n2, w2) stream2 = Add(stream1, allow2)
        n3 = LayerNormalization(stream2, s) y = MatMul(n3, w1)""",
        s=np.ones(16),
    )
    assert low(converted(model, X)) == {"allow1", "bias", "allow2", "y"}


def test_a_stream_that_runs_through_a_decomposed_norm_is_not_rounded_there():
    model = chain(
        """h = MatMul(x, w1) norm = ReduceL2(h) unit = Div(h, norm) gain = Mul(unit, s) bias = Add(gain, s)
        allow1 = MatMul(bias, w2) stream = Add(bias, allow1) n = LayerNormalization(stream, s) y = MatMul(n, w1)""",
        s=np.ones(16),
    )
    assert low(converted(model, X)) == {"h", "allow1", "y"}


def test_a_gated_gelu_stays_fp32_from_end_to_end():
    model = chain(
        """h = MatMul(x, w1) gate = MatMul(x, w2) half = Mul(h, c) cube = Pow(h, three) inner = Add(h, cube)
        t = Tanh(inner) shifted = Add(t, c) gelu = Mul(half, shifted) gated = Mul(gelu, gate) y = MatMul(gated, w1)""",
        c=0.5,
        three=3.0,
    )
    assert low(converted(model, X)) == {"h", "gate", "y"}


def test_one_cast_serves_every_reader():
    result = converted(chain("a = MatMul(x, w1) b = MatMul(x, w2) c = Add(a, b) y = MatMul(c, w1)"), X)
    assert [node.input[0] for node in casts(result.model)] == ["x", "y_fp16"]


def test_an_embedding_table_goes_low():
    model = parse(
        "g (int64[4] ids) => (float[4,16] y) { rows = Gather(table, ids) n = Softmax(rows) y = MatMul(n, w) }",
        table=normal(100, 16),
        w=weight(16, 16),
    )
    assert stored_types(converted(model, {"ids": np.arange(4)}).model)["table"] == "float16"


@pytest.mark.parametrize(("target", "is_low"), [("tensorrt", False), ("onnxruntime", True)])
def test_the_target_limits_what_onnx_allows(target, is_low):
    model = chain("a = MatMul(x, w1) celu = Celu(a) y = MatMul(celu, w2)")
    model.opset_import[0].version, model.ir_version = 28, 13
    assert ("celu" in low(converted(model, target=target))) is is_low
