"""The bounds found so far, and those that constants and types give."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache

import numpy as np
import onnx_ir as ir

from onnx_amp.analysis.bounds.bound import (
    FRACTION,
    MOST_ELEMENTS,
    UNKNOWN,
    ZERO,
    Bound,
    between,
    compact,
    exactly,
    plus_or_minus,
)
from onnx_amp.analysis.dataflow import Dataflow
from onnx_amp.analysis.sizes import Size
from onnx_amp.graph.constants import Extent, constant_of, measure
from onnx_amp.graph.dtypes import LOW_DTYPES, PRECISIONS, is_float, tensor_dtype
from onnx_amp.options.choices import Precision

_LARGEST_READ = 4 * MOST_ELEMENTS  # A larger constant is bounded only by its least and greatest values.


class KnownBounds:
    """The bounds that the rules read, with the assumptions that reading them has made."""

    def __init__(
        self, flow: Dataflow, precision: Callable[[ir.Node], Precision], fed: Mapping[ir.Value, Bound]
    ) -> None:
        self.flow = flow
        self.precision = precision
        self.found: dict[ir.Value, Bound] = {}
        """The bounds of the computed tensors, and of the inputs and constants that a rule has read."""
        self.fed = fed
        """The bounds that were given for the graph's inputs."""
        self.defaults_read: set[ir.Value] = set()
        """The inputs that were taken to keep their defaults."""
        self.row_limits: dict[int, set[Size]] = {}
        """For each limit, the dynamic sizes that were assumed to lie from 1 to that limit."""

    def of(self, value: ir.Value) -> Bound:
        if (bound := self.found.get(value)) is None:
            bound = self.found[value] = self.fed.get(value) or self._bound_of_constant_or_type(value)
        return bound

    def stored(self, value: ir.Value) -> ir.TensorProtocol | None:
        """Returns the value's content, if it is a constant.

        An input's default counts, unless a range was given for it.
        """
        if value.is_graph_input() and value.is_initializer():
            if value in self.fed or value.graph is not self.flow.model.graph:
                return None
            self.defaults_read.add(value)
            return value.const_value
        return constant_of(value)

    def extent(self, value: ir.Value, tensor: ir.TensorProtocol) -> Extent:
        return self.flow.constants.get(value) or measure([tensor])[0]

    def _bound_of_constant_or_type(self, value: ir.Value) -> Bound:
        tensor, dtype = self.stored(value), tensor_dtype(value)
        if tensor is None and dtype in LOW_DTYPES and dtype and value in self.flow.model.graph.inputs:
            return replace(plus_or_minus(PRECISIONS[dtype].largest), is_rounded=True)
        if tensor is not None and not tensor.size:
            return ZERO
        if tensor is None or dtype is None or not (dtype.is_integer() or is_wide_float(value)):
            return range_of_type(dtype)
        if tensor.size <= _LARGEST_READ:
            numbers = tensor.numpy().astype(np.float64)
            bound, is_mask = compact(exactly(numbers)), np.isneginf(numbers)
            return replace(bound, finite=compact(exactly(np.where(is_mask, 0, numbers)))) if is_mask.any() else bound
        if dtype.is_integer():
            return range_of_type(dtype)
        extent = self.extent(value, tensor)
        return between(extent.low, extent.high) if extent.is_finite else UNKNOWN


def is_wide_float(value: ir.Value) -> bool:
    """Returns whether the value is a float or a double."""
    return is_float(value) or value.dtype is ir.DataType.DOUBLE


@cache
def range_of_type(dtype: ir.DataType | None) -> Bound:
    """Returns the bound that an integer or boolean type gives by itself. Any other type gives none."""
    if dtype is ir.DataType.BOOL:
        return FRACTION
    return between(float(dtype.min), float(dtype.max)) if dtype and dtype.is_integer() else UNKNOWN
