"""Reads a JSON list an entry at a time, since one file may hold gigabytes of samples."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, TextIO

from onnx_amp.options.documents import read_json

_CHUNK = 1 << 20
_AFTER_ENTRY = re.compile(r"\s*(?:(?P<comma>,)\s*(?=\S)|\]\s*\Z)")


def json_entries(path: Path) -> Iterator[tuple[Any, bool]]:
    """Each entry, and whether it is the only one. Anything but a list is one entry."""
    done = 0
    with suppress(OSError, ValueError, RecursionError), path.open(encoding="utf-8-sig") as file:
        for entry, is_last in _streamed(file):
            yield entry, is_last and not done
            done += 1
        return
    # Another encoding, no list, or a mistake: the ordinary reader takes over, or names the line.
    content = read_json(path)
    entries = content if isinstance(content, list) else [content]
    yield from ((entry, len(entries) == 1) for entry in entries[done:])


def _streamed(file: TextIO) -> Iterator[tuple[Any, bool]]:
    """Each entry, and whether it is the last. Raises ValueError unless the file is a list with entries."""
    text = file.read(_CHUNK).lstrip()
    if not text.startswith("["):
        raise ValueError("not a list")
    text, start, decoder = text[1:].lstrip(), 0, json.JSONDecoder()
    while True:
        try:
            entry, end = decoder.raw_decode(text, start)
            after = _AFTER_ENTRY.match(text, end)
        except json.JSONDecodeError:
            after = None
        if after and after["comma"]:
            yield entry, False
            start = after.end()
        elif more := file.read(max(_CHUNK, len(text) - start)):  # doubling, so a long entry takes few tries
            text, start = text[start:] + more, 0
        elif after:
            yield entry, True
            return
        else:
            raise ValueError("not valid JSON")
