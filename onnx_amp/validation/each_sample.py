"""The reference for a model whose samples are separate inputs, each with its own outputs."""

import math
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache, partial
from itertools import chain, islice, takewhile
from typing import Any, Self

import onnx_ir as ir

from onnx_amp import progress
from onnx_amp.analysis.dataflow import Dataflow
from onnx_amp.analysis.selection import find_selection
from onnx_amp.analysis.squashing import unsquashed_outputs
from onnx_amp.analysis.zero_points import zero_points
from onnx_amp.execution.driver import Driver
from onnx_amp.execution.observers import DrawObserver, Observer, TensorObserver, observe
from onnx_amp.execution.session import ObservedSession, Session
from onnx_amp.graph.constants import constant_of
from onnx_amp.graph.interface import input_specs, output_specs
from onnx_amp.graph.links import states_by_name
from onnx_amp.graph.metadata import About
from onnx_amp.graph.ops import MAC_OPS, RANDOM_OPS, op_of
from onnx_amp.graph.walk import all_nodes, name_of, present_inputs
from onnx_amp.metrics.budget import Budget
from onnx_amp.metrics.comparison import Comparison
from onnx_amp.metrics.picks import Picks
from onnx_amp.metrics.result import Validation
from onnx_amp.metrics.task import Task
from onnx_amp.metrics.tasks import recognise
from onnx_amp.metrics.tasks.reading import TaskHints
from onnx_amp.options.choices import Precision
from onnx_amp.planning.patterns.states import likely_states
from onnx_amp.runtimes.runner import Arrays
from onnx_amp.samples.repeats import DistinctSamples
from onnx_amp.samples.sample import Sample, Samples
from onnx_amp.samples.stored import read_back
from onnx_amp.samples.stress import StressMaker
from onnx_amp.text import number
from onnx_amp.validation.evidence import Evidence
from onnx_amp.validation.independence import Infer, batch_if_independent, has_independent_rows
from onnx_amp.validation.reference import ReferenceOutputs, ReferenceSettings, Shortcuts
from onnx_amp.validation.stress import typical_size
from onnx_amp.validation.tail import Tail

_NO_ACCURACY = re.compile("Accuracy (of .* )?was not measured")


class SampleOutputs(ReferenceOutputs[Driver]):
    """Runs each sample once, and compares the outputs by their drift and by any task that is recognised."""

    def __init__(
        self, driver: Driver, graphs: Mapping[str, ir.Model], samples: Samples, settings: ReferenceSettings
    ) -> None:
        super().__init__(driver, graphs, samples, settings)
        graphs = self.graphs
        self._inputs, self._last_graph = input_specs(graphs[driver.first]), graphs[driver.last]
        self._outputs: list[dict[str, Any]] = []
        self._draws: list[dict[str, Any]] = []
        self._evidence = Evidence(self._inputs)
        self.items, self.sizes = self._evidence.items, self._evidence.sizes
        self._stress_maker = StressMaker(self._inputs, zero_points(graphs[driver.first]))
        self._ops = {op_of(node) for graph in graphs.values() for node in all_nodes(graph.graph)}
        self._unsquashed = unsquashed_outputs(self._last_graph)
        self._open_ended = {
            spec.name for spec in output_specs(self._last_graph) if spec.shape and not isinstance(spec.shape[-1], int)
        }
        self._run_to_run_drift = 0.0
        """How far the FP32 model's outputs differ between two runs on one sample."""
        self._tail: Tail | None = None
        self._hidden: set[str] = set()
        """The outputs that were added for the tail, which a candidate does not have."""

    def record(self) -> Self:
        super().record()
        if not self._evidence.variety.is_varied and sum(self._evidence.items) > 1:
            self._look_for_variety_inside()
        about, preprocessor = About.of(self._last_graph), self.samples.preprocessor
        if preprocessor and preprocessor.modality == "text":  # Other tools' exports name their tags only in the config.
            about.classes = about.classes or list(preprocessor.class_names)
        hints = TaskHints(about, self._unsquashed, self._tail)
        self._reading = recognise(hints, self._settings.task, self._recorded_runs)
        return self

    def _recorded_runs(self) -> Iterator[tuple[Sample, Arrays]]:
        return ((sample, self._visible(read_back(self._outputs[index]))) for index, sample in enumerate(self.samples))

    def compare(self, session: Session, budget: Budget, indices: Sequence[int], shortcuts: Shortcuts) -> Validation:
        brief, gives_up, known = shortcuts
        comparison = self._comparison(budget, brief=brief, is_varied=self._evidence.variety.is_varied)
        stored = known.by_sample if known else {}
        unknown = set(indices) - stored.keys()
        if (
            self._run_to_run_drift
        ):  # Random operators draw in sequence, so a sample gets the same numbers only in its turn.
            unknown = set(range(max(unknown, default=-1) + 1))
        for index in progress.track(sorted({*indices, *unknown}), self._activity(session)):
            sample = self.samples.loaders[index]()
            results = self.driver.run(session, sample.feeds) if index in unknown else read_back(stored[index])
            if known and index not in stored:
                stored[index], known.session = known.spool.keep_results(results), session
            if index in indices:
                comparison.add(sample, read_back(self._outputs[index]), results)
            if gives_up and comparison.is_broken:
                break
        return comparison.finish(session.name, self.samples.subset(indices))

    def feeds_for(self, which: int | str) -> dict[str, list[Arrays]]:
        """Returns a lone graph's feeds without a run: the input itself, and any random numbers that it drew."""
        if len(self.graphs) > 1:
            return super().feeds_for(which)
        if isinstance(which, int):
            sample, place = self.samples.loaders[which](), which
        else:
            place, sample = next(each for each in enumerate(self.stress, len(self.samples)) if each[1].name == which)
        return {self.driver.first: [sample.feeds | read_back(self._draws[place])]}

    def _run_again(self, session: Session, indices: Sequence[int]) -> None:
        for sample in self.samples.subset(indices):
            self.driver.run(session, sample.feeds)

    def _instrument(self, graph: str, model: ir.Model) -> Sequence[Observer]:
        """Records random draws, and makes the last graph return the inputs of its tail too, if it has one."""
        if graph == self.driver.last and (selection := find_selection(model)):
            self._tail = self._while_judging = Tail(model, selection)
            self._hidden = set(self._tail.witnesses.values())
        return [DrawObserver(lambda draws: self._draws.append(self._spool.keep_results(draws)))]

    def _run_samples(self, session: ObservedSession) -> None:
        batches = batch_if_independent(
            self.samples, self._unobserved_infer(session), for_engine=self._settings.is_for_an_engine
        )
        distinct = DistinctSamples(batches, self._inputs)
        activity = "Running the FP32 model" + (", to measure its ranges" if self._settings.calibrates else "")
        for sample in progress.track(distinct, activity):
            results = self.driver.run(session, sample.feeds)
            self._outputs.append(self._keep_outputs(results))
            visible = self._visible(results)
            # Where the outputs are only labels, the scores behind them show whether there was an answer.
            self._evidence.observe(sample, visible if any(map(typical_size, visible.values())) else results)
            self._stress_maker.observe(sample, visible)
        self.samples = distinct.samples
        if self._ops & {*RANDOM_OPS, "Dropout"}:
            self._measure_run_to_run_drift(session)

    def _stress_inputs(self, session: ObservedSession) -> Iterator[Iterable[Sample]]:
        @cache
        def keeps_rows_apart() -> bool:
            infer = self._unobserved_infer(session)
            return infer is not None and has_independent_rows(infer, self.samples, self._inputs)

        if not self.samples.is_subset:
            largest = self._largest_shapes(self.driver.first)
            yield from self._stress_maker.inputs()
            yield from largest.inputs(self._stress_maker.ordinary_input, keeps_rows_apart)

    def _unobserved_infer(self, session: ObservedSession) -> Infer | None:
        """Returns a way to run the model unobserved, unless it draws random numbers.

        No two runs of such a model agree, and a trial would use up some of its draws.
        """
        return None if self._ops & RANDOM_OPS else partial(self._run_unobserved, session)

    def _run_unobserved(self, session: ObservedSession, feeds: Arrays) -> Arrays:
        with session.holding_back():
            return self.driver.run(session, feeds)

    def _feeds_of(self, graph: str, indices: Sequence[int], stress: Sequence[Sample]) -> Iterable[Arrays]:
        if graph != self.driver.first:
            return self.feeds[graph]
        return (sample.feeds for sample in chain(self.samples.subset(indices), stress))

    def _stress_comparison(self, budget: Budget) -> Comparison:
        return self._comparison(budget, brief=True, is_varied=False)

    def _comparison(self, budget: Budget, *, brief: bool, is_varied: bool) -> Comparison:
        tasks: list[Task] = [Picks(self._tail)] if self._tail else []
        if self._reading and (task := self._reading.start(budget, brief=brief)):
            tasks.append(task)
        return Comparison(
            budget,
            tasks,
            brief=brief,
            is_varied=is_varied,
            hidden=self._hidden,
            unsquashed=self._unsquashed,
            open_ended=self._open_ended,
        )

    def _add_notes_and_warnings(self, validation: Validation, indices: Sequence[int], *, brief: bool) -> None:
        validation.items = sum(self._evidence.items[index] for index in indices)
        validation.warnings[:0] = self._evidence.warnings(self._idle_branches)
        task, given = validation.task, self.samples.annotated_with
        if task and any(figure.reference is not None for figure in task.metrics.values()):
            # The task could read the labels, so it is no matter that they name no classes.
            validation.notes = [note for note in validation.notes if not _NO_ACCURACY.match(note)]
        elif indices and given:
            cause = (
                f"the outputs were read as {task.assumed}" if task else "no task was recognised, and --task names one"
            )
            validation.warnings.append(f"The samples' {given} were not used: {cause}.")
        if self._reading and not self._reading.has_findings:
            validation.warnings.append(f"As {self._reading.name}, {self._reading.why_no_findings}")
        if self._run_to_run_drift:
            extent = (
                "even in shape" if math.isinf(self._run_to_run_drift) else f"drift {number(self._run_to_run_drift)}"
            )
            handling = "both drew the same random numbers" if validation.emulated else "the drift includes that"
            validation.notes.append(
                f"The FP32 model's own outputs differ from run to run ({extent}); here {handling}. "
                "Drift on the stress inputs was not judged."
            )
        if not brief:
            validation.warnings += _unfed_state_warnings(self._last_graph)

    def _look_for_variety_inside(self) -> None:
        """Looks for variety in the last layer's operands and result.

        Inputs and outputs that all lie near a large offset look alike, and those tensors have no such offset.
        """
        model, variety = self._widened(self.driver.first), self._evidence.variety
        products = [node for node in all_nodes(model.graph) if op_of(node) in MAC_OPS]
        if any(node.graph is not model.graph for node in products):
            variety.is_varied = True  # A subgraph cannot be looked into, and only evidence may relax a check.
            return
        operands = [value for node in products for value in (*present_inputs(node)[:2], node.outputs[0])]
        features = [
            name_of(value) for value in operands if value.name and value.producer() and constant_of(value) is None
        ]
        if features:
            unsure = takewhile(lambda _: not variety.is_varied, self.samples)
            observer = TensorObserver(features[-3:], lambda feeds, tensors: variety.add(tensors))
            observe(model, [observer], (each.feeds for each in unsure))

    def _measure_run_to_run_drift(self, session: ObservedSession) -> None:
        """Runs samples a second time, until one gives other outputs. An input may switch the noise off."""
        for index, sample in enumerate(islice(self.samples, None if self._ops & RANDOM_OPS else 1)):
            again = Comparison(Budget.parse(Precision.FP16), brief=True)
            again.add(sample, read_back(self._outputs[index]), self._run_unobserved(session, sample.feeds))
            repeat = again.finish(session.name, self.samples)
            if drift := repeat.drift or repeat.excess:
                self._run_to_run_drift = drift
                break
        self._is_deterministic = not self._run_to_run_drift

    def _visible(self, results: Arrays) -> Arrays:
        """Returns the model's own outputs, without those that were added for the tail."""
        return {name: result for name, result in results.items() if name not in self._hidden}


def _unfed_state_warnings(model: ir.Model) -> Iterator[str]:
    """Warns of a model that seems to have state, which was not fed back to it."""
    pairs = states_by_name(output_specs(model), input_specs(model))
    if not pairs and len(model.graph.inputs) > 1 and len(model.graph.outputs) > 1:
        outputs = {state.name: output.name for state, output in likely_states(Dataflow(model))}
        pairs = [f"{output}={state}" for state, output in outputs.items()]
    if pairs:
        yield (
            "The model seems to have state, and was judged one step at a time, so errors that add up go unseen. "
            f"Give --state {shlex.quote(','.join(pairs))}, with samples that are the steps of a stream."
        )
