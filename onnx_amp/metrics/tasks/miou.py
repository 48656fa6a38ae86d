"""Measures both models' mean IoU against true masks."""

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnx_amp.metrics.labelled import bootstrap_figure
from onnx_amp.metrics.moments import Floats
from onnx_amp.metrics.result import Figure
from onnx_amp.metrics.tasks.masks import MOST_CLASSES, LabelMap, resize_nearest

_UNLABELLED = 255
_MID_GREY = 128
_SHAPE = (MOST_CLASSES,) * 3


class MeanIou:
    def __init__(self) -> None:
        self._images: list[NDArray[np.int64]] = []
        """Holds five rows for each image: its index, a true value, both models' labels, and their count of pixels."""

    def __len__(self) -> int:
        return len(self._images)

    def add(self, truth: NDArray[Any], reference: LabelMap, candidate: LabelMap) -> None:
        """Counts one image. `truth` lies as the image does in the model's input, with -1 on the padding."""
        is_known = (truth >= 0) & (truth < MOST_CLASSES)
        columns = [
            each[is_known]
            for each in (truth, resize_nearest(reference, truth.shape), resize_nearest(candidate, truth.shape))
        ]
        codes, pixels = np.unique(np.ravel_multi_index(columns, _SHAPE), return_counts=True)
        image = np.full(len(codes), len(self._images))
        self._images.append(np.stack([image, *np.unravel_index(codes, _SHAPE), pixels]))

    def figure(self) -> Figure:
        table = np.concatenate(self._images, axis=1)
        truth, labels = table[1], table[2]
        # 255 is the object in a black and white mask. Only the whole set can tell, as one image may lack class 1.
        is_numbered = np.isin(1, truth) and np.isin(truth, (0, 1, _UNLABELLED)).all()
        if labels.max(initial=0) <= 1 and truth.max(initial=0) >= _MID_GREY and not is_numbered:
            table[1] = truth >= _MID_GREY
        return bootstrap_figure(partial(_mean_ious, table[:, table[1] != _UNLABELLED]), len(self), "image")


def _mean_ious(table: NDArray[np.int64], weights: Floats) -> tuple[float, float]:
    image, truth, reference, candidate, pixels = table
    return _mean_iou(truth, reference, pixels * weights[image]), _mean_iou(truth, candidate, pixels * weights[image])


def _mean_iou(truth: LabelMap, labels: LabelMap, pixels: Floats) -> float:
    """Returns the mean IoU over the classes that are true or predicted anywhere."""
    shared = np.bincount(truth, pixels * (truth == labels), MOST_CLASSES)
    either = np.bincount(truth, pixels, MOST_CLASSES) + np.bincount(labels, pixels, MOST_CLASSES) - shared
    return float(np.mean(shared[either > 0] / either[either > 0])) if either.any() else 0.0
