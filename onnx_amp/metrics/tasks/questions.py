"""Judges extractive question answering by the text of each answer."""

import re
import string
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnx_amp.exporters.preprocess import Tokens
from onnx_amp.metrics.moments import Floats
from onnx_amp.metrics.parts import PART_SLACK
from onnx_amp.metrics.result import ShownSample
from onnx_amp.metrics.scores import log_probabilities
from onnx_amp.metrics.tasks.answers import AnswerTask, ScoreShare, margins
from onnx_amp.metrics.tasks.examples import side_by_side
from onnx_amp.metrics.tasks.reading import Reading, TaskHints
from onnx_amp.metrics.tasks.tokens import named_texts, token_ids, truth_of
from onnx_amp.options.choices import TaskName
from onnx_amp.runtimes.runner import Arrays
from onnx_amp.samples.keys import item_keys
from onnx_amp.samples.sample import Sample

_LONGEST_ANSWER = 30  # An answer has at most this many tokens, as in BERT's own code for SQuAD.
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


def read(hints: TaskHints) -> Reading | None:
    floats = {name: output.shape for name, output in hints.outputs.items() if output.dtype.kind == "f"}
    ids = token_ids(hints.sample)
    rows = next((shape[:2] for shape in floats.values() if shape[1:]), (0, 0)) if ids is None else ids.shape
    apart = [name for name, shape in floats.items() if shape in (rows, (*rows, 1))]
    named = [name for word in ("start", "end") for name in apart if word in name.casefold()]
    together = [name for name, shape in floats.items() if shape == (*rows, 2)]
    unnamed = apart if len(apart) == 2 else together[:1]
    outputs = named if len(set(named)) == len(named) == 2 else unnamed
    is_evident = outputs == named and any(each.first is not None for each in hints.sample.tokens)
    if not (outputs and (hints.told or is_evident)):
        return None
    layout = f"a start and an end score for each token, and answers of up to {_LONGEST_ANSWER} tokens of the context"
    return Reading.of_answers(TaskName.QUESTION_ANSWERING, outputs, layout, hints, Questions, survey=_with_abstentions)


def _with_abstentions(reading: Reading, runs: Iterable[TaskHints]) -> Reading:
    """Returns a reading that lets the model give no answer, if some questions are labelled so, as in SQuAD 2.0."""
    if all(truth != ("",) for hints in runs for truth in hints.sample.truths):
        return reading
    make = partial(Questions, may_abstain=True)
    return replace(reading, layout=f"{reading.layout}, or none", make=make, make_in_eight_bits=make)


class Questions(AnswerTask):
    noun = "question"

    def __init__(self, reading: Reading, *, may_abstain: bool = False) -> None:
        super().__init__(reading)
        self._may_abstain = may_abstain

    def _add(self, sample: Sample, reference: Arrays, candidate: Arrays, drift: float) -> None:
        sides = [self._boundary_scores(reference), self._boundary_scores(candidate)]
        if self._hints.holds_distributions(self._output, sides[0][..., 0]):
            sides = [log_probabilities(side) for side in sides]
        for row, (name, tokens) in enumerate(named_texts(sample, sides[0], as_pairs=True)):
            # The first token scores the choice of no answer.
            expected, actual = (side[row, [0, *tokens.positions]] for side in sides)
            tie = PART_SLACK * drift * self._add_scores(name, expected, actual)
            before, after = self._add_answer(name, tokens, expected, actual, tie) if tokens.positions else ("", "")
            truth = truth_of(sample, row)
            self._has_labels |= truth is not None
            for metric, score in ("exact-match", _exact_match), ("f1", _f1):
                self._against_fp32[metric].append(ScoreShare(score(after, [before])))
                if sample.tokens and isinstance(truth, str | tuple):
                    right = [truth] if isinstance(truth, str) else truth
                    shares = ScoreShare(score(before, right)), ScoreShare(score(after, right))
                    self._against_labels[metric][item_keys(sample)[row]] = shares
            example = ShownSample(sample=name, caption=(sample.tokens and tokens.first) or "The answer")
            badness = 1 - _f1(after, [before]) + (before != after)
            self._offer_example(badness, partial(side_by_side, example, before, after))

    def limits(self, drift: float) -> Mapping[str, float]:
        """Lets more answers change than a classifier may: a span's closest rival often differs by just one word."""
        return {**super().limits(drift), "answers-changed": drift}

    def _boundary_scores(self, outputs: Arrays) -> Floats:
        """Returns the scores with the axes [item, token, start or end]."""
        return np.concatenate([np.atleast_3d(outputs[name]) for name in self.outputs], axis=2, dtype=np.float64)

    def _add_answer(
        self, name: str, tokens: Tokens, reference: Floats, candidate: Floats, tie: float
    ) -> tuple[str, str]:
        """Counts whether one answer changed, and returns it as each model gave it."""
        spans = [_span_scores(side[1:]) for side in (reference, candidate)]
        or_none = [
            np.array([[each.max(), side[0].sum()]]) for each, side in zip(spans, (reference, candidate), strict=True)
        ]
        expected, actual = (
            "" if self._may_abstain and choice.argmax() else _span_text(tokens, int(each.argmax()))
            for each, choice in zip(spans, or_none, strict=True)
        )
        # Whether or not the labels show it, the user's own decoder may let the model abstain.
        is_clear = (margins(*spans) > tie) & (expected != actual) | (margins(*or_none) > tie)
        self._changes.add([name], np.array([expected != actual]), is_clear)
        self._changes.add_leads(spans[0], spans[1], spans[0].argmax(1))
        return expected, actual


def _span_scores(ends: Floats) -> NDArray[Any]:
    """Returns one row, with the score of the span at each start and of each length."""
    padded = np.pad(ends[:, 1], (0, _LONGEST_ANSWER - 1), constant_values=-np.inf)
    return np.reshape(ends[:, :1] + np.lib.stride_tricks.sliding_window_view(padded, _LONGEST_ANSWER), (1, -1))


def _span_text(tokens: Tokens, span: int) -> str:
    start, further = divmod(span, _LONGEST_ANSWER)
    return tokens.text[tokens.spans[start][0] : tokens.spans[min(start + further, len(tokens.spans) - 1)][1]].strip()


def _words(answer: str) -> list[str]:
    """Returns the words as SQuAD compares them, without case, ASCII punctuation and English articles."""
    return re.sub(r"\b(a|an|the)\b", " ", answer.lower().translate(_NO_PUNCTUATION)).split()


def _exact_match(answer: str, right: Sequence[str]) -> float:
    return float(_words(answer) in map(_words, right))


def _f1(answer: str, right: Sequence[str]) -> float:
    given, wanted = Counter(_words(answer)), (Counter(_words(each)) for each in right)
    return max(2 * (given & each).total() / (given + each).total() if given or each else 1.0 for each in wanted)
