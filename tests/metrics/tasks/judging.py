"""Recognises a task from outputs that a test makes up, and judges a candidate's by it."""

import numpy as np

from onnx_amp.graph.metadata import About
from onnx_amp.metrics.budget import Budget
from onnx_amp.metrics.comparison import Comparison
from onnx_amp.metrics.tasks import recognise
from onnx_amp.metrics.tasks.reading import TaskHints
from onnx_amp.options.choices import TaskName
from onnx_amp.samples.sample import Sample, Samples
from tests.graphs import normal, parse, saved


def judged(reference, candidate, feed, *, name="y", task=None, about=None, truths=(), labels=None, **budget):
    """One batch, in which each row is an item."""
    sample = Sample("batch", {"x": feed}, labels, tuple(f"item {row}" for row in range(len(feed))), 0, tuple(truths))
    reference_outputs, candidate_outputs = (
        {name: np.float32(side) if side.dtype == float else side} for side in (reference, candidate)
    )
    reading = recognise(
        TaskHints(about or About(), (), None), task and TaskName(task), lambda: [(sample, reference_outputs)]
    )
    limits = Budget.parse(budget.pop("precision", "fp16"), **budget)
    comparison = Comparison(limits, list(filter(None, [reading and reading.start(limits, brief=False)])))
    comparison.add(sample, reference_outputs, candidate_outputs)
    return comparison.finish("the test", Samples([], "made-up outputs"))


def failed(validation):
    return {check.name.partition(" of ")[0] for check in validation.checks if check.status == "failed"}


def replaces_limits(validation):
    return bool(validation.task and validation.task.replaces_limits)


def sigmoid(logits):
    return 1 / (1 + np.exp(-logits.clip(-700)))


def softmax(logits, axis):
    weights = np.exp(logits - logits.max(axis, keepdims=True))
    return weights / weights.sum(axis, keepdims=True)


def photos(count=4, size=64):
    return normal(count, 3, size, size)


def discs(count=4, size=64):
    """How far inside a disc each pixel lies, as [item, 1, row, column]."""
    rows, columns = np.indices((size, size))
    return np.stack([[15 + item - np.hypot(rows - 30.3, columns - 28.6 - item)] for item in range(count)])


def write_upscaler(folder):
    """It doubles each side, and adds a little detail. Its samples are `frames.npz`."""
    text = """g (float[n,3,h,w] x) => (float[n,3,H,W] y) {
        a = Conv<pads=[1,1,1,1]>(x, first) b = Relu(a) c = Conv<pads=[1,1,1,1]>(b, second)
        detail = DepthToSpace<blocksize=2>(c) large = Resize(x, , scales) y = Add(large, detail) }"""
    weights = {"first": normal(16, 3, 3, 3) / 5, "second": normal(12, 16, 3, 3) / 200}
    np.savez(folder / "frames.npz", x=np.random.default_rng(0).random((32, 3, 16, 16), np.float32))
    return saved(parse(text, scales=np.float32([1, 1, 2, 2]), **weights), folder / "upscaler.onnx")
