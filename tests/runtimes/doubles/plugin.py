"""With `-p tests.runtimes.doubles.plugin`, pytest runs the GPU tests on the doubles. The figures measure nothing."""

import pytest

from onnx_amp.operations.bench import bench
from tests.runtimes.doubles.onnxruntime import Provider
from tests.runtimes.doubles.tensorrt import Machine


@pytest.fixture(scope="session", autouse=True)
def _doubles():
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setitem(bench.__kwdefaults__, "warmup", 0)
        monkeypatch.setitem(bench.__kwdefaults__, "duration", 0)
        Provider(monkeypatch)
        Machine(monkeypatch)
        yield
