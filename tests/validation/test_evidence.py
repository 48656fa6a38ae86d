"""What a verdict rests on: how arrays are cut, the stress inputs, and what was left untried."""

import numpy as np
import pytest

import onnx_amp
from onnx_amp.graph.interface import input_specs
from onnx_amp.graph.load import load
from onnx_amp.reports.headline import headline
from onnx_amp.samples.sample import Sample
from onnx_amp.samples.stress import StressMaker
from tests.conversion import unscaled
from tests.graphs import normal, parse, weight, with_names


def net(ending="y = Relu(h)", axis="batch", output="float[?,16] y", **constants):
    text = f"g (float[{axis},16] x) => ({output}) {{ h = MatMul(x, w) {ending} }}"
    return with_names(parse(text, w=weight(16, 16), **constants))


@pytest.mark.parametrize("axis", ["batch", "N", "frames"])
@pytest.mark.parametrize(
    ("ending", "output", "runs"),
    [
        ("y = Relu(h)", "float[?,16] y", 5),
        ("y = Transpose(h)", "float[16,?] y", 5),
        ("y = Reshape(h, flat)", "float[?] y", 5),
        ("f = Reshape(h, flat) on = Greater(f, half) y = Compress(f, on)", "float[?] y", 5),
        ("y = Softmax<axis=0>(h)", "float[?,16] y", 1),
        ("y = CumSum(h, zero)", "float[?,16] y", 1),
        ("y = CumSum<reverse=1>(h, zero)", "float[?,16] y", 1),
        ("t = Transpose(h) y = MatMul(t, h)", "float[16,16] y", 1),
        ("y = ReduceMax(h, first)", "float[1,16] y", 1),
        ("y = Gather(h, far)", "float[1,16] y", 1),
        ("n = RandomNormalLike(h) y = Add(h, n)", "float[?,16] y", 1),
    ],
)
def test_an_axis_is_cut_only_where_the_model_keeps_its_rows_apart(axis, ending, output, runs):
    model = net(ending, axis, output, flat=[-1], half=0.5, zero=0, first=[0], far=[30])
    assert onnx_amp.convert(model, data={"x": normal(40, 16)}).report.validation.samples == runs


def test_rows_that_another_input_indexes_stay_together():
    model = parse("g (float[N,3] x, int64[E] edges) => (float[E,3] y) { y = Gather(x, edges) }")
    assert onnx_amp.validate(model, model, {"x": normal(20, 3), "edges": np.arange(10)}).validation.samples == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("axis", "ending", "longest"),
    [("batch", "y = Relu(h)", 8), ("frames", "y = Relu(h)", 40), ("N", "y = Softmax<axis=0>(h)", 40)],
)
def test_an_engine_is_built_for_the_shapes_that_the_model_is_meant_to_get(axis, ending, longest):
    built = onnx_amp.build(net(ending, axis), data={"x": normal(40, 16)})
    assert built.engine.manifest.profile["x"].max == [longest, 16]


def warnings_of(model, data, candidate=None):
    mixed = onnx_amp.convert(candidate or model).model
    return " ".join(onnx_amp.validate(model, mixed, data, runtime="emulated").warnings)


def test_thin_samples_are_warned_of():
    assert "thin: 3 samples" in warnings_of(net(), {"x": normal(3, 16)})
    assert "thin: 1 sample" in warnings_of(net(), {"x": np.tile(normal(1, 16), (32, 1))})
    assert "much the same" in warnings_of(net(), {"x": normal(1, 16) + normal(32, 16, scale=1e-3)})
    assert not warnings_of(net(), {"x": normal(8, 16)})
    assert not warnings_of(net(), [{"x": normal(8, 16)}])


def test_a_branch_that_no_sample_ran_is_named():
    text = """g (float[batch,16] x, bool c) => (float[batch,16] y) { [choice] y = If(c)<
        then_branch=p () => (float[batch,16] a) { a = MatMul(x, w) },
        else_branch=q () => (float[batch,16] b) { b = Tanh(x) }> }"""
    model = parse(text, w=weight(16, 16))
    both = [{"x": normal(8, 16), "c": np.array(taken)} for taken in (True, False)]
    assert "the 'else' branch of 'choice'" in warnings_of(model, both[:1])
    assert "the 'then' branch of 'choice'" in warnings_of(model, both[1:])
    assert not warnings_of(model, both)


def test_a_narrower_interface_is_warned_of():
    assert "x: float32[8, 16], against x: float32[batch, 16]" in warnings_of(net(), {"x": normal(64, 16)}, net(axis=8))


def test_the_verdict_line_says_what_it_rests_on():
    report = onnx_amp.convert(net(), data={"x": normal(20, 16)}).report
    assert "on 20 samples and 2 stress inputs (emulated " in headline(report).sentence
    assert "on 8 synthetic inputs" in headline(onnx_amp.convert(net(), data="random").report).sentence


def test_validate_counts_the_share_at_the_samples_shapes():
    text = """g (float[batch,seq,16] x) => (float[batch,seq,16] y) {
        h = MatMul(x, w) t = Transpose<perm=[0,2,1]>(h) s = MatMul(h, t) p = Softmax(s) y = MatMul(p, h) }"""
    model, data = with_names(parse(text, w=weight(16, 16))), {"x": normal(1, 16, 16)}
    result = onnx_amp.convert(model, data=data, keep_nodes=["s", "y"])
    assert onnx_amp.validate(model, result.model, data).summary.mac_share == result.report.summary.mac_share == 1 / 3


def derived(signature, **feeds):
    name = next(iter(feeds))
    stress = StressMaker(input_specs(load(parse(f"g ({signature}) => (int64[?] y) {{ y = Shape({name}) }}"))))
    stress.observe(Sample("s", feeds, items=tuple("ab")))
    return {attempts[0].name: attempts[0].feeds for attempts in stress.inputs()}


def test_texts_give_repetition_length_and_padding():
    ids, mask = np.array([[5, 7, 7, 8], [5, 9, 1, 1]]), np.array([[1, 1, 1, 1], [1, 1, 0, 0]])
    signature = "int64[b,s] ids, int64[b,s] attention_mask, int64[b,s] position_ids"
    found = derived(signature, ids=ids, attention_mask=mask, position_ids=np.tile(np.arange(4), (2, 1)))
    assert set(found["one token repeated"]["ids"][0, 1:]) == {7}
    assert found["a text of 512 tokens"]["position_ids"].tolist() == [list(range(512))]
    padded = found["heavy padding"]
    assert (padded["attention_mask"].sum(), set(padded["ids"][0, 2:])) == (2, {1})
    assert "a text of 512 tokens" not in derived("int64[b,4] ids", ids=ids)


@pytest.mark.parametrize("channels_last", [False, True])
def test_images_give_black_and_white_frames_in_their_own_range(channels_last):
    images = normal(2, 3, 8, 8) + np.float32([0, 10, 20])[:, None, None]
    fed = images.transpose(0, 2, 3, 1) if channels_last else images
    found = derived("float[b,?,?,?] image", image=fed)
    black = found["a black frame"]["image"]
    assert black.shape == (1, *fed.shape[1:])
    assert np.unique(black).tolist() == images.min((0, 2, 3)).tolist()
    assert np.unique(found["a white frame"]["image"]).tolist() == images.max((0, 2, 3)).tolist()


def test_sounds_give_silence_clipping_and_length():
    wave = normal(2, 2000) / 4
    found = {name: feeds["wave"] for name, feeds in derived("float[b,t] wave", wave=wave).items()}
    assert not found["silence"].any()
    assert np.isin(found["clipping"], [wave.min(), wave.max()]).mean() > 0.5
    assert found["an input 4 times as long"].shape == (1, 8000)


def summing_text(gain):
    """Sums over the tokens. Ordinary text cancels out, and one token repeated does not."""
    text = """g (int64[batch,seq] ids) => (float[batch,16,16] y) {
        e = Gather(table, ids) h = MatMul(e, w) t = Transpose<perm=[0,2,1]>(h) y = MatMul(t, h) }"""
    return with_names(parse(text, table=normal(100, 16) * np.float32(gain), w=weight(16, 16)))


TEXTS = {"ids": np.random.default_rng(0).integers(2, 100, (16, 8))}


def test_a_new_infinity_on_a_stress_input_fails_and_is_repaired():
    model = summing_text(12)
    plain = unscaled(model, lower_ops="MatMul")
    report = onnx_amp.validate(model, plain, TEXTS, runtime="emulated")
    assert [check.name for check in report.checks_that("failed")] == ["stress inputs"]
    assert onnx_amp.diagnose(model, plain, TEXTS).diagnosis.first.kind == "overflow"
    mended = onnx_amp.convert(model, data=TEXTS)
    assert (mended.report.summary.mac_share, mended.report.search) == (1, None)
    assert mended.plan.nodes["y"].shifts


def test_a_length_that_the_model_refuses_gives_way_to_a_shorter_one():
    text = """g (int64[batch,seq] ids) => (float[batch,seq,16] y) { e = Gather(table, ids) n = Shape<start=1>(ids)
        p = Slice(places, zero, n) s = Add(e, p) y = MatMul(s, w) }"""
    model = parse(text, table=normal(100, 16), places=normal(200, 16), w=weight(16, 16), zero=[0])
    stress = onnx_amp.convert(model, data=TEXTS).report.validation.stress
    assert [each.name for each in stress] == ["one token repeated", "a text of 128 tokens"]


def cancelling_on_silence(remainder):
    """On silence the two products nearly cancel, and the smaller the remainder, the more of it is their rounding."""
    text = """g (float[batch,16] x) => (float[batch,16] y) {
        shifted = Add(x, level) a = MatMul(shifted, w) b = Sub(a, nearly) y = MatMul(b, v) }"""
    level, w = normal(16), weight(16, 16)
    nearly = level @ w + normal(16) * np.float32(remainder)
    return with_names(parse(text, level=level, w=w, nearly=nearly, v=weight(16, 16, seed=3)))


def test_drift_on_a_stress_input_is_a_warning_up_to_five_times_the_budget():
    model, data = cancelling_on_silence(1 / 60), {"x": normal(32, 16)}
    warned = onnx_amp.convert(model, data=data).report
    assert warned.summary.mac_share == 1
    assert any("stress input 'silence'" in warning and "--stress" in warning for warning in warned.warnings)
    assert not onnx_amp.validate(model, onnx_amp.convert(model).model, data, stress=True).passed
    held = onnx_amp.convert(model, data=data, stress=True).report
    assert (held.passed, held.summary.mac_share, held.warnings) == (True, 0.5, [])


def test_more_drift_than_that_fails_and_is_repaired():
    model, data = cancelling_on_silence(1 / 500), {"x": normal(32, 16)}
    report = onnx_amp.validate(model, onnx_amp.convert(model).model, data, runtime="emulated")
    assert [check.name for check in report.checks_that("failed")] == ["stress inputs"]
    mended = onnx_amp.convert(model, data=data).report
    assert mended.summary.mac_share == 0.5
    assert max(each.drift for each in mended.validation.stress) < 0.05


def test_a_stress_input_that_misses_names_its_worst_output():
    text = """g (float[batch,16] x) => (float[batch,16] mild, float[batch,16] bad) {
        mild = Add(x, near) bad = Add(x, far) }"""
    ones = np.ones(16, np.float32)
    reference, candidate = parse(text, near=ones, far=ones), parse(text, near=ones * 1.02, far=ones * 1.05)
    report = onnx_amp.validate(reference, candidate, {"x": 100 * normal(32, 16)})
    [silence] = [each for each in report.validation.stress if each.name == "silence"]
    assert silence.miss.startswith("drift of bad: 5.00e-02")


def test_the_search_aims_at_a_part_too():
    """Small samples vanish in FP16 beside a loud one, which sets the calibrated range."""
    x = normal(64, 16) * np.float32(1e-9)
    x[5] *= 1e9
    report = onnx_amp.convert(net(), data={"x": x}).report
    assert "h" in report.search.kept
