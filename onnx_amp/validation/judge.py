"""The verdict on a candidate, whichever accumulators the target picks for its products.

A GPU's figure is the truth. The emulator gives two: `drift` is with FP32 accumulators, the best that a kernel does,
and the other is with FP16 accumulators in every product that does not ask for better.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from onnx_amp.checks import Check, Status
from onnx_amp.execution.emulator import Emulator
from onnx_amp.graph.prepare import Prepared
from onnx_amp.metrics.budget import Budget
from onnx_amp.metrics.result import LowSums, Validation
from onnx_amp.rewrite.expansion import unmeasured
from onnx_amp.rewrite.low_sums import low_sums
from onnx_amp.runtimes.runner import Candidate, Runner
from onnx_amp.samples.sample import Samples
from onnx_amp.text import counted, number, some
from onnx_amp.validation.reference import CandidateOutputs, ReferenceOutputs
from onnx_amp.validation.stress import LargestInput

_CHECK = "FP16 accumulators"
_SUMMING_IN_FP16 = partial(Emulator.open, sums_in_fp16=True)
_FEWEST_ITEMS = 4
_FAR_WITHIN = 0.6  # Only under this share of the budget may a few samples speak for all.


@dataclass(frozen=True)
class Judge:
    """Gives the verdict on any number of candidates, against one reference, on one runtime and under one budget."""

    reference: ReferenceOutputs[Any]
    runner: type[Runner]
    budget: Budget
    may_sum_in_fp16: bool
    """The target may pick FP16 accumulators, so an emulated verdict must hold with those too."""

    def __call__(
        self,
        candidates: Mapping[str, Candidate],
        indices: Sequence[int] | None = None,
        *,
        stress: Sequence[str] | None = None,
        brief: bool = False,
        gives_up: bool = False,
        known: CandidateOutputs | None = None,
    ) -> Validation:
        """Judges the samples at `indices` and the stress inputs named, by default all of them.

        `Shortcuts` explains the other keywords.
        """
        prepared = {name: each for name, each in candidates.items() if isinstance(each, Prepared)}
        tries_low_sums = self.runner.is_emulated and self.may_sum_in_fp16
        products = sum(len(low_sums(each.model)) for each in prepared.values()) if tries_low_sums else 0
        copies = {name: each.copy() for name, each in prepared.items() if products}  # Emulating uses a graph up.

        known = known if self.runner.is_emulated else None  # Another build of an engine may pick other kernels.
        doubts = _unmeasured_op_warnings(prepared.values()) if self.runner.is_emulated and not brief else []
        validation = self.reference.judge(
            candidates,
            self.runner.open,
            self.budget,
            indices,
            stress=stress,
            brief=brief,
            gives_up=gives_up,
            known=known,
        )
        validation.warnings += doubts
        if products and (validation.passed or brief):
            found = self._with_low_sums(copies, validation, indices, stress, known or CandidateOutputs(), brief=brief)
            validation.low_sums = LowSums(products=products, drift=found.drift, items=found.items or found.samples)
            validation.checks.append(_low_sums_check(found, validation.low_sums))
            validation.excess = max(validation.excess, found.excess)
            validation.smooth_drift = max(validation.smooth_drift, found.smooth_drift)
        return validation

    def _with_low_sums(
        self,
        candidates: Mapping[str, Prepared],
        with_fp32_sums: Validation,
        indices: Sequence[int] | None,
        stress: Sequence[str] | None,
        known: CandidateOutputs,
        *,
        brief: bool,
    ) -> Validation:
        """Returns the verdict with FP16 accumulators. Emulating them is slow, so a few samples are tried first."""
        # Only the stress inputs that are held to the budget itself are worth this slower run.
        all_are_held = self.budget.stress_slack == 1
        held = [each.name for each in self.reference.stress if all_are_held or isinstance(each, LargestInput)]
        names = [name for name in held if stress is None or name in stress]
        judge = partial(self.reference.judge, stress=names, known=known.with_low_sums)
        if not brief and (few := self._representative_samples(with_fp32_sums, indices)):
            copies = {name: each.copy() for name, each in candidates.items()}
            found = judge(copies, _SUMMING_IN_FP16, self.budget, few, brief=True)
            if found.excess_on_samples <= _FAR_WITHIN:
                return found
        return judge(candidates, _SUMMING_IN_FP16, self.budget, indices, brief=brief)

    def _representative_samples(self, with_fp32_sums: Validation, indices: Sequence[int] | None) -> list[int]:
        """Returns the sample that drifts most, and then those with the longest sums and the largest values.

        The list is empty where a few cannot speak for all, as for a stated metric.
        """
        indices = range(len(self.reference.samples)) if indices is None else indices
        if self.budget.limits or self.budget.stress_slack == 1 or not self.reference.has_separate_samples:
            return []
        count = max(math.ceil(_FEWEST_ITEMS * len(indices) / (with_fp32_sums.items or len(indices) or 1)), 1)
        if count >= len(indices) or with_fp32_sums.excess_on_samples > _FAR_WITHIN:
            return []
        worst = indices[drifting_samples(with_fp32_sums, self.reference.samples.subset(indices))[0]]
        sizes = {index: self.reference.sizes[index] for index in indices}
        longest_first = sorted(sizes, key=sizes.__getitem__, reverse=True)
        loudest = max(sizes, key=lambda index: (sizes[index].peak, sizes[index].elements))
        needed = [worst]
        if sizes[longest_first[0]].elements > 2 * sizes[worst].elements:
            needed.append(longest_first[0])
        if sizes[loudest].peak > 2 * sizes[worst].peak:
            needed.append(loudest)
        ranked = list(dict.fromkeys([*needed, *longest_first]))
        return sorted(ranked[: max(count, len(set(needed)))])


def _unmeasured_op_warnings(candidates: Iterable[Prepared]) -> list[str]:
    if ops := sorted({op for each in candidates for op in unmeasured(each.model)}):
        return [f"The emulator computes inside {some(ops)} in FP32, so only a GPU can show its 16-bit error."]
    return []


def _low_sums_check(found: Validation, sums: LowSums) -> Check:
    supposing = f"if TensorRT sums {counted(sums.products, 'product')} in FP16"
    if failed := [check for check in found.checks if check.status is Status.FAILED]:
        remedy = "convert's --accumulate asks for FP32 sums, which --target onnxruntime always has"
        detail = f"{supposing}, {failed[0].name}: {failed[0].detail}. {remedy}"
        return Check.judged(_CHECK, False, detail, failed[0].value, failed[0].limit)
    detail = (
        f"within budget {supposing}: drift {number(sums.drift)} on {counted(sums.items, 'sample')} ({found.runtime})"
    )
    return Check.judged(_CHECK, True, detail)


def only_low_sums_fail(validation: Validation) -> bool:
    return validation.fails_only(_CHECK)


def drifting_rows(validation: Validation, samples: Samples) -> list[tuple[int, int]]:
    """Returns the sample and the row of each item that drifts at least half as much as any, the worst first."""
    figures = sorted((each for output in validation.outputs for each in output.worst_samples), key=lambda f: -f.value)
    places: dict[str, tuple[int, int]] = {}
    for index, sample in enumerate(samples):
        places |= {sample.name: (index, 0)} | {name: (index, row) for row, name in enumerate(sample.items)}
    names = [figure.sample for figure in figures if figure.value >= figures[0].value / 2]
    return [places[name] for name in names if name in places]


def drifting_samples(validation: Validation, samples: Samples) -> list[int]:
    """Returns the indices of the samples that hold the `drifting_rows`, or else of the first sample."""
    return list(dict.fromkeys(index for index, _ in drifting_rows(validation, samples))) or [0]
