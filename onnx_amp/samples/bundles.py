"""Reads arrays from each kind of file, and from Python objects."""

import base64
import io
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from numpy.typing import NDArray
from onnx import numpy_helper

from onnx_amp.errors import InputError
from onnx_amp.files import name_under
from onnx_amp.graph.interface import TensorSpec
from onnx_amp.samples.feeds import LABEL_KEYS, Bundle, as_array, positional_key, required_inputs
from onnx_amp.samples.json_files import json_entries, json_lines
from onnx_amp.samples.stored import Spool, open_npy, open_npz, reading

_TEST_INPUT = re.compile(r"input_(\d+)\.pb", re.IGNORECASE)
_RESULT_KEYS = ("output", "outputs")


def from_npz(paths: Sequence[Path], root: Path, inputs: Sequence[TensorSpec]) -> Iterator[Bundle]:
    spool = Spool()
    for path in paths:
        yield Bundle(name_under(path, root), open_npz(path, spool))


def from_npy(paths: Sequence[Path], root: Path, inputs: Sequence[TensorSpec]) -> Iterator[Bundle]:
    """Groups .npy files into samples.

    Files whose names differ only by an input's name, as 7_ids.npy and 7_mask.npy do, go together.
    """
    needed = required_inputs(inputs)
    keys = sorted([*(spec.name for spec in inputs), *LABEL_KEYS], key=len, reverse=True)
    patterns = {key: _word_pattern(key) for key in keys}
    if any(patterns[spec.name].search(_as_in_file_name(path.stem)) for spec in inputs for path in paths):
        # Beside input_0.npy, output_0.npy is no sample, although its shape may fit.
        patterns |= {key: _word_pattern(key) for key in _RESULT_KEYS}
    groups: dict[tuple[Path, str], dict[str, Path]] = defaultdict(dict)
    for path in paths:
        stem = _as_in_file_name(path.stem)
        key = next((key for key, pattern in patterns.items() if pattern.search(stem)), None)
        if key and len(paths) > 1:
            group = path.parent, patterns[key].sub("", stem, count=1)
        elif path.parent.name in keys and path.parent != root and len(needed) > 1:
            # Each input has a folder of its own.
            group, key = (path.parent.parent, path.stem), path.parent.name
        elif len(needed) == 1:
            # Of images.npy and labels.npy, the first is the input whatever it is called.
            beside_labels = len(paths) == 2 and any(other.stem.casefold() in LABEL_KEYS for other in paths)
            group, key = (path.parent, "" if beside_labels else path.stem), needed[0].name
        else:
            group, key = (path.parent, ""), key or path.stem
        if groups[group].setdefault(key, path) != path:
            raise InputError(f"{groups[group][key]} and {path} both read as '{key}' of one sample. Rename one of them.")
    results = {*LABEL_KEYS, *_RESULT_KEYS} - {spec.name for spec in inputs}
    for files in groups.values():
        name = " + ".join(name_under(path, root) for key, path in files.items() if key not in results)
        first = name_under(next(iter(files.values())), root)
        yield Bundle(name or first, {key: open_npy(path) for key, path in files.items()})


def from_json(paths: Sequence[Path], root: Path, inputs: Sequence[TensorSpec]) -> Iterator[Bundle]:
    """Reads Polygraphy's inputs, or the same layout with nested lists of numbers."""
    spool = Spool()
    for path in paths:
        name, entries = name_under(path, root), json_entries(path)
        for index, entry in enumerate(entries):
            yield _from_json_entry(name if len(entries) == 1 else f"{name}[{index}]", entry, path, inputs, spool)


def from_json_lines(path: Path, inputs: Sequence[TensorSpec]) -> Iterator[Bundle]:
    """Reads the same entries as `from_json`, but holds only one line in memory."""
    spool = Spool()
    with reading(str(path)), path.open("rb") as file:
        for number, entry in json_lines(path, file):
            yield _from_json_entry(f"{path.name}:{number}", entry, path, inputs, spool)


def _from_json_entry(name: str, entry: Any, path: Path, inputs: Sequence[TensorSpec], spool: Spool) -> Bundle:
    if not isinstance(entry, dict) or "polygraphy_class" in entry:
        raise InputError(
            f"{path} does not hold inputs. It needs a list of objects with an array for each name, "
            "as `polygraphy run --save-inputs` writes."
        )
    values = {key: _decode_polygraphy(value, f"'{key}' in {path}") for key, value in entry.items()}
    return _bundle(name, values, inputs, spool)


def is_test_input(path: Path) -> bool:
    return bool(_TEST_INPUT.fullmatch(path.name))


def from_test_data(paths: Sequence[Path], root: Path, inputs: Sequence[TensorSpec]) -> Iterator[Bundle]:
    """Reads ONNX's test_data_set_N/input_N.pb. A tensor goes by a name that the model knows, else by position."""
    spool, needed, known = Spool(), required_inputs(inputs), {spec.name for spec in inputs}
    folders: dict[Path, list[Path]] = defaultdict(list)
    for path in paths:
        folders[path.parent].append(path)
    for folder, files in folders.items():
        values = {}
        for position, path in enumerate(files):
            spec = needed[position] if position < len(needed) else None
            name, value = _read_proto(path, is_tensor=spec is None or spec.is_tensor)
            values[spec.name if spec and name not in known else name or path.name] = value
        yield _bundle(name_under(folder, root), values, inputs, spool)


def from_objects(entries: Iterable[Any], inputs: Sequence[TensorSpec]) -> Iterator[Bundle]:
    """Yields a bundle for each entry.

    Anything but a list or a tuple is drawn once and kept on disk, so that both models see the same values.
    """
    spool = None if isinstance(entries, list | tuple) else Spool()
    for index, entry in enumerate(entries):
        yield from_object(f"sample {index}", entry, inputs, spool)


def from_object(name: str, entry: Any, inputs: Sequence[TensorSpec], spool: Spool | None = None) -> Bundle:
    """Reads a dict of arrays by input name, a tuple of arrays in the inputs' order, or a lone array."""
    if isinstance(entry, Mapping):
        return _bundle(name, entry, inputs, spool)
    arrays = entry if isinstance(entry, list | tuple) else [entry]
    if not all(hasattr(array, "shape") or isinstance(array, int | float) for array in arrays):
        raise InputError(f"{name} is a {type(entry).__name__}. A sample is a dict of arrays by input name.")
    return _bundle(name, {positional_key(i): array for i, array in enumerate(arrays)}, inputs, spool)


def _bundle(name: str, entry: Mapping[Any, Any], inputs: Sequence[TensorSpec], spool: Spool | None) -> Bundle:
    specs = {spec.name: spec for spec in inputs}
    values: dict[str, NDArray[Any] | list[Any]] = {}
    for key, value in entry.items():
        origin = f"{name}: '{key}'"
        if key in specs and not specs[key].is_tensor and isinstance(value, list | tuple):
            values[key] = [as_array(element, origin) for element in value]
        elif value is not None:
            try:
                values[str(key)] = as_array(value, origin)
            except InputError:
                if key in specs:  # Any other key is a data loader's own bookkeeping.
                    raise
    return Bundle(name, {key: spool.keep(value) for key, value in values.items()} if spool else values)


def _decode_polygraphy(value: Any, origin: str) -> Any:
    """Decodes an array that Polygraphy saved, and returns any other value as it is.

    Polygraphy's own reader is not used, because it hands PyTorch tensors to an unpickler.
    """
    if not isinstance(value, dict):
        return value
    if not isinstance(value.get("array"), str):
        raise InputError(f"{origin} is not a NumPy array. PyTorch tensors are pickles, which are never loaded.")
    try:
        return np.lib.format.read_array(io.BytesIO(base64.b64decode(value["array"])), allow_pickle=False)
    except (ValueError, EOFError) as error:
        raise InputError(f"{origin} cannot be decoded: {error}.") from error


def _read_proto(path: Path, *, is_tensor: bool) -> tuple[str, Any]:
    try:
        if is_tensor:
            tensor = onnx.load_tensor(path, format="protobuf")
            return tensor.name, numpy_helper.to_array(tensor, str(path.parent))
        sequence = onnx.SequenceProto.FromString(path.read_bytes())
        return sequence.name, numpy_helper.to_list(sequence)
    except (OSError, DecodeError, TypeError, ValueError, KeyError) as error:
        raise InputError(f"Cannot read {path} as an ONNX tensor: {error}") from error


def _word_pattern(key: str) -> re.Pattern[str]:
    """Returns a pattern that finds `key` as a word in a file's name. Digits may follow it, as in mask7."""
    return re.compile(rf"(?<![^\W_]){re.escape(_as_in_file_name(key))}(?![^\W\d_])")


def _as_in_file_name(name: str) -> str:
    """Returns a name as it might appear in a file's name, where / and : cannot."""
    return re.sub(r"\W", "_", name.casefold())
