"""Judges a reranker by the order of each query's passages."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from onnx_amp.metrics.kinds import are_probabilities
from onnx_amp.metrics.moments import Floats
from onnx_amp.metrics.pair import as_tensor
from onnx_amp.metrics.result import Figure, ShownSample
from onnx_amp.metrics.scores import log_probabilities
from onnx_amp.metrics.tasks.answers import AnswerTask, ScoreShare, spread_of
from onnx_amp.metrics.tasks.decoding import both_tensors
from onnx_amp.metrics.tasks.examples import side_by_side
from onnx_amp.metrics.tasks.reading import Reading, TaskHints, item_names
from onnx_amp.metrics.tasks.tokens import texts_in, token_ids, truth_of
from onnx_amp.options.choices import TaskName
from onnx_amp.runtimes.runner import Arrays
from onnx_amp.samples.keys import item_keys, key_of
from onnx_amp.samples.sample import Sample
from onnx_amp.samples.truths import relevance
from onnx_amp.text import number

_DEPTH = 10
_TIE = 3.0  # A tie is this many times the drift budget, as a share of the spread of a query's scores.
_SURE = 0.02  # Within this of 1, a 16-bit probability has too few digits left to give a logit.
_NO_QUERIES = "no two pairs share a first text, so there is no order to judge. Give several passages for each query."


class _Passage(NamedTuple):
    name: str
    key: str
    reference: float
    candidate: float
    label: Any


def read(hints: TaskHints) -> Reading | None:
    """Reads an output that has one score for each pair of texts.

    If the task was not named, the samples must be known to be pairs, and the survey must then find queries in them.
    """
    is_named, ids = hints.task is TaskName.RANKING, token_ids(hints.sample)
    if ids is None or not (is_named or any(each.first is not None for each in hints.sample.tokens)):
        return None
    shapes = [(len(ids),), (len(ids), 1), *([(len(ids), 2)] if is_named else [])]
    outputs = [name for name, output in hints.outputs.items() if output.dtype.kind == "f" and output.shape in shapes]
    if not outputs:
        return None
    hints = hints if is_named else replace(hints, told=None, is_asked=False)
    layout = "a score for each pair, and a query for each first text"
    return Reading.of_answers(TaskName.RANKING, outputs[:1], layout, hints, Ranking, _with_spread)


def _with_spread(reading: Reading, runs: Iterable[TaskHints]) -> Reading | None:
    """Returns the reading with the spread of the scores within a query.

    The spread is measured on all the samples, since any one query may be all ties.
    """
    queries = defaultdict[str | None, list[Any]](list)
    is_squashed = True
    for hints in runs:
        rows = as_tensor(hints.outputs[reading.output], hints.sample)[0]
        may_be_squashed = rows.shape[1:] != (2,) or are_probabilities(rows)  # Two classes must sum to 1.
        is_squashed &= may_be_squashed and hints.holds_probabilities(reading.output, rows)
        for tokens, row in zip(texts_in(hints.sample, (len(rows),), as_pairs=True), rows, strict=True):
            queries[tokens.first] += [row] if np.isfinite(row).all() else []
    lists = [_logits(np.array(rows), is_squashed) for query, rows in queries.items() if query is not None and rows[1:]]
    if not lists:
        return replace(reading, has_findings=False, why_no_findings=_NO_QUERIES) if reading.hints.told else None
    make = partial(Ranking, spread=spread_of(*lists), is_squashed=is_squashed)
    return replace(reading, make=make, make_in_eight_bits=make)


def _logits(rows: NDArray[Any], is_squashed: bool) -> Floats:
    """Returns one score for each row. Of two classes, the second is the relevant one."""
    rows = rows.astype(np.float64).reshape(len(rows), -1)
    if is_squashed:
        return np.asarray(log_probabilities(rows[:, -1]) - log_probabilities(1 + _SURE - rows[:, -1]))
    return np.asarray(rows[:, -1] - rows[:, :-1].sum(1))


class Ranking(AnswerTask):
    noun, answers_noun, setting = "query", " orders", f"at {_DEPTH}, "

    def __init__(self, reading: Reading, *, spread: float = 1.0, is_squashed: bool = False) -> None:
        super().__init__(reading)
        self._spread, self._is_squashed, self._tie = spread, is_squashed, 0.0
        self._queries = defaultdict[str | None, list[_Passage]](list)

    def _add(self, sample: Sample, reference: Arrays, candidate: Arrays, drift: float) -> None:
        self._tie = _TIE * drift * self._spread
        expected, actual = (
            _logits(side, self._is_squashed) for side in both_tensors(self._output, sample, reference, candidate)
        )
        names, texts = item_names(sample, len(reference[self._output])), texts_in(sample, expected.shape, as_pairs=True)
        for row, (name, tokens) in enumerate(zip(names, texts, strict=False)):
            self._add_scores(name, expected[row : row + 1], actual[row : row + 1], self._spread)
            if tokens.first is not None and math.isfinite(expected[row]):
                label = truth_of(sample, row)
                key = "" if label is None else item_keys(sample)[row]
                self._queries[tokens.first].append(_Passage(name, key, expected[row], actual[row], label))

    @property
    def has_enough(self) -> bool:
        """Returns whether there was any query. Every score is held to a limit, so even one is judged in full."""
        return self._changes.answers > 0

    def limits(self, drift: float) -> Mapping[str, float]:
        """Holds the scores more tightly than other tasks do, since each is an answer and not one of many."""
        limits = dict(super().limits(drift))
        return limits if self._reading.is_for_stress else limits | {"score-drift": drift}

    def _figures(self) -> dict[str, Figure]:
        while self._queries:
            query, passages = self._queries.popitem()
            if len(passages) > 1:
                self._add_query(str(query), passages)
        return super()._figures()

    def _add_query(self, query: str, passages: list[_Passage]) -> None:
        names, keys, *scores, labels = zip(*passages, strict=True)
        reference, candidate = map(np.array, scores)
        swap = max(_widest_swap(reference, candidate), _widest_swap(candidate, reference))
        self._changes.add(names[:1], np.array([swap > 0]), np.array([swap > self._tie]))
        gains = reference - reference.min()
        self._against_fp32["ndcg"].append(ScoreShare(_dcg(gains, candidate), _dcg(gains, gains)))
        self._has_labels |= any(label is not None for label in labels)
        with suppress(ValueError):  # The labels are missing, or are no grades.
            grades = np.array([relevance(label) for label in labels]).clip(0)
            if ideal := _dcg(grades, grades):
                shares = ScoreShare(_dcg(grades, reference) / ideal), ScoreShare(_dcg(grades, candidate) / ideal)
                self._against_labels["ndcg"][key_of(*sorted(keys))] = shares
        orders = (" ".join(names[row] for row in np.argsort(-side)[:_DEPTH]) for side in (reference, candidate))
        change = f"passages {number(swap)} apart traded places" if swap else "the same order"
        self._offer_example(swap, partial(side_by_side, ShownSample(sample=query, caption=change), *orders))


def _widest_swap(scores: Floats, others: Floats) -> float:
    """Returns the largest gap in `scores` between two passages that `others` ties, or puts the other way round."""
    ranked = scores[np.lexsort((scores, -others))]
    return float((ranked - np.minimum.accumulate(ranked)).max())


def _dcg(gains: Floats, scores: Floats) -> float:
    """Returns the discounted cumulative gain of the order that `scores` gives.

    Among equal scores the least gain comes first, so that the order of the file earns nothing.
    """
    top = gains[np.lexsort((gains, -scores))][:_DEPTH]
    return float((top / np.log2(2 + np.arange(len(top)))).sum())
