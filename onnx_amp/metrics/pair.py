"""Pairs one output of the reference with the candidate's, on one sample."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from onnx_amp.metrics.distance import ComparableValues, compared
from onnx_amp.metrics.kinds import token_feeds, vector_shape
from onnx_amp.metrics.moments import Moments, VectorSums, row_blocks, take_sums
from onnx_amp.metrics.result import Kind
from onnx_amp.runtimes.runner import Arrays
from onnx_amp.samples.padding import Positions, padding_mask, possible_masks
from onnx_amp.samples.sample import Sample


@dataclass(frozen=True)
class Pair:
    """Holds one output of both models on one sample, and caches what several meters need of it."""

    sample: Sample
    kind: Kind
    reference: NDArray[Any]
    candidate: NDArray[Any]
    outputs: tuple[Arrays, Arrays]
    """Holds all outputs of the reference and of the candidate, as the runners gave them."""

    @property
    def shape(self) -> tuple[int, ...]:
        return vector_shape(self.reference.shape)

    @property
    def items(self) -> tuple[str, ...]:
        """Returns the names that figures can be traced to: each row of the batch, or else the sample as a whole."""
        by_row = self.sample.items and self.reference.shape[:1] == (len(self.sample.items),)
        return self.sample.items if by_row else (self.sample.name,)

    @property
    def vectors(self) -> tuple[NDArray[Any], NDArray[Any]]:
        """Returns both outputs as matrices whose rows run along the last axis."""
        return self.reference.reshape(-1, self.shape[-1]), self.candidate.reshape(-1, self.shape[-1])

    @cached_property
    def runs_along_tokens(self) -> bool:
        """Returns whether the first two axes are those of an integer input, so that each token has a value."""
        return any(map(self._fits, token_feeds(self.sample)))

    @cached_property
    def attention_mask(self) -> Positions | None:
        """Returns the input that may mark which of the output's vectors are real.

        A loose guess will do, since this mask only adds a check.
        """
        masks = [self._padding_mask] if self._padding_mask is not None else []
        masks += [mask for _, mask in possible_masks(self.sample.feeds)] if len(self.shape) == 3 else []
        return next((mask[: self.shape[0]] for mask in masks if self._fits(mask)), None)

    @cached_property
    def _padding_mask(self) -> Positions | None:
        found = padding_mask(self.sample.feeds) if len(self.shape) == 3 else None
        return found[1] if found and self._fits(found[1]) else None

    def _fits(self, feed: NDArray[Any]) -> bool:
        """Returns whether the feed has the output's first two axes, apart from rows that only fill the batch."""
        return (len(feed) - self.sample.padding, feed.shape[1]) == self.shape[:2]

    def real_positions(self, rows: int) -> NDArray[np.bool_]:
        """Returns a flag for each vector, which is false where the inputs show padding."""
        mask = None if self._padding_mask is None else self._padding_mask[: self.shape[0]]
        return mask.reshape(-1) if mask is not None and mask.size == rows else np.ones(rows, bool)

    @cached_property
    def compared(self) -> ComparableValues:
        return compared(self.reference, self.candidate)

    @property
    def width(self) -> int:
        """Returns the length of the vectors that the sums are taken over."""
        return self.shape[-1] if len(self.shape) > 1 else self.reference.size // len(self.items)

    @cached_property
    def sums(self) -> VectorSums:
        return take_sums(self.compared, self.width, self.real_positions(self.reference.size // self.width))

    @property
    def real_rows(self) -> Moments:
        """Returns the sums of each vector, with zeros for padding."""
        rows = self.sums.rows
        return Moments(rows.table * self.real_positions(len(rows.count)))

    @cached_property
    def best(self) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """Returns the index of the largest value in each vector, for the reference and for the candidate."""
        reference, candidate = (
            np.concatenate([side[rows].argmax(1) for rows in row_blocks(side)]) for side in self.vectors
        )
        return reference, candidate


def as_tensor(output: Any, sample: Sample) -> tuple[NDArray[Any], Any]:
    """Returns any ONNX value as one array without the batch's filler rows, and the shape to compare it by."""
    if output is None:
        return np.zeros(0), "absent"
    if isinstance(output, Mapping):
        keys = sorted(output)
        return np.array([output[key] for key in keys]), keys
    if isinstance(output, list | tuple):
        parts = [as_tensor(element, Sample(sample.name, {})) for element in output]
        arrays, shapes = [array for array, _ in parts], [shape for _, shape in parts]
        if not parts or not isinstance(output[0], Mapping):
            return np.concatenate([array.reshape(-1) for array in arrays] or [np.zeros(0)]), shapes
        array, shape = np.stack(arrays), shapes  # ZipMap gives a dictionary of scores for each row.
    else:
        array = np.asarray(output)
        shape = list(array.shape)
    if array.dtype.type.__module__ == ml_dtypes.__name__:
        array = array.astype(np.int8 if "int" in array.dtype.name else np.float32)
    if array.dtype.kind == "c":
        array = np.stack([array.real, array.imag], axis=-1)
    if sample.padding and array.shape[:1] == (len(sample.items) + sample.padding,):
        array = array[: len(sample.items)]
    return array, shape
