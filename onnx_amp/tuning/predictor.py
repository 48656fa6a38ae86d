"""Predicts for all the graphs of a conversion, on one of its samples or stress inputs. Nodes go by qualified names."""

import math
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from onnx_amp import progress
from onnx_amp.analysis.dataflow import Dataflow, reach
from onnx_amp.execution.generator import Generator
from onnx_amp.execution.runnable import runnable
from onnx_amp.formats.plan import Plan
from onnx_amp.graph.walk import name_of
from onnx_amp.metrics.result import Validation
from onnx_amp.planning.patterns.states import is_cache
from onnx_amp.planning.planner import runs_low
from onnx_amp.runtimes.runner import Arrays
from onnx_amp.text import qualified
from onnx_amp.tuning.conversion import Conversion
from onnx_amp.tuning.faults import steps_before_integers
from onnx_amp.tuning.scorers import Errors, RoundingScorer, Scorer, mean_of
from onnx_amp.tuning.sensitivity import USUAL_WORK, Sensitivity
from onnx_amp.tuning.storage import Storage
from onnx_amp.validation.judge import drifting_rows
from onnx_amp.validation.reference import ReferenceOutputs
from onnx_amp.validation.stress import failed_stress

_MOST_INPUTS = 3


class PredictionInput(NamedTuple):
    """Names an input to predict on."""

    source: int | str
    """The index of a sample, or the name of a stress input."""
    row: int = 0
    """The first row to take, where only some rows of a batch are taken."""


class Predictor:
    """Gathers the predictions on up to `_MOST_INPUTS` inputs, and gives their mean."""

    def __init__(
        self,
        conversion: Conversion,
        reference: ReferenceOutputs[Any],
        scorers: Callable[[str], Sequence[Scorer]],
        most_work: float = USUAL_WORK,
        *,
        by_tokens: bool = False,
    ) -> None:
        """`scorers` makes new scorers for the graph of that name, and `most_work` limits the work on each input.

        With `by_tokens`, a generator is scored by its KL divergence more than by its drift.
        """
        self._graphs, self._reference, self._scorers = conversion.graphs, reference, scorers
        self._most_work, self._by_tokens = most_work, by_tokens and isinstance(reference.driver, Generator)
        self._predictions: dict[PredictionInput, list[Errors]] = {}
        self.blind = {
            qualified(name, name_of(node))
            for name, graph in self._graphs.items()
            for node in _updating_the_state(graph.flow)
        }
        """The nodes about which the prediction says too little.

        The first prediction adds those that it could not score.
        """

    @property
    def has_predicted(self) -> bool:
        return bool(self._predictions)

    def errors(self, scorer: int) -> Errors:
        """Returns the mean errors over all the inputs so far, by the scorer at this index."""
        return mean_of([each[scorer] for each in self._predictions.values()])

    def worst_input(self, failed: Validation, among: Sequence[int]) -> PredictionInput:
        """Returns the stress input, or the sample `among` these, that best shows why a run failed.

        Of several samples that show it, the smallest is taken, since it is the quickest to predict on.
        """
        stress = failed_stress(failed)
        if stress and (failed.excess_on_samples <= 1 or not among):
            return PredictionInput(stress[0].name)
        drifting = [each for each in drifting_rows(failed, self._reference.samples) if each[0] in among]
        sizes = {index: _size_of(self._reference.samples.loaders[index]().feeds) for index, _ in drifting}
        return PredictionInput(*min(drifting, key=lambda each: sizes[each[0]], default=(among[0] if among else 0, 0)))

    def storage(self, graph: str, plan: Plan) -> Storage:
        """Returns which tensors of one graph the plan rounds."""
        decisions = ((node, plan.nodes[qualified(graph, name_of(node))]) for node in self._graphs[graph].flow.nodes)
        low = {name_of(node): decision.shifts for node, decision in decisions if runs_low(node, decision)}
        return self._sensitivities[graph].storage(plan.precision, low)

    def predict_on(self, which: PredictionInput, *, skips_padding: bool = False) -> None:
        """Adds a prediction on this input, unless it has been predicted on or there are enough already."""
        if which in self._predictions or len(self._predictions) >= _MOST_INPUTS:
            return
        parts = []
        with progress.task("Predicting what each node adds to the drift"):
            for graph, runs in self._reference.feeds_for(which.source).items():
                work = max((self._work(graph, feeds) for feeds in runs), default=0)
                scorers = partial(self._scorers, graph)
                found = self._sensitivities[graph].predict(runs, work, scorers, which.row, skips_padding=skips_padding)
                parts.append([_qualified_errors(graph, errors) for errors in found.errors])
                self.blind.update(qualified(graph, name) for name in found.blind if not self._predictions)
        self._predictions[which] = [dict(ChainMap(*each)) for each in zip(*parts, strict=True)]

    def behind_steps(
        self, which: PredictionInput, first: Plan, find: Callable[[ir.Graph], list[ir.Node]]
    ) -> Iterator[Errors]:
        """Yields how much each low node of the `first` plan moves the steps that `find` lists.

        Only the ratios mean anything.
        """
        if any(find(graph.lean.graph) for graph in self._graphs.values()):
            for graph, runs in self._reference.feeds_for(which.source).items():
                scorer = partial(RoundingScorer, self.storage(graph, first))
                yield from (
                    _qualified_errors(graph, each)
                    for each in self._sensitivities[graph].behind_steps(runs, find, scorer)
                )

    def behind_faults(self, which: PredictionInput, first: Plan, plan: Plan, failed: Validation) -> Iterator[Errors]:
        """Yields how much each low node of the `first` plan moves the operands at which `plan` failed.

        Only the ratios mean anything.
        """
        if _changed_a_size(failed):
            yield from self.behind_steps(which, first, steps_before_integers)
            return
        is_broken = failed.smooth_drift == math.inf
        for graph, runs in self._reference.feeds_for(which.source).items():
            sensitivity, scorer = self._sensitivities[graph], partial(RoundingScorer, self.storage(graph, first))
            with progress.task("Tracing the fault"):
                found = list(sensitivity.behind_faults(runs, self.storage(graph, plan), scorer, is_broken=is_broken))
            yield from (_qualified_errors(graph, each) for each in found)

    @cached_property
    def _sensitivities(self) -> Mapping[str, Sensitivity]:
        linked = {output for output, _ in self._reference.driver.links.pairs}
        return {
            name: Sensitivity(runnable(graph.lean), linked, self._most_work, by_tokens=self._by_tokens)
            for name, graph in self._graphs.items()
        }

    def _work(self, graph: str, feeds: Arrays) -> float:
        """Estimates the multiply-accumulates of one run, by scaling those that were counted on the largest sample."""
        largest = max(map(_size_of, self._reference.feeds[graph]), default=0)
        given = {
            value.name: feeds[value.name] for value in self._graphs[graph].lean.graph.inputs if value.name in feeds
        }
        return sum(self._graphs[graph].macs.values()) * _size_of(given) / (largest or 1)


def _changed_a_size(failed: Validation) -> bool:
    """Returns whether an output changed its shape. Only that, or a new NaN or infinity, makes a drift infinite."""
    if failed.drift == math.inf:
        return not any(each.new_nans or each.new_infinities for each in failed.outputs)
    return any(each.drift == math.inf and not each.broken for each in failed_stress(failed))


def _qualified_errors(graph: str, errors: Errors) -> Errors:
    return {tuple(qualified(graph, name) for name in nodes): error for nodes, error in errors.items()}


def _size_of(feeds: Arrays) -> int:
    return sum(feed.size for feed in feeds.values() if isinstance(feed, np.ndarray))


def _updating_the_state(flow: Dataflow) -> list[ir.Node]:
    """Returns the nodes that compute a stream's next state from its last.

    A backward pass covers one step, and so cannot see how their errors add up over many.
    """
    states = [state for state in flow.fed_back if not is_cache(flow, state)]
    ahead = set(reach([node for state in states for node in flow.readers[state]], flow.consumers))
    behind = reach(flow.producers_of([flow.fed_back[state] for state in states]), flow.producers)
    return [node for node in behind if node in ahead]
