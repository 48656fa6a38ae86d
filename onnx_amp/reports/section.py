"""A part of a report as plain text and tables, ready for any medium to escape and lay out."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from onnx_amp.checks import Status

Cell = str | Status


@dataclass(frozen=True)
class Table:
    columns: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    figures: Collection[int] = ()
    """The columns that hold numbers, and so align to the right."""
    self_evident: bool = False
    """Reads well without its column names, where room is short."""


@dataclass(frozen=True)
class Command:
    """A line to paste into a shell, so it must not be wrapped."""

    line: str


Block = str | Table | Command


@dataclass(frozen=True)
class Section:
    title: str
    blocks: Sequence[Block]
