"""Finds the PNG masks that label a folder's images, and reads them."""

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from onnx_amp.errors import InputError
from onnx_amp.exporters.preprocess import Placement
from onnx_amp.files import name_under, sha256
from onnx_amp.samples.annotations import Annotation, Annotations, PixelSize
from onnx_amp.samples.images import opened_image
from onnx_amp.text import counted, some

_MASK_FOLDERS = ("masks", "mask", "labels", "annotations", "segmentationclass")
_IMAGE_FOLDERS = frozenset({"images", "image", "imgs", "img", "jpegimages"})
_OPPOSITE_CLASS = re.compile(rf"(no|non|not|un|without)[ _-]?({'|'.join(_MASK_FOLDERS)})")  # as in "no_mask"
_MOST_PROBED = 16  # files in each folder
_FEW_VALUES = 32
# In a flat image, at least this share of the pixels equal their neighbour.
_MOSTLY_FLAT = 0.8


def find_masks(root: Path, files: Sequence[Path]) -> Annotations | None:
    """Returns the mask of each image among the `files`, or None if no image has one.

    A folder's name is not enough, since "mask" may be a class. Its files must share their names with images
    elsewhere, and must hold labels.
    """
    folders = {file: [part.casefold() for part in file.relative_to(root).parts[:-1]] for file in files}
    by_mask_folder: dict[Path, list[Path]] = defaultdict(list)
    images_by_stem: dict[str, list[Path]] = defaultdict(list)
    for file, parts in folders.items():
        depth = next((depth for depth, part in enumerate(parts) if part in _MASK_FOLDERS), None)
        if depth is not None and file.suffix.casefold() == ".png":
            by_mask_folder[file.parents[len(parts) - 1 - depth]].append(file)
        elif not any(map(_OPPOSITE_CLASS.fullmatch, parts)):
            images_by_stem[file.stem].append(file)

    masks: set[Path] = set()
    for held in by_mask_folder.values():
        paired = [file for file in held if file.stem in images_by_stem]
        # Drawings look like labels, but then so do those of the other classes.
        others = [images_by_stem[file.stem][0] for file in paired]
        are_classes = all(folders[file] and _IMAGE_FOLDERS.isdisjoint(folders[file]) for file in others)
        if _hold_labels(paired) and not (are_classes and _hold_labels(others)):
            masks.update(held)

    pairs = _pair_with_images(masks, images_by_stem, folders, root)
    found = {image: Annotation(partial(_read_mask, mask), partial(sha256, mask)) for image, mask in pairs.items()}
    unpaired = [name_under(mask, root) for mask in sorted(masks - set(pairs.values()))]
    notes = [f"Left out {counted(len(unpaired), 'mask')} with no image: {some(unpaired)}."] if unpaired else []
    return Annotations("masks", found, masks, notes) if found else None


def _pair_with_images(
    masks: set[Path], images_by_stem: dict[str, list[Path]], folders: dict[Path, list[str]], root: Path
) -> dict[Path, Path]:
    """Returns each image's mask, which has the same stem and the most folder names in common with it.

    The stem is not enough, since the same names recur under train/ and val/, or under each video's folder.
    """

    def nearness(image: Path, mask: Path) -> int:
        return len(set(folders[image]) & set(folders[mask]))

    choices: dict[Path, list[Path]] = defaultdict(list)
    for mask in sorted(masks):
        nearest = max((nearness(image, mask) for image in images_by_stem[mask.stem]), default=0)
        for image in images_by_stem[mask.stem]:
            if nearness(image, mask) == nearest:
                choices[image].append(mask)
    pairs = {}
    for image, found in choices.items():
        best, *others = sorted(found, key=lambda mask: -nearness(image, mask))
        if others and nearness(image, others[0]) == nearness(image, best):
            raise InputError(f"{image} has two masks: {best} and {others[0]}. Keep one of those folders in {root}.")
        pairs[image] = best
    return pairs


def _hold_labels(files: Sequence[Path]) -> bool:
    """Returns whether the files look like masks, which have few values or flat regions. A photo has neither.

    A blank file is no evidence either way, so at least one file must have regions.
    """
    has_regions = False
    for file in files[:: len(files) // _MOST_PROBED + 1]:
        values = _read_pixels(file)
        first = values[..., 0] if values.ndim == 3 else values
        is_flat = first.shape[1] > 1 and (first[:, 1:] == first[:, :-1]).mean() >= _MOSTLY_FLAT
        if not is_flat and len(np.unique(first)) > _FEW_VALUES:
            return False
        has_regions |= bool((values != values[0, 0]).any())
    return has_regions


def _read_pixels(path: Path) -> NDArray[np.int32]:
    """Returns the pixels' values. For a palette image, these are the indices."""
    with opened_image(path) as stored:
        return np.asarray(stored).astype(np.int32)


def _read_mask(path: Path, size: PixelSize, placement: Placement, input_size: PixelSize) -> NDArray[np.int32]:
    """Returns the mask as it lies in the model's input, with -1 where the image is padded."""
    mask = _read_pixels(path)
    if mask.ndim == 3:
        if (mask[..., 1:3] != mask[..., :1]).any() and mask.shape[2] > 2:
            raise InputError(f"The mask {path} is in colour. Save it with a class index for each pixel.")
        mask = mask[..., 0]
    if mask.shape[::-1] != size:
        raise InputError(
            f"The mask {path} is {mask.shape[1]}x{mask.shape[0]}, and its image is {size[0]}x{size[1]}. "
            "Save both at one size."
        )
    columns, rows = (
        np.floor((np.arange(input_size[axis]) + 0.5 - placement[axis + 2]) / placement[axis]).astype(int)
        for axis in (0, 1)
    )
    inside = ((rows >= 0) & (rows < size[1]))[:, None] & ((columns >= 0) & (columns < size[0]))
    return np.where(inside, mask[rows.clip(0, size[1] - 1)][:, columns.clip(0, size[0] - 1)], -1).astype(np.int32)
