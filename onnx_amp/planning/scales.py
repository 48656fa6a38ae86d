"""Chooses how each layer is quantised, from the spread of its activation's values and from its weights."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from enum import StrEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnx_amp.formats.plan import Quantisation
from onnx_amp.formats.scheme import Granularity, Scheme
from onnx_amp.graph.casting import cast_flat
from onnx_amp.graph.dtypes import DTYPES, FLOAT
from onnx_amp.graph.eight_bit import Layer
from onnx_amp.graph.walk import name_of
from onnx_amp.options.choices import Precision

# A bin is the exponent and the first three digits of an FP16 magnitude, so no range need be known in advance.
_DROPPED_BITS = 7
_BINS = 1 << 15 >> _DROPPED_BITS
_MIDDLES = np.fmin(
    ((np.arange(_BINS) << _DROPPED_BITS) + (1 << _DROPPED_BITS - 1)).astype(np.uint16).view(np.float16),
    Precision.FP16.largest,
)
_AT_ONCE = 1 << 20  # elements
_MOST_SMOOTHING = 8  # bits
_CLIPS = 2.0 ** -np.arange(0, 8, 1 / 8)  # as shares of the peak
_BIASED_STEPS = 2
_FLOAT_HEADROOM = 2.0  # In a floating-point type, room for larger inputs costs next to nothing.


class Technique(StrEnum):
    """Each may make a model more accurate, and makes it no slower."""

    CLIPPING = "clipping by least error"
    SMOOTHING = "outlier channels moved into the weights"
    BIAS_CORRECTION = "bias correction"


class ChannelHistogram:
    """What one activation held, channel by channel. Its size does not grow with the samples."""

    def __init__(self, channels: int, axis: int) -> None:
        self.counts = np.zeros((channels, _BINS), np.float32)
        self.negatives = np.zeros_like(self.counts)
        """How many of those were below zero."""
        self.peaks, self._sums = np.zeros(channels, np.float32), np.zeros(channels)
        self._axis, self.rows = axis, 0

    @property
    def means(self) -> NDArray[np.float64]:
        return self._sums / max(self.rows, 1)

    def mean_losses(self, steps: NDArray[np.float64], largest: float) -> NDArray[np.float64]:
        """Returns what an integer type takes off each channel's mean: by clipping, and by rounding values near zero.

        Further from zero, rounding goes both ways and cancels.
        """
        values = np.fmin(_MIDDLES.astype(np.float64), self.peaks[:, None]) / steps[:, None]
        lost = np.where(values < _BIASED_STEPS, values - np.rint(values), (values - largest).clip(0))
        return np.asarray((lost * (self.counts - 2 * self.negatives)).sum(1) * steps / max(self.rows, 1))

    def add(self, activation: NDArray[Any]) -> None:
        channels, axis = len(self.peaks), self._axis % activation.ndim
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
            self.peaks = np.max([self.peaks, values.max((0, 2), initial=0), -values.min((0, 2), initial=0)], 0)
            self._sums += part.sum(2).sum(0, dtype=np.float64)
        self.rows += len(planes) * planes.shape[2]


ChannelHistograms = Mapping[tuple[str, int], ChannelHistogram]
"""By what each layer `reads`."""


def quantisations(
    layers: Sequence[Layer], spreads: ChannelHistograms, scheme: Scheme, techniques: Collection[Technique]
) -> dict[str, Quantisation]:
    """Returns them by node name. Layers that read one activation agree on it, so that it is quantised once."""
    readers = defaultdict(list)
    for layer in layers:
        readers[layer.reads].append(layer)
    found, weights = {}, scheme.per(Granularity.CHANNEL)
    for read, group in readers.items():
        spread = spreads[read]
        smoothing = _smoothing(group, spread) if Technique.SMOOTHING in techniques else ()
        scale = _activation_scale(spread, scheme, techniques, group, smoothing)
        for layer in group:
            is_corrected = Technique.BIAS_CORRECTION in techniques and layer.bias
            offsets = _mean_errors(layer, spread, weights, scale, smoothing) if is_corrected else ()
            found[name_of(layer.node)] = Quantisation(scheme, weights, scale, smoothing=smoothing, offsets=offsets)
    return found


def _activation_scale(
    spread: ChannelHistogram,
    scheme: Scheme,
    techniques: Collection[Technique],
    readers: Sequence[Layer],
    smoothing: Sequence[int],
) -> float:
    """Clipping a few large values gives all the others finer steps. An error counts as its readers magnify it."""
    divisors = 2.0 ** np.array(smoothing or [0] * len(spread.peaks))
    peak = float((spread.peaks / divisors).max())
    if not scheme.is_integer:
        return float(scheme.scale_for(_FLOAT_HEADROOM * peak))
    if Technique.CLIPPING not in techniques:
        return float(scheme.scale_for(peak))
    gains = sum(np.square(layer.smoothed(smoothing)).sum((0, 2)) for layer in readers)
    clips, errors = peak * _CLIPS[:, None], np.zeros(len(_CLIPS))
    for divisor in np.unique(divisors):
        counts = ((divisors == divisor) * gains) @ spread.counts
        values = np.fmin(_MIDDLES.astype(np.float64) / divisor, peak)
        rounding = np.minimum(values**2, (clips / scheme.largest) ** 2 / 12)
        errors += np.where(values > clips, (values - clips) ** 2 + rounding, rounding) @ counts
    return float(scheme.scale_for(clips[errors.argmin(), 0]))


def _smoothing(readers: Sequence[Layer], spread: ChannelHistogram) -> tuple[int, ...]:
    """A channel that is far larger than the rest shares that with its weights, half each, as in SmoothQuant."""
    if any(layer.channel_axis != -1 for layer in readers):
        return ()
    weights = np.max([np.abs(layer.smoothed()).max((0, 2)) for layer in readers], 0)
    tiny = Precision.FP16.smallest_normal
    bits = np.log2(np.maximum(spread.peaks, tiny) / np.maximum(weights, tiny)) / 2
    shifts = np.clip(np.rint(bits - np.median(bits)), 0, _MOST_SMOOTHING).astype(int)
    return tuple(shifts.tolist()) if shifts.any() else ()


def _mean_errors(
    layer: Layer, spread: ChannelHistogram, scheme: Scheme, scale: float, smoothing: Sequence[int]
) -> tuple[float, ...]:
    """Returns what each output channel loses on average: the mean of w * x, less that of the two once rounded."""
    weights, divisors = layer.smoothed(smoothing), 2.0 ** np.array(smoothing or [0] * layer.inputs)
    rounded = scheme.restored(weights)
    errors = (weights - rounded).sum(2) @ (spread.means / divisors)
    if scheme.is_integer:
        errors += rounded.sum(2) @ (spread.mean_losses(scale * divisors, scheme.largest) / divisors)
    return tuple(float(f"{error:.3g}") for error in errors)
