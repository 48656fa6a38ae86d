"""Splits the samples in two: those that set the scales of a quantised model, and different ones that judge them."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnx_amp.analysis.dataflow import reach
from onnx_amp.errors import InputError
from onnx_amp.graph.interface import TensorSpec, spec_of
from onnx_amp.samples.repeats import batched_feeds, row_keys
from onnx_amp.samples.sample import Sample, Samples
from onnx_amp.samples.variety import subsample_columns
from onnx_amp.text import counted
from onnx_amp.validation.evidence import FEWEST_ITEMS, may_hold_items
from onnx_amp.validation.reference import ReferenceOutputs

_NEAR = 1e-3  # Rows that differ by less than this share of their spread round to the same 8 bits.
_MOST_COPIES = 0.25  # A batch with a larger share of copies is not held out.
_MOST_COMPARED = 2048  # Near copies are looked for among this many rows.


class _Rows(NamedTuple):
    """The rows of one sample, in two forms that show which rows are copies."""

    keys: list[str]
    """A key for each row, which only an exact copy shares."""
    floats: NDArray[Any]
    """A few of the numbers in each row, to find near copies by. It has no columns unless the inputs are all floats."""


def refuse_noise(samples: Samples, bits: int) -> None:
    """Raises InputError for samples that are too unlike real inputs to set scales."""
    if samples.weak:
        raise InputError(
            f"{bits}-bit scales cannot come from {samples.description}: they would not suit real inputs, and the "
            "verdict could not see that. Give --data a few dozen samples from real traffic."
        )


def split_for_scales(
    reference: ReferenceOutputs[Any], layers: Collection[ir.Node], bits: int
) -> tuple[list[int], list[int]]:
    """Returns the samples that set the scales of the `layers`, and those that are held out.

    A stream is cut in the middle. A prompt that several decoders run lies on one side for all of them.
    """
    samples, driver = reference.samples, reference.driver
    everything = list(range(len(samples)))
    if not reference.has_separate_samples:
        if len(samples) < 2 * FEWEST_ITEMS:
            raise InputError(
                f"{bits} bits need a stream of {2 * FEWEST_ITEMS} steps or more, and it has {len(samples)}: "
                "its first half sets the scales, and its second half judges them."
            )
        return everything[: len(samples) // 2], everything[len(samples) // 2 :]
    firsts = [index for index in everything if reference.on_every_route(index)[0] == index]
    inputs = driver.inputs if driver.links.pairs else _inputs_read_by(layers, reference.graphs[driver.first])
    halves = _split_alternately(samples.subset(firsts), [reference.items[index] for index in firsts], inputs, bits)
    seen, held_out = ([each for index in half for each in reference.on_every_route(firsts[index])] for half in halves)
    return seen, held_out


def _split_alternately(
    samples: Samples, answered: Sequence[int], inputs: Sequence[TensorSpec], bits: int
) -> tuple[list[int], list[int]]:
    """Returns the indices of every other sample, and of those among the rest whose rows are new in these `inputs`.

    `answered` says for how many of each sample's rows the FP32 model has an answer. If too few rows are new, it raises
    InputError.
    """
    rows = [_rows_of(sample, inputs) for sample in samples]
    seen = list(range(len(rows)))[::2]
    known = {key for index in seen for key in rows[index].keys}
    widths = {rows[index].floats.shape[1] for index in seen} - {0}
    calibrating = {width: _SeenRows([rows[index].floats for index in seen], width) for width in widths}
    held_out, fresh = [], 0
    for index in range(len(rows))[1::2]:
        keys, floats = rows[index]
        is_copy = np.array([key in known for key in keys])
        if floats.shape[1] in calibrating:
            is_copy |= calibrating[floats.shape[1]].are_near(floats)
        if is_copy.mean() <= _MOST_COPIES:
            held_out.append(index)
            fresh += min(len(set(np.array(keys)[~is_copy])), answered[index])
    if (count := len({key for each in rows for key in each.keys})) < FEWEST_ITEMS:
        cause = f"there are only {counted(count, 'different sample')}, and {FEWEST_ITEMS} are the least"
    elif len(rows) == 1:
        cause = f"all {count:,} different samples are in one batch"
    elif 2 * fresh < FEWEST_ITEMS:
        cause = (
            f"fewer than {FEWEST_ITEMS // 2} are left without the batches that set the scales, "
            "their copies and near copies, and the rows that give only NaN"
        )
    else:
        return seen, held_out
    raise InputError(
        f"{bits} bits must be judged on other samples than those that set their scales, and {cause}. "
        "Give a few dozen different ones from real traffic, in several batches."
    )


def _inputs_read_by(layers: Collection[ir.Node], model: ir.Model) -> list[TensorSpec]:
    """Returns the inputs that the layers depend on. Any other input, such as a row's id, does not make a row new."""

    def is_read(value: ir.Value) -> bool:
        ahead = reach(value.consumers(), ir.Node.successors)
        return any(node in layers or node.graph is not model.graph for node in ahead)

    return list(map(spec_of, list(filter(is_read, model.graph.inputs)) or model.graph.inputs))


def _rows_of(given: Sample, inputs: Sequence[TensorSpec]) -> _Rows:
    """Splits a sample into its rows.

    A batch that the user made lists no items, but is split too, since its rows may be copies of another batch's.
    """
    sample = replace(given, feeds={spec.name: given.feeds[spec.name] for spec in inputs if spec.name in given.feeds})
    if sample.items:
        batched, count = batched_feeds(sample, inputs), len(sample.items)
    else:
        named = [spec.name for spec in inputs if spec.name in sample.feeds and may_hold_items(spec)]
        lengths = {len(sample.feeds[name]) for name in named}
        batched, count = named if len(lengths) == 1 else [], max(lengths, default=0)
    keys = row_keys(sample, batched, count)
    feeds = [sample.feeds[name][:count] for name in batched] or [np.asarray(f)[None] for f in _arrays_of(sample)]
    if not feeds or any(feed.dtype.kind != "f" or not feed.size for feed in feeds):
        return _Rows(keys, np.zeros((len(keys), 0)))
    return _Rows(keys, np.nan_to_num(np.hstack(list(map(subsample_columns, feeds))), posinf=0, neginf=0))


def _arrays_of(sample: Sample) -> list[NDArray[Any]]:
    return [feed for feed in sample.feeds.values() if isinstance(feed, np.ndarray)]


class _SeenRows:
    """The first rows of one width that set the scales, with each column standardised."""

    def __init__(self, batches: Sequence[NDArray[Any]], width: int) -> None:
        rows = np.concatenate([batch for batch in batches if batch.shape[1] == width])[:_MOST_COMPARED]
        self._middle = rows.mean(0, np.float64)
        self._spread = np.maximum(rows.std(0, np.float64), _NEAR * np.abs(self._middle)) + np.finfo(np.float32).tiny
        self._rows = (rows - self._middle) / self._spread
        self._squares = np.square(self._rows).sum(1)

    def are_near(self, given: NDArray[Any]) -> NDArray[np.bool_]:
        """Returns for each given row whether it is nearly the same as a seen one."""
        rows = (given - self._middle) / self._spread
        least = np.square(rows).sum(1) + (self._squares - 2 * rows @ self._rows.T).min(1)
        return np.asarray(least <= _NEAR**2 * rows.shape[1])
