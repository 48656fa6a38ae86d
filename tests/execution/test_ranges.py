"""Calibration, and the rescaling that it leads to."""

import numpy as np
import pytest

import onnx_amp
from tests.conversion import converted, drift, kept, low, run
from tests.graphs import normal, parse, weight

PRODUCTS = {
    "MatMul(x, w)": ("4,16", "4,16", weight(16, 16)),
    "Gemm<alpha=0.5, transB=1>(x, w, bias)": ("4,16", "4,16", weight(16, 16)),
    'Einsum<equation="ij,jk->ik">(x, w)': ("4,16", "4,16", weight(16, 16)),
    "Conv(x, w, bias)": ("1,16,2,2", "1,16,2,2", weight(16, 16)[..., None, None]),
    "ConvTranspose(x, w, bias)": ("1,16,2,2", "1,16,2,2", weight(16, 16)[..., None, None]),
}


@pytest.mark.parametrize(("x_scale", "w_scale"), [(300, 512), (1e6, 1), (1e-7, 1), (1, 2**20), (1e-3, 2**-12)])
@pytest.mark.parametrize("product", PRODUCTS)
def test_a_product_is_rescaled_and_stays_exact_in_fp32(product, x_scale, w_scale):
    x_shape, y_shape, w = PRODUCTS[product]
    bias = np.round(normal(16) * 4) * 2.0 ** round(np.log2(x_scale * w_scale / 4))
    w = np.round(w * 64) / 64 * w_scale  # few digits, so that narrowing the weights changes nothing
    model = parse(f"g (float[{x_shape}] x) => (float[{y_shape}] y) {{ y = {product} }}", w=w, bias=bias)
    feeds = {"x": normal(*map(int, x_shape.split(",")), scale=x_scale)}
    result = converted(model, feeds, data=feeds, within=1e-3)
    assert result.plan.nodes["y"].shifts
    assert (result.report.summary.mac_share, result.report.search) == (1, None)
    widened = onnx_amp.convert(result.model, precision="fp32").model
    np.testing.assert_array_equal(run(widened, feeds)["y"], run(model, feeds)["y"])


def test_a_stream_that_needs_the_range_stays_fp32_while_every_layer_is_low():
    model = parse(
        """g (float[4,16] x) => (float[4,16] y) { update = MatMul(x, w) stream = Add(x, update) moved = Neg(stream)
            normed = LayerNormalization(moved, gain) y = MatMul(normed, v) }""",
        w=weight(16, 16) * 500,
        v=weight(16, 16),
        gain=np.ones(16),
    )
    feeds = {"x": normal(4, 16, scale=300)}
    assert not onnx_amp.validate(model, converted(model).model, feeds).passed
    result = converted(model, feeds, data=feeds)
    assert (low(result), kept(result)) == ({"update", "y"}, {"stream", "moved", "normed"})
    assert onnx_amp.convert(model, plan=result.plan).model == result.model


@pytest.mark.parametrize("steps", [0, 3])
def test_ranges_inside_a_branch_inside_a_loop(steps):
    model = parse(
        """g (float[4,16] x, int64 steps, bool c) => (float[4,16] y) {
            y = Loop(steps, , x) <body = b (int64 i, bool go, float[4,16] s) => (bool again, float[4,16] next) {
                again = Identity(go)
                next = If(c) <then_branch = t () => (float[4,16] a) { a = MatMul(s, w) },
                              else_branch = e () => (float[4,16] b) { b = MatMul(s, w) }> }> }""",
        w=weight(16, 16) * 100,
    )
    feeds = {"x": normal(4, 16), "steps": np.array(steps), "c": np.array(False)}
    plan = converted(model, feeds, data=feeds).plan
    assert bool(plan.nodes["b"].shifts) is (steps > 0)


def test_the_largest_of_all_samples_counts_and_empty_ones_do_no_harm():
    model = parse("g (float[N,16] x) => (float[N,16] y) { y = MatMul(x, w) }", w=weight(16, 16))
    samples = [{"x": normal(0, 16)}, {"x": normal(3, 16, scale=1e5)}, {"x": normal(5, 16, scale=1e3)}]
    result = converted(model, samples[1], data=samples)
    assert {peak.tensor: peak.peak for peak in result.report.peaks}["x"] == np.abs(samples[1]["x"]).max()


def test_a_mask_stays_protected_when_no_sample_has_padding():
    model = parse(
        """g (float[4,16] x, float[4,16] hidden) => (float[4,16] y) { h = MatMul(x, w) penalty = Mul(hidden, fill)
            masked = Add(h, penalty) p = Softmax(masked) y = MatMul(p, w) }""",
        w=weight(16, 16),
        fill=-1e9,
    )
    unpadded = {"x": normal(4, 16), "hidden": np.zeros((4, 16), np.float32)}
    padded = {**unpadded, "hidden": np.triu(np.ones((4, 16), np.float32))}
    assert drift(run(converted(model, data=unpadded).model, padded)["y"], run(model, padded)["y"]) < 2e-3
