"""A verdict does not change when only the form of the samples or of the model does."""

from dataclasses import dataclass, replace

import numpy as np
import pytest

import onnx_amp
from tests.conversion import unscaled
from tests.graphs import normal, parse, weight

WIDTH = 16
SEEDS = range(3)


@dataclass(frozen=True)
class Case:
    """A regressor with four outputs of unlike sizes, which standardises its input and ignores its last column."""

    x: np.ndarray
    shift: np.ndarray = 0.0
    scale: np.ndarray = 1.0
    names: tuple = ("x", "y")

    def model(self, gains, offsets):
        x, y = self.names
        text = f"""g (float[batch,{WIDTH + 1}] {x}) => (float[batch,4] {y}) {{
            centred = Sub({x}, shift) standard = Div(centred, scale) used = Gather<axis=1>(standard, columns)
            a = MatMul(used, A) h = Relu(a) {y} = Gemm(h, B, bias) }}"""
        shift, scale = (np.broadcast_to(each, WIDTH + 1).astype(np.float32) for each in (self.shift, self.scale))
        weights = {"A": weight(WIDTH, 32), "B": weight(32, 4) * np.float32(gains), "bias": np.float32(offsets)}
        return parse(text, shift=shift, scale=scale, columns=np.arange(WIDTH), **weights)

    def verdict(self, fault):
        reference, candidate = (self.model(*each) for each in FAULTS[fault])
        mixed = unscaled(candidate, lower_ops="Gemm,MatMul")
        data = {self.names[0]: (self.x * self.scale + self.shift).astype(np.float32)}
        return onnx_amp.validate(reference, mixed, data, runtime="emulated")


PLAIN = [50, 50, 50, 1], [0, 0, 0, 0]
FAULTS = {
    "none": (PLAIN, PLAIN),
    "a small channel is negated": (([1000, 1000, 1000, 1], PLAIN[1]), ([1000, 1000, 1000, -1], PLAIN[1])),
    "an offset swallows a channel": [([20, 20, 20, 0.2], [15, 60, 5, 1013])] * 2,
    "offsets swallow every channel": [([0.2] * 4, [1000, 1010, 1020, 1013])] * 2,
    "an offset looks like a mask": [([1, 1, 1, 0.2], [0, 0, 0, -1013])] * 2,
}


def shifted_and_scaled(case, random):
    """Every column has an offset far above its spread."""
    scale = 10 ** random.uniform(-2, 2, WIDTH + 1)
    return replace(case, scale=scale, shift=scale * random.uniform(100, 1000, WIDTH + 1))


def one_large_column(case, random):
    return replace(case, shift=1e5 * np.eye(WIDTH + 1)[random.integers(WIDTH)])


def with_ignored_nans(case, random):
    x = case.x.copy()
    x[[0, *random.integers(len(x), size=8)], -1] = np.nan
    return replace(case, x=x)


def reordered(case, random):
    return replace(case, x=random.permutation(case.x))


def repeated(case, random):
    return replace(case, x=np.concatenate([case.x[random.integers(3, size=200)], case.x]))


def renamed(case, random):
    inputs, outputs = ("mask", "position_ids", "masked_image"), ("logits", "embedding", "hidden_mask")
    return replace(case, names=(random.choice(inputs), random.choice(outputs)))


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize(
    "change", [shifted_and_scaled, one_large_column, with_ignored_nans, reordered, repeated, renamed]
)
def test_the_verdict_follows_the_fault_alone(change, fault):
    for seed in SEEDS:
        report = change(Case(normal(24, WIDTH + 1, seed=seed)), np.random.default_rng(seed)).verdict(fault)
        assert report.passed == (fault == "none"), (seed, report.checks_that("failed"))
        assert report.validation.items == 24


@pytest.mark.parametrize("change", [with_ignored_nans, reordered, repeated, renamed])
def test_the_figures_stay_too(change):
    case = Case(normal(24, WIDTH + 1))
    before, after = (each.verdict("none").validation for each in (case, change(case, np.random.default_rng(0))))
    assert after.drift == pytest.approx(before.drift, rel=1e-6)
    assert after.excess_on_samples == pytest.approx(before.excess_on_samples, rel=1e-6)
    assert [(each.name, each.drift) for each in after.stress] == [(each.name, each.drift) for each in before.stress]


@pytest.mark.parametrize("name", ["logits", "embedding", "y"])
def test_a_clear_flip_fails_under_any_name(name):
    """One row in many changes its choice, by too little to show in any drift."""
    text = f"g (float[batch,64] x) => (float[batch,64] {name}) {{ {name} = Add(x, nudge) }}"
    x = normal(32, 64)
    x[:, :2] = -1
    x[5, :2] = 3.2, 3
    report = onnx_amp.validate(parse(text, nudge=np.zeros(64)), parse(text, nudge=np.eye(64)[1] / 4), {"x": x})
    assert f"clear-flips of {name}" in [check.name for check in report.checks_that("failed")]


@pytest.mark.parametrize("name", ["attention_mask", "flag"])
def test_positions_are_padding_only_if_they_hold_filler(name):
    """The candidate negates a small channel wherever the second input is 0."""
    text = f"""g (float[batch,12,8] x, float[batch,12] {name}) => (float[batch,12,8] y) {{
        on = Unsqueeze({name}, last) off = Sub(one, on) change = Mul(off, fault)
        gain = Add(sizes, change) y = Mul(x, gain) }}"""
    sizes = np.float32([*[1000] * 7, 1])
    reference, candidate = (parse(text, last=[2], one=1.0, sizes=sizes, fault=each * np.eye(8)[7]) for each in (0, -2))
    x, real = normal(16, 12, 8), np.tile(np.arange(12) < 6, (16, 1))
    padded = np.where(real[..., None], x, np.float32(1))
    assert not onnx_amp.validate(reference, candidate, {"x": x, name: real.astype("f")}).passed
    assert onnx_amp.validate(reference, candidate, {"x": padded, name: real.astype("f")}).passed


def test_a_small_channel_among_hundreds_may_not_be_negated():
    text = "g (float[batch,16] x) => (float[batch,300] y) { y = MatMul(x, w) }"
    w = weight(16, 300) * np.float32([0.01, *[1] * 299])
    report = onnx_amp.validate(parse(text, w=w), parse(text, w=w * np.float32([-1, *[1] * 299])), {"x": normal(32, 16)})
    assert "channel 0 of y" in report.checks_that("failed")[0].detail


def test_rows_that_the_model_has_no_answer_for_are_not_counted():
    x = normal(32, 16)
    x[4:, 3] = np.nan
    model = parse("g (float[batch,16] x) => (float[batch,16] y) { y = MatMul(x, w) }", w=weight(16, 16))
    report = onnx_amp.convert(model, data={"x": x}).report
    assert report.validation.items == 4
    assert any("only NaN for 28 samples" in warning for warning in report.warnings)
    assert any("thin: 4 samples" in warning for warning in report.warnings)
