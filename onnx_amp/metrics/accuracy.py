"""Measures a classifier's accuracy, whether it gives scores, one score or a class, for each item or each token."""

import math
from collections import Counter, defaultdict
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnx_amp.metrics.kinds import MORE_THAN_TAGS
from onnx_amp.metrics.labelled import DIGITS_STORED, Z_95, paired_figure
from onnx_amp.metrics.meters import UnmeasurableError
from onnx_amp.metrics.pair import Pair
from onnx_amp.metrics.result import Figure, Kind, SampleFigure
from onnx_amp.samples.keys import item_keys
from onnx_amp.text import counted


def answers_labels(pair: Pair) -> bool:
    """Returns whether the output has an answer for each of the sample's labels."""
    labels = pair.sample.labels
    if labels is None or pair.shape[: labels.ndim] != labels.shape:
        return False
    rest = pair.shape[labels.ndim :]
    if pair.kind is Kind.DISCRETE:
        is_comparable = pair.reference.dtype.kind in "iub" or labels.dtype.kind == "U"
        return is_comparable and rest in ((), (1,))
    # Scores in the very shape of a table of labels may be one choice or many, so they are not read.
    return len(rest) == 1 or (not rest and labels.ndim == 1)


def is_classifier(pair: Pair) -> bool:
    """Returns whether accuracy is reported for this output even if nobody asks for it."""
    if pair.sample.labels is not None and pair.sample.labels.ndim > 1 and pair.kind is not Kind.DISCRETE:
        return pair.kind is Kind.CLASSES or pair.shape[-1] < MORE_THAN_TAGS
    return pair.kind in (Kind.CLASSES, Kind.DISCRETE) or pair.shape[1:] in ((), (1,))


class Accuracy:
    """Measures both models' accuracy, and the interval of their difference.

    Only a row of scores with a class index says plainly what is right. Any other reading is a guess, and the figure has
    a `doubt` unless the reference's own answers bear the guess out.
    """

    def __init__(self) -> None:
        self._batches: list[list[NDArray[Any]]] = []
        """Holds four arrays for each batch, with an entry for each label that counts: the index of its item, the label,
        the reference's answer and the candidate's.
        """
        self._keys: list[str] = []
        self._names: list[str] = []
        self._width: int | None = None
        """Counts the scores in an answer. It is None for a model that gives the class itself."""
        self._is_per_token = False
        self._guesses_order = False
        """The labels are names, and are taken to be the classes in sorted order."""
        self.depends_on_class_order = False
        """The last figure rests on that sorted order, and the answers either refute it or differ between the models."""

    def add(self, pair: Pair) -> None:
        labels = pair.sample.labels
        assert labels is not None
        answers = pair.reference.ravel(), pair.candidate.ravel()
        if pair.kind is not Kind.DISCRETE:
            self._width = pair.reference.size // labels.size
            answers = pair.best if self._width > 1 else answers
        is_scored = np.ones(labels.size, bool)
        if labels.ndim > 1:  # By convention a negative label, such as -100, marks a token that is not scored.
            self._is_per_token = True
            is_scored = (labels.ravel() >= 0) & pair.real_positions(labels.size)
        items = len(self._keys) + np.arange(len(labels)).repeat(labels.size // len(labels))
        self._batches.append([each[is_scored] for each in (items, labels.ravel(), *answers)])
        self._keys += item_keys(pair.sample)
        self._names += pair.items if len(pair.items) == len(labels) else pair.items[:1] * len(labels)

    def figure(self) -> Figure:
        if not any(len(items) for items, *_ in self._batches):
            raise UnmeasurableError("no sample has a label")
        items, labels, reference, candidate = map(np.concatenate, zip(*self._batches, strict=True))
        if self._width == 1:
            threshold = 0.5 if ((reference >= 0) & (reference <= 1)).all() else 0.0  # 0 is for logits.
            reference, candidate = reference > threshold, candidate > threshold
        if reference.dtype.kind not in "OSU":
            labels, reference = self._class_indices(labels, items), reference.astype(np.int64)
        was_right, is_right = reference == labels, candidate == labels
        figure = self._paired_difference(was_right, is_right, items)
        right, asked = np.bincount(items, is_right), np.bincount(items)
        figure.outcomes = {
            self._keys[item]: round(right[item] / asked[item], DIGITS_STORED) for item in np.flatnonzero(asked)
        }
        is_plain = (self._width or 0) > 1 and not (self._guesses_order or self._is_per_token)
        beats_chance, has_traded = (True, False) if is_plain else _test_answers(labels.tolist(), reference.tolist())
        if has_traded or not beats_chance:
            # Two models that give the same answers have the same accuracy, in whichever order the classes are.
            self.depends_on_class_order = self._guesses_order and (has_traded or bool((reference != candidate).any()))
            figure.doubt = (
                "the FP32 model's answers do not show that its classes are the labels in sorted order. "
                "Label the samples with class indices"
                if self._guesses_order
                else "the FP32 model's answers do not show that this output predicts the labels"
            )
        return figure

    def _class_indices(self, labels: NDArray[Any], items: NDArray[np.intp]) -> NDArray[Any]:
        """Returns the labels as class indices, and raises if they do not fit the model's classes."""
        classes = self._width and max(self._width, 2)
        if labels.dtype.kind == "U":
            names, labels = np.unique(labels, return_inverse=True)
            if classes and len(names) != classes:
                raise UnmeasurableError(f"the labels are {counted(len(names), 'name')}, and it has {classes} classes")
            self._guesses_order = True
        elif classes and (outside := (labels < 0) | (labels >= classes)).any():
            first = outside.argmax()
            raise UnmeasurableError(
                f"{self._names[items[first]]} has the label {labels[first]}, with {classes} classes"
            )
        return labels

    def _paired_difference(
        self, was_right: NDArray[np.bool_], is_right: NDArray[np.bool_], items: NDArray[np.intp]
    ) -> Figure:
        """Returns the change in accuracy. Only answers that one model gets right and the other wrong bear on it."""
        is_lost = was_right & ~is_right
        gained, lost = int((is_right & ~was_right).sum()), int(is_lost.sum())
        change = gained - lost
        # Agresti and Min's interval adds half an item to each cell, so that no flips is not certainty.
        padded = len(items) + 2
        margin = Z_95 * math.sqrt(gained + lost + 1 - change**2 / padded) / padded
        interval = max(-1, change / padded - margin), min(1, change / padded + margin)
        worst = SampleFigure(sample=self._names[items[is_lost.argmax()]], value=-1) if lost else None
        scores = float(was_right.mean()), float(is_right.mean())
        basis = f"{len(items):,} {'tokens' if self._is_per_token else 'items'}"
        return paired_figure(scores, change / len(items), interval, basis, worst)


def _test_answers(labels: list[Any], answers: list[Any]) -> tuple[bool, bool]:
    """Returns whether the answers match the labels more often than by chance, and whether classes traded places."""
    given: defaultdict[Any, Counter[Any]] = defaultdict(Counter)
    for label, answer in zip(labels, answers, strict=True):
        given[label][answer] += 1
    overall, count = Counter(answers), len(labels)
    by_chance = sum(each.total() * overall[label] for label, each in given.items()) / count
    right = sum(each[label] for label, each in given.items())
    beats_chance = right - by_chance > Z_95 * math.sqrt(by_chance * (1 - by_chance / count))
    mistaken_for = {}
    for label, each in given.items():
        [(answer, times)] = each.most_common(1)
        if times - each[label] > Z_95 * math.sqrt(times + each[label]):
            mistaken_for[label] = answer
    # A weak class is mistaken for a sound one. In a wrong order, that other class is out of place too.
    return beats_chance, not mistaken_for.keys().isdisjoint(mistaken_for.values())
