"""Short hashes that tell whether two runs met the same items, in whatever order, batches or files."""

import hashlib
from collections.abc import Iterable

import numpy as np

from onnx_amp.samples.sample import Sample, Samples, feed_digest

_KEY_DIGITS = 12


def key_of(*parts: object) -> str:
    """Returns a short hash of the parts."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:_KEY_DIGITS]


def item_keys(sample: Sample) -> list[str]:
    """Returns a key for each item of the sample, made from its inputs and its label."""
    if sample.keys:
        return list(sample.keys)
    labels = [None] * (len(sample.items) or 1) if sample.labels is None else sample.labels.tolist()
    count, feeds = len(labels), list(sample.feeds.values())
    has_rows = [isinstance(feed, np.ndarray) and feed.shape[:1] == (count + sample.padding,) for feed in feeds]
    batched = [feed for feed, is_batch in zip(feeds, has_rows, strict=True) if is_batch]
    shared = sorted(feed_digest(feed) for feed, is_batch in zip(feeds, has_rows, strict=True) if not is_batch)
    # Where no feed has a row for each of several items, as in a stream, an item is known by its place.
    place = sample.name if count > 1 else ""
    return [
        key_of(sorted(feed_digest(feed[row]) for feed in batched) or (place, row), shared, label)
        for row, label in enumerate(labels)
    ]


def all_keys(samples: Samples) -> list[str]:
    return samples.keys() if samples.keys else [key for sample in samples for key in item_keys(sample)]


def joined_hash(hashes: Iterable[str]) -> str:
    """Returns one hash for many, whatever their order."""
    return hashlib.sha256(" ".join(sorted(hashes)).encode()).hexdigest()
