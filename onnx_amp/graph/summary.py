"""How much of a model is 16-bit."""

from onnx_amp.checks import Record
from onnx_amp.precision import Precision


class OpCounts(Record):
    """Nodes of one op type, by the type that they compute in."""

    fp32: int = 0
    fp16: int = 0
    bf16: int = 0
    other: int = 0


class Summary(Record):
    precision: Precision
    """The 16-bit type that the model mostly uses; FP32 when it has none."""
    ops: dict[str, OpCounts]
    casts: int
    """Casts from one floating-point type to another."""
    macs: int
    """Multiply-accumulates of one run; dynamic dimensions take sample or nominal sizes."""
    low_macs: int
    weight_bytes: int
    """Of floating-point constants."""
    low_weight_bytes: int

    @property
    def mac_share(self) -> float:
        return self.low_macs / self.macs if self.macs else 0.0

    @property
    def weight_share(self) -> float:
        return self.low_weight_bytes / self.weight_bytes if self.weight_bytes else 0.0
