"""What calibration measured."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple


class TensorRange(NamedTuple):
    low: float
    high: float

    @property
    def peak(self) -> float:
        """The larger magnitude of the finite ends. An infinite end is a mask, which every type holds."""
        return max((abs(end) for end in self if math.isfinite(end)), default=0.0)


@dataclass(frozen=True)
class Ranges:
    tensors: dict[str, TensorRange] = field(default_factory=dict)
    """By tensor name, over all samples. A tensor that was never computed, or always empty, is absent."""
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """The first sample's shapes of the operands and results of multiply-accumulate nodes."""
