"""The emulator against real 16-bit kernels. This part needs only PyTorch with CUDA."""

import numpy as np
import pytest

from onnx_amp.graph.load import load
from onnx_amp.rewrite.emulation import emulate
from onnx_amp.runtimes.arrays import BFLOAT16
from onnx_amp.runtimes.cpu import CpuRunner
from tests.graphs import normal, parse, weight

pytestmark = pytest.mark.gpu

DEVICE = "cuda"
DTYPES = {"float16": np.float16, "bfloat16": BFLOAT16}
# The emulator rounds every tensor, where a kernel may keep a step in FP32 or sum in 16 bits.
AGREEMENT = 2.0

# The input, the weights, the ONNX nodes, and the same in PyTorch, whose functional module is `f`.
LAYERS = {
    "feed-forward": (
        normal(32, 256),
        {"a": weight(256, 1024), "b": weight(1024, 256)},
        "h = MatMul(x, a) r = Relu(h) y = MatMul(r, b)",
        lambda f, x, a, b: f.relu(x @ a) @ b,
    ),
    "convolution": (
        normal(4, 64, 28, 28),
        {"w": normal(64, 64, 3, 3, scale=1 / 24)},
        "h = Conv<pads=[1, 1, 1, 1]>(x, w) y = Relu(h)",
        lambda f, x, w: f.relu(f.conv2d(x, w, padding=1)),
    ),
    "attention": (
        normal(4, 128, 64),
        {"k": weight(64, 128), "v": normal(128, 64)},
        "s = MatMul(x, k) p = Softmax(s) y = MatMul(p, v)",
        lambda f, x, k, v: f.softmax(x @ k, dim=-1) @ v,
    ),
    "layer-norm": (
        normal(32, 768, scale=10),
        {"gain": normal(768)},
        "y = LayerNormalization(x, gain)",
        lambda f, x, gain: f.layer_norm(x, (768,), gain),
    ),
}


@pytest.fixture
def torch():
    import torch

    if DEVICE == "cuda" and not torch.cuda.is_available():
        pytest.fail(f"PyTorch {torch.__version__} cannot use CUDA. Install a CUDA build of it.", pytrace=False)
    return torch


def emulated(element, nodes, x, weights):
    shape = ", ".join("?" * x.ndim)
    narrow = {name: array.astype(DTYPES[element]) for name, array in weights.items()}
    model = parse(f"g ({element}[{shape}] x) => ({element}[{shape}] y) {{ {nodes} }}", opset=22, **narrow)
    with CpuRunner(emulate(load(model))) as runner:
        return runner.infer({"x": x})["y"]


def computed(torch, function, element, device, *arrays):
    tensors = (torch.from_numpy(array).to(device, getattr(torch, element)) for array in arrays)
    return function(torch.nn.functional, *tensors).double().cpu().numpy()


@pytest.mark.parametrize("element", DTYPES)
@pytest.mark.parametrize("layer", LAYERS)
def test_the_emulator_predicts_the_drift(torch, record, layer, element):
    x, weights, nodes, function = LAYERS[layer]
    exact = computed(torch, function, "float64", "cpu", x, *weights.values())
    real = computed(torch, function, element, DEVICE, x, *weights.values())
    measured, predicted = (
        float(np.linalg.norm(y - exact) / np.linalg.norm(exact)) for y in (real, emulated(element, nodes, x, weights))
    )
    record(runtime=f"PyTorch {torch.__version__} {DEVICE}", measured=measured, emulated=predicted)
    assert predicted / AGREEMENT <= measured <= predicted * AGREEMENT


@pytest.mark.parametrize(("element", "overflows"), [("float16", True), ("bfloat16", False)])
def test_the_emulator_predicts_overflow(torch, element, overflows):
    x = np.array([100, 1000], np.float32)
    real = computed(torch, lambda f, x: (x * x).sqrt(), element, DEVICE, x)
    predicted = emulated(element, "s = Mul(x, x) y = Sqrt(s)", x, {})
    assert np.isinf(real).tolist() == np.isinf(predicted).tolist() == [False, overflows]
