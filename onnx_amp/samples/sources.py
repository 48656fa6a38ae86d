"""Works out what the user's data is, and opens it."""

import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from onnx_amp.errors import InputError, near_names
from onnx_amp.exporters.preprocess import Modality, Preprocessor
from onnx_amp.files import StrPath, in_home, real_path
from onnx_amp.graph.interface import TensorSpec
from onnx_amp.options.scripts import Script, function_from, user_code, working_folder_kept
from onnx_amp.samples import batches, builtin, bundles, media, media_files, texts
from onnx_amp.samples.annotations import annotation_files
from onnx_amp.samples.feeds import Bundle
from onnx_amp.samples.json_files import json_entries, json_lines
from onnx_amp.samples.media import Media
from onnx_amp.samples.noise import random_samples
from onnx_amp.samples.sample import Samples
from onnx_amp.text import counted, some

Data = StrPath | Samples | Mapping[str, Any] | Iterable[Any] | Callable[[], Iterable[Any]]
"""A path, a built-in set's name, arrays by input name, an iterable of those, or a function that gives one."""

BATCH_SIZE = 8
BUILT_IN = ("random", *builtin.SETS)

_READERS = {".npz": bundles.from_npz, ".npy": bundles.from_npy, ".json": bundles.from_json}
_PICKLES = (".pkl", ".pickle", ".pt", ".pth", ".joblib")
_MEDIA_SUFFIXES = tuple(itertools.chain(*media_files.SUFFIXES.values()))
_LITTER = (".DS_Store", "__MACOSX", "__pycache__", "Thumbs.db", "desktop.ini", ".last-good")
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
    samples = opener.named(data) if isinstance(data, str | os.PathLike) else opener.python(data, "the given data")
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
        files = _files_under(path)
        has_arrays = bool(_with_suffix(files, [".npz", ".npy"]))  # which come before any JSON
        yield from _with_suffix(files, [".npz", ".npy", ".pb", *_MEDIA_SUFFIXES, *([] if has_arrays else [".json"])])
        if images := _with_suffix(files, media_files.SUFFIXES["image"]):
            yield from annotation_files(path, images)
    elif path.suffix.casefold() in media_files.TABLE_SUFFIXES:  # it may list the images or sounds beside it
        yield from _with_suffix(_files_under(path.parent), [*media_files.SUFFIXES["image"], ".wav"])


class _Opener:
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

    def named(self, data: StrPath) -> Samples:
        require_data(data)
        text = os.fspath(data)
        path = in_home(text)
        if script := Script.parse(text):
            with function_from(Script(script.path, script.function or "load_data")) as function:
                return self.python(function, text)
        # The user's own ./photos comes before the built-in set, which builtin:photos always means.
        if text and os.path.exists(path):
            return self._folder(path) if path.is_dir() else self._file(path)
        name = text.removeprefix("builtin:")
        if name == "random":
            return random_samples(self._inputs, self._limit)
        return self._media(builtin.SETS[name](self._limit))

    @working_folder_kept()
    def python(self, data: Any, origin: str) -> Samples:
        if callable(data) and not isinstance(data, Iterable):
            with user_code(origin):
                data = data()
            data = _guarded(data, origin) if isinstance(data, Iterator) else data
        if self._modality == "text" and isinstance(data, np.ndarray) and data.dtype.kind in "UO":
            data = data.tolist()
        if isinstance(data, Mapping) and self._is_text(data):
            data = [data]
        if isinstance(data, Mapping) or hasattr(data, "__array__"):
            return self._arrays([bundles.from_object("data", data, self._inputs)], origin, self._batch_size)
        if not isinstance(data, Iterable) or isinstance(data, str | bytes):
            raise InputError(f"Expected dicts of arrays from {origin}, but got a {type(data).__name__}.")
        if isinstance(data, list | tuple):
            first = list(data[:1])
        else:
            entries = bundles.bounded(data, self._limit)
            first = list(itertools.islice(entries, 1))
            data = itertools.chain(first, entries)
        if first and (isinstance(first[0], str) or self._is_text(first[0])):
            return self._texts(data, origin)
        return self._arrays(bundles.from_objects(data, self._inputs), origin, None)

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

    def _texts(self, data: Iterable[Any], origin: str) -> Samples:
        rows = (row for entry in data for row in texts.rows_of(entry))
        named = ((f"text {index}", row) for index, row in enumerate(itertools.islice(rows, self._limit)))
        return self._media(texts.from_records(named, origin))

    def _file(self, path: Path) -> Samples:
        suffix = path.suffix.casefold()
        if suffix == ".json" and self._holds_texts(path):
            return self._media(self._read_media(path, [path], "text"))
        if suffix == ".jsonl" and self._holds_arrays(path):
            return self._arrays(bundles.from_json_lines(path, self._inputs), str(path), self._batch_size)
        if suffix in _READERS:
            return self._arrays(_READERS[suffix]([path], path, self._inputs), str(path), self._batch_size)
        if suffix == ".pb":
            return self._arrays(bundles.from_test_data([path], path.parent, self._inputs), str(path), None)
        modality = self._modality
        if suffix in media_files.TABLE_SUFFIXES and modality in ("image", "audio"):
            files = _with_suffix(_files_under(path.parent), media_files.SUFFIXES[modality])
            if not files:
                raise InputError(f"There are no {modality} files in the folder of {path}.")
            return self._media(self._read_media(path.parent, files, modality, path))
        for modality, suffixes in media_files.SUFFIXES.items():
            if suffix in suffixes:
                return self._media(self._read_media(path, [path], modality))
        if suffix in _PICKLES:
            raise InputError(f"{path} is a pickle, which is never loaded. Save it with np.savez(file, **feeds).")
        raise InputError(
            f"Cannot read samples from {path}. Use .npz, .npy, Polygraphy's .json, a load_data() script, "
            "a folder of ONNX test data, or with a recipe, images, .wav files or a .txt file."
        )

    def _folder(self, root: Path) -> Samples:
        files, unread = _listing(root)
        if found := self._media_among(root, files, unread, [self._modality] if self._modality else []):
            return found
        if chosen := [file for file in files if bundles.is_test_input(file)]:
            samples = self._arrays(bundles.from_test_data(chosen, root, self._inputs), str(root), None)
            strays = [file for file in files if not bundles.is_test_input(file) and not file.match("output_*.pb")]
            return replace(samples, notes=[*samples.notes, *_skipped(root, strays, unread)])
        for suffix, read in _READERS.items():
            if chosen := _with_suffix(files, [suffix]):
                if suffix == ".json" and len(chosen) < len(_with_suffix(files, media_files.SUFFIXES["image"])):
                    break  # annotations beside images
                samples = self._arrays(read(chosen, root, self._inputs), str(root), self._batch_size)
                return replace(samples, notes=[*samples.notes, *_skipped(root, set(files) - set(chosen), unread)])
        if found := self._media_among(root, files, unread, ["image", "audio"]):
            return found
        held = f"only {some([file.name for file in files])}" if files else "no files"
        raise InputError(f"There are no samples in {root}: it holds {held}.")

    def _media_among(
        self, root: Path, files: list[Path], unread: list[Path], modalities: Sequence[Modality]
    ) -> Samples | None:
        has_arrays = bool(_with_suffix(files, [".npz", ".npy"]))
        for modality in modalities:
            chosen = _with_suffix(files, media_files.SUFFIXES[modality])
            if modality == "text":
                chosen = [file for file in chosen if file.stem.casefold() not in ("readme", "license")]
                if not (chosen or has_arrays or any(map(bundles.is_test_input, files))):
                    chosen = list(filter(self._holds_texts, _with_suffix(files, [".json"])))
            if chosen and not (modality == "text" and has_arrays):
                table = None if modality == "text" else _label_table(root, files)
                found = self._read_media(root, chosen, modality, table)
                used = {file.absolute() for file in found.annotation_files}
                strays = {file for file in files if file.absolute() not in used} - {*chosen, table}
                return self._media(replace(found, notes=[*found.notes, *_skipped(root, strays, unread)]))
        return None

    def _read_media(self, root: Path, files: list[Path], modality: Modality, table: Path | None = None) -> Media:
        if modality == "text":
            return media_files.from_text_files(root, files, self._class_names)
        return media_files.from_files(root, files, modality, table, self._class_names)

    def _arrays(self, found: Iterable[Bundle], origin: str, batch_size: int | None) -> Samples:
        return batches.array_samples(found, self._inputs, origin, batch_size=batch_size, limit=self._limit)

    def _media(self, found: Media) -> Samples:
        return media.media_samples(
            found, self._inputs, self._preprocessor, batch_size=self._batch_size, limit=self._limit
        )


def _label_table(root: Path, files: list[Path]) -> Path | None:
    beside = {file.name.casefold(): file for file in files if file.parent == root}
    return next((beside[name] for name in _LABEL_TABLES if name in beside), None)


def _guarded(entries: Iterator[Any], origin: str) -> Iterator[Any]:
    """Guards each draw, and not the work that is done between two draws."""
    while True:
        with user_code(origin):
            drawn = list(itertools.islice(entries, 1))
        if not drawn:
            return
        yield drawn.pop()


def _files_under(root: Path) -> list[Path]:
    return _listing(root)[0]


def _listing(root: Path) -> tuple[list[Path], list[Path]]:
    """Returns the files, with 2 before 10, and the files and folders that are hidden or cannot be listed.

    Linked folders are followed once, since data sets use them.
    """
    files, unread, seen = [], [], set()
    walk = os.walk(root, followlinks=True, onerror=lambda error: unread.append(Path(error.filename)))
    for folder, subfolders, names in walk:
        if (real := real_path(folder)) in seen:
            subfolders.clear()
            continue
        seen.add(real)
        unread += [Path(folder, name) for name in (*subfolders, *names) if name[0] == "." and not _is_litter(name)]
        subfolders[:] = sorted(filter(_is_visible, subfolders))
        files += [Path(folder, name) for name in filter(_is_visible, names)]
    return sorted(files, key=lambda file: re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(file))), unread


def _is_litter(name: str) -> bool:
    """Operating systems and tools leave these, and the user never gave them."""
    return name.startswith(("._", ".git", ".onnx_amp")) or name in _LITTER


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and not _is_litter(name)


def _with_suffix(files: Sequence[Path], suffixes: Sequence[str]) -> list[Path]:
    return [file for file in files if file.suffix.casefold() in suffixes]


def _skipped(root: Path, strays: Iterable[Path], unread: Iterable[Path]) -> list[str]:
    notes = []
    for paths, noun in (strays, "other file"), (unread, "hidden or unreadable name"):
        if names := sorted(path.relative_to(root).as_posix() for path in paths):
            notes.append(f"Skipped {counted(len(names), noun)} in {root}: {some(names)}.")
    return notes
