"""Defines the record of an export that goes into a report."""

from onnx_amp.checks import Check, Record, Status
from onnx_amp.exporters.hub_tasks import FEATURES
from onnx_amp.text import counted

ON_SAMPLES = "export on "
"""Starts the name of the check on the user's samples, which goes on with their number."""


class Export(Record):
    source: str
    """The source as the user or the recipe wrote it. For a module, it is the class name."""
    exporter: str
    """The exporter, such as "PyTorch 2.13.0 (dynamo)". It is "none" for a model that was ONNX already."""
    path: str
    size: int
    """The model's size in bytes, external data included."""
    opset: int
    inputs: list[str]
    """The inputs, each spelt like "pixel_values: float32[batch, 3, 224, 224]"."""
    outputs: list[str]
    task: str | None = None
    revision: str | None = None
    """The hub commit that the weights came from."""
    left_out: str | None = None
    """The part of the checkpoint that the graph lacks, such as "the head of BertForMaskedLM"."""
    batchnorms: int = 0
    """The number of BatchNormalization nodes left in the graph."""
    folded_batchnorms: int = 0
    checks: list[Check] = []
    """The ONNX model's outputs against the framework's, for each input shape tried and for the user's samples."""
    notes: list[str] = []
    """What the user should know: a fallback, a mode or type that was changed, untrained weights."""

    @property
    def where_matched(self) -> str:
        """Returns a phrase such as "at 3 shapes and on 16 samples". It is empty if no check passed."""
        passed = [check.name for check in self.checks if check.status is Status.PASSED]
        samples = [f"on {name.removeprefix(ON_SAMPLES)}" for name in passed if name.startswith(ON_SAMPLES)]
        shapes = len(passed) - len(samples)
        return " and ".join([f"at {counted(shapes, 'shape')}", *samples] if shapes else samples)

    @property
    def is_encoder_alone(self) -> bool:
        """Returns whether this is the encoder of a hub model, whose decoder a whole export would have too."""
        return self.task == FEATURES.name and (self.left_out or "").startswith("the decoder of ")
