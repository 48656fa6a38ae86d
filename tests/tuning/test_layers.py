"""Which layers take 8 bits: in any graph, folder or stream, with a reason for each that does not."""

from itertools import pairwise

import numpy as np
import onnx
import pytest

import onnx_amp
from onnx_amp.tuning.choice import cheapest, cost_of
from tests.generators import VOCABULARY, causal, encoder_decoder
from tests.graphs import normal, parse, weight, with_names
from tests.reports.examples import shown

ANY_DRIFT = {"precision": "int8", "max_drift": np.inf}
PROMPTS = {
    "input_ids": np.random.default_rng(0).integers(2, VOCABULARY, (32, 5)),
    "attention_mask": np.ones((32, 5), np.int64),
}


def stored_in_eight_bits(model):
    return [each for each in model.graph.initializer if each.data_type == onnx.TensorProto.INT8 and len(each.dims) > 1]


@pytest.mark.parametrize(
    "body",
    [
        "t = Transpose(w) y = MatMul(x, t)",
        "i = Identity(w) t = Transpose<perm=[1,0]>(i) j = Identity(t) y = Gemm(x, j)",
        "t = Transpose(w) u = Transpose(t) y = Gemm<transB=1>(x, u)",
        "t = Transpose<perm=[1,2,0]>(taps) u = Unsqueeze(x, last) c = Conv(u, t) y = Flatten(c)",
    ],
)
def test_weights_are_constant_through_any_transpose_or_identity(body):
    w = weight(48, 32)
    constants = {"taps": w[None], "last": [2]} if "taps" in body else {"w": w}
    model = parse(f"g (float[N,32] x) => (float[N,48] y) {{ {body} }}", **constants)
    result = onnx_amp.convert(model, data={"x": normal(64, 32)}, **ANY_DRIFT)
    assert (result.report.summary.eight_bit_share, result.report.validation.drift < 2e-2) == (1, True)
    assert {node.op_type for node in result.model.graph.node}.isdisjoint({"Transpose", "Identity"})
    assert sum(np.prod(each.dims) >= w.size for each in result.model.graph.initializer) == 1


def test_layers_that_share_weights_store_them_once():
    text = "g (float[N,32] x) => (float[N,32] y) { a = MatMul(x, w) h = Tanh(a) y = MatMul(h, w) }"
    x = normal(64, 32) * np.float32(np.where(np.arange(32), 1, 40))
    result = onnx_amp.convert(parse(text, w=weight(32, 32)), data={"x": x}, **ANY_DRIFT)
    assert (result.report.summary.eight_bit_share, len(stored_in_eight_bits(result.model))) == (1, 1)


@pytest.mark.parametrize(
    ("precision", "body", "shape", "reason"),
    [
        ("fp8", "y = Conv(x, w)", (32, 32, 7, 7), "a window of more than 32"),
        ("fp8", "y = Conv(x, w)", (24, 32, 1, 1), "multiples of 16"),
        ("int8", "y = Conv<group=2>(x, w)", (32, 16, 1, 1), "grouped"),
        ("int8", "y = ConvTranspose(x, w)", (32, 32, 1, 1), "only a Conv"),
        ("int8", "y = MatMul(x, w)", (8, 8), "fewer than 16"),
        ("int8", "y = MatMul(x, w)", (32, 8, 8), "not one matrix"),
        ("int8", "y = MatMul(w, x)", (8, 8), "first operand"),
        ("int8", "s = Shape(x) c = ConstantOfShape(s) y = Conv(c, w)", (32, 32, 1, 1), "depends on no input"),
        ("int8", "s = Mul(x, w) y = MatMul(x, s)", (8,), "not a constant"),
    ],
)
def test_a_product_that_is_left_out_has_its_reason(precision, body, shape, reason):
    model = with_names(parse(f"g (float[N,32,8,8] x) => (float[?,?,?,?] y) {{ {body} }}", w=normal(*shape, scale=0.1)))
    decision = onnx_amp.convert(model, precision=precision, data={"x": normal(16, 32, 8, 8)}).plan.nodes["y"]
    assert (decision.precision, decision.quantisation) == ("fp16", None)
    assert decision.reason.startswith("not in 8 bits: ")
    assert reason in decision.reason


@pytest.mark.slow
def test_a_branch_takes_eight_bits_if_a_sample_ran_it():
    text = """g (float[8,32] x, bool go) => (float[8,32] y) { y = If(go) <
        then_branch = a () => (float[8,32] taken) { taken = MatMul(x, u) },
        else_branch = b () => (float[8,32] idle) { idle = MatMul(x, v) }> }"""
    model = with_names(parse(text, u=weight(32, 32), v=weight(32, 32, 2)))
    loudness = np.float32([100] + [1] * 7)[:, None]
    data = [{"x": loudness * normal(8, 32, seed=seed), "go": np.array(True)} for seed in range(4)]
    result = onnx_amp.convert(model, precision="int8", data=data)
    taken, idle = (each for each in result.plan.nodes.values() if each.op == "MatMul")
    assert str(taken.quantisation.activation) == "int8 per token"
    assert idle.reason == "not in 8 bits: no sample that sets the scales ran it"
    assert onnx_amp.build(result.model, plan=result.plan).engine.audit.quantised == 1


@pytest.mark.parametrize("make", [causal, encoder_decoder])
def test_a_folder_takes_eight_bits_under_a_budget_of_its_kl(make, tmp_path):
    source, out = make(tmp_path / "source"), tmp_path / "out"
    result = onnx_amp.convert(
        source, out, precision="int8", data=PROMPTS, max_new_tokens=6, save_plan=tmp_path / "plan.json"
    )
    report = result.report
    assert report.summary.eight_bit_share > 0.5
    assert {check.name: check.limit for check in report.checks}["mean-kl of logits"] == pytest.approx(2.5e-2)
    assert onnx_amp.validate(source, out, PROMPTS, max_new_tokens=6).passed
    onnx_amp.convert(source, tmp_path / "again", plan=tmp_path / "plan.json")
    for path in out.glob("*.onnx"):
        onnx.checker.check_model(path, full_check=True)
        assert stored_in_eight_bits(onnx.load(path))
        assert path.read_bytes() == (tmp_path / "again" / path.name).read_bytes()


@pytest.mark.slow
def test_the_branches_of_a_merged_decoder_share_their_weights_and_run_in_8_bit_kernels(tmp_path):
    source, out = encoder_decoder(tmp_path / "source", separate=False), tmp_path / "out"
    plan = onnx_amp.convert(source, out, data=PROMPTS, max_new_tokens=6, **ANY_DRIFT).plan
    assert len(stored_in_eight_bits(onnx.load(out / "decoder_model_merged.onnx"))) == 6
    engines = onnx_amp.build(out, data=PROMPTS, max_new_tokens=6, plan=plan).engines.values()
    assert [(each.audit.quantised, each.audit.not_quantised) for each in engines] in (
        [(10, []), (1, [])],
        [(1, []), (10, [])],
    )


def test_a_stream_takes_eight_bits_around_its_state():
    text = """g (float[1,32] x, float[1,32] state) => (float[1,32] y, float[1,32] next) {
        a = MatMul(x, u) b = MatMul(state, v) next = Add(a, b) y = MatMul(next, w) }"""
    rotation = np.linalg.qr(normal(32, 32))[0]
    model = with_names(parse(text, u=weight(32, 32), v=0.99 * rotation, w=weight(32, 32, 2)))
    steps = [{"x": normal(1, 32, seed=seed)} for seed in range(128)]
    result = onnx_amp.convert(model, precision="int8", data=steps, state="next=state", max_drift=3e-2)
    assert [name for name, each in result.plan.nodes.items() if each.quantisation] == ["a", "y"]
    assert "drift along the stream" in [check.name for check in result.report.checks_that("passed")]


def test_a_stream_is_judged_on_steps_that_set_no_scale():
    """Its second half is four times as loud, which clips."""
    text = "g (float[1,32,1] x, float[1,32,1] state) => (float[1,32,1] next) { a = Conv(x, k) next = Max(a, state) }"
    steps = [{"x": normal(1, 32, 1, seed=seed, scale=1 + 3 * (seed >= 32))} for seed in range(64)]
    model = parse(text, k=weight(32, 32)[..., None])
    validation = onnx_amp.convert(model, data=steps, state="next=state", **ANY_DRIFT).report.validation
    assert (validation.samples, validation.drift > 0.1) == (32, True)


def test_borders_make_the_choice_prefer_whole_blocks():
    """Every other layer of a chain errs a little less, and half of them fit."""
    names = list("abcdefgh")
    costs, errors = dict.fromkeys(names, 1.0), {(name,): 1 + 0.01 * (place % 2) for place, name in enumerate(names)}
    borders = dict.fromkeys(pairwise(names), 0.25)
    scattered, whole = cheapest(costs, errors, 4.1), cheapest(costs, errors, 4.1, borders)
    assert (scattered, whole) == (set("bdfh"), set("efgh"))
    assert cost_of(costs, borders, whole) < cost_of(costs, borders, scattered)


def test_a_layer_that_gains_less_than_its_borders_cost_stays_in_16_bits():
    costs, errors = {"a": 1.0, "b": 0.1, "c": 1.0}, {("a",): 9.0, ("b",): 0.0, ("c",): 9.0}
    assert cheapest(costs, errors, 1.0) == {"a", "c"}
    assert cheapest(costs, errors, 1.0, {("a", "b"): 0.25, ("b", "c"): 0.25}) == {"a", "b", "c"}


@pytest.mark.parametrize(("max_drift", "is_worth_it"), [(5e-2, True), (2e-3, False)])
def test_the_closing_table_says_when_fp16_is_the_better_choice(max_drift, is_worth_it):
    model = parse("g (float[N,32] x) => (float[N,32] y) { y = MatMul(x, w) }", w=weight(32, 32))
    text = shown(onnx_amp.convert(model, precision="int8", data={"x": normal(32, 32)}, max_drift=max_drift).report)
    assert ("Every layer that can be quantised is INT8." in text) == is_worth_it
    assert ("FP16 is the better choice" not in text) == is_worth_it
    assert ("on 16 held-out samples" in text and "up to 17.1% of inputs" in text) == is_worth_it
