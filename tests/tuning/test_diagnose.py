import shlex

import numpy as np
import pytest

import onnx_amp
from onnx_amp.tuning import trace
from tests.conversion import unscaled
from tests.graphs import normal, parse, weight, with_names

NORM = "squares = Mul(h, h) power = ReduceMean<axes=[-1]>(squares) root = Sqrt(power) y = Div(h, root)"
FAINT = np.float32([[1], [1e-5], [1], [1]])


def pair(body, **weights):
    """The model, and a conversion of it that protects nothing."""
    text = f"g (float[4,16] x) => (float[4,16] y) {{ h = MatMul(x, w) {body} }}"
    model = with_names(parse(text, opset=17, **{"w": weight(16, 16), **weights}))
    return model, unscaled(model, lower_ops="*")


@pytest.mark.parametrize(
    ("body", "weights", "scale", "node", "kind", "cause"),
    [
        (NORM, {}, 300, "squares", "overflow", "largest value is 65,504"),  # the Div then hides the infinity
        (NORM, {}, FAINT, "squares", "vanishes", "become zero"),
        ("y = Tanh(h)", {"w": weight(16, 16) * 1e3}, 300, "h", "overflow", "Its result reaches"),
        ("a = Add(h, c) y = Sub(a, c)", {"c": 1000.0}, 1, "y", "accuracy", "magnifies rounding"),
        ("a = Add(h, c) y = Softmax(a)", {"c": -1e9}, 1, "y", "overflow", "fully masked row"),
    ],
)
def test_it_names_the_node_the_cause_and_flags_that_mend_it(body, weights, scale, node, kind, cause):
    model, candidate = pair(body, **weights)
    feeds = {"x": normal(4, 16) * scale}
    first = onnx_amp.diagnose(model, candidate, feeds).diagnosis.first
    assert (first.node, first.kind) == (node, kind)
    assert cause in first.cause
    names = shlex.split(first.remedy.partition("or with ")[2].removesuffix("."))[1::2]
    others = [each.name for each in model.graph.node if each.name not in names]
    mended = onnx_amp.convert(model, keep_nodes=names, lower_nodes=others).model
    assert onnx_amp.validate(model, mended, feeds).passed


def test_a_product_that_overflows_behind_an_earlier_fault_is_named_too():
    model, candidate = pair(NORM.replace("y =", "unit =") + " y = MatMul(unit, v)", v=weight(16, 16) * 5e4)
    diagnosis = onnx_amp.diagnose(model, candidate, {"x": normal(4, 16) * 300}).diagnosis
    assert diagnosis.first.node == "squares"
    assert [(each.node, each.op) for each in diagnosis.overflows] == [("y", "MatMul")]


def test_a_trace_in_parts_holds_few_tensors_at_once_and_finds_the_same(monkeypatch):
    model, candidate = pair(NORM)
    feeds, held = {"x": normal(4, 16) * 300}, []
    whole = onnx_amp.diagnose(model, candidate, feeds)

    class Counting(trace.CpuRunner):
        def infer(self, feeds):
            results = super().infer(feeds)
            held.append(sum(each.size for each in results.values()))
            return results

    monkeypatch.setattr(trace, "CpuRunner", Counting)
    monkeypatch.setattr(trace, "_ELEMENTS_HELD", 4 * 16)
    parted = onnx_amp.diagnose(model, candidate, feeds)
    assert (parted.diagnosis, parted.peaks, max(held)) == (whole.diagnosis, whole.peaks, 4 * 16)


def test_the_worst_sample_and_the_worst_node():
    model, candidate = pair("a = Add(h, c) b = Sub(a, c) y = Relu(b)", c=100.0)
    samples = [{"x": normal(4, 16) * scale} for scale in (10, 0.1, 1)]
    report = onnx_amp.diagnose(model, candidate, samples)
    assert report.diagnosis.sample == report.validation.outputs[0].worst_samples[0].sample.split("[")[0]
    assert report.diagnosis.worst[0].node == "a"  # Its rounding loses the digits, although only `b` shows it.
    assert report.diagnosis.worst[0].part > 0.9
    assert [each.node for each in report.diagnosis.depth] == ["h", "a", "b", "y"]


def test_a_sound_conversion_has_no_finding():
    report = onnx_amp.diagnose(*pair("y = Tanh(h)"), {"x": normal(4, 16)})
    assert report.passed
    assert report.diagnosis.first is None
