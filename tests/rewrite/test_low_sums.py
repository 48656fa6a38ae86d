"""The emulated FP16 accumulator, held to one that really is rounded after every 16 terms."""

import numpy as np
import pytest

import onnx_amp
from onnx_amp.rewrite.emulation import emulate
from onnx_amp.runtimes.cpu import CpuRunner
from tests.graphs import normal, parse


def half(array):
    with np.errstate(over="ignore"):
        return np.asarray(array).astype(np.float16).astype(np.float32)


def tensor_core(left, right):
    total = np.zeros((len(left), right.shape[1]), np.float32)
    for start in range(0, len(right), 16):
        total = half(total + left[:, start : start + 16] @ right[start : start + 16])
    return total


def run(model, sums_in_fp16=True, **feeds):
    converted = onnx_amp.convert(model, lower_nodes="*").model
    with CpuRunner(emulate(converted, sums_in_fp16=sums_in_fp16)) as runner:
        return runner.infer(feeds)["y"]


def error(found, truth):
    return np.linalg.norm(found - truth) / np.linalg.norm(truth)


def operands(kind, terms):
    left, right = normal(32, terms), normal(terms, 48, seed=1)
    if kind == "positive":
        left, right = abs(left), abs(right) / terms**0.5
    elif kind == "cancelling":  # the sum climbs for half of the way, and comes back
        left, right = abs(left), abs(right) * np.sign(np.arange(terms) - terms / 2)[:, None]
    elif kind == "outlier":
        left[:, terms // 3] *= 100
    return half(left), half(right / terms**0.5)


@pytest.mark.slow
@pytest.mark.parametrize("terms", [48, 100, 768, 8192, 40_000])
@pytest.mark.parametrize("kind", ["signed", "positive", "cancelling", "outlier"])
def test_a_matrix_product_drifts_as_on_a_tensor_core(kind, terms):
    left, right = operands(kind, terms)
    model = parse(f"g (float[32,{terms}] x) => (float[32,48] y) {{ y = MatMul(x, w) }}", w=right)
    truth = left.astype(np.float64) @ right
    assert 1 / 1.5 < error(run(model, x=left), truth) / error(tensor_core(left, right), truth) < 1.5


@pytest.mark.parametrize(("channels", "taps", "offset"), [(64, 3, 0), (3, 7, 0), (256, 1, 0), (32, 3, 50)])
def test_a_convolution_drifts_as_on_a_tensor_core(channels, taps, offset):
    """With an offset, the taps are an edge filter's: the result is small, and the sums on the way are not."""
    image, kernel = half(normal(2, channels, 12, 12) + offset), normal(16, channels, taps, taps, seed=1, scale=0.1)
    kernel = half(kernel - bool(offset) * kernel.mean((2, 3), keepdims=True))
    model = parse(f"g (float[2,{channels},12,12] x) => (float[2,16,h,w] y) {{ y = Conv(x, k) }}", k=kernel)
    windows = np.lib.stride_tricks.sliding_window_view(image, (taps, taps), (2, 3))
    left = windows.transpose(0, 2, 3, 4, 5, 1).reshape(-1, channels * taps**2)
    right = kernel.transpose(2, 3, 1, 0).reshape(-1, 16)
    found, truth = run(model, x=image).transpose(0, 2, 3, 1).reshape(-1, 16), left.astype(np.float64) @ right
    assert 1 / 1.5 < error(found, truth) / error(tensor_core(left, right), truth) < 1.5


FORMS = {
    "gemm": ("y = Gemm<transB=1, alpha=0.5, beta=2.0>(x, w, b)", (8, 256), {"w": (24, 256), "b": (24,)}),
    "gemm of a transpose": ("y = Gemm<transA=1>(x, w, b)", (256, 8), {"w": (256, 24), "b": (1,)}),
    "vector": ("y = MatMul(x, w)", (4, 64, 256), {"w": (256,)}),
    "activations": ("t = Transpose<perm=[0,2,1]>(x) y = MatMul(t, x)", (2, 256, 8), {}),
    "einsum": ('y = Einsum<equation="...hd,hdo->...o">(x, w)', (8, 4, 64), {"w": (4, 64, 24)}),
    "groups": ("y = Conv<group=4, pads=[1,1,1,1]>(x, w, b)", (1, 128, 6, 6), {"w": (8, 32, 3, 3), "b": (8,)}),
    "one long filter": ("y = Conv<strides=[16]>(x, w)", (1, 1, 1024), {"w": (8, 1, 512)}),
    "transposed": ("y = ConvTranspose<strides=[2], group=2>(x, w, b)", (1, 256, 9), {"w": (256, 4, 4), "b": (8,)}),
}


@pytest.mark.parametrize(("form", "opset"), [*((form, 18) for form in FORMS), ("gemm", 7), ("activations", 9)])
def test_each_form_of_product_keeps_its_meaning_at_dynamic_shapes(form, opset):
    text, shape, weights = FORMS[form]
    axes = ",".join(f"axis{n}" for n in range(len(shape)))
    model = parse(
        f"g (float[{axes}] x) => (y) {{ {text} }}",
        opset=opset,
        **{name: half(normal(*size, seed=1, scale=0.1)) for name, size in weights.items()},
    )
    x = half(normal(*shape))
    with CpuRunner(model) as runner:
        truth = runner.infer({"x": x})["y"]
    assert 1.3 * error(run(model, False, x=x), truth) < error(run(model, x=x), truth) < 2e-3


def test_a_sum_of_no_terms_is_zero():
    model = parse("g (float[2,n] x, float[n,3] v) => (float[2,3] y) { y = MatMul(x, v) }")
    assert np.array_equal(run(model, x=normal(2, 0), v=normal(0, 3)), np.zeros((2, 3)))


def test_a_sum_overflows_on_the_way_to_a_result_that_fits():
    model = parse("g (float[1,64] x) => (float[1,1] y) { y = MatMul(x, w) }", w=np.repeat([[50.0], [-50.0]], 32, 0))
    x = np.full((1, 64), 50, np.float32)
    assert run(model, False, x=x) == 0
    assert not np.isfinite(run(model, x=x))
