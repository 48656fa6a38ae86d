"""A package's model, opened with the settings that Triton's ONNX Runtime backend takes from its config."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest

from onnx_amp.pipeline.run import run
from onnx_amp.runtimes.cuda import CudaRunner
from onnx_amp.runtimes.sessions import Serving
from tests.graphs import normal, parse, saved, weight
from tests.runtimes.doubles import nvml
from tests.runtimes.doubles.onnxruntime import Provider
from tests.triton_schema import parse_config

LEVELS = ort.GraphOptimizationLevel
BACKEND_LEVELS = {-1: LEVELS.ORT_ENABLE_BASIC, 1: LEVELS.ORT_ENABLE_EXTENDED, 2: LEVELS.ORT_DISABLE_ALL}
FEED = {"x": normal(8, 16)}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    nvml.unplug(monkeypatch)
    Path("quick.toml").write_text('stages = ["export", "convert", "validate", "package"]')


def deployed(model, data=FEED, **options):
    """The packaged model, and its config."""
    run(saved(model, "net.onnx"), data=data, pipeline="quick.toml", out="out", cache=False, **options)
    folder = Path("out/triton/net")
    return folder / "1/model.onnx", parse_config((folder / "config.pbtxt").read_text())


def level_of(config):
    return BACKEND_LEVELS.get(config.optimization.graph.level, LEVELS.ORT_ENABLE_ALL)


def session(path, level):
    options = ort.SessionOptions()
    options.graph_optimization_level = level
    return ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def quantised(domain=""):
    """As another tool writes it. Its bias is smaller than the product of the scales, so rounding to that loses it."""
    text = f"""g (float[n,16] x) => (float[n,4] y) {{
        q = {domain}QuantizeLinear(x, one, zero) d = {domain}DequantizeLinear(q, one, zero)
        k = {domain}DequantizeLinear(w, one, zero) h = Gemm(d, k, bias)
        r = {domain}QuantizeLinear(h, fine, zero) y = {domain}DequantizeLinear(r, fine, zero) }}"""
    numbers = {"one": 1.0, "fine": 0.1, "zero": np.int8(0), "bias": [0.4] * 4}
    return parse(text, imports='"com.microsoft": 1', w=np.eye(16, 4, dtype=np.int8), **numbers)


def test_a_quantised_model_is_served_as_it_is_written():
    path, config = deployed(quantised())
    written = np.rint(FEED["x"][:, :4]) + 0.4
    np.testing.assert_allclose(session(path, level_of(config)).run(None, FEED)[0], written, atol=1e-2)
    assert not np.allclose(session(path, LEVELS.ORT_ENABLE_ALL).run(None, FEED)[0], written, atol=1e-2)


def test_the_cuda_runner_runs_it_as_it_is_written_too(monkeypatch):
    Provider(monkeypatch)
    with CudaRunner(quantised()) as runner:
        np.testing.assert_allclose(runner.infer(FEED)["y"], np.rint(FEED["x"][:, :4]) + 0.4, atol=1e-2)


def test_quantisation_is_found_in_any_domain_branch_or_function():
    signature = "g (int8[4] q, float s, bool c) => (float[4] y)"
    branch = "b () => (float[4] r) { r = DequantizeLinear(q, s) }"
    in_branch = parse(f"{signature} {{ y = If(c) <then_branch = {branch}, else_branch = {branch}> }}")
    function = '<domain: "own", opset_import: ["": 18]> Restore (a, b) => (r) { r = DequantizeLinear(a, b) }'
    in_function = parse(f"{signature} {{ y = own.Restore(q, s) }} {function}", imports='"own": 1')
    assert not any(Serving.of(each).optimises_graph for each in (quantised("com.microsoft."), in_branch, in_function))


def test_any_other_model_is_optimised_and_none_is_given_tf32():
    _, config = deployed(parse("g (float[n,16] x) => (float[n,4] y) { y = MatMul(x, w) }", w=weight(16, 4)))
    (accelerator,) = config.optimization.execution_accelerators.gpu_execution_accelerator
    assert (accelerator.name, dict(accelerator.parameters)) == ("cuda", {"use_tf32": "0"})
    assert level_of(config) == LEVELS.ORT_ENABLE_ALL


def test_output_dims_are_inferred_at_the_level_that_is_served():
    """Only folding the constant shows the second size, and the backend refuses dims that are not its own."""
    model = quantised()
    ending = parse("g () => (float[a,b] z) { size = Abs(rows) z = Reshape(y, size) }", rows=[16, 2])
    model.graph.node.extend(ending.graph.node)
    model.graph.initializer.extend(ending.graph.initializer)
    model.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info("z", onnx.TensorProto.FLOAT, ["a", "b"]))
    path, config = deployed(model)
    for level, agrees in (level_of(config), True), (LEVELS.ORT_ENABLE_ALL, False):
        shape = [dim if isinstance(dim, int) else -1 for dim in session(path, level).get_outputs()[0].shape]
        assert (config.output[0].dims == shape) == agrees
