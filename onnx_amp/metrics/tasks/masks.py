"""Finds the output that holds a class for each pixel, and says how far that can be trusted."""

import re
from dataclasses import dataclass
from enum import Enum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnx_amp.metrics.tasks.reading import TaskHints, is_within_one
from onnx_amp.samples.feeds import images_in

LabelMap = NDArray[np.int64]

MOST_CLASSES = 1024
_MASK_NAME = re.compile(r"seg|mask|logit|label", re.IGNORECASE)
_SHADE = 0.1  # A probability further than this from 0 and from 1 is neither in nor out.
_MOST_SHADED = 0.02  # Shaded areas may take this share of the pixels that are not background.
_SAME_PICTURE = 0.9  # A map that correlates this well with the input repeats it.


class MaskEncoding(Enum):
    LABELS = "label"
    PROBABILITIES = "probability"
    LOGITS = "logit"


_CUTS = {MaskEncoding.LABELS: "", MaskEncoding.PROBABILITIES: ", cut at 0.5", MaskEncoding.LOGITS: ", cut at 0"}


@dataclass(frozen=True)
class MaskLayout:
    output: str
    encoding: MaskEncoding
    class_axis: int | None = None
    """Gives the axis of the classes, or None where a pixel has one value."""

    @property
    def description(self) -> str:
        if self.class_axis is not None:
            return f"a {self.encoding.value} for each pixel and class, with the classes on axis {self.class_axis}"
        return f"a {self.encoding.value} for each pixel{_CUTS[self.encoding]}"

    def values(self, output: NDArray[Any]) -> NDArray[Any]:
        """Returns the output with the axes [item, row, column, class]."""
        if self.class_axis is not None:
            return np.moveaxis(output, self.class_axis, 3)
        if output.ndim == 3:
            return output[..., None]
        return np.moveaxis(output, 1, 3) if output.ndim == 4 and output.shape[1] == 1 else output

    def labels(self, values: NDArray[Any]) -> LabelMap:
        """Returns each pixel's class, from what `values` returns."""
        if self.class_axis is not None:
            return np.asarray(values.argmax(-1))
        if self.encoding is MaskEncoding.LABELS:
            # A label out of range must still differ from all those in range.
            labels = np.nan_to_num(values[..., 0]).astype(np.int64)
            return np.where((labels >= 0) & (labels < MOST_CLASSES), labels, MOST_CLASSES - 1)
        return (values[..., 0] > (0.5 if self.encoding is MaskEncoding.PROBABILITIES else 0)).astype(np.int64)


def find_mask_layout(hints: TaskHints) -> MaskLayout | None:
    """Returns the layout of the output that holds the masks.

    An output that looks like a mask comes before one whose shape only fits.
    """
    fitting = [layout for name in hints.outputs if (layout := _layout_of(name, hints))]
    likely = [layout for layout in fitting if _is_likely(layout, hints)]
    return next(iter(likely or (fitting if hints.told else [])), None)


def is_plain_mask(layout: MaskLayout, hints: TaskHints) -> bool:
    """Returns whether the probabilities say nothing but in or out, with shades only along the outlines.

    A matte, a depth map or a heat map has whole areas of shades, and a cleaned scan repeats its input.
    """
    output = hints.outputs[layout.output]
    if not output.size:
        return True
    values = layout.values(output)
    certainty = values.max(-1) if layout.class_axis else np.maximum(values, 1 - values)[..., 0]
    is_shade = certainty < 1 - _SHADE
    in_shaded_area = np.all(shifted_copies(is_shade), axis=0)
    for labels, shades, areas in zip(layout.labels(values), is_shade, in_shaded_area, strict=True):
        is_marked = shades | (labels != commonest_label(labels))
        if areas.sum() > _MOST_SHADED * is_marked.sum():
            return False
    return not repeats_input(values[..., -1], hints)


def shifted_copies(pixels: NDArray[Any]) -> list[NDArray[Any]]:
    """Returns nine copies of the picture, shifted by at most one pixel along each of its last two axes."""
    padded = np.pad(pixels, [(0, 0)] * (pixels.ndim - 2) + [(1, 1)] * 2, mode="edge")
    rows, columns = pixels.shape[-2:]
    return [padded[..., top : top + rows, left : left + columns] for top, left in np.ndindex(3, 3)]


def commonest_label(labels: LabelMap) -> int:
    return int(np.bincount(labels.ravel()).argmax())


def _layout_of(name: str, hints: TaskHints) -> MaskLayout | None:
    output = hints.outputs[name]
    if output.ndim not in (3, 4) or not output.size:
        return None
    if output.ndim == 3 or 1 in (output.shape[1], output.shape[3]):
        if output.dtype.kind != "f" or (_is_decided(name, hints) and np.array_equal(output, output.round())):
            is_in_range = output.min() >= 0 and output.max() < MOST_CLASSES - 1
            return MaskLayout(name, MaskEncoding.LABELS) if is_in_range else None
        return MaskLayout(
            name, MaskEncoding.PROBABILITIES if hints.holds_probabilities(name, output) else MaskEncoding.LOGITS
        )
    if output.dtype.kind != "f":
        return None
    summing = [axis for axis in (1, 3) if is_within_one(output) and np.allclose(output[:1].sum(axis), 1, atol=1e-3)]
    axis = summing[0] if summing else _class_axis(output, hints)
    # Sigmoids make a mask of each channel, and the largest of them would hide the others.
    if output.shape[axis] >= MOST_CLASSES or (not summing and hints.holds_probabilities(name, output)):
        return None
    return MaskLayout(name, MaskEncoding.PROBABILITIES if summing else MaskEncoding.LOGITS, axis)


def _class_axis(output: NDArray[Any], hints: TaskHints) -> int:
    is_first, is_last = (has_input_aspect(size, hints) for size in (output.shape[2:], output.shape[1:3]))
    return 3 if is_last and not is_first else 1


def _is_decided(name: str, hints: TaskHints) -> bool:
    """Returns whether an ArgMax or a threshold decides the output. A picture that is cast to bytes is only rounded."""
    selected = hints.tail.selection.outputs.get(name) if hints.tail else None
    return selected is not None and not selected.is_rounded and not selected.pickers


def _is_likely(layout: MaskLayout, hints: TaskHints) -> bool:
    """Returns whether more than its shape suggests a mask. Features, depth maps and pictures have that shape too."""
    values, images = layout.values(hints.outputs[layout.output]), images_in(hints.sample.feeds)
    if images is None or len(values) != len(images) or not has_input_aspect(values.shape[1:3], hints):
        return False
    if _MASK_NAME.search(layout.output) or any(isinstance(truth, np.ndarray) for truth in hints.sample.truths):
        return True
    if layout.encoding is MaskEncoding.PROBABILITIES:
        is_mostly_certain = np.mean((values < _SHADE) | (values > 1 - _SHADE)) > 0.75
        return layout.class_axis is not None or bool(is_mostly_certain)
    return layout.encoding is MaskEncoding.LABELS and _is_decided(layout.output, hints)


def has_input_aspect(size: tuple[int, ...], hints: TaskHints) -> bool:
    """Returns whether this height and width have about the proportions of the input image."""
    images = images_in(hints.sample.feeds)
    if images is None or min(size) < 2:
        return False
    return bool(np.isclose(size[0] / size[1], images.shape[1] / images.shape[2], rtol=0.1))


def repeats_input(maps: NDArray[Any], hints: TaskHints) -> bool:
    """Returns whether any of the maps looks like the image that it was made from."""
    images = images_in(hints.sample.feeds)
    if images is None or len(images) != len(maps):
        return False
    pictures = resize_nearest(images.mean(-1), maps.shape[1:])
    pairs = [(one.ravel(), other.ravel()) for one, other in zip(pictures, maps, strict=True)]
    return any(one.std() and other.std() and abs(np.corrcoef(one, other)[0, 1]) > _SAME_PICTURE for one, other in pairs)


def resize_nearest(pixels: NDArray[Any], size: tuple[int, ...]) -> NDArray[Any]:
    """Resizes the last two axes, by the nearest pixel's centre."""
    rows, columns = (
        ((np.arange(new) + 0.5) * old / new).astype(int) for new, old in zip(size, pixels.shape[-2:], strict=True)
    )
    return pixels[..., rows, :][..., columns]
