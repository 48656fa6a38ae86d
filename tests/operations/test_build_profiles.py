"""Several profiles in one real engine. Where it runs, the GPU is a double."""

import shlex
from dataclasses import replace

import numpy as np
import pytest

from onnx_amp.errors import InputError
from onnx_amp.formats.plan import Decision, Plan, Rule
from onnx_amp.graph.load import load
from onnx_amp.operations.bench import bench
from onnx_amp.operations.build import build
from onnx_amp.options.choices import Precision
from onnx_amp.reports.html import to_html
from onnx_amp.reports.markdown import to_markdown
from onnx_amp.runtimes.tensorrt import audit
from onnx_amp.runtimes.tensorrt.listing import ListedLayer, Tensor
from onnx_amp.runtimes.tensorrt.manifest import read_manifest
from onnx_amp.runtimes.tensorrt.runner import TensorRTRunner
from tests.graphs import normal, parse, weight, with_names
from tests.runtimes.doubles import nvml
from tests.runtimes.doubles.tensorrt import Machine

pytestmark = pytest.mark.slow

ATTENTION = """g (float[b, new, 8] x, float[b, past, 8] cache, float[b, "past + new"] mask)
    => (float[b, new, ?] y, float[b, ?, 8] present) {
    k = MatMul(x, w)
    present = Concat<axis=1>(cache, k)
    keys = Transpose<perm=[0, 2, 1]>(present)
    scores = MatMul(x, keys)
    rows = Unsqueeze(mask, one)
    y = Add(scores, rows)
}"""
MODEL = with_names(parse(ATTENTION, w=weight(8, 8), one=[1]))
PROFILES = ["b=1,new=1:6:8,past=0:0:16", "b=1,new=1,past=1:8:64"]


def step(new, past):
    return {"x": normal(1, new, 8), "cache": normal(1, past, 8), "mask": normal(1, past + new)}


def protecting(**ops):
    nodes = {name: Decision(op, Precision.FP32, Rule.OVERRIDE, "") for name, op in ops.items()}
    return Plan(graph="", precision=Precision.FP16, nodes=nodes)


@pytest.fixture(autouse=True)
def _no_gpu(monkeypatch):
    nvml.unplug(monkeypatch)


def test_each_profile_is_recorded_and_audited(tmp_path):
    report = build(MODEL, tmp_path / "m.engine", profiles=PROFILES, plan=protecting(k="MatMul"))
    manifest = read_manifest(tmp_path / "m.engine")
    assert (report.verdict, report.warnings) == ("passed", [])
    assert [profile["mask"].max for profile in manifest.profiles] == [[1, 24], [1, 65]]
    flags = [
        word.partition("=")[0] for word in shlex.split(report.engine.trtexec) if "Shapes" in word or "file=" in word
    ]
    assert flags == ["--profile", "--minShapes", "--optShapes", "--maxShapes"] * 2
    first, second = report.engine.audit.kernel_counts
    assert first == len(build(MODEL, profiles=PROFILES[0]).engine.audit.kernels)
    assert second > 1
    assert "kernels in profile 1" in to_markdown(report)
    assert "Input, profile 1" in to_html(report)


def test_an_empty_first_cache_builds_with_no_complaint_from_tensorrt():
    report = build(MODEL, data=[step(5, 0), step(1, 5), step(1, 6), step(3, 0), step(1, 3)])
    assert [profile["cache"].max[1] for profile in report.engine.manifest.profiles] == [0, 6]
    [warning] = report.warnings
    assert "--profile b=1,new=3:5:5,past=0 --profile b=1,new=1,past=3:5:6" in warning


def test_one_profile_does_not_vouch_for_another():
    wide = ListedLayer("wide", "gemm", "", [Tensor(Precision.FP32, 8)], [], [], ["scores"])
    layers = [wide, replace(wide, name="narrow", inputs=[Tensor(Precision.FP16, 8)], profile=1)]
    found = audit.from_listing(layers, "build log", None, None)
    audit.locate_protected(found, layers, load(MODEL), ["scores"], ())
    assert [(each.node, each.kernel) for each in found.narrowed] == [("scores", "narrow")]


def test_nodes_inside_a_branch_are_traced():
    text = """g (float[2, 8] x, bool[1] c) => (float[2, 8] y) {
        y = If(c) <then_branch = a () => (float[2, 8] u) { u = MatMul(x, w) },
                   else_branch = b () => (float[2, 8] v) { v = Relu(x) }>
    }"""
    assert build(with_names(parse(text, w=weight(8, 8))), plan=protecting(u="MatMul")).engine.audit.confirmed == 1


def test_the_runner_and_bench_use_every_profile(monkeypatch, tmp_path):
    Machine(monkeypatch)
    build(MODEL, engine := tmp_path / "m.engine", profiles=PROFILES)
    with TensorRTRunner(engine) as runner:
        used = []
        for new, past in (6, 0), (1, 6), (1, 40), (2, 6):  # the first profile takes the second of these too
            feeds = step(new, past)
            np.testing.assert_array_equal(runner.infer(feeds)["present"][:, :past], feeds["cache"])
            used.append(runner._runner.context.active_optimization_profile)
        assert used == [0, 1, 1, 0]
        with pytest.raises(InputError, match=r"in profile 0, 'cache' is 1x40x8.*in profile 1, 'x' is 1x2x8"):
            runner.infer(step(2, 40))

    timings = bench([engine], warmup=0, duration=0).timings
    assert [(each.case, each.shapes["mask"]) for each in timings] == [("profile 0", [1, 6]), ("profile 1", [1, 9])]
    [timing] = bench([engine], shapes="new=1,past=30", warmup=0, duration=0).timings
    assert (timing.case, timing.shapes["mask"]) == ("", [1, 31])
