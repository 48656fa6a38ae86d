"""The quick part of `benchmarks.mutations`: the same faults, in small models of the zoo's kinds."""

import numpy as np
import pytest

import onnx_amp
from benchmarks.mutations import MUTATIONS, Subject
from onnx_amp.graph.interface import input_specs
from onnx_amp.graph.load import load
from onnx_amp.samples.sources import open_samples
from tests.graphs import normal, parse, weight

pytestmark = pytest.mark.slow

TOKENS = {"ids": np.random.default_rng(0).integers(2, 100, (64, 12))}
MODELS = {
    "classifier": (
        "(float[batch,32] x) => (float[batch,1000] logits) { h = MatMul(x, w) r = Relu(h) logits = Gemm(r, head, b) }",
        {"w": weight(32, 32), "head": 3 * weight(32, 1000), "b": np.full(1000, -9.0)},
        {"x": normal(64, 32)},
    ),
    "language model": (
        "(int64[batch,seq] ids) => (float[batch,seq,3000] logits) { e = Gather(table, ids) s = MatMul(e, head) "
        "logits = Add(s, b) }",
        {"table": normal(100, 32), "head": 4 * weight(32, 3000), "b": -80.0},
        TOKENS,
    ),
    "encoder": (
        "(int64[batch,seq] ids) => (float[batch,seq,384] hidden) { e = Gather(table, ids) h = MatMul(e, w) "
        "hidden = Add(h, b) }",
        {"table": normal(100, 32), "w": weight(32, 384), "b": np.append(300.0, np.zeros(383))},
        TOKENS,
    ),
}


@pytest.mark.parametrize("kind", MODELS)
def test_every_fault_is_caught_and_drift_alone_misses_some(kind):
    text, weights, data = MODELS[kind]
    model = parse(f"g {text}", **weights)
    subject = Subject(model, onnx_amp.convert(model).model, open_samples(data, input_specs(load(model))))
    assert subject.refusals() == (False, False, True)
    refusals = {mutation.__name__: subject.refusals(mutation) for mutation in MUTATIONS}
    assert [name for name, (by_verdict, _, _) in refusals.items() if not by_verdict] == []
    assert not all(by_drift for _, by_drift, _ in refusals.values())
