import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from onnx_amp.errors import InputError, UnavailableError
from onnx_amp.graph.load import load
from onnx_amp.operations.bench import bench
from onnx_amp.operations.build import build
from onnx_amp.options.choices import Flavor
from onnx_amp.runtimes.tensorrt import library
from onnx_amp.runtimes.tensorrt.failures import build_failure
from tests.graphs import parse
from tests.runtimes.doubles import nvml
from tests.runtimes.doubles.tensorrt import Machine

AUTO, TENSORRT, RTX = Flavor


def machine(monkeypatch, installed, has_gpu):
    monkeypatch.setattr(library, "installed", installed.__contains__)
    monkeypatch.setattr(library, "installed_version", lambda flavor: "11.4.0")
    nvml.plug_in(monkeypatch, *[nvml.ADA] * has_gpu)


@pytest.mark.parametrize(
    ("installed", "has_gpu", "wanted", "chosen"),
    [
        ({TENSORRT, RTX}, True, AUTO, TENSORRT),
        ({TENSORRT, RTX}, False, AUTO, RTX),
        ({TENSORRT, RTX}, True, RTX, RTX),
        ({RTX}, True, AUTO, RTX),
    ],
)
def test_choice(monkeypatch, installed, has_gpu, wanted, chosen):
    machine(monkeypatch, installed, has_gpu)
    assert library.choose(wanted) is chosen


@pytest.mark.parametrize(
    ("installed", "has_gpu", "wanted", "remedy"),
    [
        (set(), True, AUTO, r"onnx_amp\[tensorrt\].*onnx_amp\[rtx\]"),
        ({TENSORRT}, False, AUTO, r"needs a GPU even to build.*onnx_amp\[rtx\]"),
        ({RTX}, True, TENSORRT, r"onnx_amp\[tensorrt\]"),
        ({TENSORRT}, True, RTX, r"onnx_amp\[rtx\]"),
    ],
)
def test_what_is_missing_is_named(monkeypatch, installed, has_gpu, wanted, remedy):
    machine(monkeypatch, installed, has_gpu)
    with pytest.raises(UnavailableError, match=remedy):
        library.choose(wanted)


@pytest.mark.parametrize(
    ("card", "driver", "version", "cuda", "cause"),
    [
        (nvml.VOLTA, nvml.NEW_DRIVER, "10.5.0", 12, r"capability 7\.0, below the 7\.5"),
        (nvml.VOLTA, nvml.NEW_DRIVER, "10.4.0", 12, None),
        (nvml.ADA, nvml.OLD_DRIVER, "11.4.0", 13, r"driver 535\.00 is too old.*tensorrt-cu12"),
        (nvml.ADA, nvml.OLD_DRIVER, "11.4.0", 12, None),
    ],
)
def test_tensorrt_is_passed_over_on_a_machine_too_old_for_it(monkeypatch, tmp_path, card, driver, version, cuda, cause):
    for package in f"tensorrt_cu{cuda}", f"tensorrt_cu{cuda}_bindings":
        (folder := tmp_path / f"{package}-{version}.dist-info").mkdir()
        (folder / "METADATA").write_text(f"Name: {package}\nVersion: {version}\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(library, "installed", lambda flavor: True)
    nvml.plug_in(monkeypatch, card, driver=driver)
    assert library.choose() is (RTX if cause else TENSORRT)
    if cause:
        with pytest.raises(UnavailableError, match=cause):
            library.choose(TENSORRT)


@pytest.fixture
def both_installed(monkeypatch, tmp_path):
    """RTX under the other name drives Polygraphy's other configuration."""
    (tmp_path / "tensorrt.py").write_text("from tensorrt_rtx import *\n__version__ = '11.4.0'\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(library, "installed_version", lambda flavor: "11.4.0")
    yield Machine(monkeypatch)
    sys.modules.pop("tensorrt", None)  # or later tests would find it installed


@pytest.mark.slow
def test_one_process_builds_with_both_flavours_and_times_with_the_engines(both_installed, tmp_path):
    model = parse("g (float[4] x) => (float[4] y) { y = Neg(x) }")
    ordinary = build(model, tmp_path / "ordinary.engine", hardware_compatibility="ampere+").engine
    assert (ordinary.manifest.runtime, ordinary.manifest.compute_capabilities) == ("TensorRT 11.4.0", ["8.0+"])
    assert "--hardwareCompatibilityLevel=ampere+" in ordinary.trtexec

    build(model, tmp_path / "rtx.engine", flavor="rtx")
    with pytest.MonkeyPatch.context() as fresh:
        fresh.setattr(library, "bound_flavor", lambda: None)  # as in a process that has run no engine yet
        timings = bench([model, tmp_path / "rtx.engine"], warmup=0, duration=0).timings
    assert [timing.runtime.split()[0] for timing in timings] == ["TensorRT-RTX"] * 2
    with pytest.raises(InputError, match="both TensorRT and TensorRT-RTX"):
        bench([tmp_path / "ordinary.engine", tmp_path / "rtx.engine"])


@pytest.mark.parametrize(("version", "is_too_old"), [("10.3.0", True), ("10.10.0.31", True), ("10.11.0.33", False)])
def test_branches_of_different_shapes_are_blamed_on_an_old_release(version, is_too_old):
    logged = [
        "Error Code 4: Internal Error (If_OutputLayer: IIfConditionalOutputLayer inputs must have the same shape.)"
    ]
    model = load(parse("g (float[4] x) => (float[4] y) { y = Neg(x) }"))
    failure = build_failure(library.Release(TENSORRT, version, []), logged, model)
    assert ("only from TensorRT 10.11" in str(failure)) == is_too_old


def test_the_extra_installs_a_release_that_builds_a_merged_decoder():
    project = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]
    assert not Requirement(project["optional-dependencies"]["tensorrt"][0]).specifier.contains("10.10.0.31")


def test_a_process_runs_engines_of_one_flavour(monkeypatch):
    library.bind(RTX)
    machine(monkeypatch, {TENSORRT, RTX}, has_gpu=True)
    with pytest.raises(UnavailableError, match="other flavour"):
        library.bind(TENSORRT)
