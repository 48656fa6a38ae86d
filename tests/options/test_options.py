"""An option is declared once, and then is the same as a keyword, as a flag and in a file."""

import inspect
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import onnx_amp
from onnx_amp import InputError
from onnx_amp.options import declared as options
from onnx_amp.pipeline.recipes import Recipe
from tests.projects import RECIPE, write_project

DECLARED = {
    "bench": options.BenchOptions,
    "build": options.BuildOptions,
    "convert": options.ConvertOptions,
    "diagnose": options.DiagnoseOptions,
    "export": type("Export", (options.ExportOptions, options.DataOption), {}),
    "inspect": options.InspectOptions,
    "run": options.RunOptions,
    "validate": options.ValidateOptions,
}
SUBJECTS = {"model", "models", "output", "reference", "candidate", "source", "example_inputs"}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(write_project(tmp_path))
    monkeypatch.setenv("ONNX_AMP_CACHE", str(tmp_path / "cache"))
    Path("quick.toml").write_text('stages = ["export", "convert", "validate"]')


@pytest.mark.parametrize("name", DECLARED)
def test_keywords_and_declarations_agree(name):
    keywords = set(inspect.signature(getattr(onnx_amp, name)).parameters) - SUBJECTS
    assert keywords == set(DECLARED[name].declared())


def test_a_new_option_takes_one_declaration_and_one_keyword():
    package = shutil.copytree(Path(onnx_amp.__file__).parent, "onnx_amp")
    root = Path(onnx_amp.__file__).parents[1]
    shutil.copytree(root / "models", "onnx_amp/zoo")
    shutil.copytree(root / "pipelines", "onnx_amp/pipelines")

    def insert(file, before, line):
        path = Path(package, file)
        path.write_text(path.read_text().replace(before, f"{line}\n{before}", 1))

    insert("options/declared.py", "    time_limit = ", '    colour = Option(types.TEXT, None, "A colour.")')
    insert("operations/convert.py", "    time_limit: float", "    colour: str | None = None,")
    insert("operations/convert.py", "    announce(", "    print('colour is', options.colour)")
    Path("blue.toml").write_text(RECIPE + '[convert]\ncolour = "blue"')
    lines = {
        "red": "convert net.onnx --colour red",
        "green": "run blue.toml --pipeline quick.toml --colour green",
        "blue": "run blue.toml --pipeline quick.toml",
    }
    for colour, line in lines.items():
        done = subprocess.run([sys.executable, "-m", "onnx_amp", *line.split()], capture_output=True, text=True)
        assert f"colour is {colour}" in done.stdout, done.stderr


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        *(({"max_drift": value}, "--max-drift: it must be a number") for value in (-1, np.nan, "0.1", True)),
        ({"min_share": 90}, "--min-share.*fraction"),
        ({"time_limit": -1}, "--time-limit"),
        ({"level": "O3"}, "--level.*OD, O1, O2"),
        ({"metric": "tpo1"}, "Did you mean 'top1'"),
        ({"metric": "absent.py:score"}, "absent.py"),
        ({"data": "typo.npz"}, "no file or folder"),
        ({"policy": "absent.toml"}, "absent.toml"),
        ({"plan": "inputs.npz"}, "inputs.npz"),
        ({"weights_only": True, "io": "low"}, "cannot be combined"),
        ({"max_shapes": "x:4xfour"}, "--max-shapes"),
        ({"workspace": 0}, "--workspace"),
        ({"plugins": "absent.so"}, "does not exist"),
        ({"compute_capabilities": "ada"}, "not a compute capability"),
        ({"hardware_compatibility": "ampere+", "flavor": "rtx"}, "ignores --hardware-compatibility"),
    ],
)
def test_run_checks_every_option_before_it_exports(mistake, cause, monkeypatch):
    monkeypatch.setattr(Recipe, "export", lambda *given: pytest.fail("it exported"))
    with pytest.raises(InputError, match=cause):
        onnx_amp.run("net.toml", **mistake)


def test_run_refuses_an_unknown_keyword():
    with pytest.raises(TypeError, match="keep_op"):
        onnx_amp.run("net.toml", keep_op="Relu")


def test_the_callers_lists_add_to_the_recipes_and_other_values_replace():
    Path("net.toml").write_text(RECIPE + '[convert]\nkeep_nodes = "first"\nprecision = "bf16"\ntime_limit = 0')
    report = onnx_amp.run("net.toml", keep_nodes="second", precision="fp16", shapes="x:8x32", workspace=64)
    assert (report.plan.precision, report.summary.low_macs) == ("fp16", 0)
    built = report.engine.manifest
    assert (built.profile["x"].min, built.profile["x"].max, built.settings.workspace_mib) == ([8, 32], [8, 32], 64)


def test_a_cached_run_still_saves_the_plan_and_shows_the_baseline():
    for name in "first.json", "second.json":
        report = onnx_amp.run("net.toml", pipeline="quick.toml", save_plan=name, baseline=True)
        assert report.baseline.passed
        assert onnx_amp.Plan.load(name) == report.plan
    assert report.stages[1].outcome == "cached"
