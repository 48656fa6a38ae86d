"""The FP32 model's answers: computed once, kept on disk, and compared with any number of candidates."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cache, partial
from itertools import chain, takewhile
from typing import Any

import onnx_ir as ir

from onnx_amp import progress
from onnx_amp.analysis.selection import find_selection
from onnx_amp.analysis.squashing import unsquashed_outputs
from onnx_amp.analysis.zero_points import zero_points
from onnx_amp.checks import Check
from onnx_amp.execution.calibrate import Probes
from onnx_amp.execution.emulator import overflow_in
from onnx_amp.graph.constants import constant_of
from onnx_amp.graph.interface import input_specs, output_specs
from onnx_amp.graph.metadata import About
from onnx_amp.graph.ops import MAC_OPS, RANDOM_OPS, op_of
from onnx_amp.graph.types import forget_inferred_types, return_only
from onnx_amp.graph.walk import all_nodes, present_inputs
from onnx_amp.metrics import Budget, Comparison, Validation
from onnx_amp.metrics.picks import Picks
from onnx_amp.metrics.task import Task
from onnx_amp.metrics.tasks import recognise
from onnx_amp.metrics.tasks.reading import TaskHints
from onnx_amp.options.choices import Precision, Runtime, TaskName
from onnx_amp.rewrite.widen import widen_under_the_same_names
from onnx_amp.runtimes.arrays import FeedsByShape
from onnx_amp.runtimes.cpu import CpuRunner
from onnx_amp.runtimes.runner import Arrays, Runner
from onnx_amp.samples import Sample, Samples
from onnx_amp.samples.repeats import Distinct
from onnx_amp.samples.stored import Spool, recalled
from onnx_amp.samples.stress import Stress
from onnx_amp.text import number
from onnx_amp.validation.evidence import Evidence
from onnx_amp.validation.independence import Infer, batch_if_independent, has_independent_rows
from onnx_amp.validation.largest import Largest
from onnx_amp.validation.runners import Candidate, note_runtime, open_runner
from onnx_amp.validation.stress import Run, StressJudge, is_undefined, legal_inputs
from onnx_amp.validation.tail import Tail


class Reference:
    """Making one runs the prepared `model` on every sample, and on the stress inputs that it derives from them."""

    def __init__(
        self,
        model: ir.Model,
        samples: Samples,
        *,
        label: str,
        largest: Callable[[Sequence[Arrays]], Largest],
        calibrate: bool = False,
        for_engine: bool = False,
        task: TaskName | None = None,
    ) -> None:
        """`largest` gives the shapes to cover, from feeds of each shape that the samples have."""
        self.model = model
        self.stress: list[Sample] = []
        self._answers: list[dict[str, Any]] = []
        """Of the samples, then of the stress inputs."""
        self._spool = Spool()
        self.evidence = Evidence(input_specs(model))
        self._uncovered: list[Check] = []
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
        self._probes = Probes(probed, watched=None if calibrate else ())
        forget_inferred_types(probed)
        used = {op_of(node) for node in all_nodes(model.graph)}
        with CpuRunner(probed, label=label, in_order=True) as runner:
            # No two runs of a model that draws random numbers agree, and a test would use up some of its draws.
            infer = None if used & RANDOM_OPS else lambda feeds: self._probes.removed_from(runner.infer(feeds))
            self.samples = batch_if_independent(samples, infer, for_engine=for_engine)
            stress = Stress(input_specs(model), zero_points(model))
            seen = self._run_samples(runner, stress, "Calibrating" if calibrate else "Running the FP32 model")
            self.ranges = self._probes.ranges()
            self._idle_branches = self._probes.idle_branches()
            if used & {*RANDOM_OPS, "Dropout"}:
                self._measure_own_drift(runner)
            if not samples.is_subset:
                at_largest = largest(seen).inputs(stress.at, cache(partial(self._keeps_rows_apart, infer)))
                inputs = chain(stress.inputs(), at_largest)
                self.stress, self._uncovered = legal_inputs(inputs, partial(self._take, runner))
        self.stress_ranges = replace(self._probes.ranges(), shapes=self.ranges.shapes)
        """Over the stress inputs too."""
        if not self.evidence.variety.is_varied and sum(self.evidence.items) > 1:
            self._look_for_variety_inside()
        runs = ((sample, self._outputs(index)) for index, sample in enumerate(self.samples))
        self._reading = recognise(TaskHints(About.of(model), self._unsquashed, self._tail), task, runs)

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
        hard = [each for each in self.stress if stress is None or each.name in stress]
        with open_runner(candidate, runtime, chain(samples, hard)) as runner, self._tail or nullcontext():

            def run(sample: Sample) -> list[Run]:
                index = len(self.samples) + [each.name for each in self.stress].index(sample.name)
                return [Run(sample, self._recall(index), runner.infer(sample.feeds))]

            validation = Validation(runtime=runner.name, data=samples.description, samples=0)
            if indices:
                validation = self.compare(runner, budget, indices, brief=brief)
            comparison = partial(self._comparison, brief=True, is_varied=False)
            stress_judge = StressJudge(budget, comparison, partial(overflow_in, runner), not self._own_drift)
            stress_judge.judge(validation, hard, run)
        validation.checks += self._uncovered
        validation.items = sum(self.evidence.items[index] for index in indices)
        validation.warnings[:0] = self.evidence.warnings(self._idle_branches)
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
            validation.notes.append(
                f"The FP32 model's own outputs differ from run to run ({extent}); here {handling}. "
                "Drift on the stress inputs was not judged."
            )
        return validation

    def _unused_labels(self, validation: Validation) -> str | None:
        given, task = self.samples.annotated_with, validation.task
        if not given or (task and any(figure.reference is not None for figure in task.metrics.values())):
            return None
        cause = f"the outputs were read as {task.assumed}" if task else "no task was recognised, and --task names one"
        return f"The samples' {given} were not used: {cause}."

    def compare(self, runner: Runner, budget: Budget, indices: Sequence[int], *, brief: bool) -> Validation:
        """The part of `judge` that is on the samples."""
        comparison = self._comparison(budget, brief=brief, is_varied=self.evidence.variety.is_varied)
        # Random operators draw in sequence, so a sample gets the reference's numbers only in its own turn.
        turns = range(max(indices) + 1) if self._own_drift else indices
        for index in progress.track(turns, f"Validating ({runner.name})"):
            sample = self.samples.loaders[index]()
            results = runner.infer(sample.feeds)
            if index in indices:
                comparison.add(sample, self._recall(index), results)
        return comparison.finish(runner.name, self.samples.subset(indices))

    def _comparison(self, budget: Budget, *, brief: bool, is_varied: bool) -> Comparison:
        tasks: list[Task] = [Picks(self._tail)] if self._tail else []
        tasks += [self._reading.start(brief=brief)] if self._reading else []
        return Comparison(
            budget,
            tasks,
            brief=brief,
            is_varied=is_varied,
            hidden=self._hidden,
            unsquashed=self._unsquashed,
            open_ended=self._open_ended,
        )

    def _run_samples(self, runner: Runner, stress: Stress, description: str) -> list[Arrays]:
        """Returns feeds of each shape that the samples have."""
        distinct, seen = Distinct(self.samples, input_specs(self.model)), FeedsByShape()
        for sample in progress.track(distinct, description):
            results = runner.infer(sample.feeds)
            self._remember(results)
            outputs = {
                name: each for name, each in self._probes.removed_from(results).items() if name not in self._hidden
            }
            self.evidence.observe(sample, outputs)
            stress.observe(sample, outputs)
            seen.add(sample.feeds)
        self.samples = distinct.samples
        return seen.feeds

    def _take(self, runner: Runner, sample: Sample) -> bool:
        results = runner.infer(sample.feeds)
        if is_legal := not any(map(is_undefined, self._probes.removed_from(results).values())):
            self._remember(results)
        return is_legal

    def _keeps_rows_apart(self, infer: Infer | None) -> bool:
        return infer is not None and has_independent_rows(infer, self.samples.loaders[0](), input_specs(self.model))

    def _look_for_variety_inside(self) -> None:
        """Inputs and outputs that all lie near a large offset look alike. What the last layer reads has none."""
        model = self.model.clone()
        widen_under_the_same_names(model)
        operands = [value for node in model.graph if op_of(node) in MAC_OPS for value in present_inputs(node)[:2]]
        if features := [value for value in operands if value.producer() and constant_of(value) is None]:
            return_only(model, list(dict.fromkeys(features[-2:])))
            with CpuRunner(model) as runner:
                for sample in takewhile(lambda _: not self.evidence.variety.is_varied, self.samples):
                    self.evidence.variety.add(runner.infer(sample.feeds))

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
