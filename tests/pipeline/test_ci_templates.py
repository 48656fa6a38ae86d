"""The GitHub action and the two templates. Their shell runs here for real; their hosts' own steps cannot."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml

from tests.graphs import normal, parse, saved
from tests.programs import find_program
from tests.projects import write_project

ROOT = Path(__file__).parents[2]
ACTION = yaml.safe_load((ROOT / "action.yml").read_text())
QUICK = 'stages = ["export", "convert", "validate", "package"]'


@pytest.fixture
def project(tmp_path):
    (write_project(tmp_path) / "quick.toml").write_text(QUICK)
    return tmp_path


def lint(folder, workflow):
    """In a repository that holds the action, so that actionlint checks the inputs and outputs too."""
    (folder / ".git").mkdir(exist_ok=True)
    (folder / ".github/workflows").mkdir(parents=True, exist_ok=True)
    shutil.copy(ROOT / "action.yml", folder)
    (folder / ".github/workflows/models.yml").write_text(workflow.replace("YOUR-ORG/onnx_amp@main", "./"))
    result = subprocess.run([find_program("actionlint")], cwd=folder, capture_output=True, text=True)
    return result.returncode, result.stdout + result.stderr


def test_actionlint_accepts_the_example_and_would_catch_a_wrong_input(tmp_path):
    example = (ROOT / "pipelines/github-workflow.yml").read_text()
    assert lint(tmp_path, example) == (0, "")
    assert '"extra" is not defined' in lint(tmp_path, example.replace("extras:", "extra:"))[1]


def test_actionlint_accepts_the_actions_steps(tmp_path):
    """It reads no composite action's steps, so they are given to it as a reusable workflow's."""
    inputs = {name: {"type": "string"} for name in ACTION["inputs"]}
    outputs = {name: output["value"] for name, output in ACTION["outputs"].items()}
    job = {"runs-on": "ubuntu-latest", "outputs": outputs, "steps": ACTION["runs"]["steps"]}
    assert lint(tmp_path, yaml.dump({"on": {"workflow_call": {"inputs": inputs}}, "jobs": {"a": job}})) == (
        0,
        "",
    )


def test_no_input_is_pasted_into_a_script():
    assert not [step for step in ACTION["runs"]["steps"] if "${{" in step.get("run", "")]


def shell(script, folder, **variables):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    env = {**os.environ, "PATH": path, "ONNX_AMP_CACHE": "cache", "GITHUB_STEP_SUMMARY": "", **variables}
    return subprocess.run(["bash", "-eo", "pipefail", "-c", script], cwd=folder, env=env).returncode


def action_step(name, folder, **variables):
    (step,) = (step for step in ACTION["runs"]["steps"] if step.get("id") == name)
    unset = dict.fromkeys(step["env"].keys() - {"ONNX_AMP_CACHE"}, "")
    status = shell(step["run"], folder, **unset | variables, GITHUB_OUTPUT="output", RUNNER_TEMP=str(folder))
    return status, (folder / "output").read_text().split()


def test_the_action_makes_plain_names(tmp_path):
    named = action_step("name", tmp_path, MODEL="my models/$(net),1.toml", PIPELINE="deploy")
    assert named == (0, ["model=my-models---net--1", "pipeline=deploy"])


@pytest.mark.slow
@pytest.mark.parametrize(("data", "status", "verdict"), [("inputs.npz", 0, "passed"), ("no such; file", 2, "blocked")])
def test_the_action_passes_on_the_status_and_the_verdict(project, data, status, verdict):
    given = {
        "MODEL": "net.onnx",
        "PIPELINE": "quick.toml",
        "OUT": "out",
        "DATA": data,
        "BIN": str(Path(sys.executable).parent),
    }
    result = action_step("run", project, **given, ARGS="--metric top1>=0.5\n--min-share 0.5")
    assert result == (status, [f"verdict={verdict}"])
    assert (project / "out/report.html").exists()
    assert not list(project.glob("=*")), "the > in a metric was read as a redirection"


@pytest.mark.parametrize(
    ("status", "reported", "verdict"),
    [
        (0, "unchecked", "unchecked"),
        (1, "failed", "failed"),
        (1, "passed", "blocked"),
        (2, "passed", "blocked"),
        (2, "failed", "blocked"),
        (70, "passed", "blocked"),
    ],
)
def test_the_action_believes_a_report_only_if_the_status_agrees(tmp_path, status, reported, verdict):
    for name, script in ("onnx_amp", f"exit {status}"), ("python", f'exec "{sys.executable}" "$@"'):
        (tmp_path / name).write_text(f"#!/bin/bash\n{script}\n")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "report.json").write_text(f'{{"verdict": "{reported}"}}')
    assert action_step("run", tmp_path, OUT=".", BIN=str(tmp_path)) == (status, [f"verdict={verdict}"])


@pytest.mark.parametrize(("system", "scripts"), [("Linux", "bin"), ("Windows", "Scripts")])
def test_the_action_finds_the_environments_programs(tmp_path, system, scripts):
    """Python is a script here, which lays an environment out as that system's does and notes its arguments."""
    (python := tmp_path / "python").write_text(
        f'#!/bin/bash\nif [[ $2 == venv ]]; then mkdir -p "$3/{scripts}"; cp "$0" "$3/{scripts}"; fi\n'
        'echo "$*" > asked\n'
    )
    python.chmod(0o755)
    given = {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}", "GITHUB_ACTION_PATH": "here", "EXTRAS": "rtx"}
    assert action_step("install", tmp_path, RUNNER_OS=system, **given) == (0, [f"bin={tmp_path}/onnx_amp/{scripts}"])
    assert (tmp_path / "asked").read_text() == "-m pip install --quiet here[rtx]\n"


@pytest.mark.slow
def test_the_gitlab_script_leaves_the_artifacts_that_it_declares(project):
    job = yaml.safe_load((ROOT / "pipelines/gitlab-ci.yml").read_text())[".onnx_amp"]
    assert shell("\n".join(job["script"]), project, MODEL="net.toml", PIPELINE="quick.toml") == 0
    declared = [*job["artifacts"]["paths"], job["artifacts"]["reports"]["junit"]]
    assert all(list(project.glob(pattern)) for pattern in declared)


def files_with_pictures(folder):
    """By the top folder that they lie in. The page's policy names `data:` too, but no picture."""
    paths = (path for top in ("out", "cache") for path in (folder / top).rglob("*") if path.is_file())
    return {path.relative_to(folder).parts[0] for path in paths if b"data:image/" in path.read_bytes()}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("host", "asked", "found"), [("github", "", set()), ("github", "true", {"out", "cache"}), ("gitlab", "", set())]
)
def test_what_ci_uploads_has_no_samples_unless_it_is_asked_for(project, host, asked, found):
    text = "g (float[n,3,32,32] x) => (float[n,3,32,32] y) { y = Conv(x, k) }"
    saved(parse(text, k=normal(3, 3, 1, 1)), project / "net.onnx")
    np.savez(project / "inputs.npz", x=normal(2, 3, 32, 32))
    recipe = 'source = "net.onnx"\n[samples]\ndata = "inputs.npz"\n[budget]\ntask = "image-segmentation"'
    (project / "net.toml").write_text(recipe)
    given = {"MODEL": "net.toml", "PIPELINE": "quick.toml", "OUT": "out", "BIN": str(Path(sys.executable).parent)}
    if host == "github":
        given["SHOW_SAMPLES"] = asked or ACTION["inputs"]["show-samples"]["default"]
        assert action_step("run", project, **given)[0] == 0
    else:
        job = yaml.safe_load((ROOT / "pipelines/gitlab-ci.yml").read_text())[".onnx_amp"]
        assert shell("\n".join(job["script"]), project, **given, SHOW_SAMPLES=job["variables"]["SHOW_SAMPLES"]) == 0
    assert files_with_pictures(project) == found
