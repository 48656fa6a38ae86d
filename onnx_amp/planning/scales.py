"""Chooses how each layer is quantised, from the spread of its activation's values and from its weights."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from enum import StrEnum
from functools import cached_property
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnx_amp.formats.plan import Quantisation
from onnx_amp.formats.scheme import Granularity, Scheme
from onnx_amp.graph.eight_bit import Layer, powers_of_two
from onnx_amp.graph.walk import name_of
from onnx_amp.planning.eight_bit import Quantiser
from onnx_amp.planning.equalising import equalising_for
from onnx_amp.planning.histogram import MIDDLES, ChannelHistogram, ChannelHistograms

_CLIPS = 2.0 ** -np.arange(0, 8, 1 / 8)  # as shares of the peak
_HEADROOM = 2.0
"""Other inputs have larger peaks than the samples. Room for those costs a floating-point type next to nothing, and a
layer that could have a scale for each token keeps a fixed one only if it can afford that room."""
_FAINT, _FAINT_SHARE = -3, 0.05  # This share of a layer's channels would be raised by so many bits.
_HOPELESS = 40.0  # With a peak of this many times the usual value, that value is rounded by a tenth.


class Technique(StrEnum):
    """A way to lessen the error of 8 bits. Each may also add to it, and only a run on other samples shows which."""

    TOKEN_SCALES = "a scale for each token"
    EQUALISING_MATRICES = "outlier channels moved into the weights"
    EQUALISING_CONVOLUTIONS = "convolutions' channels evened out"
    RAISING_FAINT_CHANNELS = "faint channels evened out with the loud ones"
    CLIPPING = "clipping by least error"
    BIAS_CORRECTION = "bias correction"


class Quantisers(NamedTuple):
    """Holds the two ways to quantise a layer."""

    fixed: Quantiser
    by_token: Quantiser
    """This is the fixed one again where scales for each token are not in use, or not possible."""


class Scales:
    """Works out the quantisers of one graph's layers, for any set of techniques."""

    def __init__(self, layers: Sequence[Layer], histograms: ChannelHistograms, scheme: Scheme) -> None:
        self._layers, self._histograms, self._scheme = layers, histograms, scheme
        self._weights = scheme.per(Granularity.CHANNEL)

    def quantisers(self, techniques: Collection[Technique], headroom: Mapping[str, float]) -> dict[str, Quantisers]:
        """Returns them by node name. Layers that read one activation agree on it, so that it is quantised once.

        `headroom` names the activations whose fixed scales are to be so many times as large as the samples suggest.
        """
        readers = defaultdict(list)
        for layer in self._layers:
            readers[layer.reads].append(layer)
        found = {}
        for reads, group in readers.items():
            histogram, shifts = self._histograms[reads], self._shifts_of(group[0], techniques)
            has_a_choice = Technique.TOKEN_SCALES in techniques and self._may_have_token_scales(group)
            clips = Technique.CLIPPING in techniques and not has_a_choice
            largest = _largest_kept(histogram, self._scheme, group, shifts, clips=clips) * headroom.get(reads[0], 1.0)
            scale = float(self._scheme.scale_for(largest * _HEADROOM if has_a_choice else largest))
            for layer in group:
                is_corrected = Technique.BIAS_CORRECTION in techniques and layer.bias and not has_a_choice
                offsets = _mean_errors(layer, histogram, self._weights, scale, shifts) if is_corrected else ()
                fixed = Quantiser(Quantisation(self._scheme, self._weights, scale, offsets=offsets), shifts)
                by_token = Quantiser(Quantisation(self._scheme.per(Granularity.TOKEN), self._weights), shifts)
                found[name_of(layer.node)] = Quantisers(fixed, by_token if has_a_choice else fixed)
        return found

    @property
    def has_outliers(self) -> bool:
        """Returns whether a few values of a token are so large that no one scale is worth a trial."""
        layers = (layer for layer in self._layers if self._may_have_token_scales([layer]))
        return any(self._histograms[layer.reads].crest_factor > _HOPELESS for layer in layers)

    @property
    def has_faint_channels(self) -> bool:
        return any(shifts and np.quantile(shifts, _FAINT_SHARE) <= _FAINT for shifts in self._shifts.values())

    def _may_have_token_scales(self, layers: Sequence[Layer]) -> bool:
        """Returns whether a scale for each token could help.

        A floating-point type's error is in its digits, whatever its scale.
        """
        return self._scheme.is_integer and all(layer.has_tokens for layer in layers)

    def _shifts_of(self, layer: Layer, techniques: Collection[Technique]) -> tuple[int, ...]:
        """Returns the layer's equalising.

        A channel that is faint on the samples may be loud on the next input, so raising it is a technique of its own.
        """
        loud = Technique.EQUALISING_MATRICES if layer.channel_axis == -1 else Technique.EQUALISING_CONVOLUTIONS
        if Technique.RAISING_FAINT_CHANNELS in techniques:
            shifts = self._shifts[layer.node]
        else:
            shifts = tuple(max(shift, 0) for shift in self._shifts[layer.node]) if loud in techniques else ()
        return shifts if any(shifts) else ()

    @cached_property
    def _shifts(self) -> dict[ir.Node, tuple[int, ...]]:
        return equalising_for(self._layers, self._histograms)


def _largest_kept(
    histogram: ChannelHistogram, scheme: Scheme, readers: Sequence[Layer], shifts: Sequence[int], *, clips: bool
) -> float:
    """Returns the largest magnitude that is not clipped.

    Clipping a few large values gives all the others finer steps. An error counts as its readers magnify it.
    """
    divisors = powers_of_two(shifts or [0] * len(histogram.peaks))
    peak = float((histogram.peaks / divisors).max())
    if not scheme.is_integer:
        return _HEADROOM * peak
    if not clips:
        return peak
    gains = sum(np.square(layer.equalised(shifts)).sum((0, 2)) for layer in readers)
    limits, errors = peak * _CLIPS[:, None], np.zeros(len(_CLIPS))
    for divisor in np.unique(divisors):
        counts = ((divisors == divisor) * gains) @ histogram.counts
        values = np.fmin(MIDDLES / divisor, peak)
        rounding = np.minimum(values**2, (limits / scheme.largest) ** 2 / 12)
        errors += np.where(values > limits, (values - limits) ** 2 + rounding, rounding) @ counts
    return float(limits[errors.argmin(), 0])


def _mean_errors(
    layer: Layer, histogram: ChannelHistogram, scheme: Scheme, scale: float, shifts: Sequence[int]
) -> tuple[float, ...]:
    """Returns what each output channel loses on average: the mean of w * x, less that of the two once rounded."""
    weights, divisors = layer.equalised(shifts), powers_of_two(shifts or [0] * layer.inputs).astype(np.float64)
    rounded = scheme.restored(weights)
    errors = (weights - rounded).sum(2) @ (histogram.means / divisors)
    if scheme.is_integer:
        errors += rounded.sum(2) @ (histogram.mean_losses(scale * divisors, scheme.largest) / divisors)
    return tuple(float(f"{error:.3g}") for error in errors)
