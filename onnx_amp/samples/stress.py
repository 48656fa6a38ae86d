"""Derives a few hard but legal inputs from the samples: the kinds that traffic has and sample sets lack.

They depend on the samples' values alone, and not on their order, their names or their missing values.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnx_amp.analysis.zero_points import ZeroPoints
from onnx_amp.graph.interface import TensorSpec
from onnx_amp.runtimes.runner import Arrays
from onnx_amp.samples.feeds import channel_axis
from onnx_amp.samples.padding import is_binary, padding_mask, possible_masks
from onnx_amp.samples.repeats import batched_feeds
from onnx_amp.samples.sample import Sample

_TEXT_LENGTHS = 512, 256, 128, 64  # tokens. The model's own limit shows only when it is tried.
_LONGEST_REPETITION = 128  # tokens
_TIMES_LONGER = 4  # times the longest signal
_LONGEST_SIGNAL = 1 << 20  # elements
_CLIPPING, _TIMES_LOUDER = "clipping", 8
_MOST_INPUTS = 4
_MOST_FEATURES = 1024  # A longer last axis is taken to be time.

Attempts = list[Sample]
"""Versions of one stress input, the hardest first. The first that the FP32 model accepts is used."""


@dataclass(frozen=True)
class OverdrivenSignal(Sample):
    """A signal that is several times as loud as any sample, so that most of it is clipped."""


class StressMaker:
    """Watches the samples, and then makes stress inputs: for the token ids and the largest signals, one at a time."""

    def __init__(self, inputs: Sequence[TensorSpec], zero_points: ZeroPoints | None = None) -> None:
        self._specs = {spec.name: spec for spec in inputs if spec.is_tensor and not spec.has_default}
        self._zero_points = zero_points or {}
        self._by_input: dict[str, _TokenStress | _SignalStress] = {}

    def observe(self, sample: Sample, outputs: Arrays | None = None) -> None:
        """Takes note of a sample, and of the FP32 model's `outputs` on it."""
        feeds = {name: feed for name, feed in sample.feeds.items() if name in self._specs and feed.ndim and feed.size}
        if not any(self._by_input):  # The empty name does not count, so a later sample may yet offer an input.
            self._by_input = {name: self._stress_for(name, feeds) for name in _inputs_to_stress(feeds)}
        for name, stress in self._by_input.items():
            stress.update_base(sample, feeds, outputs or {})
            if name in feeds:
                stress.observe(feeds)

    def inputs(self) -> Iterator[Attempts]:
        """Yields the attempts at each stress input. Past the first stressed input, their names say which it is."""
        for place, (name, stress) in enumerate(self._by_input.items()):
            for attempts in stress.inputs() if name in stress.base else ():
                yield [replace(one, name=f"{one.name} in '{name}'") for one in attempts] if place else attempts

    def ordinary_input(self, shapes: Mapping[str, Sequence[int]]) -> Arrays:
        """Returns an ordinary input of these shapes, made by repeating what the samples hold."""
        return resized(next(iter(self._by_input.values())).ordinary_feeds(shapes), shapes)

    def _stress_for(self, name: str, feeds: Arrays) -> "_TokenStress | _SignalStress":
        if name in feeds and feeds[name].dtype.kind == "i":
            return _TokenStress(name, self._specs)
        return _SignalStress(name, self._specs, self._zero_points.get(name, ()))


class _InputStress:
    """Stresses the input named `main`, while the other inputs keep the values of one real item."""

    def __init__(self, main: str, specs: Mapping[str, TensorSpec]) -> None:
        self._main, self._specs = main, specs
        self.base: Arrays = {}
        """The feeds that each stress input starts from: the largest item, with ties going to the largest outputs."""
        self._rank = (False, -1, 0.0)

    def ordinary_feeds(self, shapes: Mapping[str, Sequence[int]]) -> Arrays:
        """Returns feeds that can be repeated or cut to these shapes."""
        return self._finite_base()

    def update_base(self, sample: Sample, feeds: Arrays, outputs: Arrays) -> None:
        """Makes the sample the base if it ranks higher. Only its loudest row is taken, if the batch may shrink."""
        batched = batched_feeds(sample, list(self._specs.values()))
        can_shrink = batched and all(name in self._specs and self._is_dynamic(name, 0) for name in batched)
        rows = len(sample.items) + sample.padding if can_shrink else 1
        loudness = np.nan_to_num(peaks_by_row(outputs, rows), nan=-1, posinf=0)
        row = int(loudness.argmax())
        item = {name: sample.feeds[name][row : row + 1].copy() for name in batched if can_shrink}
        rank = bool(loudness[row] >= 0), sum(feed.size for feed in (feeds | item).values()), float(loudness[row])
        if rank > self._rank:
            self.base, self._rank = sample.feeds | item, rank

    def _is_dynamic(self, name: str, axis: int) -> bool:
        shape = self._specs[name].shape
        return shape is None or not isinstance(shape[axis], int)

    def _finite_base(self) -> Arrays:
        """Returns the base with medians in place of NaNs, which would spread to the outputs and hide the rest.

        An infinity stays, since it may be a mask.
        """
        base = dict(self.base)
        for name, feed in self.base.items():
            if isinstance(feed, np.ndarray) and feed.dtype.kind == "f" and np.isnan(feed).any():
                finite = feed[np.isfinite(feed)]
                base[name] = np.where(np.isnan(feed), np.median(finite) if finite.size else 0, feed).astype(feed.dtype)
        return base


class _TokenStress(_InputStress):
    """Makes a repeated token, a long text and heavy padding from the samples' token ids."""

    def __init__(self, main: str, specs: Mapping[str, TensorSpec]) -> None:
        super().__init__(main, specs)
        self._texts: list[list[int]] = []
        self._token_counts = Counter[int]()
        self._padding_token = 0

    def observe(self, feeds: Arrays) -> None:
        """Takes note of a sample's longest texts, its commonest tokens and its padding."""
        tokens = feeds[self._main]
        real = self._mask_in(feeds)[1]
        texts = [row[is_real].tolist() for row, is_real in zip(tokens, real, strict=True) if is_real.any()]
        self._token_counts.update(token for text in texts for token in text)
        self._texts = sorted([*self._texts, *texts], key=lambda text: (-len(text), text))[: _TEXT_LENGTHS[0]]
        self._padding_token = int(tokens[~real][0]) if not real.all() else self._padding_token

    def inputs(self) -> Iterator[Attempts]:
        seen, text = self.base[self._main].shape[1], self._joined_texts()
        longer = [length for length in _TEXT_LENGTHS if length > seen and self._is_dynamic(self._main, 1)]
        # The commonest token may be one that only ever starts or ends a text, so the first is kept and the next taken.
        commonest = max(self._token_counts, key=lambda token: (token != text[0], self._token_counts[token], -token))
        lengths = [*(length for length in longer if length <= _LONGEST_REPETITION), seen]
        repeated = np.array([text[0], *[commonest] * max(lengths)])
        yield [self._with_text("one token repeated", repeated, length, length) for length in lengths]
        if longer:
            yield [self._with_text(f"a text of {length} tokens", text, length, length) for length in longer]
        if self._mask_in(self.base)[0]:
            yield [self._with_text("heavy padding", text, length, min(2, length)) for length in lengths]

    def ordinary_feeds(self, shapes: Mapping[str, Sequence[int]]) -> Arrays:
        if self._main not in self.base or self._main not in shapes:
            return self._finite_base()
        length = shapes[self._main][1]
        return self._with_text("", self._joined_texts(), length, length).feeds

    def _mask_in(self, feeds: Arrays) -> tuple[str, NDArray[np.bool_]]:
        """Returns the name of the tokens' attention mask, if they have one, and their real positions."""
        shape = feeds[self._main].shape
        fullest_first = sorted(possible_masks(feeds), key=lambda mask: -mask[1].sum())
        masks = (mask for mask in (padding_mask(feeds), *fullest_first) if mask and mask[1].shape == shape)
        return next(masks, ("", np.ones(shape, bool)))

    def _joined_texts(self) -> NDArray[Any]:
        return np.array([token for text in self._texts for token in text])

    def _with_text(self, name: str, text: NDArray[Any], length: int, real: int) -> Sample:
        """Returns the base with `length` positions in each row: `real` tokens of the text, and then padding."""
        feeds, is_real = self._finite_base(), np.arange(length) < real
        tokens, (mask, _) = feeds[self._main], self._mask_in(feeds)
        for key, feed in self.base.items():
            if key == self._main:
                row = np.where(is_real, np.resize(text, length), self._padding_token)
            elif key == mask:
                row = is_real
            elif isinstance(feed, np.ndarray) and feed.shape == tokens.shape:  # Positions count on, and types stay.
                row = feed[0].min() + np.arange(length) if _holds_positions(feed) else np.full(length, feeds[key][0, 0])
            else:
                continue
            feeds[key] = np.tile(row, (len(tokens), 1)).astype(feed.dtype)
        return Sample(name, feeds)


class _SignalStress(_InputStress):
    """Makes blank frames from images, and silence, clipping and a longer input from any other signal."""

    def __init__(self, main: str, specs: Mapping[str, TensorSpec], zero_points: Sequence[NDArray[Any]]) -> None:
        super().__init__(main, specs)
        self._zero_points = zero_points
        self._ranges: tuple[NDArray[Any], NDArray[Any]] | None = None

    def observe(self, feeds: Arrays) -> None:
        """Widens the range. Each channel of an image, and each feature of a table, has a range of its own."""
        signal = feeds[self._main]
        range_axis = channel_axis(signal)
        may_be_table = 1 < signal.ndim < 4 and signal.shape[-1] <= _MOST_FEATURES
        if may_be_table and not self._is_dynamic(self._main, -1):
            range_axis = signal.ndim - 1
        axes = tuple(axis for axis in range(signal.ndim) if axis != range_axis)
        low, high = signal.min(axes, keepdims=True), signal.max(axes, keepdims=True)
        if not np.isfinite([low, high]).all():
            finite = np.where(np.isfinite(signal), signal, np.nan)
            low, high = (end.reduce(finite, axes, keepdims=True) for end in (np.fmin, np.fmax))
        if self._ranges is None or self._ranges[0].shape == low.shape:
            before = self._ranges or (low, high)
            self._ranges = np.fmin(before[0], low), np.fmax(before[1], high)

    def inputs(self) -> Iterator[Attempts]:
        base = self._finite_base()
        for name, signal in self._variants_of(base[self._main]):
            kind = OverdrivenSignal if name == _CLIPPING else Sample
            yield [kind(name, base | {self._main: signal})]

    def _finite_base(self) -> Arrays:
        """Returns the base, with the middle of the range in place of the main input's NaNs and infinities."""
        base = super()._finite_base()
        signal = self.base.get(self._main)
        if signal is not None and (ends := self._range_of(signal)) and not np.isfinite(signal).all():
            base[self._main] = np.where(np.isfinite(signal), signal, ends[0] / 2 + ends[1] / 2).astype(signal.dtype)
        return base

    def _range_of(self, signal: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]] | None:
        """Returns the samples' range, if it suits the signal's shape. A channel that was never finite gets zero."""
        if self._ranges is None or not _broadcasts_to(self._ranges[0], signal):
            return None
        return np.nan_to_num(self._ranges[0]), np.nan_to_num(self._ranges[1])

    def _variants_of(self, signal: NDArray[Any]) -> Iterator[tuple[str, NDArray[Any]]]:
        """Yields the name and the values of each hard variant of the signal, all within the samples' range."""
        if not (ends := self._range_of(signal)):
            return
        low, high = ends

        def filled(values: NDArray[Any]) -> NDArray[Any]:
            return np.broadcast_to(np.clip(values, low, high), signal.shape).astype(signal.dtype)

        if channel_axis(signal) is not None:
            yield "a black frame", filled(low)
            yield "a white frame", filled(high)
            return
        yield "silence", filled(np.zeros(1))
        points = [each for each in self._zero_points if _broadcasts_to(each, signal)]
        for count, point in enumerate(points, 1):
            yield f"an input that the graph's shift {count} takes to zero", filled(point)
        middle = (low.astype(np.float64) + high) / 2
        yield _CLIPPING, filled(middle + _TIMES_LOUDER * (signal - middle))
        axes = [axis for axis in range(min(1, signal.ndim - 1), signal.ndim) if self._is_dynamic(self._main, axis)]
        if len(axes) == 1 and signal.size * _TIMES_LONGER <= _LONGEST_SIGNAL:
            yield f"an input {_TIMES_LONGER} times as long", np.concatenate([signal] * _TIMES_LONGER, axes[0])


def peaks_by_row(outputs: Arrays, rows: int) -> NDArray[Any]:
    """Returns the largest magnitude in each row of the float outputs, and NaN for a row that holds nothing else.

    If no output has that many rows, each output's peak counts for every row.
    """
    floats = [
        each for each in outputs.values() if isinstance(each, np.ndarray) and each.dtype.kind == "f" and each.size
    ]
    peaks = np.full(rows, np.nan if floats else 0.0)
    for output in [each for each in floats if each.shape[:1] == (rows,)] or floats:
        by_row = output.reshape(rows if output.shape[:1] == (rows,) else 1, -1)
        peaks = np.fmax(peaks, np.fmax(np.fmax.reduce(by_row, 1), -np.fmin.reduce(by_row, 1)))
    return peaks


def resized(feeds: Arrays, shapes: Mapping[str, Sequence[int]]) -> Arrays:
    """Returns the feeds repeated or cut to these shapes. An empty one is filled with zeros."""
    found = dict(feeds)
    for name in shapes.keys() & feeds.keys():
        feed, shape = feeds[name], shapes[name]
        if feed.size:
            found[name] = feed[np.ix_(*(np.arange(new) % old for new, old in zip(shape, feed.shape, strict=True)))]
        else:
            found[name] = np.zeros(shape, feed.dtype)
    return found


def _broadcasts_to(values: NDArray[Any], signal: NDArray[Any]) -> bool:
    sizes = zip(values.shape[::-1], signal.shape[::-1], strict=False)
    return values.ndim <= signal.ndim and all(size in (1, wanted) for size, wanted in sizes)


def _inputs_to_stress(feeds: Arrays) -> list[str]:
    """Returns the names of the token ids and then of the largest signals.

    With neither, it returns the empty name. That input has no stress of its own, but its base can still be resized.
    """
    tokens = [name for name, feed in feeds.items() if _may_be_tokens(feed)]
    tokens.sort(key=lambda name: _holds_positions(feeds[name]))
    signals = [
        name for name, feed in feeds.items() if feed.size > 1 and (feed.dtype.kind == "f" or feed.dtype == np.uint8)
    ]
    signals.sort(key=lambda name: (_has_two_values(feeds[name]), -feeds[name].size))
    if signals and all(_holds_positions(feeds[name]) for name in tokens):
        tokens = []
    first, *others = [*tokens[:1], *signals] or [""]
    return [first, *(name for name in others if not _has_two_values(feeds[name]))][:_MOST_INPUTS]


def _may_be_tokens(feed: NDArray[Any]) -> bool:
    return feed.dtype.kind == "i" and feed.ndim == 2 and feed.shape[1] > 1 and feed.min() >= 0 and feed.max() > 1


def _holds_positions(feed: NDArray[Any]) -> bool:
    """Returns whether the feed holds positions: a row goes up by one, or stays or falls where the padding is."""
    if feed.dtype.kind != "i" or is_binary(feed):
        return False
    steps = np.diff(feed)
    return bool(steps.size and steps.max() == 1 and (steps < 0).sum(1).max() <= 1)


def _has_two_values(feed: NDArray[Any]) -> bool:
    """Returns whether the feed holds no more than two values, as a mask does."""
    return bool(((feed == feed.min()) | (feed == feed.max())).all())
