"""Tests on the model itself whether it treats the rows of its first axis apart, as a batch must."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnx_amp.errors import InputError
from onnx_amp.graph.interface import TensorSpec
from onnx_amp.graph.load import ModelSource
from onnx_amp.metrics.distance import compared, squares
from onnx_amp.metrics.pair import as_tensor
from onnx_amp.rewrite.widen import widened_copy
from onnx_amp.runtimes.cpu import CpuRunner
from onnx_amp.runtimes.runner import Arrays
from onnx_amp.samples.sample import Sample, Samples
from onnx_amp.samples.stress import resized

Infer = Callable[[Arrays], Arrays]

# FP32 kernels sum in another order at another batch size, so a row may move by these shares of its spread and size.
_TOLERANCE = 1e-4
_FP32_NOISE = 1e-5
_SAMPLES_READ = 8
_MOST_TIED = 1e-3  # Ties may change this share of a discrete output.


def batch_if_independent(samples: Samples, infer: Infer | None, *, for_engine: bool = False) -> Samples:
    """Returns the samples in batches if the model gives a row the same answer alone as among others, else whole.

    With no `infer` to test that, they stay whole. An engine is built for the shapes that it is fed, so `for_engine`
    also keeps an axis whole if the user named it: it is meant to be that long.
    """
    if (tentative := samples.tentative_batches) is None:
        return samples
    if for_engine and not tentative.is_named_batch:
        return replace(samples, loaders=tentative.unsplit, tentative_batches=None)
    if infer and rows_are_independent(infer, tentative.together(), tentative.alone()):
        return replace(samples, tentative_batches=None)
    note = "Each array was fed whole, since the model's answer for a row depends on more than that row."
    notes = [*samples.notes, note] if tentative.is_named_batch else list(samples.notes)
    return replace(samples, loaders=tentative.unsplit, tentative_batches=None, notes=notes)


def batch_if_independent_in(model: ModelSource, samples: Samples, *, for_engine: bool = False) -> Samples:
    """Opens a runner for `batch_if_independent`. Rounding would hide the answer, so the model runs in FP32."""
    if samples.tentative_batches is None or (for_engine and not samples.tentative_batches.is_named_batch):
        return batch_if_independent(samples, None, for_engine=for_engine)
    try:
        with CpuRunner(widened_copy(model)) as runner:
            return batch_if_independent(samples, runner.infer)
    except InputError:  # Only TensorRT can run the model, as with a plugin, so the axis's name must do.
        return replace(samples, tentative_batches=None)


def has_independent_rows(infer: Infer, samples: Samples, inputs: Sequence[TensorSpec]) -> bool:
    """Returns whether the model keeps two different rows of the samples apart.

    Equal rows would hide a mean over the batch, so it returns False if there are no others.
    """
    base = samples.loaders[0]()
    dynamic = [spec.name for spec in inputs if spec.name in base.feeds and spec.has_dynamic_rows]
    shapes = {name: [1, *np.shape(base.feeds[name])[1:]] for name in dynamic}
    rows = (
        resized({name: sample.feeds[name].take([row], 0, mode="wrap") for name in dynamic}, shapes)
        for sample in islice(samples, _SAMPLES_READ)
        if all(len(sample.feeds.get(name, ())) for name in dynamic)
        for row in range(max((len(sample.feeds[name]) for name in dynamic), default=0))
    )
    first = next(rows, {})
    for second in rows:
        if any(first[name].tobytes() != second[name].tobytes() for name in dynamic):
            both = {name: np.concatenate([first[name], second[name]]) for name in dynamic}
            return rows_are_independent(infer, Sample("", base.feeds | both), Sample("", base.feeds | second))
    return False


def rows_are_independent(infer: Infer, together: Sample, alone: Sample) -> bool:
    """Returns whether `alone`, the second row of `together`, gets the same outputs by itself as it does there."""
    rows = max(len(feed) for name, feed in together.feeds.items() if np.shape(feed) != np.shape(alone.feeds[name]))
    try:
        among_others, by_itself = infer(together.feeds), infer(alone.feeds)
    except InputError:
        return False
    return all(
        _is_part_of(as_tensor(by_itself[name], alone)[0], as_tensor(output, together)[0], rows)
        for name, output in among_others.items()
    )


def _is_part_of(part: NDArray[Any], whole: NDArray[Any], rows: int) -> bool:
    """Returns whether `part`, the output for one row, is found in `whole`, the output for all the `rows`."""
    if part.size * rows == whole.size:
        # The rows may lie along any axis, as in a recurrent state, or be flattened.
        places = [np.take(whole, 1, axis) for axis, size in enumerate(whole.shape) if size == rows]
        if any(_is_same(part.ravel(), np.ravel(place)) for place in (*places, whole.reshape(rows, -1)[1])):
            return True
        if whole.shape[0] == rows and part.shape[:1] == (1,):
            return False
    if part.shape == whole.shape:
        return _is_same(part.ravel(), whole.ravel())
    # A list of findings: those of one row are among those of all. A zero may be the row's own index.
    values = part[(part != 0) & np.isfinite(part)] if part.dtype.kind in "iuf" else np.zeros(0)
    if not (values.size and whole.size):
        return not values.size
    known = np.sort(whole, axis=None)
    after = np.searchsorted(known, values).clip(0, len(known) - 1)
    nearest = np.minimum(np.abs(known[after] - values), np.abs(known[(after - 1).clip(0)] - values))
    return bool(np.mean(nearest <= _TOLERANCE * np.abs(values)) > 0.9)


def _is_same(alone: NDArray[Any], among_others: NDArray[Any]) -> bool:
    if not alone.size:
        return True
    if alone.dtype.kind != "f":
        return bool(np.mean(alone != among_others) <= _MOST_TIED)
    both = compared(alone, among_others)
    reference = both.reference.astype(np.float64)
    allowed = _TOLERANCE**2 * squares(reference - reference.mean()) + _FP32_NOISE**2 * squares(reference)
    return not both.is_broken and squares(both.candidate - reference) <= allowed
