"""Models that ONNX Runtime's optimiser or quantiser wrote."""

import re

import numpy as np
import pytest

import onnx_amp
from tests.conversion import converted, drift, kept, low, run
from tests.graphs import normal, parse, weight, with_names

HEADS = "num_heads=4"
GROUPED = "GroupQueryAttention<num_heads=4, kv_num_heads=2"
WEIGHTS = {
    "w": weight(64, 64),
    "half": weight(64, 32),
    "qkv": weight(64, 192),
    "narrow": weight(64, 128),
    "b": normal(192),
    "b128": normal(128),
    "gain": normal(64, seed=1),
    "shift": normal(64, seed=2),
    "table": normal(16, 64),
    "ids": np.int32([[1, 5, 2, 7, 0, 3]] * 2),
    "mask": np.int32([[1] * 6, [1] * 4 + [0] * 2]),
    "lengths": np.int32([6, 4]),
    "last": np.int32([5, 5]),
    "total": np.int32(6),
    "bias": normal(2, 4, 6, 6),
    "past": normal(2, 2, 4, 3, 16),
    "cached": normal(2, 4, 3, 16),
    "cos": np.cos(normal(8, 8)),
    "sin": np.sin(normal(8, 8)),
    "packed": np.random.default_rng(0).integers(0, 256, (64, 2, 16)).astype(np.uint8),
    "steps": np.full(128, 0.03),
}
FORMS = {
    "Attention": f"f = MS.Attention<{HEADS}>(h, qkv, b)",
    "a mask": f"f = MS.Attention<{HEADS}>(h, qkv, b, mask)",
    "lengths": f"f = MS.Attention<{HEADS}, scale=0.1>(h, qkv, b, lengths, , bias)",
    "narrow keys": f"f = MS.Attention<{HEADS}, qkv_hidden_sizes=[32, 32, 64]>(h, narrow, b128)",
    "a past": f"f, more = MS.Attention<{HEADS}, unidirectional=1>(h, qkv, b, , past)",
    "a present": f"f, more = MS.Attention<{HEADS}, unidirectional=1>(h, qkv, b)",
    "MultiHeadAttention": f"f = MS.MultiHeadAttention<{HEADS}>(h, h, h, b, mask, bias)",
    "a cache": f"f, more, v = MS.MultiHeadAttention<{HEADS}, unidirectional=1>(h, h, h, , , , cached, cached)",
    "across": f"f = MS.MultiHeadAttention<{HEADS}>(h, cached, cached)",
    "GroupQueryAttention": f"k = MatMul(h, half) f, more, v = MS.{GROUPED}>(h, k, k, , , last, total)",
    "rotary": f"k = MatMul(h, half) f, more, v = MS.{GROUPED}, do_rotary=1>(h, k, k, , , last, total, cos, sin)",
    "SkipLayerNormalization": "f = MS.SkipLayerNormalization<epsilon=0.1>(h, x, gain, shift, gain)",
    "its sum": "f, , , more = MS.SkipSimplifiedLayerNormalization(h, x, gain)",
    "EmbedLayerNormalization": "e, m = MS.EmbedLayerNormalization(ids, , table, table, , gain, shift) f = Add(e, h)",
    "BiasGelu": "f = MS.BiasGelu(h, gain)",
    "MatMulNBits": "f = MS.MatMulNBits<K=64, N=64, bits=4, block_size=32>(h, packed, steps)",
}


def between_layers(nodes, **weights):
    rank = 5 if "MS.Attention" in nodes else 3 if "Skip" in nodes else 4
    outputs = "float[2, 6, 64] y" + (f", float[{', '.join('?' * rank)}] more" if "more" in nodes else "")
    nodes = f"h = MatMul(x, w) {nodes.replace('MS.', 'com.microsoft.')} y = MatMul(f, w)"
    used = {name: each for name, each in (WEIGHTS | weights).items() if name in re.findall(r"\w+", nodes)}
    return with_names(
        parse(f"g (float[2, 6, 64] x) => ({outputs}) {{ {nodes} }}", imports='"com.microsoft": 1', **used)
    )


def samples(scale=1.0):
    return [{"x": normal(2, 6, 64, seed=seed, scale=scale)} for seed in range(4)]


@pytest.mark.parametrize("form", FORMS)
def test_it_goes_low_for_onnx_runtime_and_is_emulated_with_the_same_meaning(form):
    model = between_layers(FORMS[form])
    result = converted(model, samples()[0], within=3e-3, target="onnxruntime", data=samples())
    assert not kept(result) and result.report.search is None
    assert result.report.summary.mac_share == 1
    assert not [each for each in result.report.warnings if "emulator" in each]


@pytest.mark.parametrize("form", ["Attention", "SkipLayerNormalization", "MatMulNBits"])
def test_for_tensorrt_it_stays_and_is_named(form):
    result = converted(between_layers(FORMS[form]))
    assert "f" in kept(result)
    assert [each for each in result.report.warnings if f"com.microsoft.{form} ('f')" in each and "TensorRT" in each]


@pytest.mark.parametrize("form", ["Attention", "MultiHeadAttention", "GroupQueryAttention", "rotary"])
def test_scores_that_overflow_inside_it_fail_and_are_repaired(form):
    model, data = between_layers(FORMS[form]), samples(300)
    forced = onnx_amp.convert(model, target="onnxruntime").model
    report = onnx_amp.validate(model, forced, data, target="onnxruntime", max_drift=1, stress=False)
    assert [check for check in report.checks if check.status == "failed" and "f_scores" in check.detail]
    assert "f" in kept(onnx_amp.convert(model, target="onnxruntime", data=data, max_drift=1, stress=False))


def test_large_scores_lose_their_digits():
    """The keys share an offset, which the Softmax would ignore if the scores were exact."""
    model = between_layers(f"f = MS.MultiHeadAttention<{HEADS}>(h, h, h, far)", far=np.repeat([0.0, 2048, 0], 64))
    forced = onnx_amp.convert(model, target="onnxruntime", lower_nodes="f").model
    assert drift(run(forced, samples()[0])["y"], run(model, samples()[0])["y"]) > 5e-2


def test_a_fused_norm_goes_low_only_where_its_squares_are_known_to_fit():
    model = between_layers(FORMS["SkipLayerNormalization"])
    assert "f" in kept(converted(model, target="onnxruntime"))
    assert "f" in kept(converted(model, target="onnxruntime", data=samples(300)))
    assert "e" in low(converted(between_layers(FORMS["EmbedLayerNormalization"]), target="onnxruntime"))
    forced = onnx_amp.convert(model, target="onnxruntime", lower_nodes="f").model
    assert onnx_amp.validate(model, forced, samples(), target="onnxruntime").passed
    assert not onnx_amp.validate(model, forced, samples(300), target="onnxruntime").passed
