"""Attention on the real builder: what fuses, and what the audit says of a block that does not."""

import numpy as np
import pytest

import onnx_amp
from tests.graphs import normal, parse, weight, with_names

pytestmark = pytest.mark.slow

RANGE = {"min_shapes": "x:1x1x128,mask:1x1x1x1", "max_shapes": "x:1x64x128,mask:1x1x64x64"}
LOWEST = np.finfo(np.float32).min
TWICE = "Where(mask, zero, hidden) bias = Add(once, once)"
GUARDED = "bad = IsNaN(p) safe = Where(bad, zero, p)"


def attention(
    after_softmax=GUARDED,
    *,
    hidden=-np.inf,
    masks="Where(mask, zero, hidden) bias = Identity(once)",
    head=64,
    also_returns="",
):
    heads = " ".join(
        f"{x}0 = MatMul(x, w{x}) {x}1 = Reshape({x}0, split) {x} = Transpose<perm={order}>({x}1)"
        for x, order in (("q", [0, 2, 1, 3]), ("k", [0, 2, 3, 1]), ("v", [0, 2, 1, 3]))
    )
    text = f"""g (float[1,n,128] x, bool[1,1,n,n] mask) => (float[1,n,128] y{also_returns}) {{ {heads}
        scores = MatMul(q, k) scaled = Mul(scores, scale) once = {masks} masked = Add(scaled, bias)
        p = Softmax(masked) {after_softmax} context = MatMul(safe, v)
        joined = Transpose<perm=[0,2,1,3]>(context) flat = Reshape(joined, merge) y = MatMul(flat, wo) }}"""
    weights = {f"w{x}": weight(128, 128, seed) for seed, x in enumerate("qkvo")}
    shapes = {"split": [1, -1, 128 // head, head], "merge": [1, -1, 128]}
    return with_names(parse(text, zero=0.0, hidden=hidden, scale=0.125, **shapes, **weights))


def built(model, shapes=RANGE, **options):
    result = onnx_amp.convert(model, **options)
    return onnx_amp.build(result.model, plan=result.plan, **shapes)


@pytest.mark.parametrize("options", [{}, {"precision": "bf16"}, {"accumulate": "fp32"}])
@pytest.mark.parametrize("hidden", [-np.inf, LOWEST])
def test_attention_with_a_nan_guard_fuses(hidden, options):
    report = built(attention(hidden=hidden), **options)
    audit = report.engine.audit
    assert (audit.attention_blocks, audit.fused_attention, audit.unfused, report.warnings) == (1, 1, [], [])


@pytest.mark.parametrize(
    ("form", "is_dropped", "is_low"),
    [
        ({"hidden": -np.inf}, False, True),
        ({"hidden": LOWEST}, True, False),
        ({"hidden": -1e4}, True, False),
        ({"hidden": LOWEST, "masks": TWICE}, False, False),  # which add up to -inf
    ],
)
def test_a_row_that_is_masked_whole_keeps_its_answer(form, is_dropped, is_low):
    model, mask = attention(**form), np.tril(np.ones((1, 1, 16, 16), bool), -1)
    result = onnx_amp.convert(model, data=[{"x": normal(1, 16, 128), "mask": mask}])
    assert result.report.search is None
    assert (result.plan.nodes["safe"].dropped, result.plan.nodes["p"].is_low) == (is_dropped, is_low)
    assert onnx_amp.convert(model, plan=result.plan).model == result.model
    assert onnx_amp.inspect(result.model, plan=result.plan).plan == result.plan


def test_a_plan_cannot_drop_a_guard_that_can_fire():
    plan = onnx_amp.convert(attention(hidden=LOWEST)).plan
    with pytest.raises(onnx_amp.InputError, match="a guard that never fires"):
        onnx_amp.convert(attention(), plan=plan)


@pytest.mark.parametrize("options", [{"target": "onnxruntime"}, {"keep_ops": "Softmax"}, {"keep_nodes": "context"}])
def test_the_softmax_stays_fp32_where_nothing_would_fuse_or_on_request(options):
    assert onnx_amp.convert(attention(), **options).plan.nodes["p"].precision == "fp32"


@pytest.mark.parametrize(
    ("model", "options", "cause"),
    [
        (attention(), {"level": "OD"}, "an FP32 Softmax comes before a NaN guard"),
        (attention(hidden=LOWEST, masks=TWICE), {}, "an FP32 Softmax comes before a NaN guard"),
        (attention("safe = Identity(p)"), {"keep_nodes": "scores,scaled"}, "one of its two products is FP32"),
        (attention("safe = Identity(p)", head=8), {}, "its head size is 8"),
        (attention("safe = Identity(p)", also_returns=", float[1,2,n,n] p"), {}, "the probabilities are returned"),
    ],
)
def test_a_block_that_does_not_fuse_is_told_with_its_cause(model, options, cause):
    report = built(model, **options)
    [warning] = report.warnings
    assert report.engine.audit.fused_attention == 0
    assert warning.startswith("1 of 1 attention block did not fuse")
    assert cause in warning


def test_the_remedy_for_a_nan_guard_works():
    assert built(attention(hidden=LOWEST, masks=TWICE), lower_ops="Softmax,IsNaN").engine.audit.fused_attention == 1


def test_a_profile_in_which_nothing_fuses_is_named():
    [warning] = built(attention(), {"profiles": ["n=1:32:64", "n=1"]}).warnings
    assert "profile 1" in warning


def test_nothing_is_expected_to_fuse_in_fp32():
    assert onnx_amp.build(attention("safe = Identity(p)"), **RANGE).warnings == []
