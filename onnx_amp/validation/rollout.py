"""Runs one or more graphs over many steps, and holds the FP32 model's answers to such a run."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import onnx_ir as ir

from onnx_amp.checks import Check
from onnx_amp.execution.calibrate import Probes
from onnx_amp.execution.emulator import overflow_in
from onnx_amp.graph.interface import input_specs
from onnx_amp.graph.ranges import Ranges
from onnx_amp.graph.types import forget_inferred_types
from onnx_amp.metrics import Budget, Validation
from onnx_amp.options.choices import Runtime
from onnx_amp.rewrite.widen import widen_under_the_same_names
from onnx_amp.runtimes.arrays import FeedsByShape
from onnx_amp.runtimes.cpu import CpuRunner
from onnx_amp.runtimes.runner import Arrays, Runner
from onnx_amp.samples import Sample, Samples
from onnx_amp.samples.stored import Spool
from onnx_amp.validation.evidence import Size
from onnx_amp.validation.largest import Built, Largest
from onnx_amp.validation.runners import Candidate, note_runtime, open_runner


class Rollout:
    """The open graphs of one model, by file name. Whoever drives it passes the state from step to step."""

    def __init__(self, runners: Mapping[str, Runner], probes: Mapping[str, Probes] | None = None) -> None:
        self.name = next(iter(runners.values())).name
        self.graphs = list(runners)
        self._runners, self._probes = runners, probes
        self.seen = {graph: FeedsByShape() for graph in runners}
        """Where it has probes: for each graph, stand-ins for the feeds of each shape that it was given."""

    def run(self, graph: str, feeds: Arrays) -> Arrays:
        results = self._runners[graph].infer(feeds)
        if self._probes is None:
            return results
        self._probes[graph].collect(results)
        self.seen[graph].add(feeds)
        return self._probes[graph].removed_from(results)

    def overflow(self) -> str | None:
        return overflow_in(*self._runners.values())


class RolloutReference(ABC):
    """As `Reference`, for a model that runs on its own state. The answers are kept on disk, a few steps at a time."""

    samples: Samples
    sizes: Sequence[Size] = ()
    has_separate_samples = True
    """Whether some of the samples can be run without the others."""

    def __init__(self, graphs: Mapping[str, ir.Model], built: Built, *, label: str, calibrate: bool) -> None:
        self.stress: list[Sample] = []
        self._uncovered: list[Check] = []
        self._spool = Spool()
        probes: dict[str, Probes] = {}
        with ExitStack() as stack:
            runners = {}
            for name, model in graphs.items():
                probed = model.clone()
                widen_under_the_same_names(probed)
                probes[name] = Probes(probed, watched=None if calibrate else ())
                forget_inferred_types(probed)
                runners[name] = stack.enter_context(CpuRunner(probed, label=name or label, in_order=True))
            rollout = Rollout(runners, probes)
            self._run_samples(rollout)
            self.ranges: dict[str, Ranges] = {name: each.ranges() for name, each in probes.items()}
            self.feeds = {name: seen.feeds for name, seen in rollout.seen.items()}
            """For each graph, feeds of every shape that the samples gave it."""
            self._idle_branches = [branch for each in probes.values() for branch in each.idle_branches()]
            largest = {name: built.of(name, input_specs(model), self.feeds[name]) for name, model in graphs.items()}
            self._run_stress(rollout, largest)
        self.stress_ranges = {
            name: replace(each.ranges(), shapes=self.ranges[name].shapes) for name, each in probes.items()
        }

    def judge(
        self,
        candidates: Mapping[str, Candidate],
        runtime: Runtime,
        budget: Budget,
        indices: Sequence[int] | None = None,
        *,
        stress: Sequence[str] | None = None,
        brief: bool = False,
    ) -> Validation:
        with self._opened(candidates, runtime) as rollout:
            validation = self._compare(rollout, budget, indices, stress, brief)
        validation.checks += self._uncovered
        note_runtime(validation, runtime)
        return validation

    @abstractmethod
    def _run_samples(self, rollout: Rollout) -> None: ...

    @abstractmethod
    def _run_stress(self, rollout: Rollout, largest: Mapping[str, Largest]) -> None: ...

    @abstractmethod
    def _compare(
        self, rollout: Rollout, budget: Budget, indices: Sequence[int] | None, stress: Sequence[str] | None, brief: bool
    ) -> Validation: ...

    @contextmanager
    def _opened(self, candidates: Mapping[str, Candidate], runtime: Runtime) -> Iterator[Rollout]:
        with ExitStack() as stack:
            runners = {}
            for name, candidate in candidates.items():
                fed = (Sample(name, feeds) for feeds in self.feeds[name])
                runners[name] = stack.enter_context(open_runner(candidate, runtime, fed))
            yield Rollout(runners)
