"""What calibration, the search and diagnosis put in a report."""

from onnx_amp.checks import Record


class TensorPeak(Record):
    """The largest magnitude that a tensor took in the FP32 model, or that it can take."""

    tensor: str
    peak: float
    low: bool
    """Whether the converted model stores the tensor in 16 bits."""


class SearchSummary(Record):
    """What one search did, and on how many samples."""

    trials: int
    seconds: float
    timed_out: bool
    kept: list[str]
    """The nodes that the search moved up: to FP32, or from 8 bits to 16."""
    search_samples: int
    held_out_samples: int
    """The number of samples that the search never saw, which give the reported figures.

    It is 0 if there were too few.
    """


class Quantising(Record):
    """How a model was taken below 16 bits."""

    techniques: list[str]
    """The techniques that lessened the drift, and so were used."""
    search: SearchSummary


class NodeDrift(Record):
    """How far one node's result is from the FP32 model's."""

    node: str
    op: str
    tensor: str
    drift: float
    """The relative L2 error of the node's result against FP32."""
    added: float
    """How much larger that drift is than the drift of the node's inputs."""
    part: float | None = None
    """The node's predicted share of the outputs' squared drift."""


class Finding(Record):
    """The place where a converted model first goes wrong, with the cause and a remedy."""

    node: str
    op: str
    tensor: str
    kind: str
    """One of "overflow", "vanishes" and "accuracy"."""
    cause: str
    remedy: str


class Overflow(Record):
    """A 16-bit product whose result does not fit its type."""

    node: str
    op: str
    peak: float
    """The largest magnitude of its result in the FP32 model."""


class Diagnosis(Record):
    """What a comparison of the two models, tensor by tensor, showed on one sample."""

    runtime: str
    sample: str
    """The sample that was traced: the one with the worst drift."""
    first: Finding | None
    """The first tensor that goes wrong, if one does."""
    overflows: list[Overflow] = []
    """The other 16-bit products whose results do not fit, largest first. An earlier fault can hide them."""
    worst: list[NodeDrift]
    """The nodes with the largest predicted shares of the drift, the worst first.

    With no prediction, those that add most.
    """
    depth: list[NodeDrift]
    """Every traced node, in graph order."""
