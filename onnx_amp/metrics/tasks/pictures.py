"""Judges a model that gives pictures, such as an upscaler, by how far they are from FP32's in levels of 8 bits."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnx_amp.metrics.distance import squares
from onnx_amp.metrics.meters import WorstItems
from onnx_amp.metrics.parts import PART_SLACK
from onnx_amp.metrics.result import Figure, Panel, ShownSample
from onnx_amp.metrics.tasks.decoding import DecodingTask, both_tensors
from onnx_amp.metrics.tasks.examples import PICTURE_SIDE, data_uri
from onnx_amp.metrics.tasks.masks import has_input_aspect, repeats_input
from onnx_amp.metrics.tasks.reading import Reading, TaskHints, item_names
from onnx_amp.options.choices import TaskName
from onnx_amp.runtimes.runner import Arrays
from onnx_amp.samples.feeds import channel_axis
from onnx_amp.samples.sample import Sample
from onnx_amp.text import counted, decibels, number

_WHITE = 255
_RANGES = (0.0, 1.0), (-1.0, 1.0), (0.0, 255.0)
_OVERSHOOT = 0.25  # Before it is clipped, a picture may pass either end by this share of white.
_DARKEST = 1 / 8  # If nothing reaches this share of white, the values are on some other scale.
_PATCH = 8
_FAINTEST_WHITE = 16  # A difference is brightened only so far, or plain rounding would look like damage.
# Each of these is the RMS error that is allowed, as a share of white, in multiples of the drift budget.
_OF_ALL, _OF_AN_IMAGE, _OF_A_PATCH = 0.25, 0.5, 2.0


def read(hints: TaskHints) -> Reading | None:
    found = {name: frames for name, output in hints.outputs.items() if (frames := _frames(output)) is not None}
    if not hints.told:
        found = {name: frames for name, frames in found.items() if _looks_like_the_input(name, frames, hints)}
    if not found:
        return None
    output = max(reversed(found), key=lambda name: found[name].size)
    # Only the user knows that the pictures are to be looked at, and not measured.
    return Reading(TaskName.IMAGE_TO_IMAGE, [output], "", hints, may_replace=bool(hints.told), survey=_with_range)


def _looks_like_the_input(name: str, frames: NDArray[Any], hints: TaskHints) -> bool:
    is_in_colour = hints.outputs[name].ndim == 4 and frames.shape[3] == 3
    return is_in_colour and has_input_aspect(frames.shape[1:3], hints) and repeats_input(frames.mean(3), hints)


def _frames(output: NDArray[Any]) -> NDArray[Any] | None:
    """Returns pictures, or the frames of videos, with the axes [picture, row, column, channel]."""
    if output.ndim == 5:
        output = output.swapaxes(1, 2) if channel_axis(output[0]) is None else output
        output = output.reshape(math.prod(output.shape[:2]), *output.shape[2:])
    elif output.ndim == 3:
        output = output[None] if 3 in (output.shape[0], output.shape[2]) else output[:, None]
    is_picture = output.size and (output.dtype.kind == "f" or output.dtype == np.uint8)
    return np.moveaxis(output, axis, 3) if is_picture and (axis := channel_axis(output)) else None


def _with_range(reading: Reading, runs: Iterable[TaskHints]) -> Reading:
    """Returns the reading with the values of black and white.

    They are those of the narrowest usual range that holds FP32's pictures, or else the pictures' own extremes, which
    makes the limits tighter.
    """
    low, high = math.inf, -math.inf
    for hints in runs:
        output = hints.outputs[reading.output]
        if (values := output[np.isfinite(output)]).size:
            least, most = np.percentile(values, [1, 99]).tolist()
            low, high = min(low, least), max(high, most)
    usual = [
        (black, white)
        for black, white in _RANGES
        if low >= black - _OVERSHOOT * white and _DARKEST * white <= max(high, -low) <= (1 + _OVERSHOOT) * white
    ]
    own = (low, high) if low < high else _RANGES[0]
    black, white = _RANGES[-1] if reading.hints.outputs[reading.output].dtype == np.uint8 else next(iter(usual), own)
    layout = f"pictures with black at {number(black)} and white at {number(white)}"
    return replace(reading, layout=layout, make=partial(Pictures, black=black, white=white))


class Pictures(DecodingTask):
    def __init__(self, reading: Reading, black: float, white: float) -> None:
        super().__init__(reading)
        self._black, self._levels = black, _WHITE / (white - black)
        self._squares, self._elements = 0.0, 0
        self._images, self._patches, self._pixels = WorstItems(higher_is_better=True), WorstItems(), WorstItems()

    def _add(self, sample: Sample, reference: Arrays, candidate: Arrays, drift: float) -> None:
        expected, actual = map(_frames, both_tensors(self._output, sample, reference, candidate))
        if expected is None or actual is None:
            return
        names = item_names(sample, len(expected) + sample.padding)
        for name, *sides in zip(names, expected, actual, strict=False):
            before, after = ((side.astype(np.float64) - self._black) * self._levels for side in sides)
            is_known = np.isfinite(before) & np.isfinite(after)  # The tally counts the others.
            before, after = np.where(is_known, before, 0), np.where(is_known, after, 0)
            error, changes = squares(after - before), np.abs(after.round() - before.round()).max(2)
            self._squares += error
            self._elements += before.size
            psnr = _psnr(error / before.size)
            self._images.add([name], [psnr])
            patches = _pooled(np.add, np.square(after - before).mean(2), _PATCH) / min(_PATCH**2, changes.size)
            self._patches.add([name], [math.sqrt(patches.max())])
            self._pixels.add([name], [changes.max()])
            self._offer_example(-psnr, partial(_example, name, before, after, changes, psnr))

    def limits(self, drift: float) -> Mapping[str, float]:
        return {
            "psnr": _psnr((_OF_ALL * drift * _WHITE) ** 2),
            "worst-psnr": _psnr((_OF_AN_IMAGE * drift * _WHITE) ** 2),
            "patch-change": _OF_A_PATCH * drift * _WHITE,
            "level-change": max(PART_SLACK * drift * _WHITE, 1),  # Any error at all may move a pixel to the next level.
        }

    def _figures(self) -> dict[str, Figure]:
        if not self._elements:
            return {}
        return {
            "psnr": Figure.of(_psnr(self._squares / self._elements), decibels, self._images.first),
            "worst-psnr": self._images.figure(decibels),
            "level-change": self._pixels.figure(lambda levels: f"{counted(int(levels), 'level')} of {_WHITE} at most"),
            "patch-change": self._patches.figure(
                lambda levels: f"{levels:.2f} levels RMS, in the worst {_PATCH} by {_PATCH} pixels"
            ),
        }


def _psnr(mean_square: float) -> float:
    return 10 * math.log10(_WHITE**2 / mean_square) if mean_square else math.inf


def _pooled(how: np.ufunc, pixels: NDArray[Any], side: int) -> NDArray[Any]:
    """Reduces each square of `side` by `side` pixels to one value, with `how`."""
    rows, columns = (np.arange(0, length, side) for length in pixels.shape)
    return np.asarray(how.reduceat(how.reduceat(pixels, rows, axis=0), columns, axis=1))


def _example(name: str, before: NDArray[Any], after: NDArray[Any], changes: NDArray[Any], psnr: float) -> ShownSample:
    """Returns both pictures and their difference, which is shrunk by its maxima so that one wrong pixel shows."""
    largest = int(changes.max())
    white = max(largest, _FAINTEST_WHITE)
    difference = _pooled(np.maximum, changes, math.ceil(max(changes.shape) / PICTURE_SIDE)) * _WHITE / white
    shown = {
        "FP32": (before[..., :3].squeeze(), "jpeg"),
        "Candidate": (after[..., :3].squeeze(), "jpeg"),
        f"Difference: white is {white:,} levels": (difference, "png"),
    }
    uris = {
        label: data_uri(each.round().clip(0, _WHITE).astype(np.uint8), kind) for label, (each, kind) in shown.items()
    }
    panels = [Panel(label=label, picture=uri) for label, uri in uris.items() if uri]
    caption = f"PSNR {decibels(psnr)}, and {counted(largest, 'level')} at most"
    return ShownSample(sample=name, caption=caption, aspect=changes.shape[1] / changes.shape[0], panels=panels)
