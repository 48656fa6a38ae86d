"""A new way of running takes one Driver, a new runtime one Runner, and a new statistic one Observer."""

import numpy as np
import pytest

import onnx_amp
from onnx_amp.execution import drivers, runners
from onnx_amp.execution.driver import Driver
from onnx_amp.execution.observers import ShapeObserver, TensorObserver, observe
from onnx_amp.execution.ranges import RangeObserver
from onnx_amp.execution.session import Session
from onnx_amp.graph.prepare import prepare
from onnx_amp.options.choices import Runtime
from onnx_amp.runtimes.cpu import CpuRunner
from tests.generators import PROMPTS, VOCABULARY, causal
from tests.graphs import normal, parse, saved, weight


def layer(w):
    return parse("g (float[N,16] x) => (float[N,16] y) { h = MatMul(x, w) y = Relu(h) }", w=w)


class Chain(Driver):
    """Feeds each graph's output to the next."""

    def __init__(self, model, graphs):
        super().__init__(model, graphs)
        self.last = list(graphs)[-1]

    @property
    def inputs(self):
        return self.specs[self.first]

    def run(self, session, feeds):
        for graph in self.specs:
            results = session.run(graph, feeds)
            feeds = {"x": results["y"]}
        return results


def test_a_new_driver_is_calibrated_stressed_and_judged(tmp_path, monkeypatch):
    monkeypatch.setattr(drivers, "Driver", Chain)
    (source := tmp_path / "source").mkdir()
    saved(layer(weight(16, 16) * 1e3), source / "a.onnx")
    saved(layer(weight(16, 16, seed=2) * 1e3), source / "b.onnx")
    data, out = {"x": normal(32, 16)}, tmp_path / "out"

    result = onnx_amp.convert(source, out, data=data)

    assert result.report.summary.mac_share == 1
    assert any(decision.shifts for decision in result.plan.part("b.onnx").nodes.values())  # It saw a's large outputs.
    assert "clipping" in [each.name for each in result.report.validation.stress]
    saved(layer(weight(16, 16) * 1.1e3), out / "a.onnx")
    assert not onnx_amp.validate(source, out, data, runtime="emulated").passed


def test_a_generator_runs_as_any_driver_does(tmp_path):
    generator = drivers.load_driver(causal(tmp_path))
    with Session({name: CpuRunner(graph) for name, graph in generator.model.graphs.items()}) as session:
        assert generator.run(session, PROMPTS)["logits"].shape == (len(PROMPTS["input_ids"]), VOCABULARY)


@pytest.mark.parametrize(("gain", "passes"), [(1.0, True), (1.1, False)])
def test_a_new_runner_gives_the_verdict_and_the_emulator_the_prediction(monkeypatch, gain, passes):
    class Amplifier(CpuRunner):
        def __init__(self, source):
            super().__init__(source, name="an amplifier")

        def infer(self, feeds):
            return {name: gain * result for name, result in super().infer(feeds).items()}

    monkeypatch.setattr(runners, "_gpu_runners", lambda: {Runtime.CUDA: Amplifier})
    model = layer(weight(16, 16))
    report = onnx_amp.validate(model, onnx_amp.convert(model).model, {"x": normal(32, 16)})
    assert (report.passed, report.validation.runtime, report.validation.emulated) == (passes, "an amplifier", False)
    assert (report.prediction.passed, report.prediction.emulated) == (True, True)


def test_one_run_serves_several_observers():
    w, batches, seen = weight(16, 16), [normal(8, 16), normal(3, 16)], []
    ranges, shapes = RangeObserver(), ShapeObserver(["h"])
    tensors = TensorObserver(["h"], lambda feeds, found: seen.append(found["h"]))
    observe(prepare(layer(w)).model, [ranges, shapes, tensors], [{"x": x} for x in batches])
    products = np.concatenate(batches) @ w
    np.testing.assert_allclose(np.concatenate(seen), products, atol=1e-5)
    assert ranges.ranges()["h"] == pytest.approx((products.min(), products.max()), abs=1e-5)
    assert shapes.shapes == {"h": (8, 16)}
