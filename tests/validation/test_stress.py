"""An overflow fails wherever it is, and the verdict covers the largest shapes that are built."""

import numpy as np
import onnx
import pytest

import onnx_amp
from tests.conversion import drift, run, unscaled
from tests.graphs import normal, parse, weight, with_names


def failed(report):
    return [check.name for check in report.checks_that("failed")]


def gated_sum():
    """A long text overflows the gate, which a Sigmoid then hides."""
    text = """g (int64[batch,T] ids) => (float[batch,16] y) { e = Gather(table, ids) s = ReduceSum<keepdims=0>(e, time)
        a = MatMul(s, w) gate = Sigmoid(a) m = ReduceMax<keepdims=0>(e, time) b = MatMul(m, v) y = Mul(gate, b) }"""
    return with_names(parse(text, table=abs(normal(80, 16)), time=[1], w=np.full((16, 16), 20.0), v=weight(16, 16)))


TEXTS = {"ids": np.random.default_rng(0).integers(2, 80, (16, 8))}


def test_an_overflow_that_the_outputs_hide_fails_and_is_repaired():
    model = gated_sum()
    report = onnx_amp.validate(model, unscaled(model), TEXTS, runtime="emulated")
    assert failed(report) == ["stress inputs"]
    assert "'a' reaches" in report.checks_that("failed")[0].detail
    mended = onnx_amp.convert(model, data=TEXTS)
    assert mended.report.summary.mac_share == 1
    assert mended.plan.nodes["a"].shifts


def test_so_does_one_on_the_samples():
    long = {"ids": np.random.default_rng(0).integers(2, 80, (8, 600))}
    assert "overflow on the samples" in failed(onnx_amp.validate(gated_sum(), unscaled(gated_sum()), long))


@pytest.mark.parametrize(("ending", "passes"), [("Softmax", True), ("Sigmoid", False)])
def test_a_mask_that_becomes_minus_infinity_before_a_softmax_is_no_overflow(ending, passes):
    text = f"""g (float[batch,16] x) => (float[batch,16] y) {{
        masked = Add(x, mask) low = Cast<to=TYPE>(masked) p = {ending}(low) y = Cast<to=1>(p) }}"""
    reference, candidate = (parse(text.replace("TYPE", to), mask=-1e9 * np.eye(16)[3]) for to in ("1", "10"))
    assert onnx_amp.validate(reference, candidate, {"x": normal(16, 16)}, runtime="emulated").passed == passes


@pytest.mark.parametrize("hole", [np.nan, np.inf])
def test_stress_inputs_come_from_the_finite_values(hole):
    """The candidate's epsilon vanishes, so it divides zero by zero on silence."""
    text = """g (float[batch,16] x) => (float[batch,16] y) {
        size = Abs(x) known = Less(size, most) filled = Where(known, x, one) a = MatMul(filled, w)
        q = Mul(a, a) m = ReduceMean(q, last) e = Add(m, tiny) s = Sqrt(e) y = Div(a, s) }"""
    model = with_names(parse(text, most=100.0, one=1.0, w=weight(16, 16), last=[1], tiny=1e-12))
    x = normal(16, 16)
    x[:, 3] = np.where(np.arange(16) % 2, x[:, 3], hole)
    careless = onnx_amp.convert(model, level="O2", lower_ops="*").model
    assert "silence" in onnx_amp.validate(model, careless, {"x": x}, runtime="emulated").checks_that("failed")[0].detail


def test_silence_follows_a_shift_that_the_graph_undoes():
    text = """g (float[batch,16] x) => (float[batch,16] y) { c = Sub(x, level) a = MatMul(c, w)
        q = Mul(a, a) m = ReduceMean(q, last) e = Add(m, tiny) s = Sqrt(e) y = Div(a, s) }"""
    model = with_names(parse(text, level=40.0, w=weight(16, 16), last=[1], tiny=1e-12))
    careless = onnx_amp.convert(model, level="O2", lower_nodes="a,q,m,e,s,y").model
    assert failed(onnx_amp.validate(model, careless, {"x": 40 + normal(16, 16)})) == ["stress inputs"]


def test_a_candidate_that_fails_on_a_shape_that_it_declares_fails_the_verdict():
    text = "g (float[batch,T] x) => (float[batch,?] y) { y = Reshape(x, shape) }"
    reference, frozen = (parse(text, shape=shape) for shape in ([0, -1], [0, 64]))
    report = onnx_amp.validate(reference, frozen, {"x": normal(8, 64)}, runtime="emulated")
    assert "the candidate does not" in report.checks_that("failed")[0].detail
    fixed = parse(text.replace("batch,T", "batch,64"), shape=[0, 64])
    assert onnx_amp.validate(reference, fixed, {"x": normal(8, 64)}, runtime="emulated").passed


def pooling(axis=1, signature="float[batch,T,16] x"):
    text = f"""g ({signature}) => (float[?,16] y) {{
        h = MatMul(x, a) r = Relu(h) s = ReduceSum<keepdims=0>(r, axis) y = MatMul(s, b) }}"""
    return with_names(parse(text, a=abs(normal(16, 16)), b=abs(weight(16, 16)), axis=[axis]))


SHORT = {"x": abs(normal(8, 8, 16))}


@pytest.mark.parametrize(
    "shapes",
    [{"max_shapes": "x:4x4096x16"}, {"shapes": "x:1x4096x16"}, {"profiles": ["T=1:8:16", "T=16:64:4096,batch=1:2:4"]}],
    ids=lambda shapes: next(iter(shapes)),
)
def test_the_verdict_covers_the_largest_shapes(shapes):
    model, longest = pooling(), {"x": abs(normal(1, 4096, 16))}
    blind = onnx_amp.convert(model, data=SHORT).model
    assert failed(onnx_amp.validate(model, blind, SHORT, runtime="emulated", **shapes)) == ["stress inputs"]
    result = onnx_amp.convert(model, data=SHORT, **shapes)
    assert result.report.summary.mac_share == 1
    assert result.report.validation.stress[-1].name == "the largest shapes, 1x4096x16"
    assert drift(run(result.model, longest)["y"], run(model, longest)["y"]) < 1e-2


def test_two_profiles_whose_shapes_spell_alike_are_each_held_to_their_own_outputs():
    text = """g (float[batch,A,16] a, float[batch,B,16] b, float[batch,C,16] c) => (float[batch,N,16] y) {
        x = Concat<axis=1>(a, b, c) y = MatMul(x, w) }"""
    model, data = with_names(parse(text, w=weight(16, 16))), {name: normal(8, 4, 16) for name in "abc"}
    profiles = ["A=1:4:8,B=1:4:8,C=1:4:16", "A=1:4:8,B=1:4:16,C=1:4:16"]
    report = onnx_amp.convert(model, data=data, profiles=profiles).report
    assert report.passed
    assert [result.name for result in report.validation.stress[-2:]] == [
        "the largest shapes, 1x8x16, 1x16x16",
        "the largest shapes, 1x8x16, 1x16x16 (2)",
    ]


def test_the_batch_grows_too_if_its_rows_meet():
    data = [{"x": abs(normal(4, 2, 16, seed=seed))} for seed in range(8)]
    report = onnx_amp.convert(pooling(axis=0), data=data, max_shapes="x:4096x2x16").report
    assert report.validation.stress[-1].name == "the largest shapes, 4096x2x16"
    assert len(onnx_amp.convert(pooling(), data=SHORT, max_shapes="x:4096x8x16").report.validation.stress) == 3


def test_an_engine_built_on_the_samples_takes_their_sizes_in_any_combination():
    model = parse("g (float[1,H,W] x) => (float[1,H,W] y) { y = Relu(x) }")
    data = [{"x": normal(1, 4, 50)}, {"x": normal(1, 60, 5)}]
    assert onnx_amp.validate(model, model, data).validation.stress[-1].name == "the largest shapes, 1x60x50"


def test_a_size_that_an_input_sets_is_covered():
    text = """g (float[1,16] x, int64[2] size) => (float[1,16] y) {
        e = Expand(x, size) s = ReduceSum(e, first) y = MatMul(s, w) }"""
    model = with_names(parse(text, first=[0], w=abs(weight(16, 16))))
    data = [{"x": abs(normal(1, 16, seed=seed)), "size": np.array([4, 16])} for seed in range(8)]
    assert onnx_amp.convert(model, data=data, max_shapes="size:60000x16").plan.nodes["y"].shifts


def test_shapes_that_fp32_cannot_run_give_way_to_smaller_ones_or_are_not_run():
    text = """g (float[1,T,16] x) => (float[1,T,16] y) {
        n = Shape<start=1, end=2>(x) p = Slice(places, zero, n) s = Add(x, p) y = MatMul(s, w) }"""
    data = {"x": normal(8, 1, 8, 16)}
    roomy, tight = (parse(text, places=normal(rows, 16), w=weight(16, 16), zero=[0]) for rows in (300, 8))
    report = onnx_amp.convert(roomy, data=data, max_shapes="x:1x1024x16").report
    assert report.validation.stress[-1].name == "the largest shapes that FP32 takes, 1x256x16"
    report = onnx_amp.convert(tight, data=data, max_shapes="x:1x1024x16").report
    assert "largest shapes" in [check.name for check in report.checks_that("not run")]


def test_shapes_past_the_limit_are_refused():
    with pytest.raises(onnx_amp.InputError, match="past the limit"):
        onnx_amp.convert(pooling(), data=SHORT, max_shapes="x:1x100000000x16")


def test_a_stream_is_covered_too():
    text = """g (float[1,T,16] x, float[1,16] state) => (float[1,16] y, float[1,16] next) {
        h = MatMul(x, a) s = ReduceSum<keepdims=0>(h, time) y = MatMul(s, b) next = Tanh(state) }"""
    model = with_names(parse(text, a=abs(normal(16, 16)), b=abs(weight(16, 16)), time=[1]))
    options = {"data": [{"x": abs(normal(1, 8, 16, seed=seed))} for seed in range(8)], "state": "next=state"}
    assert not onnx_amp.convert(model, **options).plan.nodes["y"].shifts
    assert onnx_amp.convert(model, profiles="T=1:8:4096", **options).plan.nodes["y"].shifts


def test_a_run_judges_what_it_builds_for(tmp_path):
    onnx.save(pooling(), tmp_path / "net.onnx")
    (tmp_path / "judge.toml").write_text('stages = ["export", "convert", "validate"]')
    options = {"pipeline": tmp_path / "judge.toml", "out": tmp_path / "out", "cache": False}
    report = onnx_amp.run(tmp_path / "net.onnx", data=SHORT, max_shapes="x:8x4096x16", **options)
    assert report.passed
    assert report.plan.nodes["y"].shifts
