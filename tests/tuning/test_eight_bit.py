"""INT8 and FP8, from the plan to the engine."""

import json

import numpy as np
import onnx
import pytest

import onnx_amp
from onnx_amp.planning.histogram import ChannelHistogram
from onnx_amp.reports.html import to_html
from tests.graphs import normal, parse, saved, weight, with_names

KINDS = {"int8": onnx.TensorProto.INT8, "fp8": onnx.TensorProto.FLOAT8E4M3FN}
IMAGES = [{"x": normal(4, 3, 12, 12, seed=seed)} for seed in range(4)]
ROWS = [{"x": normal(64, 64, seed=seed)} for seed in range(4)]
LOOSE = {"max_drift": 0.2}


def cnn(opset=13):
    text = """g (float[4,3,12,12] x) => (float[4,32,12,12] y) {
        stem = Conv<pads=[1,1,1,1]>(x, k0) skip = Relu(stem)
        first = Conv<pads=[1,1,1,1]>(skip, k1) normed = BatchNormalization(first, gain, shift, mean, variance)
        inner = Relu(normed) second = Conv(inner, k2) joined = Add(second, skip) out = Relu(joined)
        y = Conv(out, k3) }"""
    kernels = {"k0": normal(32, 3, 3, 3, scale=0.2), "k1": normal(32, 32, 3, 3, scale=0.06)}
    kernels |= {name: normal(32, 32, 1, 1, seed=seed, scale=0.2) for seed, name in enumerate(["k2", "k3"])}
    norm = {name: 1 + abs(normal(32, seed=seed)) for seed, name in enumerate(["gain", "shift", "mean", "variance"])}
    return with_names(parse(text, opset=opset, **kernels, **norm))


def perceptron(gains=1.0):
    text = """g (float[64,64] x) => (float[64,64] y) { wide = MatMul(x, up) hidden = Relu(wide)
        narrow = MatMul(hidden, down) biased = Add(narrow, b) y = Gemm<transB=1>(biased, last, b) }"""
    up, down = weight(64, 256) * gains, weight(256, 64) / np.reshape(gains, (-1, 1))
    return with_names(parse(text, up=up, down=down, b=normal(64), last=weight(64, 64, 3)))


def quantised(plan):
    return [name for name, decision in plan.nodes.items() if decision.quantisation]


@pytest.fixture(scope="module", params=KINDS)
def converted(request):
    return onnx_amp.convert(cnn(), precision=request.param, data=IMAGES, **LOOSE)


def test_layers_and_the_residual_input_are_quantised_and_batchnorm_is_folded(converted):
    assert quantised(converted.plan) == ["first", "second", "joined", "y"]
    ops = [node.op_type for node in converted.model.graph.node]
    assert (ops.count("QuantizeLinear"), ops.count("BatchNormalization")) == (3, 0)
    assert any("1 BatchNorm folded" in warning for warning in converted.report.warnings)
    onnx.checker.check_model(converted.model, full_check=True)


def test_weights_are_stored_in_8_bits_with_a_scale_for_each_channel(converted):
    tensors = {tensor.name: tensor for tensor in converted.model.graph.initializer}
    restoring = [node for node in converted.model.graph.node if node.op_type == "DequantizeLinear"]
    weights = [[tensors[name] for name in node.input] for node in restoring if node.input[0] in tensors]
    assert [(stored.data_type, scales.dims) for stored, scales, _ in weights] == [
        (KINDS[converted.plan.eight_bit], [32])
    ] * 3
    assert not any(onnx.numpy_helper.to_array(tensors[node.input[2]]).any() for node in restoring)


def test_it_is_counted_and_validated_as_8_bits_and_never_proved(converted):
    inspected = onnx_amp.inspect(converted.model, plan=converted.plan).summary
    assert (
        inspected.eight_bit_share == converted.report.summary.eight_bit_share == pytest.approx(11 * 32 / (11 * 32 + 27))
    )
    validation = onnx_amp.validate(cnn(), converted.model, IMAGES).validation
    assert (validation.drift_limit, 5e-3 < validation.drift < 0.2) == (2e-2, True)
    assert converted.report.proof.first


def test_a_plan_is_replayed_with_no_samples(converted, tmp_path):
    converted.plan.save(tmp_path / "plan.json")
    assert onnx_amp.convert(cnn(), plan=tmp_path / "plan.json").model == converted.model


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({"scale": 0}, "positive"),
        ({"scale": None}, "positive"),
        ({"offsets": [1.0]}, "offsets"),
        ({"operand": 1}, "operand"),
        ({"activation": "int8", "weights": "fp8"}, "the plan's scheme"),
        ({"activation": None}, "needs a scheme for its activation"),
        ({"weights": None}, "weights need a scheme"),
        ({"weights": "int8 per row"}, "must be one of"),
    ],
)
def test_an_edited_plan_is_checked(converted, edit, message, tmp_path):
    converted.plan.save(path := tmp_path / "plan.json")
    content = json.loads(path.read_text())
    content["nodes"]["first"]["quantisation"] |= edit
    path.write_text(json.dumps(content))
    with pytest.raises(onnx_amp.InputError, match=message):
        onnx_amp.convert(cnn(), plan=path)


@pytest.mark.slow
def test_the_audit_finds_the_layers_in_8_bit_kernels(converted):
    report = onnx_amp.build(converted.model, plan=converted.plan)
    audit, manifest = report.engine.audit, report.engine.manifest
    assert (audit.quantised, audit.not_quantised, manifest.eight_bit) == (3, [], converted.plan.eight_bit)
    assert audit.kernels_by_precision[converted.plan.eight_bit] >= 3
    assert ("8.0" in manifest.compute_capabilities) == (converted.plan.eight_bit == "int8")


@pytest.mark.slow
def test_the_audit_does_not_confirm_layers_that_the_model_has_in_16_bits(converted):
    plain = onnx_amp.convert(cnn()).model
    checks = {check.name: check.status for check in onnx_amp.build(plain, plan=converted.plan).checks}
    assert checks["engine audit of 8 bits"] == "not run"


@pytest.mark.slow
def test_fp8_is_refused_for_a_gpu_without_it():
    model = onnx_amp.convert(perceptron(), precision="fp8", data=ROWS, **LOOSE).model
    with pytest.raises(onnx_amp.InputError, match=r"FP8 needs compute capability 8\.9"):
        onnx_amp.build(model, compute_capabilities="8.6")


def test_the_search_leaves_the_layer_at_fault_in_16_bits():
    """The second product reads differences of large values."""
    text = """g (float[64,64] x) => (float[64,64] y) { a = MatMul(x, w) raised = Add(a, offset)
        contrast = MatMul(raised, differences) y = MatMul(contrast, v) }"""
    differences = np.eye(64) - np.roll(np.eye(64), 1, 0)
    model = with_names(
        parse(text, w=weight(64, 64), v=weight(64, 64, 2), offset=np.full(64, 20.0), differences=differences)
    )
    result = onnx_amp.convert(model, precision="int8", data=ROWS, max_drift=2.5e-2)
    assert (quantised(result.plan), result.report.quantising.search.kept) == (["a", "y"], ["contrast"])
    assert result.report.quantising.search.held_out_samples == 2


def test_a_budget_that_only_fp16_meets_gives_fp16_and_says_so():
    report = onnx_amp.convert(perceptron(), precision="int8", data=ROWS, max_drift=2e-3).report
    assert (report.passed, report.summary.eight_bit_macs) == (True, 0)
    assert any("No matrix product or convolution is 8-bit" in warning for warning in report.warnings)


def test_outlier_channels_move_into_the_weights():
    gains = np.where(np.arange(256) % 64, 1, 100).astype(np.float32)
    plain, spiky = (onnx_amp.convert(perceptron(each), precision="int8", data=ROWS, **LOOSE) for each in (1.0, gains))
    assert "outlier channels moved into the weights" in spiky.report.quantising.techniques
    assert list(np.flatnonzero(np.array(spiky.plan.nodes["narrow"].equalising) > 2)) == [0, 64, 128, 192]
    assert spiky.report.validation.drift < 1.5 * plain.report.validation.drift


def test_a_bias_makes_up_for_the_mean_error_of_the_weights():
    text = "g (float[64,64] x) => (float[64,64] y) { y = Gemm(x, w, b) }"
    model = parse(text, w=weight(64, 64), b=normal(64))
    data = [{"x": 2 + feeds["x"] / 100} for feeds in ROWS]
    assert (
        "bias correction" in onnx_amp.convert(model, precision="fp8", data=data, **LOOSE).report.quantising.techniques
    )


def test_the_histogram_tells_what_int8_takes_off_each_channel():
    """One channel is all near zero, one is clipped above, and one below."""
    values = abs(normal(20000, 3)) * np.float32([0.3, 100, -100])
    spread = ChannelHistogram(channels=3)
    spread.add(values, axis=1)
    lost = (values - np.rint(values).clip(-127, 127)).mean(0)
    assert spread.mean_losses(np.ones(3), 127) == pytest.approx(lost, rel=0.05)


def test_rare_large_values_are_clipped():
    model = parse("g (float[4096,16] x) => (float[4096,16] y) { y = MatMul(x, w) }", w=weight(16, 16))
    data = [{"x": normal(4096, 16, seed=seed)} for seed in range(4)]
    result = onnx_amp.convert(model, precision="int8", data=data, **LOOSE)
    [decision] = result.plan.nodes.values()
    assert 3 < 127 * decision.quantisation.scale < min(abs(feeds["x"]).max() for feeds in data)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (perceptron, {}, "needs samples"),
        (perceptron, {"data": ROWS, "target": "onnxruntime"}, "is for TensorRT"),
        (perceptron, {"data": ROWS, "state": "y=x"}, "a stream of 16 steps or more"),
        (
            lambda: onnx_amp.convert(perceptron(), precision="int8", data=ROWS).model,
            {"data": ROWS},
            "8-bit layers already",
        ),
    ],
)
def test_what_cannot_be_quantised_is_refused(model, options, message):
    with pytest.raises(onnx_amp.InputError, match=message):
        onnx_amp.convert(model(), precision="int8", **options)


def test_another_tools_model_is_counted():
    text = """g (float[4,16] x) => (float[4,16] y) { q = QuantizeLinear(x, s, z) a = DequantizeLinear(q, s, z)
        p = QuantizeLinear(w, s, z) d = DequantizeLinear(p, s, z) t = Transpose(d)
        h = MatMul(a, t) y = MatMul(h, w) }"""
    summary = onnx_amp.inspect(parse(text, s=np.float32(0.1), z=np.int8(0), w=weight(16, 16))).summary
    assert (summary.eight_bit, summary.eight_bit_share, summary.ops["MatMul"].fp32) == ("int8", 0.5, 1)


@pytest.mark.slow
def test_run_names_its_files_by_the_type_and_caches_them(tmp_path):
    np.savez(tmp_path / "rows.npz", x=np.stack([feeds["x"] for feeds in ROWS]))
    options = {
        "precision": "int8",
        "data": tmp_path / "rows.npz",
        "out": tmp_path / "out",
        "cache_dir": tmp_path / "cache",
    }
    source = saved(perceptron(), tmp_path / "net.onnx")
    first, again = (onnx_amp.run(source, **options, **LOOSE) for _ in range(2))
    assert (first.passed, (tmp_path / "out" / "model.int8.engine").is_file()) == (True, True)
    assert again.quantising == first.quantising is not None


def test_the_page_counts_the_layers_that_are_in_eight_bits():
    report = onnx_amp.convert(cnn(), precision="int8", data=IMAGES, **LOOSE).report
    assert report.summary.ops["Conv"].int8 == 3
    page = to_html(report)
    assert "4 FP16 or less" in page
    assert '["second", "Conv", "INT8"' in page


def two_layers(gain=1.0):
    text = "g (float[batch,32] x) => (float[batch,32] y) { h = MatMul(x, a) r = Relu(h) y = MatMul(r, b) }"
    return with_names(parse(text, a=weight(32, 32) * np.float32(gain), b=weight(32, 32, seed=2)))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("random", "cannot come from random inputs"),
        ({"x": normal(5, 32)}, "only 5 different samples"),
        ({"x": np.tile(normal(4, 32), (16, 1))}, "only 4 different samples"),
        ([{"x": normal(64, 32)}], "in one batch"),
        ([{"x": np.roll(normal(16, 32), turn, 0)} for turn in range(4)], "their copies"),
        ([{"x": normal(1, 32, seed=seed)} for seed in range(8)], "gave each layer 4 rows"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_samples_that_cannot_both_set_and_judge_scales_are_refused(data, cause):
    with pytest.raises(onnx_amp.InputError, match=cause):
        onnx_amp.convert(two_layers(), precision="int8", data=data)


def test_the_figure_is_from_rows_that_set_no_scale():
    """Every other batch is four times as loud, so scales from the quiet ones clip it."""
    batches = [{"x": normal(8, 32, seed=seed, scale=1 + 3 * (seed % 2))} for seed in range(8)]
    report = onnx_amp.convert(two_layers(), precision="int8", data=batches * 2, max_drift=np.inf).report
    alone = onnx_amp.validate(
        two_layers(), onnx_amp.convert(two_layers(), plan=report.plan).model, batches[1::2], max_drift=1
    )
    assert report.validation.drift == pytest.approx(alone.validation.drift)


def test_a_plan_on_retrained_weights_gets_new_scales_or_is_refused(tmp_path):
    data, plan = {"x": normal(256, 32)}, tmp_path / "plan.json"
    first = onnx_amp.convert(two_layers(), precision="int8", data=data, max_drift=0.04, save_plan=plan)
    assert onnx_amp.convert(two_layers(), plan=plan).model == first.model
    with pytest.raises(onnx_amp.InputError, match="other weights"):
        onnx_amp.convert(two_layers(4), plan=plan)
    again = onnx_amp.convert(two_layers(4), plan=plan, data=data, max_drift=0.04, save_plan=plan)
    assert again.report.summary.eight_bit_share == 1
    assert again.plan.nodes["y"].quantisation.scale == pytest.approx(
        4 * first.plan.nodes["y"].quantisation.scale, rel=0.1
    )
    assert onnx_amp.convert(two_layers(4), plan=plan).model == again.model


def test_a_plan_that_names_no_weights_replays_and_learns_them_from_samples():
    data = {"x": normal(256, 32)}
    first = onnx_amp.convert(two_layers(), precision="int8", data=data, max_drift=0.04)
    stored = first.plan.model_copy(update={"weights": None})
    replayed = onnx_amp.convert(two_layers(), plan=stored)
    assert (replayed.model, replayed.plan.weights) == (first.model, None)
    assert "does not say which weights" in " ".join(replayed.report.warnings)
    assert onnx_amp.convert(two_layers(), plan=stored, data=data, max_drift=0.04).plan.weights == first.plan.weights


def test_the_least_share_is_of_eight_bits():
    options = {"precision": "int8", "data": {"x": normal(64, 32)}, "min_share": 0.9}
    assert onnx_amp.convert(two_layers(), max_drift=0.08, **options).report.passed
    with pytest.raises(onnx_amp.BudgetError, match="0% of multiply-accumulates are 8-bit"):
        onnx_amp.convert(two_layers(), max_drift=2e-3, **options)


def test_layers_may_read_one_tensor_along_different_axes():
    text = "g (float[batch,16,48] x) => (float[batch,16,48] y) { a = Conv(x, w) b = MatMul(x, v) y = Add(a, b) }"
    model = parse(text, w=normal(16, 16, 1, scale=0.25), v=weight(48, 48))
    report = onnx_amp.convert(model, precision="int8", data={"x": normal(16, 16, 48)}, max_drift=0.08).report
    assert report.summary.eight_bit_share == 1
