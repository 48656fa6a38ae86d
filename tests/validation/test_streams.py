"""With --state, each model runs on its own state, and the budget holds over the whole stream."""

import numpy as np
import pytest

import onnx_amp
from tests.conversion import casts, kept, low
from tests.graphs import normal, parse, weight, with_names

STREAM = {"x": normal(1024, 1, 8) + 1}
STATE = "h_out=h_in"
NEAR = 0.9998 * np.eye(16)
NEAR[0, 1] = 0.01  # It now lengthens some states, so the planner does not take it for a decay.


def recurrence(update="kept = Mul(h_in, decay) h_out = Add(kept, u)", batch="1"):
    text = f"""g (float[{batch},8] x, float[{batch},16] h_in) => (float[{batch},16] y, float[{batch},16] h_out) {{
        u = MatMul(x, w) {update} y = MatMul(h_out, v) }}"""
    weights = {"w": weight(8, 16) / 100, "v": weight(16, 16), "decay": np.full(16, 0.9998), "near": NEAR}
    return with_names(parse(text, **{name: array for name, array in weights.items() if name in text}))


def validated(model, candidate, data=STREAM, **options):
    return onnx_amp.validate(model, candidate, data, runtime="emulated", **{"state": STATE} | options)


def all_low(model):
    return onnx_amp.convert(model, lower_ops="*").model


def test_an_error_that_adds_up_passes_for_one_step_and_fails_over_a_stream():
    model = recurrence()
    one_step = validated(model, all_low(model), {"x": normal(16, 1, 8), "h_in": normal(16, 1, 16)}, state=None)
    assert one_step.passed
    assert any(f"--state {STATE}" in warning for warning in one_step.warnings)
    report = validated(model, all_low(model))
    assert "drift along the stream" in [check.name for check in report.checks_that("failed")]
    first, *_, last = report.validation.steps
    assert (last.step, last.drift > 20 * first.drift) == (1024, True)
    assert not any("--state" in warning for warning in report.warnings)


@pytest.mark.parametrize("data", [None, STREAM], ids=["no samples", "samples"])
def test_convert_keeps_the_states_arithmetic_and_lowers_its_products(data):
    result = onnx_amp.convert(recurrence(), state=STATE, data=data)
    assert (low(result), kept(result), result.report.search) == ({"u", "y"}, {"kept", "h_out"}, None)
    assert validated(recurrence(), result.model).passed


@pytest.mark.slow
def test_the_search_mends_a_state_that_goes_through_a_product():
    model = recurrence("kept = MatMul(h_in, near) h_out = Add(kept, u)")
    result = onnx_amp.convert(model, state=STATE, data=STREAM)
    assert "kept" in result.report.search.kept
    assert {"u", "y"} <= low(result)
    assert validated(model, result.model).passed


def test_a_late_fault_does_not_hide_behind_the_early_steps():
    fault = "late = Greater(x, limit) bad = ReduceMax(late) scale = Where(bad, wrong, right) y = Mul(exact, scale)"
    text = """g (float[1,8] x, float[1,8] h_in) => (float[1,8] y, float[1,8] h_out) {{
        h_out = Tanh(h_in) exact = Tanh(x) {} }}"""
    model = parse(text.format("y = Identity(exact)"))
    broken = parse(text.format(fault), opset=20, limit=50.0, wrong=1.03, right=1.0)
    x = normal(1024, 1, 8)
    x[-64:, 0, 0] = 100
    assert [check.name for check in validated(model, broken, {"x": x}).checks_that("failed")] == [
        "drift along the stream"
    ]


def test_calibration_sees_the_real_state():
    result = onnx_amp.convert(recurrence(), state=STATE, data={"x": STREAM["x"] * 1e4})
    assert {each.tensor: each.peak for each in result.report.peaks}["h_in"] > 65504
    assert result.plan.nodes["y"].shifts


@pytest.mark.parametrize("batch", ["1", "batch", "?"])
def test_the_state_starts_from_the_first_sample_or_from_zeros(batch):
    model, steps = recurrence(batch=batch), [{"x": x} for x in STREAM["x"][:4]]
    for start, peak in ({}, 1), ({"h_in": np.full((1, 16), 500, np.float32)}, 500):
        report = onnx_amp.convert(model, state=STATE, data=[steps[0] | start, *steps[1:]]).report
        assert peak - 1 < {each.tensor: each.peak for each in report.peaks}["h_out"] < peak
        assert any("a stream of 4 steps" in warning for warning in report.warnings)


def cached():
    text = """g (float[1,1,16] x, float[1,past,16] "past.0") => (float[1,1,16] y, float[1,total,16] "present.0") {
        n = Tanh(x) k = MatMul(n, w) "present.0" = Concat<axis=1>("past.0", k) t = Transpose<perm=[0,2,1]>("present.0")
        s = MatMul(k, t) p = Softmax(s) y = MatMul(p, "present.0") }"""
    return with_names(parse(text, w=weight(16, 16)))


def test_a_cache_starts_empty_takes_one_type_at_both_ends_and_is_proved():
    result = onnx_amp.convert(cached(), state="present.*=past.*", io="past.*", data={"x": normal(200, 1, 1, 16)})
    graph = result.model.graph
    types = {value.name: value.type.tensor_type.elem_type for value in (*graph.input, *graph.output)}
    assert types == {"x": 1, "y": 1, "past.0": 10, "present.0": 10}
    assert not any(name.startswith(("past", "present")) for node in casts(result.model) for name in node.input)
    assert result.report.proof.first is None
    assert onnx_amp.convert(cached(), plan=result.plan).model == result.model


def test_a_state_that_grows_without_limit_is_not_proved():
    assert onnx_amp.convert(recurrence(), state=STATE, input_range="x=-1:1").report.proof.first.tensor == "h_out"


def test_diagnose_traces_the_worst_step():
    report = onnx_amp.diagnose(recurrence(), all_low(recurrence()), STREAM, state=STATE)
    assert (report.passed, report.diagnosis.sample) == (False, "step 1024")


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"state": "h_in=h_out"}, "The output comes first: h_out=h_in"),
        ({"state": "h_ot=h_in"}, "no output 'h_ot'"),
        ({"state": "h_out=h"}, "no input 'h'"),
        ({"state": "h_out=x"}, "does not fit"),
        ({"state": "h_out"}, "OUTPUT=INPUT"),
        ({"state": "h*=h_in"}, "as many"),
        ({"state": [STATE, "y=h_in"]}, "more than one"),
        ({"io": "lwo"}, "no floating-point input or output is named 'lwo'"),
    ],
)
def test_a_mistake_is_named(options, complaint):
    with pytest.raises(onnx_amp.InputError, match=complaint):
        onnx_amp.convert(recurrence(), **options)
