"""Finds the boxes or masks that come with a folder of images: COCO JSON, YOLO text files, or PNG masks."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from onnx_amp.exporters.preprocess import Placement

PixelSize = tuple[int, int]
"""A size is a width and a height."""


@dataclass(frozen=True)
class TrueBoxes:
    corners: NDArray[np.float64]
    """Each row has a box's left, top, right and bottom."""
    classes: Sequence[int]
    """The classes are numbered as in the file."""
    crowds: Sequence[bool] = ()
    categories: Mapping[int, str] = field(default_factory=dict)
    """This gives the name for each number in the whole data set, if the file says."""

    def placed(self, placement: Placement) -> "TrueBoxes":
        scale, offset = np.tile(placement[:2], 2), np.tile(placement[2:], 2)
        return replace(self, corners=self.corners * scale + offset)


class Annotation(NamedTuple):
    place: Callable[[PixelSize, Placement, PixelSize], Any]
    """This gives the truth, from the image's size, its placement and the size of the model's input."""
    identity: Callable[[], str]


class Annotations(NamedTuple):
    kind: str
    by_image: dict[Path, Annotation]
    files: set[Path]
    """The annotations come from these files."""
    notes: Sequence[str] = ()
