"""Finds the boxes or masks that come with a folder of images: COCO JSON, YOLO text files, or PNG masks."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from onnx_amp.errors import InputError
from onnx_amp.exporters.preprocess import Placement
from onnx_amp.files import name_under, read_text, real_path, sha256
from onnx_amp.options.documents import read_json
from onnx_amp.samples.masks import find_masks, read_mask
from onnx_amp.text import counted, some

_ANY_JSON = "*.[jJ][sS][oO][nN]"
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?")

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


def find_annotations(root: Path, images: Sequence[Path]) -> Annotations | None:
    return _masks(root, images) or _coco(root, images) or _yolo(images)


def annotation_files(root: Path, images: Sequence[Path]) -> Iterator[Path]:
    """Yields all that `find_annotations` may read besides the images, some of it outside `root`."""
    yield from _coco_files(root)
    yield from (file for image in images for file in _yolo_files(image))


def _masks(root: Path, files: Sequence[Path]) -> Annotations | None:
    pairs, masks = find_masks(root, files)
    found = {image: Annotation(partial(read_mask, mask), partial(sha256, mask)) for image, mask in pairs.items()}
    unpaired = [name_under(mask, root) for mask in sorted(masks - set(pairs.values()))]
    notes = [f"Left out {counted(len(unpaired), 'mask')} with no image: {some(unpaired)}."] if unpaired else []
    return Annotations("masks", found, masks, notes) if found else None


def _coco_files(root: Path) -> list[Path]:
    """Returns the JSON files in the folder, under annotations/, or beside it as in COCO's own layout."""
    folder = real_path(root)
    beside = [file for file in folder.parent.glob("annotations/instances*.json") if file.stem.endswith(folder.name)]
    return [*sorted(root.glob(_ANY_JSON)), *sorted(root.glob(f"annotations/{_ANY_JSON}")), *beside]


def _coco(root: Path, images: Sequence[Path]) -> Annotations | None:
    by_name: dict[str, list[Path]] = defaultdict(list)
    for image in images:
        by_name[image.name].append(image)
    found: dict[Path, Annotation] = {}
    used, read = set(), []
    # A file of key points has boxes too, but of people alone.
    for file in sorted(_coco_files(root), key=lambda file: "instances" not in file.name):
        if not _is_coco(file):
            continue
        for name, boxes, stated_size in _read_coco(file):
            path = PurePosixPath(name.replace("\\", "/"))
            namesakes = by_name.get(path.name, [])
            if len(namesakes) > 1:
                namesakes = [image for image in namesakes if image.parts[-len(path.parts) :] == path.parts]
            if namesakes and namesakes[0] not in found:
                place = partial(_place_coco, boxes, stated_size, f"{file}: {name}")
                found[namesakes[0]] = Annotation(place, partial(_coco_identity, boxes, stated_size))
                used.add(file)
        read.append(file)
    if read and not found and not _yolo(images):
        raise InputError(
            f"{read[0]} has boxes, but its 'file_name's name no image in {root}. "
            "Give each 'file_name' as the image's path from that folder."
        )
    return Annotations("boxes", found, used) if found else None


def _is_coco(file: Path) -> bool:
    """Other JSON may lie among the images, such as a detector's own results."""
    text = read_text(file) if file.is_file() else ""
    return '"bbox"' in text and ('"annotations"' in text or '"images"' in text)


def _read_coco(file: Path) -> list[tuple[str, TrueBoxes, PixelSize | None]]:
    """Returns each image's name, its boxes, and the size that they were drawn at."""
    content = read_json(file)
    try:
        categories = {int(category["id"]): str(category["name"]) for category in content["categories"]}
        by_image: dict[str, list[Any]] = {str(image["id"]): [] for image in content["images"]}
        for annotation in content["annotations"]:
            by_image.get(str(annotation["image_id"]), []).append(annotation)  # a subset may list fewer images
        if content["annotations"] and not any(by_image.values()):
            raise ValueError("no annotation's image_id is among the images")
        return [
            (str(image["file_name"]), _coco_boxes(by_image[str(image["id"])], categories), _stated_size(image))
            for image in content["images"]
        ]
    except KeyError as error:
        raise InputError(f"{file} has boxes, but not in COCO's format: the key {error} is missing.") from error
    except (TypeError, ValueError, AttributeError, OverflowError) as error:
        raise InputError(f"{file} has boxes, but not in COCO's format: {error}.") from error


def _stated_size(image: Any) -> PixelSize | None:
    return (int(image["width"]), int(image["height"])) if image.get("width") and image.get("height") else None


def _coco_boxes(annotations: list[Any], categories: Mapping[int, str]) -> TrueBoxes:
    corners, classes, crowds = [], [], []
    for annotation in annotations:
        box, label = np.array(annotation["bbox"], np.float64), int(annotation["category_id"])
        if box.shape != (4,) or not np.isfinite(box).all() or (box[2:] < 0).any():
            raise ValueError(f"a bbox is left, top, width and height, and not {annotation['bbox']}")
        if label not in categories:
            raise ValueError(f"the category_id {label} is not among the categories")
        corners.append([*box[:2], *(box[:2] + box[2:])])
        classes.append(label)
        crowds.append(bool(int(annotation.get("iscrowd") or 0)))
    return TrueBoxes(np.reshape(corners, (-1, 4)), classes, crowds, categories)


def _coco_identity(boxes: TrueBoxes, stated_size: PixelSize | None) -> str:
    return repr((boxes.corners.tolist(), boxes.classes, boxes.crowds, boxes.categories, stated_size))


def _place_coco(
    boxes: TrueBoxes, stated_size: PixelSize | None, origin: str, size: PixelSize, placement: Placement, fed: PixelSize
) -> TrueBoxes:
    """The images may have been scaled since they were labelled."""
    width, height = stated_size or size
    if size != (width, height) and size == (height, width):
        raise InputError(
            f"{origin} was labelled at {width}x{height}, and the image is turned: {size[0]}x{size[1]}. "
            "Label it as it is shown, or remove its EXIF rotation."
        )
    return boxes.placed(Placement(size[0] / width, size[1] / height, 0, 0)).placed(placement)


def _yolo_files(image: Path) -> list[Path]:
    """Returns the text files beside the image, or with labels/ in place of images/."""
    parts = list(image.absolute().with_suffix(".txt").parts)
    if "images" in parts:
        parts[len(parts) - 1 - parts[::-1].index("images")] = "labels"
    files = (place.with_suffix(suffix) for place in (image, Path(*parts)) for suffix in (".txt", ".TXT"))
    return [file for file in files if file.is_file()]


def _yolo(images: Sequence[Path]) -> Annotations | None:
    """An image with no file has no objects."""
    files = {image: next(iter(_yolo_files(image)), None) for image in images}
    present = {file for file in files.values() if file}
    # Text beside an image may be its caption, or its class alone.
    if not any(_is_box_like(words) for file in sorted(present) for _, words in _yolo_lines(file)):
        return None
    found = {
        image: Annotation(partial(_read_yolo, file), partial(sha256, file) if file else str)
        for image, file in files.items()
    }
    return Annotations("boxes", found, present)


def _yolo_lines(file: Path) -> Iterator[tuple[int, list[str]]]:
    for line, text in enumerate(read_text(file).splitlines(), start=1):
        text = text.partition("#")[0].replace("\ufeff", "").replace("\x1a", "")
        words = [word.strip(",") for word in text.replace(";", " ").split()]
        if words:  # a comma inside one of several words is a decimal one
            yield line, words[0].split(",") if len(words) == 1 else words


def _is_box_like(words: list[str]) -> bool:
    return len(words) >= 4 and all(map(_NUMBER.fullmatch, words[1:]))


def _read_yolo(file: Path | None, size: PixelSize, placement: Placement, fed: PixelSize) -> TrueBoxes:
    classes, corners = [], []
    for line, words in _yolo_lines(file) if file else ():
        is_numeric = all(map(_NUMBER.fullmatch, words))
        label, *numbers = [float(word.replace(",", ".")) for word in words] if is_numeric else [-1.0]
        box = _yolo_corners(numbers)
        if box is None or label < 0 or not label.is_integer():
            raise InputError(
                f"{file}, line {line}: expected a class index, then the centre and size of its box from 0 to 1, "
                f"and not {' '.join(words)[:60]!r}."
            )
        classes.append(int(label))
        corners.append(box)
    return TrueBoxes(np.reshape(corners, (-1, 4)) * np.tile(size, 2), classes).placed(placement)


def _yolo_corners(numbers: list[float]) -> list[float] | None:
    if not all(-0.5 <= number <= 1.5 for number in numbers):
        return None
    if len(numbers) == 4 and min(numbers[2:]) >= 0:
        x, y, width, height = numbers
        return [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
    if len(numbers) >= 6 and not len(numbers) % 2:  # an outline
        return [min(numbers[::2]), min(numbers[1::2]), max(numbers[::2]), max(numbers[1::2])]
    return None
