"""The emulator against real FP16 kernels, which a software driver runs."""

import os

import numpy as np
import pytest

from benchmarks.emulator import answers
from benchmarks.webgpu import PREFIX
from tests.graphs import normal, parse, weight
from tests.programs import lacking

pytestmark = pytest.mark.slow

ALL = {"lower_nodes": "*"}
X = {"x": normal(32, 256)}
W = {"w": weight(256, 256), "v": weight(256, 256, 2), "b": normal(256)}
LARGE = np.linspace(-400, 400, 8192, dtype=np.float32).reshape(32, 256)


def rows(text, **weights):
    used = {name: each for name, each in (W | weights).items() if f" {name})" in text or f" {name}," in text}
    return parse(f"g (float[32,256] x) => (float[32,n] y) {{ {text} }}", **used)


DRIFTING = {
    "perceptron": (rows("h = Gemm(x, w, b) a = Relu(h) y = MatMul(a, v)"), X, {}),
    "gate": (rows("h = MatMul(x, w) s = Sigmoid(h) a = Mul(h, s) t = Tanh(a) y = MatMul(t, v)"), X, {}),
    "attention": (
        rows(
            "q = MatMul(x, w) k = Transpose(x) s = MatMul(q, k) d = Div(s, c) p = Softmax(d) y = MatMul(p, x)", c=16.0
        ),
        X,
        {},
    ),
    "norm": (rows("h = MatMul(x, w) r = Add(h, x) n = LayerNormalization(r, b) y = MatMul(n, v)"), X, {}),
    "convolutions": (
        parse(
            """g (float[1,16,16,16] x) => (float[1,16,5,5] y) {
                c = Conv(x, k) r = Relu(c) p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(r) y = Conv(p, k) }""",
            k=normal(16, 16, 3, 3, scale=0.1),
        ),
        {"x": normal(1, 16, 16, 16)},
        {},
    ),
}
OVERFLOWING = {
    "square": (rows("s = Mul(x, x) y = Sqrt(s)"), {"x": LARGE}, ALL),
    "exponential": (rows("e = Exp(x) y = Sqrt(e)"), {"x": LARGE / 25}, ALL),
    "product": (rows("h = MatMul(x, w) y = Add(h, h)"), {"x": X["x"] * 1.5e4}, ALL),
}


@pytest.fixture(scope="module")
def found():
    if PREFIX not in os.environ:
        lacking(f"{PREFIX} is not set")
    cases = DRIFTING | OVERFLOWING
    return dict(zip(cases, answers(list(cases.values())), strict=True))


def test_drift_is_that_of_real_kernels_with_fp32_sums(found):
    for name in DRIFTING:
        each = found[name]
        assert not each.low_on_cpu, name
        assert 1 / 1.5 < each.drift(each.real) / each.drift(each.emulated) < 1.5, name
        assert each.drift(each.emulated) < each.drift(each.emulated_low_sums) < each.drift(each.real_low_sums), name


def test_the_same_elements_overflow(found):
    for name in OVERFLOWING:
        each = found[name]
        assert not each.low_on_cpu, name
        assert np.isfinite(each.truth).all() and not np.isfinite(each.real).all(), name
        assert np.array_equal(np.isfinite(each.real), np.isfinite(each.emulated)), name
