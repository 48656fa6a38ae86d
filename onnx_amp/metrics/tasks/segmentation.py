"""Judges a segmentation by the overlap of each class's pixels.

Rounding may change a pixel whose scores were tied, and may move an outline by a pixel. It changes no other.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnx_amp.metrics.distance import compared
from onnx_amp.metrics.meters import WorstItems
from onnx_amp.metrics.moments import Floats
from onnx_amp.metrics.parts import PART_SLACK
from onnx_amp.metrics.result import Figure, ShownSample
from onnx_amp.metrics.tasks.decoding import DecodingTask, is_comparable
from onnx_amp.metrics.tasks.examples import data_uri, with_picture
from onnx_amp.metrics.tasks.masks import (
    MOST_CLASSES,
    LabelMap,
    MaskEncoding,
    MaskLayout,
    commonest_label,
    find_mask_layout,
    is_plain_mask,
    shifted_copies,
)
from onnx_amp.metrics.tasks.miou import MeanIou
from onnx_amp.metrics.tasks.reading import Reading, TaskHints, item_names
from onnx_amp.metrics.tasks.soundness import ScoreDrift
from onnx_amp.options.choices import TaskName
from onnx_amp.runtimes.runner import Arrays
from onnx_amp.samples.sample import Sample
from onnx_amp.text import counted, percent

Pixels = NDArray[np.bool_]

_SMALL_CLASS = 400  # A class counts as having at least this many pixels, since rounding may move a few on any outline.
_OUTLINE_SLACK = 3.0  # A class's clear IoU may fall by this many times the drift budget.
_LEAST_PROBABILITY = 1e-7
_TRIALS = 16
_CLASSES_LISTED = 4
_MASK_COLOUR, _CHANGE_COLOUR = (42, 111, 219, 90), (255, 0, 40, 255)


def read(hints: TaskHints) -> Reading | None:
    if (layout := find_mask_layout(hints)) is None:
        return None
    labels = layout.labels(layout.values(hints.outputs[layout.output]))
    # Logits and labels meet their elementwise limits when all is well, so a guess about them would only add risk.
    may_replace = bool(hints.told) or layout.encoding is MaskEncoding.PROBABILITIES
    return Reading(
        TaskName.SEGMENTATION,
        [layout.output],
        layout.description,
        hints,
        has_findings=bool(labels.min() != labels.max()),
        make=partial(Segmentation, layout=layout),
        may_replace=may_replace,
        survey=partial(_if_plain_masks, layout) if may_replace and not hints.told else None,
    )


def _if_plain_masks(layout: MaskLayout, reading: Reading, runs: Iterable[TaskHints]) -> Reading:
    """Returns a reading that replaces the elementwise limits only if every sample gives a plain mask."""
    return replace(reading, may_replace=all(is_plain_mask(layout, hints) for hints in runs))


class Segmentation(DecodingTask):
    def __init__(self, reading: Reading, layout: MaskLayout) -> None:
        super().__init__(reading)
        self._layout = layout
        self._union, self._changed, self._clear = np.zeros((3, MOST_CLASSES), np.int64)
        """Counts the pixels that either model gives each class. `_changed` counts those that only one does, and
        `_clear` those of the latter that were no tie.
        """
        self._worst = {name: WorstItems(higher_is_better=True) for name in ("iou", "clear-iou")}
        self._worst_stray, self._stray_words = WorstItems(), ""
        self._score_drift = ScoreDrift(
            reading.hints, _SMALL_CLASS if layout.encoding is MaskEncoding.PROBABILITIES else None
        )
        self._against_truth = MeanIou()
        self._images = 0

    def _add(self, sample: Sample, reference: Arrays, candidate: Arrays, drift: float) -> None:
        layout = self._layout
        reference_values, candidate_values = (layout.values(side[layout.output]) for side in (reference, candidate))
        reference_labels, candidate_labels = layout.labels(reference_values), layout.labels(candidate_values)
        names = item_names(sample, len(reference_labels))
        if layout.encoding is MaskEncoding.LABELS:
            is_clear = self._clear_by_trials(reference, reference_labels, candidate_labels, drift)
        else:
            self._score_drift.add(reference_values[: len(names)], candidate_values[: len(names)])
            images = zip(reference_values, candidate_values, strict=True)
            is_clear = np.stack([_clear_by_scores(layout, *image, drift) for image in images])
        for row, name in enumerate(names):
            badness = self._add_image(name, reference_labels[row], candidate_labels[row], is_clear[row])
            self._offer_example(
                badness, partial(_example, sample, row, name, reference_labels[row], candidate_labels[row])
            )
            if row < len(sample.truths) and isinstance(sample.truths[row], np.ndarray):
                self._against_truth.add(sample.truths[row], reference_labels[row], candidate_labels[row])

    def limits(self, drift: float) -> Mapping[str, float]:
        return {
            "clear-iou": max(1 - _OUTLINE_SLACK * drift, 0),
            "stray-pixels": drift,
            **self._score_drift.limits(drift),
        }

    def _figures(self) -> dict[str, Figure]:
        if not self._images:
            return {}
        metrics = {
            "iou": self._iou_figure("iou", self._changed, self._union),
            "clear-iou": self._iou_figure("clear-iou", self._clear, np.maximum(self._union, _SMALL_CLASS)),
            "stray-pixels": self._worst_stray.figure(
                lambda share: f"{percent(share)} ({self._stray_words})" if share else "none"
            ),
            **self._score_drift.figures(),
        }
        if len(self._against_truth) == self._images:
            metrics["miou"] = self._against_truth.figure()
        return metrics

    def _add_image(self, name: str, reference: LabelMap, candidate: LabelMap, is_clear: Pixels) -> float:
        """Counts one image, and returns a figure that ranks it among the worst."""
        is_changed = reference != candidate
        changed = _count_by_class(reference, candidate, is_changed)
        clear = _count_by_class(reference, candidate, is_clear)
        union = np.bincount(reference[~is_changed], minlength=MOST_CLASSES) + changed
        sizes = np.maximum(union, _SMALL_CLASS)
        self._images += 1
        self._union += union
        self._changed += changed
        self._clear += clear
        self._worst["iou"].add([name], [1 - (changed / union.clip(1)).max()])
        self._worst["clear-iou"].add([name], [1 - (clear / sizes).max()])

        strays = self._add_strays(name, reference, candidate, is_clear, sizes) if is_clear.any() else 0.0
        return strays + float((changed / sizes).max())

    def _add_strays(
        self, name: str, reference: LabelMap, candidate: LabelMap, is_clear: Pixels, sizes: NDArray[np.int64]
    ) -> float:
        """Returns the worst class's share of changed pixels that neither a tie nor an outline explains."""
        is_stray = is_clear & ~_is_on_outline(reference, candidate)
        strays = _count_by_class(reference, candidate, is_stray)
        in_patches = _count_by_class(reference, candidate, _in_patches(is_stray))
        # A solid patch is an object or a word, which the rest of its class must not outweigh.
        shares = np.maximum(strays / sizes, in_patches / _SMALL_CLASS)
        label = int((shares + strays / sizes).argmax())  # Of a patch's two classes, the smaller is named.
        share = min(float(shares.max()), 1.0)
        if share > self._worst_stray.value:
            self._stray_words = f"{counted(int(strays[label]), 'pixel')} of {self._class_name(label)}"
            self._worst_stray.add([name], [share])
        return share

    def _clear_by_trials(
        self, reference: Arrays, reference_labels: LabelMap, candidate_labels: LabelMap, drift: float
    ) -> Pixels:
        """Marks the changed pixels that were no ties.

        A label does not show how close it was, so it counts as a tie if the FP32 graph changes it too under noise.
        """
        layout = self._layout
        is_clear: Pixels = reference_labels != candidate_labels
        if not is_clear.any():
            return is_clear
        for trial in islice(self._trials(reference, drift), _TRIALS):
            if is_comparable(layout.output, reference, trial):
                is_clear &= layout.labels(layout.values(trial[layout.output])) != candidate_labels
            if not is_clear.any():
                break
        return is_clear

    def _iou_figure(self, metric: str, errors: NDArray[np.int64], sizes: NDArray[np.int64]) -> Figure:
        """Returns the IoU of the worst class, with a text that may list the next worst."""
        ious = {label: float(1 - errors[label] / sizes[label]) for label in np.flatnonzero(self._union).tolist()}
        listed = sorted(ious, key=ious.__getitem__)[: _CLASSES_LISTED if metric == "iou" else 1]
        text = ", ".join(f"{self._class_name(label)} {percent(ious[label])}" for label in listed)
        if metric == "iou" and len(ious) > len(listed):
            text += f", and {len(ious) - len(listed)} no worse"
        return Figure(value=ious[listed[0]], text=text, worst=self._worst[metric].first if errors.any() else None)

    def _class_name(self, label: int) -> str:
        if self._layout.class_axis is None and self._layout.encoding is not MaskEncoding.LABELS:
            return "the mask" if label else "the background"
        return self._hints.class_name(label)


def _count_by_class(reference: LabelMap, candidate: LabelMap, is_changed: Pixels) -> NDArray[np.int64]:
    """Counts the changed pixels by class. Each counts for the class that lost it and for the class that gained it."""
    return np.bincount(np.concatenate([reference[is_changed], candidate[is_changed]]), minlength=MOST_CLASSES)


def _is_on_outline(reference: LabelMap, candidate: LabelMap) -> Pixels:
    """Marks the pixels beside which each model has the other's label. A thin line that vanishes has no such pixel."""
    is_beside_in_reference = np.any([moved == candidate for moved in shifted_copies(reference)], axis=0)
    is_beside_in_candidate = np.any([moved == reference for moved in shifted_copies(candidate)], axis=0)
    return np.asarray(is_beside_in_reference & is_beside_in_candidate)


def _in_patches(pixels: Pixels) -> Pixels:
    """Marks those of the pixels that lie in a solid square of three by three."""
    centres = np.all(shifted_copies(pixels), axis=0)
    return np.asarray(np.any(shifted_copies(centres), axis=0))


def _clear_by_scores(layout: MaskLayout, reference: NDArray[Any], candidate: NDArray[Any], drift: float) -> Pixels:
    """Marks one image's changed pixels at which the gap between the two classes moved more than rounding moves it."""
    labels = layout.labels(reference), layout.labels(candidate)
    is_changed: Pixels = labels[0] != labels[1]
    if not is_changed.any():
        return is_changed
    reference_logits = _logits(layout, reference)
    moves = _logits(layout, candidate[is_changed]) - reference_logits[is_changed]
    real = compared(reference_logits, reference_logits).reference  # A mask of -1e9 is no scale.
    if layout.class_axis is None:
        gap_moves, spread = moves[:, 0], float(real.std())
    else:
        pixels = np.arange(len(moves))
        gap_moves = moves[pixels, labels[1][is_changed]] - moves[pixels, labels[0][is_changed]]
        spread = float((real - real.mean(-1, keepdims=True)).std())
    is_clear = is_changed.copy()
    is_clear[is_changed] = ~(np.abs(gap_moves) <= PART_SLACK * drift * spread)  # NaN is no tie.
    return is_clear


def _logits(layout: MaskLayout, values: NDArray[Any]) -> Floats:
    values = values.astype(np.float32, copy=False)
    if layout.encoding is MaskEncoding.LOGITS:
        return values
    logits = np.log(values.clip(_LEAST_PROBABILITY))
    return np.asarray(logits if layout.class_axis else logits - np.log((1 - values).clip(_LEAST_PROBABILITY)))


def _example(sample: Sample, row: int, name: str, reference: LabelMap, candidate: LabelMap) -> ShownSample:
    is_changed = reference != candidate
    caption = f"{counted(int(is_changed.sum()), 'pixel')} of {is_changed.size:,} changed class"
    for _ in range(max(reference.shape) // 300):  # Single pixels on an outline would not be seen.
        is_changed = np.any(shifted_copies(is_changed), axis=0)
    overlay = np.zeros((*reference.shape, 4), np.uint8)
    overlay[reference != commonest_label(reference)] = _MASK_COLOUR
    overlay[is_changed] = _CHANGE_COLOUR
    example = with_picture(sample, row, name, caption)
    example.overlay, example.aspect = data_uri(overlay, "png"), reference.shape[1] / reference.shape[0]
    return example
