"""Measures where a processor puts an image. Its settings do not say: each crops, rounds and pads in its own way."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnx_amp.errors import InputError, import_extra
from onnx_amp.exporters.preprocess import Placement

_WHITE = 255


def measure_placement(pixels_of: Callable[[Sequence[Any]], NDArray[Any]], size: tuple[int, int]) -> Placement:
    """Returns where `pixels_of` puts an image of this width and height.

    It is fed two ramps of grey, one across and one down, so each pixel's value tells which part of the image it came
    from.
    """
    width, height = size
    across, down = ((np.arange(side) + 0.5) / side * _WHITE for side in size)
    greys = (np.broadcast_to(grey, (height, width)) for grey in (0, _WHITE, across, down[:, None]))
    pillow = import_extra("PIL.Image", "export")
    pixels = pixels_of([pillow.fromarray(np.round(grey).astype(np.uint8)).convert("RGB") for grey in greys])
    if pixels.ndim != 4 or not (pixels[1] > pixels[0]).any():
        raise InputError(
            "The processor does not keep an image in one piece, so labels cannot follow it. "
            "Leave out the labels, or set the steps yourself in a recipe's [preprocess.image]."
        )
    black, white, ramp_x, ramp_y = pixels[:, 0].astype(np.float64)
    contrast = white - black  # The difference cancels the mean that was subtracted, and is 0 in the padding.
    inside = contrast > contrast.max() / 2
    rows, columns = np.flatnonzero(inside.any(1)), np.flatnonzero(inside.any(0))
    row, column = rows[len(rows) // 2], columns[len(columns) // 2]
    left, right = _edges(columns, (ramp_x - black)[row, columns] / contrast[row, columns])
    top, bottom = _edges(rows, (ramp_y - black)[rows, column] / contrast[rows, column])
    return Placement((right - left) / width, (bottom - top) / height, left, top)


def _edges(pixels: NDArray[Any], fractions: NDArray[Any]) -> tuple[int, int]:
    """Returns where the image starts and ends along one axis, given how far through it each of `pixels` is."""
    margin = len(pixels) // 8  # Resampling bends a ramp at its ends.
    straight = slice(margin, len(pixels) - margin)
    if np.ptp(fractions[straight]) == 0:  # The image is one pixel long on this side.
        return int(pixels[0]), int(pixels[-1]) + 1
    slope, offset = np.polyfit(pixels[straight] + 0.5, fractions[straight], 1)
    return round(-offset / slope), round((1 - offset) / slope)
