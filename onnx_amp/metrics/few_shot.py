"""Measures how well each model's embeddings classify the labelled items from a few examples."""

import math
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from onnx_amp.metrics.labelled import DIGITS_STORED, Z_95, paired_figure
from onnx_amp.metrics.meters import UnmeasurableError
from onnx_amp.metrics.moments import Floats
from onnx_amp.metrics.pair import Pair
from onnx_amp.metrics.result import Figure, Kind
from onnx_amp.samples.keys import item_keys

_MOST_CLASSES, _MOST_A_CLASS = 100, 50  # Only so many embeddings are kept in memory.


def has_labelled_embeddings(pair: Pair) -> bool:
    """Returns whether the output has a vector, or a sequence of them, for each of the sample's labels."""
    has_labels = pair.sample.labels is not None and pair.shape[:1] == pair.sample.labels.shape
    return has_labels and pair.kind is not Kind.DISCRETE and len(pair.shape) in (2, 3)


class _Embedded(NamedTuple):
    """Holds one item for the few-shot episodes."""

    key: str
    embeddings: NDArray[np.float32]
    """Holds the reference's embedding, and then the candidate's."""


class FewShot:
    """Measures nearest-prototype accuracy on unit-length embeddings, with both models on the same seeded episodes."""

    def __init__(self, ways: int = 5, shots: int = 5, queries: int = 15, episodes: int = 100, seed: int = 0) -> None:
        self._ways, self._shots, self._queries = ways, shots, queries
        self._episodes, self._seed = episodes, seed
        self._classes: dict[Any, list[_Embedded]] = defaultdict(list)

    def add(self, pair: Pair) -> None:
        assert pair.sample.labels is not None
        sides = [side.reshape(pair.shape) for side in (pair.reference, pair.candidate)]
        # Of a sequence of tokens, the first is the class token.
        both = np.stack([side if side.ndim == 2 else side[:, 0] for side in sides], axis=1, dtype=np.float64)
        both /= np.linalg.norm(both, axis=-1, keepdims=True).clip(np.finfo(np.float64).tiny)
        for key, label, embeddings in zip(item_keys(pair.sample), pair.sample.labels.tolist(), both, strict=True):
            if label in self._classes or len(self._classes) < max(_MOST_CLASSES, self._ways):
                kept = self._classes[label]
                if len(kept) < max(_MOST_A_CLASS, self._shots + self._queries):
                    kept.append(_Embedded(key, embeddings.astype(np.float32)))

    def figure(self) -> Figure:
        if len({item.embeddings.shape for kept in self._classes.values() for item in kept}) > 1:
            raise UnmeasurableError("its width differs from sample to sample")
        classes = [kept for _, kept in sorted(self._classes.items()) if len(kept) > self._shots]
        if len(classes) < self._ways:
            raise UnmeasurableError(
                f"it needs {self._ways} classes with at least {self._shots + 1} items each, "
                f"and the samples have {len(classes)}"
            )
        random = np.random.default_rng(self._seed)
        answers: defaultdict[str, list[bool]] = defaultdict(list)
        scores = np.array([self._episode(classes, random, answers) for _ in range(self._episodes)])
        changes = scores[:, 1] - scores[:, 0]
        change = float(changes.mean())
        margin = Z_95 * float(changes.std(ddof=1)) / math.sqrt(len(changes))
        basis = f"{self._ways}-way {self._shots}-shot, {self._episodes} episodes"
        reference, candidate = map(float, scores.mean(0))
        figure = paired_figure((reference, candidate), change, (change - margin, change + margin), basis)
        figure.outcomes = {key: round(sum(right) / len(right), DIGITS_STORED) for key, right in answers.items()}
        return figure

    def _episode(
        self, classes: list[list[_Embedded]], random: np.random.Generator, answers: defaultdict[str, list[bool]]
    ) -> Floats:
        """Returns each model's accuracy, and adds to `answers` whether the candidate got each query right.

        Embeddings are indexed [way, item, model, feature].
        """
        chosen = [classes[index] for index in random.choice(len(classes), self._ways, replace=False)]
        size = min(self._shots + self._queries, *map(len, chosen))
        ways = [[items[index] for index in random.choice(len(items), size, replace=False)] for items in chosen]
        drawn = np.array([[item.embeddings for item in way] for way in ways])
        prototypes = drawn[:, : self._shots].mean(1, dtype=np.float64)
        # The nearest prototype p to a unit vector q has the largest q.p - |p|^2 / 2.
        closeness = np.einsum("wimf,pmf->wimp", drawn[:, self._shots :], prototypes)
        closeness -= np.vecdot(prototypes, prototypes).T / 2
        right = closeness.argmax(-1) == np.arange(self._ways)[:, None, None]
        queries = (item for way in ways for item in way[self._shots :])
        for query, is_right in zip(queries, right[..., 1].ravel().tolist(), strict=True):
            answers[query.key].append(is_right)
        return np.asarray(right.mean((0, 1)), dtype=np.float64)
