"""Finds the texts in a sample's tokens, and gives each its label."""

from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnx_amp.exporters.preprocess import Tokens
from onnx_amp.metrics.kinds import token_feeds
from onnx_amp.metrics.tasks.reading import item_names
from onnx_amp.samples.padding import padding_mask
from onnx_amp.samples.sample import Sample


def token_ids(sample: Sample) -> NDArray[Any] | None:
    """Returns the input with the most different numbers, which is neither a mask nor the tokens' types."""
    feeds = [feed for feed in token_feeds(sample) if feed.size and feed.max() > 1]
    return max(feeds, key=lambda feed: len(np.unique(feed)), default=None)


def texts_in(sample: Sample, shape: tuple[int, ...], *, as_pairs: bool) -> list[Tokens]:
    """Returns a text for each row of an output. `shape` gives the number of rows, and of positions if it has any.

    Arrays and stress inputs come without texts. Each real token is then a word, and is written as its number.
    """
    if len(sample.tokens) == shape[0] and (as_pairs or sample.tokens[0].first is None):
        return list(sample.tokens)
    ids = token_ids(sample)
    if ids is None or not _lies_along(ids, sample, shape):
        ids = np.broadcast_to(np.arange(shape[-1]), (shape[0], shape[-1]))
    _, real = padding_mask(sample.feeds) or (None, None)
    if real is None or not _lies_along(real, sample, (shape[0], ids.shape[1])):
        real = np.ones(ids.shape, bool)
    return [_numbered_text(ids[row], np.flatnonzero(real[row]), as_pairs) for row in range(shape[0])]


def named_texts(sample: Sample, scores: NDArray[Any], *, as_pairs: bool) -> list[tuple[str, Tokens]]:
    """Returns the name and the text of each real row of `scores`, whose first axes are [item, token]."""
    names = item_names(sample, len(scores))[: len(scores) - sample.padding]
    return list(zip(names, texts_in(sample, (len(names), scores.shape[1]), as_pairs=as_pairs), strict=True))


def truth_of(sample: Sample, row: int) -> Any:
    """Returns what the user gave as right for this row, or None."""
    truths = sample.truths or (() if sample.labels is None else sample.labels)
    return truths[row] if row < len(truths) else None


def _lies_along(feed: NDArray[Any], sample: Sample, shape: tuple[int, ...]) -> bool:
    return (len(feed) - sample.padding, feed.shape[1])[: len(shape)] == shape


def _numbered_text(ids: NDArray[Any], positions: NDArray[np.intp], as_pair: bool) -> Tokens:
    """Returns a text in which each token is written as its number.

    A tokenizer ends both texts of a pair with the same separator, so the last token shows where the first text ends.
    """
    first, separators = None, np.flatnonzero(ids[positions] == ids[positions[-1:]])
    if as_pair and len(separators) > 1:
        first, rest = str(ids[positions[: separators[0]]].tolist()), positions[separators[0] :]
        second = rest[ids[rest] != ids[rest[-1]]]
        positions = second if len(second) else positions
    words = [str(each) for each in ids[positions]]
    starts = accumulate((len(word) + 1 for word in words), initial=0)
    spans = [(start, start + len(word)) for start, word in zip(starts, words, strict=False)]
    return Tokens(" ".join(words), positions.tolist(), spans, range(len(words)), first)
