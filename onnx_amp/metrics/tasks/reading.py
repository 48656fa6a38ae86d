"""Defines what a task is recognised from, and the reading of the outputs that results."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from onnx_amp.graph.metadata import About
from onnx_amp.metrics.budget import Budget
from onnx_amp.metrics.kinds import are_probabilities
from onnx_amp.metrics.task import RunnableTail, Task
from onnx_amp.options.choices import TaskName
from onnx_amp.runtimes.runner import Arrays
from onnx_amp.samples.sample import Sample


@dataclass(frozen=True)
class TaskHints:
    """Holds the evidence from which a task is recognised."""

    about: About
    unsquashed: Collection[str]
    """Names the outputs that the graph shows not to be probabilities."""
    tail: RunnableTail | None
    sample: Sample = field(default_factory=lambda: Sample("", {}))
    outputs: dict[str, NDArray[Any]] = field(default_factory=dict)
    """Holds the FP32 model's numeric outputs on `sample`."""
    task: TaskName | None = None
    """Gives the task that the user or the model's metadata named, if either did."""
    told: str | None = None
    """Says who named the task, as in "as --task says". It is None for a guess, which takes more proof."""
    is_asked: bool = False
    """The user named the task, and not only the model's metadata."""

    def of_run(self, sample: Sample, reference: Arrays, told: str | None) -> Self:
        """Returns these hints with one sample and the FP32 model's outputs on it."""
        outputs = {name: a for name, a in reference.items() if isinstance(a, np.ndarray) and a.dtype.kind in "biuf"}
        return replace(self, sample=sample, outputs=outputs, told=told)

    def holds_probabilities(self, name: str, values: NDArray[Any]) -> bool:
        """Returns whether these values of an output may each be a probability."""
        return name not in self.unsquashed and is_within_one(values)

    def holds_distributions(self, name: str, rows: NDArray[Any]) -> bool:
        """Returns whether these rows of an output are probabilities that sum to 1."""
        return name not in self.unsquashed and are_probabilities(rows)

    def is_selected(self, output: str) -> bool:
        """Returns whether the graph picks or decides this output, as NMS and ArgMax do."""
        return self.tail is not None and output in self.tail.selection.outputs

    def class_name(self, index: int) -> str:
        return self.about.classes[index] if 0 <= index < len(self.about.classes) else f"class {index}"


@dataclass(frozen=True)
class Reading:
    """Describes one way to read a model's outputs."""

    name: str
    outputs: list[str]
    layout: str
    """Describes how the outputs are read, for the report."""
    hints: TaskHints
    has_findings: bool = True
    """The FP32 model finds something in the samples, such as a box or a word."""
    make: "MakeTask | None" = None
    """Makes the task. It is None if only 8 bits need one, since in 16 the elementwise limits are met with ease."""
    may_replace: bool = True
    """The task's limits may replace the elementwise ones.

    It is false where the outputs may have another use. The task then only adds its figures.
    """
    make_in_eight_bits: "MakeTask | None" = None
    """Makes the task that sets the limits in 8 bits, unless the user limits the drift.

    A reader gives one only if there is evidence for the task.
    """
    survey: "Survey | None" = None
    """Looks at all the samples, and returns the reading that they bear out, or None."""
    why_no_findings: str = "the FP32 model finds nothing in any sample. Give some in which it does."
    """Says what is wrong where there are no findings."""
    is_in_eight_bits: bool = False
    """The default budget of 8 bits applies."""
    is_for_stress: bool = False
    """The input is a stress input, which is held to looser limits than the samples."""
    is_brief: bool = False
    """The task draws no examples, which only a reader needs."""

    @property
    def output(self) -> str:
        """Returns the task's main output, which for most tasks is the only one."""
        return self.outputs[0]

    @classmethod
    def of_answers(
        cls,
        name: str,
        outputs: list[str],
        layout: str,
        hints: TaskHints,
        make: "MakeTask",
        survey: "Survey | None" = None,
    ) -> Self:
        """Returns a reading whose limits hold beside the elementwise ones, and alone in 8 bits or if the user asks."""
        return cls(
            name, outputs, layout, hints, make=make, may_replace=hints.is_asked, make_in_eight_bits=make, survey=survey
        )

    def start(self, budget: Budget, *, brief: bool) -> Task | None:
        """Returns a new task for one comparison, or None if this budget needs none."""
        reading = replace(self, is_brief=brief)
        if budget.is_quantised and self.make_in_eight_bits:
            if budget.task_drift:
                return self.make_in_eight_bits(
                    replace(reading, may_replace=True, is_in_eight_bits=True, is_for_stress=budget.is_widened)
                )
            reading = replace(reading, may_replace=False)  # The user's limit on drift stays.
        return self.make(reading) if self.make else None


MakeTask = Callable[[Reading], Task]
Survey = Callable[[Reading, Iterable[TaskHints]], Reading | None]


def is_within_one(values: NDArray[Any]) -> bool:
    """Returns whether the values are floats within [0, 1]."""
    return values.dtype.kind == "f" and bool(values.min(initial=0) >= -1e-6 and values.max(initial=0) <= 1 + 1e-6)


def item_names(sample: Sample, rows: int) -> list[str]:
    """Returns a name for each of a batch's `rows`, without those that only fill the batch."""
    if len(sample.items) + sample.padding == rows:
        return list(sample.items)
    return [sample.name] if rows == 1 else [f"row {row} of {sample.name}" for row in range(rows)]
