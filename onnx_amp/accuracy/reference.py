"""The FP32 model's answers: computed once, kept on disk, and compared with any number of candidates."""

import math
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from itertools import chain
from typing import Any

import numpy as np
import onnx_ir as ir

from onnx_amp import progress
from onnx_amp.accuracy.calibrate import Probes
from onnx_amp.accuracy.evidence import Evidence
from onnx_amp.accuracy.independence import settled
from onnx_amp.accuracy.runners import Candidate, note_runtime, open_runner
from onnx_amp.accuracy.stress import add_stress, judge_stress
from onnx_amp.accuracy.tail import Tail
from onnx_amp.analysis.selection import find_selection
from onnx_amp.analysis.squashing import unsquashed_outputs
from onnx_amp.choices import Precision, Runtime, TaskName
from onnx_amp.errors import InputError
from onnx_amp.graph.interface import input_specs, output_specs
from onnx_amp.graph.metadata import About
from onnx_amp.graph.ops import RANDOM_OPS, op_of
from onnx_amp.graph.types import forget_inferred_types
from onnx_amp.graph.walk import all_nodes
from onnx_amp.metrics import Budget, Comparison, Validation
from onnx_amp.metrics.picks import Picks
from onnx_amp.metrics.task import Task
from onnx_amp.metrics.tasks import recognise
from onnx_amp.metrics.tasks.reading import Clues
from onnx_amp.rewrite.widen import widen_under_the_same_names
from onnx_amp.runtimes.cpu import CpuRunner
from onnx_amp.runtimes.runner import Arrays, Runner
from onnx_amp.samples import Sample, Samples
from onnx_amp.samples.stored import Spool, recalled
from onnx_amp.samples.stress import Stress
from onnx_amp.text import number


class Reference:
    """Making one runs the prepared `model` on every sample, and on the stress inputs that it derives from them."""

    def __init__(
        self,
        model: ir.Model,
        samples: Samples,
        *,
        label: str,
        calibrate: bool = False,
        for_engine: bool = False,
        task: TaskName | None = None,
    ) -> None:
        self.model = model
        self.stress: list[Sample] = []
        self._answers: list[dict[str, Any]] = []
        """Of the samples, then of the stress inputs."""
        self._spool = Spool()
        self._evidence = Evidence(input_specs(model))
        self._unsquashed = unsquashed_outputs(model)
        self._open_ended = {
            spec.name for spec in output_specs(model) if spec.shape and not isinstance(spec.shape[-1], int)
        }
        self._own_drift = 0.0

        probed = model.clone()
        widen_under_the_same_names(probed)  # Otherwise a broken 16-bit model would agree with itself.
        selection = find_selection(probed)
        self._tail = Tail(probed, selection) if selection else None
        self._hidden = set(self._tail.witnesses.values()) if self._tail else set()
        self._probes = Probes(probed, of_ranges=calibrate)
        forget_inferred_types(probed)
        used = {op_of(node) for node in all_nodes(model.graph)}
        with CpuRunner(probed, label=label, in_order=True) as runner:
            # No two runs of a model that draws random numbers agree, and a test would use up some of its draws.
            infer = None if used & RANDOM_OPS else lambda feeds: self._probes.removed_from(runner.infer(feeds))
            self.samples = settled(samples, infer, for_engine=for_engine)
            stress = self._run_samples(runner, "Calibrating" if calibrate else "Running the FP32 model")
            self.ranges = self._probes.ranges()
            self._idle_branches = self._probes.idle_branches()
            if used & {*RANDOM_OPS, "Dropout"}:
                self._measure_own_drift(runner)
            if not samples.is_subset:
                self._run_stress(runner, stress)
        self.stress_ranges = self._probes.ranges()
        """Over the stress inputs too."""
        runs = ((sample, self._outputs(index)) for index, sample in enumerate(self.samples))
        self._reading = recognise(Clues(About.of(model), self._unsquashed, self._tail), task, runs)

    def judge(
        self,
        candidate: Candidate,
        runtime: Runtime,
        budget: Budget,
        indices: Sequence[int] | None = None,
        *,
        stress: Sequence[str] | None = None,
        brief: bool = False,
    ) -> Validation:
        """Run `candidate` on the samples at `indices` and on the stress inputs named; by default on all."""
        indices = range(len(self.samples)) if indices is None else indices
        samples = self.samples.subset(indices)
        hard = {
            len(self.samples) + n: each for n, each in enumerate(self.stress) if stress is None or each.name in stress
        }
        with open_runner(candidate, runtime, chain(samples, hard.values())) as runner, self._tail or nullcontext():
            validation = Validation(runtime=runner.name, data=samples.description, samples=0)
            if indices:
                validation = self.compare(runner, budget, indices, brief=brief)
            outcomes = []
            for index, sample in progress.track(hard.items(), "Trying stress inputs") if hard else ():
                comparison = self._comparison(budget.for_stress(), brief=True)
                with suppress(InputError):  # an engine's profile, or a fixed shape, may refuse it
                    comparison.add(sample, self._recall(index), runner.infer(sample.feeds))
                    outcomes.append(
                        judge_stress(sample.name, comparison, runner.name, is_repeatable=not self._own_drift)
                    )
        add_stress(validation, outcomes, [sample.name for sample in hard.values()], is_held=budget.stress)
        validation.items = sum(self._evidence.items[index] for index in indices)
        validation.warnings[:0] = self._evidence.warnings(self._idle_branches)
        if indices and (unused := self._unused_labels(validation)):
            validation.warnings.append(unused)
        if self._reading and not self._reading.has_findings:
            validation.warnings.append(
                f"As {self._reading.name}, the FP32 model finds nothing in any sample. Give some in which it does."
            )
        note_runtime(validation, runtime)
        if self._own_drift:
            extent = "even in shape" if math.isinf(self._own_drift) else f"drift {number(self._own_drift)}"
            handling = "both drew the same random numbers" if validation.emulated else "the drift includes that"
            validation.notes.append(f"The FP32 model's own outputs differ from run to run ({extent}); here {handling}.")
        return validation

    def _unused_labels(self, validation: Validation) -> str | None:
        given, task = self.samples.annotated_with, validation.task
        if not given or (task and any(figure.reference is not None for figure in task.metrics.values())):
            return None
        cause = f"the outputs were read as {task.assumed}" if task else "no task was recognised, and --task names one"
        return f"The samples' {given} were not used: {cause}."

    def compare(self, runner: Runner, budget: Budget, indices: Sequence[int], *, brief: bool) -> Validation:
        """The part of `judge` that is on the samples."""
        comparison = self._comparison(budget, brief)
        # Random operators draw in sequence, so a sample gets the reference's numbers only in its own turn.
        turns = range(max(indices) + 1) if self._own_drift else indices
        for index in progress.track(turns, f"Validating ({runner.name})"):
            sample = self.samples.loaders[index]()
            results = runner.infer(sample.feeds)
            if index in indices:
                comparison.add(sample, self._recall(index), results)
        return comparison.finish(runner.name, self.samples.subset(indices))

    def _comparison(self, budget: Budget, brief: bool) -> Comparison:
        tasks: list[Task] = [Picks(self._tail)] if self._tail else []
        tasks += [self._reading.start(brief=brief)] if self._reading else []
        return Comparison(
            budget, tasks, brief=brief, hidden=self._hidden, unsquashed=self._unsquashed, open_ended=self._open_ended
        )

    def _run_samples(self, runner: Runner, description: str) -> Stress:
        stress = Stress(input_specs(self.model))
        for sample in progress.track(self.samples, description):
            self._remember(runner.infer(sample.feeds))
            self._evidence.observe(sample)
            stress.observe(sample)
        return stress

    def _run_stress(self, runner: Runner, stress: Stress) -> None:
        """An input is legal if the FP32 model takes it and stays finite."""
        for attempts in stress.inputs():
            for sample in attempts:
                try:
                    results = runner.infer(sample.feeds)
                except InputError:
                    continue
                if not any(map(is_undefined, self._probes.removed_from(results).values())):
                    self._remember(results)
                    self.stress.append(sample)
                    break

    def _measure_own_drift(self, runner: Runner) -> None:
        first, again = self.samples.loaders[0](), Comparison(Budget.parse(Precision.FP16), brief=True)
        again.add(first, self._recall(0), runner.infer(first.feeds))
        repeat = again.finish(runner.name, self.samples)
        self._own_drift = repeat.drift or repeat.excess

    def _remember(self, results: Arrays) -> None:
        self._probes.collect(results)
        self._answers.append(self._spool.keep_results(self._probes.removed_from(results)))

    def _outputs(self, index: int) -> Arrays:
        return {name: answer for name, answer in self._recall(index).items() if name not in self._hidden}

    def _recall(self, index: int) -> Arrays:
        return recalled(self._answers[index])


def is_undefined(output: object) -> bool:
    """-inf is a mask, or the log of nothing."""
    return isinstance(output, np.ndarray) and output.dtype.kind == "f" and not output.max(initial=0) < np.inf
