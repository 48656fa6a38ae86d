"""The true boxes or masks that come with a folder of images, whichever format they were read from."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from onnx_amp.exporters.preprocess import Placement

PixelSize = tuple[int, int]
"""A width and a height, in that order."""


@dataclass(frozen=True)
class TrueBoxes:
    """The labelled objects of one image."""

    corners: NDArray[np.float64]
    """Each row has a box's left, top, right and bottom."""
    classes: Sequence[int]
    """The classes are numbered as in the file."""
    crowds: Sequence[bool] = ()
    """Whether each box holds a crowd of objects. Only COCO's format says."""
    categories: Mapping[int, str] = field(default_factory=dict)
    """The name of each class in the whole data set, by its number, if the file gives names."""

    def placed(self, placement: Placement) -> "TrueBoxes":
        """Returns the boxes scaled and moved as their image is."""
        scale, offset = np.tile(placement[:2], 2), np.tile(placement[2:], 2)
        return replace(self, corners=self.corners * scale + offset)


class Annotation(NamedTuple):
    """One image's boxes or mask, which are read only when they are needed."""

    place: Callable[[PixelSize, Placement, PixelSize], Any]
    """Returns them as they lie in the model's input, given the image's size, its placement and the input's size."""
    identity: Callable[[], str]
    """Returns a text that changes whenever the annotation does."""


class Annotations(NamedTuple):
    kind: str
    """What messages call them: "boxes" or "masks"."""
    by_image: dict[Path, Annotation]
    files: set[Path]
    """The files that the annotations come from."""
    notes: Sequence[str] = ()
