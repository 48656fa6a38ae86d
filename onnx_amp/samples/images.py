"""Reads image files of any depth, and turns them into the 8-bit RGB that preprocessors take."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnx_amp.errors import InputError, import_extra

_INTEGER_WHITES = tuple(2**bits - 1 for bits in (8, 10, 12, 14, 16))  # Sensors have these depths.
_FLOAT_WHITES = (1, 255)
# An image that spans fewer of the 256 levels is nearly blank, and no fair test of the model.
_FEWEST_LEVELS = 16
_PAGED_SUFFIXES = (".tif", ".tiff", ".gif")
_REMEDY = "Scale the images to 8 bits as your own code does, or save the model's inputs as an .npz file."


@dataclass(frozen=True)
class Picture:
    image: Any
    """An RGB image of Pillow's."""
    changes: tuple[str, ...] = ()
    """The ways in which reading changed the image, for the report."""


@dataclass(frozen=True)
class DeepPicture:
    """An image of more than 8 bits. Its file does not say which value is white."""

    path: Path
    values: NDArray[Any]
    changes: tuple[str, ...] = ()
    is_high_byte: bool = False
    """Pillow reads only the high byte of 16-bit colour, so white can only be 65,535."""

    def scaled(self, white: int) -> Picture:
        """Returns the image in 8 bits, with the value `white` at 255."""
        levels = np.rint(self.values.astype(np.float64) * (255 / white)).astype(np.uint8)
        image = import_extra("PIL.Image", "export").fromarray(levels).convert("RGB")
        return Picture(image, (*self.changes, f"Scaled to 8 bits, with {white:,} taken as white"))


@contextmanager
def opened_image(path: Path) -> Iterator[Any]:
    """Opens an image with Pillow, and reports a file that it cannot read as bad input."""
    pillow = import_extra("PIL.Image", "export")
    try:
        with pillow.open(path) as stored:
            yield stored
    except pillow.UnidentifiedImageError as error:
        raise InputError(
            f"Cannot read the image {path}: it is damaged, or has pixels that Pillow does not read, "
            f"such as colour in floats. {_REMEDY}"
        ) from error
    except (OSError, ValueError, SyntaxError, EOFError, pillow.DecompressionBombError) as error:
        raise InputError(f"Cannot read the image {path}: {error}.") from error


def page_count(path: Path) -> int:
    """Returns the number of a TIFF's pages or a GIF's frames. A damaged file is refused later, if it is used."""
    if path.suffix.casefold() in _PAGED_SUFFIXES:
        with suppress(InputError), opened_image(path) as stored:
            return int(getattr(stored, "n_frames", 1))
    return 1


def read_image(path: Path, page: int | None = None) -> Picture | DeepPicture:
    """Returns the picture as a viewer shows it."""
    with opened_image(path) as stored:
        changes: tuple[str, ...] = ()
        if page is not None:
            stored.seek(page)
        # An MPO is a camera's JPEG, whose other frame is only its preview.
        elif getattr(stored, "is_animated", False) and stored.format != "MPO":
            changes = ("Only the first of several frames was used",)
        is_16_bit = any(f";16{order}" in str(tile[3]) for tile in stored.tile for order in "BLN")
        image = import_extra("PIL.ImageOps", "export").exif_transpose(stored)
        if image.mode.startswith(("I", "F")):
            return DeepPicture(path, np.asarray(image), changes)
        rgb, flattening = _without_alpha(image)
        if is_16_bit:
            return DeepPicture(path, np.asarray(rgb).astype(np.uint16) * 257, changes + flattening, is_high_byte=True)
        return Picture(rgb, changes + flattening)


def _without_alpha(image: Any) -> tuple[Any, tuple[str, ...]]:
    """Returns the image in RGB, on a plain ground if it has transparent parts, and the change that this made.

    Merely dropping the alpha channel would turn black strokes on a transparent ground into a black frame.
    """
    if not ({"A", "a"} & set(image.getbands()) or "transparency" in image.info):
        return image.convert("RGB"), ()
    rgba = image.convert("RGBA")
    least, most = rgba.getchannel("A").getextrema()
    if least == 255 or most == 0:  # Some programs leave an unused alpha channel at zero.
        return rgba.convert("RGB"), ()
    pillow = import_extra("PIL.Image", "export")
    for ground in "white", "black":
        flat = pillow.alpha_composite(pillow.new("RGBA", rgba.size, ground), rgba).convert("RGB")
        if any(low < 255 for low, _ in flat.getextrema()):  # White strokes do not show on white.
            break
    return flat, (f"Transparent parts were filled with {ground}",)


def white_level(pictures: Iterable[DeepPicture]) -> int:
    """Returns the least usual white that clips no value. One level serves the whole set, so a dark image stays dark."""
    low, high, brightest = np.inf, -np.inf, Path()
    are_whole, has_high_bytes, spans = True, False, []
    for picture in pictures:
        values = picture.values
        if not np.isfinite(values).all():
            raise InputError(f"{picture.path} has pixels that are NaN or infinite. {_REMEDY}")
        if values.min() < 0:
            raise InputError(f"{picture.path} has pixels below zero, down to {values.min():g}. {_REMEDY}")
        if values.max() > high:
            high, brightest = float(values.max()), picture.path
        low = min(low, float(values.min()))
        spans.append(float(values.max()) - float(values.min()))
        are_whole &= values.dtype.kind != "f" or bool((values == np.rint(values)).all())
        has_high_bytes |= picture.is_high_byte
    whites = _INTEGER_WHITES if are_whole and high > 1 else _FLOAT_WHITES
    white = _INTEGER_WHITES[-1] if has_high_bytes else next((each for each in whites if each >= high), 0)
    extent = f"{brightest} and the images with it have pixels from {low:g} to {high:g}"
    if white < high:
        raise InputError(f"{extent}, and nothing says which value is white. {_REMEDY}")
    is_exact = are_whole and white <= 255
    usual_span = np.median([span for span in spans if span] or high - low)  # One hot pixel must not speak for all.
    if not is_exact and 0 < usual_span * 255 / white < _FEWEST_LEVELS:
        raise InputError(f"{extent}, and most would be nearly blank in 8 bits with {white:,} as white. {_REMEDY}")
    return white
