"""Finds the input that says which positions of a batch are real, from its values and never from its name."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

Positions = NDArray[np.bool_]
"""An array of [item, position] that is true where the position is real, and false where it is padding."""


def possible_masks(feeds: Mapping[str, Any]) -> Iterator[tuple[str, Positions]]:
    """Yields each input of zeros and ones that has its ones side by side in each row, as an attention mask does."""
    for name, feed in feeds.items():
        if isinstance(feed, np.ndarray) and feed.ndim == 2 and is_binary(feed) and feed.any():
            ones = feed != 0
            if (np.diff(ones, prepend=False, append=False).sum(1) <= 2).all():
                yield name, ones


def padding_mask(feeds: Mapping[str, Any]) -> tuple[str, Positions] | None:
    """Returns the name and the positions of a mask that another input confirms, by holding one filler at its 0s."""
    masks = [(name, real) for name, real in possible_masks(feeds) if _pads_one_end(real) and _has_filler(feeds, real)]
    return min(masks, key=lambda mask: mask[1].sum(), default=None)


def likely_real(feeds: Mapping[str, Any]) -> Positions | None:
    """Returns the real positions, from a mask or else by a guess, as for a model that takes lengths.

    The guess looks for rows that end in runs of one filler, of several lengths. It may choose a scale, which a run then
    judges. It may never relax a check.
    """
    if found := padding_mask(feeds):
        return found[1]
    for feed in (each for each in feeds.values() if isinstance(each, np.ndarray) and each.ndim in (2, 3) and each.size):
        steps = feed.reshape(*feed.shape[:2], -1)
        for end in slice(None, None, -1), slice(None):
            from_the_end = steps[:, end]
            runs = np.logical_and.accumulate((from_the_end == from_the_end[:, :1]).all(2), 1).sum(1)
            filler = from_the_end[runs.argmax(), 0]
            is_padding = np.logical_and.accumulate((from_the_end == filler).all(2), 1)
            if 1 < runs.max() < feed.shape[1] and len(set(is_padding.sum(1).tolist())) > 2 and not is_binary(feed):
                return np.asarray(~is_padding[:, end])
    return None


def is_binary(feed: NDArray[Any]) -> bool:
    if feed.dtype.kind not in "biuf" or not feed.size or feed.flat[0] not in (0, 1):
        return False
    return bool(((feed == 0) | (feed == 1)).all())


def _pads_one_end(real: Positions) -> bool:
    """Returns whether each row's ones reach an end. A one-hot input has its ones anywhere in the row."""
    return bool((real[:, 0] | real[:, -1] | ~real.any(1)).all())


def _has_filler(feeds: Mapping[str, Any], real: Positions) -> bool:
    """Returns whether an input holds one value at all the padded positions. A constant input does not count."""
    for feed in feeds.values():
        is_beside = isinstance(feed, np.ndarray) and feed.shape[:2] == real.shape and feed.dtype.kind in "iuf"
        if is_beside and not is_binary(feed) and (feed != feed.flat[0]).any():
            filler = feed[~real]
            if np.array_equal(filler[1:], filler[:-1], equal_nan=True):
                return True
    return False
