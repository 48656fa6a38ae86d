import importlib.metadata
import json

import pytest

from onnx_amp.operations.doctor import doctor
from onnx_amp.runtimes.tensorrt import library
from tests.command_line import onnx_amp
from tests.runtimes.doubles import nvml
from tests.runtimes.doubles.onnxruntime import Provider
from tests.runtimes.doubles.tensorrt import Machine

pytestmark = pytest.mark.slow


def problems():
    found = {finding.topic: finding for finding in doctor().environment.findings if not finding.ok}
    assert all(finding.remedy for finding in found.values())
    return found


def test_a_sound_machine(monkeypatch):
    Provider(monkeypatch)
    Machine(monkeypatch)
    environment = doctor().environment
    assert (environment.flavor, environment.driver, environment.gpus[0].capability) == (
        "rtx",
        "580.00",
        "8.9",
    )
    assert not problems()


def test_an_old_gpu_with_missing_libraries(monkeypatch):
    Provider(monkeypatch, starts=False)
    Machine(monkeypatch, nvml.TURING)
    found = problems()
    assert found.keys() == {"BF16", "--runtime cuda"}
    assert "onnxruntime-gpu[cuda,cudnn]" in found["--runtime cuda"].remedy


def test_a_gpu_that_rtx_has_no_code_for(monkeypatch):
    Provider(monkeypatch)
    Machine(monkeypatch, nvml.HOPPER)
    assert problems()["--runtime tensorrt"].remedy == "Install onnx_amp[tensorrt]."


def test_clashing_packages_and_no_tensorrt(monkeypatch):
    nvml.unplug(monkeypatch)
    monkeypatch.setattr(importlib.metadata, "version", lambda package: "1.0")
    monkeypatch.setattr(library, "installed", lambda flavor: False)
    found = problems()
    assert "overwrite each other" in found["ONNX Runtime"].detail
    assert "onnx_amp[rtx]" in found["Building engines"].remedy


def test_the_command_works_where_onnx_runtime_is_broken(tmp_path):
    (tmp_path / "onnxruntime.py").write_text("raise ImportError('half uninstalled')")
    done = onnx_amp("doctor", "--json", "-", env={"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(tmp_path)})
    assert done.returncode == 0, done.stderr
    findings = {finding["topic"]: finding for finding in json.loads(done.stdout)["environment"]["findings"]}
    assert not findings["GPU"]["ok"]
    assert "half uninstalled" in findings["ONNX Runtime"]["detail"]


def test_an_old_driver(monkeypatch):
    Provider(monkeypatch)
    Machine(monkeypatch, driver=nvml.OLD_DRIVER)
    found = problems()
    assert found.keys() == {"--runtime tensorrt", "--runtime cuda"}
    assert all("driver 535.00 is too old" in each.detail and "580" in each.remedy for each in found.values())
    assert "tensorrt-rtx-cu12" in found["--runtime tensorrt"].remedy


def test_a_gpu_that_is_too_old_is_not_sent_to_the_other_flavour(monkeypatch):
    Provider(monkeypatch, cuda_version="12.8")
    Machine(monkeypatch, nvml.VOLTA)
    found = problems()
    assert found.keys() == {"BF16", "--runtime tensorrt"}
    assert "7.0, below the 7.5" in found["--runtime tensorrt"].detail
    assert "--runtime cuda" in found["--runtime tensorrt"].remedy


def test_a_missing_cudnn(monkeypatch):
    Provider(monkeypatch, has_cudnn=False)
    Machine(monkeypatch)
    found = problems()
    assert found.keys() == {"cuDNN"}
    assert "onnxruntime-gpu[cuda,cudnn]" in found["cuDNN"].remedy
