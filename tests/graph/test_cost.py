import numpy as np
import pytest

import onnx_amp
from tests.graphs import parse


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
