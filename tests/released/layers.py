"""The model that the stored 8-bit plans were made for. Its weights are exact, so they are the same on every machine."""

import numpy as np

from tests.graphs import parse, with_names


def sawtooth(*shape, step):
    return (np.arange(np.prod(shape)) * step % 101 - 50).reshape(shape) / 128


def layers():
    """It has a residual Add, an outlier channel and a bias, so its plans have every key of a quantisation."""
    text = """g (float[2,16,16] x) => (float[2,16,16] y) { skip = Conv(x, k0) inner = Conv(skip, k1)
        joined = Add(inner, skip) mixed = Conv(joined, k2) loud = Mul(mixed, gains)
        last = MatMul(loud, w) y = Add(last, b) }"""
    gains = np.where(np.arange(16) == 3, 64.0, 1.0)
    kernels = {f"k{index}": sawtooth(16, 16, 1, step=step) for index, step in enumerate([7, 23, 41])}
    weights = {"w": sawtooth(16, 16, step=59) / gains[:, None], "b": sawtooth(16, step=13), "gains": gains}
    return with_names(parse(text, opset=19, **kernels, **weights))
