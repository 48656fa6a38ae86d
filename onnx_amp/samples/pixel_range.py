"""The range of the numbers that preprocessing can make of any image."""

import math
from collections.abc import Sequence

import numpy as np

from onnx_amp.errors import InputError, UnavailableError, import_extra
from onnx_amp.exporters.preprocess import Preprocessor
from onnx_amp.graph.interface import TensorSpec
from onnx_amp.samples.media import by_input_name

_SIDE = 64
_STEPS_PER_UNIT = 1000


def pixel_ranges(preprocessor: Preprocessor, inputs: Sequence[TensorSpec]) -> list[str]:
    """Returns ranges in the form of --input-range. Black and white give the ends, and padding gives zero.

    That holds only if each pixel is scaled alone. A preprocessor that standardises the whole image takes a lone white
    spot past those ends, and its input then gets no range.
    """
    black = np.zeros((_SIDE, _SIDE, 3), np.uint8)
    spotted = black.copy()
    spotted[_SIDE // 2, _SIDE // 2] = 255
    try:
        image = import_extra("PIL.Image", "export").fromarray
        *plain, spot = (by_input_name(inputs, preprocessor([image(each)])) for each in (black, black + 255, spotted))
    except (InputError, UnavailableError):  # Loading the samples reports this, if any are wanted.
        return []
    found = []
    for name in (spec.name for spec in inputs if spec.name in spot and spot[spec.name].dtype.kind == "f"):
        low = math.floor(min(0.0, *(float(feeds[name].min()) for feeds in plain)) * _STEPS_PER_UNIT) / _STEPS_PER_UNIT
        high = math.ceil(max(0.0, *(float(feeds[name].max()) for feeds in plain)) * _STEPS_PER_UNIT) / _STEPS_PER_UNIT
        if spot[name].ndim > 2 and low <= spot[name].min() and spot[name].max() <= high:
            found.append(f"{name}={low}:{high}")
    return found
