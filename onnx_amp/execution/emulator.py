"""Runs a mixed model on the CPU with true 16-bit rounding, and watches for an overflow anywhere inside it.

A division or a Sigmoid turns an infinity into an ordinary number, so the outputs alone need not show one.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import onnx_ir as ir
from numpy.typing import NDArray

from onnx_amp.execution.observers import Probes
from onnx_amp.execution.ranges import RangeObserver
from onnx_amp.graph.dtypes import PRECISIONS
from onnx_amp.graph.eight_bit import is_token_scaling
from onnx_amp.graph.ops import CAST_OPS, MOVEMENT_OPS, SHAPE_OPS, op_of, ops
from onnx_amp.graph.prepare import Prepared, prepare
from onnx_amp.graph.walk import all_nodes, name_of
from onnx_amp.rewrite.emulation import add_rounding, emulate
from onnx_amp.rewrite.expansion import expanded
from onnx_amp.runtimes.cpu import CpuRunner
from onnx_amp.runtimes.runner import Arrays, Candidate, Runner
from onnx_amp.text import number

EMULATED = "emulated 16-bit storage on the CPU"
EMULATION_NOTE = "Emulation rounds every 16-bit tensor. It does not model what an engine fuses."

# These operators cannot overflow unless their input has, so their results are not watched.
_NEVER_GROWING = ops(
    "AveragePool Clip Cos Erf Gelu GlobalAveragePool HardSigmoid HardSwish LeakyRelu Mish ReduceMean Sigmoid Sin "
    "Softmax Softplus Softsign Sqrt Tanh"
)
_ENDS_A_MASK = SHAPE_OPS | ops("Equal Exp ReduceMax Softmax")
_CARRIES_A_MASK = MOVEMENT_OPS | CAST_OPS | ops("Add Clip Div Max Min Mul Sub Sum")


class Emulator(CpuRunner):
    """Runs a mixed model with its products summed in FP32, which is the best that a kernel does."""

    is_emulated = True

    def __init__(self, prepared: Prepared) -> None:
        """The graph of `prepared` is changed, and cannot be used afterwards."""
        model = expanded(prepared.model)
        self._masks = _only_masking(model)
        by_peaks = set(filter(is_token_scaling, all_nodes(model.graph)))
        self._watched = {
            name_of(each.exact): each
            for each in add_rounding(model)
            if (node := each.exact.producer()) is None or not (op_of(node) in _NEVER_GROWING or node in by_peaks)
        }
        self._ranges = RangeObserver(self._watched.keys())
        self._probes = Probes(model, [self._ranges])
        super().__init__(model, name=EMULATED, label=prepared.label, in_order=True)

    @classmethod
    def open(cls, candidate: Candidate, feeds: Iterable[Arrays], *, sums_in_fp16: bool = False) -> Runner:
        prepared = candidate if isinstance(candidate, Prepared) else prepare(candidate)
        return _SummingInFp16(prepared) if sums_in_fp16 else cls(prepared)

    def infer(self, feeds: Mapping[str, NDArray[Any]]) -> Arrays:
        results = super().infer(feeds)
        self._probes.show(dict(feeds), results)
        return self._probes.removed_from(results)

    def overflow(self) -> str | None:
        measured = self._ranges.ranges()
        self._ranges.reset()
        for name, found in measured.items():
            tensor = self._watched[name]
            precision = PRECISIONS[tensor.dtype]
            peak = (found._replace(low=0.0) if tensor.exact in self._masks else found).peak
            if peak >= precision.overflow_from and not (tensor.exact in self._masks and found.high < 0):
                return f"'{tensor.name}' reaches {number(peak)}, which overflows {precision.name}"
        return None


class _SummingInFp16(CpuRunner):
    """Runs a mixed model with FP16 accumulators.

    Those are slow to emulate, so it does not also watch for an overflow.
    """

    is_emulated = True

    def __init__(self, prepared: Prepared) -> None:
        name = "emulated 16-bit storage and accumulators on the CPU"
        super().__init__(emulate(prepared, sums_in_fp16=True), name=name, label=prepared.label)


def _only_masking(model: ir.Model) -> set[ir.Value]:
    """Returns the tensors that lead nowhere but to a Softmax or a maximum. There -inf does what -1e9 does."""
    found: set[ir.Value] = set()

    def takes_a_mask(node: ir.Node) -> bool:
        return op_of(node) in _ENDS_A_MASK or (op_of(node) in _CARRIES_A_MASK and found.issuperset(node.outputs))

    for value in *(value for node in all_nodes(model.graph)[::-1] for value in node.outputs), *model.graph.inputs:
        if not value.is_graph_output() and all(map(takes_a_mask, value.consumers())):
            found.add(value)
    return found
