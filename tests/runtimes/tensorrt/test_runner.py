import json
import os
import re
import sys
from pathlib import Path

import numpy as np
import pytest
from polygraphy.cuda import cuda
from polygraphy.mod.trt_importer import lazy_import_trt

from onnx_amp.errors import InputError, UnavailableError
from onnx_amp.operations.build import build
from onnx_amp.options.choices import Precision
from onnx_amp.runtimes.arrays import BFLOAT16
from onnx_amp.runtimes.results import ShapeRange
from onnx_amp.runtimes.tensorrt.loader import load_engine
from onnx_amp.runtimes.tensorrt.manifest import manifest_path
from onnx_amp.runtimes.tensorrt.network import Network
from onnx_amp.runtimes.tensorrt.runner import TensorRTRunner, unavailable
from tests.graphs import normal, parse
from tests.runtimes.doubles import nvml
from tests.runtimes.doubles.tensorrt import Machine

pytestmark = pytest.mark.slow


def negation(element="float"):
    return parse(f"g ({element}[n, 4] x) => ({element}[n, 4] y) {{ y = Neg(x) }}")


@pytest.fixture
def machine(monkeypatch):
    return Machine(monkeypatch)


@pytest.fixture
def engine(machine, tmp_path):
    build(negation(), tmp_path / "m.engine", min_shapes="x:1x4", max_shapes="x:4x4")
    return tmp_path / "m.engine"


def test_results_outlive_the_next_run(engine, capsys):
    with TensorRTRunner(engine) as runner:
        first = runner.infer({"x": normal(2, 4, seed=1)})
        second = runner.infer({"x": normal(2, 4, seed=2)})
    np.testing.assert_array_equal(first["y"], -normal(2, 4, seed=1))
    np.testing.assert_array_equal(second["y"], -normal(2, 4, seed=2))
    assert runner.name.endswith("on Double Ada")
    assert capsys.readouterr().out == ""


def test_device_memory_is_given_back(machine, engine):
    with TensorRTRunner(engine) as runner:
        runner.infer({"x": normal(2, 4)})
        assert machine.device.memory
    assert not machine.device.memory


@pytest.mark.parametrize(
    ("element", "dtype", "precision"),
    [("float16", np.float16, Precision.FP16), ("bfloat16", BFLOAT16, Precision.BF16)],
)
def test_16_bit_inputs_and_outputs(machine, element, dtype, precision):
    x = normal(4, 3).T  # not contiguous
    with TensorRTRunner(negation(element), [{"x": x}]) as runner:
        y = runner.infer({"x": x})["y"]
    assert (y.dtype, runner.precision) == (np.float32, precision)
    np.testing.assert_array_equal(y, -x.astype(dtype).astype(np.float32))


def test_a_scratch_engine_covers_every_sample(machine):
    samples = [{"x": normal(rows, 4)} for rows in (5, 2, 9, 5)]
    with TensorRTRunner(negation(), samples) as runner:
        assert [runner.infer(sample)["y"].shape[0] for sample in samples] == [5, 2, 9, 5]
    assert runner.profiles == [{"x": ShapeRange(min=[2, 4], opt=[5, 4], max=[9, 4])}]


def test_scalar_empty_and_shape_inputs(machine):
    model = parse(
        """g (float[n] past, float[6] x, float gain, int64[2] size) => (float[?, ?] y) {
            all = Concat<axis=0>(past, x)
            scaled = Mul(all, gain)
            y = Reshape(scaled, size)
        }"""
    )
    feeds = {"past": np.zeros(0), "x": np.arange(6.0), "gain": np.float32(2), "size": np.array([2, 3])}
    with TensorRTRunner(model, [feeds]) as runner:
        assert runner.infer(feeds)["y"].tolist() == [[0, 2, 4], [6, 8, 10]]
        with pytest.raises(InputError, match="'size' is 3x2, and the engine takes 2x3"):
            runner.infer(feeds | {"size": np.array([3, 2])})


def test_a_sample_outside_the_profile_is_explained(engine):
    with (
        TensorRTRunner(engine) as runner,
        pytest.raises(InputError, match="is 5x4, and the engine takes 1x4 to 4x4"),
    ):
        runner.infer({"x": normal(5, 4)})


def test_the_double_has_the_bindings_that_the_builder_made(machine, tmp_path):
    model = parse("g (float[n, m] x) => (float[?] y) { y = Reshape(x, flat) }", flat=[-1])
    build(model, tmp_path / "m.engine", profiles=["n=3,m=4"])
    engine = load_engine(machine.library, (tmp_path / "m.engine").read_bytes(), None, "it")
    assert [tuple(engine.get_tensor_shape(name)) for name in "xy"] == [(3, 4), (12,)]


def test_no_run_is_of_a_fallback_kernel(machine, engine):
    with TensorRTRunner(engine) as runner:
        runner.infer({"x": normal(2, 4)})
        runner.time({"x": normal(3, 4)}, warmup=0, duration=0)
        np.testing.assert_array_equal(runner.infer({"x": normal(4, 4)})["y"], -normal(4, 4))
    assert machine.fallback_runs == 0


def test_the_profile_that_fits_is_selected(machine, tmp_path):
    build(negation(), engine := tmp_path / "m.engine", profiles=["n=1:4:4", "n=8"])
    with TensorRTRunner(engine) as runner:
        assert [len(runner.infer({"x": normal(rows, 4)})["y"]) for rows in (8, 2)] == [8, 2]


def test_integers_are_not_wrapped_silently(machine):
    with TensorRTRunner(parse("g (int32[1] x) => (int32[1] y) { y = Neg(x) }")) as runner:
        assert runner.infer({"x": np.array([7])})["y"].tolist() == [-7]
        with pytest.raises(InputError, match="int32 cannot hold"):
            runner.infer({"x": np.array([2**40])})


def test_a_vectorized_layout_is_refused(machine, engine):
    machine.blueprints[engine.read_bytes()].layout = "CHW32"
    with pytest.raises(InputError, match="CHW32"), TensorRTRunner(engine):
        pass


def test_a_cuda_error_is_the_machines_fault(machine, engine):
    machine.fails_to_run = "IExecutionContext::enqueueV3: Error Code 1: Cuda Runtime (cudaError 2: out of memory)"
    with TensorRTRunner(engine) as runner, pytest.raises(UnavailableError, match="out of memory"):
        runner.infer({"x": normal(2, 4)})


def test_an_engine_from_elsewhere_says_why_it_does_not_load(machine, engine):
    manifest = json.loads(manifest_path(engine).read_text())
    manifest |= {"tensorrt_version": "1.0.0", "compute_capabilities": ["12.0"], "target": "Blackwell"}
    manifest_path(engine).write_text(json.dumps(manifest))
    machine.blueprints.clear()
    reasons = r"built by TensorRT-RTX 1\.0\.0.*built for Blackwell, and this is Double Ada \(8\.9\)"
    with pytest.raises(UnavailableError, match=reasons), TensorRTRunner(engine):
        pass


def test_a_damaged_engine_is_bad_input(engine):
    engine.write_bytes(engine.read_bytes()[:100])
    with pytest.raises(InputError, match="Magic tag does not match"), TensorRTRunner(engine):
        pass


def test_no_gpu(monkeypatch):
    nvml.unplug(monkeypatch)
    with pytest.raises(UnavailableError, match="no NVIDIA GPU"):
        TensorRTRunner(negation())


def test_rtx_does_not_run_on_hopper(monkeypatch):
    Machine(monkeypatch, nvml.HOPPER)
    assert "no code for Double Hopper (9.0)" in unavailable()


def test_a_missing_cuda_runtime_is_named(machine, monkeypatch):
    assert unavailable() is None
    monkeypatch.setattr(cuda, "G_CUDA", None)
    monkeypatch.setattr(cuda.util, "find_in_dirs", lambda pattern, folders: ["/missing/libcudart.so"])
    assert "nvidia-cuda-runtime-cu12" in unavailable()


def test_an_old_driver_is_named_when_an_engine_does_not_load(machine, engine):
    machine.blueprints.clear()
    machine.fails_to_load = "Error Code 1: Cuda Runtime (cudaError 35: CUDA driver version is insufficient)"
    with pytest.raises(UnavailableError, match=r"too old.*580 or later"), TensorRTRunner(engine):
        pass


@pytest.mark.parametrize("kind", ["Builder", "Runtime"])
@pytest.mark.parametrize(
    ("logged", "cause"),
    [
        ("Error Code 6: API Usage Error (CUDA initialization failure with error: 35. Check your CUDA)", "too old"),
        ("Error Code 9: API Usage Error (Target GPU SM 70 is not supported by this TensorRT release.)", "SM 70"),
        ("Error Code 6: API Usage Error (CUDA initialization failure with error: 100.)", "does not start.*100"),
    ],
)
def test_a_null_pointer_gets_the_cause_that_was_logged(machine, monkeypatch, tmp_path, kind, logged, cause):
    def refuse(logger):
        logger.log(machine.trt.ILogger.ERROR, logged)
        raise TypeError("pybind11::init(): factory function returned nullptr")

    monkeypatch.setattr(machine.trt, kind, refuse)
    with pytest.raises(UnavailableError, match=cause), machine.library.listening():
        Network(machine.library, tmp_path) if kind == "Builder" else load_engine(machine.library, b"", None, "it")


def test_the_manuals_example_runs_an_engine(machine, monkeypatch, tmp_path):
    page = (Path(__file__).parents[3] / "docs/tensorrt.md").read_text(encoding="utf-8")
    [example] = re.findall(r"^```python\n(# needs a GPU.*?)^```", page, re.DOTALL | re.MULTILINE)
    monkeypatch.chdir(tmp_path)
    # The example sets the flavour before Polygraphy is imported, and here the doubles have imported it already.
    monkeypatch.setenv("POLYGRAPHY_USE_TENSORRT_RTX", "0")
    monkeypatch.setattr(sys.modules["polygraphy.datatype.tensorrt"], "trt", lazy_import_trt())
    model = parse("g (float[n, 3, 224, 224] x) => (float[n, 3, 1, 1] y) { y = GlobalMaxPool(x) }")
    build(model, "model.fp16.engine", min_shapes="x:1x3x224x224", max_shapes="x:32x3x224x224")
    exec(example, names := {})
    assert os.environ["POLYGRAPHY_USE_TENSORRT_RTX"] == "1"
    np.testing.assert_array_equal(names["y"], names["x"].max(axis=(2, 3), keepdims=True))
