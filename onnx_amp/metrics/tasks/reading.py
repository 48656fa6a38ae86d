"""Holds what a task is recognised from, and what all tasks with metrics of their own have in common."""

import base64
import io
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from onnx_amp.graph.metadata import About
from onnx_amp.metrics.budget import Budget
from onnx_amp.metrics.pair import Pair, as_tensor
from onnx_amp.metrics.result import Figure, Kind, ShownSample, TaskResult
from onnx_amp.metrics.task import Aligned, RunnableTail, Task
from onnx_amp.options.choices import TaskName
from onnx_amp.runtimes.runner import Arrays
from onnx_amp.samples import Sample
from onnx_amp.samples.feeds import images_in

_EXAMPLES_KEPT = 4
PICTURE_SIDE = 480


@dataclass(frozen=True)
class TaskHints:
    about: About
    unsquashed: Collection[str]
    tail: RunnableTail | None
    sample: Sample = field(default_factory=lambda: Sample("", {}))
    outputs: Mapping[str, NDArray[Any]] = field(default_factory=dict)
    """Holds the FP32 model's numeric tensors, on that sample."""
    task: TaskName | None = None
    """The user or the model's metadata named this one."""
    told: str | None = None
    """Says who named the task. It is None when the task is being guessed, which takes more proof."""
    is_asked: bool = False
    """The user named the task, and not only the model's metadata."""

    def of_run(self, sample: Sample, reference: Arrays, told: str | None) -> Self:
        outputs = {name: a for name, a in reference.items() if isinstance(a, np.ndarray) and a.dtype.kind in "biuf"}
        return replace(self, sample=sample, outputs=outputs, told=told)

    def holds_probabilities(self, name: str, values: NDArray[Any]) -> bool:
        return name not in self.unsquashed and is_within_one(values)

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
    hints: TaskHints
    has_findings: bool
    make: "Make | None"
    """This is None for a task that only 8 bits need, since in 16 the elementwise limits are met with ease."""
    may_replace: bool = True
    """This is false where the outputs may have another use. The task then adds its figures, and the limits stay."""
    make_in_eight_bits: "Make | None" = None
    """This task sets the limits in 8 bits, unless the user limits the drift. Only evidence may offer one."""
    survey: "Survey | None" = None
    """Returns the reading as all of the samples bear it out, if they do."""
    lacks: str = "the FP32 model finds nothing in any sample. Give some in which it does."
    """Says what is wrong where there are no findings."""
    is_in_eight_bits: bool = False
    """The default budget of 8 bits applies."""
    is_for_stress: bool = False
    """The input is a made-up one, which is held to less than the budget."""

    @classmethod
    def of_answers(
        cls, name: str, outputs: list[str], layout: str, hints: TaskHints, make: "Make", survey: "Survey | None" = None
    ) -> Self:
        """Returns a reading whose limits hold beside the elementwise ones, and alone in 8 bits or if the user asks."""
        return cls(name, outputs, layout, hints, True, make, hints.is_asked, make, survey)

    def start(self, budget: Budget, *, brief: bool) -> Task | None:
        if budget.is_quantised and self.make_in_eight_bits:
            if budget.task_drift:
                reading = replace(self, may_replace=True, is_in_eight_bits=True, is_for_stress=budget.is_widened)
                return self.make_in_eight_bits(reading, brief)
            return self.make(replace(self, may_replace=False), brief) if self.make else None
        return self.make(self, brief) if self.make else None


Make = Callable[[Reading, bool], Task]
Survey = Callable[[Reading, Iterable[TaskHints]], Reading | None]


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


def is_within_one(values: NDArray[Any]) -> bool:
    return values.dtype.kind == "f" and bool(values.min(initial=0) >= -1e-6 and values.max(initial=0) <= 1 + 1e-6)


def item_names(sample: Sample, rows: int) -> list[str]:
    """Returns a name for each of a batch's `rows`, without those that only fill the batch."""
    if len(sample.items) + sample.padding == rows:
        return list(sample.items)
    return [sample.name] if rows == 1 else [f"row {row} of {sample.name}" for row in range(rows)]


def with_picture(sample: Sample, row: int, name: str, caption: str) -> ShownSample:
    """Returns an example with the picture that the model was fed, stretched to the full range of brightness."""
    example, images = ShownSample(sample=name, caption=caption), images_in(sample.feeds)
    if images is not None and row < len(images):
        image = np.nan_to_num(images[row, :, :, :3].astype(np.float32))
        low, high = image.min((0, 1)), image.max((0, 1))
        pixels = (255 * (image - low) / np.where(high > low, high - low, 1)).astype(np.uint8)
        example.picture = data_uri(np.broadcast_to(pixels, (*pixels.shape[:2], 3)), "jpeg")
        example.aspect = image.shape[1] / image.shape[0]
    return example


def data_uri(pixels: NDArray[np.uint8], kind: str) -> str | None:
    """Returns the picture as a data URI, or None without Pillow, which a verdict must not need."""
    with suppress(ImportError):
        from PIL import Image

        image, file = Image.fromarray(np.ascontiguousarray(pixels)), io.BytesIO()
        image.thumbnail((PICTURE_SIDE, PICTURE_SIDE) if kind == "jpeg" else (2 * PICTURE_SIDE, 2 * PICTURE_SIDE))
        image.save(file, kind)
        return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"
    return None
