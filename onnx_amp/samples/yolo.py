"""Reads the boxes of a folder's images from YOLO's text files, one for each image."""

import re
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from onnx_amp.errors import InputError
from onnx_amp.exporters.preprocess import Placement
from onnx_amp.files import read_text, sha256
from onnx_amp.samples.annotations import Annotation, Annotations, PixelSize, TrueBoxes

_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?")


def yolo_files(image: Path) -> list[Path]:
    """Returns the image's text files: beside it, or at the same path with labels/ in place of images/."""
    parts = list(image.absolute().with_suffix(".txt").parts)
    if "images" in parts:
        parts[len(parts) - 1 - parts[::-1].index("images")] = "labels"
    files = (place.with_suffix(suffix) for place in (image, Path(*parts)) for suffix in (".txt", ".TXT"))
    return [file for file in files if file.is_file()]


def find_yolo_boxes(images: Sequence[Path]) -> Annotations | None:
    """Returns each image's boxes, or None if no text file holds a box. An image with no file has no objects."""
    files = {image: next(iter(yolo_files(image)), None) for image in images}
    present = {file for file in files.values() if file}
    # Text beside an image may be its caption, or its class alone.
    if not any(_is_box_like(words) for file in sorted(present) for _, words in _words_by_line(file)):
        return None
    found = {
        image: Annotation(partial(_read_boxes, file), partial(sha256, file) if file else str)
        for image, file in files.items()
    }
    return Annotations("boxes", found, present)


def _words_by_line(file: Path) -> Iterator[tuple[int, list[str]]]:
    """Yields the number and the words of each line that holds more than a comment."""
    for line, text in enumerate(read_text(file).splitlines(), start=1):
        text = text.partition("#")[0].replace("\ufeff", "").replace("\x1a", "")
        words = [word.strip(",") for word in text.replace(";", " ").split()]
        if words:  # Commas separate numbers only where nothing else does. Otherwise they are decimal commas.
            yield line, words[0].split(",") if len(words) == 1 else words


def _is_box_like(words: list[str]) -> bool:
    return len(words) >= 4 and all(map(_NUMBER.fullmatch, words[1:]))


def _read_boxes(file: Path | None, size: PixelSize, placement: Placement, input_size: PixelSize) -> TrueBoxes:
    classes, corners = [], []
    for line, words in _words_by_line(file) if file else ():
        is_numeric = all(map(_NUMBER.fullmatch, words))
        numbers = [float(word.replace(",", ".")) for word in words] if is_numeric else []
        box = _corners(numbers[1:])
        if box is None or numbers[0] < 0 or not numbers[0].is_integer():
            raise InputError(
                f"{file}, line {line}: expected a class index, then the centre and size of its box from 0 to 1, "
                f"and not {' '.join(words)[:60]!r}."
            )
        classes.append(int(numbers[0]))
        corners.append(box)
    return TrueBoxes(np.reshape(corners, (-1, 4)) * np.tile(size, 2), classes).placed(placement)


def _corners(numbers: list[float]) -> list[float] | None:
    """Returns left, top, right and bottom from a centre and a size, or from an outline. Else it returns None."""
    if not all(-0.5 <= number <= 1.5 for number in numbers):
        return None
    if len(numbers) == 4 and min(numbers[2:]) >= 0:
        x, y, width, height = numbers
        return [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
    if len(numbers) >= 6 and not len(numbers) % 2:  # These are the points of an outline.
        return [min(numbers[::2]), min(numbers[1::2]), max(numbers[::2]), max(numbers[1::2])]
    return None
