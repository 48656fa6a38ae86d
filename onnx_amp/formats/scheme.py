"""The number formats that need a scale. All that the rest of the package knows of one is in its `Scheme`.

`--help` lists these formats, so this module imports nothing of the package, and NumPy only when it computes.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import TYPE_CHECKING, Any, Self

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, NDArray


LEAST_TOKEN_PEAK = 2.0**-14
"""A token counts as at least this large, so that one of zeros can be divided by its peak."""
_BLOCKS = 64, 32, 16


class Granularity(StrEnum):
    """What one scale covers."""

    TENSOR = "tensor"
    CHANNEL = "channel"
    TOKEN = "token"
    """Each vector that a matrix product reads has its own, which the graph finds at run time."""
    BLOCK = "block"
    """Each output's weights have one for every few inputs."""


@dataclass(frozen=True, kw_only=True)
class Scheme:
    """How one operand is stored: each element is a number of `dtype` times an FP16 scale, symmetric about zero."""

    name: str
    """`--precision`, plans and reports call it this."""
    dtype: str
    """The name of its type in NumPy or ml_dtypes, which also gives its type in ONNX."""
    bits: int
    largest: float
    is_integer: bool
    """An integer type rounds to steps of one size, and a floating-point type to a number of digits."""
    least_opset: int
    """The first opset whose QuantizeLinear has this type with an FP16 scale."""
    default_drift: float
    """The relative L2 budget that applies when the user states none."""
    tensorrt_type: str
    """A regular expression for its type in an engine's listing."""
    alignment: int = 1
    """TensorRT has a kernel only for a layer whose two channel counts are multiples of this."""
    most_taps: float = math.inf
    """TensorRT has no kernel for a convolution whose window has more elements."""
    least_capability: float = 0.0
    """The oldest compute capability that has it, or zero if every GPU has."""
    granularity: Granularity = Granularity.TENSOR

    def __str__(self) -> str:
        """Returns its spelling in a plan: "int8" has one scale, and "int8 per channel" has one for each channel."""
        return self.name if self.granularity is Granularity.TENSOR else f"{self.name} per {self.granularity}"

    @staticmethod
    def parse(spelling: object) -> Scheme:
        known = {str(scheme.per(each)): scheme.per(each) for scheme in SCHEMES.values() for each in Granularity}
        if str(spelling) not in known:
            raise ValueError(f"it must be one of {', '.join(map(repr, known))}")
        return known[str(spelling)]

    def per(self, granularity: Granularity) -> Self:
        return replace(self, granularity=granularity)

    @property
    def lowest(self) -> float:
        """Returns the most negative value. An integer type has one more step below zero than above."""
        return -self.largest - 1 if self.is_integer else -self.largest

    @property
    def is_for_weights(self) -> bool:
        """Returns whether only weights can have it. A plan that asks for such a scheme computes in FP16."""
        return self.granularity in (Granularity.CHANNEL, Granularity.BLOCK)

    @property
    def widths(self) -> list[Scheme]:
        """Returns what a layer's weights may have in a plan that asks for this scheme, the fewest bits first."""
        return [self, SCHEMES["int8"].per(Granularity.CHANNEL)] if self.bits < 8 else [self]

    @staticmethod
    def block_for(inputs: int) -> int:
        """Returns the size of a block, or 0 if none fits.

        TensorRT takes only whole blocks, and unpacks them inside the product only if there are several.
        """
        return next((size for size in _BLOCKS if inputs % size == 0 and inputs > size), 0)

    def scale_for(self, peak: ArrayLike) -> NDArray[Any]:
        """Returns the least FP16 scale, above zero, at which the peak fits."""
        import numpy as np

        exact = np.asarray(peak, np.float32) / np.float32(self.largest)
        scale = exact.astype(np.float16)
        return np.where((scale < exact) | (scale == 0), np.nextafter(scale, np.float16(np.inf)), scale)

    @property
    def token_scale(self) -> float:
        """Returns the scale of a token that has been divided by its peak."""
        return float(self.scale_for(1.0))

    def scales(self, weights: NDArray[Any]) -> NDArray[Any]:
        """Returns the scales at which no weight is clipped. Weights are [outputs, inputs, taps], here and below."""
        axes = (1, 2) if self.granularity is Granularity.CHANNEL else None
        return self.scale_for(weights.max(axes).clip(-weights.min(axes)))

    def stored(self, weights: NDArray[Any], scales: NDArray[Any]) -> NDArray[Any]:
        """Returns the weights in this type, rounded to nearest."""
        import ml_dtypes  # noqa: F401  It gives NumPy the names of its types.

        scaled: NDArray[Any] = weights / scales.astype("float32").reshape(-1, 1, 1)
        return (scaled.round() if self.is_integer else scaled).astype(self.dtype)

    def rounded(self, activation: NDArray[Any], scale: float | None) -> NDArray[Any]:
        """Returns an FP32 activation as it reads after it has been clipped and stored. Tokens need no `scale`."""
        import numpy as np

        step: Any = np.float32(scale or self.token_scale)
        if self.granularity is Granularity.TOKEN:
            step = step * np.abs(activation).max(-1, keepdims=True, initial=LEAST_TOKEN_PEAK)
        steps: NDArray[Any] = activation / step
        steps.clip(self.lowest, self.largest, out=steps)
        steps = steps.round(out=steps) if self.is_integer else steps.astype(self.dtype).astype("float32")
        steps *= step
        return steps

    def restored(self, weights: NDArray[Any]) -> NDArray[Any]:
        """Returns the FP32 weights that a layer computes with, once these have been stored."""
        scales = self.scales(weights)
        steps: NDArray[Any] = self.stored(weights, scales).astype("float32")
        steps *= scales.astype("float32").reshape(-1, 1, 1)
        return steps


_ALL = (
    Scheme(
        name="int8",
        dtype="int8",
        bits=8,
        largest=127.0,
        is_integer=True,
        least_opset=19,
        default_drift=2e-2,
        tensorrt_type=r"\b(?:Int8|INT8)\b",
    ),
    Scheme(
        name="fp8",
        dtype="float8_e4m3fn",
        bits=8,
        largest=448.0,
        is_integer=False,
        least_opset=19,
        default_drift=2e-2,
        tensorrt_type=r"\bFP8",
        alignment=16,
        most_taps=32,
        least_capability=8.9,
    ),
    Scheme(
        name="int4",
        dtype="int4",
        bits=4,
        largest=7.0,
        is_integer=True,
        least_opset=21,
        default_drift=2e-2,
        tensorrt_type=r"\b(?:Int4|INT4)\b",
        granularity=Granularity.BLOCK,
    ),
)
SCHEMES = {scheme.name: scheme for scheme in _ALL}
