import json

import numpy as np
import onnx
import pytest

from onnx_amp.errors import InputError
from onnx_amp.files import sha256
from onnx_amp.graph.load import load
from onnx_amp.graph.save import save
from onnx_amp.pipeline import triton
from onnx_amp.pipeline.package import package
from onnx_amp.reports.report import FileEntry, Report
from onnx_amp.runtimes.results import Port
from onnx_amp.samples.sample import Sample
from tests.graphs import normal, parse, weight
from tests.reports.examples import GPU, HOSTILE, engine, validation
from tests.triton_schema import parse_config

BATCHED = "g (float[n,8] x) => (float[n,4] y) { y = MatMul(x, w) }"


def packaged(
    tmp_path, text=BATCHED, *, built=None, name="net", ran=False, columns=4, external=False, samples=(), **header
):
    model = tmp_path / "model.fp16.onnx"
    save(load(parse(text, w=weight(8, columns), **header)), model, external=external)
    (tmp_path / "engine").write_bytes(b"engine bytes")
    paths = {"source": model, "model": model, "engine": tmp_path / "engine"}
    measured = validation(runtime=GPU) if ran else validation()
    report = Report(command="run", model=name, validation=measured, checks=measured.checks, engine=built)
    report.files = {role: FileEntry(path=str(path)) for role, path in paths.items()}
    package(report, tmp_path / "triton", were_run=[""] * ran, samples=samples)
    (folder,) = (tmp_path / "triton").iterdir()
    config = parse_config((folder / "config.pbtxt").read_text())
    assert config.name == folder.name
    return folder, config, json.loads((folder / "manifest.json").read_text())


def test_a_tensorrt_engine_is_packaged_with_its_batch_range(tmp_path):
    folder, config, manifest = packaged(tmp_path, built=engine(flavor="tensorrt"), ran=True)
    assert (folder / "1/model.plan").read_bytes() == b"engine bytes"
    assert (config.platform, config.max_batch_size) == ("tensorrt_plan", 16)
    assert [(port.name, port.dims) for port in (*config.input, *config.output)] == [("x", [8]), ("y", [4])]
    assert manifest["files"] == {name: sha256(folder / name) for name in ("1/model.plan", "config.pbtxt")}
    assert (manifest["verdict"], manifest["engine_was_run"], manifest["runtime"]) == ("passed", True, GPU)
    assert "never run" not in (folder / "config.pbtxt").read_text()


def test_an_rtx_engine_gives_way_to_the_onnx_model(tmp_path):
    folder, config, manifest = packaged(tmp_path, built=engine(flavor="rtx"))
    assert config.platform == "onnxruntime_onnx"
    assert sha256(folder / "1/model.onnx") == sha256(tmp_path / "model.fp16.onnx")
    assert "never run" in manifest["notes"][0]
    assert "does not load TensorRT-RTX" in manifest["notes"][1]
    assert "never run" in (folder / "config.pbtxt").read_text()


def test_external_data_travels_in_a_folder(tmp_path):
    wide = BATCHED.replace("n,4", "n,65536")
    folder, _, manifest = packaged(tmp_path, wide, columns=65536, external=True)
    onnx.checker.check_model(folder / "1/model.onnx/model.onnx")
    assert "1/model.onnx/model.fp16.onnx.data" in manifest["files"]


def engine_with(output):
    built = engine(flavor="tensorrt")
    built.manifest.outputs[0].shape = output
    return built


@pytest.mark.parametrize(
    ("signature", "node", "shape", "batch", "dims", "reshaped"),
    [
        ("(float[n,8] x) => (float[n] y)", "h = MatMul(x, w) y = ReduceMax<keepdims=0>(h, one)", [-1], 16, [1], True),
        ("(float[n,8] x) => (float[found,4] y)", "y = MatMul(x, w)", [-1, 4], 0, [-1, 4], False),
        ("(float[?,8] x) => (float[?,4] y)", "y = MatMul(x, w)", [-1, 4], 0, [-1, 4], False),
        ('(float["?",8] x) => (float["?",4] y)', "y = MatMul(x, w)", [-1, 4], 0, [-1, 4], False),
        ("(float[n,8] x, float[8,4] w) => (float[n,4] y)", "y = MatMul(x, w)", [-1, 4], 16, [4], False),
    ],
)
def test_batching_needs_one_leading_dimension_throughout(tmp_path, signature, node, shape, batch, dims, reshaped):
    text = f"g {signature} {{ one = Constant<value_ints=[1]>() {node} }}"
    _, config, _ = packaged(tmp_path, text, built=engine_with(shape))
    (output,) = config.output
    assert (config.max_batch_size, output.dims, output.HasField("reshape")) == (batch, dims, reshaped)
    assert [port.name for port in config.input] == ["x"]


SAME_ROWS = [Sample("same", {"x": np.ones((4, 8), np.float32)})]
ONE_BY_ONE = [Sample("row", {"x": normal(1, 8, seed=seed)}) for seed in range(4)]


@pytest.mark.parametrize("samples", [(), SAME_ROWS, ONE_BY_ONE])
@pytest.mark.parametrize(
    ("node", "batch"),
    [
        ("y = Softmax<axis=1>(h)", 16),
        ("y = Softmax<axis=0>(h)", 0),
        ("first = Constant<value_int=0>() y = CumSum(h, first)", 0),
        ("first = Constant<value_ints=[0]>() m = ReduceMean(h, first) y = Sub(h, m)", 0),
    ],
)
def test_requests_are_joined_only_where_rows_are_independent(tmp_path, node, batch, samples):
    text = f"g (float[n,8] x) => (float[n,4] y) {{ h = MatMul(x, w) {node} }}"
    _, config, manifest = packaged(tmp_path, text, built=engine(flavor="tensorrt"), samples=samples)
    assert (config.max_batch_size, config.input[0].dims) == (batch, [8] if batch else [-1, 8])
    assert any("batching is off" in note for note in manifest["notes"]) == (not batch)


def test_the_samples_show_a_dependence_that_noise_does_not_reach(tmp_path):
    text = """g (float[n,8] x) => (float[n,4] y) { h = MatMul(x, w) loud = ThresholdedRelu<alpha=100.0>(h)
        first = Constant<value_int=0>() y = CumSum(loud, first) }"""
    loud = [Sample("loud", {"x": 1e4 * np.abs(normal(4, 1)) * weight(8, 4)[:, 0]})]
    assert packaged(tmp_path, text, built=engine(flavor="tensorrt"), samples=loud)[1].max_batch_size == 0


@pytest.mark.parametrize("built", [None, engine(flavor="rtx")])
def test_an_onnx_model_has_no_engines_limit(tmp_path, built):
    _, config, _ = packaged(tmp_path, built=built)
    assert (config.max_batch_size, config.input[0].dims, config.output[0].dims) == (0, [-1, 8], [-1, 4])


def test_output_dims_are_those_that_onnx_runtime_infers(tmp_path):
    assert packaged(tmp_path, BATCHED.replace("n,4", "n,loose"))[1].output[0].dims == [-1, 4]


def in_bf16(nodes):
    return f"g (float[n,8] x) => (float[n,loose] y) {{ a = Cast<to=16>(x) {nodes} y = Cast<to=1>(b) }}"


def test_a_bf16_model_gets_the_dims_that_onnx_runtime_infers(tmp_path):
    assert packaged(tmp_path, in_bf16("b = Tanh(a)"))[1].output[0].dims == [-1, 8]


BRANCH = "branch () => (bfloat16[n,8] r) { r = LogSoftmax(a) }"


@pytest.mark.parametrize(
    ("text", "header", "cause"),
    [
        (
            in_bf16(f"c = Constant<value=bool {{1}}>() b = If(c) <then_branch={BRANCH}, else_branch={BRANCH}>"),
            {},
            "no BF16 kernel for LogSoftmax",
        ),
        (BATCHED.replace("MatMul", "own.Plugin"), {"imports": '"own": 1'}, "own:Plugin"),
        (BATCHED, {"opset": onnx.defs.onnx_opset_version(), "ir_version": 99}, "IR version"),
        ("g (int16[n] x) => (int16[n] y) { y = Max(x, x) }", {}, "Max"),
    ],
    ids=["a branch", "a plugin", "a format", "a type"],
)
def test_a_model_that_onnx_runtime_cannot_load_is_not_packaged(tmp_path, text, header, cause):
    with pytest.raises(InputError, match=f"Triton could not load.*{cause}"):
        packaged(tmp_path, text, **header)
    assert not list(tmp_path.glob("*triton*"))


def test_an_engine_takes_its_plugins_along(tmp_path):
    built = engine(flavor="tensorrt")
    (library := tmp_path / "libown.so").write_bytes(b"a library")
    built.manifest.settings.plugins = [str(library)]
    folder, _, manifest = packaged(tmp_path, built=built)
    assert manifest["files"]["plugins/libown.so"] == sha256(folder / "plugins/libown.so") == sha256(library)
    assert "--backend-config=tensorrt,plugins" in manifest["notes"][-1]


def test_an_engine_with_a_scalar_gives_way_to_the_onnx_model(tmp_path):
    text = "g (float[n,8] x) => (float y) { y = ReduceSum<keepdims=0>(x) }"
    folder, config, manifest = packaged(tmp_path, text, built=engine_with([]))
    (output,) = config.output
    assert (config.platform, config.max_batch_size) == ("onnxruntime_onnx", 0)
    assert (output.dims, output.HasField("reshape")) == ([1], False)
    assert "give 'y' the shape [1]" in manifest["notes"][-1]
    assert not (folder / "1/model.plan").exists()


def test_a_shape_tensor_is_marked_and_turns_batching_off(tmp_path):
    built = engine(flavor="tensorrt")
    built.manifest.inputs.append(Port(name="size", dtype="int64", shape=[2], is_shape_tensor=True))
    _, config, _ = packaged(tmp_path, built=built)
    assert (config.max_batch_size, config.input[1].is_shape_tensor) == (0, True)


def test_every_type_is_one_that_triton_has():
    dtypes = [
        "bool",
        "float16",
        "bfloat16",
        "float32",
        "float64",
        "object",
        "int8",
        "uint8",
        "int32",
        "int64",
    ]
    ports = [Port(name=dtype, dtype=dtype, shape=[1]) for dtype in dtypes]
    config = parse_config(triton.config("m", triton.ONNX_PLATFORM, 0, ports, []))
    assert len({port.data_type for port in config.input}) == len(dtypes)


def test_names_stay_text(tmp_path):
    built = engine(flavor="tensorrt", name=f'{HOSTILE}" }} backend: "python')
    folder, config, _ = packaged(tmp_path, built=built, name=f"../{HOSTILE}"[:80])
    assert (config.input[0].name, config.backend) == (built.manifest.inputs[0].name, "")
    assert folder.resolve().parent == (tmp_path / "triton").resolve()


def test_what_triton_cannot_serve_is_named_and_leaves_nothing(tmp_path):
    with pytest.raises(InputError, match="'y' is not one"):
        packaged(tmp_path, "g (float[8] x) => (seq(float[8]) y) { y = SequenceConstruct(x) }")
    assert not list(tmp_path.glob("*triton*"))
