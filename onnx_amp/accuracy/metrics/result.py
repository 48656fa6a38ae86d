"""What a comparison of two models puts in a report."""

from enum import StrEnum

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


class OutputResult(Record):
    name: str
    kind: Kind
    drift: float | None
    """Relative L2 over all samples: infinite after a new NaN or a changed shape, None if discrete."""
    worst_samples: list[SampleFigure] = []
    """The samples that drift or mismatch most, worst first."""
    metrics: dict[str, Figure] = {}
    """By the name that `--metric` takes, drift included."""
    new_nans: int = 0
    new_infinities: int = 0


class Validation(Record):
    runtime: str
    data: str
    samples: int
    """How many times each model ran. A sample may be a batch."""
    weak_evidence: bool = False
    """The inputs were synthetic, so a pass says little about real ones."""
    outputs: list[OutputResult] = []
    checks: list[Check] = []
    notes: list[str] = []
    excess: float = 0.0
    """The worst check's measured error over its allowance: at most 1 exactly when all pass."""
    smooth_drift: float = 0.0
    """The worst float output's drift, or infinity if any output is broken."""

    @property
    def passed(self) -> bool:
        return all(check.status is not Status.FAILED for check in self.checks)

    @property
    def drift(self) -> float:
        """The worst output's drift; 0 when no output is floating-point."""
        return max((output.drift for output in self.outputs if output.drift is not None), default=0.0)
