"""Places the marks of the page's charts. They run along the graph or the steps, on a logarithmic scale."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from onnx_amp.metrics.result import StepDrift
from onnx_amp.options.choices import Precision
from onnx_amp.text import number
from onnx_amp.tuning.findings import NodeDrift, TensorPeak

T = TypeVar("T")

WIDTH, HEIGHT = 1000, 240
LEFT, RIGHT, TOP, BOTTOM = 48, 992, 12, 216
_MOST_MARKS = 450  # That is about one for every two pixels.
_MOST_GRID_LINES = 7
_DRIFT_DECADES = -7, 2
_RANGE_DECADES = -10, 9


class Mark(NamedTuple):
    x: float
    y: float
    tone: str
    label: str


class Gridline(NamedTuple):
    y: float
    label: str


@dataclass(frozen=True)
class Chart:
    count: int
    """The axis has this many nodes, tensors or steps. `marks` holds only the worst of each stretch."""
    marks: list[Mark]
    grid: list[Gridline]
    limits: list[Gridline]

    @property
    def line(self) -> str:
        return " ".join(f"{mark.x},{mark.y}" for mark in self.marks)


def drift_chart(depth: Sequence[NodeDrift], budget: float | None) -> Chart:
    # Shape arithmetic is exact, and would pull the line to the floor.
    return _line_chart([(f"{node.node} ({node.op})", node.drift) for node in depth if node.drift != 0], budget)


def step_chart(steps: Sequence[StepDrift], budget: float | None) -> Chart:
    return _line_chart([(f"step {point.step:,}", point.drift) for point in steps], budget)


def _line_chart(drifts: Sequence[tuple[str, float]], budget: float | None) -> Chart:
    limits = {f"budget {number(budget)}": budget} if budget else {}
    scale = _LogScale([*(drift for _, drift in drifts), *limits.values()], _DRIFT_DECADES)
    marks = []
    for index, (name, drift) in _worst_of_each_stretch(list(enumerate(drifts)), len(drifts), lambda each: each[1]):
        tone = "low" if math.isfinite(drift) else "bad"
        marks.append(Mark(_x(index, len(drifts)), scale.y(drift), tone, f"{name}: {number(drift)}"))
    return Chart(len(drifts), marks, scale.grid(), scale.lines_at(limits))


def range_chart(peaks: Sequence[TensorPeak], bounds: Sequence[TensorPeak], precision: Precision) -> Chart:
    """Draws a dot for each measured peak, and a ring for each bound."""
    limits = {
        "FP16 overflows above 65,504": Precision.FP16.largest,
        "FP16 loses digits below 6.1e-05": Precision.FP16.smallest_normal,
    }
    places = {tensor.tensor: index for index, tensor in enumerate(peaks or bounds)}
    scale = _LogScale([*(tensor.peak for tensor in (*peaks, *bounds)), *limits.values()], _RANGE_DECADES)
    marks = []
    # The 16-bit and FP32 tensors are thinned separately, so that a wide tensor does not hide a 16-bit neighbour.
    for tensors, low in itertools.product((bounds, peaks), (False, True)):
        chosen = [(places[each.tensor], each) for each in tensors if each.low is low and each.tensor in places]
        for index, tensor in _worst_of_each_stretch(chosen, len(places), lambda tensor: tensor.peak):
            tone = "low" if low else "wide"
            figure = number(tensor.peak)
            if tensors is bounds:
                tone, figure = f"{tone} bound", f"at most {figure}"
            elif low and tensor.peak > precision.largest:
                tone = "bad"
            marks.append(Mark(_x(index, len(places)), scale.y(tensor.peak), tone, f"{tensor.tensor}: {figure}"))
    return Chart(len(places), marks, scale.grid(), scale.lines_at(limits))


def _worst_of_each_stretch(
    items: Sequence[tuple[int, T]], count: int, value: Callable[[T], float]
) -> list[tuple[int, T]]:
    """Returns the item with the largest value in each stretch of the axis. Items come with their places on it."""

    def badness(entry: tuple[int, T]) -> float:
        return math.inf if math.isnan(value(entry[1])) else value(entry[1])

    stretches: defaultdict[int, list[tuple[int, T]]] = defaultdict(list)
    for index, item in items:
        stretches[index * _MOST_MARKS // count].append((index, item))
    return [max(stretch, key=badness) for stretch in stretches.values()]


def _x(index: int, count: int) -> float:
    return round(LEFT + (RIGHT - LEFT) * (index + 0.5) / count, 1)


class _LogScale:
    """Spans the whole decades that hold the values. What lies past `bounds`, zero included, sits on the edge."""

    def __init__(self, values: Sequence[float], bounds: tuple[int, int]) -> None:
        powers = [math.log10(value) for value in values if 0 < value < math.inf] or [-3.0]
        self._low = min(max(math.ceil(min(powers)) - 1, bounds[0]), bounds[1] - 1)
        self._high = max(min(math.floor(max(powers)) + 1, bounds[1]), self._low + 1)

    def y(self, value: float) -> float:
        if not math.isfinite(value):
            return TOP
        power = min(max(math.log10(value), self._low), self._high) if value > 0 else self._low
        return round(BOTTOM - (BOTTOM - TOP) * (power - self._low) / (self._high - self._low), 1)

    def grid(self) -> list[Gridline]:
        step = math.ceil((self._high - self._low + 1) / _MOST_GRID_LINES)
        powers = (power for power in range(self._low, self._high + 1) if power % step == 0)
        return [Gridline(self.y(10.0**power), f"1e{power}" if power else "1") for power in powers]

    def lines_at(self, values: dict[str, float]) -> list[Gridline]:
        return [Gridline(self.y(value), label) for label, value in values.items()]
