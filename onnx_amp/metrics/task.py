"""Defines the interface of a task, which claims some outputs, decodes them, and compares what it decoded."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray

from onnx_amp.analysis.selection import Selection
from onnx_amp.metrics.decisions import Flips
from onnx_amp.metrics.result import TaskResult
from onnx_amp.runtimes.runner import Arrays
from onnx_amp.samples.sample import Sample

FLIP_DIVISOR = 10.0
"""The drift budget divided by this is the share of a sample's clear choices that may change.

In a sample with few choices, that share rounds down to none.
"""


class Aligned(NamedTuple):
    """Holds one output of both models, arranged so that each element stands beside its counterpart."""

    reference: NDArray[Any]
    candidate: NDArray[Any]
    is_rows: bool = False
    """The output is now a table of the rows that both models picked, and no longer has its own shape."""


class RunnableTail(Protocol):
    """Runs the FP32 model's tail again, on the tensors that are kept with the reference's outputs."""

    @property
    def selection(self) -> Selection: ...

    def trials(self, reference: Arrays, drift: float) -> Iterator[Arrays]:
        """Yields the outputs under new noise each time, with as much noise as `drift` allows."""

    def rotated(self, reference: Arrays) -> Arrays:
        """Returns the outputs when each node that picks gives its first picks in another order."""


class Task(ABC):
    """Judges some outputs in its own terms. A task holds running totals, so each comparison makes a new one."""

    outputs: Sequence[str]
    replaces_limits = False
    """The task's limits take the place of the elementwise limits on its outputs."""
    adds_limits = False
    """Where the elementwise limits stay, the task's own limits hold beside them."""

    @abstractmethod
    def compare(self, sample: Sample, reference: Arrays, candidate: Arrays, drift: float) -> Mapping[str, Aligned]:
        """Judges one sample, with ties as wide as `drift` allows. Returns what it has aligned, for the tallies."""

    @property
    def has_enough(self) -> bool:
        """Returns whether the task has seen enough samples for its limits to be the whole verdict."""
        return True

    def flips(self, output: str) -> Flips | None:
        """Returns what the task found of the choices in this output, if it judged them one by one."""
        return None

    def result(self) -> TaskResult | None:
        """Returns the task's figures, if it has metrics of its own."""
        return None

    def limits(self, drift: float) -> Mapping[str, float]:
        """Returns the default bounds on the task's figures, by name, that follow from this drift budget."""
        return {}
