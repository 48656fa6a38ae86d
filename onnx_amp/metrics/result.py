"""Defines the records that a comparison of two models puts in a report."""

from collections.abc import Callable
from enum import StrEnum
from typing import Annotated, Literal, Self

from pydantic import Field, StringConstraints, model_validator

from onnx_amp.checks import Check, Record, Status
from onnx_amp.formats.migrations import migrate_validation
from onnx_amp.text import number


class Kind(StrEnum):
    """Says what an output looks like, which decides the metrics that are reported unasked."""

    CLASSES = "classes"
    """The output has a row of class scores for each item."""
    TOKENS = "tokens"
    """The output has scores over a vocabulary at each position of a text."""
    EMBEDDING = "embedding"
    TENSOR = "tensor"
    """The output has floats, and is of none of the other kinds."""
    DISCRETE = "discrete"
    """The output has integers, booleans or strings."""


class SampleFigure(Record):
    sample: str
    value: float


class Figure(Record):
    """Holds one metric of one output, over all samples."""

    value: float
    text: str
    """Spells the value for a person to read, with its unit, its interval and its two sides."""
    worst: SampleFigure | None = None
    reference: float | None = None
    """For a task metric, this and `candidate` are each model's own score. `value` is then their difference."""
    candidate: float | None = None
    interval: tuple[float, float] | None = None
    """Holds the 95% interval of that paired difference."""
    outcomes: dict[str, float] = {}
    """Holds the candidate's score on each item, by a hash of the item. A later release is compared with these."""
    draws: list[float] = []
    """Holds the candidate's score on each seeded resample of the items, for a score that is no mean over them."""
    doubt: str | None = None
    """Says why the score may mean nothing: how the output answers the labels was a guess that did not hold."""

    @classmethod
    def of(cls, value: float, show: Callable[[float], str] = number, worst: SampleFigure | None = None) -> Self:
        """Returns a figure whose text is only its value, as `show` spells it."""
        return cls(value=value, text=show(value), worst=worst)


class OutputResult(Record):
    name: str
    kind: Kind
    drift: float | None
    """Holds the relative L2 error over all samples.

    It is infinite after a new NaN or a changed shape, and None for a discrete output.
    """
    drift_limit: float | None = None
    worst_samples: list[SampleFigure] = []
    """Lists the samples that drift or mismatch most, worst first."""
    metrics: dict[str, Figure] = {}
    """Holds each figure, drift included, by the name that `--metric` takes."""
    new_nans: int = 0
    new_infinities: int = 0


DataUri = Annotated[str, StringConstraints(pattern=r"^data:image/(jpeg|png);base64,[A-Za-z0-9+/=]+$")]


class ShownBox(Record):
    model: Literal["reference", "candidate"]
    corners: tuple[float, float, float, float]
    """Gives the left, top, right and bottom sides, as shares of the picture."""
    label: str
    score: float
    is_unmatched: bool = False


class Words(Record):
    """Holds a stretch of text that both models gave, or that only one did."""

    model: Literal["both", "reference", "candidate"]
    text: str


class Panel(Record):
    """Holds one of several pictures that are shown side by side."""

    label: str
    picture: DataUri


class ShownSample(Record):
    """Holds one of a task's worst samples, for a reader to look at."""

    sample: str
    caption: str
    picture: DataUri | None = None
    aspect: float = 1.0
    """Gives the picture's width over its height."""
    overlay: DataUri | None = None
    boxes: list[ShownBox] = []
    words: list[Words] = []
    panels: list[Panel] = []


class TaskResult(Record):
    name: str
    """Names the task as `--task` spells it."""
    outputs: list[str]
    assumed: str
    """Says how the outputs were read, and why."""
    replaces_limits: bool
    """Says whether the task's limits took the place of those outputs' elementwise ones."""
    metrics: dict[str, Figure] = {}
    examples: list[ShownSample] = []


class StressResult(Record):
    """Holds the result on one hard input that was derived from the samples."""

    name: str
    drift: float
    broken: bool
    """The input gave a new NaN or infinity, overflowed inside the graph, or made the candidate fail."""
    miss: str | None = None
    """Names the first limit of the budget that the result is over, in the words of its check."""
    fault: str | None = None
    """Says why this input fails the verdict, if it does."""


class StepDrift(Record):
    step: int
    """Gives the last step of a stretch, counted from 1."""
    drift: float
    """Gives the drift of the worst output in that stretch."""


class LowSums(Record):
    """Holds the emulator's second figure, with an FP16 accumulator in each product that does not ask for FP32."""

    products: int
    drift: float
    items: int
    """Counts the samples that it was measured on. A few are enough if they are far within the budget."""


class Validation(Record):
    runtime: str
    emulated: bool = False
    """No GPU ran the candidate."""
    data: str
    samples: int
    """Counts the runs of each model. A sample may be a batch."""
    items: int | None = None
    """Counts the separate inputs that those runs held."""
    weak_evidence: bool = False
    """The inputs were synthetic, so a pass says little about real ones."""
    outputs: list[OutputResult] = []
    task: TaskResult | None = None
    checks: list[Check] = []
    notes: list[str] = []
    stress: list[StressResult] = []
    steps: list[StepDrift] = []
    """Holds the drift along a stream, or along the generations."""
    low_sums: LowSums | None = None
    scores_on_all: dict[str, Figure] = {}
    """Holds the labelled metrics on all of the samples, where the other figures are of those that were held out."""
    drift_on_all: float | None = None
    """Gives the drift on all of the samples, where the other figures are of those that were held out."""
    warnings: list[str] = []
    """Explains why a pass says less than it seems to."""
    excess: float = 0.0
    """Gives the worst check's measured error over its allowance. It is at most 1 exactly when all pass."""
    nearest_check: str | None = None
    """Names the check on the samples that has used the largest share of its allowance."""
    excess_on_samples: float = Field(0.0, exclude=True)
    """Gives the same ratio without the stress inputs."""
    smooth_drift: float = 0.0
    """Gives the worst float output's drift, or infinity if any output is broken."""

    _migrate = model_validator(mode="before")(migrate_validation)

    @property
    def drift_limit(self) -> float | None:
        """Returns the limit on the output that drifts most."""
        floats = [output for output in self.outputs if output.drift is not None]
        return max(floats, key=lambda output: output.drift or 0.0).drift_limit if floats else None

    @property
    def is_judged_by_task(self) -> bool:
        return self.task is not None and self.task.replaces_limits

    @property
    def passed(self) -> bool:
        return all(check.status is not Status.FAILED for check in self.checks)

    def figures(self) -> list[tuple[str, str, Figure]]:
        """Returns each figure after the names of its metric and its output. The task's come first."""
        owners = [(self.task.outputs[0], self.task.metrics)] if self.task else []
        owners += [(output.name, output.metrics) for output in self.outputs]
        return [(metric, output, figure) for output, metrics in owners for metric, figure in metrics.items()]

    def scores(self) -> dict[str, Figure]:
        """Returns the labelled metrics on all of the samples, by names such as "accuracy of logits"."""
        labelled = {
            f"{metric} of {output}": each for metric, output, each in self.figures() if each.candidate is not None
        }
        return self.scores_on_all or labelled

    def fails_only(self, name: str) -> bool:
        return [check.name for check in self.checks if check.status is Status.FAILED] == [name]

    @property
    def drift(self) -> float:
        """Returns the worst output's drift, or 0 when no output is floating-point."""
        return max((output.drift for output in self.outputs if output.drift is not None), default=0.0)

    @property
    def steady_drift(self) -> float:
        """Returns a figure by which two runs can be compared. The worst part's drift is too unsteady for that."""
        return self.drift or self.smooth_drift
