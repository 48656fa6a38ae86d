import numpy as np
import pytest

import onnx_amp
from tests.graphs import normal, parse


@pytest.mark.parametrize(
    ("op", "x", "w", "macs"),
    [
        ("MatMul", "3,5,8", (8, 4), 3 * 5 * 8 * 4),
        ("MatMul", "N,T,8", (8, 4), 1 * 128 * 8 * 4),
        ("Gemm<transB=1>", "5,8", (4, 8), 5 * 8 * 4),
        ("Conv<group=2>", "1,4,6,6", (8, 2, 3, 3), 8 * 4 * 4 * 2 * 9),
        ("ConvTranspose", "1,4,6,6", (4, 8, 3, 3), 4 * 36 * 8 * 9),
        ('Einsum<equation="...ij,jk->...ik">', "2,3,5,8", (8, 4), 6 * 5 * 8 * 4),
    ],
)
def test_multiply_accumulates(op, x, w, macs):
    model = parse(f"g (float[{x}] x) => (int64 n) {{ y = {op}(x, w) n = Size(y) }}", w=np.ones(w))
    assert onnx_amp.inspect(model).summary.macs == macs


def test_samples_give_the_real_sizes():
    model = parse("g (float[N,T,8] x) => (float[N,T,4] y) { y = MatMul(x, w) }", w=np.ones((8, 4)))
    assert onnx_amp.convert(model, data={"x": np.ones((2, 7, 8), np.float32)}).report.summary.macs == 2 * 7 * 32


def fused(nodes, **weights):
    text = f"g (float[1,8,64] x) => (float[1,8,4] y) {{ {nodes} y = MatMul(h, last) }}"
    return parse(text, imports='"com.microsoft": 1, "custom": 1', last=np.ones((64, 4)), **weights)


LAST = 8 * 64 * 4


@pytest.mark.parametrize(
    ("nodes", "weights", "macs"),
    [
        ("h = com.microsoft.FusedMatMul(x, w)", {"w": np.ones((64, 64)) / 64}, 8 * 64 * 64),
        (
            "h = com.microsoft.MatMulNBits<K=64, N=64, bits=4, block_size=32>(x, w, scales)",
            {"w": np.ones((64, 2, 16), np.uint8), "scales": np.ones(128) / 64},
            8 * 64 * 64,
        ),
        (
            "h = com.microsoft.Attention<num_heads=2>(x, w, b)",
            {"w": np.ones((64, 192)) / 64, "b": np.zeros(192)},
            8 * 64 * 192 + 2 * 8 * 8 * 64,
        ),
        ("h = com.microsoft.MultiHeadAttention<num_heads=2>(x, x, x)", {}, 2 * 8 * 8 * 64),
    ],
    ids=lambda value: value.split(".")[2][:12] if isinstance(value, str) else "",
)
def test_products_inside_fused_operators_count(nodes, weights, macs):
    with pytest.raises(onnx_amp.BudgetError, match="16-bit share") as missed:
        onnx_amp.convert(fused(nodes, **weights), data=[{"x": normal(1, 8, 64)}], min_share=0.9)
    summary = missed.value.result.report.summary
    assert (summary.macs, summary.low_macs, summary.uncounted) == (macs + LAST, LAST, [])


def test_an_unknown_operator_counts_by_its_weights_and_is_named():
    with pytest.raises(onnx_amp.BudgetError, match=r"the work inside custom\.Layer could not be counted"):
        onnx_amp.convert(fused("h = custom.Layer(x, w)", w=np.ones((64, 64))), min_share=0.9)


@pytest.mark.parametrize(("steps", "times", "uncounted"), [("ten", 10, []), ("n", 1, ["Loop"])])
def test_a_loop_counts_each_of_its_steps_or_is_named(steps, times, uncounted):
    text = f"""g (float[1,8] x, int64 n) => (float[1,8] y) {{ y = Loop({steps}, "", x)<body = b
        (int64 i, bool c, float[1,8] s) => (bool d, float[1,8] t) {{ d = Identity(c) t = MatMul(s, w) }}> }}"""
    summary = onnx_amp.inspect(parse(text, ten=10, w=np.ones((8, 8)))).summary
    assert (summary.macs, summary.uncounted) == (64 * times, uncounted)
