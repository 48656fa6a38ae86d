"""Reads the entries of a JSON file, which is parsed whole, and of a JSON Lines file, which is parsed line by line."""

import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from onnx_amp.errors import InputError
from onnx_amp.options.documents import read_json
from onnx_amp.text import size

_LARGEST_JSON = 10**9  # Parsing a file takes several times its size in memory.


def json_entries(path: Path) -> list[Any]:
    """Returns the entries of a JSON list. Any other JSON value is one entry."""
    if os.path.isfile(path) and path.stat().st_size > _LARGEST_JSON:
        raise InputError(
            f"{path} has {size(path.stat().st_size)}, and a .json file is read whole, up to {size(_LARGEST_JSON)}. "
            "Save it as a .jsonl file, with one entry on each line, which may have any size."
        )
    content = read_json(path)
    return content if isinstance(content, list) else [content]


def json_lines(path: Path, lines: Iterable[str | bytes]) -> Iterator[tuple[int, Any]]:
    """Yields the number and the value of each of the file's `lines` that is not blank."""
    for number, line in enumerate(lines, start=1):
        try:
            if line.strip():
                yield number, json.loads(line)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path}, line {number} is not valid JSON: {getattr(error, 'msg', error)}.") from error
