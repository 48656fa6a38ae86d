"""Judges a detector by its boxes.

Each confident box of one model is looked for among all that the other proposes, before this package applies any
threshold or NMS. So a score that crosses the threshold, or a near tie between two overlapping boxes, loses nothing.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from onnx_amp.metrics.distance import compared
from onnx_amp.metrics.labelled import bootstrap_figure
from onnx_amp.metrics.meters import WorstItems
from onnx_amp.metrics.result import Figure, ShownBox, ShownSample
from onnx_amp.metrics.task import FLIP_DIVISOR
from onnx_amp.metrics.tasks.box_layouts import BoxLayout, find_box_layout, image_size
from onnx_amp.metrics.tasks.boxes import Boxes, BoxMatches, best_detections, find_counterparts
from onnx_amp.metrics.tasks.coco import in_model_classes, mean_average_precision
from onnx_amp.metrics.tasks.decoding import DecodingTask
from onnx_amp.metrics.tasks.examples import with_picture
from onnx_amp.metrics.tasks.faint import FaintBoxes
from onnx_amp.metrics.tasks.reading import Reading, TaskHints, item_names
from onnx_amp.metrics.tasks.soundness import ScaleChange
from onnx_amp.options.choices import TaskName
from onnx_amp.runtimes.runner import Arrays
from onnx_amp.samples.annotations import TrueBoxes
from onnx_amp.samples.sample import Sample
from onnx_amp.text import counted, number, percent

# A box counts as at least this share of the image, since a coordinate's rounding does not shrink with the box.
_SMALLEST_SIZE = 0.1
_SCORE_GAP, _MOVED, _ON_THE_CUT = 15.0, 10.0, 3.0  # Each is a multiple of the drift budget.
_WIDEST_GAP, _FURTHEST_MOVE = 0.2, 0.25
_SURE = 0.8
_TRACE = 10.0  # A class whose best score is this many times lower has vanished from the image.
_TRIMMED = 0.1
_BOXES_DRAWN = 20


def read(hints: TaskHints) -> Reading | None:
    if (layout := find_box_layout(hints)) is None:
        return None
    proposals = layout.proposals(hints.sample, hints.outputs)
    has_findings = not layout.is_ambiguous and any(len(boxes.confident) for boxes in proposals)
    return Reading(
        TaskName.DETECTION, layout.outputs, layout.description, hints, has_findings, partial(Detection, layout=layout)
    )


@dataclass
class _BoxChanges:
    """Records what became of one model's confident boxes in one image."""

    matches: BoxMatches
    is_missing: NDArray[np.bool_]
    is_moved: NDArray[np.bool_]
    """Marks the boxes whose place or score has moved."""
    is_clear: NDArray[np.bool_]
    """Marks the boxes whose loss no rounding would explain: the model was sure of the box, or the other model sees
    nothing of its class.
    """

    @property
    def any(self) -> bool:
        return bool(self.is_missing.any() or self.is_moved.any())


def _find_changes(boxes: Boxes, among: Boxes, *, least_size: float, drift: float) -> _BoxChanges:
    """Looks for each of `boxes` among the other model's, and marks those that are missing or have moved."""
    gap = min(_SCORE_GAP * drift, _WIDEST_GAP)
    matches = find_counterparts(boxes, among, np.minimum(boxes.scores / 2, boxes.scores - gap), least_size)
    is_above_the_cut = boxes.scores > among.floor + min(_ON_THE_CUT * drift, _WIDEST_GAP)
    peaks = among.peaks
    is_traceless = np.array([peaks.get(label, 0) for label in boxes.classes.tolist()]) < boxes.scores / _TRACE
    return _BoxChanges(
        matches,
        is_missing=is_above_the_cut & ~matches.is_found,
        is_moved=(matches.shifts > min(_MOVED * drift, _FURTHEST_MOVE)) | (matches.score_changes > gap),
        is_clear=(boxes.scores >= _SURE) | is_traceless,
    )


class Detection(DecodingTask):
    needs_same_shapes = False  # A list of boxes may change its length, so only decoding shows whether it can be read.

    def __init__(self, reading: Reading, layout: BoxLayout) -> None:
        super().__init__(reading)
        self._layout = layout
        self._boxes = Counter[int]()
        """Counts the reference's confident boxes, by class."""
        self._missing = {"lost": Counter[int](), "gained": Counter[int]()}
        self._moved = self._clear_changes = 0
        self._shifts: list[float] = []
        self._score_changes: list[float] = []
        self._worst = {name: WorstItems() for name in ("lost", "gained", "clear", "shift", "score")}
        scores = next(layout.split(reading.hints.outputs)).scores
        self._scored_classes = int(scores.shape[1]) if scores.ndim == 2 else None
        self._faint = FaintBoxes(reading.hints.class_name, scores_every_class=bool(self._scored_classes))
        self._scale = ScaleChange()
        self._detections: list[tuple[Boxes, Boxes]] = []
        self._truths: list[TrueBoxes] = []

    def _add(self, sample: Sample, reference: Arrays, candidate: Arrays, drift: float) -> None:
        try:
            sides = [self._layout.proposals(sample, outputs) for outputs in (reference, candidate)]
            images = list(zip(*sides, strict=True))
        except (KeyError, ValueError, IndexError):  # An output is missing, or has another shape.
            self.replaces_limits = False  # Otherwise nothing would judge this sample.
            return
        if (logits := self._layout.logits) and np.shape(reference[logits]) == np.shape(candidate[logits]):
            both = compared(reference[logits], candidate[logits])
            self._scale.add(both.reference, both.candidate)
        for row, name in enumerate(item_names(sample, len(images))):
            reference_boxes, candidate_boxes = images[row]
            reference_found, candidate_found = (
                best_detections(boxes, suppress=self._layout.needs_nms) for boxes in (reference_boxes, candidate_boxes)
            )
            least_size = _SMALLEST_SIZE * max(image_size(sample, row))
            changes = partial(_find_changes, least_size=least_size, drift=drift)
            lost = changes(reference_found.confident, candidate_boxes)
            gained = changes(candidate_found.confident, reference_boxes)
            if lost.any or gained.any:
                _excuse_ties(lost, gained, changes, self._boxes_in_trials(sample, row, reference, drift))
            self._count(name, lost, gained)
            self._faint.add(name, (reference_boxes, candidate_boxes), (reference_found, candidate_found), least_size)
            self._detections.append((reference_found, candidate_found))
            if sample.truths and isinstance(truth := sample.truths[row], TrueBoxes):
                self._truths.append(truth)
            if len(lost.matches.boxes) or len(gained.matches.boxes):
                self._offer_example(_badness(lost, gained), partial(self._example, sample, row, name, lost, gained))

    def limits(self, drift: float) -> Mapping[str, float]:
        return {
            "boxes-lost": drift,
            "boxes-gained": drift,
            "clear-boxes": drift / FLIP_DIVISOR,
            "boxes-moved": 2 * drift,
            "box-shift": drift,
            "score-change": drift,
            "faint-boxes": 5 * drift,
            "class-change": 15 * drift,
            **(self._scale.limits(drift) if self._layout.logits else {}),
        }

    def _figures(self) -> dict[str, Figure]:
        shift, score_change = _trimmed_mean(self._shifts), _trimmed_mean(self._score_changes)
        most_moved, matched = self._worst["shift"].first, len(self._shifts)
        largest_change = max(self._score_changes, default=0.0)
        return {
            "boxes-lost": self._missing_figure("lost"),
            "boxes-gained": self._missing_figure("gained"),
            "clear-boxes": Figure(
                value=self._clear_changes / max(self._boxes.total(), 1),
                text=f"{self._clear_changes:,} lost or gained",
                worst=self._worst["clear"].first if self._clear_changes else None,
            ),
            "boxes-moved": Figure(
                value=self._moved / max(matched, 1), text=f"{self._moved:,} of {matched:,}", worst=most_moved
            ),
            "box-shift": Figure(value=shift, text=f"{percent(shift)} of a box's size", worst=most_moved),
            "score-change": Figure(
                value=score_change,
                text=f"{number(score_change)} on average, max {number(largest_change)}",
                worst=self._worst["score"].first,
            ),
            "faint-boxes": self._faint.boxes_figure(),
            "class-change": self._faint.classes_figure(),
            **(self._scale.figures() if self._layout.logits else {}),
            **dict(self._average_precisions()),
        }

    def _boxes_in_trials(self, sample: Sample, row: int, reference: Arrays, drift: float) -> Iterator[Boxes]:
        """Yields other boxes that rounding may make the graph pick, if the graph itself picks them."""
        for trial in self._trials(reference, drift):
            yield self._layout.proposals(sample, {**reference, **trial})[row]

    def _count(self, name: str, lost: _BoxChanges, gained: _BoxChanges) -> None:
        self._boxes.update(lost.matches.boxes.classes.tolist())
        for how, changes in ("lost", lost), ("gained", gained):
            self._missing[how].update(changes.matches.boxes.classes[changes.is_missing].tolist())
            self._worst[how].add([name], [changes.is_missing.sum()])
        clear = sum(int((changes.is_missing & changes.is_clear).sum()) for changes in (lost, gained))
        self._clear_changes += clear
        self._worst["clear"].add([name], [clear])
        self._moved += int(max(lost.is_moved.sum(), gained.is_moved.sum()))
        is_found = lost.matches.is_found
        shifts, score_changes = lost.matches.shifts[is_found], lost.matches.score_changes[is_found]
        self._shifts += shifts.tolist()
        self._score_changes += score_changes.tolist()
        self._worst["shift"].add([name], [shifts.max(initial=0)])
        self._worst["score"].add([name], [score_changes.max(initial=0)])

    def _missing_figure(self, how: str) -> Figure:
        """Returns the share of boxes that are lost or gained.

        A rare class may not hide among the others, so one that misses two boxes and half of its own sets the figure.
        """
        missing, total = self._missing[how], self._boxes.total()
        value, text = missing.total() / max(total, 1), f"{missing.total():,} of {total:,}"
        if not missing:
            return Figure(value=value, text=text)
        shares = {label: min(count / max(self._boxes[label], 1), 1.0) for label, count in missing.items()}
        label = max(missing, key=lambda label: (missing[label] > 1, shares[label], missing[label]))
        if missing[label] > 1 and shares[label] >= 0.5:
            value = max(value, shares[label])
        text += f" ({self._hints.class_name(label)}: {missing[label]:,} of {self._boxes[label]:,})"
        return Figure(value=value, text=text, worst=self._worst[how].first)

    def _average_precisions(self) -> Iterator[tuple[str, Figure]]:
        reference, candidate = ([pair[side] for pair in self._detections] for side in (0, 1))
        if self._boxes:
            as_truth = [TrueBoxes(boxes.confident.corners, boxes.confident.classes.tolist()) for boxes in reference]
            agreement = mean_average_precision(as_truth, candidate)(np.ones(len(reference)))
            yield "map-vs-fp32", Figure.of(agreement, percent)
        if self._truths and len(self._truths) == len(reference):
            truths = in_model_classes(self._truths, self._hints.about.classes, self._class_count(reference))
            if any(truth.classes for truth in truths):
                first, second = (mean_average_precision(truths, side) for side in (reference, candidate))
                yield "map", bootstrap_figure(lambda weights: (first(weights), second(weights)), len(truths), "image")

    def _class_count(self, found: list[Boxes]) -> int:
        """Returns the number of classes. A list of boxes shows only that there are at least so many."""
        highest = max(int(boxes.classes.max(initial=0)) for boxes in found)
        return self._scored_classes or max(len(self._hints.about.classes), highest + 1)

    def _example(self, sample: Sample, row: int, name: str, lost: _BoxChanges, gained: _BoxChanges) -> ShownSample:
        largest_change = np.nan_to_num(lost.matches.score_changes).max(initial=0)
        caption = (
            f"{counted(len(lost.matches.boxes), 'box')}: {lost.is_missing.sum()} lost, {gained.is_missing.sum()} "
            f"gained, {lost.is_moved.sum()} moved; scores change by up to {largest_change:.3f}"
        )
        example = with_picture(sample, row, name, caption)
        size = np.tile(image_size(sample, row, padded=True), 2)
        for model, changes in ("reference", lost), ("candidate", gained):
            boxes = changes.matches.boxes
            changed_first = np.argsort(~(changes.is_missing | changes.is_moved), kind="stable")
            example.boxes += [
                ShownBox(
                    model=model,
                    corners=tuple(np.nan_to_num(boxes.corners[index] / size).clip(0, 1).round(4).tolist()),
                    label=self._hints.class_name(int(boxes.classes[index])),
                    score=round(float(boxes.scores[index]), 3),
                    is_unmatched=bool(changes.is_missing[index]),
                )
                for index in changed_first[:_BOXES_DRAWN]
            ]
        return example


def _excuse_ties(
    lost: _BoxChanges, gained: _BoxChanges, changes: "partial[_BoxChanges]", trials: Iterator[Boxes]
) -> None:
    """Excuses each box that a trial loses or gains too. It sat on the cut, or tied with one that overlaps it."""
    for tried in trials:
        of_reference, of_candidate = changes(lost.matches.boxes, tried), changes(gained.matches.boxes, tried)
        lost.is_missing &= of_reference.matches.is_found
        lost.is_moved &= of_reference.matches.is_found & ~of_reference.is_moved
        gained.is_missing &= ~of_candidate.matches.is_found
        gained.is_moved &= ~of_candidate.matches.is_found | of_candidate.is_moved
        if not (lost.any or gained.any):
            return


def _badness(lost: _BoxChanges, gained: _BoxChanges) -> float:
    """Returns a figure that ranks an image among the worst."""
    furthest = np.nan_to_num(lost.matches.shifts + lost.matches.score_changes).max(initial=0)
    return float(lost.is_missing.sum() + gained.is_missing.sum() + furthest)


def _trimmed_mean(values: list[float]) -> float:
    """Returns the mean without the largest few values.

    Those come from ties between overlapping boxes, or else are counted as moved or lost.
    """
    left_out = math.ceil(_TRIMMED * len(values)) if len(values) > 2 else 0
    return float(np.mean(sorted(values)[: len(values) - left_out])) if values else 0.0
