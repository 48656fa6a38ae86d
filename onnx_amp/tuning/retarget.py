"""Gets a model ready for one target precision: widened or moved to a newer opset where that needs it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import onnx_ir as ir

from onnx_amp import progress
from onnx_amp.errors import InputError
from onnx_amp.execution.driver import Driver
from onnx_amp.execution.observers import FirstAndLastFeeds
from onnx_amp.execution.runnable import runnable
from onnx_amp.execution.session import ObservedSession
from onnx_amp.formats.plan import Plan
from onnx_amp.formats.scheme import Scheme
from onnx_amp.graph.batchnorms import fold_batchnorms
from onnx_amp.graph.constants import constant_of
from onnx_amp.graph.dtypes import LOW_DTYPES
from onnx_amp.graph.eight_bit import eight_bit_in
from onnx_amp.graph.ops import CAST_OPS, FUSED_PRODUCTS, MAC_OPS, op_of
from onnx_amp.graph.opset import FIRST_BF16_OPSET, opset_for_bf16, upgrade
from onnx_amp.graph.packed import FIRST_OPSET_WITH_16_BIT_SCALES, unpacking_for
from onnx_amp.graph.prepare import Prepared
from onnx_amp.graph.summary import low_precision_of, precision_of
from onnx_amp.graph.walk import all_nodes
from onnx_amp.metrics.budget import Budget
from onnx_amp.options.choices import IO, Precision
from onnx_amp.options.declared import Policy
from onnx_amp.planning.lists import ALLOW, FOLLOW
from onnx_amp.rewrite.emulation import emulate
from onnx_amp.rewrite.widen import widen, widened_copy
from onnx_amp.runtimes.cpu import CpuRunner
from onnx_amp.runtimes.runner import Arrays
from onnx_amp.samples.sample import Sample, Samples
from onnx_amp.text import counted, number

_UPGRADE_DRIFT = 1e-4  # This leaves room for kernels that sum in another order, and for nothing else.


@dataclass
class Retargeted:
    """A graph that is ready to be planned for the target precision."""

    prepared: Prepared
    mixed: Precision | None = None
    """The source's own 16-bit type, when the planner must add to it only what the user names."""
    opset: int | None = None
    """The opset that the graph was moved to, if it was moved."""


FeedSource = Callable[[], Sequence[Arrays]]
"""Returns the inputs on which a changed graph is checked. It is called only if the graph does change."""


class TrialFeeds:
    """Finds inputs on which a changed graph must still give its answers: the first sample's, or else random ones."""

    def __init__(self, driver: Driver, samples: Samples | None) -> None:
        self._driver, self._samples = driver, samples

    def of(self, graph: str) -> Sequence[Arrays]:
        from onnx_amp.samples.sources import open_samples  # Most conversions need no trial.

        if self._samples and self._driver.links.pairs:
            return self._as_driven[graph].feeds
        samples = self._samples or open_samples("random", self._driver.specs[graph])
        return [samples.loaders[0]().feeds]

    @cached_property
    def _as_driven(self) -> dict[str, FirstAndLastFeeds]:
        """Returns what each graph is fed when the driver runs the first sample, as a decoder or a stream needs."""
        assert self._samples is not None
        model = self._driver.model
        graphs = {name: runnable(widened_copy(each.model)) for name, each in model.prepared.items()}
        observers = {name: FirstAndLastFeeds() for name in graphs}
        with ObservedSession(graphs, {name: [each] for name, each in observers.items()}, model.label) as session:
            self._driver.run_every_graph(session, self._samples.loaders[0]().feeds)
        return observers


def refuse_training_graph(model: ir.Model, label: str) -> None:
    for node in all_nodes(model.graph):
        op = op_of(node)
        if op == "BatchNormalization":
            training = bool(node.attributes.get_int("training_mode", 0)) or any(v.uses() for v in node.outputs[1:])
        else:
            mode = constant_of(node.inputs[2]) if op == "Dropout" and len(node.inputs) > 2 else None
            training = mode is not None and bool(np.any(mode.numpy()))
        if training:
            raise InputError(
                f"{label} is a training graph: its {op} node '{node.name}' has training_mode on. "
                "Export it again in eval mode, with model.eval() or with 'onnx_amp export'."
            )


def retarget(prepared: Prepared, policy: Policy, feeds: FeedSource, replayed: Plan | None) -> Retargeted:
    """Returns the graph in the form that the policy's precision is planned from.

    It may change `prepared` in place, and adds its warnings there.
    """
    model, wanted = prepared.model, policy.precision.floats
    has = low_precision_of(model)
    if scheme := policy.scheme:
        if eight_bit_in(model):
            raise InputError(f"{prepared.label} has 8-bit layers already. Quantise its FP32 or 16-bit source.")
        if has is not Precision.FP32:
            prepared.warnings.append(f"The model is {has.name}, so it was widened to FP32 and planned afresh.")
            widen(model, keep_interface=True)
        return _prepare_for_scheme(prepared, scheme, feeds)
    if wanted is Precision.FP32:
        if has is Precision.FP32:
            prepared.warnings.append("The model has no 16-bit tensors, so there is nothing to widen.")
            return Retargeted(prepared)
        widen(model, keep_interface=policy.io is not IO.LOW)
        if any(value.dtype in LOW_DTYPES for value in (*model.graph.inputs, *model.graph.outputs)):
            prepared.warnings.append(f"Inputs and outputs stay {has.name}. With --io low they become FP32 too.")
        return Retargeted(prepared, mixed=has)
    if has is not Precision.FP32 and _computes_low(model):
        if has is wanted:
            prepared.warnings.append(
                f"The model is already mixed {has.name}. Its FP32 nodes may be so for a reason, so only those "
                "that --lower-ops or --lower-nodes name are lowered."
            )
            return Retargeted(prepared, mixed=has)
        prepared.warnings.append(
            f"The model is already mixed {has.name}, so it is rounded twice. Start from FP32 if you can."
        )
        widen(model, keep_interface=policy.io is not IO.LOW)
    opset = (replayed.opset or 0) if replayed else _opset_for(model, policy)
    if opset > model.opset_imports.get("", opset):
        return _move_to_opset(prepared, wanted, feeds, opset)
    return Retargeted(prepared)


def _computes_low(model: ir.Model) -> bool:
    """Returns whether the model computes in 16 bits.

    Weights that are only stored in 16 bits, or a Cast down and back, do not make it a converted model.
    """
    nodes = [node for node in all_nodes(model.graph) if op_of(node) not in CAST_OPS | {"Constant"}]
    layers = [node for node in nodes if op_of(node) in MAC_OPS | FUSED_PRODUCTS]
    return any(precision_of(node) in (Precision.FP16, Precision.BF16) for node in layers or nodes)


def _prepare_for_scheme(prepared: Prepared, scheme: Scheme, feeds: FeedSource) -> Retargeted:
    """Moves the model to the opset that the scheme needs, and folds its BatchNorms if activations are quantised.

    A BatchNorm between two quantised layers would be a kernel of its own.
    """
    model, current = prepared.model, prepared.model.opset_imports.get("", scheme.least_opset)
    with progress.task(f"Preparing for {scheme.bits} bits"):
        changed, changes = prepared.copy(), []
        if not scheme.is_for_weights and (folded := fold_batchnorms(changed.model)):
            changes.append(f"{counted(folded, 'BatchNorm')} folded in FP32")
        if current < scheme.least_opset:
            changed = upgrade(changed, scheme.least_opset)
            changes.append(f"its opset moved from {current} to {scheme.least_opset}")
        if changes:
            outcome = _compare_answers(model, changed.model, feeds, " and ".join(changes))
            changed.warnings.append(
                f"To prepare for {scheme.bits} bits, the model had {' and '.join(changes)}. {outcome}"
            )
    return Retargeted(changed, opset=scheme.least_opset if current < scheme.least_opset else None)


def _opset_for(model: ir.Model, policy: Policy) -> int:
    """Returns the oldest opset at which the nodes that matter can go low."""
    nodes = [] if policy.computes_in_fp32 else all_nodes(model.graph)
    least = FIRST_OPSET_WITH_16_BIT_SCALES if any(map(unpacking_for, nodes)) else 0
    if policy.precision.floats is not Precision.BF16:
        return least
    lowered = {op_of(node) for node in nodes if precision_of(node)} & (ALLOW | FOLLOW)
    return max(least, opset_for_bf16(lowered, model.opset_imports.get("", 0)))


def _move_to_opset(prepared: Prepared, wanted: Precision, feeds: FeedSource, opset: int) -> Retargeted:
    """Upgrades the model. If that fails, it stays at its own opset with a warning, unless that has no BF16 at all."""
    current, name = prepared.model.opset_imports[""], wanted.name
    try:
        with progress.task(f"Moving to opset {opset}"):
            upgraded = upgrade(prepared, opset)
            outcome = _compare_answers(prepared.model, upgraded.model, feeds, f"the opset moved to {opset}")
    except InputError as error:
        if wanted is Precision.BF16 and current < FIRST_BF16_OPSET:
            raise InputError(f"BF16 needs opset {FIRST_BF16_OPSET} or later. {error}") from error
        prepared.warnings.append(f"{str(error).rstrip('.')}. Operators that lack {name} at opset {current} stay FP32.")
        return Retargeted(prepared)
    upgraded.warnings.append(f"{name} needs opset {opset}, so the model was moved there from {current}. {outcome}")
    return Retargeted(upgraded, opset=opset)


def _compare_answers(before: ir.Model, after: ir.Model, feeds: FeedSource, change: str) -> str:
    """Checks that a change has kept the model's answers, and returns a sentence that says what was checked.

    ONNX's version converter can give a valid model that computes something else. That raises InputError.
    """
    from onnx_amp.metrics.comparison import Comparison  # Most conversions need no trial.

    try:
        samples = [Sample(f"run {number}", each) for number, each in enumerate(feeds())]
        with CpuRunner(emulate(runnable(before))) as runner:
            expected = [runner.infer(sample.feeds) for sample in samples]
    except InputError:
        samples = []
    if not samples:
        return "It passes the checker, but could not be run to compare its answers: give --data."
    comparison = Comparison(Budget(_UPGRADE_DRIFT), brief=True)
    with CpuRunner(emulate(runnable(after, like=before)), label=f"the model with {change}") as runner:
        for sample, outputs in zip(samples, expected, strict=True):
            comparison.add(sample, outputs, runner.infer(sample.feeds))
    if not (result := comparison.finish(runner.name, Samples([], "a sample", is_subset=True))).passed:
        raise InputError(
            f"With {change}, the model changes its answers (drift {number(result.drift)}). "
            "Make that change when you export it instead, and convert the new file."
        )
    return f"Its answers are unchanged on {runner.name}."
