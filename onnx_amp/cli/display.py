"""Shows progress on standard error: as bars on a terminal, and as one line for each task in a log."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING

from onnx_amp.outputs.staging import as_published
from onnx_amp.progress import Advance
from onnx_amp.text import visible

if TYPE_CHECKING:
    from rich.progress import Progress


def printable(text: str) -> str:
    """Names from a model must not reach the terminal as control sequences. Paths are shown as published."""
    return "\n".join(map(visible, as_published(text).split("\n")))


@cache
def _bars() -> "Progress":
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn()
    return Progress(
        *columns, TimeElapsedColumn(), console=Console(file=sys.stderr), transient=True, redirect_stdout=False
    )


@contextmanager
def progress_bar(description: str, total: float | None) -> Iterator[Advance]:
    if not sys.stderr.isatty():
        print(f"{printable(description)}...", file=sys.stderr, flush=True)
        yield lambda amount: None
        return
    bars = _bars()
    bars.start()
    task = bars.add_task(printable(description), total=total)
    try:
        yield lambda amount: bars.advance(task, amount)
    finally:
        bars.remove_task(task)
        if not bars.tasks:
            bars.stop()
