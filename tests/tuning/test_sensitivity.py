"""Predictions against real runs of the emulator."""

import math
import tracemalloc

import numpy as np
import pytest

import onnx_amp
from onnx_amp.graph.prepare import prepare
from onnx_amp.metrics.tasks.generation import MEAN_KL
from onnx_amp.options.choices import Precision
from onnx_amp.tuning import tape
from onnx_amp.tuning.choice import cheapest, predicted
from onnx_amp.tuning.scorers import Accumulators, OtherWeights, RoundingScorer
from onnx_amp.tuning.sensitivity import Sensitivity
from tests.conversion import drift, low, run
from tests.graphs import normal, parse, weight, with_names

FEEDS = {"x": normal(64, 128)}


def block():
    """An attention block with a branch that magnifies its errors."""
    text = """g (float[N,128] x) => (float[N,128] y) {
        n = LayerNormalization(x, gain) q = MatMul(n, wq) k = MatMul(n, wk) kt = Transpose(k) s = MatMul(q, kt)
        p = Softmax(s) a = MatMul(p, n) r = Add(x, a) h = MatMul(r, up) g = Relu(h) o = MatMul(g, down)
        y = Add(r, o) }"""
    weights = {name: weight(128, 128, seed) for seed, name in enumerate(["wq", "wk", "up", "down"])}
    return with_names(parse(text, gain=np.ones(128), **weights))


def prediction(model, nodes, precision=Precision.FP16, feeds=FEEDS, work=0, products=()):
    sensitivity = Sensitivity(prepare(model).model)
    storage = sensitivity.storage(precision, dict.fromkeys(nodes))
    return sensitivity.predict([feeds], work, lambda: [RoundingScorer(storage), Accumulators(products)])


@pytest.mark.parametrize("precision", [Precision.FP16, Precision.BF16])
@pytest.mark.parametrize("kept", ["", "q k kt s", "q", "h g o", "kt s a r y", "q k kt s a r h g y"])
def test_one_pass_predicts_the_drift_of_any_plan(precision, kept):
    model, kept = block(), frozenset(kept.split())
    every = {"q", "k", "kt", "s", "a", "r", "h", "g", "o", "y"}
    result = onnx_amp.convert(model, precision=precision, keep_nodes=sorted(kept), lower_nodes=sorted(every - kept))
    assert low(result) == every - kept
    real = drift(run(result.model, FEEDS)["y"], run(model, FEEDS)["y"])
    assert math.sqrt(predicted(prediction(model, every, precision).errors[0], kept)) == pytest.approx(real, rel=0.3)


def test_it_predicts_what_fp16_accumulators_add():
    model = with_names(parse("g (float[N,2048] x) => (float[N,64] y) { y = MatMul(x, w) }", w=weight(2048, 64)))
    feeds = {"x": normal(32, 2048)}
    validation = onnx_amp.convert(model, data=feeds).report.validation
    added = validation.low_sums.drift**2 - validation.drift**2
    assert prediction(model, [], feeds=feeds, products=["y"]).errors[1]["y",] == pytest.approx(added, rel=0.3)


@pytest.mark.parametrize("precision", ["int8", "fp8"])
def test_diagnose_ranks_8_bit_layers_as_real_runs_do(precision):
    text = """g (float[N,128] x) => (float[N,128] y) { a = MatMul(x, u) b = MatMul(x, v) c = MatMul(x, w)
        y = Sum(a, b, c) }"""
    gains = {"u": 1.0, "v": 4.0, "w": 2.0}
    model = with_names(parse(text, **{name: gain * weight(128, 128, int(gain)) for name, gain in gains.items()}))
    data = [{"x": normal(16, 128, seed=seed)} for seed in range(4)]
    converted = onnx_amp.convert(model, data=data, precision=precision, max_drift=math.inf).model
    parts = {each.node: each.part for each in onnx_amp.diagnose(model, converted, data).diagnosis.worst}
    assert list(parts)[:3] == ["b", "c", "a"]
    assert parts["b"] == pytest.approx(16 / 21, abs=0.1)


def test_nodes_that_it_cannot_see_through_are_named():
    text = """g (float[N,128] x) => (float[N,128] y) { before = MatMul(x, w) beside = Tanh(x) odd = Shrink(before)
        after = Sin(odd) y = Add(after, beside) }"""
    assert prediction(with_names(parse(text, w=weight(128, 128))), []).blind == {"before", "odd"}


def chain(depth):
    body = " ".join(f"t{i + 1} = Sin(t{i})" for i in range(depth))
    return with_names(parse(f"g (float[N,1024] t0) => (float[N,1024] t{depth}) {{ {body} }}"))


def test_a_deep_graph_is_held_a_segment_at_a_time_and_gives_the_same(monkeypatch):
    model, nodes, feeds = chain(100), [f"t{i + 1}" for i in range(100)], {"t0": normal(64, 1024)}
    whole, held = prediction(model, nodes, feeds=feeds), []
    backwards = tape.Tape.backwards

    def counting(self, needed):
        for step, tensors in backwards(self, needed):
            held.append(len(tensors))
            yield step, tensors

    monkeypatch.setattr(tape.Tape, "backwards", counting)
    monkeypatch.setattr(tape, "_LEAST_SEGMENT", 4 * feeds["t0"].nbytes)
    assert prediction(model, nodes, feeds=feeds) == whole
    assert max(held) < 10


def test_memory_does_not_grow_with_the_batch():
    def peak(rows):
        feeds = {"t0": normal(rows, 1024)}
        tracemalloc.start()
        prediction(chain(4), ["t1", "t4"], feeds=feeds, work=rows * 1e8)
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    assert peak(8000) < 1.2 * peak(500)


def test_the_choice_pays_a_shared_error_once_and_never_an_infinite_one():
    costs = {"a": 1.0, "b": 1.0, "c": 1.0, "d": 5.0}
    errors = {("a", "b"): 3.0, ("c",): 2.0, ("d",): math.inf, (): 1.0}
    assert [sorted(cheapest(costs, errors, room)) for room in (0.0, 3.0, 6.0, math.inf)] == [
        ["a", "b", "c", "d"],
        ["a", "b", "d"],
        ["d"],
        ["d"],
    ]


def test_by_tokens_it_predicts_the_kl_divergence():
    weights, x = 3 * weight(32, 200), normal(64, 4, 32)
    model = with_names(parse("g (float[n,t,32] x) => (float[n,t,200] logits) { logits = MatMul(x, w) }", w=weights))
    other = weights + normal(32, 200, scale=0.01)

    def scorers():
        return [OtherWeights({"logits": lambda: {1: other}})]

    exact, changed = (each - np.log(np.exp(each).sum(-1, keepdims=True)) for each in (x @ weights, x @ other))
    by_kl = (np.exp(exact) * (exact - changed)).sum(-1).mean() / MEAN_KL
    [errors] = Sensitivity(prepare(model).model, by_tokens=True).predict([{"x": x}], 1.0, scorers).errors
    assert by_kl / 2 < errors["logits",] - 0.1 * drift(x @ other, x @ weights) ** 2 < 2 * by_kl


def test_an_error_that_shows_only_in_the_padding_can_be_left_out():
    text = """g (float[n,t,8] x, float[n,t] mask) => (float[n,t,8] y) {
        m = Unsqueeze(mask, last) real = MatMul(x, a) other = MatMul(x, b)
        kept = Mul(real, m) rest = Sub(one, m) filled = Mul(other, rest) y = Add(kept, filled) }"""
    a, b = weight(8, 8), weight(8, 8, 1)
    model = with_names(parse(text, a=a, b=b, last=[2], one=1.0))
    mask = np.float32(np.arange(6) < np.array([6, 3, 4, 2])[:, None])
    feeds = {"x": np.where(mask[..., None], normal(4, 6, 8), np.float32(1)), "mask": mask}

    def scorers():
        return [OtherWeights({"real": lambda: {1: 1.01 * a}, "other": lambda: {1: 1.01 * b}})]

    sensitivity = Sensitivity(prepare(model).model)
    [whole], [unpadded] = (
        sensitivity.predict([feeds], 1.0, scorers, skips_padding=each).errors for each in (False, True)
    )
    assert whole["other",] > 1e-6
    assert unpadded["other",] == 0 and 0.5e-4 < unpadded["real",] < 2e-4
