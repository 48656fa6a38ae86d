"""What an export did, for reports."""

from onnx_amp.checks import Check, Record, Status
from onnx_amp.exporters.hub_tasks import FEATURES
from onnx_amp.text import counted

ON_SAMPLES = "export on "
"""Starts the name of the check on the user's samples, which goes on with their number."""


class Export(Record):
    source: str
    """As the user or the recipe wrote it; the class name for a module."""
    exporter: str
    """Such as "PyTorch 2.13.0 (dynamo)"; "none" for a model that was ONNX already."""
    path: str
    size: int
    """In bytes, external data included."""
    opset: int
    inputs: list[str]
    """Each as "pixel_values: float32[batch, 3, 224, 224]"."""
    outputs: list[str]
    task: str | None = None
    revision: str | None = None
    """The hub commit that the weights came from."""
    left_out: str | None = None
    """The part of the checkpoint that the graph lacks, such as "the head of BertForMaskedLM"."""
    batchnorms: int = 0
    """BatchNormalization nodes left in the graph."""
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
