"""Defines the base of the tasks that decode outputs, and have figures and examples of their own."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping

import numpy as np

from onnx_amp.metrics.pair import Pair, as_tensor
from onnx_amp.metrics.result import Figure, Kind, ShownSample, TaskResult
from onnx_amp.metrics.task import Aligned, Task
from onnx_amp.metrics.tasks.reading import Reading
from onnx_amp.runtimes.runner import Arrays
from onnx_amp.samples import Sample

_EXAMPLES_KEPT = 4


class DecodingTask(Task):
    def __init__(self, reading: Reading, brief: bool) -> None:
        """`brief` leaves out what only a reader needs: pictures, and figures that no limit is on by default."""
        self.outputs, self._reading, self._brief = reading.outputs, reading, brief
        self.replaces_limits = reading.has_findings and reading.may_replace
        self._examples: list[tuple[float, ShownSample]] = []

    def compare(self, sample: Sample, reference: Arrays, candidate: Arrays, drift: float) -> Mapping[str, Aligned]:
        if self._can_read(reference, candidate):
            self._add(sample, reference, candidate, drift)
        return {}

    def _can_read(self, reference: Arrays, candidate: Arrays) -> bool:
        return all(is_comparable(output, reference, candidate) for output in self.outputs)

    @abstractmethod
    def _add(self, sample: Sample, reference: Arrays, candidate: Arrays, drift: float) -> None:
        """Decodes both models' outputs on one sample, and counts how they differ."""

    def _trials(self, reference: Arrays, drift: float) -> Iterable[Arrays]:
        """Returns what the FP32 graph gives under noise, if it picks or decides one of the task's outputs."""
        hints = self._reading.hints
        return hints.tail.trials(reference, drift) if hints.tail and any(map(hints.is_selected, self.outputs)) else ()

    def _offer_example(self, badness: float, make: Callable[[], ShownSample]) -> None:
        """Keeps the example if it is among the worst so far. Only then is it drawn."""
        is_among_worst = len(self._examples) < _EXAMPLES_KEPT or badness > self._examples[-1][0]
        if is_among_worst and not self._brief:
            self._examples = sorted([*self._examples, (badness, make())], key=lambda each: -each[0])[:_EXAMPLES_KEPT]

    def _result(self, metrics: dict[str, Figure]) -> TaskResult:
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


def pair_of(output: str, kind: Kind, sample: Sample, reference: Arrays, candidate: Arrays) -> Pair:
    expected, actual = (as_tensor(side[output], sample)[0] for side in (reference, candidate))
    return Pair(sample, kind, expected, actual, (reference, candidate))
