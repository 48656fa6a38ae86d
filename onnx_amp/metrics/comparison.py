"""Compares two models' outputs, a sample at a time, and gives the verdict."""

import math
from collections.abc import Collection, Sequence

import numpy as np

from onnx_amp.checks import Check, Status
from onnx_amp.errors import InputError, near_names
from onnx_amp.metrics.budget import Budget
from onnx_amp.metrics.catalog import PARTS, TASK_METRICS, UNPADDED
from onnx_amp.metrics.kinds import kind_of
from onnx_amp.metrics.limit import JudgedCheck, Limit
from onnx_amp.metrics.pair import Pair, as_tensor
from onnx_amp.metrics.parts import PART_SLACK
from onnx_amp.metrics.result import OutputResult, TaskResult, Validation
from onnx_amp.metrics.tally import Tally
from onnx_amp.metrics.task import Aligned, Task
from onnx_amp.runtimes.runner import Arrays
from onnx_amp.samples.sample import Sample, Samples
from onnx_amp.text import some


class Comparison:
    """Keeps a tally for each output, and gives each sample to the tasks and then to the tallies."""

    def __init__(
        self,
        budget: Budget,
        tasks: Sequence[Task] = (),
        *,
        brief: bool = False,
        is_varied: bool = False,
        hidden: Collection[str] = (),
        unsquashed: Collection[str] = (),
        open_ended: Collection[str] = (),
    ) -> None:
        """With `brief`, only what the budget bounds is measured, which is all that a search needs.

        `is_varied` says that the samples are known to differ. Otherwise those that are compared must show it.

        `hidden` names those of the reference's tensors that only tasks read. `unsquashed` names the outputs that the
        graph shows not to be probabilities, and `open_ended` those whose last axis has no fixed length.
        """
        self._budget, self._tasks, self._brief, self._hidden = budget, tasks, brief, hidden
        self._unsquashed, self._open_ended, self._is_varied = unsquashed, open_ended, is_varied
        self._tallies: dict[str, Tally] = {}
        self._samples = self._empty_batches = 0
        self._emptiness_is_an_answer = False

    @property
    def has_new_non_finite(self) -> bool:
        return any(tally.has_new_non_finite for tally in self._tallies.values())

    @property
    def is_broken(self) -> bool:
        """Returns whether an output has failed, whatever the other samples give."""
        return any(tally.fault for tally in self._tallies.values())

    def add(self, sample: Sample, reference_outputs: Arrays, candidate: Arrays) -> None:
        """Compares both models' outputs on one sample."""
        reference = {name: output for name, output in reference_outputs.items() if name not in self._hidden}
        with np.errstate(all="ignore"):  # NaN and infinity are counted, so they need no warning.
            if not self._samples:
                self._make_tallies(sample, reference)
            aligned: dict[str, Aligned] = {}
            for task in self._tasks:
                tie_drift = max(self._tallies[name].tie_drift for name in task.outputs)
                aligned |= task.compare(sample, reference_outputs, candidate, tie_drift)
            for name, tally in self._tallies.items():
                tally.add(sample, reference, candidate, aligned.get(name))
        self._samples += 1
        has_no_input = any(map(_is_empty, sample.feeds.values()))
        has_no_output = all(map(_is_empty, reference.values()))
        self._empty_batches += has_no_input and has_no_output
        # With no values to pick from or to reduce, an empty or an infinite result is the whole answer.
        self._emptiness_is_an_answer |= has_no_input or (has_no_output and not self._tasks)

    def finish(self, runtime: str, samples: Samples) -> Validation:
        """Returns the figures and the checks for all the samples that were added."""
        outputs, notes = [], list(samples.notes)
        found, verdicts = self._judge_task(runtime, samples)
        for name, tally in self._tallies.items():
            flips = next(filter(None, (task.flips(name) for task in self._tasks)), None)
            output, checks, remarks = tally.finish(runtime, samples.is_subset, flips)
            if found and found.replaces_limits and name in found.outputs:
                checks = [each for each in checks if not each.is_implied]
                if all(each.check.limit != tally.bound for each in checks):
                    output.drift_limit = None
            outputs.append(output)
            verdicts += checks
            notes += remarks
        if not any(each.excess > 1 for each in verdicts) and (lacking := self._why_nothing_counts(samples)):
            check = Check(name="samples", status=Status.FAILED, detail=f"{lacking} ({runtime})")
            verdicts.append(JudgedCheck(check, math.inf))
        broken = not outputs or self.is_broken
        nearest = max(verdicts, key=lambda each: each.excess, default=None)
        return Validation(
            runtime=runtime,
            data=samples.description,
            samples=self._samples,
            weak_evidence=samples.weak,
            outputs=outputs,
            task=found,
            checks=[each.check for each in verdicts],
            notes=notes,
            excess=nearest.excess if nearest else 0.0,
            nearest_check=nearest.check.name if nearest and nearest.excess else None,
            smooth_drift=math.inf if broken else max(map(_smooth_drift, outputs)),
        )

    def _judge_task(self, runtime: str, samples: Samples) -> tuple[TaskResult | None, list[JudgedCheck]]:
        """Returns the task's result, and the checks of its default limits and of the user's limits on its metrics."""
        stated = [limit for limit in self._budget.limits if limit.metric in TASK_METRICS.values()]
        task, found = next(((task, found) for task in self._tasks if (found := task.result())), (None, None))
        if task and any(self._tallies[name].fault for name in task.outputs):  # That output fails by itself.
            return None, []
        figures = found.metrics if found else {}
        missing = [limit.metric for limit in stated if limit.metric.name not in figures]
        if missing and not samples.is_subset:
            raise InputError(
                f"The metric {missing[0].name} needs {missing[0].needs}. --task says what the model is for."
            )
        if task is None or found is None:
            return None, []
        found.replaces_limits &= samples.is_subset or task.has_enough
        drift = max(self._tallies[name].bound for name in task.outputs)
        bounds = task.limits(drift) if (found.replaces_limits or task.adds_limits) and drift < math.inf else {}
        implied = [
            Limit(TASK_METRICS[name], bound, floor=TASK_METRICS[name].scale.has_a_floor)
            for name, bound in bounds.items()
            if all(limit.metric.name != name for limit in stated)
        ]
        return found, [
            limit.judge(f"{limit.name} of {found.outputs[0]}", figures[limit.name], runtime)
            for limit in (*implied, *stated)
            if limit.name in figures
        ]

    def _why_nothing_counts(self, samples: Samples) -> str | None:
        """Returns why the samples tested nothing, or None if they tested something. Comparing nothing is no pass.

        A subset of the samples may hold nothing by chance, and is excused.
        """
        if not self._tallies:
            return f"no {'outputs' if self._samples else 'samples'} were compared"
        if self._brief or samples.is_subset:
            return None
        if self._empty_batches == self._samples:
            return "no samples were compared"
        # An output of zeros beside an empty one may be only its count, and so shows nothing either.
        has_uncompared_output = not all(tally.compared_elements for tally in self._tallies.values())
        says_more = any(tally.compared_elements and not tally.is_all_zeros for tally in self._tallies.values())
        if has_uncompared_output and not (self._emptiness_is_an_answer or says_more):
            return "nothing was compared: on these samples the FP32 model gives only empty, infinite or masked values"
        return None

    def _make_tallies(self, sample: Sample, reference: Arrays) -> None:
        """Makes a tally for each output.

        The first sample shows what the outputs are, and so which limit falls on which.
        """
        previews = {name: _preview(name, sample, reference) for name in reference}
        elementwise = [limit for limit in self._budget.limits if limit.metric not in TASK_METRICS.values()]
        placed = [(limit, _outputs_under(limit, previews)) for limit in elementwise]
        claimed = {name for task in self._tasks if task.replaces_limits for name in task.outputs}
        for name, preview in previews.items():
            limits = [limit for limit, outputs in placed if name in outputs]
            # A limit that names the output replaces a general one on the same metric.
            aimed = {limit.metric for limit in limits if limit.output}
            limits = [limit for limit in limits if limit.output or limit.metric not in aimed]
            self._tallies[name] = Tally(
                name,
                preview,
                limits,
                self._budget.drift_for(has_a_task=name in claimed),
                brief=self._brief,
                is_varied=self._is_varied,
                may_be_squashed=name not in self._unsquashed,
                is_open_ended=name in self._open_ended,
            )


def _smooth_drift(output: OutputResult) -> float:
    """Returns the output's largest drift. A part's drift is scaled down by as much as its limit is looser."""
    if output.drift is None:
        return 0.0
    shares = {UNPADDED.name: 1.0, PARTS.name: 1 / PART_SLACK}
    return max([output.drift, *(each.value * shares[name] for name, each in output.metrics.items() if name in shares)])


def _preview(name: str, sample: Sample, reference: Arrays) -> Pair:
    """Returns the reference's output paired with itself, which is enough to tell which metrics suit it."""
    output, _ = as_tensor(reference[name], sample)
    return Pair(sample, kind_of(name, output, sample), output, output, (reference, reference))


def _is_empty(tensor: object) -> bool:
    return isinstance(tensor, np.ndarray) and not tensor.size


def _outputs_under(limit: Limit, outputs: dict[str, Pair]) -> list[str]:
    """Returns the outputs that the limit applies to, and raises if there are none."""
    metric = limit.metric
    named = [name for name in outputs if limit.covers(name)]
    if limit.output and not named:
        raise InputError(
            f"The metric {metric.name} names the output {limit.output!r}, and the model's are "
            f"{some(list(outputs), 8)}.{near_names(limit.output, outputs)}"
        )
    possible = [name for name in named if metric.accepts(outputs[name])]
    if not possible:
        found = some([f"{name}: {outputs[name].reference.dtype}{list(outputs[name].shape)}" for name in named])
        unlabelled = all(pair.sample.labels is None for pair in outputs.values()) and "label" in metric.needs
        has = "The samples have no labels" if unlabelled else f"The model gives {found}"
        raise InputError(f"The metric {metric.name} needs {metric.needs}. {has}.")
    usual = [name for name in possible if metric.usual(outputs[name])]
    return usual if usual and limit.output is None else possible
