"""Compares the kernels that TensorRT built with the nodes that the plan protects.

A listing gives the types at a kernel's edges: what it reads, writes and stores. It does not give the types
inside. So a node fails only on evidence, and one with no evidence either way is counted apart.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import Literal

import onnx_ir as ir

from onnx_amp.checks import Check, Status
from onnx_amp.formats.plan import Plan
from onnx_amp.graph.ops import CAST_OPS, LINEAR_OPS, RESHAPE_OPS
from onnx_amp.graph.packed import unpacking_for
from onnx_amp.graph.walk import name_of, origin_of
from onnx_amp.options.choices import Precision
from onnx_amp.runtimes.results import Audit, Kernel, Narrowed
from onnx_amp.runtimes.tensorrt.attention import count_attention
from onnx_amp.runtimes.tensorrt.listing import ListedLayer, by_profile
from onnx_amp.text import counted, some

_CHECK = "engine audit"
_LOW = frozenset({Precision.FP16, Precision.BF16})
_NAMES_SHOWN = 3


def from_listing(
    layers: Sequence[ListedLayer],
    origin: Literal["inspector", "build log"],
    weight_bytes: int | None,
    activation_bytes: int | None,
) -> Audit:
    """Returns an audit that holds what the listing alone shows. `compare_with_model` adds the rest."""
    first, *others = by_profile(layers)
    return Audit(
        origin=origin,
        kernels=[
            Kernel(
                name=layer.name,
                kind=layer.kind,
                precision=_precision_label(layer),
                nodes=layer.nodes,
                accumulator=layer.accumulator,
            )
            for layer in first
        ],
        other_profiles=list(map(len, others)),
        fused_attention=sum(layer.is_fused_attention for layer in first),
        weight_bytes=weight_bytes,
        activation_bytes=activation_bytes,
        moved_bytes=sum(tensor.bytes for layer in first for tensor in (*layer.inputs, *layer.outputs)),
    )


def compare_with_model(
    audit: Audit, layers: Sequence[ListedLayer], model: ir.Model, plan: Plan | None, low: Collection[str]
) -> None:
    """Adds to `audit` what the model and its plan show. `low` names the tensors that TensorRT parsed as 16-bit."""
    count_attention(audit, layers, model, low)
    _locate_unpacking(audit, layers, model)
    if plan is None:
        return
    locate_protected(audit, layers, model, plan.protected(), low)
    in_eight_bits = {name for layer in layers if layer.eight_bit for name in layer.nodes}
    products = {name: each for name, each in plan.nodes.items() if each.op in LINEAR_OPS}
    planned = [name for name, each in products.items() if each.quantisation and not each.packing]
    audit.quantised = sum(name in in_eight_bits for name in planned)
    audit.not_quantised = [name for name in planned if name not in in_eight_bits]
    wide_sums = {name for name, decision in plan.nodes.items() if decision.fp32_accumulator}
    for layer in layers:
        if layer.accumulator is Precision.FP16:
            audit.narrowed += [
                Narrowed(node=name, kernel=layer.name, evidence="has an FP16 accumulator")
                for name in layer.nodes
                if name in wide_sums
            ]


def _locate_unpacking(audit: Audit, layers: Sequence[ListedLayer], model: ir.Model) -> None:
    """Records in `audit` which products unpack their own weights, and which have another kernel do it.

    A kernel does nothing but unpack if it names a DequantizeLinear, and no node that reads packed weights. TensorRT
    merges DequantizeLinear nodes that are alike, so a kernel may name another than its product's own.
    """
    nodes = model.graph.all_nodes()
    dequantizer_of = {name_of(node): name_of(steps[-1]) for node in nodes if (steps := unpacking_for(node))}
    products, dequantizers = set(dequantizer_of), set(dequantizer_of.values())
    unpacking = [layer for layer in layers if not dequantizers.isdisjoint(layer.nodes)]
    apart = {name for layer in unpacking if products.isdisjoint(layer.nodes) for name in layer.nodes}
    inside = {name for layer in unpacking for name in layer.nodes if name in products}
    audit.unpacked_apart = [product for product, dequantizer in dequantizer_of.items() if dequantizer in apart]
    audit.unpacked_inside = len(inside.difference(audit.unpacked_apart))


def locate_protected(
    audit: Audit, layers: Sequence[ListedLayer], model: ir.Model, protected: Iterable[str], low: Collection[str]
) -> None:
    """Records in `audit` what the kernels show of each protected node."""
    nodes = {node.name: node for node in model.graph.all_nodes()}
    kernels_of: defaultdict[str, list[ListedLayer]] = defaultdict(list)
    for layer in layers:
        for name in layer.nodes:
            kernels_of[name].append(layer)
    for name in protected:
        kernels = kernels_of[name]
        if name in nodes and (narrowed := _find_narrowing(nodes[name], kernels, low)):
            audit.narrowed.append(narrowed)
        elif not kernels:
            audit.untraced.append(name)
        elif any(Precision.FP32 in kernel.precisions for kernel in kernels):
            audit.confirmed += 1
        else:
            audit.opaque.append(name)


def verdict(audit: Audit | None, plan: Plan | None) -> Check:
    """Returns the check that the plan's protected nodes stayed FP32. It passes only if none is shown narrowed.

    It is not run if there are such nodes and no kernel shows FP32 for any of them.
    """
    if audit is None:
        return Check.not_run(_CHECK, "TensorRT's list of kernels was not recognised")
    if plan is None:
        return Check.not_run(_CHECK, "give --plan, from convert's --save-plan, to check that FP32 nodes stayed FP32")
    if audit.narrowed:
        named = [f"{found.node!r} {found.evidence}" for found in audit.narrowed[:_NAMES_SHOWN]]
        more = len(audit.narrowed) - len(named)
        detail = f"meant to stay FP32, but {'; '.join(named)}{f'; and {more} more' if more else ''}"
        return Check(name=_CHECK, status=Status.FAILED, detail=detail, value=len(audit.narrowed), limit=0)
    counts = {
        "in kernels that show FP32": audit.confirmed,
        "fused between 16-bit tensors, where the type inside is not shown": len(audit.opaque),
        "named by no kernel": len(audit.untraced),
    }
    found = ", ".join(f"{counted(count, 'node')} {where}" for where, count in counts.items() if count)
    if not found:
        detail = "the plan keeps no node in FP32 for accuracy"
    elif audit.confirmed:
        detail = f"the {audit.origin} shows none of the plan's FP32 nodes in 16 bits: {found}"
    else:
        detail = f"the {audit.origin} does not show whether the plan's FP32 nodes stayed FP32: {found}"
        return Check.not_run(_CHECK, detail)
    return Check(name=_CHECK, status=Status.PASSED, detail=detail, value=0, limit=0)


def eight_bit_verdict(audit: Audit | None) -> Check | None:
    """Returns the check that the plan's 8-bit layers run in 8-bit kernels, or None if there are no such layers.

    A layer that is rounded to 8 bits and then runs in a wider kernel has the error and none of the speed.
    """
    if audit is None or not (total := audit.quantised + len(audit.not_quantised)):
        return None
    detail = (
        f"the {audit.origin} shows {audit.quantised} of the plan's {counted(total, '8-bit layer')} in 8-bit kernels"
    )
    if audit.not_quantised:
        return Check.not_run(f"{_CHECK} of 8 bits", f"{detail}, and not {some(audit.not_quantised)}")
    return Check(name=f"{_CHECK} of 8 bits", status=Status.PASSED, detail=detail)


def unpacking_verdict(audit: Audit | None) -> Check | None:
    """Returns the check that products unpack their own weights, or None if none are packed.

    Weights that are unpacked apart are written and read again in FP16, which is slower than never packing them.
    """
    if audit is None or not (total := audit.unpacked_inside + len(audit.unpacked_apart)):
        return None
    name = f"{_CHECK} of packed weights"
    detail = (
        f"the {audit.origin} shows {audit.unpacked_inside} of {counted(total, 'layer')} unpacking their own weights"
    )
    if audit.unpacked_apart:
        return Check.not_run(name, f"{detail}, and a kernel that only unpacks for {some(audit.unpacked_apart)}")
    return Check(name=name, status=Status.PASSED, detail=detail)


def is_audit(check: Check) -> bool:
    return check.name.startswith(_CHECK)


def _precision_label(layer: ListedLayer) -> str:
    if layer.eight_bit:
        return layer.eight_bit
    return "mixed" if len(layer.precisions) > 1 else next(iter(layer.precisions), "none")


def _find_narrowing(node: ir.Node, kernels: Sequence[ListedLayer], low: Collection[str]) -> Narrowed | None:
    """Returns the evidence that a node runs in 16 bits, or None.

    Each profile is looked at by itself, since FP32 in one must not hide 16 bits in another.
    """
    for own in by_profile(kernels):
        if evidence := _evidence_of_narrowing(node, own, low):
            return Narrowed(node=name_of(node), kernel=own[0].name if own else "", evidence=evidence)
    return None


def _evidence_of_narrowing(node: ir.Node, kernels: Sequence[ListedLayer], low: Collection[str]) -> str | None:
    """Returns a phrase for what shows the node to be 16-bit in one profile's kernels, or None if nothing does."""
    if node.op_type not in CAST_OPS and any(output.name in low for output in node.outputs):
        return "is 16-bit in the model itself"
    if node.op_type not in LINEAR_OPS or not kernels:
        return None
    # The builder merges the weights of products that share an input, so a larger constant counts too.
    if (size := max(map(_weight_size, node.inputs[:2]))) > 1:
        stored = {c.precision for kernel in kernels for c in kernel.constants if c.size and c.size >= size}
        if stored & _LOW and Precision.FP32 not in stored:
            return "has its weights stored in 16 bits"
    shown = {precision for kernel in kernels for precision in kernel.precisions}
    # A product with no matrix kernel is a pointwise one, which may well widen its operands inside.
    if shown and shown <= _LOW and any(_is_matrix_kernel(kernel) for kernel in kernels):
        return "runs as a 16-bit product"
    return None


def _is_matrix_kernel(kernel: ListedLayer) -> bool:
    return kernel.is_fused_attention or kernel.kind != "kgen"


def _weight_size(value: ir.Value | None) -> int:
    """Returns the number of elements of an FP32 constant, however it is reshaped on its way, or else 0."""
    origin = origin_of(value, RESHAPE_OPS)
    tensor = ir.convenience.get_const_tensor(origin) if origin is not None else None
    return tensor.size if tensor is not None and tensor.dtype is ir.DataType.FLOAT else 0
