"""Describes a part of a report as plain text and tables, ready for any medium to escape and lay out."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from onnx_amp.checks import Status

Cell = str | Status


@dataclass(frozen=True)
class Table:
    columns: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    figures: Collection[int] = ()
    """These columns hold numbers, and so align to the right."""
    self_evident: bool = False
    """The table reads well without its column names, where room is short."""


@dataclass(frozen=True)
class ShellLine:
    """Holds a line to paste into a shell, which must not be wrapped."""

    line: str


Block = str | Table | ShellLine


def abridged(table: Table, shown: int, about_the_rest: Callable[[int], str]) -> Iterator[Block]:
    """Yields the table's first rows, and then a sentence on how many more it has."""
    yield replace(table, rows=table.rows[:shown])
    if hidden := table.rows[shown:]:
        yield about_the_rest(len(hidden))


@dataclass(frozen=True)
class Section:
    title: str
    blocks: Sequence[Block]
