"""Preprocesses images as a recipe describes, for models that have no transformers processor."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, PositiveFloat, PositiveInt, ValidationError, WrapValidator, model_validator

from onnx_amp.errors import import_extra
from onnx_amp.exporters.preprocess import Modality, Placement
from onnx_amp.options.documents import UserModel

IMAGE_INPUT = "pixel_values"
_LETTERBOX_GREY = 114
_ASPECT_MULTIPLE = 32
_FITS_BY_OPTION = {"resize": ("crop",), "multiple": ("aspect",), "fill": ("letterbox", "aspect", "pad")}


def _validate_size(value: Any, validate: Any) -> Any:
    """Reports a bad size as one error, where pydantic would report one for each side of the union."""
    try:
        return validate(value)
    except ValidationError as error:
        raise ValueError("it must be a whole number greater than 0, or two as [height, width]") from error


ImageSize = Annotated[PositiveInt | tuple[PositiveInt, PositiveInt], WrapValidator(_validate_size)]


def height_and_width(size: int | tuple[int, int]) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else size


class ImageSteps(UserModel):
    """Fit the image to `size`, order its channels, scale it to `range`, normalise it, and lay it out."""

    size: ImageSize
    fit: Literal["crop", "letterbox", "stretch", "aspect", "pad"] = "crop"
    resize: PositiveInt | None = None
    """The short side before cropping. By default, the least that covers `size`."""
    multiple: PositiveInt | None = None
    fill: Annotated[int, Field(ge=0, le=255)] | None = None
    """The grey of the padding. By default a letterbox has 114, and other padding is 0 in the model's input."""
    interpolation: Literal["nearest", "bilinear", "bicubic", "lanczos"] = "bilinear"
    channels: Literal["rgb", "bgr"] = "rgb"
    layout: Literal["nchw", "nhwc"] = "nchw"
    range: Literal[1, 255] | None = None
    """The value of white before `mean` and `std`: by default 1, and 255 for uint8."""
    dtype: Literal["float32", "uint8"] = "float32"
    mean: tuple[float, float, float] = (0.0, 0.0, 0.0)
    """In the order of `channels` and on the scale of `range`, as is `std`."""
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = (1.0, 1.0, 1.0)

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        sides = height_and_width(self.size)
        for key, fits in _FITS_BY_OPTION.items():
            if getattr(self, key) is not None and self.fit not in fits:
                raise ValueError(f"{key} does not apply to fit = '{self.fit}', only to {', '.join(map(repr, fits))}")
        if self.resize is not None and self.resize < max(sides):
            raise ValueError(f"resize ({self.resize}) must be at least size ({max(sides)})")
        if self.fit == "pad" and isinstance(self.size, int):
            raise ValueError("fit = 'pad' needs size = [height, width]")
        if self.fit == "aspect" and any(side % self.side_multiple for side in sides):
            raise ValueError(f"with fit = 'aspect', size must be a multiple of {self.side_multiple}")
        if self.dtype == "uint8" and (self.range == 1 or any(self.mean) or set(self.std) != {1}):
            raise ValueError("dtype = 'uint8' holds pixels from 0 to 255, so it takes no mean, std or range = 1")
        if self.dtype == "float32" and self.range == 255 and 0 < max(self.mean) < 1 and max(self.std) < 1:
            raise ValueError("with range = 255, mean and std are on that scale too: multiply them by 255")
        return self

    @property
    def side_multiple(self) -> int:
        return self.multiple or _ASPECT_MULTIPLE


class _Frame(NamedTuple):
    """The size of a resized image, and where its top left corner lies in the model's input. A crop's is outside."""

    width: int
    height: int
    left: int = 0
    top: int = 0


@dataclass(frozen=True)
class ImagePreprocessor:
    steps: ImageSteps
    class_names: Sequence[str] = ()
    modality: Modality = "image"

    @property
    def fingerprint(self) -> str:
        return self.steps.model_dump_json()

    def __call__(self, items: Sequence[Any]) -> dict[str, NDArray[Any]]:
        steps = self.steps
        frames = [_frame(steps, *image.size) for image in items]
        height, width = height_and_width(steps.size)
        if steps.fit == "aspect":
            height, width = max(frame.height for frame in frames), max(frame.width for frame in frames)
        batch = np.full((len(items), height, width, 3), self._padding(), steps.dtype)
        resampling = import_extra("PIL.Image", "export").Resampling[steps.interpolation.upper()]
        for canvas, image, frame in zip(batch, items, frames, strict=True):
            pixels = np.asarray(image.resize((frame.width, frame.height), resampling))
            shown = pixels[max(-frame.top, 0) :, max(-frame.left, 0) :][:height, :width]
            place = canvas[max(frame.top, 0) :, max(frame.left, 0) :]
            place[: shown.shape[0], : shown.shape[1]] = self._normalised(shown)
        return {IMAGE_INPUT: np.ascontiguousarray(batch.transpose(0, 3, 1, 2)) if steps.layout == "nchw" else batch}

    def placements(self, sizes: Sequence[tuple[int, int]]) -> list[Placement]:
        frames = [_frame(self.steps, width, height) for width, height in sizes]
        return [
            Placement(frame.width / width, frame.height / height, frame.left, frame.top)
            for frame, (width, height) in zip(frames, sizes, strict=True)
        ]

    def _normalised(self, rgb: NDArray[Any]) -> NDArray[Any]:
        """Returns RGB pixels in the channel order, the type and the scale that the model takes."""
        steps = self.steps
        pixels = rgb[..., ::-1] if steps.channels == "bgr" else rgb
        if steps.dtype == "uint8":
            return pixels
        scaled = pixels.astype(np.float32) / (1 if steps.range == 255 else 255)
        return (scaled - np.array(steps.mean, np.float32)) / np.array(steps.std, np.float32)

    def _padding(self) -> NDArray[Any]:
        """Returns the value of a padding pixel, for each channel."""
        fill = self.steps.fill
        if fill is None and self.steps.fit == "letterbox":
            fill = _LETTERBOX_GREY
        # PaddleOCR pads after it has normalised.
        return np.zeros(3) if fill is None else self._normalised(np.full(3, fill, np.uint8))


def _frame(steps: ImageSteps, width: int, height: int) -> _Frame:
    """Returns how an image of this size is fitted to the model's input.

    Each fit rounds as the code that models are deployed with does, so that published accuracies carry over.
    """
    full_height, full_width = height_and_width(steps.size)
    inside = min(full_width / width, full_height / height)
    match steps.fit:
        case "stretch":
            return _Frame(full_width, full_height)
        case "letterbox":  # Ultralytics' LetterBox
            width, height = (max(1, round(side * inside)) for side in (width, height))
            return _Frame(width, height, (full_width - width) // 2, (full_height - height) // 2)
        case "aspect":  # PaddleOCR's DetResizeForTest, with a limit on the long side
            multiple, scale = steps.side_multiple, min(inside, 1)
            width, height = (max(1, round(int(side * scale) / multiple)) * multiple for side in (width, height))
            return _Frame(width, height)
        case "pad":  # PaddleOCR's resize_norm_img
            return _Frame(min(full_width, math.ceil(full_height * width / height)), full_height)
        case "crop":  # torchvision's Resize and CenterCrop
            if steps.resize:
                new, old = steps.resize, min(width, height)
            else:
                new, old = (full_width, width) if full_width * height > full_height * width else (full_height, height)
            width, height = new * width // old, new * height // old
            return _Frame(width, height, -round((width - full_width) / 2), -round((height - full_height) / 2))


def timm_preprocessor(config: Mapping[str, Any]) -> ImagePreprocessor | None:
    """Reads a timm repository's config.json. Returns None for the rare model that wants no square RGB crop."""
    settings = config.get("pretrained_cfg", config)
    channels, height, width = settings.get("input_size", (0, 0, 0))
    if channels != 3 or height != width:
        return None
    steps = ImageSteps(
        size=height,
        resize=max(height, math.floor(height / settings.get("crop_pct", 0.875))),
        interpolation=settings.get("interpolation", "bicubic"),
        mean=settings["mean"],
        std=settings["std"],
    )
    return ImagePreprocessor(steps, config.get("label_names") or ())
