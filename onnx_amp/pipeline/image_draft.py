"""Guesses the [preprocess.image] of a model that has no processor, from its input and its metadata."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnx_amp.exporters.image_preprocess import ImageSteps, height_and_width
from onnx_amp.graph.interface import TensorSpec

_USUAL_SIDE = 224
_ULTRALYTICS_FITS = dict.fromkeys(("detect", "segment", "pose", "obb"), "letterbox") | {"classify": "crop"}


@dataclass(frozen=True)
class ImageDraft:
    size: tuple[int, int]
    fit: str
    layout: str
    dtype: str
    is_from_metadata: bool
    """The model's metadata says how it was trained, so the draft is no guess."""

    @property
    def shape(self) -> tuple[int, ...]:
        """Returns the shape of one preprocessed image."""
        return (3, *self.size) if self.layout == "nchw" else (*self.size, 3)


def draft_image(model: ir.Model, inputs: Sequence[TensorSpec]) -> ImageDraft | None:
    """Returns likely preprocessing, or None unless the model's one input could be a batch of colour images."""
    if len(inputs) != 1:
        return None
    shape, dtype = inputs[0].shape, inputs[0].dtype
    if shape is None or len(shape) != 4 or 3 not in (shape[1], shape[3]):
        return None
    if dtype is None or not (dtype == np.uint8 or dtype.kind == "f"):
        return None
    layout, sides = ("nchw", shape[2:]) if shape[1] == 3 else ("nhwc", shape[1:3])
    trained = _ultralytics_size(model.metadata_props)
    fit = _ULTRALYTICS_FITS.get(model.metadata_props.get("task", "")) if trained else None
    height, width = (
        side if isinstance(side, int) and side else default
        for side, default in zip(sides, trained or (_USUAL_SIDE, _USUAL_SIDE), strict=True)
    )
    guess = "crop" if height == width else "stretch"
    pixel_type = "uint8" if dtype == np.uint8 else "float32"
    return ImageDraft((height, width), fit or guess, layout, pixel_type, is_from_metadata=bool(fit))


def _ultralytics_size(metadata: Mapping[str, str]) -> tuple[int, int] | None:
    """Returns the metadata's `imgsz`, rounded up to its `stride` as Ultralytics' own predictor does.

    Returns None for metadata that cannot be read.
    """
    with suppress(KeyError, ValueError, RecursionError):
        height, width = height_and_width(ImageSteps(size=json.loads(metadata["imgsz"])).size)
        stride = max(1, int(metadata.get("stride", "1")))
        return height + -height % stride, width + -width % stride
    return None
