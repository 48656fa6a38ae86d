"""Tells whether the samples differ, or are much the same input many times over."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

# An element has moved if its range is more than this share of its own size.
_LEAST_MOVEMENT = 0.25
# The samples are varied if more than this share of the elements has moved, not counting those that are always zero.
_LEAST_SHARE_MOVED = 0.25
_MOST_FOLLOWED = 4099  # elements of a row. It is a prime, so that no axis keeps step with them.


def subsample_columns(rows: NDArray[Any]) -> NDArray[Any]:
    """Returns a matrix of the same elements of each row, spread evenly over it."""
    flat = rows.reshape(len(rows), -1)
    size = flat.shape[1]
    return flat if size <= _MOST_FOLLOWED else flat[:, np.arange(_MOST_FOLLOWED) * size // _MOST_FOLLOWED]


class Variety:
    """Follows the range of each element over the runs, until enough of them have moved.

    Each element is held against its own size, so that neither a large one nor a missing one speaks for the rest.
    """

    def __init__(self, is_varied: bool = False) -> None:
        self.is_varied = is_varied
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._ranges: dict[str, tuple[NDArray[Any], NDArray[Any]]] = {}

    def add(self, tensors: Mapping[str, Any]) -> None:
        """Takes one run's tensors. The first axis of each holds its items, unless that is its only axis."""
        for name, tensor in tensors.items():
            if not self.is_varied and isinstance(tensor, np.ndarray) and tensor.size:
                self.is_varied = self._has_moved(name, tensor if tensor.ndim > 1 else tensor.reshape(1, -1))

    def _has_moved(self, name: str, rows: NDArray[Any]) -> bool:
        if self._shapes.setdefault(name, rows.shape[1:]) != rows.shape[1:]:
            return True
        if rows.dtype.kind != "f":
            first, _ = self._ranges.setdefault(name, (rows[0].copy(), rows[0]))
            return bool((rows != first).any())
        rows = subsample_columns(rows)
        low, high = self._ranges.get(name, (rows[0], rows[0]))
        low, high = self._ranges[name] = np.fmin(low, np.fmin.reduce(rows)), np.fmax(high, np.fmax.reduce(rows))
        with np.errstate(invalid="ignore", over="ignore"):
            sizes = np.maximum(-low, high)
            return bool(
                np.count_nonzero(high - low > _LEAST_MOVEMENT * sizes)
                > _LEAST_SHARE_MOVED * np.count_nonzero(sizes > 0)
            )
