"""Guesses what an output is for. The guess picks the metrics to show, and never changes a default check."""

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnx_amp.metrics.result import Kind
from onnx_amp.samples.sample import Sample

_EMBEDDING = re.compile(r"embed|pool|feat|hidden|(?<![a-z])emb", re.IGNORECASE)
_SCORES = re.compile(r"logit|prob|class|softmax|score|pred(ictions?|s)?$", re.IGNORECASE)
_COLOURS = 4
MORE_THAN_TAGS = 256  # A token classifier has fewer classes than even a vocabulary of bytes.
_MORE_THAN_HIDDEN = 20_000  # No hidden state is this wide.


def kind_of(name: str, output: NDArray[Any], sample: Sample) -> Kind:
    if output.dtype.kind != "f":
        return Kind.DISCRETE
    shape = vector_shape(output.shape)
    if len(shape) not in (2, 3) or shape[-1] < 2:
        return Kind.TENSOR
    if _EMBEDDING.search(name):
        return Kind.EMBEDDING
    tokens = [feed.shape for feed in token_feeds(sample)]
    named_scores = is_named_as_scores(name)
    if len(shape) == 3:
        if not tokens:
            return Kind.TENSOR
        if shape[-1] >= (MORE_THAN_TAGS if named_scores else _MORE_THAN_HIDDEN):
            return Kind.TOKENS
        if named_scores:
            return Kind.CLASSES
        return Kind.EMBEDDING if shape[:2] in tokens else Kind.TENSOR
    if shape in tokens:  # The output has a score for each position, as in question answering.
        return Kind.TENSOR
    from_images = any(feed.ndim == 4 and len(feed) == shape[0] + sample.padding for feed in tensor_feeds(sample))
    is_labelled = sample.labels is not None and sample.labels.ndim == 1
    if named_scores or from_images or is_labelled or are_probabilities(output.reshape(shape)):
        return Kind.CLASSES
    return Kind.TENSOR


def tensor_feeds(sample: Sample) -> list[NDArray[Any]]:
    return [feed for feed in sample.feeds.values() if isinstance(feed, np.ndarray)]


def token_feeds(sample: Sample) -> list[NDArray[Any]]:
    """Returns the inputs that may hold a row of tokens for each item."""
    return [feed for feed in tensor_feeds(sample) if feed.dtype.kind in "iu" and feed.ndim == 2]


def picture_axes(shape: tuple[int, ...], sample: Sample) -> tuple[str, ...]:
    """Names the axes after the batch, if the output has a picture's few channels or an input's height and width."""
    if len(shape) != 4 or token_feeds(sample):  # A cache of keys has four axes too.
        return ()
    feeds = [feed.shape for feed in tensor_feeds(sample) if feed.ndim == 4]
    first, last = ("channel", "pixel row", "pixel column"), ("pixel row", "pixel column", "channel")
    for names, channel, row in (first, 1, 2), (last, 3, 1):
        sides = shape[row : row + 2]
        if any(each[row : row + 2] == sides and each[channel] <= _COLOURS < min(sides) for each in [shape, *feeds]):
            return names
    return ()


def is_named_as_scores(name: str) -> bool:
    return bool(_SCORES.search(name))


def vector_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Returns the shape without trailing axes of 1, since a convolutional head's [N, C, 1, 1] is N vectors."""
    return shape[:2] if len(shape) > 3 and set(shape[2:]) == {1} else shape


def are_probabilities(rows: NDArray[Any]) -> bool:
    """Returns whether the first few rows have no negative value, and each sum to 1."""
    first = rows[:8]
    return bool(first.size and first.min() >= 0 and np.allclose(first.sum(-1, np.float64), 1, atol=1e-3))
