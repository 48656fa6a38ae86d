"""Models that hold what another tool put there: plugins, Q/DQ, bytes, maps and optional inputs."""

import ml_dtypes
import numpy as np
import onnx
import pytest

import onnx_amp
from onnx_amp.errors import InputError
from tests.conversion import converted, drift, kept, low, plain_session, run
from tests.graphs import normal, parse, saved, weight, with_names

RANDOM = np.random.default_rng(0)
ROWS = [{"x": normal(16, 64, seed=seed)} for seed in range(4)]


def layers(nodes, *, opset=18, imports="", outputs="float[n, 64] y", **weights):
    text = f"g (float[n, 64] x) => ({outputs}) {{ {nodes} }}"
    return with_names(parse(text, opset=opset, imports=imports, **weights))


def with_a_plugin(op="trt.Deform", opset=18):
    nodes = f"a = MatMul(x, w) r = Relu(a) b = MatMul(r, w) p = {op}(b) c = MatMul(p, v) y = Add(c, r)"
    return layers(nodes, opset=opset, imports='"trt": 1, "com.microsoft": 1', w=weight(64, 64), v=weight(64, 64, 2))


def builds(model):
    return onnx_amp.build(model, None, shapes="x:16x64" if model.graph.input[0].name == "x" else None).engine


def refusals(result):
    return [each for each in result.report.warnings if each.startswith("TensorRT will not build")]


@pytest.mark.parametrize("op", ["trt.Deform", "Deform_TRT", "com.microsoft.Rfft"])
def test_all_before_a_plugin_is_judged_and_the_verdict_says_where_it_stops(op):
    report = onnx_amp.convert(with_a_plugin(op), data=ROWS).report
    assert {output.name for output in report.validation.outputs} == {"b", "r"}
    assert 0 < report.validation.drift < 2e-3
    [stop] = [check for check in report.checks if check.name == f"drift from {op.rpartition('.')[2]} on"]
    assert stop.status == "not run" and "3 nodes of 6 did not run" in stop.detail


def test_a_fault_before_a_plugin_fails_and_is_traced():
    model = with_a_plugin()
    broken = onnx_amp.convert(model).model
    [first] = [each for each in broken.graph.initializer if each.name == "w"]
    first.CopyFrom(onnx.numpy_helper.from_array(weight(64, 64, 5).astype(np.float16), "w"))
    assert not onnx_amp.validate(model, broken, ROWS).passed
    assert onnx_amp.diagnose(model, broken, ROWS).diagnosis.worst


def test_the_search_and_eight_bits_work_before_a_plugin():
    assert kept(onnx_amp.convert(with_a_plugin(), data=ROWS, max_drift=2e-4)) >= {"p"}
    nodes = onnx_amp.convert(with_a_plugin(), data=ROWS, precision="int8", max_drift=float("inf")).plan.nodes
    assert [name for name, each in nodes.items() if each.quantisation] == ["a", "b"]
    assert nodes["c"].reason == "not in 8 bits: no sample that sets the scales ran it"


def test_a_plugin_that_comes_first_is_refused_with_its_name():
    with pytest.raises(InputError, match=r"cannot run trt.Deform \('p'\).*nothing is computed before"):
        onnx_amp.convert(layers("p = trt.Deform(x) y = MatMul(p, w)", imports='"trt": 1', w=weight(64, 64)), data=ROWS)


@pytest.mark.parametrize(("precision", "opset"), [("bf16", 13), ("int8", 19)])
@pytest.mark.parametrize("op", ["Deform_TRT", "trt.Deform"])
def test_an_unknown_operator_does_not_hold_the_opset(op, precision, opset):
    result = onnx_amp.convert(with_a_plugin(op, opset=11), data=ROWS, precision=precision, max_drift=0.1)
    assert result.plan.opset == opset and "a" in low(result)
    assert [f"{node.domain}.{node.op_type}".lstrip(".") for node in result.model.graph.node if node.name == "p"] == [op]
    assert {each.domain for each in result.model.opset_import} == {"", "trt", "com.microsoft"}


def packed(opset=21, scale=0.01, after="y = MatMul(x, w)", **weights):
    if opset >= 21:
        codes, form = RANDOM.integers(-8, 8, (64, 64)).astype(ml_dtypes.int4), "axis=0, block_size=32"
    else:
        codes, form = RANDOM.integers(-127, 128, (64, 64)).astype(np.int8), "axis=1"
    scales = RANDOM.uniform(0.8, 1.2, (2, 64) if opset >= 21 else 64) * scale
    return layers(f"w = DequantizeLinear<{form}>(q, s) {after}", opset=opset, q=codes, s=scales, **weights)


def reads_its_weights_directly(model):
    nodes = {node.output[0]: node for node in model.graph.node}
    source = nodes[next(node for node in model.graph.node if node.op_type == "MatMul").input[1]]
    return (nodes[source.input[0]] if source.op_type == "Transpose" else source).op_type == "DequantizeLinear"


@pytest.mark.parametrize("opset", [13, 19, 21, 23])
@pytest.mark.parametrize("after", ["y = MatMul(x, w)", "t = Transpose(w) y = MatMul(x, t)"])
def test_packed_weights_go_low_with_their_product(opset, after):
    model = packed(opset, after=after)
    result = converted(model, ROWS[0], within=2e-3)
    assert not kept(result) and reads_its_weights_directly(result.model)
    assert onnx_amp.convert(model, plan=result.plan).model == result.model


@pytest.mark.parametrize(("scale", "options"), [(1e-7, {}), (0.01, {"keep_nodes": "w"}), (0.01, {"keep_nodes": "y"})])
def test_packed_weights_and_their_product_stay_fp32_together(scale, options):
    result = converted(packed(scale=scale), ROWS[0], within=1e-6, **options)
    assert kept(result) == {"w", "y"} and reads_its_weights_directly(result.model)


def test_packed_weights_are_not_rescaled():
    data = [{"x": each["x"] * 100} for each in ROWS]
    result = converted(packed(scale=30), data[0], data=data)
    assert result.plan.nodes["y"].shifts[0] > 0 and reads_its_weights_directly(result.model)


@pytest.mark.slow
def test_the_engine_unpacks_them_inside_the_product():
    kernels = builds(onnx_amp.convert(packed()).model).audit.kernels
    assert [{"w", "y"} <= set(kernel.nodes) for kernel in kernels if "w" in kernel.nodes] == [True]


CODES = RANDOM.integers(-100, 100, (64, 64))
QUANTISED = {
    "an INT32 bias": {"c": RANDOM.integers(-999, 999, 64).astype(np.int32)},
    "unsigned weights": {"q": (CODES + 128).astype(np.uint8), "z": np.full(64, 128, np.uint8)},
    "a zero point": {"q": (CODES + 9).astype(np.int8), "z": np.full(64, 9, np.int8)},
    "a scale of zero, and one below": {"s": np.r_[0, -0.002, np.full(62, 0.002)]},
    "unsigned activations": {"middle": np.uint8(128)},
}


def quantised(**changed):
    weights = {"q": CODES.astype(np.int8), "s": np.full(64, 0.002), "z": np.zeros(64, np.int8), "middle": np.int8(0)}
    weights |= {"step": 0.03, "c": np.ones(64, np.int8), "tiny": 6e-5} | changed
    nodes = """i = QuantizeLinear(x, step, middle) a = DequantizeLinear(i, step, middle)
        w = DequantizeLinear<axis=1>(q, s, z) b = DequantizeLinear(c, tiny) y = Gemm(a, w, b)"""
    return layers(nodes, **weights)


@pytest.mark.slow
@pytest.mark.parametrize("form", QUANTISED)
def test_what_tensorrt_refuses_is_mended_exactly(form):
    model = quantised(**QUANTISED[form])
    with pytest.raises(InputError):
        builds(model)
    result = converted(model, ROWS[0], within=0)
    assert not refusals(result) and builds(result.model)


def test_for_onnx_runtime_it_is_left_as_it_is():
    model = quantised(**QUANTISED["an INT32 bias"], **QUANTISED["unsigned weights"])
    assert converted(model, target="onnxruntime").model.graph.initializer == model.graph.initializer


@pytest.mark.parametrize(
    ("changed", "node"),
    [({"middle": np.int8(-128)}, "i"), ({"q": (CODES + 100).astype(np.uint8), "z": np.zeros(64, np.uint8)}, "w")],
)
def test_what_cannot_be_mended_exactly_is_named(changed, node):
    result = converted(quantised(**changed), ROWS[0], within=0)
    assert [each for each in refusals(result) if f"('{node}')" in each and "--target onnxruntime" in each]


def picture_model(nodes):
    text = f"g (uint8[1, 8, 8, 3] image) => (float[1, 4, ?, ?] y) {{ {nodes} f = Cast<to=1>(moved) y = Conv(f, k) }}"
    numbers = {"k": normal(4, 3, 1, 1, scale=0.01), "order": [2, 1, 0], "pads": [0, 0, 1, 1] * 2, "grey": np.uint8(114)}
    return with_names(parse(text, **{name: each for name, each in numbers.items() if name == "k" or name in nodes}))


@pytest.mark.slow
def test_bytes_that_are_moved_before_their_cast_build():
    nodes = "rgb = Gather<axis=3>(image, order) t = Transpose<perm=[0,3,1,2]>(rgb) moved = Pad(t, pads, grey)"
    feeds = {"image": RANDOM.integers(0, 256, (1, 8, 8, 3)).astype(np.uint8)}
    result = converted(picture_model(nodes), feeds, within=2e-3)
    assert not refusals(result) and builds(result.model)


def test_bytes_that_are_computed_with_are_named():
    result = converted(picture_model("t = Transpose<perm=[0,3,1,2]>(image) moved = Add(t, grey)"))
    assert [each for each in refusals(result) if "uint8 input 'image'" in each]


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_a_16_bit_source_goes_to_8_bits(precision):
    model = layers("a = MatMul(x, w) r = Relu(a) y = MatMul(r, w)", w=weight(64, 64))
    source = onnx_amp.convert(model, precision=precision, io="low").model
    result = onnx_amp.convert(source, precision="int8", data=ROWS, max_drift=5e-2)
    assert result.report.summary.eight_bit_share == 1
    assert (result.model.graph.input, result.model.graph.output) == (source.graph.input, source.graph.output)
    assert drift(run(result.model, ROWS[0])["y"], run(model, ROWS[0])["y"]) < 5e-2
    assert onnx_amp.convert(source, plan=result.plan).model == result.model


def ending_in_a_zipmap():
    nodes = """a = MatMul(x, w) p = Softmax(a) label = ArgMax<axis=1, keepdims=0>(p)
        scores = ai.onnx.ml.ZipMap<classlabels_strings=["a", "b", "c"]>(p)"""
    outputs = "int64[n] label, seq(map(string, float[])) scores"
    model = layers(nodes, imports='"ai.onnx.ml": 2', outputs=outputs, w=weight(64, 3))
    model.graph.output[1].type.sequence_type.elem_type.map_type.value_type.tensor_type.ClearField("shape")
    return model


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_a_zipmap_is_kept_and_its_scores_are_judged(precision, tmp_path):
    model = ending_in_a_zipmap()
    result = converted(model, data=ROWS, precision=precision, target="onnxruntime")
    assert "a" in low(result) and {each.name for each in result.report.validation.outputs} == {"label", "p"}
    assert not [check for check in result.report.checks if check.name.startswith("drift from")]
    onnx_amp.convert(saved(model, tmp_path / "model.onnx"), tmp_path / "fp16.onnx")
    assert plain_session(onnx.load(tmp_path / "fp16.onnx")).run(None, ROWS[0])[1][0].keys() == {"a", "b", "c"}


def test_some_samples_may_leave_out_an_optional_input():
    text = """g (float[16, 64] x, optional(float[16, 64]) prior) => (float[16, 64] y) {
        has = OptionalHasElement(prior)
        p = If(has)<then_branch = t () => (float[16, 64] u) { u = OptionalGetElement(prior) },
                    else_branch = e () => (float[16, 64] v) { v = Neg(x) }>
        s = Max(x, p) y = MatMul(s, w) }"""
    data = [*ROWS, {"x": ROWS[0]["x"], "prior": 1e5 * ROWS[1]["x"]}]
    result = onnx_amp.convert(with_names(parse(text, w=weight(64, 64))), data=data)
    assert result.report.validation.samples == 5 and result.plan.nodes["y"].shifts


@pytest.mark.parametrize("source", [with_a_plugin, ending_in_a_zipmap])
def test_a_run_judges_and_traces_what_it_can(source, tmp_path):
    (tmp_path / "judge.toml").write_text('stages = ["export", "convert", "validate"]')
    options = {"pipeline": tmp_path / "judge.toml", "out": tmp_path / "out", "html": tmp_path / "report.html"}
    report = onnx_amp.run(saved(source(), tmp_path / "model.onnx"), data=ROWS, **options)
    assert report.passed and report.validation.drift > 0 and report.diagnosis
