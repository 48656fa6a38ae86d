"""Leaves out the inputs that were given before. A copy is no new evidence, and would weigh twice in every mean."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnx_amp.graph.interface import TensorSpec
from onnx_amp.samples.padding import Positions, padding_mask
from onnx_amp.samples.sample import Loader, Sample, Samples, feed_digest
from onnx_amp.text import counted


class DistinctSamples:
    """Yields the samples without their repeated rows, in one pass. After it, `samples` gives the same again."""

    def __init__(self, given: Samples, inputs: Sequence[TensorSpec]) -> None:
        self._given, self._inputs = given, inputs
        self._loaders: list[Loader] = []
        self._repeats = 0

    def __len__(self) -> int:
        """Returns a count that includes the repeats, and so is only good for showing progress."""
        return len(self._given)

    def __iter__(self) -> Iterator[Sample]:
        seen: set[str] = set()
        for load in self._given.loaders:
            sample = load()
            batched = batched_feeds(sample, self._inputs)
            keys = row_keys(sample, batched, len(sample.items))
            new = []
            for row, key in enumerate(keys):
                if key not in seen:
                    seen.add(key)
                    new.append(row)
            self._repeats += len(keys) - len(new)
            if len(new) == len(keys):
                self._loaders.append(load)
                yield sample
            elif new:
                self._loaders.append(partial(_load_rows, load, batched, new))
                yield _with_rows(sample, batched, new)

    @property
    def samples(self) -> Samples:
        if not self._repeats:
            return self._given
        note = f"{counted(self._repeats, 'sample')} repeated an earlier one. Each input counts once."
        return replace(self._given, loaders=self._loaders, keys=None, notes=[*self._given.notes, note])


def without_repeats(samples: Samples, inputs: Sequence[TensorSpec]) -> Samples:
    distinct = DistinctSamples(samples, inputs)
    deque(distinct, maxlen=0)
    return distinct.samples


def batched_feeds(sample: Sample, inputs: Sequence[TensorSpec]) -> list[str]:
    """Returns the names of the feeds that have a row for each item. It is empty if the sample has no items."""
    rows = len(sample.items) + sample.padding
    names = [name for name, feed in sample.feeds.items() if isinstance(feed, np.ndarray) and feed.shape[:1] == (rows,)]
    free = {spec.name for spec in inputs if spec.has_dynamic_rows}
    return ([name for name in names if name in free] or names) if sample.items else []


def row_keys(sample: Sample, batched: Sequence[str], rows: int) -> list[str]:
    """Returns a hash of each of the first `rows` rows, or one hash of the whole sample if nothing is `batched`."""
    shared = "".join(feed_digest(sample.feeds[name]) for name in sorted(sample.feeds.keys() - batched))
    feeds = [sample.feeds[name] for name in sorted(batched)]
    _, real = padding_mask(sample.feeds) or ("", None)
    return [shared + feed_digest(_unpadded(feeds, row, real)) for row in range(rows if batched else 0)] or [shared]


def _unpadded(feeds: Sequence[NDArray[Any]], row: int, real: Positions | None) -> list[NDArray[Any]]:
    """Returns the row of each feed, without the padding at its end if no feed holds anything there."""
    whole = [feed[row] for feed in feeds]
    if real is None or row >= len(real) or not real[row, 0]:
        return whole
    end = int(real[row].sum())
    beside = [feed.shape[:2] == real.shape for feed in feeds]
    if any(is_beside and (each[end:] != each[-1]).any() for each, is_beside in zip(whole, beside, strict=True)):
        return whole
    return [each[:end] if is_beside else each for each, is_beside in zip(whole, beside, strict=True)]


def _load_rows(load: Loader, batched: Sequence[str], rows: list[int]) -> Sample:
    return _with_rows(load(), batched, rows)


def _with_rows(sample: Sample, batched: Sequence[str], rows: list[int]) -> Sample:
    """Returns the sample with only these rows. Copies keep the batch at its size, as an engine may take no other."""
    size = len(sample.items) + sample.padding
    labels = sample.labels
    return replace(
        sample,
        feeds=sample.feeds | {name: sample.feeds[name][np.resize(rows, size)] for name in batched},
        labels=labels[rows] if labels is not None and len(labels) == len(sample.items) else labels,
        items=tuple(sample.items[row] for row in rows),
        padding=size - len(rows),
        truths=tuple(sample.truths[row] for row in rows if sample.truths),
        keys=tuple(sample.keys[row] for row in rows if sample.keys),
        tokens=tuple(sample.tokens[row] for row in rows if sample.tokens),
    )
