"""Counts how much of a model is in each number format."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from typing import Any

import onnx_ir as ir
from pydantic import create_model

from onnx_amp.checks import Check, Record
from onnx_amp.formats.scheme import Scheme
from onnx_amp.graph.constants import constant_of
from onnx_amp.graph.cost import uncounted
from onnx_amp.graph.dtypes import FLOAT, LOW_DTYPES, PRECISIONS, tensor_dtype
from onnx_amp.graph.eight_bit import DEQUANTIZERS, scheme_of_product
from onnx_amp.graph.ops import LINEAR_OPS, MAC_OPS, op_of
from onnx_amp.graph.packed import packed_bits
from onnx_amp.graph.products import low_type_around
from onnx_amp.graph.walk import all_nodes, all_values, name_of
from onnx_amp.options.choices import Precision, PrecisionName, Target
from onnx_amp.text import percent, some

_COUNTS: dict[str, Any] = dict.fromkeys([*map(str, PrecisionName), "other"], (int, 0))


class OpCounts(create_model("Counts", __base__=Record, **_COUNTS)):  # type: ignore[misc]
    """Nodes of one op type, by the type that they compute in."""

    @property
    def low(self) -> int:
        """Returns how many are in 16 bits or fewer."""
        return sum(getattr(self, name) for name in PrecisionName if name is not PrecisionName.FP32)


class Summary(Record):
    precision: Precision
    """The 16-bit type that the model mostly uses; FP32 when it has none."""
    ops: dict[str, OpCounts]
    casts: int
    """This counts the Casts from one floating-point type to another."""
    macs: int
    """This counts the multiply-accumulates of one run. Dynamic dimensions take a sample's size or a nominal one."""
    low_macs: int
    """This counts the multiply-accumulates in 16 bits or fewer."""
    eight_bit_macs: int = 0
    packed_macs: dict[int, int] = {}
    """This counts the multiply-accumulates of floating-point products with packed weights, by the bits of a weight."""
    uncounted: list[str] = []
    """The op types whose work could only be estimated, or not counted at all."""
    fp32_accumulators: int = 0
    """This counts the 16-bit products that ask for an FP32 accumulator."""
    weight_bytes: int
    """This is the size of the floating-point constants and the quantised weights."""
    low_weight_bytes: int
    bytes_by_bits: dict[int, int] = {}
    """The weights' bytes, by the bits of each element. Scales count under their own type."""

    @classmethod
    def joined(cls, parts: Collection["Summary"]) -> "Summary":
        """Returns the summary of a folder's graphs together."""
        ops: defaultdict[str, Counter[str]] = defaultdict(Counter)
        for op, nodes in (entry for part in parts for entry in part.ops.items()):
            ops[op].update(nodes.model_dump())
        counts = cls.model_fields.keys() - {"precision", "ops", "uncounted", "packed_macs", "bytes_by_bits"}
        totals: dict[str, Any] = {name: sum(getattr(part, name) for part in parts) for name in counts}
        for name in "packed_macs", "bytes_by_bits":
            totals[name] = sum((Counter(getattr(part, name)) for part in parts), Counter[int]())
        totals["uncounted"] = sorted({op for part in parts for op in part.uncounted})
        precision = next((part.precision for part in parts if part.precision is not Precision.FP32), Precision.FP32)
        return cls(precision=precision, ops={op: OpCounts(**ops[op]) for op in sorted(ops)}, **totals)

    @property
    def mac_share(self) -> float:
        return self.low_macs / self.macs if self.macs else 0.0

    @property
    def eight_bit_share(self) -> float:
        return self.eight_bit_macs / self.macs if self.macs else 0.0

    def share_in(self, scheme: Scheme | None) -> float:
        """Returns the share of the work that is in the scheme or in fewer bits, or with None in 16 bits or fewer."""
        if scheme is None or not scheme.is_for_weights:
            return self.eight_bit_share if scheme else self.mac_share
        return sum(macs for bits, macs in self.packed_macs.items() if bits <= scheme.bits) / (self.macs or 1)

    @property
    def eight_bit(self) -> PrecisionName | None:
        used = (name for name in PrecisionName if any(getattr(nodes, name) for nodes in self.ops.values()))
        return next((name for name in used if name.scheme), None)

    @property
    def weight_share(self) -> float:
        return self.low_weight_bytes / self.weight_bytes if self.weight_bytes else 0.0


def precision_of(node: ir.Node, target: Target = Target.TENSORRT) -> Precision | None:
    """Returns the type of the node's first float result, or else input. An accumulator does not count."""
    if target.covers(Target.TENSORRT) and (around := low_type_around(node)):
        return PRECISIONS[around]
    for value in *node.outputs, *node.inputs:
        if (dtype := tensor_dtype(value)) in PRECISIONS:
            return PRECISIONS[dtype]
    return None


def low_precision_of(model: ir.Model) -> Precision:
    """Returns the type that most of the model's 16-bit values have, or FP32 when there are none."""
    return _commonest_low(all_values(model.graph))


def _commonest_low(values: list[ir.Value]) -> Precision:
    dtypes = Counter([value.dtype for value in values])
    return next((PRECISIONS[dtype] for dtype, _ in dtypes.most_common() if dtype in LOW_DTYPES), Precision.FP32)


def summarize(model: ir.Model, macs: Mapping[str, int], target: Target = Target.TENSORRT) -> Summary:
    """Counts the nodes, work and weights in each format.

    `model` has its types filled in, and `macs` is by node name.
    """
    ops: defaultdict[str, Counter[str]] = defaultdict(Counter)
    casts = low_macs = eight_bit_macs = accumulators = 0
    nodes = all_nodes(model.graph)
    values = all_values(model.graph, nodes)
    stored = [value.const_value for value in values]
    packed_macs, bytes_by_bits = Counter[int](), Counter[int]()
    for node in nodes:
        op = op_of(node)
        if op in MAC_OPS and (bits := packed_bits(node)):
            packed_macs[bits] += macs.get(name_of(node), 0)
        scheme, precision = scheme_of_product(node), precision_of(node, target)
        ops[op][scheme.name if scheme else precision or "other"] += 1
        if scheme:
            eight_bit_macs += macs.get(name_of(node), 0)
        elif op == "Cast":
            ends = {tensor_dtype(node.inputs[0]), tensor_dtype(node.outputs[0])}
            casts += len(ends & PRECISIONS.keys()) == 2
        elif op == "Constant" and node.outputs[0].const_value is None:
            stored.append(constant_of(node.outputs[0]))
        elif precision is not Precision.FP32 and precision is not None:
            low_macs += macs.get(name_of(node), 0)
            accumulators += op in LINEAR_OPS and tensor_dtype(node.outputs[0]) is FLOAT
    weights = [tensor for tensor in stored if tensor is not None and tensor.dtype in PRECISIONS]
    quantised = {node.inputs[0] for node in nodes if op_of(node) in DEQUANTIZERS}
    weights += [tensor for value in quantised if (tensor := constant_of(value)) is not None]
    for tensor in weights:
        bytes_by_bits[tensor.dtype.bitwidth] += tensor.nbytes
    return Summary(
        packed_macs=packed_macs,
        bytes_by_bits=bytes_by_bits,
        precision=_commonest_low(values),
        ops={op: OpCounts(**counts) for op, counts in sorted(ops.items())},
        casts=casts,
        macs=sum(macs.values()),
        low_macs=low_macs + eight_bit_macs,
        eight_bit_macs=eight_bit_macs,
        uncounted=sorted(set(uncounted(nodes))),
        fp32_accumulators=accumulators,
        weight_bytes=bytes_by_bits.total(),
        low_weight_bytes=sum(size for bits, size in bytes_by_bits.items() if bits <= 16),
    )


def share_check(summary: Summary, min_share: float, scheme: Scheme | None) -> Check:
    """Checks --min-share. A model that is FP32 by mistake is accurate, so no other check would catch it."""
    bits, share = scheme.bits if scheme else 16, summary.share_in(scheme)
    what = f"read {bits}-bit weights" if scheme and scheme.is_for_weights else f"are {bits}-bit"
    detail = f"{percent(share)} of multiply-accumulates {what}, against at least {percent(min_share)}"
    if summary.uncounted:
        detail += f"; the work inside {some(summary.uncounted)} could not be counted exactly"
    return Check.judged(f"{bits}-bit share", share >= min_share, detail, share, min_share)
