"""Works out what the user's data is, and opens it."""

import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from onnx_amp.errors import InputError, near_names
from onnx_amp.exporters.preprocess import Modality, Preprocessor
from onnx_amp.files import StrPath, in_home
from onnx_amp.graph.interface import TensorSpec
from onnx_amp.options.scripts import Script, function_from, user_code, working_folder_kept
from onnx_amp.samples import batches, builtin, bundles, media, texts
from onnx_amp.samples.feeds import Bundle
from onnx_amp.samples.folders import SampleFolder, list_folder
from onnx_amp.samples.json_files import json_entries, json_lines
from onnx_amp.samples.media import Media
from onnx_amp.samples.media_files import SUFFIXES, TABLE_SUFFIXES, annotation_files, read_media
from onnx_amp.samples.noise import random_samples
from onnx_amp.samples.sample import Data, Samples
from onnx_amp.text import some

BATCH_SIZE = 8
BUILT_IN = ("random", *builtin.SETS)

_ARRAY_READERS = {".npz": bundles.from_npz, ".npy": bundles.from_npy, ".json": bundles.from_json}
_PICKLES = (".pkl", ".pickle", ".pt", ".pth", ".joblib")
_MEDIA_SUFFIXES = tuple(itertools.chain(*SUFFIXES.values()))
_MOST_GENERATED = 10_000  # An endless generator must not fill the disk.
_LABEL_TABLES = ("labels.csv", "labels.tsv", "label.csv", "metadata.csv")


def open_samples(
    data: Data,
    inputs: Sequence[TensorSpec],
    *,
    preprocessor: Preprocessor | None = None,
    batch_size: int = BATCH_SIZE,
    limit: int | None = None,
) -> Samples:
    """Opens samples for a model with these inputs. `limit` counts images, texts or sounds, or else samples."""
    if isinstance(data, Samples):
        return data
    if batch_size < 1 or (limit is not None and limit < 1):
        raise InputError("The batch size and the number of samples must be at least 1.")
    opener = _Opener(inputs, preprocessor, batch_size, limit)
    samples = (
        opener.open_named(data) if isinstance(data, str | os.PathLike) else opener.open_object(data, "the given data")
    )
    if not len(samples):
        raise InputError(f"There are no samples in {samples.description}.")
    return samples


def require_data(data: object) -> None:
    """Refuses a name that stands for no file and no built-in set."""
    if not isinstance(data, str | os.PathLike):
        return
    text = os.fspath(data)
    script, name = Script.parse(text), text.removeprefix("builtin:")
    if name not in BUILT_IN and not (text and os.path.exists(script.path if script else in_home(text))):
        raise InputError(
            f"There is no file or folder {text!r}, and the built-in sets are {', '.join(BUILT_IN)}."
            f"{near_names(name, BUILT_IN) if name.isalpha() else ''}"
        )


def sample_files(data: object) -> Iterator[Path]:
    """Yields every file that opening `data` may read."""
    if not isinstance(data, str | os.PathLike) or not (text := os.fspath(data)):
        return
    script, path = Script.parse(text), in_home(text)
    yield from script.files() if script else [path]
    if os.path.isdir(path):
        folder = list_folder(path)
        unless_arrays = [] if folder.has_arrays else [".json"]  # Arrays are preferred to any JSON.
        yield from folder.with_suffix(".npz", ".npy", ".pb", *_MEDIA_SUFFIXES, *unless_arrays)
        if images := folder.with_suffix(*SUFFIXES["image"]):
            yield from annotation_files(path, images)
    elif path.suffix.casefold() in TABLE_SUFFIXES:  # A table may list the images or sounds beside it.
        yield from list_folder(path.parent).with_suffix(*SUFFIXES["image"], *SUFFIXES["audio"])


class _Opener:
    """Opens each kind of data for one model."""

    def __init__(
        self,
        inputs: Sequence[TensorSpec],
        preprocessor: Preprocessor | None,
        batch_size: int,
        limit: int | None,
    ) -> None:
        self._inputs, self._preprocessor = inputs, preprocessor
        self._batch_size, self._limit = batch_size, limit
        self._modality = preprocessor.modality if preprocessor else None
        self._class_names = preprocessor.class_names if preprocessor else ()

    def open_named(self, data: StrPath) -> Samples:
        """Opens a script, a file, a folder or a built-in set."""
        require_data(data)
        text = os.fspath(data)
        path = in_home(text)
        if script := Script.parse(text):
            with function_from(Script(script.path, script.function or "load_data")) as function:
                return self.open_object(function, text)
        # The user's own ./photos comes before the built-in set, which builtin:photos always means.
        if os.path.exists(path):
            return self._open_folder(list_folder(path)) if path.is_dir() else self._open_file(path)
        name = text.removeprefix("builtin:")
        if name == "random":
            return random_samples(self._inputs, self._limit)
        return self._media_samples(builtin.SETS[name](self._limit))

    @working_folder_kept()
    def open_object(self, data: Any, origin: str) -> Samples:
        """Opens arrays or texts that are given in Python, or a function that returns them."""
        if callable(data) and not isinstance(data, Iterable):
            with user_code(origin):
                data = data()
            data = _guarded(data, origin) if isinstance(data, Iterator) else data
        if self._modality == "text" and isinstance(data, np.ndarray) and data.dtype.kind in "UO":
            data = data.tolist()
        if isinstance(data, Mapping) and self._is_text(data):
            data = [data]
        if isinstance(data, Mapping) or hasattr(data, "__array__"):
            return self._array_samples([bundles.from_object("data", data, self._inputs)], origin, self._batch_size)
        if not isinstance(data, Iterable) or isinstance(data, str | bytes):
            raise InputError(f"Expected dicts of arrays from {origin}, but got a {type(data).__name__}.")
        if isinstance(data, list | tuple):
            first = list(data[:1])
        else:
            entries = _bounded(data, self._limit)
            first = list(itertools.islice(entries, 1))
            data = itertools.chain(first, entries)
        if first and (isinstance(first[0], str) or self._is_text(first[0])):
            return self._open_texts(data, origin)
        return self._array_samples(bundles.from_objects(data, self._inputs), origin, None)

    def _is_text(self, entry: Any) -> bool:
        return self._modality == "text" and texts.is_text(entry, [spec.name for spec in self._inputs])

    def _holds_texts(self, json_file: Path) -> bool:
        return self._modality == "text" and any(map(self._is_text, json_entries(json_file)[:1]))

    def _holds_arrays(self, jsonl_file: Path) -> bool:
        """Returns whether the first line names an input and has no text. The reader of texts reports a bad file."""
        first = None
        with suppress(OSError, InputError), jsonl_file.open("rb") as file:
            _, first = next(json_lines(jsonl_file, file), (0, None))
        keys = list(first) if isinstance(first, dict) else []
        return any(spec.name in keys for spec in self._inputs) and not texts.text_columns(keys)

    def _open_texts(self, data: Iterable[Any], origin: str) -> Samples:
        rows = (row for entry in data for row in texts.text_rows(entry))
        records = ((f"text {index}", row) for index, row in enumerate(itertools.islice(rows, self._limit)))
        return self._media_samples(texts.from_records(records, origin))

    def _open_file(self, path: Path) -> Samples:
        suffix = path.suffix.casefold()
        if suffix == ".json" and self._holds_texts(path):
            return self._media_samples(read_media(path, [path], "text", self._class_names))
        if suffix == ".jsonl" and self._holds_arrays(path):
            return self._array_samples(bundles.from_json_lines(path, self._inputs), str(path), self._batch_size)
        if suffix in _ARRAY_READERS:
            return self._array_samples(_ARRAY_READERS[suffix]([path], path, self._inputs), str(path), self._batch_size)
        if suffix == ".pb":
            return self._array_samples(bundles.from_test_data([path], path.parent, self._inputs), str(path), None)
        modality = self._modality
        if suffix in TABLE_SUFFIXES and modality in ("image", "audio"):
            files = list_folder(path.parent).with_suffix(*SUFFIXES[modality])
            if not files:
                raise InputError(f"There are no {modality} files in the folder of {path}.")
            return self._media_samples(read_media(path.parent, files, modality, self._class_names, path))
        for modality, suffixes in SUFFIXES.items():
            if suffix in suffixes:
                return self._media_samples(read_media(path, [path], modality, self._class_names))
        if suffix in _PICKLES:
            raise InputError(f"{path} is a pickle, which is never loaded. Save it with np.savez(file, **feeds).")
        raise InputError(
            f"Cannot read samples from {path}. Use .npz, .npy, Polygraphy's .json, a load_data() script, "
            "a folder of ONNX test data, or with a recipe, images, .wav files or a .txt file."
        )

    def _open_folder(self, folder: SampleFolder) -> Samples:
        """Opens the first kind of file that the folder has: what the preprocessor takes, arrays, images or sounds."""
        root = folder.root
        if self._modality and (found := self._open_media_in(folder, self._modality)):
            return found
        if chosen := [file for file in folder.files if bundles.is_test_input(file)]:
            samples = self._array_samples(bundles.from_test_data(chosen, root, self._inputs), str(root), None)
            outputs = [file for file in folder.files if file.match("output_*.pb")]
            return replace(samples, notes=[*samples.notes, *folder.skipped_notes([*chosen, *outputs])])
        for suffix, read in _ARRAY_READERS.items():
            if chosen := folder.with_suffix(suffix):
                if suffix == ".json" and len(chosen) < len(folder.with_suffix(*SUFFIXES["image"])):
                    break  # These are annotations beside images.
                samples = self._array_samples(read(chosen, root, self._inputs), str(root), self._batch_size)
                return replace(samples, notes=[*samples.notes, *folder.skipped_notes(chosen)])
        if found := self._open_media_in(folder, "image") or self._open_media_in(folder, "audio"):
            return found
        held = f"only {some([file.name for file in folder.files])}" if folder.files else "no files"
        raise InputError(f"There are no samples in {root}: it holds {held}.")

    def _open_media_in(self, folder: SampleFolder, modality: Modality) -> Samples | None:
        files = self._text_files(folder) if modality == "text" else folder.with_suffix(*SUFFIXES[modality])
        if not files:
            return None
        table = None if modality == "text" else _label_table(folder)
        found = read_media(folder.root, files, modality, self._class_names, table)
        used = [*files, *found.annotation_files, *([table] if table else [])]
        return self._media_samples(replace(found, notes=[*found.notes, *folder.skipped_notes(used)]))

    def _text_files(self, folder: SampleFolder) -> list[Path]:
        """Returns the files of texts, or none if the folder has arrays. JSON files are the last resort."""
        if folder.has_arrays:
            return []
        files = folder.with_suffix(*SUFFIXES["text"])
        files = [file for file in files if file.stem.casefold() not in ("readme", "license")]
        if files or any(map(bundles.is_test_input, folder.files)):
            return files
        return list(filter(self._holds_texts, folder.with_suffix(".json")))

    def _array_samples(self, found: Iterable[Bundle], origin: str, batch_size: int | None) -> Samples:
        return batches.array_samples(found, self._inputs, origin, batch_size=batch_size, limit=self._limit)

    def _media_samples(self, found: Media) -> Samples:
        return media.media_samples(
            found, self._inputs, self._preprocessor, batch_size=self._batch_size, limit=self._limit
        )


def _label_table(folder: SampleFolder) -> Path | None:
    at_the_top = {file.name.casefold(): file for file in folder.files if file.parent == folder.root}
    return next((at_the_top[name] for name in _LABEL_TABLES if name in at_the_top), None)


def _guarded(entries: Iterator[Any], origin: str) -> Iterator[Any]:
    """Yields a user's entries. Only the drawing of each counts as the user's code, and not the work in between."""
    while True:
        with user_code(origin):
            drawn = list(itertools.islice(entries, 1))
        if not drawn:
            return
        yield drawn.pop()


def _bounded(entries: Iterable[Any], limit: int | None) -> Iterator[Any]:
    """Yields the entries, and refuses a generator that seems to have no end."""
    for index, entry in enumerate(entries):
        if index == _MOST_GENERATED and limit is None and not isinstance(entries, Sized):
            raise InputError(f"The data is still going after {index:,} samples. Make it end sooner.")
        yield entry
