"""One output of both models on one sample."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from onnx_amp.metrics.distance import Compared, compared
from onnx_amp.metrics.kinds import vector_shape
from onnx_amp.metrics.moments import Moments, Sums, row_blocks, take_sums
from onnx_amp.metrics.result import Kind
from onnx_amp.runtimes.runner import Arrays
from onnx_amp.samples.feeds import keeps_positions
from onnx_amp.samples.sample import Sample


@dataclass(frozen=True)
class Pair:
    sample: Sample
    kind: Kind
    reference: NDArray[Any]
    candidate: NDArray[Any]
    outputs: tuple[Arrays, Arrays]
    """All outputs of the reference and of the candidate, as the runners gave them."""

    @property
    def shape(self) -> tuple[int, ...]:
        return vector_shape(self.reference.shape)

    @property
    def items(self) -> tuple[str, ...]:
        """What the figures can be traced to: each row of the batch, or else the sample as a whole."""
        by_row = self.sample.items and self.reference.shape[:1] == (len(self.sample.items),)
        return self.sample.items if by_row else (self.sample.name,)

    @property
    def vectors(self) -> tuple[NDArray[Any], NDArray[Any]]:
        """Both outputs as matrices whose rows run along the last axis."""
        return self.reference.reshape(-1, self.shape[-1]), self.candidate.reshape(-1, self.shape[-1])

    @cached_property
    def attention_mask(self) -> NDArray[Any] | None:
        """The input that has an entry for each vector of this output, if there is one."""
        for name, feed in self.sample.feeds.items() if len(self.shape) == 3 else ():
            if isinstance(feed, np.ndarray) and keeps_positions(name, feed):
                mask = feed[: len(feed) - self.sample.padding]
                if mask.shape == self.shape[:2] and mask.any():
                    return mask
        return None

    def real_positions(self, rows: int) -> NDArray[np.bool_]:
        """False for the vectors that an attention mask marks as padding."""
        mask = self.attention_mask
        return np.asarray(mask != 0).reshape(-1) if mask is not None and mask.size == rows else np.ones(rows, bool)

    @cached_property
    def compared(self) -> Compared:
        return compared(self.reference, self.candidate)

    @property
    def width(self) -> int:
        """Of the vectors that the sums are taken over."""
        return self.shape[-1] if len(self.shape) > 1 else self.reference.size // len(self.items)

    @cached_property
    def sums(self) -> Sums:
        return take_sums(self.compared, self.width, self.real_positions(self.reference.size // self.width))

    @property
    def real_rows(self) -> Moments:
        """The sums of each vector, with zeros for padding."""
        rows = self.sums.rows
        return Moments(rows.table * self.real_positions(len(rows.count)))

    @cached_property
    def best(self) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """The place of the largest value in each vector, by the reference and by the candidate."""
        ours, theirs = (np.concatenate([side[rows].argmax(1) for rows in row_blocks(side)]) for side in self.vectors)
        return ours, theirs


def as_tensor(output: Any, sample: Sample) -> tuple[NDArray[Any], Any]:
    """Any ONNX value as one array without the batch's filler rows, and the shape to hold it to."""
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
        array, shape = np.stack(arrays), shapes  # ZipMap gives a dictionary of scores for each row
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
