"""The emulator rounds what a 16-bit operator stores inside itself, or the planner keeps that operator in FP32."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import onnx_amp
from onnx_amp.graph.prepare import prepare
from onnx_amp.rewrite.expansion import expanded
from onnx_amp.rewrite.widen import widened_copy
from onnx_amp.runtimes.cpu import CpuRunner
from tests.conversion import drift, kept, run
from tests.graphs import normal, parse, weight, with_names

HALF = np.float16


def in_fp32(model, feeds):
    with CpuRunner(widened_copy(model)) as runner:
        return runner.infer(feeds)


def added_one_by_one(terms):
    totals = [HALF(0)]
    for term in terms:
        totals.append(HALF(totals[-1] + term))
    return np.array(totals[1:], np.float64)


RUNNING_SUMS = {
    "ScatterElements": ('y = ScatterElements<reduction="add">(zero, places, x)', lambda n: np.zeros((n, 8), np.int64)),
    "ScatterND": ('y = ScatterND<reduction="add">(zero, places, x)', lambda n: np.zeros((n, 1), np.int64)),
    "CumSum": ("c = CumSum(x, places) y = Gather(c, last)", lambda n: np.array(0)),
}


@pytest.mark.parametrize("op", RUNNING_SUMS)
@pytest.mark.parametrize(("terms", "mean"), [(4, 1), (300, 0), (300, 1), (6000, 1)])
def test_a_running_sum_drifts_about_as_one_that_is_rounded_at_every_term(op, terms, mean):
    nodes, places = RUNNING_SUMS[op]
    text = f"g (float16[N,8] x) => (float16[1,8] y) {{ {nodes} }}"
    model = parse(text, zero=np.zeros((1, 8), HALF), places=places(terms), last=[-1])
    x = (normal(terms, 8) / 2 + mean).astype(HALF)
    exact = x.sum(0, np.float64, keepdims=True)
    real = drift(np.stack([added_one_by_one(column)[-1:] for column in x.T], 1), exact)
    assert real / 3 < drift(run(model, {"x": x})["y"], exact) < 4 * real


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_what_adds_to_a_total_or_cannot_be_measured_stays_fp32(level):
    text = """g (float[8,16] x, int64[8,1] to) => (float[8,16] y) { a = MatMul(x, w)
        adding = ScatterND<reduction="add">(a, to, a) b = MatMul(adding, w) writing = ScatterND(b, to, b)
        three = Einsum<equation="ij,jk,kl->il">(writing, w, w) y = MatMul(three, w) }"""
    assert kept(onnx_amp.convert(with_names(parse(text, w=weight(16, 16))), level=level)) == {"adding", "three"}


def test_what_cannot_be_measured_is_named_if_it_is_16_bit():
    text = 'g (float[8,16] x) => (float[8,16] y) { y = Einsum<equation="ij,jk,kl->il">(x, w, w) }'
    model = parse(text, w=weight(16, 16))
    report = onnx_amp.convert(model, data={"x": normal(8, 16)}, lower_ops="Einsum").report
    assert any("inside Einsum in FP32" in warning for warning in report.warnings)


def attention(offset):
    text = """g (float[1,2,8,16] x) => (float[1,2,8,16] y) {
        h = MatMul(x, w) q = Add(h, offset) a = Attention<is_causal=1>(q, q, x) y = MatMul(a, w) }"""
    first = np.eye(16, dtype=np.float32)[0]
    return with_names(parse(text, opset=23, ir_version=11, w=weight(16, 16) * (1 - first), offset=offset * first))


@pytest.mark.parametrize(
    ("offset", "is_kept"), [(0, False), (100, True), (600, True)], ids=["fit", "coarse", "overflow"]
)
def test_attention_stays_fp32_if_its_scores_need_it(offset, is_kept):
    model, data = attention(offset), [{"x": normal(1, 2, 8, 16, seed=seed)} for seed in range(8)]
    result = onnx_amp.convert(model, data=data, target="onnxruntime")
    assert ("a" in kept(result)) == is_kept
    expected, actual = (ReferenceEvaluator(each).run(None, data[0])[0] for each in (model, result.model))
    assert drift(actual, expected) < 1e-2


@pytest.mark.parametrize(
    "nodes",
    [
        "y = ReduceL2(x)",
        "y = RMSNormalization<stash_type=10>(x, gain)",
    ],
)
def test_squares_overflow_inside_an_operator_that_stores_them_in_16_bits(nodes):
    model = parse(
        f"g (float16[4,8] x) => (float16[?,?] y) {{ {nodes} }}", opset=23, ir_version=11, gain=np.ones(8, HALF)
    )
    small, large = ({"x": normal(4, 8, scale=scale).astype(HALF)} for scale in (1, 400))
    assert onnx_amp.validate(model, model, [small], runtime="emulated").passed
    assert not onnx_amp.validate(model, model, [large], runtime="emulated").passed


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(("op", "gates"), [("RNN", 1), ("GRU", 3), ("LSTM", 4)])
@pytest.mark.parametrize("has_start", [False, True])
def test_a_recurrent_layer_computes_the_same_a_step_at_a_time(op, gates, direction, has_start):
    ways, states = 1 + (direction == "bidirectional"), ["h", "c"][: 1 + (op == "LSTM")]
    outputs = ", ".join(f"float16[{ways},3,4] {state}" for state in states)
    starts = ', "", ' + ", ".join(["start"] * len(states)) if has_start else ""
    text = f"""g (float16[5,3,6] x) => (float16[5,{ways},3,4] y, {outputs}) {{
        y, {", ".join(states)} = {op}<hidden_size=4, direction="{direction}">(x, w, r, b{starts}) }}"""
    shapes = {"w": (ways, 4 * gates, 6), "r": (ways, 4 * gates, 4), "b": (ways, 8 * gates), "start": (ways, 3, 4)}
    model = parse(text, **{name: normal(*shape, scale=0.5).astype(HALF) for name, shape in shapes.items()})
    feeds = {"x": normal(5, 3, 6).astype(HALF)}
    assert "Scan" in [node.op_type for node in expanded(prepare(model).model).graph]
    expected, actual = in_fp32(model, feeds), run(model, feeds)
    assert all(drift(actual[name], expected[name]) < 2e-3 for name in expected)


def test_an_lstm_that_counts_loses_its_small_steps():
    """Its gates are open, so its cell adds up 0.01 at each of 4,000 steps. In FP16 that stops at 32."""
    text = 'g (float16[T,1,1] x) => (float16[1,1,1] c) { "", "", c = LSTM<hidden_size=1>(x, w, r, b) }'
    bias = np.array([[20, 20, 20, 0.01, 0, 0, 0, 0]], HALF)
    model = parse(text, w=np.zeros((1, 4, 1), HALF), r=np.zeros((1, 4, 1), HALF), b=bias)
    feeds = {"x": np.zeros((4000, 1, 1), HALF)}
    assert (in_fp32(model, feeds)["c"].item(), run(model, feeds)["c"].item()) == (pytest.approx(40, rel=1e-2), 32)
