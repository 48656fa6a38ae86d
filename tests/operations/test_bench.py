"""The times here are those of a double's made-up clock. They check the arithmetic, and measure nothing."""

import pytest

from onnx_amp.errors import InputError
from onnx_amp.operations.bench import bench
from onnx_amp.operations.build import build
from tests.command_line import onnx_amp
from tests.graphs import normal, parse, saved
from tests.runtimes.doubles.context import CALLBACK_SECONDS
from tests.runtimes.doubles.cudart import DOWNLOAD_SECONDS, UPLOAD_SECONDS
from tests.runtimes.doubles.tensorrt import SECONDS, Machine

pytestmark = pytest.mark.slow

QUICK = {"warmup": 0, "duration": 0}
FP32 = parse("g (float[n, 4] x) => (float[n, 4] y) { y = Neg(x) }")
MIXED = parse("g (float[n, 4] x) => (float[n, 4] y) { h = Cast<to=10>(x) m = Neg(h) y = Cast<to=1>(m) }")


@pytest.fixture
def machine(monkeypatch):
    return Machine(monkeypatch)


@pytest.fixture
def engine(machine, tmp_path):
    build(FP32, tmp_path / "m.engine", min_shapes="x:1x4", opt_shapes="x:3x4", max_shapes="x:8x4")
    return tmp_path / "m.engine"


@pytest.mark.parametrize(("seconds", "speedup"), [(0.016, 0.5), (0.008, 1), (0.002, 4)])
def test_execution_is_timed_apart_from_the_copies(machine, engine, seconds, speedup):
    machine.seconds |= {"fp32": 0.008, "fp16": seconds}
    wide, mixed = bench([engine, MIXED], warmup=0.1, duration=0.399).timings
    assert (wide.precision, mixed.precision) == ("fp32", "fp16")
    assert wide.shapes == mixed.shapes == {"x": [3, 4]}
    assert wide.iterations == 50
    assert [wide.median_ms, wide.p95_ms] == pytest.approx([8, 8])
    assert [wide.speedup, mixed.speedup] == pytest.approx([1, speedup])
    assert mixed.throughput == pytest.approx(1 / seconds)
    assert [mixed.upload_ms, mixed.download_ms] == pytest.approx([1e3 * UPLOAD_SECONDS, 1e3 * DOWNLOAD_SECONDS])


@pytest.mark.parametrize("given", [{"shapes": "x:5x4"}, {"data": [{"x": normal(5, 4)}]}])
def test_every_model_gets_the_same_shapes(engine, given):
    for models in ([engine, MIXED], [MIXED, engine]):
        assert [timing.shapes for timing in bench(models, **given, **QUICK).timings] == [{"x": [5, 4]}] * 2


def test_an_axis_of_one_size_keeps_its_name(machine, tmp_path):
    """It is static in the engine."""
    build(FP32, engine := tmp_path / "m.engine", shapes="n=3")
    assert [timing.shapes for timing in bench([engine, MIXED], shapes="n=3", **QUICK).timings] == [{"x": [3, 4]}] * 2
    with pytest.raises(InputError, match=r"is 5x4, and the engine takes 3x4\. Build with"):
        bench([engine], shapes="n=5", **QUICK)


def test_only_an_output_whose_shape_the_run_decides_is_timed_with_its_allocator(machine):
    model = parse("""g (float[4] x, bool[1] c) => (float[4] a, float[4] b, float[?] y) { a = Neg(x) b = Abs(x)
        y = If(c) <then_branch = t () => (float[8] u) { u = Concat<axis=0>(x, x) },
                   else_branch = e () => (float[4] v) { v = Relu(x) }> }""")
    [timing] = bench([model], **QUICK).timings
    assert timing.median_ms == pytest.approx(1e3 * (SECONDS + 2 * CALLBACK_SECONDS))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shapes": "x:9x4"}, "the engine takes 1x4 to 8x4"),
        ({"shapes": "z:1x4"}, "A shape is given for 'z'"),
        ({"shapes": "x:1x4", "data": "random"}, "not both"),
        ({"duration": float("nan")}, "0 seconds or more"),
    ],
)
def test_mistakes(engine, options, message):
    with pytest.raises(InputError, match=message):
        bench([engine], **options)


def test_without_a_gpu_no_time_is_given(tmp_path):
    done = onnx_amp("bench", saved(FP32, tmp_path / "m.onnx"), env={"CUDA_VISIBLE_DEVICES": ""})
    assert (done.returncode, done.stdout) == (3, "")
    assert "says nothing about speed" in done.stderr
