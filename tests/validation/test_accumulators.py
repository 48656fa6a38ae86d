"""The verdict holds with either accumulator, and an FP32 one is the first remedy."""

import numpy as np
import onnx
import pytest

import onnx_amp
from onnx_amp.checks import Status
from tests.graphs import normal, parse, weight

TERMS = 16_384
DATA = [{"x": normal(4, TERMS, seed=seed)} for seed in range(2)]


@pytest.fixture(scope="module")
def model():
    text = f"g (float[4,{TERMS}] x) => (float[4,64] y) {{ long = MatMul(x, w) y = MatMul(long, v) }}"
    model = parse(text, w=weight(TERMS, 64), v=weight(64, 64))
    for node in model.graph.node:
        node.name = node.output[0]
    return model


def accumulating(plan):
    return [name for name, decision in plan.nodes.items() if decision.fp32_accumulator]


def check_of(report):
    return next((check for check in report.checks if check.name == "FP16 accumulators"), None)


def test_a_long_sum_keeps_16_bit_weights_and_gets_an_fp32_accumulator(model, tmp_path):
    result = onnx_amp.convert(model, data=DATA, max_drift=2e-3, save_plan=tmp_path / "plan.json")
    assert accumulating(result.plan) == ["long"]
    assert {tensor.data_type for tensor in result.model.graph.initializer} == {onnx.TensorProto.FLOAT16}
    assert (result.report.summary.mac_share, result.report.summary.fp32_accumulators) == (1, 1)
    assert onnx_amp.convert(model, plan=tmp_path / "plan.json").model == result.model

    again = onnx_amp.validate(model, result.model, DATA, max_drift=2e-3, min_share=1)
    assert again.passed
    assert again.validation.low_sums.products == 1


def test_validate_fails_a_model_that_is_within_budget_only_with_fp32_sums(model):
    converted = onnx_amp.convert(model).model
    report = onnx_amp.validate(model, converted, DATA, max_drift=2e-3)
    assert report.validation.drift < 2e-3 < report.validation.low_sums.drift
    assert not report.passed
    assert "--accumulate" in check_of(report).detail
    assert onnx_amp.validate(model, converted, DATA, max_drift=2e-3, target="onnxruntime").passed


def test_none_is_asked_for_where_the_budget_needs_none(model):
    result = onnx_amp.convert(model, data=DATA)
    assert (accumulating(result.plan), check_of(result.report).status) == ([], Status.PASSED)


def test_without_accumulators_the_search_goes_to_fp32(model):
    plan = onnx_amp.convert(model, data=DATA, max_drift=2e-3, accumulate="low").plan
    assert (accumulating(plan), plan.nodes["long"].precision) == ([], "fp32")


def test_all_are_given_on_request(model):
    result = onnx_amp.convert(model, data=DATA, accumulate="fp32")
    assert (accumulating(result.plan), check_of(result.report)) == (["long", "y"], None)


@pytest.mark.parametrize("options", [{"target": "onnxruntime"}, {"precision": "bf16"}, {"weights_only": True}])
def test_a_product_that_always_sums_in_fp32_is_left_alone(model, options):
    result = onnx_amp.convert(model, data=DATA, accumulate="fp32", **options)
    assert (accumulating(result.plan), check_of(result.report)) == ([], None)


def test_a_model_that_is_mixed_already_can_be_given_them(model):
    result = onnx_amp.convert(onnx_amp.convert(model).model, accumulate="fp32")
    assert result.report.summary.fp32_accumulators == 2


def test_fp32_goes_only_to_what_no_accumulator_mends():
    """Rounding `near` loses its differences, whatever sums them."""
    text = f"""g (float[4,{TERMS}] x, float[4,32] near) => (float[4,64] y, float[4,32] z) {{
        y = MatMul(x, w) z = MatMul(near, contrast) }}"""
    model = parse(text, w=weight(TERMS, 64), contrast=np.eye(32) - np.roll(np.eye(32), 1, 0))
    data = [{**feeds, "near": 100 + normal(4, 32, seed=seed)} for seed, feeds in enumerate(DATA)]
    result = onnx_amp.convert(model, data=data, max_drift=2e-3)
    assert [(each.precision, each.fp32_accumulator) for each in result.plan.nodes.values()] == [
        ("fp16", True),
        ("fp32", False),
    ]


def test_a_few_samples_speak_for_all_only_far_within_the_budget():
    model = parse("g (float[4,1024] x) => (float[4,64] y) { y = MatMul(x, w) }", w=weight(1024, 64))
    data, converted = [{"x": normal(4, 1024, seed=seed)} for seed in range(6)], onnx_amp.convert(model).model
    loose, tight = (onnx_amp.validate(model, converted, data, max_drift=limit).validation for limit in (1e-2, 1.5e-3))
    assert loose.low_sums.items < tight.low_sums.items == tight.items


def test_a_plan_cannot_give_an_accumulator_to_an_fp32_product(model, tmp_path):
    onnx_amp.convert(model, accumulate="fp32", save_plan=(path := tmp_path / "plan.json"))
    path.write_text(path.read_text().replace('"MatMul", "precision": "fp16"', '"MatMul", "precision": "fp32"'))
    with pytest.raises(onnx_amp.InputError, match="only an FP16 product"):
        onnx_amp.convert(model, plan=path)
