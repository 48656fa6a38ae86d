"""Large models, external data, and files that are not what they seem."""

import pickle
import resource
import subprocess
import sys
import tracemalloc
import zipfile

import numpy as np
import onnx
import pytest
from onnx import helper

import onnx_amp
from onnx_amp import InputError
from onnx_amp.graph import limits, save
from tests.command_line import onnx_amp as cli
from tests.conversion import drift, run
from tests.graphs import normal, parse, saved, weight

X = {"x": normal(2, 64)}


def model(size=64):
    text = f"g (float[2,{size}] x) => (float[2,{size}] y) {{ h = MatMul(x, w) b = Add(h, bias) y = MatMul(b, v) }}"
    return parse(text, w=weight(size, size), v=weight(size, size, seed=2), bias=normal(size))


def with_external_data(folder):
    folder.mkdir(exist_ok=True)
    onnx.save(model(), folder / "m.onnx", save_as_external_data=True, location="m.data", size_threshold=0)
    return folder / "m.onnx"


def test_external_data_stays_external_and_a_rerun_does_not_grow_it(tmp_path):
    source, output = with_external_data(tmp_path / "in"), tmp_path / "out" / "m.onnx"
    for _ in range(2):
        onnx_amp.convert(source, output)
        assert {path.name for path in output.parent.iterdir()} == {"m.onnx", "m.onnx.data"}
        assert save.data_path(output).stat().st_size == 2 * 64 * 64 * 2
    onnx.checker.check_model(output, full_check=True)
    assert drift(run(output, X)["y"], run(model(), X)["y"]) < 2e-3


def test_a_result_past_protobufs_limit_gets_a_data_file(tmp_path, monkeypatch):
    monkeypatch.setattr(save, "_PROTOBUF_LIMIT", 10_000)
    result = onnx_amp.convert(model(), tmp_path / "out.onnx", data=X)
    assert (tmp_path / "out.onnx").stat().st_size < 10_000
    assert result.model.graph.initializer[0].raw_data == weight(64, 64).astype(np.float16).tobytes()


def test_a_hub_cache_of_links(tmp_path):
    source = with_external_data(tmp_path / "blobs")
    (tmp_path / "snapshot").mkdir()
    for name in "m.onnx", "m.data":
        (tmp_path / "snapshot" / name).symlink_to(source.with_name(name))
    assert onnx_amp.convert(tmp_path / "snapshot" / "m.onnx").report.summary.mac_share == 1


@pytest.mark.slow
def test_embedded_weights_are_never_held_whole(tmp_path):
    source = saved(model(4096), tmp_path / "m.onnx")
    onnx_amp.convert(model())  # imports
    tracemalloc.start()
    onnx_amp.convert(source, tmp_path / "out.onnx")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < source.stat().st_size / 3


def checkpoint(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("data.pkl", b"")


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: None, "No such file"),
        (lambda path: path.mkdir(), "is a folder with no .onnx file"),
        (lambda path: path.touch(), "is empty"),
        (lambda path: path.write_bytes(model().SerializeToString()[:9000]), "truncated"),
        (
            lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\n"),
            "Git LFS",
        ),
        (checkpoint, "PyTorch checkpoint"),
        (lambda path: path.write_bytes(pickle.dumps({"w": 1})), "PyTorch checkpoint"),
        (lambda path: path.write_text("\n<!DOCTYPE html><title>404</title>"), "web page"),
        (lambda path: path.write_text("just some words"), "cannot be read as an ONNX model"),
    ],
)
def test_a_file_that_is_no_model(tmp_path, write, message):
    write(tmp_path / "m.onnx")
    with pytest.raises(InputError, match=message):
        onnx_amp.convert(tmp_path / "m.onnx")


def test_a_model_cut_anywhere_is_refused(tmp_path):
    content = model(32).SerializeToString()
    for length in [*range(1, 200, 7), *range(len(content) - 60, len(content))]:
        (tmp_path / "m.onnx").write_bytes(content[:length])
        with pytest.raises(InputError):
            onnx_amp.convert(tmp_path / "m.onnx")


def relocate(source, location):
    proto = onnx.load(source, load_external_data=False)
    proto.graph.initializer[0].external_data[0].value = location
    source.write_bytes(proto.SerializeToString())


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda source: source.with_name("m.data").unlink(), "m.data, which is missing"),
        (lambda source: source.with_name("m.data").write_bytes(bytes(100)), "too short"),
        (lambda source: relocate(source, "../other/m.data"), "outside its own folder"),
        (
            lambda source: relocate(source, str(source.parent.parent / "other" / "m.data")),
            "outside its own folder",
        ),
    ],
)
def test_bad_external_data(tmp_path, damage, message):
    with_external_data(tmp_path / "other")
    damage(source := with_external_data(tmp_path / "in"))
    with pytest.raises(InputError, match=message):
        onnx_amp.convert(source)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flag", "name"),
    [("-o", "m.onnx"), ("-o", "m.data"), ("-o", "m"), ("--save-plan", "m.onnx"), ("--json", "m.data")],
)
def test_no_input_is_overwritten(tmp_path, flag, name):
    source = with_external_data(tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    done = cli("convert", source, flag, tmp_path / name)
    assert done.returncode == 2
    assert "overwrite" in done.stderr
    assert "Traceback" not in done.stderr
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.slow
def test_a_full_disk_leaves_the_old_output(tmp_path):
    source, output = saved(model(), tmp_path / "m.onnx"), tmp_path / "out.onnx"
    output.write_text("old")
    done = subprocess.run(
        [sys.executable, "-B", "-m", "onnx_amp", "convert", source, "-o", output],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000)),
        capture_output=True,
        text=True,
    )
    assert (done.returncode, output.read_text()) == (2, "old")
    assert "Cannot write" in done.stderr
    assert {path.name for path in tmp_path.iterdir()} == {"m.onnx", "out.onnx"}


@pytest.mark.slow
def test_a_kill_leaves_the_old_output_and_the_next_run_tidies_up(tmp_path):
    source, output = saved(model(), tmp_path / "m.onnx"), tmp_path / "out.onnx"
    output.write_text("old")
    script = (
        "import os, sys, onnx_amp, onnx_amp.graph.save as save\n"
        "save.in_parallel = lambda jobs: os.kill(os.getpid(), 9)\n"
        "onnx_amp.convert(*sys.argv[1:])"
    )
    assert subprocess.run([sys.executable, "-c", script, source, output]).returncode == -9
    assert (output.read_text(), len(list(tmp_path.iterdir()))) == ("old", 3)
    onnx_amp.convert(source, output)
    assert {path.name for path in tmp_path.iterdir()} == {"m.onnx", "out.onnx"}


def test_functions_that_would_expand_past_the_node_limit():
    proto = parse("g (float[1] x) => (float[1] y) { y = local.F25(x) }", imports='"local" : 1')
    for level in range(26):
        op, domain = (f"F{level - 1}", "local") if level else ("Relu", "")
        body = [helper.make_node(op, [a], [b], domain=domain) for a, b in ("xt", "ty")]
        proto.functions.append(helper.make_function("local", f"F{level}", ["x"], ["y"], body, proto.opset_import))
    with pytest.raises(InputError, match="more nodes than the limit of 1,000,000"):
        onnx_amp.convert(proto)


@pytest.mark.parametrize("depth", [limits.MAX_NESTING, limits.MAX_NESTING + 1, 60])
def test_nesting(depth):
    proto = parse("g (float[2,2] x, bool c) => (float[2,2] y0) { }")
    graph = proto.graph
    for level in range(depth):
        node = graph.node.add(op_type="If", input=["c"], output=[f"y{level}"])
        node.attribute.append(
            helper.make_attribute(
                "else_branch", onnx.parser.parse_graph(f"e () => (float e{level}) {{ e{level} = Relu(x) }}")
            )
        )
        node.attribute[0].g.output[0].type.tensor_type.ClearField("shape")
        graph = node.attribute.add(name="then_branch", type=onnx.AttributeProto.GRAPH).g
        graph.name = "t"
        graph.output.add(name=f"y{level + 1}").type.tensor_type.elem_type = 1
    graph.node.add(op_type="MatMul", input=["x", "x"], output=[f"y{depth}"])
    if depth <= limits.MAX_NESTING:
        assert onnx_amp.convert(proto).report.summary.mac_share == 1
    else:
        with pytest.raises(InputError, match=f"limit of {limits.MAX_NESTING}"):
            onnx_amp.convert(proto)
