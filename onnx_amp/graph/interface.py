"""What a model takes and gives."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from onnx_amp.graph.maps import holds_maps
from onnx_amp.options.shapes import names_an_axis

_BATCH_AXIS = re.compile(r"batch|^(n|b|bs|bsz|s\d+|unk_*\d*|none)$|dynamic|dim_?\d", re.IGNORECASE)

Dim = int | str | None
"""A size, the name of a dynamic dimension, or an unnamed dynamic one."""


@dataclass(frozen=True)
class TensorSpec:
    name: str
    dtype: np.dtype[Any] | None
    """This is None if the type is not declared. BF16 is `ml_dtypes.bfloat16`."""
    shape: tuple[Dim, ...] | None
    """This is None if even the rank is unknown."""
    has_default: bool = False
    """An initializer stands in when the input is not fed."""
    is_tensor: bool = True
    """This is False for a sequence or an optional."""
    is_optional: bool = False
    """The graph itself asks whether it was fed."""

    @property
    def has_dynamic_rows(self) -> bool:
        """Returns whether it has a first axis, whose size is not fixed."""
        return bool(self.shape and not isinstance(self.shape[0], int))

    def __str__(self) -> str:
        dims = "..." if self.shape is None else ", ".join("?" if d is None else str(d) for d in self.shape)
        return f"{self.name}: {self.dtype}[{dims}]"


def input_specs(model: ir.Model) -> list[TensorSpec]:
    return [spec_of(value, has_default=value.is_initializer()) for value in model.graph.inputs]


def output_specs(model: ir.Model) -> list[TensorSpec]:
    return [spec_of(value) for value in model.graph.outputs]


def spec_of(value: ir.Value, *, has_default: bool = False) -> TensorSpec:
    shape = None if value.shape is None else tuple(_dim(dim) for dim in value.shape)
    dtype = value.dtype.numpy() if value.dtype else None
    is_tensor = not (isinstance(value.type, ir.SequenceType | ir.OptionalType) or holds_maps(value))
    return TensorSpec(value.name or "", dtype, shape, has_default, is_tensor, isinstance(value.type, ir.OptionalType))


def is_batched(spec: TensorSpec) -> bool:
    """Returns whether the first axis is named as a batch is, or has no name of the user's."""
    return bool(spec.shape and _BATCH_AXIS.search(str(spec.shape[0])))


def _dim(dim: int | ir.SymbolicDim) -> Dim:
    if isinstance(dim, int):
        return dim if dim >= 0 else None  # some exporters write -1 for a dynamic size
    return dim.value if dim.value and names_an_axis(dim.value) else None
