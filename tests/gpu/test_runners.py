"""What the doubles assume about the two GPU runtimes, checked on the real ones."""

import numpy as np
import pytest

from onnx_amp.runtimes.arrays import BFLOAT16
from onnx_amp.runtimes.cuda import CudaRunner
from onnx_amp.runtimes.tensorrt.runner import TensorRTRunner
from tests.graphs import normal, parse

pytestmark = pytest.mark.gpu

RUNNERS = {"tensorrt": TensorRTRunner, "cuda": lambda model, samples: CudaRunner(model)}


@pytest.mark.parametrize("runtime", RUNNERS)
@pytest.mark.parametrize(("element", "dtype"), [("float", np.float32), ("float16", np.float16), ("bfloat16", BFLOAT16)])
def test_results_are_exact_and_outlive_the_next_run(runtime, element, dtype):
    model = parse(f"g ({element}[n, 4] x) => ({element}[n, 4] y) {{ y = Add(x, x) }}")
    samples = [{"x": normal(rows, 4, seed=seed)} for seed, rows in enumerate([2, 2, 5, 1])]
    with RUNNERS[runtime](model, samples) as runner:
        results = [runner.infer(sample)["y"] for sample in samples]
    for sample, result in zip(samples, results, strict=True):
        np.testing.assert_array_equal(result, 2 * sample["x"].astype(dtype).astype(np.float32))


@pytest.mark.parametrize("runtime", RUNNERS)
def test_fp32_products_do_not_round_to_tf32(record, runtime):
    x, w = normal(256, 512), normal(512, 256)
    model = parse("g (float[256, 512] x) => (float[256, 256] y) { y = MatMul(x, w) }", w=w)
    with RUNNERS[runtime](model, []) as runner:
        y = runner.infer({"x": x})["y"]
    exact = x.astype(np.float64) @ w
    drift = float(np.linalg.norm(y - exact) / np.linalg.norm(exact))
    record(runtime=runner.name, drift=drift)
    assert drift < 1e-5  # TF32 keeps 10 bits, so would give about 3e-4


@pytest.mark.parametrize("runtime", RUNNERS)
def test_scalar_empty_and_shape_inputs(runtime):
    model = parse(
        """g (float[n] past, float[6] x, float gain, int64[2] size) => (float[?, ?] y) {
            all = Concat<axis=0>(past, x)
            scaled = Mul(all, gain)
            y = Reshape(scaled, size)
        }"""
    )
    feeds = {"past": np.zeros(0), "x": np.arange(6.0), "gain": np.float32(2), "size": np.array([2, 3])}
    with RUNNERS[runtime](model, [feeds]) as runner:
        assert runner.infer(feeds)["y"].tolist() == [[0, 2, 4], [6, 8, 10]]
