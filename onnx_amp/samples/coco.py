"""Reads the boxes of a folder's images from JSON files in COCO's format."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from onnx_amp.errors import InputError
from onnx_amp.exporters.preprocess import Placement
from onnx_amp.files import read_text, real_path
from onnx_amp.options.documents import read_json
from onnx_amp.samples.annotations import Annotation, Annotations, PixelSize, TrueBoxes
from onnx_amp.samples.yolo import find_yolo_boxes

_ANY_JSON = "*.[jJ][sS][oO][nN]"


def coco_files(root: Path) -> list[Path]:
    """Returns the JSON files in the folder, under annotations/, or beside it as in COCO's own layout."""
    folder = real_path(root)
    beside = [file for file in folder.parent.glob("annotations/instances*.json") if file.stem.endswith(folder.name)]
    return [*sorted(root.glob(_ANY_JSON)), *sorted(root.glob(f"annotations/{_ANY_JSON}")), *beside]


def find_coco_boxes(root: Path, images: Sequence[Path]) -> Annotations | None:
    """Returns the boxes of each image that a COCO file lists, or None if there is no such image."""
    by_name: dict[str, list[Path]] = defaultdict(list)
    for image in images:
        by_name[image.name].append(image)
    found: dict[Path, Annotation] = {}
    used = set()
    # A file of key points has boxes too, but of people alone, so the files of instances come first.
    files = sorted(filter(_is_coco, coco_files(root)), key=lambda file: "instances" not in file.name)
    for file in files:
        for name, boxes, stated_size in _read_images(file):
            path = PurePosixPath(name.replace("\\", "/"))
            namesakes = by_name.get(path.name, [])
            if len(namesakes) > 1:
                namesakes = [image for image in namesakes if image.parts[-len(path.parts) :] == path.parts]
            if namesakes and namesakes[0] not in found:
                place = partial(_place_boxes, boxes, stated_size, f"{file}: {name}")
                found[namesakes[0]] = Annotation(place, partial(_identity, boxes, stated_size))
                used.add(file)
    if files and not found and not find_yolo_boxes(images):
        raise InputError(
            f"{files[0]} has boxes, but its 'file_name's name no image in {root}. "
            "Give each 'file_name' as the image's path from that folder."
        )
    return Annotations("boxes", found, used) if found else None


def _is_coco(file: Path) -> bool:
    """Returns whether the file looks like COCO's. Other JSON, such as a detector's results, may lie among images."""
    text = read_text(file) if file.is_file() else ""
    return '"bbox"' in text and ('"annotations"' in text or '"images"' in text)


def _read_images(file: Path) -> list[tuple[str, TrueBoxes, PixelSize | None]]:
    """Returns each image's name, its boxes, and the size that they were drawn at."""
    content = read_json(file)
    try:
        categories = {int(category["id"]): str(category["name"]) for category in content["categories"]}
        by_image: dict[str, list[Any]] = {str(image["id"]): [] for image in content["images"]}
        for annotation in content["annotations"]:
            by_image.get(str(annotation["image_id"]), []).append(annotation)  # A subset may list fewer images.
        if content["annotations"] and not any(by_image.values()):
            raise ValueError("no annotation's image_id is among the images")
        return [
            (str(image["file_name"]), _boxes_of(by_image[str(image["id"])], categories), _stated_size(image))
            for image in content["images"]
        ]
    except KeyError as error:
        raise InputError(f"{file} has boxes, but not in COCO's format: the key {error} is missing.") from error
    except (TypeError, ValueError, AttributeError, OverflowError) as error:
        raise InputError(f"{file} has boxes, but not in COCO's format: {error}.") from error


def _stated_size(image: Any) -> PixelSize | None:
    return (int(image["width"]), int(image["height"])) if image.get("width") and image.get("height") else None


def _boxes_of(annotations: list[Any], categories: Mapping[int, str]) -> TrueBoxes:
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


def _identity(boxes: TrueBoxes, stated_size: PixelSize | None) -> str:
    return repr((boxes.corners.tolist(), boxes.classes, boxes.crowds, boxes.categories, stated_size))


def _place_boxes(
    boxes: TrueBoxes,
    stated_size: PixelSize | None,
    origin: str,
    size: PixelSize,
    placement: Placement,
    input_size: PixelSize,
) -> TrueBoxes:
    """Returns the boxes as they lie in the model's input. The image may have been scaled since it was labelled."""
    width, height = stated_size or size
    if size != (width, height) and size == (height, width):
        raise InputError(
            f"{origin} was labelled at {width}x{height}, and the image is turned: {size[0]}x{size[1]}. "
            "Label it as it is shown, or remove its EXIF rotation."
        )
    return boxes.placed(Placement(size[0] / width, size[1] / height, 0, 0)).placed(placement)
