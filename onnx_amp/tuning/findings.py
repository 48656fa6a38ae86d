"""What calibration, the search and diagnosis put in a report."""

from onnx_amp.checks import Record


class TensorPeak(Record):
    """The largest magnitude that a tensor took in the FP32 model, or that it can take."""

    tensor: str
    peak: float
    low: bool
    """Stored in 16 bits by the converted model."""


class SearchSummary(Record):
    trials: int
    seconds: float
    timed_out: bool
    kept: list[str]
    """The nodes that the search moved up: to FP32, or from 8 bits to 16."""
    search_samples: int
    held_out_samples: int
    """Samples that the search never saw, which the reported figures come from; 0 when there were too few."""


class Quantising(Record):
    techniques: list[str]
    """Those that lessened the drift, and were used."""
    search: SearchSummary


class NodeDrift(Record):
    node: str
    op: str
    tensor: str
    drift: float
    """Relative L2 of the node's result against FP32."""
    added: float
    """How much of that the node added to the drift of its inputs."""
    part: float | None = None
    """This is the node's predicted share in the squared drift of the outputs."""


class Finding(Record):
    node: str
    op: str
    tensor: str
    kind: str
    """overflow, vanishes or accuracy."""
    cause: str
    remedy: str


class Overflow(Record):
    node: str
    op: str
    peak: float
    """Of its result in the FP32 model."""


class Diagnosis(Record):
    runtime: str
    sample: str
    """The sample that was traced: the one with the worst drift."""
    first: Finding | None
    """The first tensor that goes wrong, if one does."""
    overflows: list[Overflow] = []
    """The other 16-bit products whose results do not fit, largest first. An earlier fault can hide them."""
    worst: list[NodeDrift]
    """These nodes have the largest parts in the drift, or add the most where none is predicted. The worst is first."""
    depth: list[NodeDrift]
    """Every traced node, in graph order."""
