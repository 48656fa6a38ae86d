"""Predicts what each node adds to the drift. A prediction ranks well and sizes badly, so only a run gives a verdict."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from onnx_amp.analysis.dataflow import Dataflow
from onnx_amp.graph.interface import input_specs
from onnx_amp.graph.links import LOGITS
from onnx_amp.graph.ops import op_of
from onnx_amp.graph.walk import all_nodes, name_of, nodes_inside
from onnx_amp.metrics.tasks.generation import MEAN_KL
from onnx_amp.options.choices import Precision
from onnx_amp.rewrite.widen import widen_under_the_same_names
from onnx_amp.runtimes.kernels import KernelError, NodeRunner
from onnx_amp.runtimes.runner import Arrays
from onnx_amp.samples.padding import padding_mask
from onnx_amp.tuning.backward import Backward, Seeds
from onnx_amp.tuning.faults import FaultTracer, WeightedOperands, operands_of, steps_before_labels
from onnx_amp.tuning.scorers import Errors, Scorer, mean_of
from onnx_amp.tuning.storage import Rescaling, Storage
from onnx_amp.tuning.tape import Tape

# Work is counted in multiply-accumulates, and not in seconds, so that every machine makes the same prediction.
_WORK_AT_ONCE, USUAL_WORK = 18e9, 12e9
_MOST_SLICES, _MOST_PROBES = 8, 4
_DRIFT_BESIDE_KL = 0.1  # A generator's drift has this weight beside its KL divergence.


@dataclass
class Prediction:
    errors: list[Errors]
    """The errors that each scorer found, in the scorers' order."""
    blind: set[str]
    """The nodes about which the prediction says too little.

    They did not run, or lie in or before one that has no rule.
    """


class Sensitivity:
    """Makes the predictions for one graph. Nodes go by their own names, not by qualified ones."""

    def __init__(
        self, source: ir.Model, linked: Collection[str] = (), most_work: float = USUAL_WORK, *, by_tokens: bool = False
    ) -> None:
        """`linked` names the outputs that only feed a later run. Together they count as one.

        `by_tokens` says that the graph is a generator's, whose KL divergence counts for more than any drift.
        """
        self._model, self._most_work = source.clone(), most_work
        widen_under_the_same_names(self._model)
        self._graph, self._kernels = self._model.graph, NodeRunner(self._model)
        self._constants = Dataflow(self._model).constants
        passed_on = [value for value in self._graph.outputs if value.name in linked]
        counts = {value: 1 / len(passed_on) if value in passed_on else 1.0 for value in self._graph.outputs}
        counts = {value: count * _DRIFT_BESIDE_KL if by_tokens else count for value, count in counts.items()}
        logits = {value: 1 / MEAN_KL for value in counts if by_tokens and value.name == LOGITS}
        self._seeds = Seeds(counts, operands_of(steps_before_labels(self._graph)), logits)

    def storage(self, precision: Precision, low: Mapping[str, Rescaling]) -> Storage:
        """Returns which tensors are rounded if the `low` nodes take the precision, each with its shifts."""
        return Storage(self._model, precision, low, self._is_constant)

    def predict(
        self,
        runs: Sequence[Arrays],
        work: float,
        scorers: Callable[[], Sequence[Scorer]],
        row: int = 0,
        *,
        skips_padding: bool = False,
    ) -> Prediction:
        """Returns the mean prediction over the `runs`, each of which takes about `work` multiply-accumulates.

        `scorers` makes new scorers for each pass. Of a large batch, only some rows from `row` on are taken.
        With `skips_padding`, errors at the outputs' padded positions do not count.
        """
        found, blind, ran = [], set[ir.Node](), set[ir.Node]()
        slices = [each for feeds in runs for each in self._slices(feeds, work, row)]
        probes = min(max(int(self._most_work / max(sum(share for _, share in slices) * work, 1)), 1), _MOST_PROBES)
        try:
            for feeds, _ in slices:
                tape = Tape(self._graph, self._kernels, feeds)
                ran.update(step.node for step in tape.record())
                scoring = scorers()
                mask = padding_mask(feeds) if skips_padding else None
                seeds = self._seeds._replace(real=mask[1] if mask else None)
                blind.update(self._score(tape, seeds, probes, scoring))
                found.append([each.errors for each in scoring])
        except KernelError:
            ran.clear()
        blind.update(node for node in all_nodes(self._graph) if node not in ran and node.inputs)
        means = [mean_of([each[place] for each in found]) for place in range(len(scorers()))]
        return Prediction(means, set(map(name_of, blind)))

    def behind_faults(
        self, runs: Sequence[Arrays], storage: Storage, scorer: Callable[[], Scorer], *, is_broken: bool
    ) -> Iterator[Errors]:
        """Yields, for each run, how much each node moves the operands at fault. Only the ratios mean anything.

        `storage` is that of the plan that failed. If its outputs are not broken, the faults are the steps that were
        crossed.
        """
        for feeds in runs:
            tape = Tape(self._graph, self._kernels, feeds)
            faults = FaultTracer(tape, storage)
            with suppress(KernelError):
                for step in tape.record():
                    faults.follow(step)
                if operands := faults.broken if is_broken else faults.flipped:
                    yield self._errors_at(tape, operands, scorer())

    def behind_steps(
        self, runs: Sequence[Arrays], find: Callable[[ir.Graph], list[ir.Node]], scorer: Callable[[], Scorer]
    ) -> Iterator[Errors]:
        """Yields, for each run, how much each node moves the operands of the steps that `find` lists.

        Those steps are found from the graph alone, whether or not this input crosses them.
        """
        operands = operands_of(find(self._graph))
        for feeds in runs if operands else ():
            tape, ahead = Tape(self._graph, self._kernels, feeds), {node for node, _ in operands}
            with suppress(KernelError):
                for step in tape.record():
                    ahead.discard(step.node)
                    if not ahead:
                        break
                yield self._errors_at(tape, operands, scorer())

    def _errors_at(self, tape: Tape, operands: WeightedOperands, scorer: Scorer) -> Errors:
        self._score(tape, Seeds(operands=operands), 1, [scorer])
        return scorer.errors

    def _score(self, tape: Tape, seeds: Seeds, probes: int, scorers: Sequence[Scorer]) -> list[ir.Node]:
        """Shows one backward pass to the scorers, and returns the nodes that it was blind to."""
        backward = Backward(tape, seeds, probes, self._is_constant)
        for visit in backward:
            for scorer in scorers:
                scorer.add(visit, backward)
        # The tape sees inside the branch of an If, but not inside the body of a Loop or a Scan.
        bodies = (inner for node in backward.blind if op_of(node) != "If" for inner in nodes_inside(node))
        return [*backward.blind, *bodies]

    def _is_constant(self, value: ir.Value) -> bool:
        return value in self._constants or value.is_initializer()

    def _slices(self, feeds: Arrays, work: float, row: int) -> list[tuple[Arrays, float]]:
        """Returns some slices of a batch, each with its share of the work.

        Feeds that are no batch are returned whole.
        """
        axes = {spec.name: spec.shape[0] for spec in input_specs(self._model) if spec.shape and len(spec.shape) > 1}
        first = next((name for name, axis in axes.items() if name in feeds and not isinstance(axis, int)), None)
        at_once = min(_WORK_AT_ONCE, self._most_work)
        if first is None or work <= at_once or (rows := len(feeds[first])) < 2:
            return [(feeds, 1.0)]
        batched = [
            name for name, feed in feeds.items() if _has_rows(feed, rows) and not isinstance(axes.get(name), int)
        ]
        size = max(int(rows * at_once / work), 1)
        count = min(max(round(self._most_work * rows / (work * size)), 1), _MOST_SLICES)
        parts = [np.arange(row + start, row + start + size) % rows for start in range(0, rows, size)[:count]]
        return [(feeds | {name: feeds[name][part] for name in batched}, size / rows) for part in parts]


def _has_rows(feed: Any, rows: int) -> bool:
    return isinstance(feed, np.ndarray) and feed.shape[:1] == (rows,)
