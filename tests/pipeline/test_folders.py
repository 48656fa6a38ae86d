"""`run` on a folder of graphs, and on a stream. Where a GPU is plugged in it is a double."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from benchmarks import zoo
from onnx_amp.errors import InputError
from onnx_amp.exporters.onnx_folder import FolderSource
from onnx_amp.exporters.sources import TransformersSource
from onnx_amp.operations.bench import bench
from onnx_amp.operations.recipe import find_recipe
from onnx_amp.options.choices import Flavor
from onnx_amp.pipeline.package import package
from onnx_amp.pipeline.run import run
from tests.generators import PROMPTS, causal, encoder_decoder
from tests.graphs import normal, parse, saved, weight
from tests.projects import names_in, outcomes, write_project
from tests.runtimes.doubles import nvml, tensorrt
from tests.triton_schema import parse_config

pytestmark = pytest.mark.slow

OUT = Path("build/gen")
GRAPHS = ["decoder_model", "decoder_with_past_model", "encoder_model"]


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(write_project(tmp_path))
    monkeypatch.setenv("ONNX_AMP_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("GITHUB_STEP_SUMMARY", raising=False)
    nvml.unplug(monkeypatch)
    encoder_decoder(Path("gen"), merged=False)
    Path("quick.toml").write_text('stages = ["export", "convert", "validate", "package"]\n')


def quick(model="gen", **options):
    """Packages without engines, which are most of a run's time."""
    return run(model, **{"pipeline": "quick.toml", "data": PROMPTS, "max_new_tokens": 3, **options})


def test_deploy_gives_an_engine_and_a_triton_model_for_each_graph():
    report = quick(pipeline="deploy", allow_emulated=True)
    assert report.verdict == "passed"
    assert {"model", "model.fp16", "model.fp16.engines", "triton"} < names_in(OUT)
    assert names_in(OUT / "model") == names_in(OUT / "model.fp16") == names_in(Path("gen"))
    engines = {f"{graph}.engine{end}" for graph in GRAPHS for end in ("", ".json")}
    assert names_in(OUT / "model.fp16.engines") == engines | {"config.json"}
    assert names_in(OUT / "triton") == {f"gen_{graph}" for graph in GRAPHS}
    manifest = json.loads((OUT / "triton/gen_encoder_model/manifest.json").read_text())
    assert (manifest["graph"], manifest["engine_was_run"]) == ("encoder_model.onnx", False)
    assert [outcomes(report)[stage] for stage in ("validate-engine", "bench")] == ["not run"] * 2
    [advice] = [warning for warning in report.warnings if "--profile" in warning]
    assert "encoder_sequence_length=5,past_decoder_sequence_length=1:1:2" in advice
    kernels = sum(len(engine.audit.kernels) for engine in report.engines.values())
    assert str(kernels) in zoo.row("gen", report)

    again = quick(pipeline="deploy", allow_emulated=True, out="elsewhere", compare=OUT / "report.json")
    assert [outcomes(again)[stage] for stage in ("convert", "build")] == ["cached"] * 2
    assert next(check.value for check in again.checks if check.name == "kernel regression") == kernels
    assert "=elsewhere/model.fp16.engines/encoder_model.engine" in again.engines["encoder_model.onnx"].trtexec
    for name in "model.fp16", "model.fp16.engines":
        assert names_in(Path("elsewhere", name)) == names_in(OUT / name)

    Path("elsewhere/.onnx_amp.json").unlink()  # as a CI artifact loses it
    assert quick(out="elsewhere").passed
    assert not [*Path("elsewhere").glob("*.engines"), *Path("elsewhere").rglob("*.edited")]


def test_with_a_gpu_every_profile_is_run_timed_and_served(monkeypatch):
    monkeypatch.setitem(bench.__kwdefaults__, "warmup", 0)
    monkeypatch.setitem(bench.__kwdefaults__, "duration", 0)
    tensorrt.Machine(monkeypatch).seconds |= {"fp32": 0.003, "fp16": 0.002}
    report = quick(causal(Path("chat")), pipeline="deploy")
    assert (report.verdict, set(outcomes(report).values())) == ("passed", {"done"})
    assert "Double Ada" in report.validation.runtime
    assert {f"speed-up of model.onnx, profile {n}" for n in (0, 1)} <= {check.name for check in report.checks}

    report.engines["model.onnx"].manifest.flavor = Flavor.TENSORRT
    package(report, Path("served"), were_run=["model.onnx"])
    config = parse_config(Path("served/chat_model/config.pbtxt").read_text())
    assert (config.platform, config.instance_group[0].profile) == ("tensorrt_plan", ["0", "1"])


def test_a_failure_withdraws_all_that_could_be_shipped(monkeypatch):
    assert quick().passed
    earlier = json.loads((OUT / "report.json").read_text())
    earlier["summary"]["low_macs"] *= 2
    Path("better.json").write_text(json.dumps(earlier))
    assert quick(compare="better.json").verdict == "failed"
    assert names_in(OUT) == {"model", "plan.json", "report.json"}


def test_any_file_of_the_source_is_in_the_caches_key():
    quick()
    Path("gen/notes.txt").rename("gen/readme.txt")
    assert outcomes(quick())["convert"] == "done"
    assert "notes.txt" not in names_in(OUT / "model.fp16")


@pytest.mark.parametrize("name", ["model/mine.txt", "model.fp16/mine.txt", "triton/gen_encoder_model/config.pbtxt"])
def test_a_file_of_the_users_in_the_way_stops_the_run(name):
    (OUT / name).parent.mkdir(parents=True)
    (OUT / name).write_text("mine")
    with pytest.raises(InputError, match="no earlier run wrote"):
        quick()
    assert (OUT / name).read_text() == "mine"


def test_an_edited_file_is_kept_outside_the_model():
    quick()
    (OUT / "model.fp16/config.json").write_text("mine")
    assert quick().passed
    assert (OUT / "model.fp16.edited/config.json").read_text() == "mine"
    assert names_in(OUT / "model.fp16") == names_in(Path("gen"))


def test_a_folder_and_a_file_take_turns_in_one_place():
    quick()
    quick("net.toml", data=None, max_new_tokens=None, out=OUT)
    assert names_in(OUT) == {"model.onnx", "model.fp16.onnx", "plan.json", "report.json", "triton"}
    quick()
    assert names_in(OUT) == {"model", "model.fp16", "plan.json", "report.json", "triton"}


@pytest.mark.parametrize(
    "options", [{"out": "gen"}, {"json": "gen/r.json"}, {"html": OUT / "model.fp16/r.html"}, {"model": OUT / "model"}]
)
def test_nothing_is_written_into_a_model(options):
    def content(folder):
        return {path.name: path.read_bytes() for path in folder.iterdir()}

    quick()
    source, converted = content(Path("gen")), content(OUT / "model.fp16")
    with pytest.raises(InputError, match=r"part of the model|an input of this run"):
        quick(**{"out": OUT, **options})
    assert content(Path("gen")) == source
    assert [content(folder) for folder in OUT.rglob("model.fp16")] == [converted]


def test_weights_and_recipes_outrank_graphs():
    assert isinstance(find_recipe("gen").source(), FolderSource)
    Path("gen/model.safetensors").touch()
    assert isinstance(find_recipe("gen").source(), TransformersSource)
    Path("rn50").mkdir()
    shutil.copy("net.onnx", "rn50")
    assert find_recipe("rn50").path is not None


def test_a_streams_engine_takes_its_growing_state():
    text = """g (float[1, 8] x, float[past, 8] kept) => (float[1, 8] y, float[?, 8] more) {
        h = MatMul(x, w) more = Concat<axis=0>(kept, h) y = ReduceMean(more, first) }"""
    saved(parse(text, w=weight(8, 8), first=[0]), "stream.onnx")
    np.savez("steps.npz", x=normal(6, 8))
    report = run("stream.onnx", data="steps.npz", state="more=kept", html="page.html")
    limits = report.engine.manifest.profile["kept"]
    assert (report.verdict, limits.min, limits.max) == ("passed", [0, 8], [5, 8])
