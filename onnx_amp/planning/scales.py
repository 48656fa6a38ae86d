"""Chooses how each layer is quantised, from the spread of its activation's values and from its weights."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from enum import StrEnum
from functools import cached_property
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnx_amp.formats.plan import Quantisation
from onnx_amp.formats.scheme import Granularity, Scheme
from onnx_amp.graph.eight_bit import Layer, powers_of_two
from onnx_amp.graph.walk import name_of
from onnx_amp.planning.eight_bit import Quantiser
from onnx_amp.planning.equalising import equalising_for
from onnx_amp.planning.histogram import MIDDLES, ChannelHistogram, ChannelHistograms

_CLIPS = 2.0 ** -np.arange(0, 8, 1 / 8)  # as shares of the peak
_FLOAT_HEADROOM = 2.0  # In a floating-point type, room for larger inputs costs next to nothing.


class Technique(StrEnum):
    """Each may make a model more accurate, or less. Only a run on other samples shows which."""

    TOKEN_SCALES = "a scale for each token"
    EQUALISING_MATRICES = "outlier channels moved into the weights"
    RAISING_FAINT_CHANNELS = "faint channels raised too"
    EQUALISING_CONVOLUTIONS = "convolutions' channels evened out"
    CLIPPING = "clipping by least error"
    BIAS_CORRECTION = "bias correction"


class Quantisers(NamedTuple):
    """Holds the two ways to quantise a layer."""

    fixed: Quantiser
    by_token: Quantiser
    """This is the fixed one again where a scale for each token is of no use."""


class Scales:
    """Works out the quantisers of one graph's layers, for any set of techniques."""

    def __init__(self, layers: Sequence[Layer], histograms: ChannelHistograms, scheme: Scheme) -> None:
        self._layers, self._histograms, self._scheme = layers, histograms, scheme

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
            largest = _largest_kept(histogram, self._scheme, group, shifts, clips=Technique.CLIPPING in techniques)
            scale = float(self._scheme.scale_for(largest * headroom.get(reads[0], 1.0)))
            for layer in group:
                is_corrected = Technique.BIAS_CORRECTION in techniques and layer.bias is not None
                found[name_of(layer.node)] = self._of_layer(layer, scale, shifts, is_corrected=is_corrected)
        return found

    def _shifts_of(self, layer: Layer, techniques: Collection[Technique]) -> tuple[int, ...]:
        """In a transformer, raising the faint channels often costs a token's scale more than it gains."""
        is_matrix = layer.channel_axis == -1
        if (Technique.EQUALISING_MATRICES if is_matrix else Technique.EQUALISING_CONVOLUTIONS) not in techniques:
            return ()
        shifts = self._shifts[layer.node]
        if is_matrix and Technique.RAISING_FAINT_CHANNELS not in techniques:
            shifts = tuple(max(shift, 0) for shift in shifts)
        return shifts if any(shifts) else ()

    @cached_property
    def _shifts(self) -> dict[ir.Node, tuple[int, ...]]:
        return equalising_for(self._layers, self._histograms)

    def _of_layer(self, layer: Layer, scale: float, shifts: tuple[int, ...], *, is_corrected: bool) -> Quantisers:
        scheme, weights = self._scheme, self._scheme.per(Granularity.CHANNEL)
        of_weights = of_activation = np.zeros(0)
        if is_corrected:
            of_weights, of_activation = _mean_errors(layer, self._histograms[layer.reads], weights, scale, shifts)
        fixed = Quantiser(Quantisation(scheme, weights, scale, offsets=_offsets(of_weights + of_activation)), shifts)
        if not (layer.has_tokens and scheme.is_integer):  # A float's error is in its digits, whatever its scale.
            return Quantisers(fixed, fixed)
        by_token = Quantisation(scheme.per(Granularity.TOKEN), weights, offsets=_offsets(of_weights))
        return Quantisers(fixed, Quantiser(by_token, shifts))


def _largest_kept(
    histogram: ChannelHistogram, scheme: Scheme, readers: Sequence[Layer], shifts: Sequence[int], *, clips: bool
) -> float:
    """Clipping a few large values gives all the others finer steps. An error counts as its readers magnify it."""
    divisors = powers_of_two(shifts or [0] * len(histogram.peaks))
    peak = float((histogram.peaks / divisors).max())
    if not scheme.is_integer:
        return _FLOAT_HEADROOM * peak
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
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Returns what each output channel loses on average: by its rounded weights, and by an activation of this scale."""
    weights, divisors = layer.equalised(shifts), powers_of_two(shifts or [0] * layer.inputs).astype(np.float64)
    rounded = scheme.restored(weights)
    of_weights = (weights - rounded).sum(2) @ (histogram.means / divisors).astype(np.float32)
    if not scheme.is_integer:
        return of_weights, np.zeros_like(of_weights)
    losses = histogram.mean_losses(scale * divisors, scheme.largest) / divisors
    return of_weights, rounded.sum(2) @ losses.astype(np.float32)


def _offsets(errors: NDArray[np.float64]) -> tuple[float, ...]:
    return tuple(float(f"{error:.3g}") for error in errors.tolist())
