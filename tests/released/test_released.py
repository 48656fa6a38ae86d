"""What the first release promised. It wrote or read every file in v1/: never regenerate them, add a folder."""

import hashlib
import json
import shutil
from pathlib import Path

import onnx.parser
import pytest

import onnx_amp
from onnx_amp.files import sha256
from onnx_amp.operations.recipe import read_recipe
from onnx_amp.options.documents import parse_document
from onnx_amp.pipeline.definition import load_pipeline
from onnx_amp.pipeline.package import PackageManifest
from onnx_amp.runtimes.results import Manifest
from tests.projects import write_project
from tests.released.layers import layers
from tests.released.surface import surface

STORED = Path(__file__).with_name("v1")
RELEASED = json.loads((STORED / "surface.json").read_text())


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, write_project(tmp_path), dirs_exist_ok=True))


def holds(now, stored):
    """Whether all that was stored is still there. More may be."""
    if isinstance(stored, dict):
        return isinstance(now, dict) and all(key in now and holds(now[key], stored[key]) for key in stored)
    if isinstance(stored, list):
        return isinstance(now, list) and len(now) == len(stored) and all(map(holds, now, stored))
    return now == stored


@pytest.mark.parametrize("name", RELEASED["functions"])
def test_a_function_keeps_its_arguments(name):
    was, now = RELEASED["functions"][name], surface()["functions"][name]
    positional = [each for each in was if each[1] != "KEYWORD_ONLY"]
    assert now[: len(positional)] == positional
    assert [each for each in was if each not in now] == []
    assert [each for each in now if each not in was and each[2] == "required"] == []


@pytest.mark.parametrize("name", RELEASED["commands"])
def test_a_command_keeps_its_flags(name):
    now = surface()["commands"][name]
    for spelling, was in RELEASED["commands"][name].items():
        assert now[spelling]["value"] == was["value"], spelling
        assert set(now[spelling]["choices"]) >= set(was["choices"]), spelling
    required = {spelling for spelling, was in RELEASED["commands"][name].items() if was["required"]}
    assert {spelling for spelling in now if now[spelling]["required"]} <= required


def test_classes_targets_and_the_action_keep_their_names():
    now = surface()
    for name, members in RELEASED["classes"].items():
        assert set(now["classes"][name]) >= set(members)
    assert set(now["make"]) >= set(RELEASED["make"])
    assert set(now["action"]) >= set(RELEASED["action"])


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        (onnx_amp.Plan, "out/plan.json"),
        (onnx_amp.Plan, "int8.plan.json"),
        (onnx_amp.Plan, "fp8.plan.json"),
        (onnx_amp.Report, "out/report.json"),
        (onnx_amp.Report, "int8.report.json"),
        (Manifest, "out/model.fp16.engine.json"),
        (PackageManifest, "out/triton/net/manifest.json"),
    ],
)
def test_a_stored_document_opens_whole(kind, name):
    stored = json.loads(Path(name).read_text())
    now = json.loads(parse_document(kind, stored, name).model_dump_json())
    if kind in (onnx_amp.Plan, onnx_amp.Report):
        plan = stored.get("plan", stored)
        plan["version"] = 2  # The migration changes this, moves one key, and otherwise only adds some.
        for entry in plan["nodes"].values():
            entry["equalising"] = (entry.get("quantisation") or {}).pop("smoothing", [])
    assert holds(now, stored)


def test_a_recipe_a_policy_and_a_pipeline_mean_what_they_did():
    recipe = read_recipe(Path("net.toml")).content.model_dump(mode="json")
    for table in "keep_nodes", "lower_ops":  # an empty list is the same as none
        recipe["convert"].setdefault(table, [])
    recipe["build"].setdefault("plugins", [])
    assert holds(recipe, json.loads(Path("net.toml.json").read_text()))
    pipeline = load_pipeline("pipeline.toml")
    assert pipeline.budget.given == {"max_drift": 0.02, "metric": ["cosine"], "min_share": 0.25}
    assert (pipeline.regression.latency, len(pipeline.stages)) == (0.2, 8)
    decided = onnx_amp.convert("net.onnx", policy="policy.toml", lower_nodes="first").plan
    assert decided == onnx_amp.Plan.load("out/plan.json")


def test_stored_plans_replay():
    assert onnx_amp.convert("net.onnx", plan="out/plan.json").report.passed
    for name in "functions", "minus_one":
        model = onnx.parser.parse_model(Path(f"{name}.onnxtxt").read_text())
        assert onnx_amp.convert(model, plan=f"{name}.plan.json").report.passed


@pytest.mark.parametrize("precision", ["int8", "fp8"])
def test_a_stored_8_bit_plan_gives_the_same_bytes_and_again_once_it_is_saved(precision):
    released = json.loads(Path("models.sha256.json").read_text())[precision]
    for plan in f"{precision}.plan.json", f"saved.{precision}.plan.json":
        model = onnx_amp.convert(layers(), plan=plan, save_plan=f"saved.{plan}").model
        assert hashlib.sha256(model.SerializeToString()).hexdigest() == released
    saved = json.loads(Path(plan).read_text())
    layer, add = (saved["nodes"][name]["quantisation"] for name in ("last", "joined"))
    assert (saved["version"], saved["scheme"]) == (2, precision)
    assert (layer["activation"], layer["weights"]) == (precision, f"{precision} per channel")
    assert (add["activation"], "weights" in add) == (precision, False)


def test_the_plan_inside_a_stored_report_is_migrated():
    report = onnx_amp.Report.load("int8.report.json")
    assert report.plan == onnx_amp.Plan.load("int8.plan.json")
    Path("again.json").write_text(report.to_json())
    assert onnx_amp.Report.load("again.json") == report


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({"eight_bit": "int9"}, "must be one of 'int8'"),
        ({"eight_bit": None}, "in a plan that names its scheme"),
        ({"nodes": ["skip"]}, "key 'nodes'"),
        ({"nodes": {"skip": {"quantisation": 8}}}, "key 'nodes.skip"),
    ],
)
def test_a_mistake_in_a_stored_plan_is_named(edit, message):
    Path("edited.json").write_text(json.dumps(json.loads(Path("int8.plan.json").read_text()) | edit))
    with pytest.raises(onnx_amp.InputError, match=message):
        onnx_amp.convert(layers(), plan="edited.json")


def test_an_output_folder_is_recognised_and_its_report_compared():
    """Models and engines are not kept in the repository, so stand-ins of their sizes take their places."""
    for role, file in onnx_amp.Report.load("out/report.json").files.items():
        if role != "package" and not Path(file.path).exists():
            Path(file.path).write_bytes(bytes(file.size or 0))
    (packaged := Path("out/triton/net/1/model.onnx")).parent.mkdir()
    packaged.write_text("a stand-in")
    manifest = json.loads((path := Path("out/triton/net/manifest.json")).read_text())
    manifest["files"]["1/model.onnx"] = sha256(packaged)
    path.write_text(json.dumps(manifest))
    Path("out/report.json").touch()  # a run writes it last
    shutil.copy("out/report.json", "earlier.json")

    report = onnx_amp.run("net.toml", pipeline="pipeline.toml", out="out", compare="earlier.json", cache=False)

    assert report.passed
    assert not list(Path("out").rglob("*.edited"))
    assert {"drift regression", "kernel regression"} <= {check.name for check in report.checks_that("passed")}
