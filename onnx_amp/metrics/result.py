"""What a comparison of two models puts in a report."""

from enum import StrEnum
from typing import Annotated, Any, Literal

from pydantic import Field, StringConstraints, model_validator

from onnx_amp.checks import Check, Record, Status


class Kind(StrEnum):
    """What an output looks like, which decides the metrics that are reported unasked."""

    CLASSES = "classes"
    """A row of class scores for each item."""
    TOKENS = "tokens"
    """Scores over a vocabulary at each position of a text."""
    EMBEDDING = "embedding"
    TENSOR = "tensor"
    """Any other floating-point output."""
    DISCRETE = "discrete"
    """Integers, booleans or strings."""


class SampleFigure(Record):
    sample: str
    value: float


class Figure(Record):
    """One metric of one output, over all samples."""

    value: float
    text: str
    """The value for a person to read, with its unit, its interval and its two sides."""
    worst: SampleFigure | None = None
    reference: float | None = None
    """For a task metric, each model's own score; `value` is then candidate minus reference."""
    candidate: float | None = None
    interval: tuple[float, float] | None = None
    """The 95% interval of that paired difference."""
    outcomes: dict[str, float] = {}
    """The candidate's score on each item, by a hash of the item. A later release is compared with these."""
    draws: list[float] = []
    """For a score that is no mean over the items, the candidate's score on each seeded resample of them."""
    doubt: str | None = None
    """Why the score may mean nothing: how the output answers the labels was a guess, and was not borne out."""


class OutputResult(Record):
    name: str
    kind: Kind
    drift: float | None
    """Relative L2 over all samples: infinite after a new NaN or a changed shape, None if discrete."""
    drift_limit: float | None = None
    worst_samples: list[SampleFigure] = []
    """The samples that drift or mismatch most, worst first."""
    metrics: dict[str, Figure] = {}
    """By the name that `--metric` takes, drift included."""
    new_nans: int = 0
    new_infinities: int = 0


Picture = Annotated[str, StringConstraints(pattern=r"^data:image/(jpeg|png);base64,[A-Za-z0-9+/=]+$")]


class ShownBox(Record):
    model: Literal["reference", "candidate"]
    corners: tuple[float, float, float, float]
    """Left, top, right and bottom, as shares of the picture."""
    label: str
    score: float
    is_unmatched: bool = False


class Words(Record):
    """A stretch of text that both models gave, or that only one did."""

    model: Literal["both", "reference", "candidate"]
    text: str


class Example(Record):
    """One of a task's worst samples, to be looked at."""

    sample: str
    caption: str
    picture: Picture | None = None
    aspect: float = 1.0
    """Its width over its height."""
    overlay: Picture | None = None
    boxes: list[ShownBox] = []
    words: list[Words] = []


class TaskResult(Record):
    name: str
    """As `--task` spells it."""
    outputs: list[str]
    assumed: str
    """How the outputs were read, and why."""
    replaces_limits: bool
    """Whether its limits took the place of those outputs' elementwise ones."""
    metrics: dict[str, Figure] = {}
    examples: list[Example] = []


class StressResult(Record):
    """One hard input that was derived from the samples."""

    name: str
    drift: float
    broken: bool
    """It gave a new NaN or infinity, overflowed inside the graph, or made the candidate fail."""
    miss: str | None = None
    """The first limit of the budget that it is over, as its check words it."""
    fault: str | None = None
    """Why it fails the verdict, if it does."""


class StepDrift(Record):
    step: int
    """The last of a stretch of steps, counted from 1."""
    drift: float
    """Of the worst output in that stretch."""


class LowSums(Record):
    """The emulator's other figure: with an FP16 accumulator in each product that does not ask for FP32."""

    products: int
    drift: float
    items: int
    """How many samples it was measured on: a few, if they are far within the budget."""


class Validation(Record):
    runtime: str
    emulated: bool = False
    """No GPU ran the candidate."""
    data: str
    samples: int
    """How many times each model ran. A sample may be a batch."""
    items: int | None = None
    """How many separate inputs those runs held."""
    weak_evidence: bool = False
    """The inputs were synthetic, so a pass says little about real ones."""
    outputs: list[OutputResult] = []
    task: TaskResult | None = None
    checks: list[Check] = []
    notes: list[str] = []
    stress: list[StressResult] = []
    steps: list[StepDrift] = []
    """Along a stream, or along the generations."""
    low_sums: LowSums | None = None
    scores_on_all: dict[str, Figure] = {}
    """The labelled metrics on all of the samples, where the other figures are of those that were held out."""
    warnings: list[str] = []
    """Why a pass says less than it seems to."""
    excess: float = 0.0
    """The worst check's measured error over its allowance: at most 1 exactly when all pass."""
    excess_on_samples: float = Field(0.0, exclude=True)
    """The same without the stress inputs."""
    smooth_drift: float = 0.0
    """The worst float output's drift, or infinity if any output is broken."""

    @model_validator(mode="before")
    @classmethod
    def _from_first_release(cls, stored: Any) -> Any:
        """It told an emulated run only by the name of its runtime."""
        if isinstance(stored, dict) and "emulated" not in stored:
            return {**stored, "emulated": str(stored.get("runtime")).startswith("emulated")}
        return stored

    @property
    def drift_limit(self) -> float | None:
        """The limit on the output that drifts most."""
        floats = [output for output in self.outputs if output.drift is not None]
        return max(floats, key=lambda output: output.drift or 0.0).drift_limit if floats else None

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
        """The worst output's drift; 0 when no output is floating-point."""
        return max((output.drift for output in self.outputs if output.drift is not None), default=0.0)
