"""Reads folders of images or sounds, and files of text."""

from collections.abc import Container, Sequence
from functools import cache, partial
from pathlib import Path

from onnx_amp.exporters.preprocess import Modality
from onnx_amp.files import name_under, sha256
from onnx_amp.samples.annotations import Annotations, find_annotations
from onnx_amp.samples.images import page_count, read_image
from onnx_amp.samples.media import Item, Media, text_item
from onnx_amp.samples.rows import read_lines, trimmed
from onnx_amp.samples.sounds import read_sound
from onnx_amp.samples.tables import Labels, read_labels
from onnx_amp.samples.texts import read_texts
from onnx_amp.text import counted, some

TABLE_SUFFIXES = (".csv", ".tsv")
SUFFIXES: dict[Modality, tuple[str, ...]] = {
    "image": (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".webp", ".gif", ".tif", ".tiff", ".ppm", ".pgm"),
    "audio": (".wav",),
    "text": (".txt", ".jsonl", *TABLE_SUFFIXES),
}


def from_files(
    root: Path, files: Sequence[Path], modality: Modality, table: Path | None, class_names: Sequence[str]
) -> Media:
    """Reads the images or sounds under `root`, labelled by `table`, by boxes or masks, or else by their folders."""
    if modality == "image" and not table and root.is_dir() and (annotations := find_annotations(root, files)):
        return _annotated(root, [file for file in files if file not in annotations.files], annotations)
    labels, are_transcripts = read_labels(table, files, class_names) if table else Labels(_folder_labels(root, files))
    files, notes = _those_with(files, labels or set(files), "file", "label")
    items = [item for file in files for item in _items(file, name_under(file, root), modality, labels.get(file))]
    kind = "transcripts" if are_transcripts else None
    return Media(
        str(table or root), modality, items, notes=notes, labels_are_names=are_transcripts, annotated_with=kind
    )


def _items(file: Path, name: str, modality: Modality, label: str | None) -> list[Item]:
    """Each page of an image is a sample, unless the file has a label, which need not hold for every page."""
    identity = cache(partial(sha256, file))
    if modality == "audio":
        return [Item(name, partial(read_sound, file), identity, label)]
    if label is not None or (pages := page_count(file)) == 1:
        return [Item(name, partial(read_image, file), identity, label)]
    return [Item(f"{name}, page {page + 1}", partial(read_image, file, page), identity) for page in range(pages)]


def _annotated(root: Path, images: Sequence[Path], annotations: Annotations) -> Media:
    images, notes = _those_with(images, annotations.by_image, "image", annotations.kind)
    items = [
        Item(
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


def _those_with(files: Sequence[Path], known: Container[Path], noun: str, truth: str) -> tuple[list[Path], list[str]]:
    """Returns the files whose truth is known, and a note on the others."""
    others = [file.name for file in files if file not in known]
    notes = [f"Left out {counted(len(others), noun)} with no {truth}: {some(others)}."] if others else []
    return [file for file in files if file in known], notes


def from_text_files(root: Path, files: Sequence[Path], class_names: Sequence[str]) -> Media:
    """Reads a text from each line, row or JSON object. In class folders, each .txt file is one text."""
    labels = _folder_labels(root, files)
    items: list[Item] = []
    notes: list[str] = []
    kind = None
    for file in files:
        name = name_under(file, root)
        if file in labels and file.suffix.casefold() == ".txt":
            items.append(text_item(name, trimmed("\n".join(read_lines(file))), labels[file]))
        else:
            texts = read_texts(file, name, class_names)
            items += texts.items
            notes += texts.notes
            kind = kind or texts.annotated_with
    return Media(str(root), "text", items, notes=notes, annotated_with=kind)


def _folder_labels(root: Path, files: Sequence[Path]) -> dict[Path, str]:
    """Class folders are those at the first level where the files part ways."""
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
