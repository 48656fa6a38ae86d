"""What sets a layer's 8-bit scales: each token, the real positions, and the channels once they are evened out."""

import json

import numpy as np
import onnx
import pytest

import onnx_amp
from onnx_amp.formats.scheme import Granularity
from onnx_amp.rewrite.dequantise import dequantised
from onnx_amp.rewrite.emulation import emulate
from onnx_amp.runtimes.cpu import CpuRunner
from tests.conversion import drift, run
from tests.graphs import normal, parse, weight, with_names

ANY_DRIFT = {"precision": "int8", "max_drift": np.inf}


def share(result):
    return result.report.summary.eight_bit_share


def with_token_scales(plan):
    schemes = {name: each.quantisation.activation for name, each in plan.nodes.items() if each.quantisation}
    return [name for name, scheme in schemes.items() if scheme.granularity is Granularity.TOKEN]


def tokens(seed=0):
    """One token in 16 is 200 times as loud as the others, and each has a channel that is 30 times as loud."""
    loudness = np.where(np.arange(256) % 16, 1, 200)[:, None] * np.where(np.arange(64), 1, 30)
    return np.float32(normal(256, 64, seed=seed) * loudness)


def block():
    """The first two layers read the loud tokens, and the last reads them after a norm."""
    text = """g (float[N,64] x) => (float[N,64] y) { a = Gemm<transB=1>(x, u, b) c = MatMul(x, v) s = Add(a, c)
        n = LayerNormalization(s, ones) t = Tanh(n) y = MatMul(t, w) }"""
    quiet = np.where(np.arange(64), 1, 1 / 30)
    weights = {"u": weight(64, 64) * quiet, "v": weight(64, 64, 2) * quiet[:, None], "w": weight(64, 64, 3)}
    return with_names(parse(text, **weights, b=normal(64), ones=np.ones(64)))


@pytest.fixture(scope="module")
def by_token():
    return onnx_amp.convert(block(), precision="int8", data={"x": tokens()}, max_drift=3e-2)


def test_tokens_get_their_own_scales_where_one_is_not_enough(by_token):
    assert (share(by_token), with_token_scales(by_token.plan)[:2]) == (1, ["a", "c"])
    assert by_token.report.quantising.techniques[:2] == [
        "a scale for each token",
        "outlier channels moved into the weights",
    ]
    ops = [node.op_type for node in by_token.model.graph.node]
    assert ops.count("QuantizeLinear") == 2, "the two layers that read x round it once"
    onnx.checker.check_model(by_token.model, full_check=True)


def test_a_token_scale_suits_inputs_that_no_sample_was_like(by_token):
    x = tokens(seed=9) * np.float32(np.geomspace(1e-2, 2, 256))[:, None]
    x[3] = 0
    with CpuRunner(block()) as runner:
        assert drift(run(by_token.model, {"x": x})["y"], runner.infer({"x": x})["y"]) < 3e-2


def test_fixed_scales_stay_where_they_are_enough():
    assert not with_token_scales(
        onnx_amp.convert(block(), data={"x": normal(256, 64)}, precision="fp8", max_drift=0.2).plan
    )
    layer = parse("g (float[N,64] x) => (float[N,64] y) { y = MatMul(x, w) }", w=weight(64, 64))
    result = onnx_amp.convert(layer, precision="int8", data={"x": normal(256, 64)}, max_drift=5e-2)
    assert (share(result), with_token_scales(result.plan)) == (1, [])


def test_a_plan_with_token_scales_replays_and_keeps_them_for_other_weights(by_token, tmp_path):
    by_token.plan.save(path := tmp_path / "plan.json")
    assert onnx_amp.convert(block(), plan=path).model == by_token.model
    stale = by_token.plan.model_copy(update={"weights": "others"})
    again = onnx_amp.convert(block(), plan=stale, data={"x": tokens()}, max_drift=3e-2)
    assert with_token_scales(again.plan) == with_token_scales(by_token.plan)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda entry: entry["quantisation"].update(scale=0.1), "states no scale"),
        (lambda entry: entry["quantisation"].update(weights="int8 per token"), "one for each channel"),
        (lambda entry: entry["quantisation"].update(activation="int8 per channel"), "one for each token"),
        (lambda entry: entry.update(equalising=[1]), "equalising does not fit"),
        (lambda entry: entry.update(equalising=[20] * 64), "equalising does not fit"),
    ],
)
def test_an_edited_plan_is_checked(by_token, edit, message, tmp_path):
    by_token.plan.save(path := tmp_path / "plan.json")
    content = json.loads(path.read_text())
    edit(content["nodes"]["a"])
    path.write_text(json.dumps(content))
    with pytest.raises(onnx_amp.InputError, match=message):
        onnx_amp.convert(block(), plan=path)


def test_without_its_eight_bits_only_the_rounded_weights_are_left(by_token):
    twin, feeds = dequantised(by_token.model), {"x": tokens()}
    assert {node.op_type for node in twin.graph}.isdisjoint({"QuantizeLinear", "DequantizeLinear", "Abs", "Div", "Mul"})
    with CpuRunner(block()) as source, CpuRunner(emulate(twin)) as runner:
        assert drift(runner.infer(feeds)["y"], source.infer(feeds)["y"]) < by_token.report.validation.drift


def test_diagnose_predicts_the_layers_that_have_token_scales(by_token):
    worst = onnx_amp.diagnose(block(), by_token.model, {"x": tokens()}).diagnosis.worst
    assert {each.tensor for each in worst[:3]} == {"a", "c", "y"}


@pytest.mark.slow
def test_token_scales_run_in_8_bit_kernels_and_are_set_beside_fp16(by_token):
    report = onnx_amp.build(by_token.model, plan=by_token.plan, min_shapes="x:1x64", max_shapes="x:256x64")
    assert (report.engine.audit.quantised, report.engine.audit.not_quantised) == (3, [])
    both = report.engine.beside_fp16
    assert both.shapes == {"x": [256, 64]}
    assert both.own.weight_bytes < 0.7 * both.fp16.weight_bytes
    assert min(both.own.moved_bytes, both.fp16.moved_bytes) > 2 * 256 * 64 * 4, "the input and the output are FP32"
    is_warned = any("may be slower than FP16" in warning for warning in report.warnings)
    assert is_warned == (both.own.moved_bytes > both.fp16.moved_bytes)


@pytest.mark.parametrize("layout", ["tokens", "flattened", "time first", "convolution"])
@pytest.mark.parametrize("told_by", ["a mask", "the ids", "the ids, on the left"])
def test_padding_sets_no_scale(layout, told_by):
    layers = {
        "tokens": "h = MatMul(e, w)",
        "flattened": "f = Flatten<axis=2>(e) p = MatMul(f, w) s = Shape(e) h = Reshape(p, s)",
        "time first": "f = Transpose<perm=[1,0,2]>(e) p = MatMul(f, w) h = Transpose<perm=[1,0,2]>(p)",
        "convolution": "f = Transpose<perm=[0,2,1]>(e) p = Conv(f, w) h = Transpose<perm=[0,2,1]>(p)",
    }
    has_a_mask = told_by == "a mask"
    masking = "" if has_a_mask else "mask = Sign(ids)"
    text = f"""g (int64[N,12] ids{", int64[N,12] mask" * has_a_mask}) => (float[N,12,32] y) {{
        e = Gather(table, ids) {layers[layout]} {masking}
        m = Cast<to=1>(mask) u = Unsqueeze(m, last) y = Mul(h, u) }}"""
    table, w = normal(50, 32) * np.float32([60] + [1] * 49)[:, None], weight(32, 32)
    model = with_names(parse(text, table=table, w=w[..., None] if layout == "convolution" else w, last=[2]))
    rng = np.random.default_rng(0)
    mask = np.int64(np.arange(12) < rng.integers(4, 13, (32, 1)))
    ids = (rng.integers(1, 50, (32, 12)) * mask)[:, :: -1 if "left" in told_by else 1]
    result = onnx_amp.convert(model, data={"ids": ids, "mask": mask} if has_a_mask else {"ids": ids}, **ANY_DRIFT)
    [quantisation] = (each.quantisation for each in result.plan.nodes.values() if each.quantisation)
    assert 127 * quantisation.scale < 1.01 * np.abs(table[1:]).max()


@pytest.mark.parametrize("between", ["Relu", "Identity"])
@pytest.mark.parametrize("spread", [0, 1.5])
def test_a_convolution_is_as_good_whatever_the_sizes_of_its_channels(spread, between):
    gains = 2.0 ** np.round(normal(32) * spread)
    text = f"""g (float[N,32,6,6] x) => (float[N,32,6,6] y) {{
        d = Conv<group=32, pads=[1,1,1,1]>(x, depthwise) h = {between}(d) y = Conv(h, k) }}"""
    depthwise, k = normal(32, 1, 3, 3) * gains[:, None, None, None], weight(32, 32) / gains
    model = parse(text, depthwise=depthwise, k=k[..., None, None])
    result = onnx_amp.convert(model, precision="int8", data={"x": normal(32, 32, 6, 6)}, max_drift=3e-2)
    assert share(result) > 0.75
    assert "Mul" not in [node.op_type for node in result.model.graph.node]


@pytest.mark.parametrize("layer", ["Conv(x, k)", "MatMul(x, w)"])
def test_a_few_faint_channels_are_raised(layer):
    gains = np.float32(np.where(np.arange(32) % 6, 1, 1 / 64))
    is_conv = "Conv" in layer
    constants = {"k": (weight(32, 32) / gains)[..., None]} if is_conv else {"w": weight(32, 32) / gains[:, None]}
    model = parse(f"g (float[N,32,32] x) => (float[N,32,32] y) {{ y = {layer} }}", **constants)
    x = normal(32, 32, 32) * (gains[:, None] if is_conv else gains)
    assert onnx_amp.convert(model, data={"x": x}, **ANY_DRIFT).report.validation.drift < 2e-2


def test_a_residual_stream_is_evened_out_as_one_with_its_biases():
    gains = np.float32(2.0 ** np.where(np.arange(32) % 8, 0, 5))
    text = """g (float[N,3,6,6] x) => (float[N,32,6,6] y) { s = Conv(x, stem, b) skip = Relu(s) a = Conv(skip, k1)
        h = Relu(a) c = Conv(h, k2, b) joined = Add(c, skip) out = Relu(joined) y = Conv(out, k3) }"""
    kernels = {"stem": normal(32, 3) * gains[:, None], "k2": weight(32, 32, 2) * gains[:, None]}
    kernels |= {"k1": weight(32, 32) / gains, "k3": weight(32, 32, 3) / gains}
    model = with_names(parse(text, **{name: each[..., None, None] for name, each in kernels.items()}, b=gains))
    result = onnx_amp.convert(model, data={"x": normal(32, 3, 6, 6)}, **ANY_DRIFT)
    nodes = result.plan.nodes
    assert nodes["a"].equalising == nodes["y"].equalising != ()
    assert nodes["joined"].quantisation
    assert result.report.validation.drift < 3e-2


def test_equalising_is_dropped_where_other_samples_show_no_gain():
    """The samples that set the scales have other loud channels than the rest."""
    loud = [np.where(np.arange(32) % 16 == seed % 2, 50, 1)[:, None] for seed in range(4)]
    data = [{"x": np.float32(normal(8, 32, 16, seed=seed) * each)} for seed, each in enumerate(loud)]
    model = parse("g (float[8,32,16] x) => (float[8,32,16] y) { y = Conv(x, k) }", k=weight(32, 32)[..., None])
    [decision] = onnx_amp.convert(model, data=data, **ANY_DRIFT).plan.nodes.values()
    assert (decision.equalising, bool(decision.quantisation)) == ((), True)


def test_fixed_scales_make_room_for_a_stress_input_that_they_would_clip():
    """A white frame adds up where the samples' pixels cancel."""
    text = """g (float[N,3,12,12] x) => (float[N,32,10,10] y) { a = Conv(x, blur) y = Conv(a, k) }"""
    model = parse(text, blur=1 + normal(32, 3, 3, 3, scale=0.1), k=weight(32, 32)[..., None, None])
    x = np.float32(np.random.default_rng(0).uniform(-1, 1, (32, 3, 12, 12)))
    loose, held = (onnx_amp.convert(model, precision="int8", data={"x": x}, max_drift=each) for each in (np.inf, 4e-2))
    assert max(each.drift for each in loose.report.validation.stress) > 0.4
    assert max(each.drift for each in held.report.validation.stress) < 0.2
    assert share(held) == share(loose) > 0.5
    verdict = onnx_amp.validate(model, loose.model, {"x": x})
    assert [check.name for check in verdict.checks_that("failed")] == ["stress inputs"]
