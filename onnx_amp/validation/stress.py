"""What the stress inputs mean for a verdict.

A new NaN, a new infinity or an overflow fails it. So does drift past their allowance, and less drift is a warning.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from onnx_amp import progress
from onnx_amp.checks import Check, Status
from onnx_amp.errors import InputError, ShapeError
from onnx_amp.metrics.budget import Budget
from onnx_amp.metrics.comparison import Comparison
from onnx_amp.metrics.distance import compared, squares
from onnx_amp.metrics.result import StressResult, Validation
from onnx_amp.runtimes.runner import Arrays
from onnx_amp.samples.repeats import row_keys
from onnx_amp.samples.sample import Sample, Samples
from onnx_amp.samples.stress import OverdrivenSignal
from onnx_amp.samples.variety import subsample_columns
from onnx_amp.text import number, some

_CHECK = "stress inputs"
_ABOUT_ZERO = 2.0**-12  # This share of an output's usual size is less than FP16 rounds the usual outputs by.
_SIZE_FLOOR = 0.1  # The error of such an output is held to this share of the usual size.


@dataclass(frozen=True)
class LargestInput(Sample):
    """An ordinary input at the largest shapes that an engine takes. It is held to the budget itself."""


def accepted_inputs(
    inputs: Iterable[Iterable[Sample]], try_input: Callable[[Sample], bool]
) -> tuple[list[Sample], list[Check]]:
    """Returns the first attempt at each input that the FP32 model takes, and a check for shapes that stay uncovered.

    `try_input` runs that model, keeps its outputs if they are finite, and returns whether they are.
    """
    accepted: dict[str, Sample] = {}
    uncovered = []
    for attempts in inputs:
        refused = []
        for sample in attempts:
            [key] = row_keys(sample, [], 0)
            with suppress(InputError):
                if key in accepted or try_input(sample):  # An input that is derived twice runs once.
                    accepted[key] = sample if isinstance(sample, LargestInput) else accepted.get(key, sample)
                    break
            if isinstance(sample, LargestInput):
                refused.append(sample.name)
        else:
            if refused:
                reason = f"the FP32 model fails, or is not finite, on an input made for {refused[0]}"
                uncovered.append(Check.not_run("largest shapes", reason))
    return list(_with_unique_names(accepted.values())), uncovered


def _with_unique_names(samples: Iterable[Sample]) -> Iterator[Sample]:
    """Numbers the repeats of a name. Stress inputs are looked up by name, and two profiles may spell alike."""
    counts = Counter[str]()
    for sample in samples:
        counts[sample.name] += 1
        yield sample if counts[sample.name] == 1 else replace(sample, name=f"{sample.name} ({counts[sample.name]})")


def is_undefined(output: object) -> bool:
    """Returns whether the output holds a NaN or +inf. A -inf is legal: it is a mask, or the log of zero."""
    return isinstance(output, np.ndarray) and output.dtype.kind == "f" and not output.max(initial=0) < np.inf


def typical_size(output: object, *, in_full: bool = False) -> float:
    """Returns the RMS of a float output's real values, by default from some of them. Any other output gives 0."""
    if not (isinstance(output, np.ndarray) and output.dtype.kind == "f" and output.size):
        return 0.0
    values = output if in_full else subsample_columns(output[None])
    real = compared(values, values)
    return math.sqrt(squares(real.reference) / max(real.elements, 1))


class PairedRun(NamedTuple):
    """What both models gave on one input. A generator has one for each row of a stress input."""

    sample: Sample
    reference: Arrays
    candidate: Arrays


@dataclass(frozen=True)
class StressJudge:
    """Runs a candidate on the stress inputs, and adds their results and their check to its verdict."""

    budget: Budget
    comparison: Callable[[Budget], Comparison]
    overflow: Callable[[], str | None]
    """Returns what overflowed inside the candidate since it was last asked."""
    usual_sizes: Mapping[str, float]
    """The least `typical_size` of each output on the samples."""
    is_deterministic: bool = True
    """A model that draws random numbers has no one right answer here, so its drift does not count."""

    def judge(self, validation: Validation, inputs: Sequence[Sample], run: Callable[[str], list[PairedRun]]) -> None:
        """Adds the stress inputs to a verdict on the samples, together with any overflow on those."""
        if (overflow := self.overflow()) and validation.drift < math.inf:
            detail = f"{overflow} ({validation.runtime})"
            validation.checks.append(Check.judged("overflow on the samples", False, detail))
            validation.excess = validation.smooth_drift = math.inf
        validation.excess_on_samples = validation.excess
        refused = []
        for sample in progress.track(inputs, "Trying stress inputs") if inputs else ():
            try:
                runs = run(sample.name)
            except ShapeError:
                refused.append(sample.name)
            except InputError as error:
                fault = f"FP32 runs it, and the candidate does not: {error}"
                validation.stress.append(StressResult(name=sample.name, drift=math.inf, broken=True, fault=fault))
            else:
                validation.stress.append(self._judge_input(validation, sample, runs))
        if refused:
            validation.notes.append(f"The candidate does not take the shapes of these stress inputs: {some(refused)}.")
        self._add_check(validation)

    def _judge_input(self, validation: Validation, sample: Sample, runs: Sequence[PairedRun]) -> StressResult:
        if not isinstance(sample, LargestInput):
            runs = [self._with_error_floor(run, validation) for run in runs]
        found, is_broken = self._compare(runs, 1.0, validation.runtime)
        miss, overflow = _worst_miss(found), self.overflow()
        if overflow or is_broken:
            return StressResult(name=sample.name, drift=found.drift, broken=True, miss=miss, fault=overflow or miss)
        if not self.is_deterministic:
            return StressResult(name=sample.name, drift=math.nan, broken=False)
        slack = self._slack_for(sample)
        result = StressResult(name=sample.name, drift=found.drift, broken=False, miss=miss)
        allowed = self._compare(runs, slack, validation.runtime)[0] if miss and slack > 1 else found
        result.fault = _worst_miss(allowed)
        if result.fault or slack == 1:
            validation.excess = max(validation.excess, allowed.excess)
            validation.smooth_drift = max(validation.smooth_drift, allowed.smooth_drift / slack)
        if miss and not result.fault:
            validation.warnings.append(
                f"Over budget on the stress input '{sample.name}': {miss.replace(f'; worst on {sample.name}', '')}. "
                f"That fails only past {self._allowance()}, or with --stress."
            )
        return result

    def _allowance(self) -> str:
        """Names the limit of the stress inputs, where it is wider than the budget."""
        if self.budget.is_quantised:
            return "the wider budget for quantised models"
        return f"{number(self.budget.stress_slack)} times the budget"

    def _slack_for(self, sample: Sample) -> float:
        """Returns how many times the budget an input may drift.

        An overdriven signal gets twice the slack in a quantised model: a fixed scale saturates on it, as the signal
        itself has.
        """
        slack = 1.0 if isinstance(sample, LargestInput) else self.budget.stress_slack
        return 2 * slack if slack > 1 and self.budget.is_quantised and isinstance(sample, OverdrivenSignal) else slack

    def _with_error_floor(self, run: PairedRun, validation: Validation) -> PairedRun:
        """Returns the run with the error of each near-zero output rescaled, as if against a tenth of its usual size.

        An edge filter gives only rounding noise on a flat frame, and no error is small beside that.
        """
        candidate = dict(run.candidate)
        for name in sorted(self.usual_sizes.keys() & run.reference.keys() & candidate.keys()):
            reference, usual = run.reference[name], self.usual_sizes[name]
            size, floor = typical_size(reference, in_full=True), _SIZE_FLOOR * usual
            if size < _ABOUT_ZERO * usual and reference.shape == candidate[name].shape:
                with np.errstate(all="ignore"):
                    error = (candidate[name] - reference) * ((size or 1) / floor)  # Against zeros, drift is absolute.
                    candidate[name] = np.where(np.isfinite(error), reference + error, candidate[name])
                if error.any():
                    validation.notes.append(
                        f"On '{run.sample.name}', FP32's {name} is about zero, so the error counts against a tenth of "
                        "its size on the samples."
                    )
        return run._replace(candidate=candidate)

    def _compare(self, runs: Sequence[PairedRun], slack: float, runtime: str) -> tuple[Validation, bool]:
        """Returns the verdict under `slack` times the budget, and whether an output has a new NaN or infinity."""
        comparison = self.comparison(self.budget.for_stress(slack))
        for run in runs:
            comparison.add(*run)
        return comparison.finish(runtime, Samples([], "a stress input", is_subset=True)), comparison.has_new_non_finite

    def _add_check(self, validation: Validation) -> None:
        slack = self.budget.stress_slack
        if failed := failed_stress(validation):
            detail = f"on '{failed[0].name}', {failed[0].fault}"
            validation.checks.append(Check.judged(_CHECK, False, detail))
            if any(result.broken for result in failed):
                validation.excess = validation.smooth_drift = math.inf
        elif validation.stress:
            within = "within budget" if slack == 1 else f"within {self._allowance()}"
            outcome = within if self.is_deterministic else "no new NaN or infinity"
            names = some([result.name for result in validation.stress], 4)
            detail = f"{outcome} on {names} ({validation.runtime})"
            validation.checks.append(Check.judged(_CHECK, True, detail))
        elif slack == 1:
            validation.checks.append(Check.not_run(_CHECK, "none could be derived from the samples and run"))


def failed_stress(validation: Validation) -> list[StressResult]:
    return [result for result in validation.stress if result.fault]


def only_stress_fails(validation: Validation) -> bool:
    return validation.fails_only(_CHECK)


def _worst_miss(found: Validation) -> str | None:
    """Describes the worst of the failed checks, or returns None if none failed."""
    failed = [check for check in found.checks if check.status is Status.FAILED]
    worst = max(failed, key=lambda check: (check.value == math.inf, check.value == found.drift), default=None)
    return f"{worst.name}: {worst.detail}" if worst else None
