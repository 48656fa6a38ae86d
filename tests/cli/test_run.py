"""`onnx_amp run` as a CI job calls it, on a small model, with the real engine builder and no GPU."""

import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from xml.etree import ElementTree

import jsonschema
import pytest

from onnx_amp.files import sha256
from onnx_amp.outputs.staging import locked
from onnx_amp.reports.report import Report
from onnx_amp.reports.schema import report_schema
from tests.command_line import onnx_amp
from tests.projects import RECIPE, SHIPPABLE, names_in, outcomes, write_project
from tests.triton_schema import parse_config

pytestmark = pytest.mark.slow

ENV = {"CUDA_VISIBLE_DEVICES": "", "ONNX_AMP_CACHE": "cache", "GITHUB_STEP_SUMMARY": "summary.md"}
DEPLOY = "run", "net.toml", "--pipeline", "deploy"
EMULATED = *DEPLOY, "--allow-emulated"
REPORTS = {"report.json", "report.html", "report.md", "report.xml"}


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    folder = write_project(tmp_path_factory.mktemp("deployed"))
    result = onnx_amp(*EMULATED, cwd=folder, env=ENV)
    assert result.returncode == 0, result.stdout + result.stderr
    return folder, result


@pytest.fixture
def project(first_run, tmp_path):
    """A folder in which a deploy has passed, so that there is a package to go stale and a warm cache."""
    return shutil.copytree(first_run[0], tmp_path / "project")


@pytest.fixture
def out(project):
    return project / "build/net"


def report_in(out):
    jsonschema.validate(json.loads((out / "report.json").read_text(encoding="utf-8")), report_schema())
    return Report.load(out / "report.json")


def test_a_pass_leaves_a_package_that_says_the_engine_never_ran(first_run):
    folder, result = first_run
    out = folder / "build/net"
    assert names_in(out) == {"model.onnx", "plan.json", *SHIPPABLE, *REPORTS}
    report = report_in(out)
    assert (report.verdict, outcomes(report)["validate-engine"]) == ("passed", "not run")
    assert all((folder / file.path).exists() for file in report.files.values())
    assert len(ElementTree.parse(out / "report.xml").findall(".//testcase")) == len(report.checks)

    package = out / "triton/net"
    manifest = json.loads((package / "manifest.json").read_text())
    assert manifest["engine_was_run"] is False
    assert manifest["files"]["1/model.onnx"] == sha256(out / "model.fp16.onnx")
    config = parse_config((package / "config.pbtxt").read_text())
    assert (config.platform, config.max_batch_size, config.input[0].dims) == ("onnxruntime_onnx", 0, [-1, 32])
    pages = [path.read_text(encoding="utf-8") for path in (out / "report.html", folder / "summary.md")]
    assert all("The engine was never run" in text for text in (result.stdout, *pages))
    assert result.stdout.startswith("PASSED")


def test_with_no_gpu_deploy_exits_3_and_packages_nothing(project, out):
    result = onnx_amp(*DEPLOY, cwd=project, env=ENV)
    assert result.returncode == 3
    assert "--allow-emulated" in result.stdout.splitlines()[0]
    assert names_in(out) >= REPORTS
    assert "triton" not in names_in(out)
    assert report_in(out).verdict == "blocked"
    assert ElementTree.parse(out / "report.xml").find(".//error") is not None


def test_a_missed_budget_exits_1_and_leaves_nothing_to_ship(project, out):
    (project / "net.toml").write_text(RECIPE + '[convert]\nlower_ops = ["MatMul"]')
    result = onnx_amp(*DEPLOY, "--max-drift", "1e-6", "--json", "-", cwd=project, env=ENV)
    assert result.returncode == 1
    assert names_in(out) == {"model.onnx", "plan.json", *REPORTS}
    report = report_in(out)
    assert report == Report.model_validate_json(result.stdout)
    assert (outcomes(report)["validate"], outcomes(report)["package"]) == ("failed", "not run")
    assert report.diagnosis.depth
    assert "FAILED  Do not ship it. drift of y" in result.stderr


def test_a_regression_exits_1_although_the_budget_is_met(project, out):
    shutil.copy(out / "report.json", project / "release.json")
    assert onnx_amp(*EMULATED, "--compare", "release.json", cwd=project, env=ENV).returncode == 0

    (project / "net.toml").write_text(RECIPE + '[convert]\nkeep_nodes = ["first"]')
    assert onnx_amp(*EMULATED, "--compare", "release.json", cwd=project, env=ENV).returncode == 1
    report = report_in(out)
    assert report.validation.passed
    assert "16-bit share regression" in [check.name for check in report.checks_that("failed")]
    assert not names_in(out) & SHIPPABLE


def test_a_cached_rerun_loads_no_framework_and_gives_the_same_files(project, out):
    before = {name: sha256(out / name) for name in ("model.fp16.onnx", "model.fp16.engine", "plan.json")}
    shutil.rmtree(out)
    result = onnx_amp(*EMULATED, cwd=project, env={**ENV, "PYTHONPROFILEIMPORTTIME": "1"})
    assert result.returncode == 0
    assert {outcomes(report_in(out))[name] for name in ("convert", "validate", "build", "audit")} == {"cached"}
    assert {name: sha256(out / name) for name in before} == before
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "onnx_amp.pipeline.run" in imported
    assert not imported & {"torch", "transformers", "tensorrt", "tensorrt_rtx"}


def test_a_killed_run_claims_nothing_and_the_next_resumes(project, out):
    (build_entry,) = project.glob("cache/stages/build-*")
    shutil.rmtree(project / "cache/stages")
    # Holding this lock stops the run at a known point: converted, and not yet built.
    with (
        locked(project / f"cache/locks/{build_entry.name}.lock", "nobody"),
        subprocess.Popen(
            [sys.executable, "-m", "onnx_amp", *EMULATED],
            cwd=project,
            env={**os.environ, **ENV},
            stderr=subprocess.PIPE,
            text=True,
        ) as process,
    ):
        assert any("Waiting for another run" in line for line in process.stderr)
        process.kill()
    assert report_in(out).verdict == "blocked"
    assert "has not finished" in (out / "report.html").read_text(encoding="utf-8")
    assert not names_in(out) & {"triton", "model.fp16.engine"}

    assert onnx_amp(*EMULATED, cwd=project, env=ENV).returncode == 0
    resumed = outcomes(report_in(out))
    assert (resumed["convert"], resumed["build"], resumed["package"]) == ("cached", "done", "done")


def test_runs_at_once_share_the_work_and_the_folder(project, out):
    shutil.rmtree(project / "cache")
    with ThreadPoolExecutor() as pool:
        flags = [(), (), ("--out", "other")]
        results = list(pool.map(lambda more: onnx_amp(*EMULATED, "--json", "-", *more, cwd=project, env=ENV), flags))
    assert [result.returncode for result in results] == [0, 0, 0]
    builds = sorted(outcomes(Report.model_validate_json(result.stdout))["build"] for result in results)
    assert builds == ["cached", "cached", "done"]
    for folder in (out, project / "other"):
        assert sha256(folder / "model.fp16.engine") == report_in(folder).engine.manifest.engine_sha256


def test_an_unknown_model_lists_the_known_ones_and_makes_no_folder(tmp_path):
    result = onnx_amp("run", "rn5", cwd=tmp_path, env=ENV)
    assert result.returncode == 2
    assert "rn50" in result.stderr
    assert "Traceback" not in result.stderr
    assert not (tmp_path / "build").exists()
