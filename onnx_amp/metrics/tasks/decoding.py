"""Defines the base of the tasks that decode outputs, and have figures and examples of their own."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnx_amp.metrics.pair import Pair, as_tensor
from onnx_amp.metrics.result import Figure, Kind, ShownSample, TaskResult
from onnx_amp.metrics.task import Aligned, Task
from onnx_amp.metrics.tasks.reading import Reading
from onnx_amp.runtimes.runner import Arrays
from onnx_amp.samples.sample import Sample

_EXAMPLES_KEPT = 4


class DecodingTask(Task):
    """Judges outputs by what they decode to, and keeps the worst samples as examples.

    A subclass counts each sample in `_add`, and then gives its `_figures` and their `limits`.
    """

    needs_same_shapes = True
    """A sample is decoded only if both models gave the task's outputs in the same shapes."""

    def __init__(self, reading: Reading) -> None:
        self.outputs, self._reading, self._hints = reading.outputs, reading, reading.hints
        self._output = reading.output
        self.replaces_limits = reading.has_findings and reading.may_replace
        self._examples: list[tuple[float, ShownSample]] = []

    def compare(self, sample: Sample, reference: Arrays, candidate: Arrays, drift: float) -> Mapping[str, Aligned]:
        if not self.needs_same_shapes or all(is_comparable(output, reference, candidate) for output in self.outputs):
            self._add(sample, reference, candidate, drift)
        return {}

    @abstractmethod
    def _add(self, sample: Sample, reference: Arrays, candidate: Arrays, drift: float) -> None:
        """Decodes both models' outputs on one sample, and counts how they differ."""

    @abstractmethod
    def _figures(self) -> dict[str, Figure]:
        """Returns the task's figures by the names of their metrics. There are none if it has seen too little."""

    def _trials(self, reference: Arrays, drift: float) -> Iterable[Arrays]:
        """Returns what the FP32 graph gives under noise, if it picks or decides one of the task's outputs."""
        is_selected = any(map(self._hints.is_selected, self.outputs))
        return self._hints.tail.trials(reference, drift) if self._hints.tail and is_selected else ()

    def _offer_example(self, badness: float, make: Callable[[], ShownSample]) -> None:
        """Keeps the example if it is among the worst so far. Only then is it drawn."""
        is_among_worst = len(self._examples) < _EXAMPLES_KEPT or badness > self._examples[-1][0]
        if is_among_worst and not self._reading.is_brief:
            self._examples = sorted([*self._examples, (badness, make())], key=lambda each: -each[0])[:_EXAMPLES_KEPT]

    def result(self) -> TaskResult | None:
        if not (metrics := self._figures()):
            return None
        reading = self._reading
        assumed = f"{reading.layout}, {reading.hints.told or 'as the outputs suggest'}"
        if not (reading.may_replace or reading.hints.is_asked):
            assumed += f" (--task {reading.name} makes this the {'whole ' if self.adds_limits else ''}verdict)"
        return TaskResult(
            name=reading.name,
            outputs=reading.outputs,
            assumed=assumed,
            replaces_limits=self.replaces_limits,
            metrics=metrics,
            examples=[example for _, example in self._examples],
        )


def is_comparable(output: str, reference: Arrays, candidate: Arrays) -> bool:
    """Returns whether both models gave this output in one shape. Its tally reports one that is missing or changed."""
    return np.shape(candidate.get(output, ())) == reference[output].shape and reference[output].size > 0


def both_tensors(
    output: str, sample: Sample, reference: Arrays, candidate: Arrays
) -> tuple[NDArray[Any], NDArray[Any]]:
    """Returns one output of each model, without the rows that only fill the batch."""
    return as_tensor(reference[output], sample)[0], as_tensor(candidate[output], sample)[0]


def pair_of(output: str, kind: Kind, sample: Sample, reference: Arrays, candidate: Arrays) -> Pair:
    return Pair(sample, kind, *both_tensors(output, sample, reference, candidate), (reference, candidate))
