"""Runs a comparison on outputs that a test makes up."""

from onnx_amp.metrics.budget import Budget
from onnx_amp.metrics.comparison import Comparison
from onnx_amp.samples.sample import Sample, Samples


def compare(*runs, precision="fp16", brief=False, is_subset=False, open_ended=(), **budget):
    """Each run is (reference, candidate) or (reference, candidate, sample). A bare output is named y."""
    comparison = Comparison(Budget.parse(precision, **budget), brief=brief, open_ended=open_ended)
    for index, (reference, candidate, *sample) in enumerate(runs):
        outputs = [side if isinstance(side, dict) else {"y": side} for side in (reference, candidate)]
        comparison.add(sample[0] if sample else Sample(f"run {index}", {}), *outputs)
    validation = comparison.finish("the test", Samples([], "made-up outputs", is_subset=is_subset))
    assert validation.passed == (validation.excess <= 1)
    return validation


def figure(validation, metric):
    return validation.outputs[0].metrics[metric]


def stated(validation):
    """Its checks, without the two that every output's main limit implies."""
    return [check for check in validation.checks if not check.name.startswith(("worst-part", "clear-flips"))]
