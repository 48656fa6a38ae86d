"""Runs a mixed model on the CPU with true 16-bit rounding, and watches for an overflow anywhere inside it.

A division or a Sigmoid turns an infinity into an ordinary number, so the outputs alone need not show one.
"""

from collections.abc import Mapping
from typing import Any

import onnx_ir as ir
from numpy.typing import NDArray

from onnx_amp.execution.calibrate import Probes
from onnx_amp.graph.dtypes import PRECISIONS
from onnx_amp.graph.ops import CAST_OPS, MOVEMENT_OPS, SHAPE_OPS, op_of, ops
from onnx_amp.graph.prepare import Prepared
from onnx_amp.graph.types import forget_inferred_types
from onnx_amp.graph.walk import all_nodes, name_of
from onnx_amp.rewrite.emulation import add_rounding
from onnx_amp.rewrite.expansion import expanded
from onnx_amp.runtimes.cpu import CpuRunner
from onnx_amp.runtimes.runner import Arrays, Runner
from onnx_amp.text import number

EMULATED = "emulated 16-bit storage on the CPU"

_NEVER_GROWING = ops(
    "AveragePool Clip Cos Erf Gelu GlobalAveragePool HardSigmoid HardSwish LeakyRelu Mish ReduceMean Sigmoid Sin "
    "Softmax Softplus Softsign Sqrt Tanh"
)
_ENDS_A_MASK = SHAPE_OPS | ops("Equal Exp ReduceMax Softmax")
_CARRIES_A_MASK = MOVEMENT_OPS | CAST_OPS | ops("Add Clip Div Max Min Mul Sub Sum")


class Emulator(CpuRunner):
    def __init__(self, prepared: Prepared) -> None:
        """Uses up `prepared`."""
        model = expanded(prepared.model)
        self._masks = _only_masking(model)
        self._watched = {
            name_of(each.exact): each
            for each in add_rounding(model)
            if (node := each.exact.producer()) is None or op_of(node) not in _NEVER_GROWING
        }
        self._probes = Probes(model, watched=self._watched.keys(), of_shapes=False)
        forget_inferred_types(model)
        super().__init__(model, name=EMULATED, label=prepared.label, in_order=True)

    def infer(self, feeds: Mapping[str, NDArray[Any]]) -> Arrays:
        results = super().infer(feeds)
        self._probes.collect(results)
        return self._probes.removed_from(results)

    def overflow(self) -> str | None:
        """Describes the first tensor that overflowed since the last call, if one did."""
        measured = self._probes.ranges().tensors
        self._probes.reset()
        for name, found in measured.items():
            tensor = self._watched[name]
            precision = PRECISIONS[tensor.dtype]
            peak = (found._replace(low=0.0) if tensor.exact in self._masks else found).peak
            if peak >= precision.overflow_from and not (tensor.exact in self._masks and found.high < 0):
                return f"'{tensor.name}' reaches {number(peak)}, which overflows {precision.name}"
        return None


def overflow_in(*runners: Runner) -> str | None:
    """Only the emulator can see inside a model."""
    found = [runner.overflow() for runner in runners if isinstance(runner, Emulator)]
    return next(filter(None, found), None)


def _only_masking(model: ir.Model) -> set[ir.Value]:
    """Returns the tensors that lead nowhere but to a Softmax or a maximum. There -inf does what -1e9 does."""
    found: set[ir.Value] = set()

    def takes_a_mask(node: ir.Node) -> bool:
        return op_of(node) in _ENDS_A_MASK or (op_of(node) in _CARRIES_A_MASK and found.issuperset(node.outputs))

    for value in *(value for node in all_nodes(model.graph)[::-1] for value in node.outputs), *model.graph.inputs:
        if not value.is_graph_output() and all(map(takes_a_mask, value.consumers())):
            found.add(value)
    return found
