"""The GPU runtimes as judges, from `validate` and the search down to the doubles."""

import pytest

from onnx_amp.operations.build import build
from onnx_amp.operations.convert import convert
from onnx_amp.operations.validate import validate
from tests.command_line import onnx_amp
from tests.graphs import normal, parse, saved, weight
from tests.runtimes.doubles.onnxruntime import Provider
from tests.runtimes.doubles.tensorrt import Machine

pytestmark = pytest.mark.slow

MODEL = parse(
    "g (float[n, 32] x) => (float[n, 32] y) { [first] h = MatMul(x, a) [second] y = MatMul(h, b) }",
    a=weight(32, 32, seed=1),
    b=weight(32, 32, seed=2),
)
DATA = [{"x": normal(rows, 32)} for rows in (4, 2, 4)]


@pytest.mark.parametrize(("scale", "passes"), [(1, True), (1e5, False)])
def test_an_engine_is_judged_beside_the_emulators_prediction(monkeypatch, tmp_path, scale, passes):
    Machine(monkeypatch)
    mixed, data = convert(MODEL).model, [{"x": sample["x"] * scale} for sample in DATA]
    build(mixed, tmp_path / "m.engine", data=data)
    report = validate(MODEL, tmp_path / "m.engine", data, model=mixed)
    assert (report.passed, report.prediction.passed) == (passes, passes)
    assert "Double Ada" in report.validation.runtime
    assert "emulated" in report.prediction.runtime


def test_cuda_is_named_as_the_judge(monkeypatch):
    Provider(monkeypatch)
    report = validate(MODEL, convert(MODEL).model, DATA, runtime="cuda")
    assert (report.passed, "CUDA on Double Ada" in report.validation.runtime) == (True, True)


def test_the_search_can_ask_tensorrt(monkeypatch):
    machine = Machine(monkeypatch)
    loose = convert(MODEL, data=DATA, runtime="tensorrt").report.validation.drift
    report = convert(MODEL, data=DATA, runtime="tensorrt", max_drift=0.9 * loose).report
    assert (report.passed, report.search is not None) == (True, True)
    assert "Double Ada" in report.validation.runtime
    assert not machine.device.memory


@pytest.mark.parametrize("flags", [["--runtime", "tensorrt"], ["--runtime", "cuda"], ["--require-gpu"]])
def test_without_a_gpu_they_exit_3(tmp_path, flags):
    model = saved(MODEL, tmp_path / "m.onnx")
    done = onnx_amp("validate", model, model, "--data", "random", *flags, env={"CUDA_VISIBLE_DEVICES": ""})
    assert (done.returncode, done.stdout) == (3, "")
