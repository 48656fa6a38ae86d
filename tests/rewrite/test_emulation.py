"""The emulator against things that we did not write."""

import copy

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator
from onnxconverter_common.float16 import convert_float_to_float16

import onnx_amp
from onnx_amp.graph.tensors import streamed
from onnx_amp.rewrite.weights import converted as converted_weight
from tests.conversion import drift, plain_session, run
from tests.graphs import normal, parse, weight, with_names

SQUARE_ROOT = "g (float[1] x) => (float[1] y) { h = Cast<to=10>(x) s = Mul(h, h) r = Sqrt(s) y = Cast<to=1>(r) }"


def test_an_overflow_that_plain_onnx_runtime_hides():
    model, feeds = parse(SQUARE_ROOT), {"x": np.float32([1000])}
    assert plain_session(model).run(None, feeds)[0] == 1000
    assert run(model, feeds)["y"] == np.inf


@pytest.mark.parametrize(("element", "dtype"), [(10, np.float16), (16, ml_dtypes.bfloat16)])
def test_a_cast_down_and_back_rounds(element, dtype):
    model = parse(f"g (float[N] x) => (float[N] y) {{ h = Cast<to={element}>(x) y = Cast<to=1>(h) }}")
    x = normal(4096) * np.geomspace(1e-9, 1e6, 4096, dtype=np.float32)
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(run(model, {"x": x})["y"], x.astype(dtype).astype(np.float32))


@pytest.mark.parametrize(
    "body",
    [
        "a = Mul(x, x) b = Add(a, x) c = Sub(b, a) y = Div(c, a)",
        "a = Mul(x, x) b = Mul(a, a) c = Mul(b, b) d = Relu(c) y = Sqrt(d)",
        "a = MatMul(x, w) b = Transpose(a) c = Add(b, x) y = MatMul(c, w)",
    ],
)
def test_it_agrees_with_onnx_reference_in_fp16(body):
    model = parse(f"g (float16[8,8] x) => (float16[8,8] y) {{ {body} }}", w=weight(8, 8).astype(np.float16))
    feeds = {"x": normal(8, 8, scale=3).astype(np.float16)}
    with np.errstate(all="ignore"):
        (expected,) = ReferenceEvaluator(model).run(None, feeds)
    np.testing.assert_array_equal(run(model, feeds)["y"], expected.astype(np.float32))


def test_another_converters_model():
    model = with_names(parse("g (float[4,8] x) => (float[4,8] y) { h = MatMul(x, w) y = Tanh(h) }", w=weight(8, 8)))
    theirs = convert_float_to_float16(copy.deepcopy(model), keep_io_types=True)
    assert 1e-4 < onnx_amp.validate(model, theirs, {"x": normal(4, 8)}).validation.drift < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "dtype"), [("fp16", "float16"), ("bf16", "bfloat16")])
def test_its_drift_is_that_of_pytorchs_16_bit_kernels(precision, dtype):
    import torch

    torch.manual_seed(0)
    convolutions = [torch.nn.Conv2d(16, 16, 3, padding=1, bias=False) for _ in range(6)]
    network = torch.nn.Sequential(*(layer for conv in convolutions for layer in (conv, torch.nn.Tanh())))
    body = " ".join(f"c{i} = Conv<pads=[1,1,1,1]>(t{i}, k{i}) t{i + 1} = Tanh(c{i})" for i in range(6))
    kernels = {f"k{i}": conv.weight.detach().numpy() for i, conv in enumerate(convolutions)}
    model = parse(f"g (float[2,16,12,12] t0) => (float[2,16,12,12] t6) {{ {body} }}", opset=22, **kernels)
    x = normal(2, 16, 12, 12)
    emulated = onnx_amp.convert(model, precision=precision, level="O2", data={"t0": x}).report.validation.drift
    with torch.no_grad():
        exact = network(torch.from_numpy(x)).numpy()
        real = network.to(getattr(torch, dtype))(torch.from_numpy(x).to(getattr(torch, dtype))).float().numpy()
    assert emulated == pytest.approx(drift(real, exact), rel=0.2)


def test_large_weights_get_the_bits_that_numpy_gives():
    import onnx_ir as ir

    array = normal(700_000) * np.geomspace(1e-12, 1e7, 700_000, dtype=np.float32)
    narrow = converted_weight(streamed(ir.tensor(array)), ir.DataType(onnx.TensorProto.FLOAT16))
    with np.errstate(over="ignore"):
        assert narrow.tobytes() == array.astype(np.float16).tobytes()
