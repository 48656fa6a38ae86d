"""Holds what is common to the tasks that choose among scores: which changes count, and how answers are scored.

A few dozen samples cannot show that 1 answer in 100 changes. But each shows how far its answer leads, and how far
rounding moves that lead. Together they give the share of answers whose lead rounding moves past zero.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from onnx_amp.metrics.distance import compared, squares
from onnx_amp.metrics.labelled import DIGITS_STORED, DOUBTFUL_SCORE, bootstrap_figure
from onnx_amp.metrics.meters import WorstItems
from onnx_amp.metrics.moments import Floats
from onnx_amp.metrics.parts import PART_SLACK
from onnx_amp.metrics.result import Figure, SampleFigure
from onnx_amp.metrics.task import FLIP_DIVISOR
from onnx_amp.metrics.tasks.decoding import DecodingTask
from onnx_amp.metrics.tasks.reading import Reading
from onnx_amp.metrics.tasks.soundness import ScaleChange
from onnx_amp.text import counted, percent

MOST_SAMPLE_DRIFT = 1.0  # Past this, a sample's scores hold more error than signal.
_CHANGED = 0.3  # The share of answers that may change is this multiple of the drift budget.
_FEWEST_ANSWERS = 8  # Fewer answers say nothing of a share, or of one class.
_MOST_LEADS = 1 << 16
_DEVIATIONS = 2.0
_OFFSET_KEPT = 0.2  # Scores that all but tie are still rounded by their size, so this share of it counts as spread.
_SCORE_SLACK = 2.0  # The scores may drift by this many times the drift budget.


class AnswerChanges:
    """Counts the answers that changed, and those of them that were clear."""

    def __init__(self) -> None:
        self.answers = self._changed = self._clear = 0
        self._first_clear: SampleFigure | None = None
        self._leads: list[list[float]] = []
        """Holds by how much FP32's answer leads every other, in each of the two models."""

    def add(self, names: Sequence[str], is_changed: NDArray[np.bool_], is_clear: NDArray[np.bool_]) -> None:
        self.answers += len(names)
        self._changed += int(is_changed.sum())
        self._clear += int(is_clear.sum())
        if is_clear.any() and not self._first_clear:
            self._first_clear = SampleFigure(sample=names[int(is_clear.argmax())], value=1.0)

    def add_leads(self, reference: NDArray[Any], candidate: NDArray[Any], answers: NDArray[np.intp]) -> None:
        """Records how far each of FP32's `answers` leads in each model, from a row of logits for each answer."""
        if len(self._leads) < _MOST_LEADS:
            self._leads += np.stack([_lead(reference, answers), _lead(candidate, answers)], axis=1).tolist()

    @property
    def has_enough(self) -> bool:
        return self.answers >= _FEWEST_ANSWERS

    def limits(self, drift: float) -> dict[str, float]:
        return {"answers-changed": _CHANGED * drift, "clear-answers": drift / FLIP_DIVISOR}

    def figures(self, *, with_estimate: bool = True, noun: str = "") -> dict[str, Figure]:
        """Returns the share of answers that clearly changed, and perhaps an estimate of the share that change at all.

        The estimate is what the leads suggest, or the least that the count shows if that is more.
        """
        text = f"{self._clear:,} of {self.answers:,}{noun} changed"
        clear = {"clear-answers": Figure(value=self._clear / max(self.answers, 1), text=text, worst=self._first_clear)}
        if not (with_estimate and self.has_enough and self._leads):
            return clear
        share = max(_expected_changes(np.array(self._leads)), _least_share(self._changed, self.answers))
        counts = f"{self._changed:,} of {counted(self.answers, 'answer')} changed"
        text = f"{counts}, and an estimated {percent(share)} would on other inputs"
        return {"answers-changed": Figure(value=share, text=text), **clear}


class ScoreShare(NamedTuple):
    """Holds what one item adds to a score, which is the sum of the items' parts over the sum of their wholes."""

    part: float
    whole: float = 1.0


class AnswerTask(DecodingTask):
    """Judges answers that are decoded from scores for a text. A subclass says what the scores and answers are."""

    adds_limits = True
    noun = "sample"
    """Names what the task's scores are summed over."""
    answers_noun = ""
    """Follows the count of answers in a figure's text, as in "3 of 40 orders changed"."""
    setting = ""
    """Begins the text of each score, as in "at 10, "."""

    def __init__(self, reading: Reading) -> None:
        super().__init__(reading)
        self._changes, self._worst, self._scale = AnswerChanges(), WorstItems(), ScaleChange(1.0)
        self._squares: list[float] = []
        self._against_fp32 = defaultdict[str, list[ScoreShare]](list)
        self._against_labels = defaultdict[str, dict[str, tuple[ScoreShare, ScoreShare]]](dict)
        self._has_labels = False

    def _add_scores(self, name: str, reference: NDArray[Any], candidate: NDArray[Any], spread: float = 0.0) -> float:
        """Measures the error in one item's scores, and returns the spread that it is a share of."""
        both = compared(reference, candidate)
        spread = spread or spread_of(both.reference if both.excluded is None else both.reference[~both.excluded])
        self._squares.append(squares(both.candidate - both.reference) / max(both.elements, 1) / spread**2)
        self._worst.add([name], [math.sqrt(self._squares[-1])])
        self._scale.add(both.reference, both.candidate)
        return spread

    @property
    def has_enough(self) -> bool:
        return self._changes.has_enough

    def limits(self, drift: float) -> Mapping[str, float]:
        limits = {"sample-drift": min(PART_SLACK * drift, MOST_SAMPLE_DRIFT), **self._changes.limits(drift)}
        if not self._reading.is_in_eight_bits:
            limits["clear-answers"] = 0  # The rounding of 16 bits has no rare large errors.
        if self._reading.is_for_stress:
            return limits
        return {**limits, "score-drift": _SCORE_SLACK * drift, **self._scale.limits(drift)}

    def _figures(self) -> dict[str, Figure]:
        if not self._squares:
            return {}
        metrics = {name: self._labelled_score(items) for name, items in self._against_labels.items()}
        for name, shares in self._against_fp32.items():
            score = _ratio(*np.sum(shares, axis=0))
            text = f"{self.setting}{percent(score)} against FP32 ({counted(len(shares), self.noun)})"
            # Labels that cannot be read must not let a limit that was meant for them fall on FP32's answers.
            metrics[f"{name}-vs-fp32" if self._has_labels else name] = Figure(value=score, text=text)
        metrics |= self._changes.figures(with_estimate=self._reading.is_in_eight_bits, noun=self.answers_noun)
        metrics |= {"score-drift": Figure.of(math.sqrt(np.mean(self._squares))), "sample-drift": self._worst.figure()}
        return metrics | self._scale.figures()

    def _labelled_score(self, items: Mapping[str, tuple[ScoreShare, ScoreShare]]) -> Figure:
        """Returns the figure of a score against the labels, from both models' shares by the key of each item."""
        keys = sorted(items)  # The draws of two releases then pair up, whatever the order of the samples.
        shares = np.array([items[key] for key in keys], np.float64)

        def scores(weights: Floats) -> tuple[float, float]:
            reference, candidate = np.tensordot(weights, shares, 1)
            return _ratio(*reference), _ratio(*candidate)

        figure = bootstrap_figure(scores, len(keys), self.noun)
        figure.text = self.setting + figure.text
        if (shares[..., 1] == 1).all():  # The score is a mean over the items.
            figure.outcomes = dict(zip(keys, shares[:, 1, 0].round(DIGITS_STORED).tolist(), strict=True))
        if (figure.reference or 0.0) < DOUBTFUL_SCORE:
            figure.text += ". FP32 itself scores so low that the labels may not be for this model"
        return figure


def spread_of(*groups: NDArray[Any]) -> float:
    """Returns the scale against which an error or a lead is measured, for logits that compete within each group."""
    if not (count := sum(scores.size for scores in groups)):
        return 1.0
    deviation = math.sqrt(sum(squares(scores - scores.mean()) for scores in groups) / count)
    size = math.sqrt(sum(map(squares, groups)) / count)
    return max(deviation, min(_OFFSET_KEPT * size, 1.0)) or 1.0


def margins(reference: NDArray[Any], candidate: NDArray[Any]) -> Floats:
    """Returns, for each row, how far a model prefers its own best to the other's. A near tie must be one for both."""
    rows, own, other = np.arange(len(reference)), reference.argmax(1), candidate.argmax(1)
    gaps = reference[rows, own] - reference[rows, other], candidate[rows, other] - candidate[rows, own]
    return np.asarray(np.maximum(*gaps), np.float64)


def _ratio(part: float, whole: float) -> float:
    """Returns the part over the whole. Where there is nothing to find and nothing is found, the score is perfect."""
    return float(part / whole) if whole else 1.0


def _lead(logits: NDArray[Any], answers: NDArray[np.intp]) -> Floats:
    """Returns how far each row's answer scores above the best of the other classes."""
    is_answer = np.arange(logits.shape[1]) == answers[:, None]
    return np.asarray(logits[is_answer] - logits.max(1, where=~is_answer, initial=-np.inf), np.float64)


def _expected_changes(leads: Floats) -> float:
    """Returns the share of answers that are expected to change, from each answer's lead in the two models.

    An answer changes if its lead is within its error of zero, and the error goes against it, as half of them do. So the
    share is half the error times the density of leads at zero. A kernel as wide as the median lead gives that density.
    One standard error is added, so that fewer samples allow less.
    """
    before, after = leads[np.isfinite(leads).all(1)].T
    errors = np.abs(after - before)
    if not (before.any() and errors.any()):
        return 0.0
    width = np.median(before[before > 0])
    chances = errors / 2 * np.exp(-before / width) / width
    return min(float(chances.mean() + chances.std() / math.sqrt(len(chances))), 1.0)


def _least_share(count: int, total: int) -> float:
    """Returns the lower end of Wilson's interval for a share of `count` in `total`."""
    room = _DEVIATIONS * math.sqrt(count * (total - count) / total + _DEVIATIONS**2 / 4)
    return (count + _DEVIATIONS**2 / 2 - room) / (total + _DEVIATIONS**2)
