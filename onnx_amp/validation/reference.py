"""The FP32 model's outputs: computed once, kept on disk, and compared with any number of candidates."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Generic, NamedTuple, Self, TypeVar

import numpy as np
import onnx_ir as ir

from onnx_amp.errors import UnavailableError
from onnx_amp.execution.driver import Driver
from onnx_amp.execution.emulator import EMULATION_NOTE
from onnx_amp.execution.observers import FeedShapeObserver, FirstAndLastFeeds, Observer, ShapeObserver
from onnx_amp.execution.ranges import RangeObserver
from onnx_amp.execution.runnable import Cut
from onnx_amp.execution.session import ObservedSession, Session
from onnx_amp.exporters.hub_files import HubFiles
from onnx_amp.exporters.hub_preprocess import hub_preprocessor
from onnx_amp.exporters.preprocess import Preprocessor
from onnx_amp.graph.cost import counted_tensors
from onnx_amp.graph.interface import input_specs
from onnx_amp.graph.prepare import Prepared, prepare
from onnx_amp.graph.ranges import Ranges
from onnx_amp.graph.walk import name_of
from onnx_amp.metrics.budget import Budget
from onnx_amp.metrics.comparison import Comparison
from onnx_amp.metrics.result import Validation
from onnx_amp.options.choices import TaskName
from onnx_amp.options.declared import RolloutOptions
from onnx_amp.rewrite.widen import widen_under_the_same_names
from onnx_amp.runtimes.runner import Arrays, Candidate, Runner
from onnx_amp.runtimes.tensorrt.manifest import is_engine
from onnx_amp.samples.sample import Data, Sample, Samples
from onnx_amp.samples.sources import open_samples
from onnx_amp.samples.stored import Spool, read_back
from onnx_amp.validation.evidence import SampleSize
from onnx_amp.validation.independence import batch_if_independent_in
from onnx_amp.validation.largest import BuiltShapes, LargestShapes
from onnx_amp.validation.stress import PairedRun, StressJudge, accepted_inputs, is_undefined, typical_size

DriverT = TypeVar("DriverT", bound=Driver)
OpenRunner = Callable[[Candidate, Iterable[Arrays]], Runner]


@dataclass(frozen=True)
class ReferenceSettings:
    built: BuiltShapes = field(default_factory=BuiltShapes)
    task: TaskName | None = None
    max_new_tokens: int = RolloutOptions.max_new_tokens.default
    calibrates: bool = False
    """Every tensor's range is measured too."""
    is_for_an_engine: bool = False
    """The candidate is an engine, which takes the samples only in the shapes that it was built for."""


@dataclass
class CandidateOutputs:
    """Keeps one candidate's outputs on disk, by sample, so that judging it again runs only the samples that are new."""

    by_sample: dict[int, dict[str, Any]] = field(default_factory=dict)
    spool: Spool = field(default_factory=Spool)
    session: Session | None = None
    """The session that gave the outputs. It is closed, but still names its runtime."""

    @cached_property
    def with_low_sums(self) -> "CandidateOutputs":
        """Returns the store for the same candidate's outputs with FP16 accumulators."""
        return CandidateOutputs()


class Shortcuts(NamedTuple):
    """Says what a comparison may leave out."""

    brief: bool = False
    """Only what the budget bounds has to be measured, which is all that a search needs."""
    gives_up: bool = False
    """The comparison may stop as soon as the candidate has failed, and the figures are then of what has run."""
    known: CandidateOutputs | None = None
    """The candidate's outputs from earlier runs. Those samples need not run again, and new outputs may be added."""


class ReferenceOutputs(ABC, Generic[DriverT]):
    """Records the FP32 model's outputs, and judges candidates against them.

    This class holds what is the same for every driver. A subclass says how the samples are run and compared.
    """

    items: Sequence[int] = ()
    """How many separate inputs each sample holds that the FP32 model has an answer for."""
    sizes: Sequence[SampleSize] = ()
    has_separate_samples = True
    """Some of the samples can be run without the others. Otherwise only a stretch of them can be judged."""
    _is_deterministic = True
    _while_judging: AbstractContextManager[Any] = nullcontext()

    def __init__(
        self, driver: DriverT, graphs: Mapping[str, ir.Model], samples: Samples, settings: ReferenceSettings
    ) -> None:
        """Takes the driver's prepared `graphs`, and never changes them. Nothing runs until `record` is called."""
        self.driver, self.samples, self._settings = driver, samples, settings
        self._cuts = {name: cut for name, graph in graphs.items() if (cut := Cut.of(graph))}
        self.graphs = {**graphs, **{name: cut.part_before(graphs[name]) for name, cut in self._cuts.items()}}
        """The part of each graph that can run on the CPU."""
        self._spool = Spool()
        self._stress_outputs: list[Any] = []
        """What `_record_stress` returned for each of the stress inputs, in their order."""
        self._undefined_outputs: set[str] = set()
        """The outputs that hold a NaN or an infinity on the samples too, as a padded list does."""
        self._usual_sizes: dict[str, float] = {}
        """The least `typical_size` of each output on the samples."""

    @classmethod
    def open_samples(
        cls, driver: DriverT, data: Data, preprocessor: Preprocessor | None, batch_size: int, limit: int | None
    ) -> Samples:
        preprocessor = preprocessor or own_preprocessor(driver)
        return open_samples(data, driver.inputs, preprocessor=preprocessor, batch_size=batch_size, limit=limit)

    @classmethod
    def feeds_to_build_for(
        cls, driver: DriverT, samples: Samples, max_new_tokens: int
    ) -> Mapping[str, Iterable[Arrays]]:
        """Returns feeds of every shape that each graph can meet on the samples, for building its engine."""
        batches = batch_if_independent_in(driver.model.graphs[driver.first], samples, for_engine=True)
        return {driver.first: (sample.feeds for sample in batches)}

    def record(self) -> Self:
        """Runs the FP32 model on every sample, and on the stress inputs that it derives from them."""
        graphs = {name: self._widened(name) for name in self.graphs}
        own = {name: self._instrument(name, graph) for name, graph in graphs.items()}
        ranges = {name: RangeObserver(None if self._settings.calibrates else ()) for name in graphs}
        shapes = {name: ShapeObserver(_counted_names(graph)) for name, graph in graphs.items()}
        feeds = {name: FeedShapeObserver() for name in graphs}
        observers: dict[str, list[Observer]] = {
            name: [ranges[name], shapes[name], feeds[name], *own[name]] for name in graphs
        }
        with ObservedSession(graphs, observers, self.driver.model.label) as session:
            self._run_samples(session)
            self.ranges = {name: Ranges(ranges[name].ranges(), shapes[name].shapes) for name in graphs}
            self.feeds = {name: list(each.by_shape.values()) for name, each in feeds.items()}
            """For each graph, feeds of every shape that the samples gave it."""
            self._idle_branches = [branch for each in ranges.values() for branch in each.idle_branches()]
            self.stress, self._uncovered = accepted_inputs(
                self._stress_inputs(session), partial(self._try_stress_input, session)
            )
        self.stress_ranges = {name: Ranges(ranges[name].ranges(), self.ranges[name].shapes) for name in graphs}
        """Each graph's ranges over the samples and the stress inputs together."""
        return self

    def judge(
        self,
        candidates: Mapping[str, Candidate],
        open_runner: OpenRunner,
        budget: Budget,
        indices: Sequence[int] | None = None,
        *,
        stress: Sequence[str] | None = None,
        brief: bool = False,
        gives_up: bool = False,
        known: CandidateOutputs | None = None,
    ) -> Validation:
        """Runs the candidates on the samples at `indices` and on the stress inputs named, by default on all."""
        if indices is None:
            indices = range(len(self.samples))
        stress_inputs = [each for each in self.stress if stress is None or each.name in stress]
        if known and known.session and known.by_sample.keys() >= set(indices) and not stress_inputs:
            opened: AbstractContextManager[Session] = nullcontext(known.session)  # Nothing has to be loaded.
        else:
            feeds = partial(self._feeds_of, indices=indices, stress=stress_inputs)
            opened = Session(
                {name: open_runner(self._runnable_part(name, each), feeds(name)) for name, each in candidates.items()}
            )
        with opened as session, self._while_judging:
            validation = Validation(runtime=session.name, data=self.samples.subset(indices).description, samples=0)
            if indices:
                validation = self.compare(session, budget, indices, Shortcuts(brief, gives_up, known))
            stress_judge = StressJudge(
                budget, self._stress_comparison, session.overflow, self._usual_sizes, self._is_deterministic
            )
            stress_judge.judge(
                validation, stress_inputs if validation.passed or not gives_up else [], partial(self._replay, session)
            )
        if known and validation.excess_on_samples == math.inf:  # Only a run shows an overflow inside the graph.
            known.by_sample.clear()
        validation.checks += [*self._uncovered, *(check for cut in self._cuts.values() for check in cut.unjudged)]
        validation.emulated = session.is_emulated
        self._add_notes_and_warnings(validation, indices, brief=brief)
        if session.is_emulated:
            validation.notes.append(EMULATION_NOTE)
        return validation

    def feeds_for(self, which: int | str) -> dict[str, list[Arrays]]:
        """Returns the first and the last feeds that each graph gets, for one sample or one named stress input."""
        observers = {name: [FirstAndLastFeeds()] for name in self.graphs}
        with self._observed_session(observers) as session:
            if isinstance(which, str):
                self._replay(session, which)
            else:
                self._run_again(session, self.on_every_route(which))
        return {name: observer.feeds for name, [observer] in observers.items()}

    def observe_again(self, observers: Mapping[str, Sequence[Observer]], indices: Sequence[int]) -> None:
        """Runs the FP32 model on some of the samples again, for each graph's observers."""
        with self._observed_session(observers) as session:
            self._run_again(session, indices)

    @staticmethod
    def _activity(session: Session) -> str:
        """Returns what the progress line calls a run of the samples through this session."""
        return (
            "Running the FP32 model again" if isinstance(session, ObservedSession) else f"Validating ({session.name})"
        )

    def on_every_route(self, index: int) -> Sequence[int]:
        """Returns the samples that between them take this one's input through every graph."""
        return [index]

    @abstractmethod
    def compare(self, session: Session, budget: Budget, indices: Sequence[int], shortcuts: Shortcuts) -> Validation:
        """Returns the verdict on some of the samples, without the stress inputs."""

    @abstractmethod
    def _run_samples(self, session: ObservedSession) -> None:
        """Runs the FP32 model on every sample, and keeps what `compare` needs."""

    @abstractmethod
    def _stress_inputs(self, session: ObservedSession) -> Iterable[Iterable[Sample]]:
        """Yields the attempts at each stress input, of which the first that the FP32 model takes is used."""

    @abstractmethod
    def _stress_comparison(self, budget: Budget) -> Comparison:
        """Returns a new comparison for one stress input."""

    @abstractmethod
    def _add_notes_and_warnings(self, validation: Validation, indices: Sequence[int], *, brief: bool) -> None:
        """Adds to a verdict what the user should know of the samples behind it."""

    def _instrument(self, graph: str, model: ir.Model) -> Sequence[Observer]:
        """Lets a subclass add outputs to the copy of a graph that is recorded. Returns any observers of its own."""
        return ()

    def _runnable_part(self, graph: str, candidate: Candidate) -> Candidate:
        """Returns the candidate, cut where the FP32 graph is cut."""
        if graph not in self._cuts:
            return candidate
        if not isinstance(candidate, Prepared) and is_engine(candidate):
            raise UnavailableError(
                "An engine gives only its last outputs, which the FP32 model cannot compute on the CPU. "
                "Validate the engine's ONNX model, which is judged as far as it runs."
            )
        prepared = candidate if isinstance(candidate, Prepared) else prepare(candidate)
        return replace(prepared, model=self._cuts[graph].part_before(prepared.model))

    def _observed_session(self, observers: Mapping[str, Sequence[Observer]]) -> ObservedSession:
        graphs = {name: self._widened(name) for name in self.graphs}
        return ObservedSession(graphs, observers, self.driver.model.label)

    def _run_again(self, session: Session, indices: Sequence[int]) -> None:
        self.compare(session, Budget(math.inf), indices, Shortcuts(brief=True))

    def _widened(self, graph: str) -> ir.Model:
        """Returns a copy of the graph in FP32. Without that, a broken 16-bit model would agree with itself."""
        copy = self.graphs[graph].clone()
        widen_under_the_same_names(copy)
        return copy

    def _keep_outputs(self, results: Arrays) -> dict[str, Any]:
        """Stores the FP32 model's outputs on a sample, and notes what they are like."""
        self._undefined_outputs.update(name for name, result in results.items() if is_undefined(result))
        for name, result in results.items():
            if size := typical_size(result):
                self._usual_sizes[name] = min(size, self._usual_sizes.get(name, size))
        return self._spool.keep_results(results)

    def _largest_shapes(self, graph: str) -> LargestShapes:
        return self._settings.built.largest_of(graph, input_specs(self.graphs[graph]), self.feeds[graph])

    def _feeds_of(self, graph: str, indices: Sequence[int], stress: Sequence[Sample]) -> Iterable[Arrays]:
        """Returns the feeds whose shapes a runtime compiles the graph for."""
        return self.feeds[graph]

    def _try_stress_input(self, session: ObservedSession, sample: Sample) -> bool:
        """Returns whether the FP32 model has an answer. Only then is it kept, and the run shown to the observers."""
        with session.holding_back():
            if (outputs := self._record_stress(session, sample)) is not None:
                session.show_runs()
                self._stress_outputs.append(outputs)
        return outputs is not None

    def _replay(self, session: Session, name: str) -> list[PairedRun]:
        """Runs the stress input of this name, and returns the results beside the FP32 model's."""
        place = [each.name for each in self.stress].index(name)
        return self._replay_stress(session, self.stress[place], self._stress_outputs[place])

    def _record_stress(self, session: Session, sample: Sample) -> Any:
        """Returns what `_replay_stress` needs of the FP32 model's outputs, or None if it has no answer."""
        results = self.driver.run(session, sample.feeds)
        undefined = {name for name, result in results.items() if is_undefined(result)}
        if undefined - self._undefined_outputs or (
            undefined and not any(np.isfinite(results[n]).any() for n in undefined)
        ):
            return None
        return self._spool.keep_results(results)

    def _replay_stress(self, session: Session, sample: Sample, recorded: Any) -> list[PairedRun]:
        return [PairedRun(sample, read_back(recorded), self.driver.run(session, sample.feeds))]


def own_preprocessor(driver: Driver) -> Preprocessor | None:
    """Returns the tokenizer or the processor that lies beside the model's graphs."""
    model = driver.model
    return hub_preprocessor(HubFiles(model.path)) if model.path and model.companions else None


def _counted_names(model: ir.Model) -> list[str]:
    return [name_of(value) for node in model.graph for value in counted_tensors(node)]
