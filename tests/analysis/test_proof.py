"""The check `overflow`: what is proved, what is cured, and what is never called proved."""

import numpy as np
import onnx
import pytest

import onnx_amp
from onnx_amp.reports.headline import headline
from tests.conversion import converted, drift, kept, low, run, unscaled
from tests.graphs import normal, parse, weight, with_names

WIDTH = 64
RMS = """@squares = Pow(#, two) @power = ReduceMean(@squares, last) @guarded = Add(@power, eps) @root = Sqrt(@guarded)
    @inverse = Reciprocal(@root) @ = Mul(#, @inverse)"""


def text_model(gain=60.0):
    """Token 0 lines up with a column of each layer, and overflows. The other tokens stay far below."""
    first, second = RMS.replace("@", "n").replace("#", "e"), RMS.replace("@", "z").replace("#", "stream")
    text = f"""g (int64[B,S] ids) => (float[B,S,{WIDTH}] y) {{ e = Gather(table, ids) {first} a = MatMul(n, up)
        r = Relu(a) b = MatMul(r, down) stream = Add(e, b) {second} y = MatMul(z, out) }}"""
    table, up, down = normal(100, WIDTH), weight(WIDTH, WIDTH), weight(WIDTH, WIDTH, 2)
    table[1:, 0], table[0] = 0, np.eye(WIDTH)[0]
    up[0], down[:, 0] = 1, 1
    weights = {"table": table, "up": up * gain / 10, "down": down * gain, "out": weight(WIDTH, WIDTH, 3)}
    return with_names(parse(text, **weights, two=2.0, eps=1e-6, last=[-1]))


MILD, HARD = {"ids": np.arange(1, 9)[None]}, {"ids": np.array([[0, 1]])}


def overflow(report):
    [check] = [check for check in report.checks if check.name == "overflow"]
    return check


def layer(body="y = MatMul(x, w)", inputs="float[4,16] x", **weights):
    return with_names(parse(f"g ({inputs}) => (float[4,16] y) {{ {body} }}", **{"w": weight(16, 16)} | weights))


@pytest.mark.parametrize("data", [None, MILD], ids=["no samples", "thin samples"])
def test_the_weights_show_what_no_sample_does(data):
    model = text_model()
    assert not np.isfinite(run(unscaled(model), HARD)["y"]).all()
    result = converted(model, HARD, within=2e-3, data=data)
    assert (overflow(result.report).status, result.report.summary.mac_share) == ("passed", 1)
    assert "Overflow is proved impossible" in headline(result.report).sentence
    assert result.report.verdict == ("passed" if data else "unchecked")
    assert drift(run(result.model, MILD)["y"], run(model, MILD)["y"]) < 2e-3


def test_a_model_that_fits_as_it_is_is_not_touched():
    result = converted(text_model(gain=3))
    assert overflow(result.report).status == "passed"
    assert not any(decision.rule == "range" for decision in result.plan.nodes.values())


def test_inspect_judges_any_mixed_model():
    proved, careless = (onnx_amp.inspect(each) for each in (converted(text_model()).model, unscaled(text_model())))
    assert (overflow(proved).status, overflow(careless).status) == ("passed", "not run")
    assert careless.proof.first.tensor == "b"
    assert 0 < careless.proof.proved < careless.proof.tensors
    assert proved.verdict == "unchecked"  # nothing measured its accuracy
    assert onnx_amp.inspect(text_model()).checks == []


def test_a_replayed_plan_is_checked_against_retrained_weights():
    plan = converted(text_model(gain=3)).plan
    same, retrained = (onnx_amp.convert(text_model(gain), plan=plan).report for gain in (3, 60))
    assert (overflow(same).status, same.warnings) == ("passed", [])
    assert overflow(retrained).status == "not run"
    assert "does not suit these weights" in retrained.warnings[0]
    assert onnx_amp.convert(text_model(), plan=converted(text_model()).plan).report.warnings == []


@pytest.mark.parametrize("given", ["x=-3:3", ["x=-1e9:0", "x = -3 : 3"], {"x": (-3, 3)}, "*=-3:3", "x=0:1,x=-3:3"])
def test_a_float_input_needs_a_range(given):
    assert "--input-range" in overflow(converted(layer()).report).detail
    report = converted(layer(), input_range=given).report
    assert (overflow(report).status, report.proof.assumptions) == ("passed", ["'x' lies from -3 to 3"])


@pytest.mark.parametrize("given", ["x", "x=1", "x=3:-3", "x=0:inf", "x=nan:1", "=0:1", "z=0:1", {"x": 3}, 5])
def test_a_bad_range_is_refused(given):
    with pytest.raises(onnx_amp.InputError, match="--input-range"):
        onnx_amp.convert(layer(), input_range=given)


def test_samples_that_break_an_assumption_withdraw_the_proof():
    report = onnx_amp.convert(layer(), input_range="x=0:1", data={"x": normal(4, 16)}).report
    assert (overflow(report).status, report.proof.first.tensor) == ("not run", "x")
    assert "the samples take it" in overflow(report).detail


@pytest.mark.parametrize("name", ["counts", "pixel_mask"])
def test_an_integer_is_bounded_by_its_type_and_not_by_its_name(name):
    narrow, wide = (
        converted(layer(f"p = Cast<to=1>({name}) y = MatMul(p, w)", f"{kind}[4,16] {name}")).report
        for kind in ("uint8", "int64")
    )
    assert (overflow(narrow).status, narrow.proof.assumptions) == ("passed", [])
    assert {each.tensor: each.peak for each in narrow.bounds}["y"] > 255
    assert overflow(wide).status == "not run"


def test_partial_sums_count_though_they_cancel():
    w = np.tile(np.repeat([1.0, -1.0], 8)[:, None], 16)
    plan = converted(layer(w=w)).plan
    for level, status in (2000, "passed"), (9000, "not run"):
        report = onnx_amp.convert(layer(w=w), plan=plan, input_range=f"x={level}:{level}").report
        assert overflow(report).status == status
    assert "a sum on the way" in overflow(report).detail


def test_a_division_by_what_may_round_to_zero_is_not_proved():
    body = "h = MatMul(x, w) size = Abs(h) floor = Add(size, eps) q = Div(one, floor) t = Tanh(q) y = MatMul(t, w)"
    for eps, status in (0.0, "not run"), (1e-9, "passed"):
        assert overflow(converted(layer(body, eps=eps, one=1.0), input_range="x=-1:1").report).status == status


def test_a_norm_in_16_bits_bounds_nothing():
    body = f"{RMS.replace('@', 'n').replace('#', 'x')} y = MatMul(n, w)"
    model = layer(body, two=2.0, eps=1e-12, last=[-1])
    assert overflow(converted(model).report).status == "passed"
    assert overflow(converted(model, lower_ops="*", input_range="x=-1:1").report).status == "not run"


def test_a_mask_of_infinities_is_no_overflow():
    body = "h = MatMul(x, w) masked = Where(shown, h, fill) p = Softmax(masked) y = MatMul(p, w)"
    result = converted(layer(body, fill=-np.inf, shown=np.eye(4, 16, dtype=bool)), input_range="x=-1:1", level="O2")
    assert "masked" in low(result)
    assert overflow(result.report).status == "passed"


def test_inspect_says_how_to_bound_an_input_that_is_cast():
    assert "--input-range" in onnx_amp.inspect(converted(layer()).model).proof.first.why


def test_an_operator_with_no_rule_gives_unknown():
    report = converted(layer("t = Tan(x) y = MatMul(t, w)"), input_range="x=-1:1").report
    assert (report.proof.first.tensor, report.proof.first.why) == ("t", "it has no bound")


@pytest.mark.parametrize(("step", "status"), [("Tanh(p)", "passed"), ("Add(p, s)", "not run")])
def test_a_loop_is_proved_only_if_its_state_stays_bounded(step, status):
    body = f"""y = Loop(steps, , x) <body = b (int64 i, bool go, float[4,16] s) => (bool on, float[4,16] next) {{
        on = Identity(go) p = MatMul(s, w) next = {step} }}>"""
    report = converted(layer(body, "float[4,16] x, int64 steps"), input_range="x=-1:1").report
    assert overflow(report).status == status


def test_narrowed_inputs_and_outputs_must_fit_too():
    model = layer("t = Tanh(x) h = MatMul(t, w) y = Exp(h)", w=weight(16, 16) * 10)
    assert overflow(converted(model).report).status == "passed"
    assert converted(model, io="low").report.proof.first.tensor == "x"
    assert converted(model, io="low", input_range="x=-9:9").report.proof.first.tensor == "y"


def test_bounds_that_explode_cost_nothing():
    body = " ".join(f"c{n} = Conv<pads=[1,1,1,1]>(h{n}, k) h{n + 1} = Relu(c{n})" for n in range(12))
    text = f"g (float[1,16,8,8] h0) => (float[1,16,8,8] h12) {{ {body} }}"
    model = parse(text, k=normal(16, 16, 3, 3, scale=0.1))
    told, untold = converted(model, input_range="h0=-3:3"), converted(model)
    assert told.model == untold.model
    assert 0 < told.report.proof.proved < told.report.proof.tensors
    assert "the proof for every input stops at 'c4'" in overflow(told.report).detail
    assert 0 < told.report.proof.proved < told.report.proof.tensors


def test_a_cure_that_would_lose_the_weights_digits_is_not_free():
    """The range is so wide that the product needs 16 bits of shift."""
    result = converted(layer("h = MatMul(x, w) y = Tanh(h)"), input_range="x=-1e9:1e9")
    assert (result.plan.nodes["h"].shifts, kept(result) - {"y"}) == (None, set())
    assert overflow(result.report).status == "not run"


def test_weights_in_a_file_give_the_same_bounds(tmp_path):
    model = layer("h = Gemm<transB=1>(x, tall) y = MatMul(h, tall)", tall=weight(40_000, 16))
    in_memory = converted(model, input_range="x=-1:1").report.bounds
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True)
    assert onnx_amp.convert(tmp_path / "m.onnx", input_range="x=-1:1").report.bounds == in_memory
    exact = np.abs(weight(40_000, 16)).sum(1).max()
    assert exact < {each.tensor: each.peak for each in in_memory}["h"] < 1.05 * exact


@pytest.mark.parametrize(
    "ending",
    [
        "y = Acos(h)",
        "y = Atanh(h)",
        "big = Mul(h, hundred) y = Exp(big)",
        "wide = Cast<to=11>(h) log = Log(wide) y = Cast<to=1>(log)",
        "list = SequenceConstruct(h) again = SequenceAt(list, first) y = Log(again)",
        "on = Greater(h, hundred) count = Cast<to=1>(on) y = Reciprocal(count)",
    ],
)
def test_an_fp32_operator_that_rounding_can_push_out_of_its_domain_is_not_proved(ending):
    model = layer(f"h = MatMul(x, w) {ending}", hundred=100.0, first=0)
    assert "rounding before" in overflow(converted(model, input_range="x=-1:1").report).detail


def test_a_stale_declaration_of_an_output_bounds_no_sum():
    text = """g (float[n,16] x) => (float[4,16] t, float[1,16] y) {
        t = Tanh(x) total = ReduceSum(t, first) y = MatMul(total, w) }"""
    assert overflow(converted(parse(text, w=weight(16, 16), first=[0])).report).status == "not run"


@pytest.mark.parametrize("bad", [np.inf, -np.inf, np.nan])
def test_a_weight_that_has_overflowed_already_is_no_mask(bad):
    text = """g (float[4,16] x) => (float16[4,16] y) { t = Tanh(x) h = Cast<to=10>(t) raised = Add(h, bias)
        y = LayerNormalization(raised, gain) }"""
    model = parse(text, bias=np.float16([bad] + [0] * 15), gain=np.ones(16, np.float16))
    assert overflow(onnx_amp.inspect(model)).status == "not run"


def test_a_tensor_of_unknown_type_is_not_proved():
    text = "g (float[4] x) => (float[4] y) { t = Tanh(x) h = Cast<to=10>(t) p = own.Plugin(h) y = Cast<to=1>(p) }"
    assert overflow(onnx_amp.inspect(parse(text, imports='"own" : 1'))).status == "not run"
