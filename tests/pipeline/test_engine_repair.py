"""`run` on a double of TensorRT that has a fault of its own, which the emulator cannot know of."""

from copy import deepcopy
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import onnx_amp
from onnx_amp.formats.plan import Plan
from onnx_amp.reports.headline import headline
from onnx_amp.tuning import on_engine
from tests.generators import PROMPTS, VOCABULARY, WIDTH, causal
from tests.graphs import normal, parse, saved, weight
from tests.projects import SHIPPABLE, names_in, outcomes
from tests.runtimes.doubles.tensorrt import Machine

pytestmark = pytest.mark.slow

OUT = Path("out")
LAYERS = """g (float[n, 32] x) => (float[n, 32] y) {
    [first] a = MatMul(x, w1) [second] b = MatMul(a, w2) [third] c = MatMul(b, w3) [last] y = MatMul(c, w4) }"""
WEIGHTS = {"w1": weight(32, 64), "w2": weight(64, 48), "w3": weight(48, 80), "w4": weight(80, 32)}


@pytest.fixture(autouse=True)
def machine(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ONNX_AMP_CACHE", str(tmp_path / "cache"))
    saved(parse(LAYERS, **WEIGHTS), Path("net.onnx"))
    return Machine(monkeypatch)


def losing_rows(shape, *dtypes):
    """Returns a compiler that drops a quarter of the weights of this shape, if they are stored in one of the types."""

    def compiles(model):
        model = deepcopy(model)
        for tensor in model.graph.initializer:
            if (array := numpy_helper.to_array(tensor).copy()).shape == shape and array.dtype in dtypes:
                array[::4] = 0
                tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))
        return model

    return compiles


def run(**options):
    return onnx_amp.run("net.onnx", data={"x": normal(16, 32)}, out=OUT, **options)


def stored_as(plan):
    return [each.stored_as for each in plan.nodes.values()]


def test_the_layer_that_the_engine_gets_wrong_goes_to_fp32_and_the_rest_stay(machine):
    machine.compiles = losing_rows((64, 48), np.float16)
    report = run(keep_nodes="last")
    assert (report.verdict, set(outcomes(report).values())) == ("passed", {"done"})
    assert stored_as(report.plan) == ["fp16", "fp32", "fp16", "fp32"]
    assert (report.search.kept, Plan.load(OUT / "plan.json")) == (["second"], report.plan)
    assert "Double Ada" in report.validation.runtime and "emulated" in report.prediction.runtime
    assert "engine drift of y" in report.warnings[0] and report.warnings[0].endswith("more bits to second.")
    assert machine.builds <= 12
    x = normal(8, 32)
    exact = x @ np.linalg.multi_dot(list(WEIGHTS.values()))
    np.testing.assert_allclose(onnx_amp.load(OUT / "model.fp16.engine")(x=x)["y"], exact, atol=1e-2)
    assert [np.dtype(np.float32)] == [
        numpy_helper.to_array(each).dtype
        for each in onnx.load(OUT / "model.fp16.onnx").graph.initializer
        if each.dims == [64, 48]
    ]

    builds = machine.builds
    assert (run(keep_nodes="last").plan, machine.builds) == (report.plan, builds)


@pytest.mark.parametrize(("dtypes", "cure"), [([np.int8], "fp16"), ([np.int8, np.float16], "fp32")])
def test_an_8_bit_layer_gets_only_the_bits_that_it_needs(machine, dtypes, cure):
    machine.compiles = losing_rows((64, 48), *dtypes)
    report = run(precision="int8", max_drift=0.08)
    assert (report.verdict, stored_as(report.plan)) == ("passed", ["int8", cure, "int8", "int8"])
    assert report.quantising.search.kept == ["second"] * (cure == "fp16")


def test_packed_weights_get_only_the_bits_that_they_need(machine):
    machine.compiles = losing_rows((64, 48), np.int8)
    report = run(precision="int8", weights_only=True, max_drift=0.08)
    assert (report.verdict, stored_as(report.plan)) == ("passed", ["int8", "fp16", "int8", "int8"])


def test_a_generators_engines_are_repaired(machine):
    machine.compiles = losing_rows((WIDTH, VOCABULARY), np.float16)
    report = onnx_amp.run(causal(Path("chat")), data=PROMPTS, max_new_tokens=2, out=OUT)
    assert (report.verdict, report.plan.nodes["model.onnx:logits"].precision) == ("passed", "fp32")
    assert report.summary.low_macs > 0


def test_a_fault_that_the_fp32_engine_has_too_is_tensorrts(machine):
    machine.compiles = losing_rows((64, 48), np.float16, np.float32)
    report = run()
    assert (report.exit_status, report.prediction.passed, report.validation.passed) == (1, True, False)
    assert "the fault is TensorRT's and not the precision's" in headline(report).sentence
    assert (machine.builds, names_in(OUT) & SHIPPABLE) == (2, set())


def test_a_search_that_is_cut_short_or_turned_off_leaves_the_failure(machine, monkeypatch):
    machine.compiles = losing_rows((64, 48), np.float16)
    assert (run(time_limit=0).exit_status, machine.builds) == (1, 1)
    monkeypatch.setattr(on_engine, "MOST_BUILDS", 1)
    report = run()
    assert (report.exit_status, names_in(OUT) & SHIPPABLE) == (1, set())
    assert "no plan met the budget in 2 builds" in headline(report).sentence
