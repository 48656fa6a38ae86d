"""Recognises embeddings, and judges them in 8 bits by their directions as well as by their neighbours."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnx_amp.metrics.kinds import kind_of, vector_shape
from onnx_amp.metrics.meters import MeanScore
from onnx_amp.metrics.moments import Floats
from onnx_amp.metrics.pair import Pair
from onnx_amp.metrics.result import Figure, Kind
from onnx_amp.metrics.scores import cosine
from onnx_amp.metrics.tasks.decoding import pair_of
from onnx_amp.metrics.tasks.reading import Reading, TaskHints
from onnx_amp.metrics.tasks.retrieval import MOST_EMBEDDINGS, Retrieval, embeddings_in, unit_vectors
from onnx_amp.options.choices import TaskName
from onnx_amp.runtimes.runner import Arrays
from onnx_amp.samples.sample import Sample
from onnx_amp.text import near_one, percent

_NARROWEST = 32  # A narrower vector of length 1 is more likely a direction in space, or a rotation.
_MEAN_ANGLE, _WORST_ANGLE = 2.0, 8.0  # A vector may turn by these multiples of the drift budget, in radians.


def read(hints: TaskHints) -> Reading | None:
    vectors = [name for name in hints.outputs if _rank_of_floats(hints, name) == 2]
    named = [name for name in vectors if kind_of(name, hints.outputs[name], hints.sample) is Kind.EMBEDDING]
    directions = [name for name in vectors if _has_length_one(hints.outputs[name])]
    of_tokens = [name for name in hints.outputs if _rank_of_floats(hints, name) == 3 and _is_wide(hints.outputs[name])]
    guessed = named or (vectors if hints.told else [])
    chosen = guessed or directions or (of_tokens if hints.told else [])
    if not chosen:
        return None
    embedding = chosen[-1]  # A projection comes after what it projects.
    width = hints.outputs[embedding].shape[-1]
    beside = [name for name in hints.outputs if name in (*named, *directions, *of_tokens) and name != embedding]
    beside = [name for name in beside if hints.told or hints.outputs[name].shape[-1] == width]
    return Reading(
        TaskName.FEATURES,
        [embedding],
        "an embedding for each sample, compared by cosine",
        hints,
        make=Retrieval if guessed else None,
        # Embeddings have many uses, so only a user who says that they are for search gives up the limits on them.
        may_replace=hints.is_asked,
        survey=partial(_with_gallery, beside),
    )


def _rank_of_floats(hints: TaskHints, name: str) -> int:
    """Returns the rank of an output that holds vectors of floats, and 0 for any other."""
    shape = vector_shape(hints.outputs[name].shape)
    return len(shape) if hints.outputs[name].dtype.kind == "f" and shape and shape[-1] > 1 else 0


def _is_wide(output: NDArray[Any]) -> bool:
    return vector_shape(output.shape)[-1] >= _NARROWEST


def _has_length_one(output: NDArray[Any]) -> bool:
    """Returns whether the output has wide vectors of length 1. A row of nothing but NaN says nothing either way."""
    rows = output.reshape(-1, vector_shape(output.shape)[-1])
    lengths = np.linalg.norm(rows[~np.isnan(rows).all(1)], axis=1)
    return _is_wide(output) and bool(np.allclose(lengths, 1, atol=1e-3))


def _with_gallery(beside: list[str], reading: Reading, runs: Iterable[TaskHints]) -> Reading:
    """Returns the reading with a task for 8 bits, if the task was named or all the vectors have a length of 1."""
    gallery: list[NDArray[np.float32]] = []
    for hints in runs:
        output = hints.outputs[reading.output]
        if not (hints.told or _has_length_one(output)):
            return reading
        if len(gallery) < MOST_EMBEDDINGS and output.size:
            gallery += list(unit_vectors(embeddings_in(hints.sample, output)))
    return replace(reading, make_in_eight_bits=partial(EmbeddingDirections, beside=beside, gallery=gallery))


class EmbeddingDirections(Retrieval):
    """Holds every vector of the model's features to its direction, and the embeddings to their neighbours too."""

    def __init__(self, reading: Reading, beside: list[str], gallery: list[NDArray[np.float32]]) -> None:
        """`beside` names the other features, and `gallery` has the FP32 model's embeddings of all the samples."""
        super().__init__(replace(reading, outputs=[*reading.outputs, *beside]))
        self._gallery, self._strays = gallery, 0
        self._cosines = {name: MeanScore(cosine, near_one, higher_is_better=True) for name in self.outputs}
        self._lengths = {name: MeanScore(_length_change, percent, higher_is_better=False) for name in self.outputs}

    def _add(self, sample: Sample, reference: Arrays, candidate: Arrays, drift: float) -> None:
        super()._add(sample, reference, candidate, drift)
        for name in self.outputs:
            pair = pair_of(name, Kind.EMBEDDING, sample, reference, candidate)
            self._cosines[name].add(pair)
            self._lengths[name].add(pair)
        if self._reading.is_for_stress:
            self._count_strays(pair_of(self._output, Kind.EMBEDDING, sample, reference, candidate), drift)

    @property
    def has_enough(self) -> bool:
        return self._neighbours_sought > 0

    def _count_strays(self, pair: Pair, drift: float) -> None:
        """Counts the embeddings of a stress input that turned far, and now lie nearer to a sample's than to their own.

        A blank frame means nothing, so its embedding may turn far, as long as it is taken for no real input's.
        """
        own, found = (unit_vectors(embeddings_in(pair.sample, side)) for side in (pair.reference, pair.candidate))
        others = [each for each in self._gallery if each.shape == own.shape[1:]]
        nearest = (found @ np.reshape(others, (-1, own.shape[1])).T).max(1, initial=-1)
        self._strays += int(((own * found).sum(1) < np.minimum(nearest, _cosine_of(_MEAN_ANGLE * drift))).sum())

    def limits(self, drift: float) -> Mapping[str, float]:
        if self._reading.is_for_stress:
            return {"mistaken-embeddings": 0}
        return {
            "mean-cosine": _cosine_of(_MEAN_ANGLE * drift),
            "worst-cosine": _cosine_of(_WORST_ANGLE * drift),
            **super().limits(drift),
        }

    def _figures(self) -> dict[str, Figure]:
        if self._reading.is_for_stress:
            text = f"{self._strays:,} nearer to a sample's than to FP32's own"
            return {"mistaken-embeddings": Figure(value=self._strays, text=text)}
        means = {name: meter.figure() for name, meter in self._cosines.items() if meter.count}
        if not means:
            return {}
        name, mean = min(means.items(), key=lambda each: each[1].value)
        worst = min((each.worst for each in means.values() if each.worst), key=lambda each: each.value, default=None)
        return {
            "mean-cosine": Figure(value=mean.value, text=f"{mean.text} in {name}" if self.outputs[1:] else mean.text),
            "worst-cosine": Figure.of(worst.value if worst else 1, near_one, worst),
            **super()._figures(),
            "scale-change": max((self._lengths[name].figure() for name in means), key=lambda each: each.value),
        }


def _length_change(pair: Pair) -> Floats:
    """Returns each vector's relative change in length.

    A dot product ranks by length too, so the changes of different vectors must not cancel.
    """
    before, after = np.sqrt(pair.sums.rows.reference), np.sqrt(pair.sums.rows.candidate)
    return np.asarray(np.abs(after - before) / np.maximum(before, np.maximum(after / 2, np.finfo(np.float32).tiny)))


def _cosine_of(angle: float) -> float:
    """Returns the cosine to the second order, in which the angle is also the drift between vectors of one length."""
    return 1 - angle**2 / 2
