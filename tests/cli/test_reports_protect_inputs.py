"""No report replaces a file that its command reads or writes, and the refusal comes before any work."""

import shutil
import sys
from pathlib import Path

import onnx
import pytest

import onnx_amp
from onnx_amp.cli.app import app
from tests.workflow.projects import write_project

PAIR = "net.onnx low.onnx --data"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(write_project(tmp_path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    onnx_amp.convert("net.onnx", "low.onnx", save_plan="plan.json")
    onnx.save(onnx.load("net.onnx"), "net.onnx", save_as_external_data=True, location="net.data")
    for folder, file in ("samples", "inputs.npz"), ("models", "net.toml"):
        Path(folder).mkdir()
        shutil.copy(file, folder)
    for name in "policy.toml", "code.py", "low.engine", "low.engine.json":
        Path(name).write_text("")


def contents():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


@pytest.mark.parametrize(
    "line",
    [
        "convert net.onnx -o out.onnx --json net.data",
        "convert net.onnx -o out.onnx --json out.onnx",
        "convert net.onnx -o out.onnx --json out.onnx.data",
        "convert net.onnx -o out.onnx --policy policy.toml --html policy.toml",
        "convert net.onnx -o out.onnx --plan plan.json --json plan.json",
        "convert net.onnx -o out.onnx --data inputs.npz --markdown inputs.npz",
        "convert net.onnx -o out.onnx --data code.py:load --json code.py",
        "inspect low.onnx --plan plan.json --json plan.json",
        f"validate {PAIR} samples --junit samples/inputs.npz",
        f"validate {PAIR} inputs.npz --metric code.py:score>=1 --json code.py",
        "validate net.onnx low.engine --data inputs.npz --json low.engine.json",
        f"diagnose {PAIR} inputs.npz --html net.data",
        "build low.onnx -o new.engine --data inputs.npz --json new.engine.json",
        "build low.onnx --data inputs.npz --plan plan.json --json plan.json",
        "build low.onnx --data inputs.npz -o inputs.npz",
        "bench net.onnx low.onnx --json net.data",
        "export net.toml -o out.onnx --json net.data",
        "recipes net.toml --json net.toml",
        "run net --json models/net.toml",
        "run net.toml --json inputs.npz",
        "run net.onnx --pipeline mistyped --json net.data",
    ],
)
def test_a_report_may_not_replace_another_file_of_the_command(line):
    before = contents()
    with pytest.raises(onnx_amp.InputError, match="overwrit"):
        app(line.split(), standalone_mode=False)
    assert contents() == before


@pytest.mark.parametrize("flags", ["-o out.onnx --json samples", "-o samples", "-o ."])
def test_a_folder_is_refused_before_the_work(flags):
    with pytest.raises(onnx_amp.InputError, match="is a folder"):
        app(f"convert net.onnx {flags}".split(), standalone_mode=False)
    assert not Path("out.onnx").exists()


def test_an_earlier_page_among_the_samples_is_replaced():
    Path("samples/report.html").write_text("old")
    app(f"validate {PAIR} samples --runtime emulated --html samples/report.html".split(), standalone_mode=False)
    assert "<html" in Path("samples/report.html").read_text()
