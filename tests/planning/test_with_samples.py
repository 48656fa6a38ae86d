"""Samples overrule the planner's guesses where they ran, and nowhere else."""

import numpy as np
import pytest

import onnx_amp
from tests.conversion import drift, kept, low, run
from tests.graphs import normal, parse, weight, with_names


@pytest.mark.parametrize(
    "scaler",
    [
        "c = Sub(x, mean) s = Div(c, deviation)",
        "r = Reciprocal(deviation) c = Sub(x, mean) s = Mul(c, r)",
        "gap = IsNaN(x) f = Where(gap, mean, x) c = Sub(f, mean) s = Div(c, deviation)",
        "m = Min(x, most) c = Sub(m, mean) s = Div(c, deviation)",
    ],
)
def test_layers_after_a_scaler_go_low_if_the_samples_show_ordinary_values(scaler):
    text = f"g (float[batch,4] x) => (float[batch,4] y) {{ {scaler} h = MatMul(s, a) g = Relu(h) y = MatMul(g, b) }}"
    mean, deviation = np.float32([8e5, 3e4, 1, 0.5]), np.float32([2e5, 9e3, 0.01, 0.2])
    weights = {"mean": mean, "deviation": deviation, "most": mean * 9, "a": weight(4, 64), "b": weight(64, 4)}
    model = parse(text, **{name: each for name, each in weights.items() if name in text})
    assert onnx_amp.convert(model, data={"x": mean + deviation * normal(64, 4)}).report.summary.mac_share == 1


@pytest.mark.parametrize(
    "masking", ["on = Cast<to=9>(mask) m = Where(on, h, fill)", "off = Sub(one, mask) f = Mul(off, fill) m = Add(h, f)"]
)
def test_a_mask_that_no_sample_sets_is_still_allowed_for(masking):
    text = f"""g (float[batch,16] x, float[batch,16] mask) => (float[batch,16] y) {{
        h = MatMul(x, w) {masking} t = Add(m, h) r = Relu(t) y = MatMul(r, w) }}"""
    model = with_names(parse(text, w=weight(16, 16), fill=-1e9, one=1.0))
    assert "t" in kept(onnx_amp.convert(model, data={"x": normal(8, 16), "mask": np.ones((8, 16))}))


GRAM = "k = MatMul(x, w) p = Relu(k) t = Transpose(p) g = MatMul(t, p) mean = Div(g, n) out = MatMul(x, mean)"
SQUARE = "k = MatMul(x, w) p = Mul(k, k) g = MatMul(p, w) out = Tanh(g)"


def in_a_branch(nodes):
    return f"""g (float[N,16] x, int64 steps) => (float[N,16] y) {{ on = Cast<to=9>(steps) y = If(on)<
        then_branch = a () => (float[N,16] out) {{ {nodes} }},
        else_branch = b () => (float[N,16] other) {{ other = MatMul(x, w) }}> }}"""


def in_a_loop(nodes):
    return f"""g (float[N,16] x, int64 steps) => (float[N,16] y) {{ first = MatMul(x, w)
        y = Loop(steps, "", first)<body = b (int64 i, bool c, float[N,16] s) => (bool d, float[N,16] out) {{
            d = Identity(c) {nodes} }}> }}"""


@pytest.mark.parametrize("around", [in_a_branch, in_a_loop])
@pytest.mark.parametrize(("nodes", "scale"), [(GRAM, 4), (SQUARE, 1000)], ids=["a long sum", "a square"])
def test_what_no_sample_runs_is_at_least_as_careful_as_with_no_samples(around, nodes, scale):
    model = with_names(parse(around(nodes), w=abs(weight(16, 16)), n=16384.0))
    samples = [{"x": normal(8, 16, seed=seed, scale=scale), "steps": np.array(0)} for seed in range(8)]
    result = onnx_amp.convert(model, data=samples)
    assert low(result) & {"k", "p", "t", "g", "mean", "out"} <= low(onnx_amp.convert(model))
    assert any("No sample ran" in warning for warning in result.report.warnings)
    feeds = {"x": normal(16384, 16, scale=scale), "steps": np.array(1)}
    assert drift(run(result.model, feeds)["y"], run(model, feeds)["y"]) < 1e-2


@pytest.mark.parametrize("has_samples", [False, True])
@pytest.mark.parametrize(
    ("update", "protected"),
    [
        ("old = Mul(b, decay) new = Mul(u, rate) d = Add(old, new)", {"old", "new", "d"}),
        ("gap = Sub(u, b) step = Mul(gap, rate) d = Add(b, step)", {"gap", "step", "d"}),
        ("z = Sigmoid(u) old = Mul(z, b) d = Add(old, u)", {"z", "old", "d"}),
        ("m = MatMul(b, w) s = Add(m, u) d = Tanh(s)", set()),
    ],
    ids=["a decay", "a running mean", "a gate", "made anew"],
)
def test_a_state_is_found_by_its_structure(update, protected, has_samples):
    text = f"""g (float[1,16] a, float[1,16] b) => (float[1,16] c, float[1,16] d) {{
        u = MatMul(a, w) {update} c = MatMul(d, w) }}"""
    model = with_names(parse(text, w=weight(16, 16), decay=0.9995, rate=0.0005))
    samples = [{"a": normal(1, 16, seed=seed), "b": normal(1, 16, seed=seed + 8)} for seed in range(8)]
    result = onnx_amp.convert(model, data=samples if has_samples else None)
    assert kept(result) == protected
    assert any("--state d=b" in warning for warning in result.report.warnings) == bool(has_samples and protected)
