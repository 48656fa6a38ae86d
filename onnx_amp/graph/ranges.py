"""What calibration measured."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import onnx_ir as ir


class TensorRange(NamedTuple):
    low: float
    high: float

    @property
    def peak(self) -> float:
        """Returns the larger magnitude of the finite ends. An infinite end is a mask, which every type holds."""
        return max((abs(end) for end in self if math.isfinite(end)), default=0.0)


@dataclass(frozen=True)
class Ranges:
    tensors: dict[str, TensorRange] = field(default_factory=dict)
    """These are the ranges over all samples, by tensor name.

    A tensor that was never computed, or always empty, is absent.
    """
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """These are the largest sample's shapes of the operands and results of multiply-accumulate nodes."""

    def has(self, value: ir.Value) -> bool:
        return value.name in self.tensors

    def peak(self, value: ir.Value) -> float:
        return self.tensors[value.name or ""].peak

    def covers(self, node: ir.Node) -> bool:
        """Returns whether a sample ran the node, as none does in an idle branch or in a loop with no steps."""
        # The node of a loop's body reads outer tensors too, so those say nothing of it.
        floats = [value for value in node.outputs if value.dtype is ir.DataType.FLOAT]
        return any(map(self.has, floats)) if floats else bool(self.tensors)
