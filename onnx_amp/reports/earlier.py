"""Removes the reports of earlier commands, so that none can stand for a command that ends without a verdict.

A report is recognised by its content. That needs neither the command's inputs nor a heavy import, so it can be the
first thing that a command does.
"""

import json
import os
import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

from onnx_amp.files import StrPath, is_stream, same_file

_HEAD_BYTES = 2**16
_PAGE = re.compile(
    rb"""<\?xml[^>]*>\s*<testsuites[^>]*\ name="onnx_amp\         # JUnit
    | <!doctype\ html>.*<span>onnx_amp\                           # HTML
    | \#\#\ [^\n]*\s+\S+\ \*\*(Passed|Failed|Blocked|Done|Not\ validated)\.\*\*  # Markdown
    """,
    re.VERBOSE | re.DOTALL,
)


def is_report(path: Path) -> bool:
    """Returns whether the file is a report that onnx_amp wrote, in any format."""
    if is_stream(path) or not os.path.isfile(path):
        return False
    try:
        with path.open("rb") as file:
            head = file.read(_HEAD_BYTES)
            if head.startswith(b"{"):
                return {"command", "checks", "verdict"}.issubset(json.loads(head + file.read()))
    except (OSError, ValueError, RecursionError):
        return False
    return _PAGE.match(head) is not None


def remove_earlier_reports(paths: Iterable[Path], *, inputs: Collection[StrPath]) -> None:
    """Removes each path that is a report. Any other file stays, and so does a report that is one of the `inputs`."""
    for path in paths:
        if is_report(path) and not any(same_file(path, other) for other in inputs):
            try:
                path.unlink()
            except OSError:  # A file in a read-only folder, or one that is mounted, can still be emptied.
                with suppress(OSError):
                    path.write_bytes(b"")
