"""Reads folders of images or sounds, and files of text."""

from collections.abc import Container, Sequence
from functools import cache, partial
from pathlib import Path

from onnx_amp.exporters.preprocess import Modality
from onnx_amp.files import name_under, sha256
from onnx_amp.samples.annotations import Annotations
from onnx_amp.samples.coco import coco_files, find_coco_boxes
from onnx_amp.samples.images import page_count, read_image
from onnx_amp.samples.json_files import json_entries, json_lines
from onnx_amp.samples.label_tables import TableLabels, read_labels
from onnx_amp.samples.masks import find_masks
from onnx_amp.samples.media import Media, MediaItem, text_item
from onnx_amp.samples.rows import read_lines, trimmed
from onnx_amp.samples.sounds import read_sound
from onnx_amp.samples.text_tables import read_text_table
from onnx_amp.samples.texts import from_records, text_rows
from onnx_amp.samples.yolo import find_yolo_boxes, yolo_files
from onnx_amp.text import counted, some

TABLE_SUFFIXES = (".csv", ".tsv")
SUFFIXES: dict[Modality, tuple[str, ...]] = {
    "image": (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".webp", ".gif", ".tif", ".tiff", ".ppm", ".pgm"),
    "audio": (".wav",),
    "text": (".txt", ".jsonl", *TABLE_SUFFIXES),
}


def read_media(
    root: Path, files: Sequence[Path], modality: Modality, class_names: Sequence[str], table: Path | None = None
) -> Media:
    """Reads the files under `root`. Images and sounds are labelled by `table`, by boxes or masks, or by folder."""
    if modality == "text":
        return _from_text_files(root, files, class_names)
    if modality == "image" and not table and root.is_dir() and (annotations := find_annotations(root, files)):
        return _from_annotated_images(root, [file for file in files if file not in annotations.files], annotations)
    labels, are_transcripts = (
        read_labels(table, files, class_names) if table else TableLabels(_folder_labels(root, files))
    )
    files, notes = _keep_labelled(files, labels or set(files), "file", "label")
    items = [item for file in files for item in _items_in(file, name_under(file, root), modality, labels.get(file))]
    kind = "transcripts" if are_transcripts else None
    return Media(
        str(table or root), modality, items, notes=notes, labels_are_names=are_transcripts, annotated_with=kind
    )


def find_annotations(root: Path, images: Sequence[Path]) -> Annotations | None:
    return find_masks(root, images) or find_coco_boxes(root, images) or find_yolo_boxes(images)


def annotation_files(root: Path, images: Sequence[Path]) -> list[Path]:
    """Returns every file that `find_annotations` may read besides the images. Some may lie outside `root`."""
    return [*coco_files(root), *(file for image in images for file in yolo_files(image))]


def _items_in(file: Path, name: str, modality: Modality, label: str | None) -> list[MediaItem]:
    """Returns an item for each page of an image. A labelled file is one item, as its label need not fit every page."""
    identity = cache(partial(sha256, file))
    if modality == "audio":
        return [MediaItem(name, partial(read_sound, file), identity, label)]
    if label is not None or (pages := page_count(file)) == 1:
        return [MediaItem(name, partial(read_image, file), identity, label)]
    return [MediaItem(f"{name}, page {page + 1}", partial(read_image, file, page), identity) for page in range(pages)]


def _from_annotated_images(root: Path, images: Sequence[Path], annotations: Annotations) -> Media:
    images, notes = _keep_labelled(images, annotations.by_image, "image", annotations.kind)
    items = [
        MediaItem(
            name_under(image, root),
            partial(read_image, image),
            partial(sha256, image),
            annotation=annotations.by_image[image],
        )
        for image in images
    ]
    return Media(
        str(root),
        "image",
        items,
        notes=[*notes, *annotations.notes],
        annotated_with=annotations.kind,
        annotation_files=annotations.files,
    )


def _keep_labelled(
    files: Sequence[Path], known: Container[Path], noun: str, truth: str
) -> tuple[list[Path], list[str]]:
    """Returns the files whose truth is known, and a note on the others."""
    others = [file.name for file in files if file not in known]
    notes = [f"Left out {counted(len(others), noun)} with no {truth}: {some(others)}."] if others else []
    return [file for file in files if file in known], notes


def _from_text_files(root: Path, files: Sequence[Path], class_names: Sequence[str]) -> Media:
    """Reads a text from each line, row or JSON object. In class folders, each .txt file is one text."""
    labels = _folder_labels(root, files)
    items: list[MediaItem] = []
    notes: list[str] = []
    kind = None
    for file in files:
        name = name_under(file, root)
        if file in labels and file.suffix.casefold() == ".txt":
            items.append(text_item(name, trimmed("\n".join(read_lines(file))), labels[file]))
        else:
            texts = _read_texts(file, name, class_names)
            items += texts.items
            notes += texts.notes
            kind = kind or texts.annotated_with
    return Media(str(root), "text", items, notes=notes, annotated_with=kind)


def _read_texts(path: Path, name: str, class_names: Sequence[str]) -> Media:
    """Returns a text for each line, row or JSON entry. `name` is what reports call the file."""
    match path.suffix.casefold():
        case ".csv" | ".tsv":
            return read_text_table(path, name, class_names)
        case ".jsonl":
            numbered = json_lines(path, map(trimmed, read_lines(path)))
            return from_records(((f"{name}:{line}", entry) for line, entry in numbered), str(path))
        case ".json":
            rows = (row for entry in json_entries(path) for row in text_rows(entry))
            return from_records(((f"{name}[{index}]", row) for index, row in enumerate(rows)), str(path))
    lines = enumerate(map(trimmed, read_lines(path)), start=1)
    return Media(str(path), "text", [text_item(f"{name}:{line}", text) for line, text in lines if text])


def _folder_labels(root: Path, files: Sequence[Path]) -> dict[Path, str]:
    """Returns each file's class folder, which lies at the first level where the files' paths differ.

    A level of splits, such as train/ and val/, is passed over. There are no labels unless most files are in folders.
    """
    folders = {file: file.relative_to(root).parts[:-1] for file in files}
    nested = {file: parts for file, parts in folders.items() if parts}
    if len(nested) * 2 <= len(files):
        return {}
    for depth in range(min(map(len, nested.values()))):
        labels = {file: parts[depth] for file, parts in nested.items()}
        names = {label.casefold() for label in labels.values()}
        if len(names) > 1 and not names <= {"train", "val", "valid", "validation", "test"}:
            return labels
    return {}
