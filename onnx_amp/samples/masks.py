"""Finds the PNG masks that label a folder's images, and reads them."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from onnx_amp.errors import InputError
from onnx_amp.exporters.preprocess import Placement
from onnx_amp.samples.images import opened_image

_FOLDERS = ("masks", "mask", "labels", "annotations", "segmentationclass")
_IMAGES = frozenset({"images", "image", "imgs", "img", "jpegimages"})
_OPPOSITE = re.compile(rf"(no|non|not|un|without)[ _-]?({'|'.join(_FOLDERS)})")
_PROBED = 16  # files of a folder
_FEW_VALUES = 32
_MOSTLY_FLAT = 0.8  # of the pixels equal their neighbour


def find_masks(root: Path, files: Sequence[Path]) -> tuple[dict[Path, Path], set[Path]]:
    """Returns each image's mask, and all the files that are masks.

    A folder's name is not enough, since "mask" may be a class. Its files must share their names with images
    elsewhere, and must hold labels.
    """
    folders = {file: [part.casefold() for part in file.relative_to(root).parts[:-1]] for file in files}
    by_folder: dict[Path, list[Path]] = defaultdict(list)
    images: dict[str, list[Path]] = defaultdict(list)
    for file, parts in folders.items():
        depth = next((depth for depth, part in enumerate(parts) if part in _FOLDERS), None)
        if depth is not None and file.suffix.casefold() == ".png":
            by_folder[file.parents[len(parts) - 1 - depth]].append(file)
        elif not any(map(_OPPOSITE.fullmatch, parts)):  # "no_mask" is the other class
            images[file.stem].append(file)

    masks: set[Path] = set()
    for held in by_folder.values():
        paired = [file for file in held if file.stem in images]
        # Drawings look like labels, but then so do those of the other classes.
        others = [images[file.stem][0] for file in paired]
        are_classes = all(folders[file] and _IMAGES.isdisjoint(folders[file]) for file in others)
        if _hold_labels(paired) and not (are_classes and _hold_labels(others)):
            masks.update(held)

    def nearness(image: Path, mask: Path) -> int:
        return len(set(folders[image]) & set(folders[mask]))

    # Under train/ and val/, or under each video's folder, the same names recur.
    choices: dict[Path, list[Path]] = defaultdict(list)
    for mask in sorted(masks):
        nearest = max((nearness(image, mask) for image in images[mask.stem]), default=0)
        for image in images[mask.stem]:
            if nearness(image, mask) == nearest:
                choices[image].append(mask)
    pairs = {}
    for image, found in choices.items():
        best, *others = sorted(found, key=lambda mask: -nearness(image, mask))
        if others and nearness(image, others[0]) == nearness(image, best):
            raise InputError(f"{image} has two masks: {best} and {others[0]}. Keep one of those folders in {root}.")
        pairs[image] = best
    return {file: pairs[file] for file in files if file in pairs}, masks


def _hold_labels(files: Sequence[Path]) -> bool:
    """Labels have few values or lie in flat regions, and a photo does neither. A blank file shows nothing."""
    has_regions = False
    for file in files[:: len(files) // _PROBED + 1]:
        values = _values(file)
        first = values[..., 0] if values.ndim == 3 else values
        is_flat = first.shape[1] > 1 and (first[:, 1:] == first[:, :-1]).mean() >= _MOSTLY_FLAT
        if not is_flat and len(np.unique(first)) > _FEW_VALUES:
            return False
        has_regions |= bool((values != values[0, 0]).any())
    return has_regions


def _values(path: Path) -> NDArray[np.int32]:
    """Returns the pixels' values. For a palette image, these are the indices."""
    with opened_image(path) as stored:
        return np.asarray(stored).astype(np.int32)


def read_mask(path: Path, size: tuple[int, int], placement: Placement, fed: tuple[int, int]) -> NDArray[np.int32]:
    """Returns the mask as it lies in the model's input, with -1 where the image is padded."""
    mask = _values(path)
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
        np.floor((np.arange(fed[axis]) + 0.5 - placement[axis + 2]) / placement[axis]).astype(int) for axis in (0, 1)
    )
    inside = ((rows >= 0) & (rows < size[1]))[:, None] & ((columns >= 0) & (columns < size[0]))
    return np.where(inside, mask[rows.clip(0, size[1] - 1)][:, columns.clip(0, size[0] - 1)], -1).astype(np.int32)
