"""Judges a classifier in 8 bits by its answers.

A few dozen samples cannot show that 1 answer in 100 changes. But each shows how far its answer leads, and how far
rounding moves that lead, and those two give the share of answers that it moves past zero.
"""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnx_amp.metrics.decisions import FEW_CLASSES, clear_flips
from onnx_amp.metrics.distance import compared
from onnx_amp.metrics.kinds import are_probabilities, is_named_as_scores, vector_shape
from onnx_amp.metrics.meters import WorstItems
from onnx_amp.metrics.moments import Floats
from onnx_amp.metrics.pair import Pair, as_tensor
from onnx_amp.metrics.result import Figure, Kind, SampleFigure, TaskResult
from onnx_amp.metrics.scores import log_probabilities
from onnx_amp.metrics.task import FLIP_DIVISOR
from onnx_amp.metrics.tasks.reading import DecodingTask, Reading, TaskHints, pair_of
from onnx_amp.metrics.tasks.soundness import ScaleChange, ScoreDrift
from onnx_amp.options.choices import TaskName
from onnx_amp.runtimes.runner import Arrays
from onnx_amp.samples import Sample
from onnx_amp.text import counted, percent

_CHANGED = 0.3  # This multiple of the drift budget is the share of answers that may change.
_TIE = 0.1  # At this drift, an answer is clear if it leads by the whole spread of its scores.
_WORST_SAMPLE = 1.0  # Past this, a sample's scores hold more error than signal.
_FEWEST_ANSWERS = 8  # Fewer say nothing of a share, or of one class.
_MOST_LEADS = 1 << 16
_STANDS_OUT = 5.0  # By chance, the largest of a thousand normal values lies 3.2 deviations above their mean.
_DEVIATIONS = 2.0


def read(hints: TaskHints) -> Reading | None:
    outputs = [name for name, output in hints.outputs.items() if _may_be_scores(name, output, hints)]
    if not (chosen := [name for name in outputs if is_named_as_scores(name)] or outputs):
        return None
    reading = Reading(hints.task or "classification", chosen[:1], "a score for each class", hints, True, make=None)
    reading = replace(reading, make_in_eight_bits=Classification)
    return reading if hints.told else replace(reading, survey=_if_evident)


def _may_be_scores(name: str, output: NDArray[Any], hints: TaskHints) -> bool:
    """Scores that are each squashed apart stand for several labels at once, and the largest is not the answer."""
    shape = vector_shape(output.shape)
    ranks = (2, 3) if hints.task is TaskName.TOKEN_CLASSIFICATION else (2,)
    if output.dtype.kind != "f" or len(shape) not in ranks or shape[-1] < 2:
        return False
    return not hints.holds_probabilities(name, output) or are_probabilities(output.reshape(-1, shape[-1]))


def _if_evident(reading: Reading, runs: Iterable[TaskHints]) -> Reading:
    """Nobody named the task, so the scores must show it.

    They are probabilities, or in most samples one stands far above the rest. And it is not always the same one.
    """
    [name], winners, sure = reading.outputs, Counter[int](), 0
    for hints in runs:
        rows = as_tensor(hints.outputs[name], hints.sample)[0]
        rows = rows.reshape(len(rows), math.prod(rows.shape[1:]))
        if not rows.size:
            continue
        rows = rows[np.isfinite(rows).all(1)]
        stands_out = (rows.max(1) - rows.mean(1) > _STANDS_OUT * rows.std(1)) & (rows.min(1) < 0)
        sure += len(rows) if name not in hints.unsquashed and are_probabilities(rows) else int(stands_out.sum())
        winners.update(rows.argmax(1).tolist())
    is_evident = 2 * sure > winners.total() and len(winners) > 1
    return reading if is_evident else replace(reading, make_in_eight_bits=None)


class Classification(DecodingTask):
    def __init__(self, reading: Reading, brief: bool) -> None:
        super().__init__(reading, brief)
        self._answers = self._changed = self._clear = 0
        self._first_clear: SampleFigure | None = None
        self._leads: list[tuple[float, float]] = []
        """Holds by how much FP32's answer leads every other class, in each of the two models."""
        self._score_drift, self._scale, self._worst = ScoreDrift(reading.hints, None), ScaleChange(), WorstItems()

    def _add(self, sample: Sample, reference: Arrays, candidate: Arrays, drift: float) -> None:
        [name] = self.outputs
        pair = pair_of(name, Kind.CLASSES, sample, reference, candidate)
        is_squashed = name not in self._reading.hints.unsquashed and are_probabilities(pair.vectors[0])
        real = pair.real_positions(len(pair.vectors[0])) & ~np.isnan(pair.vectors[0]).any(1)
        names = np.repeat(pair.items, len(real) // len(pair.items))[real].tolist()
        self._count_changes(pair, real, names, is_squashed=is_squashed)

        logits = [log_probabilities(side[real]) if is_squashed else side[real] for side in pair.vectors]
        if len(self._leads) < _MOST_LEADS:
            self._leads += zip(*(_lead(side, pair.best[0][real]).tolist() for side in logits), strict=True)
        both = compared(*logits)
        expected, actual = (side - side.mean(1, keepdims=True) for side in (both.reference, both.candidate))
        self._score_drift.add(expected, actual)  # An offset that all the classes share would hide their errors.
        self._scale.add(pair.compared.reference, pair.compared.candidate)  # A threshold on a score would see it.
        least = 1.0 if expected.shape[1] < FEW_CLASSES else np.finfo(np.float32).tiny
        errors = actual - expected if is_squashed else both.candidate - both.reference
        self._worst.add(names, np.sqrt(np.square(errors).mean(1)) / np.maximum(expected.std(1), least))

    @property
    def has_enough(self) -> bool:
        return self._answers >= _FEWEST_ANSWERS

    def _count_changes(self, pair: Pair, real: NDArray[np.bool_], names: list[str], *, is_squashed: bool) -> None:
        """A changed answer is a near tie only if it is one for both models."""
        sides = pair, replace(pair, reference=pair.candidate, candidate=pair.reference)
        is_clear = np.any([clear_flips(each, _TIE, may_be_probabilities=is_squashed) for each in sides], 0)[real]
        self._answers += len(names)
        self._changed += int(np.not_equal(*pair.best)[real].sum())
        self._clear += int(is_clear.sum())
        if is_clear.any() and not self._first_clear:
            self._first_clear = SampleFigure(sample=names[is_clear.argmax()], value=1.0)

    def limits(self, drift: float) -> Mapping[str, float]:
        return {
            "answers-changed": _CHANGED * drift,
            "clear-answers": drift / FLIP_DIVISOR,
            "sample-drift": _WORST_SAMPLE,
            **self._score_drift.limits(drift),
        }

    def result(self) -> TaskResult | None:
        if not self._answers:
            return None
        clear = f"{self._clear:,} of {self._answers:,} changed"
        metrics = {
            "clear-answers": Figure(value=self._clear / self._answers, text=clear, worst=self._first_clear),
            "sample-drift": self._worst.figure(),
        }
        if self.has_enough:
            metrics = {"answers-changed": self._changes(), **metrics, **self._score_drift.figures()}
            scales = metrics["scale-change"], self._scale.figures()["scale-change"]
            metrics["scale-change"] = max(scales, key=lambda figure: figure.value)
        return self._result(metrics)

    def _changes(self) -> Figure:
        """Returns the share that the leads suggest, or the least that the count shows if that is more."""
        share = max(_expected_changes(np.array(self._leads)), _least_share(self._changed, self._answers))
        counts = f"{self._changed:,} of {counted(self._answers, 'answer')} here"
        return Figure(value=share, text=f"about {percent(share)}, estimated from how far each leads ({counts})")


def _lead(logits: NDArray[Any], answers: NDArray[np.intp]) -> Floats:
    is_answer = np.arange(logits.shape[1]) == answers[:, None]
    return np.asarray(logits[is_answer] - logits.max(1, where=~is_answer, initial=-np.inf), np.float64)


def _expected_changes(leads: Floats) -> float:
    """An answer changes if its lead is within its error of zero, and the error goes against it, as half of them do.

    So the share is half the error times the density of leads at zero. A kernel as wide as the median lead gives that.
    One standard error is added, so that fewer samples allow less.
    """
    before, after = leads[np.isfinite(leads).all(1)].T
    if not (before.any() and (errors := np.abs(after - before)).any()):
        return 0.0
    width = np.median(before[before > 0])
    chances = errors / 2 * np.exp(-before / width) / width
    return min(float(chances.mean() + chances.std() / math.sqrt(len(chances))), 1.0)


def _least_share(count: int, total: int) -> float:
    """Returns the lower end of Wilson's interval."""
    room = _DEVIATIONS * math.sqrt(count * (total - count) / total + _DEVIATIONS**2 / 4)
    return (count + _DEVIATIONS**2 / 2 - room) / (total + _DEVIATIONS**2)
