"""Judges a classifier in 8 bits by its answers."""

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
from onnx_amp.metrics.pair import as_tensor
from onnx_amp.metrics.result import Figure, Kind
from onnx_amp.metrics.scores import log_probabilities
from onnx_amp.metrics.tasks.answers import MOST_SAMPLE_DRIFT, AnswerChanges
from onnx_amp.metrics.tasks.decoding import DecodingTask, pair_of
from onnx_amp.metrics.tasks.reading import Reading, TaskHints
from onnx_amp.metrics.tasks.soundness import ScaleChange, ScoreDrift
from onnx_amp.runtimes.runner import Arrays
from onnx_amp.samples.sample import Sample

_TIE = 0.1  # At this drift, an answer is clear if it leads by the whole spread of its scores.
_STANDS_OUT = 5.0  # By chance, the largest of a thousand normal values lies 3.2 deviations above their mean.


def read(hints: TaskHints) -> Reading | None:
    if not (chosen := scores_among(hints, 2)):
        return None
    return Reading(
        hints.task or "classification",
        chosen[:1],
        "a score for each class",
        hints,
        make_in_eight_bits=Classification,
        survey=None if hints.told else _if_evident,
    )


def scores_among(hints: TaskHints, rank: int) -> list[str]:
    """Returns the outputs of this rank that may hold class scores, or those of them that are named so."""
    outputs = [name for name, output in hints.outputs.items() if _may_be_scores(name, output, rank, hints)]
    return [name for name in outputs if is_named_as_scores(name)] or outputs


def _may_be_scores(name: str, output: NDArray[Any], rank: int, hints: TaskHints) -> bool:
    """Returns whether the output may hold scores of which the largest is the answer.

    Probabilities that do not sum to 1 stand for several labels at once, and so are not such scores.
    """
    shape = vector_shape(output.shape)
    if output.dtype.kind != "f" or len(shape) != rank or shape[-1] < 2:
        return False
    return not hints.holds_probabilities(name, output) or are_probabilities(output.reshape(-1, shape[-1]))


def _if_evident(reading: Reading, runs: Iterable[TaskHints]) -> Reading:
    """Returns the reading with no task, unless the samples show that the model is a classifier.

    They show it if in most of them the scores are probabilities or one stands far above the rest, and the same class
    does not always win.
    """
    winners, sure = Counter[int](), 0
    for hints in runs:
        rows = as_tensor(hints.outputs[reading.output], hints.sample)[0]
        rows = rows.reshape(len(rows), math.prod(rows.shape[1:]))
        if not rows.size:
            continue
        rows = rows[np.isfinite(rows).all(1)]
        stands_out = (rows.max(1) - rows.mean(1) > _STANDS_OUT * rows.std(1)) & (rows.min(1) < 0)
        sure += len(rows) if hints.holds_distributions(reading.output, rows) else int(stands_out.sum())
        winners.update(rows.argmax(1).tolist())
    is_evident = 2 * sure > winners.total() and len(winners) > 1
    return reading if is_evident else replace(reading, make_in_eight_bits=None)


class Classification(DecodingTask):
    def __init__(self, reading: Reading) -> None:
        super().__init__(reading)
        self._changes = AnswerChanges()
        self._score_drift, self._scale, self._worst = ScoreDrift(reading.hints), ScaleChange(), WorstItems()

    def _add(self, sample: Sample, reference: Arrays, candidate: Arrays, drift: float) -> None:
        pair = pair_of(self._output, Kind.CLASSES, sample, reference, candidate)
        is_squashed = self._hints.holds_distributions(self._output, pair.vectors[0])
        real = pair.real_positions(len(pair.vectors[0])) & ~np.isnan(pair.vectors[0]).any(1)
        names = np.repeat(pair.items, len(real) // len(pair.items))[real].tolist()
        # A changed answer is a near tie only if it is one for both models.
        sides = pair, replace(pair, reference=pair.candidate, candidate=pair.reference)
        is_clear = np.any([clear_flips(each, _TIE, may_be_probabilities=is_squashed) for each in sides], 0)
        self._changes.add(names, np.not_equal(*pair.best)[real], is_clear[real])

        logits = [log_probabilities(side[real]) if is_squashed else side[real] for side in pair.vectors]
        self._changes.add_leads(logits[0], logits[1], pair.best[0][real])
        both = compared(*logits)
        expected, actual = (side - side.mean(1, keepdims=True) for side in (both.reference, both.candidate))
        self._score_drift.add(expected, actual)  # An offset that all the classes share would hide their errors.
        self._scale.add(pair.compared.reference, pair.compared.candidate)  # A threshold on a score would see it.
        least = 1.0 if expected.shape[1] < FEW_CLASSES else np.finfo(np.float32).tiny
        errors = actual - expected if is_squashed else both.candidate - both.reference
        self._worst.add(names, np.sqrt(np.square(errors).mean(1)) / np.maximum(expected.std(1), least))

    @property
    def has_enough(self) -> bool:
        return self._changes.has_enough

    def limits(self, drift: float) -> Mapping[str, float]:
        return {**self._changes.limits(drift), "sample-drift": MOST_SAMPLE_DRIFT, **self._score_drift.limits(drift)}

    def _figures(self) -> dict[str, Figure]:
        if not self._changes.answers:
            return {}
        metrics = {**self._changes.figures(), "sample-drift": self._worst.figure()}
        if self.has_enough:
            metrics |= self._score_drift.figures()
            scales = metrics["scale-change"], self._scale.figures()["scale-change"]
            metrics["scale-change"] = max(scales, key=lambda figure: figure.value)
        return metrics
