"""Judges embeddings by the neighbours that each sample has among the others."""

from collections.abc import Mapping
from functools import partial
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnx_amp.metrics.kinds import vector_shape
from onnx_amp.metrics.labelled import bootstrap_figure
from onnx_amp.metrics.meters import WorstItems
from onnx_amp.metrics.moments import Floats
from onnx_amp.metrics.pair import Pair
from onnx_amp.metrics.parts import PART_SLACK
from onnx_amp.metrics.result import Figure, Kind, SampleFigure, ShownSample
from onnx_amp.metrics.tasks.decoding import DecodingTask
from onnx_amp.metrics.tasks.reading import Reading, item_names
from onnx_amp.metrics.tasks.soundness import ScaleChange
from onnx_amp.runtimes.runner import Arrays
from onnx_amp.samples.keys import item_keys
from onnx_amp.samples.sample import Sample
from onnx_amp.text import percent, some

Neighbours = NDArray[np.intp]
"""Holds, for each sample, the indices of the nearest others."""

MOST_EMBEDDINGS = 2000
_MOST_NEIGHBOURS = 10
_SAMPLES_A_NEIGHBOUR = 4  # With fewer samples for each neighbour, any list overlaps any other.
_TIE = 3.0  # A tie is this many times the drift budget, as a share of the spread of a query's similarities.
_LOST_SLACK = 2.0  # The share of neighbours that are lost may be this many times the drift budget.


class Retrieval(DecodingTask):
    def __init__(self, reading: Reading) -> None:
        super().__init__(reading)
        self._names: list[str] = []
        self._labels: list[Any] = []
        self._keys: list[str] = []
        self._reference: list[NDArray[np.float32]] = []
        self._candidate: list[NDArray[np.float32]] = []
        self._worst_drift, self._scale = WorstItems(), ScaleChange()
        self._drift = 0.0

    def _add(self, sample: Sample, reference: Arrays, candidate: Arrays, drift: float) -> None:
        self._drift = drift
        names = item_names(sample, len(reference[self._output]))
        reference_vectors, candidate_vectors = (
            embeddings_in(sample, side[self._output]) for side in (reference, candidate)
        )
        # Every sample counts towards the drift and the scale, though only the first ones are searched.
        self._worst_drift.add(names, _lengths(candidate_vectors - reference_vectors) / _lengths(reference_vectors))
        self._scale.add(reference_vectors, candidate_vectors)

        room = min(len(names), MOST_EMBEDDINGS - len(self._names))
        self._names += names[:room]
        self._reference += list(unit_vectors(reference_vectors[:room]))
        self._candidate += list(unit_vectors(candidate_vectors[:room]))
        if sample.labels is not None and sample.labels.ndim == 1:
            self._labels += sample.labels[:room].tolist()
            self._keys += item_keys(sample)[:room]

    def limits(self, drift: float) -> Mapping[str, float]:
        neighbours = max(1 - _LOST_SLACK * drift, 0)
        return {"neighbours": neighbours, "embedding-drift": PART_SLACK * drift, **self._scale.limits(drift)}

    @property
    def _neighbours_sought(self) -> int:
        return min(_MOST_NEIGHBOURS, len(self._names) // _SAMPLES_A_NEIGHBOUR)

    def _figures(self) -> dict[str, Figure]:
        count = self._neighbours_sought
        if not count or len({each.shape for each in self._reference}) > 1:
            return {}
        reference, candidate = np.stack(self._reference), np.stack(self._candidate)
        true = reference @ reference.T
        wanted, found = _nearest(true, count), _nearest(candidate @ candidate.T, count)
        # The candidate's queries must work on its own index, and on one that the FP32 model filled.
        found_in_reference = _nearest(candidate @ reference.T, count)
        is_near = self._is_near(true, wanted)
        overlaps = np.minimum(_share_right(is_near, found), _share_right(is_near, found_in_reference))
        for row in np.flatnonzero(overlaps < 1).tolist():
            self._offer_example(1 - overlaps[row], partial(self._example, row, wanted[row], found[row]))

        metrics = {"neighbours": self._overlap_figure(overlaps, wanted, found)}
        if len(self._labels) == len(reference) and 1 < len(set(self._labels)) < len(reference):
            metrics["recall"] = self._recall_figure(wanted, found)
        return {**metrics, "embedding-drift": self._worst_drift.figure(), **self._scale.figures()}

    def _is_near(self, similarities: NDArray[Any], wanted: Neighbours) -> NDArray[np.bool_]:
        """Marks each query's neighbours, and the samples that tie with the last of them.

        Some models' cosines all lie within a hundredth, so a tie of a fixed width would excuse any order.
        """
        spread = similarities.std(1, where=~np.eye(len(similarities), dtype=bool), keepdims=True)
        last = np.take_along_axis(similarities, wanted, 1).min(1, keepdims=True)
        rounding = 4 * np.finfo(np.float32).eps  # Copies of one sample differ by this.
        return np.asarray(similarities >= last - _TIE * self._drift * spread - rounding)

    def _overlap_figure(self, overlaps: Floats, wanted: Neighbours, found: Neighbours) -> Figure:
        """Returns the mean share of neighbours that were kept, beside the share if ties are not excused."""
        mean, worst = float(overlaps.mean()), int(overlaps.argmin())
        exact = float((wanted[:, :, None] == found[:, None, :]).any(2).mean())
        text = f"{percent(mean)} of each sample's {wanted.shape[1]} nearest kept, among {len(wanted):,}"
        if exact < mean:
            text += f" ({percent(exact)} if ties count)"
        sample = SampleFigure(sample=self._names[worst], value=float(overlaps[worst]))
        return Figure(value=mean, text=text, worst=sample if mean < 1 else None)

    def _recall_figure(self, wanted: Neighbours, found: Neighbours) -> Figure:
        """Returns the share of samples with their own label among their neighbours, of those whose label recurs."""
        labels = np.array(self._labels)
        is_alike = labels[:, None] == labels
        recurs = is_alike.sum(1) > 1
        hits = np.stack([_share_right(is_alike, each)[recurs] > 0 for each in (wanted, found)], axis=1)
        figure = bootstrap_figure(lambda weights: tuple(weights @ hits / weights.sum()), len(hits), "sample")
        figure.outcomes = dict(zip(compress(self._keys, recurs), map(float, hits[:, 1]), strict=True))
        figure.text = f"at {wanted.shape[1]}, {figure.text}"
        return figure

    def _example(self, row: int, wanted: Neighbours, found: Neighbours) -> ShownSample:
        lost = [self._names[each] for each in np.setdiff1d(wanted, found)]
        gained = [self._names[each] for each in np.setdiff1d(found, wanted)]
        caption = f"loses {some(lost)}; gains {some(gained)}" if lost else "has other neighbours in an index from FP32"
        return ShownSample(sample=self._names[row], caption=caption)


def embeddings_in(sample: Sample, output: NDArray[Any]) -> NDArray[np.float32]:
    """Returns a vector for each item. Where each token has one, that is the mean of the real ones."""
    rows = np.nan_to_num(output[: len(item_names(sample, len(output)))].astype(np.float32))
    if len(vector_shape(rows.shape)) != 3:
        return rows.reshape(len(rows), -1)
    real = Pair(sample, Kind.EMBEDDING, rows, rows, ({}, {})).real_positions(len(rows) * rows.shape[1])
    real = real.reshape(len(rows), -1, 1)
    return np.asarray((rows * real).sum(1) / real.sum(1).clip(1), np.float32)


def _lengths(vectors: NDArray[Any]) -> Floats:
    return np.asarray(np.linalg.norm(vectors.astype(np.float64), axis=1).clip(np.finfo(np.float32).tiny))


def unit_vectors(vectors: NDArray[Any]) -> NDArray[np.float32]:
    return np.asarray(vectors / _lengths(vectors)[:, None], np.float32)


def _nearest(similarities: NDArray[Any], count: int) -> Neighbours:
    distances = -similarities
    np.fill_diagonal(distances, np.inf)
    return np.argpartition(distances, count - 1, axis=1)[:, :count]


def _share_right(is_right: NDArray[np.bool_], neighbours: Neighbours) -> Floats:
    """Returns, for each query, the share of its neighbours that `is_right` marks."""
    return np.asarray(np.take_along_axis(is_right, neighbours, 1).mean(1))
