"""Reads a detector's outputs, in any of the usual layouts, as scored boxes.

Shapes only suggest a layout. A layout is believed if what it reads looks like objects in the image.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from onnx_amp.metrics.moments import Floats
from onnx_amp.metrics.tasks.boxes import CONFIDENT, Boxes, best_first
from onnx_amp.metrics.tasks.reading import TaskHints, is_within_one
from onnx_amp.runtimes.runner import Arrays
from onnx_amp.samples.feeds import images_in
from onnx_amp.samples.sample import Sample

_BEST_LOOKED_AT = 10
_FEWEST_ANCHORS = 8
_SOUND_SHARE = 0.95


class ImageBoxes(NamedTuple):
    """Holds one image's boxes. Without `classes`, each box has a score for every class."""

    boxes: NDArray[Any]
    scores: NDArray[Any]
    classes: NDArray[Any] | None = None


class BoxLayout(NamedTuple):
    """Says how a detector's outputs hold its boxes."""

    description: str
    outputs: list[str]
    split: Callable[[Arrays], Iterator[ImageBoxes]]
    """Yields each image's boxes from the outputs."""
    needs_nms: bool = False
    is_list: bool = False
    """The model has already chosen among its anchors."""
    is_ambiguous: bool = False
    """This sample has too few rows to show which output is which."""
    has_centres: bool = False
    """A box is its centre and size, and not its corners."""
    is_relative: bool = False
    """The coordinates are shares of the image's size."""
    logits: str | None = None
    """Names the output that the scores are computed from, if they are not given."""

    def proposals(self, sample: Sample, outputs: Arrays) -> list[Boxes]:
        """Returns each image's boxes, before any threshold or NMS that this package applies."""
        found = []
        for row, image in enumerate(self.split(outputs)):
            boxes = best_first(self.corners(image.boxes, image_size(sample, row)), image.scores, image.classes)
            if self.is_list:  # A list is cut at its last row or below, and usually no higher than CONFIDENT.
                cut = image.scores[image.scores > 0].min(initial=CONFIDENT)
                boxes = replace(boxes, floor=max(boxes.floor, float(cut)))
            found.append(boxes)
        return found

    def corners(self, boxes: NDArray[Any], size: tuple[int, int]) -> Floats:
        corners = boxes.astype(np.float64)
        if self.has_centres:
            centres, halves = corners[:, :2], corners[:, 2:] / 2
            corners = np.hstack([centres - halves, centres + halves])
        return corners * np.tile(size, 2) if self.is_relative else corners


def image_size(sample: Sample, row: int, *, padded: bool = False) -> tuple[int, int]:
    """Returns the width and height in the model's input, without the padding that a pixel mask marks."""
    images = images_in(sample.feeds)
    if images is None:
        return 1, 1
    for name, mask in () if padded else sample.feeds.items():
        if "mask" in name.casefold() and np.shape(mask) == images.shape[:3] and mask[row].any():
            return int(mask[row].any(0).sum()), int(mask[row].any(1).sum())
    return images.shape[2], images.shape[1]


def find_box_layout(hints: TaskHints) -> BoxLayout | None:
    """Returns the first layout in which the outputs show objects.

    One in which most anchors are confident is a last resort, and only if the task was named.
    """
    images = images_in(hints.sample.feeds)
    if images is None and not hints.told:
        return None
    crowded = None
    suggesters = _query_layouts, _list_layouts, _row_layouts, _dense_layouts, _yolo_layouts
    for suggested in chain.from_iterable(suggest(hints) for suggest in suggesters):
        decoded = list(suggested.split(hints.outputs))
        if not decoded or (images is not None and len(decoded) != len(images)):
            continue
        layout = _with_box_form(suggested, np.concatenate([image.boxes for image in decoded]))
        if not _shows_objects(layout, hints):
            continue
        if layout.is_list or _is_mostly_background(decoded):
            return layout
        crowded = crowded or layout
    return crowded if hints.told else None


def _with_box_form(layout: BoxLayout, boxes: NDArray[Any]) -> BoxLayout:
    """Returns the layout with the form and the unit of coordinates that these boxes show."""
    boxes = _without_padding(boxes)
    if not len(boxes):
        return layout
    is_ordered = (boxes[:, 2:] >= boxes[:, :2]).all(1).mean() > 0.8
    has_centres = layout.has_centres or not is_ordered
    is_relative = bool(np.percentile(boxes, 99) <= 2)
    form = "centre and size" if has_centres else "corners"
    unit = "shares of the image" if is_relative else "pixels"
    return layout._replace(
        description=f"{layout.description}; {form} in {unit}", has_centres=has_centres, is_relative=is_relative
    )


def _shows_objects(layout: BoxLayout, hints: TaskHints) -> bool:
    """Returns whether the best boxes look like objects in the image.

    Offsets from anchors do not: taken for boxes, they would be specks in a corner, whose errors hardly count.
    """
    best = np.concatenate([boxes.corners[:_BEST_LOOKED_AT] for boxes in layout.proposals(hints.sample, hints.outputs)])
    if not len(best):
        return True
    is_sound = (best[:, 2:] > best[:, :2]).all(1)
    if images_in(hints.sample.feeds) is None:
        return bool(is_sound.mean() > 0.5)
    size = np.array(image_size(hints.sample, 0, padded=True))
    is_sound &= (best[:, 2:] > 0).all(1)
    if layout.is_list:  # A list's boxes may have been scaled back to a larger photo.
        return bool(is_sound.mean() > 0.5)
    is_sound &= (best[:, :2] < size).all(1)
    boxes = next(layout.split(hints.outputs)).boxes
    reach = np.nanmax(boxes[:, :2]) / (1 if layout.is_relative else size.min())
    if layout.is_relative and not _lie_in_the_image(layout, boxes):
        return False
    has_sizes = (boxes[:, 2:] < 0).any(1).mean() < 0.25
    return bool(is_sound.mean() > 0.5 and reach > 0.25 and has_sizes)


def _lie_in_the_image(layout: BoxLayout, boxes: NDArray[Any]) -> bool:
    """Returns whether nearly every anchor's relative box has a size, and its centre in the image.

    Offsets and logarithms of sizes are as small as shares of the image, and the best few may pass for boxes.
    """
    corners = layout.corners(_without_padding(boxes), (1, 1))
    centres = (corners[:, :2] + corners[:, 2:]) / 2
    is_sound = ((corners[:, 2:] >= corners[:, :2]) & (np.abs(centres - 0.5) < 0.55)).all(1)
    return bool(is_sound.sum() >= _SOUND_SHARE * len(corners))


def _without_padding(boxes: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(boxes[np.isfinite(boxes).all(1) & (boxes > 0).any(1)])  # Padding is 0 or -1.


def _is_mostly_background(decoded: list[ImageBoxes]) -> bool:
    scores = np.concatenate([image.scores for image in decoded])
    best = scores.max(1) if scores.ndim == 2 else scores
    return len(decoded[0].scores) >= _FEWEST_ANCHORS and bool((best < CONFIDENT).mean() > 0.5)


def _box_outputs(hints: TaskHints) -> list[str]:
    return [name for name, array in hints.outputs.items() if array.ndim in (2, 3) and array.shape[-1] == 4]


def _beside_boxes(hints: TaskHints) -> Iterator[tuple[str, str, int]]:
    """Yields the boxes' output, an output with a row of floats for each box, and the axis that those rows run along."""
    for boxes in _box_outputs(hints):
        for name, array in hints.outputs.items():
            if name != boxes and array.ndim == 3 and array.dtype.kind == "f" and array.size:
                for axis in 2, 1:
                    if np.moveaxis(array, axis, 2).shape[:2] == hints.outputs[boxes].shape[:-1]:
                        yield boxes, name, axis


def _query_layouts(hints: TaskHints) -> Iterator[BoxLayout]:
    """Suggests DETR's layout: logits and a relative box for each query. A softmax's last class is no object."""
    for boxes, name, axis in _beside_boxes(hints):
        logits = hints.outputs[name]
        if axis != 2 or is_within_one(logits) or not is_within_one(hints.outputs[boxes]):
            continue
        count = logits.shape[2]
        # Under a sigmoid most logits are far below zero, and the last is like the others.
        last_leads = (logits.argmax(2) == count - 1).mean() > 0.5 and logits[..., -1].mean() > 0
        has_softmax = count > 1 and bool(last_leads or count == len(hints.about.classes) + 1)
        description = f"logits under a {'softmax' if has_softmax else 'sigmoid'} and a box for each query"
        split = partial(_split_queries, name, boxes, has_softmax)
        yield BoxLayout(description, [name, boxes], split, has_centres=True, logits=name)


def _split_queries(name: str, boxes: str, has_softmax: bool, outputs: Arrays) -> Iterator[ImageBoxes]:
    for places, logits in zip(outputs[boxes], outputs[name].astype(np.float64), strict=True):
        if has_softmax:
            weights = np.exp(logits - logits.max(1, keepdims=True))
            yield ImageBoxes(places, weights[:, :-1] / weights.sum(1, keepdims=True))
        else:
            yield ImageBoxes(places, np.exp(-np.logaddexp(0, -logits)))


def _list_layouts(hints: TaskHints) -> Iterator[BoxLayout]:
    """Suggests layouts that have the boxes, the scores and perhaps the classes in separate outputs."""
    for boxes in _box_outputs(hints):
        shape = hints.outputs[boxes].shape[:-1]
        shapes = shape, (*shape, 1), shape[1:], (1, *shape)
        columns = {name: a for name, a in hints.outputs.items() if a.shape in shapes and a.size == np.prod(shape)}
        scores = [name for name, array in columns.items() if is_within_one(array)]
        if not scores:
            continue
        score = min(scores, key=lambda name: _is_whole(columns[name]))  # Classes may be floats of 0 and 1.
        classes = [name for name, array in columns.items() if name != score and _is_whole(array)]
        is_lone = shape[-1] == 1
        if is_lone and len(classes) > 1:  # One of them is the count of the rows.
            classes = [name for name in classes if columns[name].item(0) != 1] or classes
        is_list = hints.is_selected(boxes)
        yield BoxLayout(
            "separate boxes, scores and classes" if classes else "separate boxes and scores",
            [boxes, score, *classes[:1]],
            partial(_split_lists, boxes, score, classes[0] if classes else None),
            needs_nms=not is_list,
            is_list=is_list,
            is_ambiguous=is_lone and (len(classes) > 1 or not (classes or hints.told)),
        )


def _split_lists(boxes: str, scores: str, classes: str | None, outputs: Arrays) -> Iterator[ImageBoxes]:
    places = outputs[boxes] if outputs[boxes].ndim == 3 else outputs[boxes][None]
    shape = places.shape[:2]
    labels = outputs[classes].reshape(shape) if classes else np.zeros(shape)
    return map(ImageBoxes, places, outputs[scores].reshape(shape), labels)


def _row_layouts(hints: TaskHints) -> Iterator[BoxLayout]:
    """Suggests layouts in which each row has a box, a score and a class."""
    for name, array in hints.outputs.items():
        if array.ndim in (2, 3) and array.shape[-1] == 6 and is_within_one(array[..., 4]) and _is_whole(array[..., 5]):
            is_list = bool(hints.is_selected(name) or hints.told)
            yield BoxLayout("rows of a box, a score and a class", [name], partial(_split_rows, name), is_list=is_list)


def _split_rows(name: str, outputs: Arrays) -> Iterator[ImageBoxes]:
    for rows in outputs[name] if outputs[name].ndim == 3 else [outputs[name]]:
        yield ImageBoxes(rows[:, :4], rows[:, 4], rows[:, 5])


def _dense_layouts(hints: TaskHints) -> Iterator[BoxLayout]:
    """Suggests SSD's layout, and that of a YOLO with two outputs."""
    for boxes, name, axis in _beside_boxes(hints):
        scores = np.moveaxis(hints.outputs[name], axis, 2)
        if is_within_one(scores):
            background = _background_class(scores)
            description = "a box and class scores for each anchor"
            description += "" if background is None else f", with class {background} as the background"
            yield BoxLayout(
                description, [boxes, name], partial(_split_dense, boxes, name, axis, background), needs_nms=True
            )


def _background_class(scores: NDArray[Any]) -> int | None:
    """Returns the class that wins at most anchors, if the scores come from a softmax."""
    winners = np.bincount(scores.argmax(2).ravel())
    has_softmax = np.allclose(scores.sum(2), 1, atol=1e-2)
    return int(winners.argmax()) if has_softmax and 2 * winners.max() > winners.sum() else None


def _split_dense(boxes: str, name: str, axis: int, background: int | None, outputs: Arrays) -> Iterator[ImageBoxes]:
    for places, scores in zip(outputs[boxes], np.moveaxis(outputs[name], axis, 2), strict=True):
        yield ImageBoxes(places, np.where(np.arange(scores.shape[1]) == background, 0, scores))


def _yolo_layouts(hints: TaskHints) -> Iterator[BoxLayout]:
    """Suggests YOLO's layout. There are more anchors than channels, so the shorter axis is tried first."""
    for name, array in hints.outputs.items():
        if array.ndim != 3 or not array.size:
            continue
        for axis in sorted((1, 2), key=array.shape.__getitem__):
            rows = np.moveaxis(array, axis, 2)
            places, scores = rows[..., :4], rows[..., 4:]
            if not scores.size or not hints.holds_probabilities(name, scores):
                continue
            # Where every channel is a probability, as for CTC, nothing marks the first four as a box.
            if is_within_one(places) and not hints.told:
                continue
            has_objectness = _has_objectness(scores, len(hints.about.classes))
            description = f"a box{', objectness' if has_objectness else ''} and class scores for each anchor"
            yield BoxLayout(description, [name], partial(_split_yolo, name, axis, has_objectness), needs_nms=True)


def _has_objectness(scores: NDArray[Any], named_classes: int) -> bool:
    """Returns whether the first score says that there is an object, and is not a class."""
    count = scores.shape[2]
    if count == 1 or count == named_classes:
        return False
    # Classes that are scored only given an object are not near zero on the background.
    first, others = np.median(scores[..., 0]), np.median(scores[..., 1:].max(2))
    return bool(others > max(0.05, 20 * first) or (count == named_classes + 1 and others > first))


def _split_yolo(name: str, axis: int, has_objectness: bool, outputs: Arrays) -> Iterator[ImageBoxes]:
    for rows in np.moveaxis(outputs[name], axis, 2):
        yield ImageBoxes(rows[:, :4], rows[:, 5:] * rows[:, 4:5] if has_objectness else rows[:, 4:])


def _is_whole(values: NDArray[Any]) -> bool:
    return bool((values == np.round(values)).all())
