"""Computes COCO's mean average precision. pycocotools matches the boxes, and the images can then be weighted."""

import io
from collections.abc import Callable, Mapping, Sequence
from contextlib import redirect_stdout
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnx_amp.metrics.moments import Floats
from onnx_amp.metrics.tasks.boxes import Boxes
from onnx_amp.samples.annotations import TrueBoxes
from onnx_amp.samples.labels import class_indices

_RECALLS = np.linspace(0, 1, 101)

ClassMatches = list[dict[str, Any]]
"""Holds pycocotools' record for each image that has a box of one class."""


def in_model_classes(labels: Sequence[TrueBoxes], names: Sequence[str], count: int) -> list[TrueBoxes]:
    """Returns the true boxes, renumbered for a model that has `count` classes and perhaps their `names`.

    Boxes of a class that the model lacks are left out.
    """
    categories = {number: name for image in labels for number, name in image.categories.items()}
    numbering = _numbering(categories, names, count)
    truths = []
    for image in labels:
        kept = [index for index, label in enumerate(image.classes) if not categories or label in numbering]
        classes = [numbering.get(image.classes[index], image.classes[index]) for index in kept]
        truths.append(TrueBoxes(image.corners[kept], classes, [image.crowds[index] for index in kept if image.crowds]))
    return truths


def _numbering(categories: Mapping[int, str], names: Sequence[str], count: int) -> dict[int, int]:
    """Returns the model's class for each category.

    COCO's ids have gaps: DETR keeps them, and YOLO counts its classes from 0.
    """
    as_filed = {number: number for number in categories}
    ranked = {number: rank for rank, number in enumerate(sorted(categories))}
    indices = class_indices(list(categories.values()), names)
    named = {number: indices[name] for number, name in categories.items() if name in indices}
    if not named:
        return as_filed if count > len(categories) else ranked
    # Where the names that match bear a numbering out, it also covers those that are spelt another way.
    is_most = 2 * len(named) > len(categories)
    return next((each for each in (as_filed, ranked) if is_most and named.items() <= each.items()), named)


def mean_average_precision(truths: Sequence[TrueBoxes], detections: Sequence[Boxes]) -> Callable[[Floats], float]:
    """Returns a function from the number of times that each image counts to the mAP over IoUs from 0.5 to 0.95."""
    curves = [_PrecisionCurves(matches) for matches in _match(truths, detections)]

    def weighted(weights: Floats) -> float:
        counts = weights.astype(np.int64)
        precisions = [each for curve in curves if (each := curve.average_precision(counts)) is not None]
        return float(np.mean(precisions)) if precisions else 0.0

    return weighted


class _PrecisionCurves:
    """Holds one class's detections, best first, with a row for each threshold of IoU."""

    def __init__(self, matches: ClassMatches) -> None:
        self._images = np.array([each["image_id"] for each in matches])
        self._true_boxes = np.array([np.count_nonzero(each["gtIgnore"] == 0) for each in matches])
        order = np.argsort(-np.concatenate([each["dtScores"] for each in matches]), kind="stable")
        is_matched = np.hstack([each["dtMatches"] for each in matches])[:, order] != 0
        is_counted = np.hstack([each["dtIgnore"] for each in matches])[:, order] == 0
        self._found_in = np.repeat(self._images, [len(each["dtScores"]) for each in matches])[order]
        # Precision peaks only at a hit, and ranks with no match count alike at every IoU. So only matches are kept.
        self._ranks = np.flatnonzero(is_matched.any(0))
        self._hits = (is_matched & is_counted)[:, self._ranks]
        self._ignored = ~is_counted[:, self._ranks]

    def average_precision(self, counts: NDArray[np.int64]) -> float | None:
        """Returns the average precision with the images weighted by `counts`, or None if none has the class."""
        wanted = int(counts[self._images] @ self._true_boxes)
        if not wanted:
            return None
        weights = counts[self._found_in]
        hits = (self._hits * weights[self._ranks]).cumsum(1)
        tries = weights.cumsum()[self._ranks] - (self._ignored * weights[self._ranks]).cumsum(1)
        best_ahead = np.maximum.accumulate((hits / np.maximum(tries, 1))[:, ::-1], axis=1)[:, ::-1]
        # Each precision holds for the recall levels that its hit is the first to reach.
        levels = np.searchsorted(_RECALLS, hits / wanted, side="right")
        return float((best_ahead * np.diff(levels, axis=1, prepend=0)).sum() / (len(hits) * len(_RECALLS)))


def _match(truths: Sequence[TrueBoxes], detections: Sequence[Boxes]) -> list[ClassMatches]:
    """Returns pycocotools' matches of the detections to the true boxes, for each class."""
    with redirect_stdout(io.StringIO()):
        evaluation = _evaluator(truths, detections)
        evaluation.params.areaRng, evaluation.params.areaRngLbl = [[0, np.inf]], ["all"]
        evaluation.evaluate()
    by_class: dict[int, ClassMatches] = {}
    for matches in filter(None, evaluation.evalImgs):
        by_class.setdefault(matches["category_id"], []).append(matches)
    return list(by_class.values())


def _evaluator(truths: Sequence[TrueBoxes], detections: Sequence[Boxes]) -> Any:
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    true = [
        _annotation(image, box, label, iscrowd=int(is_crowd))
        for image, truth in enumerate(truths)
        for box, label, is_crowd in zip(
            truth.corners, truth.classes, truth.crowds or [False] * len(truth.classes), strict=True
        )
    ]
    found = [
        _annotation(image, box, label, score=float(score))
        for image, boxes in enumerate(detections)
        for box, label, score in zip(boxes.corners, boxes.classes, boxes.scores, strict=True)
    ]
    sets = COCO(), COCO()
    for each, entries in zip(sets, (true, found), strict=True):
        each.dataset = {
            "images": [{"id": image} for image in range(len(truths))],
            "categories": [{"id": label} for label in sorted({entry["category_id"] for entry in true})],
            "annotations": [entry | {"id": number} for number, entry in enumerate(entries, start=1)],
        }
        each.createIndex()
    return COCOeval(*sets, "bbox")


def _annotation(image: int, corners: Floats, label: int, **more: float) -> dict[str, Any]:
    left, top, right, bottom = np.nan_to_num(corners, posinf=0, neginf=0).tolist()
    box = [left, top, right - left, bottom - top]
    return {"image_id": image, "category_id": int(label), "bbox": box, "area": abs(box[2] * box[3]), **more}
