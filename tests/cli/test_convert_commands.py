import json
import subprocess
import sys

import numpy as np
import pytest

import onnx_amp as api
from tests.command_line import in_process, onnx_amp
from tests.conversion import plain_session
from tests.graphs import normal, parse, saved, weight, with_names


@pytest.fixture
def folder(tmp_path):
    model = parse(
        """g (float[N,16] x) => (float[N,16] y) {
            h = MatMul(x, w) squares = Mul(h, h) root = Sqrt(squares)
            p = Tanh(root) back = Div(root, p) y = MatMul(back, w) }""",
        w=weight(16, 16),
    )
    saved(with_names(model), tmp_path / "m.onnx")
    np.savez(tmp_path / "tame.npz", x=normal(4, 16))
    np.savez(tmp_path / "wild.npz", x=normal(4, 16, scale=1000))
    return tmp_path


def test_convert_then_inspect(folder):
    done = onnx_amp("convert", "m.onnx", "-o", "out.onnx", "--keep-ops", "Tanh", "--save-plan", "p.json", cwd=folder)
    assert done.returncode == 0
    assert "not run" in done.stdout.lower()
    shown = onnx_amp("inspect", "out.onnx", "--plan", "p.json", cwd=folder)
    assert "--keep-ops Tanh" in shown.stdout
    assert "MatMul" in shown.stdout


@pytest.mark.slow
def test_an_overflow_that_plain_onnx_runtime_calls_fine(folder):
    mixed = api.convert(folder / "m.onnx", folder / "out.onnx", lower_ops=["Mul", "Sqrt"]).model
    assert np.isfinite(plain_session(mixed).run(None, dict(np.load(folder / "wild.npz")))[0]).all()
    assert in_process("validate", "m.onnx", "out.onnx", "--data", "tame.npz", cwd=folder).returncode == 0
    done = onnx_amp("validate", "m.onnx", "out.onnx", "--data", "wild.npz", "--json", "-", cwd=folder)
    assert done.returncode == 1
    assert "emulated" in json.loads(done.stdout)["validation"]["runtime"]
    assert "squares" in onnx_amp("diagnose", "m.onnx", "out.onnx", "--data", "wild.npz", cwd=folder).stdout


def test_samples_mend_it_and_the_baseline_is_shown(folder):
    done = in_process(
        "convert", "m.onnx", "-o", "out.onnx", "--data", "wild.npz", "--baseline", "--json", "-", cwd=folder
    )
    report = json.loads(done.stdout)
    assert (done.returncode, report["verdict"]) == (0, "passed")
    assert report["baseline"]["checks"][0]["status"] == "failed"


def test_a_missed_budget_exits_1_and_writes_no_model(folder):
    done = in_process("convert", "m.onnx", "-o", "out.onnx", "--data", "wild.npz", "--lower-ops", "Mul", cwd=folder)
    assert done.returncode == 1
    assert not (folder / "out.onnx").exists()


def test_batches_with_no_rows_are_no_samples(folder):
    report = api.validate(folder / "m.onnx", folder / "m.onnx", {"x": normal(0, 16)})
    assert [check.name for check in report.checks if check.status == "failed"] == ["samples"]


def test_min_share_fails_a_model_that_is_fp32(folder):
    assert not api.validate(folder / "m.onnx", folder / "m.onnx", folder / "tame.npz", min_share=0.9).passed


def test_a_candidate_with_types_that_no_runtime_accepts_fails():
    model = parse("g (float[4] x) => (float[4] y) { y = Add(x, c) }", c=np.ones(4))
    broken = parse("g (float[4] x) => (float[4] y) { y = Add(x, c) }", c=np.ones(4, np.float16))
    report = api.validate(model, broken, {"x": normal(4)})
    assert [check.name for check in report.checks if check.status == "failed"] == ["validity"]


@pytest.mark.slow
@pytest.mark.parametrize("flags", [["--runtime", "cuda"], ["--runtime", "tensorrt"], ["--require-gpu"]])
def test_a_missing_gpu_exits_3(folder, flags):
    done = onnx_amp(
        "validate",
        "m.onnx",
        "m.onnx",
        "--data",
        "tame.npz",
        *flags,
        cwd=folder,
        env={"CUDA_VISIBLE_DEVICES": ""},
    )
    assert done.returncode == 3
    assert "GPU" in done.stderr


@pytest.mark.slow
def test_a_crash_has_a_status_of_its_own(folder):
    script = "import onnx_amp.operations.convert as c, onnx_amp.cli.app as a; c.apply_plan = None; a.main()"
    done = subprocess.run([sys.executable, "-c", script, "convert", "m.onnx"], cwd=folder, capture_output=True)
    assert done.returncode == 70


def test_help_imports_nothing_heavy():
    done = onnx_amp("--help", env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"numpy", "onnx", "pydantic", "torch"}


def test_every_public_name_exists():
    assert all(callable(getattr(api, name)) for name in api.__all__)


@pytest.mark.parametrize(
    ("line", "status"),
    [
        ("convert m.onnx -o new.onnx --data tame.npz", 0),
        ("convert m.onnx -o new.onnx --data wild.npz --lower-ops Mul", 1),
        ("validate m.onnx out.onnx --data tame.npz", 0),
    ],
)
def test_a_page_traces_the_drift_through_the_graph(folder, line, status):
    api.convert(folder / "m.onnx", folder / "out.onnx")
    done = in_process(*line.split(), "--html", "page.html", "--json", "-", cwd=folder)
    assert done.returncode == status
    assert json.loads(done.stdout)["diagnosis"]["depth"]
    assert json.loads(in_process(*line.split(), "--json", "-", cwd=folder).stdout)["diagnosis"] is None


def test_help_groups_the_flags_by_subject():
    text = onnx_amp("convert", "--help").stdout
    order = ["Options:", "--output", "Precision:", "--keep-ops", "Samples and budget:", "--max-drift", "Reports:"]
    places = [text.index(each) for each in order]
    assert places == sorted(places)
