"""Splits a table into rows and cells, whatever its delimiter, and tells quoted cells from quotations."""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from onnx_amp.errors import InputError
from onnx_amp.files import read_text

DELIMITERS = ",;\t| "
_BLANKS = " \t\n\u00a0\u3000\ufeff\u200b\x1a"
_LONGEST_CELL = 2**31 - 1  # The csv module's own limit is 131,072 characters.


class Row(NamedTuple):
    line: int
    """The line on which the row starts, counted from 1."""
    cells: list[str]
    last_line: int
    may_be_several: bool = False
    """Each of its lines is a whole row too, if the quotes are part of the text."""


def read_lines(path: Path) -> list[str]:
    """Returns a file's lines. Only a line feed ends one, since a text may hold any other separator."""
    return read_text(path, exact=True).split("\n")


def trimmed(text: str) -> str:
    return text.strip(_BLANKS)


def split_rows(lines: Sequence[str], delimiter: str) -> list[Row]:
    """Returns the rows that are not empty."""
    is_quoted = delimiter != "\t" or not _has_plain_quotes(lines)
    is_written_quoted = _has_writers_quotes(lines)
    width = _usual_width(lines, delimiter)
    rows, start = [], 0
    with _long_cells():
        while start < len(lines):
            quoted = _quoted_row(lines, start, delimiter) if is_quoted and '"' in lines[start] else None
            cells, count = quoted or (_split(lines[start], delimiter), 1)
            is_doubtful = count > 1 and _are_rows(lines[start : start + count], delimiter, width)
            if quoted and delimiter == "\t" and any("\t" in cell for cell in cells):
                if _are_rows(lines[start : start + count], delimiter, width):  # The tabs only separate cells.
                    cells, count = _split(lines[start], delimiter), 1
                is_doubtful = count > 1
            if any(cells := [trimmed(cell) for cell in cells]):
                rows.append(Row(start + 1, cells, start + count, is_doubtful and not is_written_quoted))
            start += count
    return rows


def require_clear_quotes(table: Path, rows: Sequence[Row]) -> None:
    """Refuses a table in which a quotation may have joined rows."""
    if row := next((row for row in rows if row.may_be_several), None):
        raise InputError(
            f"{table}: a quote opens on line {row.line} and closes on line {row.last_line}, so these lines may be one "
            'row or several. Put quotes around every cell, and write a quote inside one as "".'
        )


def column_named(header: Sequence[str], names: Sequence[str]) -> int | None:
    """Returns the place of the first of these names that the header has."""
    folded = [column_name(cell) for cell in header]
    return next((folded.index(name) for name in names if name in folded), None)


def column_name(cell: str) -> str:
    """Returns a header in lower case with underscores, so that "Class ID" reads as class_id."""
    return re.sub(r"\W+", "_", cell.casefold()).strip("_")


def cell_at(cells: Sequence[str], column: int) -> str:
    return cells[column] if column < len(cells) else ""


def unquoted(cell: str) -> str:
    """Returns a name or a class without the quotes that people and spreadsheets put around one."""
    for opening, closing in (('="', '"'), ('"', '"'), ("'", "'")):
        inner = cell[len(opening) : -1]
        if len(cell) > len(opening) and cell.startswith(opening) and cell.endswith(closing) and closing not in inner:
            return inner
    return cell


def text_as_written(cell: str, header: str) -> str:
    """Returns a text with any quotes of its own. Quotes are removed if the column's header has them too."""
    return unquoted(cell) if cell.startswith('="') or unquoted(header) != header else cell


def _split(line: str, delimiter: str) -> list[str]:
    return re.split(" +", line.lstrip(" ")) if delimiter == " " else line.split(delimiter)


def _quoted_row(lines: Sequence[str], start: int, delimiter: str) -> tuple[list[str], int] | None:
    """Returns the cells and the number of their lines, or None if the quotes here do not enclose cells."""
    rest = (f"{lines[index]}\n" for index in range(start, len(lines)))
    reader = csv.reader(rest, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        return next(reader), reader.line_num
    except csv.Error:
        # People who align their columns leave spaces after a closing quote.
        tight = re.sub(rf'" +(?={re.escape(delimiter)}|$)', '"', lines[start])
        return None if tight == lines[start] else _quoted_row([tight], 0, delimiter)


def _has_plain_quotes(lines: Sequence[str]) -> bool:
    """Returns whether a tab-separated file has a quote that no spreadsheet would have written.

    Most such files are not quoted at all, and their quotes belong to the text.
    """
    if _has_writers_quotes(lines):
        return False
    cells = (cell.strip() for line in lines if '"' in line for cell in line.split("\t"))
    return any('"' in cell[1:-1] or re.fullmatch(r'"[^,;]+"', cell) for cell in cells)


def _has_writers_quotes(lines: Sequence[str]) -> bool:
    """Returns whether the header is quoted or a quote is doubled, as only a program that quotes cells would do."""
    first = next((line for line in lines if trimmed(line)), "")
    return first.startswith('"') or any(re.search(r'\w""|""\w', line) for line in lines if '""' in line)


def _usual_width(lines: Sequence[str], delimiter: str) -> int:
    """Returns the commonest number of cells among the lines that have no quotes."""
    widths = Counter(line.count(delimiter) + 1 for line in lines if delimiter in line and '"' not in line)
    return max(widths, key=widths.__getitem__, default=1)


def _are_rows(lines: Sequence[str], delimiter: str, width: int) -> bool:
    """Returns whether each line has `width` cells by itself.

    A delimiter with a space after it does not count: a comma in a sentence has one, and a comma between cells seldom
    has.
    """
    if delimiter == "\t":
        return all(line.count("\t") == width - 1 for line in lines if line)
    between_cells = re.compile(rf"{re.escape(delimiter)}(?! )")
    return width > 1 and all(len(between_cells.findall(line)) == width - 1 for line in lines if line)


@contextmanager
def _long_cells() -> Iterator[None]:
    before = csv.field_size_limit(_LONGEST_CELL)
    try:
        yield
    finally:
        csv.field_size_limit(before)
