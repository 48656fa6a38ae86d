"""Runs searches over the plans of one conversion, and counts what they cost."""

import gc
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

from onnx_amp import progress
from onnx_amp.checks import Status
from onnx_amp.formats.plan import Plan
from onnx_amp.graph.prepare import collector_paused
from onnx_amp.metrics import Validation
from onnx_amp.text import number
from onnx_amp.tuning.conversion import Conversion
from onnx_amp.tuning.findings import SearchSummary
from onnx_amp.tuning.search import LATE_GAIN, PATIENCE, Nodes, Search
from onnx_amp.validation.judge import Judge

FEWEST_TO_SPLIT = 4
MOST_SEARCHED = 8
_LEISURE = 0.1  # of the time limit. After that, small gains are not worth the wait
_MARGIN = 0.9  # aim under the budget when unseen samples will have the last word


class SearchSettings(NamedTuple):
    """What a search runs on, and when it stops."""

    samples: Sequence[int]
    held_out: Sequence[int]
    stress: Sequence[str]
    deadline: float
    patience: int = PATIENCE
    late_gain: float = LATE_GAIN
    probe: int | None = None
    """One of the samples, on which groups of nodes may be measured."""
    apart: Sequence[int] = ()
    """More samples to search on, which must pass by themselves."""


class Trials:
    def __init__(self, conversion: Conversion, judge: Judge, time_limit: float, *, best_case: bool = False) -> None:
        """With `best_case`, a trial takes every accumulator to be FP32. The last validation never does."""
        self._conversion, self._judge, self._time_limit = conversion, judge, time_limit
        self._brief_judge = replace(judge, may_sum_in_fp16=False) if best_case else judge
        self._started = time.monotonic()
        self._count, self._timed_out = 0, False

    def terms(self, samples: Sequence[int], held_out: Sequence[int], stress: Sequence[str]) -> SearchSettings:
        """If the held-out samples refuse an answer, the time that is left goes to a search on all of them."""
        return SearchSettings(samples, held_out, stress, self._started + self._time_limit * (0.75 if held_out else 1))

    def briefly(self, plan: Plan, samples: Sequence[int], stress: Sequence[str] = ()) -> Validation:
        self._count += 1
        with progress.shown_on(None), collector_paused():
            validation = self._brief_judge(self._conversion.render(plan), samples, stress=stress, brief=True)
            gc.collect(0)  # the trial's graph, which may hold weights, is a cycle that a later collection would miss
        return validation

    def search(
        self,
        sought: str,
        costs: Mapping[str, float],
        total_cost: Callable[[Nodes], float],
        plan: Callable[[Nodes], Plan],
        terms: SearchSettings,
        run: Callable[[Search], Nodes],
    ) -> tuple[Nodes, bool]:
        """Returns the best choice, and whether it is good enough."""
        with progress.task(f"Searching for {sought}", max(terms.deadline - time.monotonic(), 1)) as advance:

            def judge(samples: Sequence[int], chosen: Nodes) -> Validation:
                started = time.monotonic()
                result = self.briefly(plan(chosen), samples, terms.stress)
                if terms.apart:
                    result = max(result, self.briefly(plan(chosen), terms.apart), key=lambda each: each.excess)
                advance(time.monotonic() - started)
                return result

            search = Search(
                costs,
                cache(total_cost),
                partial(judge, terms.samples),
                probe=None if terms.probe is None else partial(judge, [terms.probe]),
                late=self._started + _LEISURE * self._time_limit,
                deadline=terms.deadline,
                allowance=_MARGIN if terms.held_out and terms.samples else 1.0,
                patience=terms.patience,
                late_gain=terms.late_gain,
            )
            chosen = run(search)
        self._timed_out |= search.timed_out
        return chosen, search.is_met

    def validate(self, plan: Plan, terms: SearchSettings) -> Validation:
        """It must pass on every sample. The figures are then those of the samples that the search never saw."""
        whole = self._judge(self._conversion.render(plan))
        if not (terms.samples and (others := terms.held_out or terms.apart) and whole.passed):
            return whole
        # What is slow to judge, the stress inputs and FP16 accumulators, has passed and need not run again.
        best_case = replace(self._judge, may_sum_in_fp16=False)
        unseen = best_case(self._conversion.render(plan), others, stress=[])
        measured = {check.name: check for check in unseen.checks if check.status is not Status.NOT_RUN}
        unseen.checks = list(({check.name: check for check in whole.checks} | measured).values())
        unseen.stress, unseen.low_sums, unseen.warnings = whole.stress, whole.low_sums, whole.warnings
        unseen.scores_on_all = whole.scores()
        unseen.notes.append(f"On all the samples, searched ones too, drift is {number(whole.drift)}.")
        return unseen

    def summary(self, kept: list[str], terms: SearchSettings) -> SearchSummary:
        return SearchSummary(
            trials=self._count,
            seconds=time.monotonic() - self._started,
            timed_out=self._timed_out,
            kept=kept,
            search_samples=len(terms.samples) + len(terms.apart),
            held_out_samples=len(terms.held_out),
        )
