"""Runs the plans that a search proposes, and counts them."""

import gc
import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from onnx_amp import progress
from onnx_amp.checks import Status
from onnx_amp.formats.plan import Decision, Plan
from onnx_amp.graph.prepare import collector_paused
from onnx_amp.metrics.result import Validation
from onnx_amp.text import number
from onnx_amp.tuning.choice import Nodes
from onnx_amp.tuning.conversion import Conversion
from onnx_amp.tuning.findings import SearchSummary
from onnx_amp.tuning.search import Effort, OutOfTimeError, Search, SearchResult
from onnx_amp.validation.judge import Judge, only_low_sums_fail
from onnx_amp.validation.reference import CandidateOutputs
from onnx_amp.validation.stress import LargestInput

FEWEST_TO_SPLIT = 4  # With fewer samples than this, none is held out.
MOST_SEARCHED = 8  # A search's first round runs at most this many samples.
# Work is counted in multiply-accumulates. Loading a node takes as long as many of those.
_WORK_A_NODE, _WORK_ON_A_GLANCE, _WORK_ON_RELEASES = 1e7, 5e10, 1e11
_MOST_RELEASES, _WHEN_SLOW = 8, Effort(least_gain=0.01, least_cut=0.25)
# A search aims at these shares of the budget. It aims lower if held-out samples will judge its result.
_AIM, _CAUTIOUS_AIM = 0.96, 0.9
_AIM_FOR_SCALES = 0.85  # The samples that set a scale also drift less than others do.


class SearchSettings(NamedTuple):
    """The inputs that a search runs on, as the indices of samples and the names of stress inputs."""

    samples: Sequence[int]
    held_out: Sequence[int]
    """The samples that the trials leave out, and that give the final figures."""
    stress: Sequence[str]
    apart: Sequence[int] = ()
    """Some of the `samples`, which must also pass by themselves."""

    def for_the_verdict_on(self, plan: Plan) -> "SearchSettings":
        """Returns the settings by which a plan is judged in the end.

        If it has no quantised layer, no sample has set a scale, so none is set apart.
        """
        has_scales = any(each.quantisation for each in plan.nodes.values())
        return self if has_scales else self._replace(held_out=[], apart=[])


class TimeLimit:
    """The user's limit on all the searches of one conversion together.

    Without one, the clock never affects a search.
    """

    def __init__(self, seconds: float | None) -> None:
        self._end = math.inf if seconds is None else time.monotonic() + seconds
        self.is_reached = False

    def require_time(self) -> None:
        """Raises OutOfTimeError if the limit is reached."""
        if time.monotonic() >= self._end:
            self.is_reached = True
            raise OutOfTimeError


class Trials:
    """Renders and judges the plans of one search."""

    def __init__(self, conversion: Conversion, judge: Judge, limit: TimeLimit, *, is_quantised: bool = False) -> None:
        """With `is_quantised`, the trials take every accumulator to be FP32. The last validation never does."""
        self._conversion, self._judge = conversion, judge
        self._brief_judge = replace(judge, may_sum_in_fp16=False) if is_quantised else judge
        self._cautious_aim = _AIM_FOR_SCALES if is_quantised else _CAUTIOUS_AIM
        self._limit, self._started, self._count = limit, time.monotonic(), 0
        self._last: tuple[Plan | None, CandidateOutputs] = None, CandidateOutputs()
        self._last_passing: tuple[Plan | None, CandidateOutputs] = self._last

    @cached_property
    def effort(self) -> Effort:
        """Returns how many runs a search may make. The less work a trial is, the more may go into the last gains."""
        runs = min(len(self._judge.reference.samples), MOST_SEARCHED)
        releases = min(int(_WORK_ON_RELEASES / self._work(runs)), _MOST_RELEASES)
        return Effort(releases=releases) if releases else _WHEN_SLOW

    def samples_for_a_glance(self, samples: Sequence[int]) -> Sequence[int]:
        """Returns the first few samples, for a comparison that need not be fine.

        A stream keeps all of them, since a few of its steps say little.
        """
        if not self._judge.reference.has_separate_samples:
            return samples
        counts = [count for count in range(1, MOST_SEARCHED + 1) if self._work(count) <= _WORK_ON_A_GLANCE]
        return samples[: max(counts, default=1)]

    def _work(self, runs: int) -> float:
        """Estimates the work of one trial on this many samples, in multiply-accumulates."""
        graphs = self._conversion.graphs.values()
        return sum(runs * sum(graph.macs.values()) + _WORK_A_NODE * len(graph.flow.nodes) for graph in graphs)

    def quick_trial(self, plan: Plan, samples: Sequence[int], stress: Sequence[str] = ()) -> Validation:
        """Counts one trial, and judges the plan on just these samples and stress inputs."""
        self._count += 1
        return self._run(plan, samples, stress)

    def trial(self, plan: Plan, settings: SearchSettings) -> Validation:
        """Judges the plan on the search's inputs, and on any samples that must pass by themselves.

        Returns the worse result.
        """
        result = self.quick_trial(plan, settings.samples, settings.stress)
        return max(result, self._run(plan, settings.apart), key=lambda each: each.excess) if settings.apart else result

    def _run(self, plan: Plan, samples: Sequence[int], stress: Sequence[str] = ()) -> Validation:
        with progress.shown_on(None), collector_paused():
            candidates, known = self._conversion.render(plan), self._outputs_of(plan)
            validation = self._brief_judge(candidates, samples, stress=stress, brief=True, gives_up=True, known=known)
            del candidates
            gc.collect(0)  # The trial's graph may hold weights, and is a cycle that a later collection would miss.
        if validation.passed:
            self._last_passing = self._last
        return validation

    def search(
        self,
        sought: str,
        search: Search,
        plan: Callable[[Nodes], Plan],
        settings: SearchSettings,
        known: Mapping[Nodes, Validation],
    ) -> SearchResult:
        """Runs a search, with a trial of `plan(kept)` as its judge. `sought` goes into the progress line."""
        with progress.task(f"Searching for {sought}", search.effort.runs) as advance:

            def judge(kept: Nodes) -> Validation:
                self._limit.require_time()
                result = self.trial(plan(kept), settings)
                advance(1)
                return result

            return search.run(judge, known, self._cautious_aim if settings.held_out and settings.samples else _AIM)

    def validate(self, plan: Plan, settings: SearchSettings) -> Validation:
        """Returns the whole verdict, for which the plan must pass on every sample.

        If it passes, the figures are those of the samples that the search never saw.
        """
        whole = self._judge(self._conversion.render(plan), known=self._outputs_of(plan))
        if not (settings.samples and (others := settings.held_out or settings.apart) and whole.passed):
            return whole
        # What is slow to judge, the stress inputs and FP16 accumulators, has passed and need not run again.
        best_case = replace(self._judge, may_sum_in_fp16=False)
        unseen = best_case(self._conversion.render(plan), others, stress=[], known=self._outputs_of(plan))
        measured = {check.name: check for check in unseen.checks if check.status is not Status.NOT_RUN}
        unseen.checks = list(({check.name: check for check in whole.checks} | measured).values())
        unseen.stress, unseen.low_sums, unseen.warnings = whole.stress, whole.low_sums, whole.warnings
        unseen.scores_on_all, unseen.drift_on_all = whole.scores(), whole.drift
        unseen.notes.append(
            f"The figures are from the {unseen.items or unseen.samples:,} samples that the search never saw. "
            f"All {whole.items or whole.samples:,} pass too, at a drift of {number(whole.drift)}."
        )
        return unseen

    def validate_quantised(self, plan: Plan, settings: SearchSettings) -> tuple[Plan, Validation]:
        """Returns a quantised plan with its whole verdict.

        The trials leave out FP16 accumulators. If only those make the plan fail, its FP16 products are given FP32 ones.
        """
        settings = settings.for_the_verdict_on(plan)
        # The held-out samples are the likeliest to fail, and the verdict keeps their outputs.
        if settings.held_out and not (unseen := self.quick_trial(plan, settings.held_out)).passed:
            return plan, unseen
        validation = self.validate(plan, settings)
        decisions = {name: plan.nodes[name] for name in self._conversion.open_accumulators(plan)}
        products = [name for name, each in decisions.items() if each.packing or not each.quantisation]
        if not (products and only_low_sums_fail(validation)):
            return plan, validation
        asking = {name: replace(plan.nodes[name], fp32_accumulator=True) for name in products}
        plan = plan.with_decisions(asking)
        return plan, self.validate(plan, settings)

    def summary(self, kept: list[str], settings: SearchSettings) -> SearchSummary:
        return SearchSummary(
            trials=self._count,
            seconds=time.monotonic() - self._started,
            timed_out=self._limit.is_reached,
            kept=kept,
            search_samples=len(settings.samples),
            held_out_samples=len(settings.held_out),
        )

    def _outputs_of(self, plan: Plan) -> CandidateOutputs:
        """Returns the store for a plan's outputs, which holds those of any recent trial of the same plan.

        The verdict is mostly on the last plan that passed a trial, and so need not run those samples again.
        """
        for earlier, outputs in self._last, self._last_passing:
            if earlier and _with_best_case_sums(earlier) == _with_best_case_sums(plan):
                # A copy shares the best case's outputs, and starts anew on those with FP16 accumulators.
                self._last = plan, outputs if earlier == plan else replace(outputs)
                return self._last[1]
        self._last = plan, CandidateOutputs()
        return self._last[1]


def largest_inputs(judge: Judge) -> list[str]:
    """Returns the names of the stress inputs that have the largest shapes. They are held to the budget itself."""
    return [each.name for each in judge.reference.stress if isinstance(each, LargestInput)]


def _with_best_case_sums(plan: Plan) -> dict[str, Decision]:
    """Returns the plan's decisions without the FP32 accumulators that the emulator's best case has anyway.

    A Gemm keeps its own, since it then adds its bias apart, and so gives other results.
    """
    return {
        name: replace(each, fp32_accumulator=False) if each.fp32_accumulator and each.op != "Gemm" else each
        for name, each in plan.nodes.items()
    }
