"""A package's model, opened with the settings that Triton's ONNX Runtime backend takes from its config."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest

from onnx_amp.errors import InputError
from onnx_amp.files import sha256
from onnx_amp.options.choices import Flavor
from onnx_amp.options.declared import RunOptions
from onnx_amp.pipeline.definition import find_pipeline, load_pipeline
from onnx_amp.pipeline.loadable import options_for_package
from onnx_amp.pipeline.run import run
from onnx_amp.reports.report import Report
from onnx_amp.runtimes.cuda import CudaRunner
from onnx_amp.runtimes.sessions import Serving
from onnx_amp.runtimes.tensorrt import library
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


def pooling():
    text = """g (float[n,4,8,8] x) => (float[n,4,3,3] y) { a = Conv(x, k) b = MaxPool<kernel_shape=[2,2]>(a)
        c = HardSwish(b) d = Conv<strides=[3,3]>(c, k) y = Relu(d) }"""
    return parse(text, k=normal(4, 4, 1, 1) / 2)


IMAGES = {"x": normal(8, 4, 8, 8)}


@pytest.mark.slow
def test_a_bf16_package_is_planned_for_onnx_runtime_and_still_builds():
    saved(pooling(), "net.onnx")
    report = run("net.onnx", data=IMAGES, precision="bf16", pipeline="deploy", allow_emulated=True, cache=False)
    assert (report.verdict, report.plan.target, report.summary.mac_share) == ("passed", "both", 1)
    assert {each.op for each in report.plan.nodes.values() if not each.is_low} == {"MaxPool", "HardSwish"}
    assert report.engine
    assert sha256("build/net/triton/net/1/model.onnx") == sha256("build/net/model.bf16.onnx")


@pytest.mark.parametrize(
    ("pipeline", "output", "options", "target"),
    [
        ("deploy", "float[4]", {"precision": "bf16"}, None),
        ("deploy", "float", {"precision": "bf16"}, "both"),
        ("deploy", "float", {"precision": "bf16", "target": "tensorrt"}, None),
        ("deploy", "float", {"precision": "fp16"}, None),
        ("convert", "float", {"precision": "bf16"}, None),
    ],
)
def test_with_tensorrt_the_target_changes_only_for_a_bf16_engine_that_triton_cannot_serve(
    monkeypatch, pipeline, output, options, target
):
    monkeypatch.setattr(library, "choose", lambda wanted: Flavor.TENSORRT)
    path = saved(parse(f"g ({output} x) => ({output} y) {{ y = Relu(x) }}"), Path("net.onnx"))
    chosen = options_for_package(load_pipeline(find_pipeline(pipeline)), RunOptions(**options), [path])
    assert chosen.get("target") == target


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"target": "tensorrt"}, "no BF16 kernel for MaxPool.*--target both"), ({"io": "low"}, "BF16 input.*--io keep")],
)
def test_a_package_that_would_not_load_blocks_the_run(options, cause):
    with pytest.raises(InputError, match=cause):
        deployed(pooling(), IMAGES, precision="bf16", **options)
    assert Report.load("out/report.json").verdict == "blocked"
    assert not Path("out/triton").exists()
