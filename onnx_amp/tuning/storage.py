"""Says which tensors of an FP32 graph a plan rounds to 16 bits, so that NumPy can round the same ones."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnx_amp.graph.casting import rounded_to
from onnx_amp.graph.dtypes import DTYPES, is_float
from onnx_amp.graph.ops import CAST_OPS, EXACT_OPS, op_of
from onnx_amp.graph.signatures import Slots, slots_for
from onnx_amp.graph.walk import name_of
from onnx_amp.options.choices import Precision

Rescaling = tuple[int, int] | None
"""The powers of two by which a product's two operands are divided, as in `Decision.shifts`."""


class Storage:
    """Says where a plan rounds, and rounds an array as the plan would."""

    def __init__(
        self,
        model: ir.Model,
        precision: Precision,
        low: Mapping[str, Rescaling],
        is_constant: Callable[[ir.Value], bool],
    ) -> None:
        """`low` names the 16-bit nodes, each with the shifts that rescale it."""
        self._dtype, self._low, self._is_constant = DTYPES[precision], low, is_constant
        self._opsets = model.opset_imports
        self._slots = cache(self._slots_of)

    def rounds_input(self, node: ir.Node, index: int) -> bool:
        return index in self._slots(node).inputs

    def rounds_result(self, value: ir.Value) -> bool:
        producer = value.producer()
        return producer is not None and value.index() in self._slots(producer).outputs

    def is_moved(self, value: ir.Value) -> bool:
        """Returns whether the tensor only holds values of an earlier one, which rounding twice does not change."""
        if (node := value.producer()) is None:
            return False
        has_a_source = any(each and is_float(each) and not self._is_constant(each) for each in node.inputs)
        return op_of(node) == "If" or (op_of(node) in EXACT_OPS | CAST_OPS and has_a_source)

    def shift(self, node: ir.Node, index: int) -> int:
        """Returns the power of two by which an input is divided before it is rounded.

        A bias is shifted as the result is.
        """
        shifts = self._low.get(name_of(node)) or (0, 0)
        return shifts[index] if index < len(shifts) else sum(shifts)

    def shift_of_result(self, value: ir.Value) -> int:
        producer = value.producer()
        return sum(self._low.get(name_of(producer)) or ()) if producer else 0

    def rounded(self, tensor: NDArray[Any], shift: int = 0) -> NDArray[Any]:
        """Returns an FP32 tensor as it is after being divided by 2 ** shift, stored in 16 bits, and multiplied back."""
        if tensor.dtype != np.float32:
            return tensor
        return np.ldexp(self.rounded(np.ldexp(tensor, -shift)), shift) if shift else rounded_to(tensor, self._dtype)

    def _slots_of(self, node: ir.Node) -> Slots:
        is_low = node.name in self._low and op_of(node) != "If"
        return (slots_for(node, self._dtype, self._opsets) if is_low else None) or Slots((), ())
