"""Sums up the values that an activation took, channel by channel."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnx_amp.graph.casting import cast_flat
from onnx_amp.graph.dtypes import DTYPES, FLOAT
from onnx_amp.options.choices import Precision

# A bin is the exponent and the first three digits of an FP16 magnitude, so no range need be known in advance.
_DROPPED_BITS = 7
_BINS = 1 << 15 >> _DROPPED_BITS
MIDDLES = np.fmin(
    ((np.arange(_BINS) << _DROPPED_BITS) + (1 << _DROPPED_BITS - 1)).astype(np.uint16).view(np.float16),
    Precision.FP16.largest,
).astype(np.float64)
_AT_ONCE = 1 << 20  # elements
_BIASED_STEPS = 2


class ChannelHistogram:
    """Counts an activation's magnitudes by channel, in memory that does not grow with the samples."""

    def __init__(self, channels: int) -> None:
        self.counts = np.zeros((channels, _BINS), np.float32)
        self.negatives = np.zeros_like(self.counts)
        """This counts the values in each bin that were below zero."""
        self.peaks_of_halves = np.zeros((2, channels), np.float32)
        """This has each channel's peak in two halves of the data. Images, or tokens, go to the halves in turn."""
        self._sums, self._planes, self.rows = np.zeros(channels), 0, 0

    @property
    def peaks(self) -> NDArray[np.float32]:
        return np.asarray(self.peaks_of_halves.max(0))

    @property
    def means(self) -> NDArray[np.float64]:
        return self._sums / max(self.rows, 1)

    @property
    def crest_factor(self) -> float:
        """Returns the peak over the root mean square."""
        mean_square = float(self.counts.sum(0) @ MIDDLES**2) / max(self.rows * len(self.peaks), 1)
        return float(self.peaks.max()) / (math.sqrt(mean_square) or 1)

    def mean_losses(self, steps: NDArray[np.float64], largest: float) -> NDArray[np.float64]:
        """Returns what an integer type takes off each channel's mean: by clipping, and by rounding values near zero.

        Further from zero, rounding goes both ways and cancels.
        """
        values = np.fmin(MIDDLES, self.peaks[:, None]) / steps[:, None]
        lost = np.where(values < _BIASED_STEPS, values - np.rint(values), (values - largest).clip(0))
        return np.asarray((lost * (self.counts - 2 * self.negatives)).sum(1) * steps / max(self.rows, 1))

    def add(self, activation: NDArray[Any], axis: int) -> None:
        """Counts one activation, which has its channels along `axis`."""
        channels, axis = len(self.peaks), axis % activation.ndim
        planes = activation.reshape(-1, channels, math.prod(activation.shape[axis + 1 :]))
        if not np.isfinite(planes.sum()):  # A missing value has no size to make room for.
            rows = planes.swapaxes(1, 2).reshape(-1, channels)
            planes = rows[np.isfinite(rows).all(1), :, None]
        largest, firsts = np.float32(Precision.FP16.largest), np.arange(channels)[:, None] * 2 * _BINS
        for part in np.array_split(planes, min(planes.size // _AT_ONCE + 1, len(planes) or 1)):
            values = part.clip(-largest, largest)
            # The sign is the first bit, so a channel's negative values have the second half of its bins.
            bits = cast_flat(values.ravel(), FLOAT, DTYPES[Precision.FP16]).view(np.uint16)
            bins = (bits.reshape(part.shape) >> _DROPPED_BITS) + firsts
            counts = np.bincount(bins.ravel(), minlength=2 * self.counts.size)
            positives, negatives = counts.reshape(-1, 2, _BINS).swapaxes(0, 1)
            self.counts += positives + negatives
            self.negatives += negatives
            for half, peaks in enumerate(self.peaks_of_halves):
                own = values[(half + self._planes) % 2 :: 2]
                np.max([peaks, own.max((0, 2), initial=0), -own.min((0, 2), initial=0)], 0, out=peaks)
            self._planes += len(part)
            self._sums += part.sum(2).sum(0, dtype=np.float64)
        self.rows += len(planes) * planes.shape[2]


ChannelHistograms = dict[tuple[str, int], ChannelHistogram]
"""They go by what each layer `reads`."""
