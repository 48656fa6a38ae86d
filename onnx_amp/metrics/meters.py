"""Defines meters, which are running totals. Each takes a sample at a time, and keeps nothing that grows with them."""

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import repeat
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from onnx_amp.metrics.distance import relative_l2
from onnx_amp.metrics.moments import Floats, Moments
from onnx_amp.metrics.pair import Pair
from onnx_amp.metrics.result import Figure, SampleFigure
from onnx_amp.text import number, percent

_WORST_KEPT = 5


class UnmeasurableError(Exception):
    """The samples cannot give this metric. The message says why."""


class Meter(Protocol):
    def add(self, pair: Pair) -> None: ...

    def figure(self) -> Figure: ...


class WorstItems:
    """Keeps the few items with the worst values so far."""

    def __init__(self, *, higher_is_better: bool = False) -> None:
        self._sign = -1 if higher_is_better else 1
        self._kept: list[tuple[str, float]] = []

    def add(self, names: Iterable[str], values: Iterable[float]) -> None:
        entries = [*self._kept, *zip(names, map(float, values), strict=True)]
        entries.sort(key=lambda entry: -math.inf if math.isnan(entry[1]) else -self._sign * entry[1])
        self._kept = entries[:_WORST_KEPT]

    @property
    def all(self) -> list[SampleFigure]:
        return [SampleFigure(sample=name, value=value) for name, value in self._kept]

    @property
    def first(self) -> SampleFigure | None:
        return next(iter(self.all), None)

    @property
    def value(self) -> float:
        """Returns the worst value, or 0 if there are no items."""
        return self._kept[0][1] if self._kept else 0.0

    def figure(self, show: Callable[[float], str] = number) -> Figure:
        return Figure.of(self.value, show, self.first)


class Drift:
    """Measures the relative L2 error of all samples, taken as one vector."""

    def __init__(self, *, with_padding: bool = True) -> None:
        self._with_padding = with_padding
        self.worst = WorstItems()
        self.error = self.reference = 0.0
        self.elements = 0

    def add(self, pair: Pair) -> None:
        rows = pair.sums.rows
        if not self._with_padding and pair.attention_mask is not None:
            rows = Moments(rows.table * pair.attention_mask.reshape(-1))
        sums = rows.grouped(len(pair.items))
        size = pair.reference.size // len(pair.items)
        self.worst.add(pair.items, map(relative_l2, sums.error, sums.reference, repeat(size)))
        self.error += float(sums.error.sum())
        self.reference += float(sums.reference.sum())
        self.elements += pair.reference.size

    def figure(self) -> Figure:
        return Figure.of(relative_l2(self.error, self.reference, self.elements), worst=self.worst.first)


class WorstDrift(Drift):
    """Measures the relative L2 error of the worst item."""

    def figure(self) -> Figure:
        return self.worst.figure()


class LargestError:
    """Measures the largest absolute error in any element."""

    def __init__(self) -> None:
        self.worst = WorstItems()

    def add(self, pair: Pair) -> None:
        self.worst.add(pair.items, _by_item(pair, pair.sums.largest).max(1))

    def figure(self) -> Figure:
        return self.worst.figure()


class ErrorRate:
    """Counts errors against the number of elements, words or characters that could have had one."""

    def __init__(self) -> None:
        self.worst = WorstItems()
        self.errors = self.length = 0

    def count(self, names: Sequence[str], errors: Sequence[int], length: int) -> None:
        """Counts the errors of some items, each of which has this length."""
        self.worst.add(names, (each / max(length, 1) for each in errors))
        self.errors += sum(errors)
        self.length += length * len(names)

    def figure(self) -> Figure:
        value = self.errors / max(self.length, 1)
        text = f"{percent(value)} ({self.errors:,} of {self.length:,})"
        return Figure(value=value, text=text, worst=self.worst.first if value else None)

    def of_worst_sample(self) -> Figure:
        """Returns the rate of the worst sample, so that more samples do not hide one wrong word."""
        value = self.worst.value
        text = f"{percent(value)} of the worst sample ({self.errors:,} of {self.length:,} in all)"
        return Figure(value=value, text=text, worst=self.worst.first) if value else self.figure()


class Mismatch(ErrorRate):
    """Measures the share of elements that differ."""

    def add(self, pair: Pair) -> None:
        different = _by_item(pair, np.asarray(pair.reference != pair.candidate))
        self.count(pair.items, different.sum(1).tolist(), different.shape[1])


class MeanScore:
    """Measures the mean of a score that each vector gets, with padding left out."""

    def __init__(
        self, score: Callable[[Pair], Floats], show: Callable[[float], str], *, higher_is_better: bool
    ) -> None:
        self._score, self._show = score, show
        self._perfect = float(higher_is_better)
        self._worst = WorstItems(higher_is_better=higher_is_better)
        self._total, self.count = 0.0, 0

    def add(self, pair: Pair) -> None:
        scores = self._score(pair)
        real = pair.real_positions(len(scores))
        totals, counts = _by_item(pair, np.where(real, scores, 0)).sum(1), _by_item(pair, real).sum(1)
        names = [name for name, count in zip(pair.items, counts, strict=True) if count]
        self._worst.add(names, totals[counts > 0] / counts[counts > 0])
        self._total += float(totals.sum())
        self.count += int(counts.sum())

    def figure(self) -> Figure:
        if not self.count:
            raise UnmeasurableError("the output is empty in every sample")
        value = self._total / self.count
        return Figure.of(value, self._show, None if value == self._perfect else self._worst.first)


def _by_item(pair: Pair, rows: NDArray[Any]) -> NDArray[Any]:
    return rows.reshape(len(pair.items), -1)
