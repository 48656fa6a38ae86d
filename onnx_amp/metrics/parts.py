"""Finds the worst part of a float output, so that no part can hide behind a larger one.

An output's parts are its samples, its channels, and its variation about the mean. Each part's drift is its error
over its own size. That is fair only where the size says something: one number may be near zero by chance, a nearly dead
channel is mostly rounding, and nobody minds 1e-7 against 2e-7 in a probability. Such a part is measured against the
typical one instead.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from onnx_amp.metrics.distance import ComparableValues
from onnx_amp.metrics.kinds import picture_axes
from onnx_amp.metrics.moments import Floats, Moments, take_sums
from onnx_amp.metrics.pair import Pair
from onnx_amp.metrics.result import Figure, SampleFigure
from onnx_amp.samples.variety import Variety, subsample_columns
from onnx_amp.text import number

PART_SLACK = 10.0
"""A part may drift this many times the whole's budget."""

ENOUGH_VALUES = 8  # The size of fewer values may be an accident.
_FEW_CHANNELS = 16  # Up to this many channels may each be a quantity of its own.
NARROW_AXIS = 128  # A longer axis runs over space, time or features of one kind.
_POSITION_SLACK = 3.0  # A transformer may magnify rounding twentyfold at one token, and none at the next.
_SMALL_CHANNEL_SLACK = 5.0
_MOST_TRACKS, _SHORTEST_WAVE = 2, 1024
_FAINT_PROBABILITY = 1e-3
_PIXEL_SIZE = 16.0  # A channel this large is of another kind than one within [0, 1].
_FEWEST_WIPED = 3  # Where other values are zero too, this many must vanish for it to be no accident.
_FP32_NOISE = 1e-5  # This share of the typical value is noise, as where a sum is zero in theory.
_SATURATED = 1e-2  # Values within [-1, 1] count as varying by at least this share of their size.
_OFFSET_KEPT = 0.2  # This share of a sample's size counts, however little it varies.
SMALL_PART = 40  # A part counts as having at least this many elements, since rounding may flip a few of any class.


class PartDrift(NamedTuple):
    drift: float
    name: str
    """Names the part, with "{output}" where the output's name goes."""
    is_wiped: bool = False
    """The candidate gives only zeros in this part, and the reference does not."""
    sample: str | None = None

    def figure(self, output: str, changed: str) -> Figure:
        """Returns the part's figure. `changed` says what happened to it, unless it is wiped."""
        text = f"{self.name.replace('{output}', output, 1)} {'is all zeros' if self.is_wiped else changed}"
        worst = SampleFigure(sample=self.sample, value=self.drift) if self.sample else None
        return Figure(value=self.drift, text=text if self.drift else "0", worst=worst)


class WorstPart:
    """Finds the sample, channel or variation of a float output that drifts most."""

    def __init__(
        self, output: str, *, is_varied: bool = False, may_be_probabilities: bool = True, may_be_a_wave: bool = False
    ) -> None:
        self._output, self._is_a_wave = output, may_be_a_wave
        self._probability_floor = _FAINT_PROBABILITY if may_be_probabilities else 0.0
        self._variety = Variety(is_varied)
        self._whole = Moments.zeros(1)
        self._samples = _WorstSamples()
        self._batches = _WorstSamples()
        """Holds whole samples too, where their first axis is not known to run over items."""
        self._elements = _ElementVariation()
        self._channels = defaultdict[int, Moments](partial(Moments.zeros, 0))
        """Holds the sums of each slice, for each axis after the first."""
        self._with_masks = Moments.zeros(1)
        """Sums the channels of a narrow output with its masks left in, since a large offset looks like a mask."""
        self._largest_sample = 0
        self.has_wiped = False
        """Tells whether the last figure found a part that is all zeros."""
        self._peak = self._within_rows = 0.0
        self._has_tokens, self._last_axis = False, 0
        self._picture_axes: tuple[str, ...] = ()

    def add(self, pair: Pair) -> None:
        shape = pair.shape if len(pair.shape) > 1 else (len(pair.items), pair.width)
        self._variety.add({**pair.sample.feeds, "": pair.reference.reshape(shape)})
        rows = pair.real_rows
        self._has_tokens, self._last_axis = len(shape) == 3 and pair.runs_along_tokens, len(shape) - 1
        self._picture_axes = picture_axes(shape, pair.sample)
        self._is_a_wave &= math.prod(shape[1:-1]) <= _MOST_TRACKS and shape[-1] >= _SHORTEST_WAVE
        if self._peak <= 1:
            self._peak = float(pair.compared.reference.max())
        self._within_rows += float(rows.variation.sum())
        self._whole += rows.grouped(1)
        self._largest_sample = max(self._largest_sample, math.prod(shape[1:]))
        self._samples.add(rows.grouped(shape[0]), pair)
        if shape[0] != len(pair.items):
            self._batches.add(rows.grouped(1), pair)
        self._elements.add(pair, shape[0])
        stacked = rows.table.reshape(-1, *shape[:-1])
        for axis in range(1, self._last_axis):
            others = tuple(other + 1 for other in range(self._last_axis) if other != axis)
            self._channels[axis] += Moments(stacked.sum(others))
        if pair.sums.columns is not None:
            self._channels[self._last_axis] += pair.sums.columns
        if pair.compared.masked is not None and shape[-1] <= _FEW_CHANNELS:
            self._with_masks += _columns_with_masks(pair)

    def figure(self) -> Figure:
        floor = self._probability_floor if self._whole.is_probability[0] and self._peak <= 1 else 0.0
        with np.errstate(all="ignore"):
            channels = [part for axis in self._channels for part in self._worst_channels(axis)]
            samples = [part for each in (self._samples, self._batches) for part in each.parts(floor, self._has_zeros)]
            found = [*samples, *channels, *self._variation_drifts()]
        # Where a part is all zeros, saying so tells the user more than a larger figure elsewhere.
        worst = max(found, key=lambda part: part.drift, default=PartDrift(0.0, ""))
        wiped = next((part for part in found if part.is_wiped and part.drift >= 0.99), worst)
        self.has_wiped = wiped.is_wiped and wiped.drift >= 0.99
        return wiped._replace(drift=worst.drift).figure(self._output, f"drifts {number(worst.drift)}")

    @property
    def _has_zeros(self) -> bool:
        return bool(self._whole.nonzero[0] < self._whole.count[0])

    def _worst_channels(self, axis: int) -> Iterator[PartDrift]:
        """Yields the worst slices along one axis: of those that are wiped, of all, and by their variation."""
        channels = self._channels[axis]
        count, width = channels.count.clip(1), len(channels.count)
        size, error = np.sqrt(channels.reference / count), np.sqrt(channels.error / count)
        if width < 2 or not size.any():
            return
        # Beside channels of pixel coordinates, scores are measured only against other scores.
        is_score = channels.is_probability & (size > 0) & bool(self._probability_floor) & (size.max() >= _PIXEL_SIZE)
        typical, density = np.full(width, np.median(size[size > 0])), channels.nonzero / count
        if is_score.any():
            typical[is_score] = np.minimum(typical[is_score], np.median(size[is_score]))
        is_wiped = (channels.candidate == 0) & (size > 0)
        is_real = channels.is_probability | (size > _FP32_NOISE * typical)
        is_dense = (width <= _FEW_CHANNELS) | (density >= density.max() / 2)
        is_shown = (channels.nonzero >= ENOUGH_VALUES) & is_dense & self._variety.is_varied
        is_plainly_wiped = is_wiped & (is_shown | (width <= _FEW_CHANNELS and not self._has_zeros))
        stands_alone = is_plainly_wiped | (is_shown & (width <= NARROW_AXIS))
        scale = np.where(stands_alone & is_real, size, np.maximum(size, typical))
        # However small it is beside the others, a channel that the samples show must keep its sign and rough size.
        scale = np.where(is_shown & is_real, np.minimum(scale, _SMALL_CHANNEL_SLACK * size), scale)
        is_time = axis == self._last_axis and self._is_a_wave and not self._whole.is_probability[0]
        if is_time:  # A wave crosses zero where it is loudest, and its median is in a pause.
            scale = np.maximum(size, np.sqrt(self._whole.reference[0] / self._whole.count[0]))
        elif axis == self._last_axis and width > _FEW_CHANNELS:
            scale = np.minimum(scale, self._without_offsets(scale))
        scale = np.maximum(scale, self._probability_floor * channels.is_probability)
        holds_positions = is_time or (axis < self._last_axis and (self._has_tokens or width > NARROW_AXIS))
        if holds_positions:
            scale = np.where(is_wiped | is_score, scale, _POSITION_SLACK * scale)

        def worst(drifts: Floats, name: str) -> PartDrift:
            index = int(drifts.argmax())
            place = self._slice_name(axis, index, holds_positions=holds_positions)
            return PartDrift(float(drifts[index]), name.replace("{place}", place), bool(is_wiped[index]))

        drifts = error / scale
        yield worst(drifts * is_wiped, "{place} of {output}")
        yield worst(drifts, "{place} of {output}")
        if width <= _FEW_CHANNELS and not holds_positions:
            varying = _drift_about_the_mean(channels, channels.error, channels.variation, self._probability_floor)
            yield worst(varying * (is_shown & is_real), "the variation in {place} of {output}")

    def _slice_name(self, axis: int, index: int, *, holds_positions: bool) -> str:
        """Names a slice of the output as its user would. An axis of unknown meaning is given by its number."""
        if axis <= len(self._picture_axes):
            return f"{self._picture_axes[axis - 1]} {index}"
        if self._has_tokens and axis == 1:
            return f"token {index}"
        if axis == self._last_axis <= 2 and not holds_positions:
            return f"channel {index}"
        return f"{'position' if holds_positions or axis > 1 else 'channel'} {index} on axis {axis}"

    def _without_offsets(self, sizes: Floats) -> Floats:
        """Returns each channel's size without the offset that all of them share.

        A language model's logits may all lie near -80, and differ by 4. Only the 4 tells tokens apart.
        """
        count = self._whole.count[0]
        offset = math.sqrt(max(self._whole.reference[0] - self._within_rows, 0) / count)
        least = np.maximum(math.sqrt(self._within_rows / count), sizes / PART_SLACK)
        return np.asarray(np.maximum(np.abs(sizes - offset), least))

    def _variation_drifts(self) -> Iterator[PartDrift]:
        """Yields the drift of the output's variation, which a large constant would otherwise hide."""
        whole, is_varied = self._whole, self._variety.is_varied
        if whole.count[0] >= ENOUGH_VALUES and (is_varied or self._largest_sample >= ENOUGH_VALUES):
            drift = _drift_about_the_mean(whole, whole.error, whole.variation, self._probability_floor)[0]
            yield PartDrift(float(drift), "the variation of {output} about its mean")
        error, variation, elements = self._elements.totals()
        if elements >= ENOUGH_VALUES and is_varied:
            scaled = whole.count / elements
            drift = _drift_about_the_mean(whole, scaled * error, scaled * variation, self._probability_floor)[0]
            yield PartDrift(float(drift), "the variation of {output} from sample to sample")
        channels = self._with_masks
        is_shown = channels.nonzero >= ENOUGH_VALUES
        drifts = _drift_about_the_mean(channels, channels.error, channels.variation, 0.0) * is_shown
        if is_varied and drifts.any():
            yield PartDrift(float(drifts.max()), f"the variation in channel {drifts.argmax()} of {{output}}")


def _columns_with_masks(pair: Pair) -> Moments:
    is_finite = np.isfinite(pair.reference) & np.isfinite(pair.candidate)
    both = ComparableValues(np.where(is_finite, pair.reference, 0), np.where(is_finite, pair.candidate, 0), ~is_finite)
    columns = take_sums(both, pair.width, pair.real_positions(pair.reference.size // pair.width)).columns
    assert columns is not None
    return columns


def _drift_about_the_mean(slices: Moments, error: Floats, variation: Floats, probability_floor: float) -> Floats:
    """Returns the error over the variation. It is 0 for a constant, which has no variation to lose."""
    least = np.maximum(_SATURATED**2 * slices.reference * slices.is_bounded, variation)
    least = np.maximum(least, probability_floor**2 * slices.count * slices.is_probability)
    return np.where(variation > _FP32_NOISE**2 * slices.reference, np.sqrt(error / least), 0.0)


class _SampleError(NamedTuple):
    error: float
    size: float
    name: str
    wiped: int
    """Counts the nonzero values that the sample had, if it is now all zeros."""
    badness: float
    """Ranks the sample among those of its size."""


class _WorstSamples:
    """Keeps the worst sample of each size, in powers of two. That is enough to judge them once all are seen."""

    def __init__(self) -> None:
        self._sizes = Counter[int]()
        self._worst: dict[tuple[int, bool], _SampleError] = {}

    def add(self, samples: Moments, pair: Pair) -> None:
        count, by_item = samples.count.clip(1), len(samples.count) == len(pair.items)
        error, size = np.sqrt(samples.error / count), np.sqrt(samples.reference / count)
        is_shown = samples.nonzero >= ENOUGH_VALUES
        varying = np.maximum(np.sqrt(samples.variation / count), _OFFSET_KEPT * size)
        # A first axis that is not known to hold samples may be time, whose quiet moments are mostly rounding.
        stands_alone = is_shown & by_item
        size = np.where(is_shown, varying, size)
        octaves = np.frexp(size)[1]
        self._sizes.update(octaves[size > 0].tolist())
        keys = 2 * np.where(size > 0, octaves, -2000) + stands_alone
        badness = error / np.where(stands_alone, size, 1)
        order = np.lexsort((badness, keys))
        for row in order[np.append(np.diff(keys[order]) != 0, True)].tolist():
            name = pair.items[row] if by_item else f"row {row} of {pair.sample.name}"
            wiped = int(samples.nonzero[row]) if samples.candidate[row] == 0 else 0
            found = _SampleError(float(error[row]), float(size[row]), name, wiped, float(badness[row]))
            key = int(keys[row]) // 2, bool(stands_alone[row])
            if key not in self._worst or found.badness > self._worst[key].badness:
                self._worst[key] = found

    def parts(self, floor: float, has_zeros: bool) -> Iterator[PartDrift]:
        """Yields each kept sample's drift. `floor` is the least size that an error is measured against."""
        if not self._sizes:
            return
        octaves = sorted(self._sizes)
        middle = np.searchsorted(np.cumsum([self._sizes[octave] for octave in octaves]), self._sizes.total() / 2)
        typical = 2.0 ** octaves[middle]
        for (_, stands_alone), sample in self._worst.items():
            is_own = stands_alone or sample.wiped >= (_FEWEST_WIPED if has_zeros else 2)
            drift = sample.error / max(sample.size, 0.0 if is_own else typical, floor)
            yield PartDrift(drift, f"{{output}} on {sample.name}", sample.wiped > 1, sample.name)


class _ElementVariation:
    """Measures how each element varies about its own mean, among the samples of one shape.

    The order of the samples does not matter.
    """

    def __init__(self) -> None:
        self._sums: dict[int, Floats] = {}
        """Holds five sums for some elements of the samples of each size: the count, the values, the errors, and the
        squares of both.
        """

    def add(self, pair: Pair, samples: int) -> None:
        both, size = pair.compared, pair.reference.size // samples
        reference, candidate = (
            subsample_columns(side.reshape(samples, size)).astype(np.float64)
            for side in (both.reference, both.candidate)
        )
        counts = (
            np.ones_like(reference)
            if both.excluded is None
            else ~subsample_columns(both.excluded.reshape(samples, size))
        )
        error = candidate - reference
        terms = np.stack([each.sum(0) for each in (counts, reference, reference**2, error, error**2)])
        self._sums[size] = self._sums.get(size, 0) + terms

    def totals(self) -> tuple[float, float, float]:
        """Returns the error's and the reference's sums of squares about each element's mean, and their count."""
        count, total, squared, error, squared_error = np.hstack([np.zeros((5, 0)), *self._sums.values()])
        about_the_mean = (squared_error - error**2 / count.clip(1), squared - total**2 / count.clip(1))
        errors, variation = (float(each.clip(0).sum()) for each in about_the_mean)
        return errors, variation, float((count - 1).clip(0).sum())


def quietest_part(sizes: NDArray[Any]) -> NDArray[Any]:
    """Returns, for each element, the mean size of its sample or of its channel, whichever is smaller."""
    quietest = np.array(np.inf)
    for axis, length in enumerate(sizes.shape):
        if length > 1 and sizes.size >= ENOUGH_VALUES * length and (axis == 0 or length <= NARROW_AXIS):
            others = tuple(other for other in range(sizes.ndim) if other != axis)
            quietest = np.minimum(quietest, sizes.mean(others, np.float64, keepdims=True))
    return quietest
