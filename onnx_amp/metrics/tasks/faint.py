"""Judges a detector's faint boxes, since a few samples show few of its classes with confidence."""

from collections import defaultdict
from collections.abc import Callable

import numpy as np

from onnx_amp.metrics.meters import WorstItems
from onnx_amp.metrics.result import Figure
from onnx_amp.metrics.tasks.boxes import CONFIDENT, Boxes, find_counterparts
from onnx_amp.text import counted, number

_FAINT = 0.02
_FADED = 3.0  # A score that falls by this factor is gone.
_BOXES_AN_IMAGE = 20
_FEWEST_BOXES, _FEWEST_IMAGES = 20, 3  # One faint box, or one image, proves little.


class FaintBoxes:
    def __init__(self, class_name: Callable[[int], str], *, scores_every_class: bool) -> None:
        """`scores_every_class` is false where a box has only its best class, so that a tie can remove a class."""
        self._class_name, self._scores_every_class = class_name, scores_every_class
        self._boxes = self._changed = 0
        self._worst = WorstItems()
        self._peak_changes: dict[int, list[float]] = defaultdict(list)

    def add(self, name: str, proposals: tuple[Boxes, Boxes], found: tuple[Boxes, Boxes], least_size: float) -> None:
        """Counts one image. Each pair holds the reference's boxes, and then the candidate's."""
        changed = 0
        for boxes, among in zip(found, reversed(proposals), strict=True):
            least = max(_FAINT, _FADED * among.floor)
            faint = boxes[(boxes.scores >= least) & (boxes.scores < CONFIDENT)][:_BOXES_AN_IMAGE]
            changed += int((~find_counterparts(faint, among, faint.scores / _FADED, least_size).is_found).sum())
            self._boxes += len(faint)
        self._changed += changed
        self._worst.add([name], [changed])

        floor = max(boxes.floor for boxes in proposals)
        reference_peaks, candidate_peaks = (boxes.peaks for boxes in proposals)
        for label in reference_peaks.keys() | candidate_peaks.keys():
            low, high = sorted(max(peaks.get(label, 0), floor) for peaks in (reference_peaks, candidate_peaks))
            if high >= _FADED * floor:  # Nearer the floor, a fall would not show.
                self._peak_changes[label].append(float(np.log(high / low)))

    def boxes_figure(self) -> Figure:
        return Figure(
            value=self._changed / max(self._boxes, _FEWEST_BOXES),
            text=f"{self._changed:,} of both models' {self._boxes:,} lost or gained",
            worst=self._worst.first if self._changed else None,
        )

    def classes_figure(self) -> Figure:
        """Returns how far the worst class's best score in an image usually moves, as the log of a ratio."""
        medians = {
            label: float(np.median(each)) for label, each in self._peak_changes.items() if self._is_telling(each)
        }
        if not medians:
            return Figure(value=0.0, text=f"no class shows in {_FEWEST_IMAGES} images")
        label, value = max(medians.items(), key=lambda entry: entry[1])
        worst = f"{self._class_name(label)}, the worst of {counted(len(medians), 'class')}"
        return Figure(value=value, text=f"{number(value)} for {worst}")

    def _is_telling(self, changes: list[float]) -> bool:
        """Returns whether a class shows in enough images, or faded in each one where no tie can explain that."""
        return len(changes) >= _FEWEST_IMAGES or (self._scores_every_class and min(changes) >= np.log(_FADED))
