"""Decides how many requests Triton may join into one run of an engine. Triton joins them along the first axis."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnx_amp.errors import InputError
from onnx_amp.graph.interface import TensorSpec
from onnx_amp.runtimes.cpu import CpuRunner
from onnx_amp.runtimes.results import Manifest, Profile
from onnx_amp.runtimes.runner import Arrays
from onnx_amp.samples.noise import random_samples
from onnx_amp.samples.sample import Sample
from onnx_amp.validation.independence import rows_are_independent

_ROWS = 3
_SAMPLES_READ = 8

BatchItem = list[NDArray[Any]]
"""This holds one item of each input."""


def largest_batch(inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec], engine: Manifest) -> int:
    """Returns the largest batch that every profile takes.

    It is 0 unless every tensor leads with the same named dimension, and each profile lets that run from 1.
    """
    leading = {spec.shape[0] if spec.shape else None for spec in (*inputs, *outputs)}
    if not inputs or len(leading) != 1 or not isinstance(leading.pop(), str):
        return 0
    if any(port.shape[:1] != [-1] or port.is_shape_tensor for port in (*engine.inputs, *engine.outputs)):
        return 0
    ranges = [profile.get(spec.name) for profile in engine.profiles for spec in inputs]
    return min(limits.max[0] if limits and limits.min[0] <= 1 else 0 for limits in ranges)


def keeps_requests_apart(
    source: Path, inputs: Sequence[TensorSpec], profile: Profile, samples: Iterable[Sample]
) -> bool:
    """Returns whether a trial shows that the FP32 model gives a row the same answer among others as alone."""
    try:
        rows = _distinct_rows(samples, inputs) or _distinct_rows(_noise(inputs, profile), inputs)
        with CpuRunner(source) as runner:
            return bool(rows) and rows_are_independent(
                runner.infer, _batch_of(rows, inputs), _batch_of(rows[1:2], inputs)
            )
    except InputError:
        return False


def _distinct_rows(samples: Iterable[Sample], inputs: Sequence[TensorSpec]) -> list[BatchItem]:
    """Returns a few different rows of one shape, or none. Equal rows would hide a mean over the batch."""
    by_shape: defaultdict[tuple[Any, ...], dict[int, BatchItem]] = defaultdict(dict)
    for sample in islice(samples, _SAMPLES_READ):
        if all(spec.name in sample.feeds for spec in inputs):  # A stream's samples lack the state.
            for row in zip(*(sample.feeds[spec.name] for spec in inputs), strict=False):
                items = [np.asarray(item) for item in row]
                alike = by_shape[tuple(item.shape for item in items)]
                alike[hash(tuple(item.tobytes() for item in items))] = items
                if len(alike) == _ROWS:
                    return list(alike.values())
    return []


def _noise(inputs: Sequence[TensorSpec], profile: Profile) -> Iterable[Sample]:
    """Returns noise at the sizes that the engine is tuned for, which are known to agree with each other."""
    return random_samples([replace(spec, shape=(_ROWS, *profile[spec.name].opt[1:])) for spec in inputs], None)


def _batch_of(rows: Sequence[BatchItem], inputs: Sequence[TensorSpec]) -> Sample:
    feeds: Arrays = {spec.name: np.stack([row[at] for row in rows]) for at, spec in enumerate(inputs)}
    return Sample("a trial batch", feeds)
