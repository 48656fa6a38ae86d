"""Equalising changes no function, whatever the shifts are."""

import numpy as np
import pytest

from onnx_amp.graph.eight_bit import layer_of
from onnx_amp.graph.prepare import prepare
from onnx_amp.graph.walk import name_of
from onnx_amp.rewrite.editor import Editor
from onnx_amp.rewrite.equalise import equalise
from onnx_amp.runtimes.cpu import CpuRunner
from tests.conversion import drift
from tests.graphs import normal, parse, with_names

BEFORE_THE_LAYER = {
    "a Relu": ("a = Conv(x, k0, b) h = Relu(a)", True),
    "a depthwise convolution": ("a = Conv<group=16>(x, depthwise, b) h = LeakyRelu(a)", True),
    "a pool": ("a = Conv(x, k0) h = MaxPool<kernel_shape=[1,1]>(a)", True),
    "a residual stream": ("a = Conv(x, k0, b) c = Conv(a, k1, b) h = Add(a, c)", True),
    "weights that two writers share": ("a = Conv(x, k0, b) c = Conv(x, k0) h = Add(a, c)", True),
    "weights that a writer and a reader share": ("a = Conv(x, k2) r = Relu(a) h = Conv(r, k2)", True),
    "weights behind a Transpose": ("t = Transpose<perm=[1,0,2,3]>(k0) h = Conv(x, t, b)", True),
    "a grouped reader": ("h = Conv(x, k0) other = Conv<group=4>(h, grouped)", True),
    "a reader of the mean": ("h = Conv(x, k0) other = GlobalAveragePool(h)", True),
    "a ReduceMean": ("h = Conv(x, k0) other = ReduceMean(h, places)", True),
    "a mean over the channels": ("h = Conv(x, k0) other = ReduceMean(h, channels)", False),
    "a Sigmoid": ("a = Conv(x, k0) h = Sigmoid(a)", False),
    "a Clip": ("a = Conv(x, k0) h = Clip(a, zero, six)", False),
    "a constant that is added": ("a = Conv(x, k0) h = Add(a, six)", False),
    "a map that is broadcast": ("a = Conv(x, k0) c = Conv(x, single) h = Add(a, c)", False),
    "another reader": ("h = Conv(x, k0) other = Tanh(h)", False),
    "a map that is returned": ("h = Conv(x, k0) other = Identity(h)", False),
    "the input": ("h = Relu(x)", False),
}
CONSTANTS = {
    **{f"k{seed}": normal(16, 16, 1, 1, seed=seed) for seed in range(3)},
    "depthwise": normal(16, 1, 1, 1),
    "grouped": normal(8, 4, 1, 1),
    "single": normal(1, 16, 1, 1),
    "b": normal(16),
    "zero": 0.0,
    "six": 6.0,
    "places": [-1, -2],
    "channels": [1],
}


@pytest.mark.parametrize("case", BEFORE_THE_LAYER)
def test_it_folds_only_where_the_function_stays_the_same(case):
    body, folds = BEFORE_THE_LAYER[case]
    outputs = "float[?,?,?,?] y" + ", float[?,?,?,?] other" * ("other" in body)
    text = f"g (float[2,16,4,4] x) => ({outputs}) {{ {body} y = Conv(h, k2) }}"
    used = {name: each for name, each in CONSTANTS.items() if f"{name}," in text or f"{name})" in text}
    source = with_names(parse(text, opset=19, **used))
    model, feeds = prepare(source).model, {"x": normal(2, 16, 4, 4)}
    shifts = tuple(np.random.default_rng(0).integers(-3, 4, 16).tolist())
    layers = [node for node in model.graph if layer_of(node) and node.inputs[0].name in ("a", "r", "h")]

    done = equalise(Editor(model), dict.fromkeys(layers, shifts))

    assert ("y" not in map(name_of, done.undivided)) == folds
    with CpuRunner(source) as before, CpuRunner(model) as after:
        expected, found = before.infer(feeds), after.infer(feeds)
    if folds:
        assert all(drift(found[name], expected[name]) < 1e-6 for name in expected)
    else:
        assert not done.results
