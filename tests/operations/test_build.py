import hashlib
import json
import shlex

import numpy as np
import onnx
import pytest
from typer.testing import CliRunner

from onnx_amp.cli.commands import app
from onnx_amp.errors import InputError
from onnx_amp.formats.plan import Decision, Plan, Rule
from onnx_amp.graph.interface import input_specs
from onnx_amp.graph.load import load
from onnx_amp.operations.build import build, builder_identity
from onnx_amp.operations.convert import convert
from onnx_amp.options.choices import Flavor, Precision
from onnx_amp.runtimes.results import ShapeRange
from onnx_amp.runtimes.tensorrt import compiler, library
from onnx_amp.runtimes.tensorrt.manifest import engine_precision, is_engine, manifest_path, read_manifest
from onnx_amp.runtimes.tensorrt.network import Network
from onnx_amp.samples.sources import open_samples
from tests.command_line import onnx_amp
from tests.graphs import normal, parse, saved, weight
from tests.runtimes.doubles import nvml

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _no_gpu(monkeypatch):
    nvml.unplug(monkeypatch)


def dense(rows="n"):
    text = f"g (float16[{rows}, 64] x) => (float16[{rows}, 64] y) {{ [product] y = MatMul(x, w) }}"
    return parse(text, w=weight(64, 64).astype(np.float16))


def test_an_engine_and_its_manifest(tmp_path, capfd):
    model, engine = saved(dense(), tmp_path / "m.onnx"), tmp_path / "new" / "m.bin"
    report = build(model, engine, min_shapes="x:1x64", opt_shapes="x:4x64", max_shapes={"x": (8, 64)})
    manifest = read_manifest(engine)
    assert manifest == report.engine.manifest
    assert manifest.profile == {"x": ShapeRange(min=[1, 64], opt=[4, 64], max=[8, 64])}
    assert manifest.source_sha256 == hashlib.sha256(model.read_bytes()).hexdigest()
    assert [(port.name, port.dtype, port.shape) for port in manifest.outputs] == [("y", "float16", [-1, 64])]
    assert (is_engine(engine), is_engine(model), engine_precision(engine)) == (True, False, Precision.FP16)
    assert report.files["engine"].size == engine.stat().st_size > 64 * 64 * 2
    assert builder_identity(Flavor.AUTO) == {"flavor": "rtx", "version": manifest.tensorrt_version, "gpu": "none"}
    assert capfd.readouterr().out == ""


def test_a_manifest_does_not_speak_for_another_engine(tmp_path):
    engine = tmp_path / "m.engine"
    build(dense(1), engine)
    manifest = json.loads(manifest_path(engine).read_text())
    engine.write_bytes(b"ftrt from another tool")
    assert read_manifest(engine) is None
    manifest_path(engine).write_text(json.dumps(manifest | {"version": 2}))
    with pytest.raises(InputError, match="format version 2"):
        read_manifest(engine)


def test_external_data_is_read_and_hashed(tmp_path):
    def built(model):
        onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="weights")
        engine = build(tmp_path / "m.onnx").engine
        (tmp_path / "weights").unlink()
        return engine

    retrained = dense(1)
    retrained.graph.initializer[0].raw_data = weight(64, 64, seed=2).astype(np.float16).tobytes()
    first, second = built(dense(1)), built(retrained)
    assert first.audit.weight_bytes >= 64 * 64 * 2
    assert first.manifest.source_sha256 != second.manifest.source_sha256


def test_a_dynamic_input_needs_a_range(tmp_path):
    with pytest.raises(InputError, match=r"none for 'x' \(\?x64\)"):
        build(dense(), tmp_path / "m.engine")
    assert not list(tmp_path.iterdir())


def test_samples_give_the_range():
    profile = build(dense(), data=[{"x": normal(rows, 64)} for rows in (3, 6, 3)]).engine.manifest.profile
    assert profile == {"x": ShapeRange(min=[3, 64], opt=[3, 64], max=[6, 64])}


def test_input_names_are_only_text(tmp_path):
    name = "in[0]:$(touch it) x"
    model = parse(
        f'g (float[n] "{name}", float[2] "[b]") => (float[n] y, float[2] z) {{ y = Neg("{name}") z = Neg("[b]") }}'
    )
    path = saved(model, tmp_path / "a model; b.onnx")
    arguments = shlex.split(build(path, shapes=f"{name}:5").engine.trtexec)
    assert {f"--onnx={path}", f"--minShapes='{name}':5", "--stronglyTyped", "--noTF32"} <= set(arguments)


@pytest.mark.parametrize("tf32", [False, True])
def test_settings_reach_the_builder(tmp_path, tf32):
    cache = tmp_path / "timing.cache"
    options = {
        "workspace": 256,
        "optimization_level": 1,
        "timing_cache": cache,
        "compute_capabilities": "sm_89,12.0",
    }
    report = build(model := saved(dense(1), tmp_path / "m.onnx"), tf32=tf32, **options)
    engine = report.engine

    here = library.bind(Flavor.RTX)  # the builder's own configuration is in another process
    with here.listening():
        trt, config = here.trt, compiler.configure(here, Network(here, model), [{}], engine.manifest.settings)
    assert config.get_flag(trt.BuilderFlag.TF32) == engine.manifest.settings.tf32 == tf32
    assert config.get_memory_pool_limit(trt.MemoryPoolType.WORKSPACE) == 256 << 20
    assert config.builder_optimization_level == 1
    assert [config.get_compute_capability(index).name for index in range(2)] == ["SM89", "SM120"]
    assert engine.manifest.compute_capabilities == ["8.9", "12.0"]
    assert cache.stat().st_size > 0
    assert "TensorRT-RTX times no kernels, so the timing cache saves nothing." in report.warnings
    assert "--memPoolSize=workspace:256 --builderOptimizationLevel=1" in engine.trtexec
    assert ("--noTF32" in engine.trtexec) != tf32


def test_a_turing_machine_gets_an_engine_that_it_can_run(monkeypatch):
    nvml.plug_in(monkeypatch, nvml.TURING)
    assert build(dense(1)).engine.manifest.compute_capabilities == ["7.5"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"workspace": 0}, "positive number of MiB"),
        ({"optimization_level": 6}, "0 to 5"),
        ({"flavor": "rt"}, "Unknown flavor"),
        ({"compute_capabilities": ["9.0"]}, r"no code for compute capability 9\.0"),
        ({"compute_capabilities": ["ada"]}, "not a compute capability"),
        ({"hardware_compatibility": "ampere+"}, "RTX ignores --hardware-compatibility"),
        ({"plugins": ["missing.so"]}, r"missing\.so does not exist"),
        ({"plugins": [__file__]}, "Cannot load the plugin library"),
        ({"timing_cache": "no/such/folder/cache"}, "folder that exists"),
    ],
)
def test_bad_settings(options, message):
    with pytest.raises(InputError, match=message):
        build(dense(1), **options)


def test_the_model_is_never_overwritten(tmp_path):
    path = saved(dense(1), tmp_path / "m.onnx")
    for options in ({"output": path}, {"timing_cache": path}):
        with pytest.raises(InputError, match="would overwrite"):
            build(path, **options)


def test_another_models_plan_is_refused():
    plan = Plan(graph="", precision="fp16", nodes={"other": Decision("Exp", Precision.FP32, Rule.LIST, "")})
    with pytest.raises(InputError, match="for another model"):
        build(dense(1), plan=plan)


@pytest.mark.parametrize(
    ("graph", "cause"),
    [
        ("(float[4] x) => (int64[1, ?] y) { [culprit] y = NonZero(x) }", "RTX does not implement NonZero"),
        ("(float[4, 4] x) => (float y) { [culprit] y = Det(x) }", "RTX does not implement Det"),
        ("(float[4] x) => (float[4] y) { [culprit] y = com.example.Own(x) }", "RTX does not implement Own"),
        (
            "(float[4] x, float16[4] h) => (float[4] y) { [culprit] y = Add(x, h) }",
            "must have same input types",
        ),
        (
            "(float[1, 8, 4] b, float[1, 1, 8] s) => (int64[?, 3] y) { [culprit] y = NonMaxSuppression(b, s) }",
            "RTX does not implement NonMaxSuppression",
        ),
        (
            "(bfloat16[4, 4, 3, 3] x) => (bfloat16[4, 4, 5, 5] y) { [culprit] y = ConvTranspose(x, x) }",
            "--keep-ops ConvTranspose",
        ),
    ],
)
def test_a_failure_names_the_node_and_the_cause(graph, cause):
    with pytest.raises(InputError, match=f"Node 'culprit'.*{cause}") as failure:
        build(parse(f"g {graph}", opset=22, imports='"com.example" : 1'))
    assert "cuda" not in str(failure.value).casefold()
    assert "/_src/" not in str(failure.value)


@pytest.mark.parametrize("use", ["Reshape(x, whole)", "Expand(x, whole)"])
def test_a_float_input_that_sets_a_shape_is_named(use):
    text = f"whole = Cast<to=7>(size) z = {use} y = Mul(z, gain)"
    with pytest.raises(InputError, match="The input 'size' is float32 and sets a shape") as failure:
        build(parse(f"g (float[1, 8] x, float[2] size, float[1] gain) => (float[?, ?] y) {{ {text} }}"))
    assert "gain" not in str(failure.value)


@pytest.mark.parametrize("move", ["Transpose(x)", "Concat<axis=0>(x, x)", "Identity(x)"])
def test_a_uint8_input_that_is_moved_before_its_cast_gets_that_cause(move):
    with pytest.raises(InputError, match="the Cast to another type must come before this node") as failure:
        build(parse(f"g (uint8[4, 4] x) => (float[?, 4] y) {{ moved = {move} y = Cast<to=1>(moved) }}"))
    assert "BF16" not in str(failure.value)


def test_shapes_that_contradict_each_other_give_the_builders_reason():
    model = parse("g (float[n] a, float[n] b) => (float[n] y) { y = Add(a, b) }")
    with pytest.raises(InputError, match="n: Input dimensions with this name have different"):
        build(model, shapes="a:2,b:3")


def test_fp32_attention_builds_though_it_has_no_fused_kernel():
    heads = "float[1, 2, 16, 32]"
    model = parse(f"g ({heads} q, {heads} k, {heads} v) => ({heads} y) {{ y = Attention(q, k, v) }}", opset=23)
    engine = build(model).engine
    assert engine.audit.fused_attention == 0
    assert "--decomposableAttentions=*" in shlex.split(engine.trtexec)


def test_int64_inputs_bring_no_warning():
    assert build(parse("g (int64[4] x) => (int64[4] y) { y = Neg(x) }")).warnings == []


def test_a_changed_input_type_is_reported():
    report = build(parse("g (double[4] x) => (double[4] y) { y = Neg(x) }"))
    assert "'x' is float64 in the model and float32 in the engine." in report.warnings


def test_the_command(tmp_path):
    saved(dense(), tmp_path / "m.fp16.onnx")
    hidden = {"CUDA_VISIBLE_DEVICES": ""}
    done = onnx_amp("build", "m.fp16.onnx", "--shapes", "x:4x64", "--json", "-", cwd=tmp_path, env=hidden)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["engine"]["audit"]["kernels"][0]["nodes"] == ["product"]
    assert is_engine(tmp_path / "m.fp16.engine")
    assert onnx_amp("build", "m.fp16.onnx", "--flavor", "tensorrt", cwd=tmp_path, env=hidden).returncode == 3


def test_a_range_from_the_samples_that_refuses_one_item_is_told():
    model, data = parse("g (float[n,4] x) => (float[n,4] y) { y = Neg(x) }"), {"x": np.ones((8, 4), np.float32)}
    assert "'x' only at 8x4," in build(model, data=data).warnings[0]
    assert build(model, shapes="x:8x4").warnings == []
    with pytest.raises(InputError, match="--shapes x:8x4 "):
        build(model)


@pytest.mark.parametrize("label", ["?", "None"])
def test_axes_with_a_placeholder_for_a_name_may_differ(label):
    model = parse(f'g (float[1, "{label}", "{label}"] x) => (float[1, "{label}", "{label}"] y) {{ y = Neg(x) }}')
    samples = [{"x": normal(1, 4, 4)}, {"x": normal(1, 8, 8)}]
    for given in {"shapes": "x:1x4x12"}, {"profiles": "x[1]=4,x[2]=12"}, {"data": [{"x": normal(1, 4, 12)}]}:
        report = build(model, **given)
        assert report.engine.manifest.profile["x"].opt == [1, 4, 12]
        assert "trtexec would hold them equal" in report.warnings[0]
    assert build(model, data=samples).engine.manifest.inputs[0].axes == []


def test_random_samples_do_not_tie_axes_with_a_placeholder_for_a_name():
    model = parse('g (float["?", 3, "?", "?"] x) => (float[?, 3, ?, ?] y) { y = Neg(x) }')
    assert next(iter(open_samples("random", input_specs(load(model))))).feeds["x"].shape == (2, 3, 224, 224)


def test_repeated_shapes_add_up_and_may_not_disagree(tmp_path):
    saved(parse("g (float[n] a, float[m] b) => (float[?] y) { y = Concat<axis=0>(a, b) }"), tmp_path / "m.onnx")
    line = ["build", str(tmp_path / "m.onnx"), "--shapes", "a:3", "--shapes"]
    assert CliRunner().invoke(app, [*line, "b:5"]).exit_code == 0
    assert {name: each.opt for name, each in read_manifest(tmp_path / "m.engine").profile.items()} == {
        "a": [3],
        "b": [5],
    }
    assert "'a' is given both 3 and 77" in str(CliRunner().invoke(app, [*line, "a:77"]).exception)
    with pytest.raises(InputError, match="given twice, as n=1 and n=2:3:4"):
        build(tmp_path / "m.onnx", profiles="n=1,n=2:3:4")


def test_a_plan_is_known_by_its_operators_of_other_domains_too():
    text = "g (float[4] x) => (float[4] y) { [own] y = com.example.Own(x) }"
    result = convert(parse(text, imports='"com.example" : 1'))
    with pytest.raises(InputError, match="does not implement Own"):
        build(result.model, plan=result.plan)
