import json
import subprocess
import sys

import pytest

from onnx_amp.errors import InputError
from onnx_amp.operations.export import export
from tests import graphs
from tests.command_line import onnx_amp

pytestmark = pytest.mark.slow

SCRIPT = """
import torch
from sizes import WIDTH

print("noise from the user's script")

def build():
    return torch.nn.Linear(WIDTH, 3), torch.ones(1, 5, WIDTH)

def bare():
    return torch.nn.Linear(WIDTH, 3)

def broken():
    return torch.load("absent.pt")

if __name__ == "__main__":
    raise SystemExit("training started")
"""


@pytest.fixture
def script(tmp_path):
    (tmp_path / "sizes.py").write_text("WIDTH = 4")
    (tmp_path / "net.py").write_text(SCRIPT)
    return tmp_path / "net.py"


def test_export_prints_the_report_alone(script, tmp_path):
    flags = ["--input-names", "tokens", "--dynamic", "tokens:0=batch,1=time", "--json", "-"]
    run = onnx_amp("export", f"{script}:build", "-o", tmp_path / "out/m.onnx", *flags)

    assert run.returncode == 0, run.stderr
    report = json.loads(run.stdout)
    assert report["export"]["inputs"] == ["tokens: float32[batch, time, 4]"]
    assert report["files"]["model"]["size"] == (tmp_path / "out/m.onnx").stat().st_size
    assert all(line.endswith("...") for line in run.stderr.splitlines())


@pytest.mark.parametrize(
    ("function", "message"),
    [
        ("biuld", "Did you mean 'build'"),
        ("bare", r"must return \(module, example_inputs\)"),
        ("broken", "broken failed: FileNotFoundError.*absent.pt"),
    ],
)
def test_script_mistakes_name_their_cause(script, function, message):
    with pytest.raises(InputError, match=message):
        export(f"{script}:{function}")


def test_unreadable_dynamic_axes(script, tmp_path):
    run = onnx_amp("export", f"{script}:build", "-o", tmp_path / "m.onnx", "--dynamic", "tokens:batch")
    assert (run.returncode, run.stdout) == (2, "")
    assert "INPUT:0=batch" in run.stderr


def test_missing_extra_is_named(script, tmp_path):
    without_torch = "import sys; sys.modules['torch'] = None; from onnx_amp.cli.app import main; main()"
    command = [sys.executable, "-c", without_torch, "export", f"{script}:build", "-o", tmp_path / "m.onnx"]
    run = subprocess.run(command, capture_output=True, text=True, check=False)
    assert run.returncode == 3
    assert "onnx_amp[export]" in run.stderr


def test_started_recipe_is_listed_beside_a_broken_one(tmp_path):
    graphs.saved(graphs.parse("g (float[N] x) => (float[N] y) { y = Relu(x) }"), tmp_path / "tiny.onnx")
    assert onnx_amp("init", "tiny.onnx", cwd=tmp_path).stdout == "models/tiny.toml\n"
    (tmp_path / "models/bad.toml").write_text("sauce = 1")

    run = onnx_amp("recipes", cwd=tmp_path)

    rows = {line.split()[0]: line.split()[1] for line in run.stdout.splitlines()}
    assert (rows["tiny"], rows["rn50"]) == ("../tiny.onnx", "hf:microsoft/resnet-50")
    assert "bad.toml: unknown key 'sauce'" in run.stderr
