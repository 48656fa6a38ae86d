"""Measures what each layer reads, on the samples that set the scales, and only at the positions that are real."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from onnx_amp import progress
from onnx_amp.errors import InputError
from onnx_amp.execution.observers import TensorObserver
from onnx_amp.graph.eight_bit import Layer
from onnx_amp.runtimes.runner import Arrays
from onnx_amp.samples.padding import Positions, likely_real
from onnx_amp.text import counted
from onnx_amp.validation.reference import ReferenceOutputs

_FEWEST_ROWS = 8  # A scale needs at least this many vectors of its activation.


class Statistic(Protocol):
    """Something that is gathered from the vectors of one activation, such as a histogram."""

    rows: int
    """The number of vectors that it has taken in."""

    def add(self, activation: NDArray[Any], axis: int) -> None:
        """Takes in vectors that lie along the axis."""


T = TypeVar("T", bound=Statistic)


def measure_activations(
    reference: ReferenceOutputs[Any],
    layers: Mapping[str, Sequence[Layer]],
    indices: Sequence[int],
    statistic: Callable[[int], T],
) -> dict[str, dict[tuple[str, int], T]]:
    """Runs the samples at `indices`, and returns a statistic of each activation that a layer reads.

    `layers` and the result are keyed by the graph's name, and each graph's statistics by `Layer.reads`. `statistic`
    makes an empty one for a number of channels. Only one run's activations are in memory at a time.
    """
    found = {graph: {layer.reads: statistic(layer.inputs) for layer in own} for graph, own in layers.items()}
    if not any(found.values()):
        return found
    observers = {
        graph: [TensorObserver((name for name, _ in own), partial(_add_run, own))] for graph, own in found.items()
    }
    with progress.task("Measuring the activations"):
        reference.observe_again(observers, indices)
    if (rows := max(each.rows for own in found.values() for each in own.values())) < _FEWEST_ROWS:
        raise InputError(
            f"Quantising needs more samples: the half that sets the scales gave each layer {counted(rows, 'row')}, "
            f"and it needs {_FEWEST_ROWS}. Give a few dozen different ones from real traffic."
        )
    return found


def _add_run(statistics: Mapping[tuple[str, int], Statistic], feeds: Arrays, activations: Arrays) -> None:
    real = likely_real(feeds)
    for (name, axis), statistic in statistics.items():
        if name in activations:
            _add_real(statistic, activations[name], axis, real)


def _add_real(statistic: Statistic, activation: NDArray[Any], axis: int, real: Positions | None) -> None:
    """Adds an activation to its statistic. Padding is left out, if it has a vector for each position of the feeds."""
    if real is None or real.all() or activation.size != real.size * activation.shape[axis]:
        statistic.add(activation, axis)
        return
    vectors = np.moveaxis(activation, axis, -1)
    is_time_first = vectors.shape[:2] == real.shape[::-1] != real.shape
    statistic.add(vectors.reshape(real.size, -1)[(real.T if is_time_first else real).ravel()], -1)
