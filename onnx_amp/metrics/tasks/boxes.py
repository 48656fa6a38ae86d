"""Ranks and suppresses one image's scored boxes, and searches for each among another model's."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from onnx_amp.metrics.moments import Floats

CONFIDENT = 0.25  # Ultralytics shows boxes from this score, and DETR's users from a higher one.
LEAST_SCORE = 1e-3
_MOST_PROPOSALS, _MOST_DETECTIONS = 3000, 100
_NMS_IOU = 0.7  # Ultralytics uses this threshold to predict.
_SAME_OBJECT = 0.35  # A side may be off by at most this share of the box's size.


@dataclass(frozen=True)
class Boxes:
    """Holds one image's boxes, with the best score first."""

    corners: Floats
    scores: Floats
    classes: NDArray[np.int64]
    floor: float = LEAST_SCORE
    """A box that scored less than this may be missing from the list."""

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, kept: Any) -> Self:
        return replace(self, corners=self.corners[kept], scores=self.scores[kept], classes=self.classes[kept])

    @property
    def confident(self) -> Self:
        return self[self.scores >= CONFIDENT]

    @property
    def peaks(self) -> dict[int, float]:
        """Returns each class's best score."""
        labels, firsts = np.unique(self.classes, return_index=True)
        return dict(zip(labels.tolist(), self.scores[firsts].tolist(), strict=True))


class BoxMatches(NamedTuple):
    """Holds some boxes, and how far off each one's counterpart is. The figures are NaN where a box has none."""

    boxes: Boxes
    shifts: Floats
    """Gives the shift of the side that moved most, as a share of the box's size."""
    score_changes: Floats

    @property
    def is_found(self) -> NDArray[np.bool_]:
        return ~np.isnan(self.shifts)


def best_first(corners: Floats, scores: NDArray[Any], classes: NDArray[Any] | None) -> Boxes:
    """Ranks boxes by score.

    Without `classes`, a box is listed with every class that it may be, so a near tie between two loses neither.
    """
    if classes is None:
        rows, labels = np.nonzero(scores >= LEAST_SCORE)
        values = scores[rows, labels]
    else:
        rows = np.flatnonzero(scores >= LEAST_SCORE)
        values, labels = scores[rows], np.nan_to_num(classes[rows])
    order = np.argsort(-values, kind="stable")[:_MOST_PROPOSALS]
    floor = float(values[order[-1]]) if len(order) < len(values) else LEAST_SCORE
    return Boxes(corners[rows[order]], values[order].astype(np.float64), labels[order].astype(np.int64), floor)


def best_detections(proposals: Boxes, *, suppress: bool) -> Boxes:
    """Returns as many of the best boxes as COCO counts, and in a crowd every confident one."""
    if not suppress:
        count = min(len(proposals), max(_MOST_DETECTIONS, len(proposals.confident)))
        return proposals[np.arange(count)]  # A slice would keep all the proposals in memory.
    kept: list[int] = []
    is_left = np.ones(len(proposals), bool)
    for index, (score, label) in enumerate(zip(proposals.scores, proposals.classes, strict=True)):
        if len(kept) >= _MOST_DETECTIONS and score < CONFIDENT:
            break
        if is_left[index]:
            kept.append(index)
            rivals = np.flatnonzero(is_left & (proposals.classes == label))
            is_left[rivals] = _iou(proposals.corners[index], proposals.corners[rivals]) <= _NMS_IOU
    return proposals[np.array(kept, np.intp)]


def find_counterparts(boxes: Boxes, among: Boxes, least_scores: Floats, least_size: float) -> BoxMatches:
    """Finds each box's counterpart, which has its class, lies near it, and reaches its entry in `least_scores`.

    No counterpart serves twice, or a lost box could hide behind its neighbour. The closest pairs are made first.
    """
    pairs = []
    for index, corners in enumerate(boxes.corners):
        rivals = np.flatnonzero((among.classes == boxes.classes[index]) & (among.scores >= least_scores[index]))
        size = np.maximum(np.abs(corners[2:] - corners[:2]), least_size)
        offsets = (np.abs(among.corners[rivals] - corners) / np.tile(size, 2)).max(1)
        gaps = np.abs(among.scores[rivals] - boxes.scores[index])
        for near in np.flatnonzero(offsets <= _SAME_OBJECT):
            pairs.append((offsets[near] + gaps[near], index, rivals[near], offsets[near], gaps[near]))
    shifts, score_changes = np.full((2, len(boxes)), np.nan)
    taken = set()
    for _, index, rival, shift, change in sorted(pairs):
        if np.isnan(shifts[index]) and rival not in taken:
            taken.add(rival)
            shifts[index], score_changes[index] = shift, change
    return BoxMatches(boxes, shifts, score_changes)


def _iou(box: Floats, others: Floats) -> Floats:
    shared = (np.minimum(box[2:], others[:, 2:]) - np.maximum(box[:2], others[:, :2])).clip(0).prod(1)
    union = (box[2:] - box[:2]).prod() + (others[:, 2:] - others[:, :2]).prod(1) - shared
    return np.asarray(shared / np.where(union > 0, union, 1))
