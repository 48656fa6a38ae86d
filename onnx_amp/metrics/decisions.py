"""Counts the choices that flipped although they were clear. A flip between two that tied is no error."""

import numpy as np
from numpy.typing import NDArray

from onnx_amp.metrics.kinds import is_named_as_scores
from onnx_amp.metrics.moments import Floats
from onnx_amp.metrics.pair import Pair
from onnx_amp.metrics.parts import PART_SLACK
from onnx_amp.metrics.result import Figure, Kind, SampleFigure
from onnx_amp.metrics.scores import log_probabilities
from onnx_amp.text import counted

FEW_CLASSES = 8  # Fewer classes are too few for their spread to be a scale.
_PEAK_SHARE = 1 / 8  # A score far above the others is rounded more coarsely than they are.


def may_be_a_choice(pair: Pair) -> bool:
    """Returns whether the largest value along the last axis may be the model's answer, whatever the output's name."""
    return pair.kind is not Kind.DISCRETE and len(pair.shape) in (2, 3) and pair.shape[-1] >= 2


def looks_like_scores(pair: Pair, name: str) -> bool:
    """Returns whether the output's choices are worth showing even when none has changed."""
    if pair.kind is Kind.TENSOR:
        return len(pair.shape) == 2 or is_named_as_scores(name)
    return pair.kind is not Kind.EMBEDDING


class Flips:
    """Measures the largest share of one sample's choices that were clear and changed."""

    def __init__(self, noun: str = "prediction") -> None:
        self._noun = noun
        self._choices = self._clear = self._tied = 0
        self._worst: SampleFigure | None = None
        self._example = ""

    def count(self, sample: str, choices: int, clear: int, tied: int, example: str = "") -> None:
        """Counts one sample: all its choices, the clear ones that changed, and the ties that changed."""
        self.count_others(choices, clear, tied)
        if clear and (self._worst is None or clear / max(choices, 1) > self._worst.value):
            self._worst, self._example = SampleFigure(sample=sample, value=clear / max(choices, 1)), example

    def count_others(self, choices: int, clear: int, tied: int) -> None:
        """Adds to the totals alone, for choices that cannot be those of the worst sample."""
        self._choices += choices
        self._clear += clear
        self._tied += tied

    def figure(self) -> Figure:
        text = f"{self._clear or self._tied:,} of {counted(self._choices, self._noun)} changed"
        if self._clear and self._tied:
            text += f", and so did {counted(self._tied, 'near tie')}"
        elif self._tied:
            text += ", only at near ties"
        elif not self._clear:
            text = f"no {self._noun} changed out of {self._choices:,}"
        value = self._worst.value if self._worst else 0.0
        return Figure(value=value, text=f"{text} ({self._example})" if self._example else text, worst=self._worst)


class ScoreFlips(Flips):
    """Counts flips in scores, which show for themselves how clear each choice was."""

    def __init__(self, drift: float, *, may_be_probabilities: bool) -> None:
        super().__init__()
        self._drift, self._may_be_probabilities = drift, may_be_probabilities

    def add(self, pair: Pair) -> None:
        reference_best, candidate_best = pair.best
        real = pair.real_positions(len(reference_best))
        flipped = real & (reference_best != candidate_best)
        # If the rows are not items or tokens, the last axis may be time or space.
        may_be_flat = pair.runs_along_tokens != (len(pair.shape) == 3)
        clear = real & clear_flips(
            pair, self._drift, may_be_probabilities=self._may_be_probabilities, may_be_flat=may_be_flat
        )
        for name, rows in zip(pair.items, np.arange(len(reference_best)).reshape(len(pair.items), -1), strict=False):
            first = rows[clear[rows].argmax()]
            tied = int(flipped[rows].sum() - clear[rows].sum())
            example = f"class {reference_best[first]} became {candidate_best[first]}"
            self.count(name, int(real[rows].sum()), int(clear[rows].sum()), tied, example)


def clear_flips(
    pair: Pair, drift: float, *, may_be_probabilities: bool = True, may_be_flat: bool = False
) -> NDArray[np.bool_]:
    """Marks each vector of scores in which the reference's choice was clear, and the candidate chose otherwise."""
    clear = np.zeros(len(pair.best[0]), bool)
    for row in np.flatnonzero(np.not_equal(*pair.best)).tolist():
        clear[row] = _margin(pair, row, may_be_probabilities, may_be_flat) > PART_SLACK * drift
    return clear


def _margin(pair: Pair, row: int, may_be_probabilities: bool, may_be_flat: bool) -> float:
    """Returns by how much the reference preferred its choice, as a share of the spread of its scores."""
    scores: Floats = pair.vectors[0][row].astype(np.float64)
    excluded = pair.compared.excluded
    kept = slice(None) if excluded is None else ~excluded.reshape(-1, len(scores))[row]
    is_probability = may_be_probabilities and bool(scores.min() >= 0 and scores.max() <= 1)
    if is_probability:
        scores = log_probabilities(scores)
    if not len(values := scores[kept]):
        return 0.0
    spread = max(values.std(), _PEAK_SHARE * (values.max() - values.mean()))
    is_clipped = np.count_nonzero(values == values.min()) > 1  # A clip leaves less than the true spread.
    if is_probability or may_be_flat or is_clipped or len(values) < FEW_CLASSES:
        spread = max(spread, 1.0)  # 1 is the natural unit of a logit.
    return float((scores[pair.best[0][row]] - scores[pair.best[1][row]]) / spread)
