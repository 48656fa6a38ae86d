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

_LENGTHS = 512, 256, 128, 64  # tokens. The model's own limit shows only when it is tried.
_REPEATED = 128  # tokens
_LONGER = 4  # times the longest signal
_LONGEST_SIGNAL = 1 << 20  # elements
_CLIPPING, _LOUDER = "clipping", 8
_MOST_INPUTS = 4
_MOST_FEATURES = 1024  # a longer last axis is time

Attempts = list[Sample]
"""One stress input at ever milder sizes. The first that the FP32 model accepts is the one."""


@dataclass(frozen=True)
class Overdriven(Sample):
    """This signal is several times as loud as any sample, so that most of it is clipped."""


class Stress:
    """Stresses the token ids and the largest signals, one input at a time."""

    def __init__(self, inputs: Sequence[TensorSpec], zero_points: ZeroPoints | None = None) -> None:
        self._inputs, self._zero_points = inputs, zero_points
        self._each: dict[str, _InputStress] = {}

    def observe(self, sample: Sample, outputs: Arrays | None = None) -> None:
        """`outputs` are the FP32 model's."""
        names = {spec.name for spec in self._inputs if spec.is_tensor and not spec.has_default}
        feeds = {name: feed for name, feed in sample.feeds.items() if name in names and feed.ndim and feed.size}
        if not any(self._each):
            self._each = {name: _InputStress(name, self._inputs, self._zero_points) for name in _to_stress(feeds)}
        for each in self._each.values():
            each.observe(sample, feeds, outputs or {})

    def inputs(self) -> Iterator[Attempts]:
        for place, (name, each) in enumerate(self._each.items()):
            for attempts in each.inputs():
                yield [replace(one, name=f"{one.name} in '{name}'") for one in attempts] if place else attempts

    def at(self, shapes: Mapping[str, Sequence[int]]) -> Arrays:
        """Returns an ordinary input of these shapes, made by repeating what the samples hold."""
        return next(iter(self._each.values())).at(shapes)


class _InputStress:
    def __init__(self, main: str, inputs: Sequence[TensorSpec], zero_points: ZeroPoints | None) -> None:
        self._specs = {spec.name: spec for spec in inputs if spec.is_tensor and not spec.has_default}
        self._zero_points = zero_points or {}
        self._base: Arrays = {}
        """The largest item, and among equals the one with the largest outputs. Each stress input changes it."""
        self._rank = (False, -1, 0.0)
        self._main = main
        self._ends: tuple[NDArray[Any], NDArray[Any]] | None = None
        self._texts: list[list[int]] = []
        self._tokens = Counter[int]()
        self._padding = 0

    def observe(self, sample: Sample, feeds: Arrays, outputs: Arrays) -> None:
        self._consider(sample, feeds, outputs)
        if self._main in feeds and feeds[self._main].dtype.kind == "i":
            self._add_texts(feeds)
        elif self._main in feeds:
            self._widen_range(feeds[self._main])

    def inputs(self) -> Iterator[Attempts]:
        if self._main not in self._base:
            return
        if self._tokens:
            yield from filter(None, self._of_text())
        elif self._ends:
            base = self._finite_base()
            for name, signal in self._of_signal(base):
                yield [(Overdriven if name == _CLIPPING else Sample)(name, base | {self._main: signal})]

    def at(self, shapes: Mapping[str, Sequence[int]]) -> Arrays:
        if self._tokens and self._main in self._base and self._main in shapes:
            length = shapes[self._main][1]
            return resized(self._with_text("", self._text(), length, length).feeds, shapes)
        return resized(self._finite_base(), shapes)

    def _consider(self, sample: Sample, feeds: Arrays, outputs: Arrays) -> None:
        """Takes a single row of the batch, where the model lets the batch shrink."""
        batched = batched_feeds(sample, list(self._specs.values()))
        can_shrink = batched and all(name in self._specs and self._is_free(name, 0) for name in batched)
        rows = len(sample.items) + sample.padding if can_shrink else 1
        loudness = np.nan_to_num(peaks_by_row(outputs, rows), nan=-1, posinf=0)
        row = int(loudness.argmax())
        item = {name: sample.feeds[name][row : row + 1].copy() for name in batched if can_shrink}
        rank = bool(loudness[row] >= 0), sum(feed.size for feed in (feeds | item).values()), float(loudness[row])
        if rank > self._rank:
            self._base, self._rank = sample.feeds | item, rank

    def _is_free(self, name: str, axis: int) -> bool:
        shape = self._specs[name].shape
        return shape is None or not isinstance(shape[axis], int)

    def _add_texts(self, feeds: Arrays) -> None:
        tokens = feeds[self._main]
        real = self._mask_in(feeds)[1]
        texts = [row[is_real].tolist() for row, is_real in zip(tokens, real, strict=True) if is_real.any()]
        self._tokens.update(token for text in texts for token in text)
        self._texts = sorted([*self._texts, *texts], key=lambda text: (-len(text), text))[: _LENGTHS[0]]
        self._padding = int(tokens[~real][0]) if not real.all() else self._padding

    def _mask_in(self, feeds: Arrays) -> tuple[str, NDArray[np.bool_]]:
        """Returns the name of the tokens' attention mask, if they have one, and their real positions."""
        shape = feeds[self._main].shape
        fullest_first = sorted(possible_masks(feeds), key=lambda mask: -mask[1].sum())
        masks = (mask for mask in (padding_mask(feeds), *fullest_first) if mask and mask[1].shape == shape)
        return next(masks, ("", np.ones(shape, bool)))

    def _text(self) -> NDArray[Any]:
        return np.array([token for text in self._texts for token in text])

    def _of_text(self) -> Iterator[Attempts]:
        seen, text = self._base[self._main].shape[1], self._text()
        longer = [length for length in _LENGTHS if length > seen and self._is_free(self._main, 1)]
        # The commonest token may be one that only ever starts or ends a text, so the first is kept and the next taken.
        commonest = max(self._tokens, key=lambda token: (token != text[0], self._tokens[token], -token))
        lengths = [*(length for length in longer if length <= _REPEATED), seen]
        repeated = np.array([text[0], *[commonest] * max(lengths)])
        yield [self._with_text("one token repeated", repeated, length, length) for length in lengths]
        yield [self._with_text(f"a text of {length} tokens", text, length, length) for length in longer]
        if self._mask_in(self._base)[0]:
            yield [self._with_text("heavy padding", text, length, min(2, length)) for length in lengths]

    def _with_text(self, name: str, text: NDArray[Any], length: int, real: int) -> Sample:
        feeds, is_real = self._finite_base(), np.arange(length) < real
        tokens, (mask, _) = feeds[self._main], self._mask_in(feeds)
        for key, feed in self._base.items():
            if key == self._main:
                row = np.where(is_real, np.resize(text, length), self._padding)
            elif key == mask:
                row = is_real
            elif isinstance(feed, np.ndarray) and feed.shape == tokens.shape:  # Positions count on, and types stay.
                row = feed[0].min() + np.arange(length) if _counts(feed) else np.full(length, feeds[key][0, 0])
            else:
                continue
            feeds[key] = np.tile(row, (len(tokens), 1)).astype(feed.dtype)
        return Sample(name, feeds)

    def _widen_range(self, signal: NDArray[Any]) -> None:
        """Keeps a range for each channel of an image or feature of a table, since they have ranges of their own."""
        kept = channel_axis(signal)
        has_features = not self._is_free(self._main, -1) and 1 < signal.ndim < 4 and signal.shape[-1] <= _MOST_FEATURES
        if kept is None and has_features:
            kept = signal.ndim - 1
        axes = tuple(axis for axis in range(signal.ndim) if axis != kept)
        low, high = signal.min(axes, keepdims=True), signal.max(axes, keepdims=True)
        if not np.isfinite([low, high]).all():
            finite = np.where(np.isfinite(signal), signal, np.nan)
            low, high = (end.reduce(finite, axes, keepdims=True) for end in (np.fmin, np.fmax))
        if self._ends is None or self._ends[0].shape == low.shape:
            before = self._ends or (low, high)
            self._ends = np.fmin(before[0], low), np.fmax(before[1], high)

    def _range_of(self, signal: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]] | None:
        """A channel that never had a finite value gets zero."""
        if self._ends is None or not _broadcasts_to(self._ends[0], signal):
            return None
        return np.nan_to_num(self._ends[0]), np.nan_to_num(self._ends[1])

    def _finite_base(self) -> Arrays:
        """A NaN would spread to the outputs, and hide the rest. An infinity stays in the other inputs, as a mask."""
        base = dict(self._base)
        for name, feed in self._base.items():
            if isinstance(feed, np.ndarray) and feed.dtype.kind == "f":
                ends = self._range_of(feed) if name == self._main else None
                if (missing := ~np.isfinite(feed) if ends else np.isnan(feed)).any():
                    known = feed[np.isfinite(feed)]
                    usual = ends[0] / 2 + ends[1] / 2 if ends else np.median(known) if known.size else 0
                    base[name] = np.where(missing, usual, feed).astype(feed.dtype)
        return base

    def _of_signal(self, base: Arrays) -> Iterator[tuple[str, NDArray[Any]]]:
        signal = base[self._main]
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
        points = [each for each in self._zero_points.get(self._main, ()) if _broadcasts_to(each, signal)]
        for count, point in enumerate(points, 1):
            yield f"an input that the graph's shift {count} takes to zero", filled(point)
        middle = (low.astype(np.float64) + high) / 2
        yield _CLIPPING, filled(middle + _LOUDER * (signal - middle))
        axes = [axis for axis in range(min(1, signal.ndim - 1), signal.ndim) if self._is_free(self._main, axis)]
        if len(axes) == 1 and signal.size * _LONGER <= _LONGEST_SIGNAL:
            yield f"an input {_LONGER} times as long", np.concatenate([signal] * _LONGER, axes[0])


def peaks_by_row(outputs: Arrays, rows: int) -> NDArray[Any]:
    """Returns the largest magnitude in each row of the float outputs, and NaN for a row that holds nothing else.

    Where no output has such rows, each counts for all of them.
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


def _to_stress(feeds: Arrays) -> list[str]:
    """Returns the token ids and then the largest signals. With neither, an empty name still makes larger shapes."""
    tokens = sorted((name for name in feeds if _may_be_tokens(feeds[name])), key=lambda name: _counts(feeds[name]))
    signals = [name for name, f in feeds.items() if f.size > 1 and (f.dtype.kind == "f" or f.dtype == np.uint8)]
    signals.sort(key=lambda name: (_is_mask(feeds[name]), -feeds[name].size))
    if signals and all(_counts(feeds[name]) for name in tokens):
        tokens = []
    first, *others = [*tokens[:1], *signals] or [""]
    return [first, *(name for name in others if not _is_mask(feeds[name]))][:_MOST_INPUTS]


def _may_be_tokens(feed: NDArray[Any]) -> bool:
    return feed.dtype.kind == "i" and feed.ndim == 2 and feed.shape[1] > 1 and feed.min() >= 0 and feed.max() > 1


def _counts(feed: NDArray[Any]) -> bool:
    """Returns whether it holds positions: a row goes up by one, or stays or falls where the padding is."""
    if feed.dtype.kind != "i" or is_binary(feed):
        return False
    steps = np.diff(feed)
    return bool(steps.size and steps.max() == 1 and (steps < 0).sum(1).max() <= 1)


def _is_mask(feed: NDArray[Any]) -> bool:
    """Returns whether it holds no more than two values."""
    return bool(((feed == feed.min()) | (feed == feed.max())).all())
