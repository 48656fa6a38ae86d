"""Reads the labels of images and sounds from tables as spreadsheets and people save them."""

import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from itertools import zip_longest
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from onnx_amp.errors import InputError
from onnx_amp.samples.labels import class_indices
from onnx_amp.samples.rows import (
    DELIMITERS,
    Row,
    cell_at,
    column_named,
    read_lines,
    require_clear_quotes,
    split_rows,
    text_as_written,
    unquoted,
)

LABEL_HEADERS = (
    *("label", "labels", "label_id", "class_id", "class_index", "class_idx", "class", "target"),
    *("category", "class_name", "label_name", "y"),
)
_TRANSCRIPT_HEADERS = ("transcript", "transcription", "text", "sentence")
_NO_LABEL = {"", "na", "n/a", "#n/a", "nan", "null"}


class TableLabels(NamedTuple):
    by_file: dict[Path, str]
    are_transcripts: bool = False
    """The header names the labels as transcripts. They are then text, even if they are empty or read as numbers."""


def read_labels(table: Path, files: Sequence[Path], class_names: Sequence[str]) -> TableLabels:
    """Returns the label of each file that the table lists."""
    index, lines = _FileIndex(table.parent, files), read_lines(table)
    found = _file_column(lines, index)
    if found is None:
        raise InputError(
            f"{table} has no row with a label and the name of a file in its folder. "
            f"Rows look like: {files[0].relative_to(table.parent).as_posix()},3"
        )
    delimiter, column = found
    rows = split_rows(lines, delimiter)
    start = next(i for i, row in enumerate(rows) if index.names_a_file(cell_at(row.cells, column)))
    header = _header(rows[:start])
    body = [row for row in rows[start:] if row.cells != header and not _is_remark(row.cells, column, index)]
    require_clear_quotes(table, body)
    label_column = _label_column(table, header, body, column)
    are_transcripts = label_column == column_named(header, _TRANSCRIPT_HEADERS)

    labels: dict[Path, str] = {}
    for row in body:
        name, cell = unquoted(cell_at(row.cells, column)), cell_at(row.cells, label_column)
        label = text_as_written(cell, header[label_column]) if are_transcripts else unquoted(cell)
        matches, where = index.find(name), f"{table}, line {row.line}"
        if len(matches) != 1:
            problem = "several files are" if matches else "no file in its folder is"
            raise InputError(f"{where}: {problem} named {name!r}.")
        if not are_transcripts and is_no_label(label, class_names):
            raise InputError(f"{where}: {name} has no label. If these are transcripts, name the column 'transcript'.")
        if len(header) > 1 and any(row.cells[len(header) :]):
            raise InputError(f"{where} has more cells than the header. Put quotes around {delimiter!r}.")
        if labels.setdefault(matches[0], label) != label:
            raise InputError(
                f"{where}: {name} is labelled {label!r} here and {labels[matches[0]]!r} earlier. "
                "Keep one of the two rows."
            )
    return TableLabels(labels, are_transcripts)


def is_no_label(label: str, class_names: Sequence[str]) -> bool:
    """Returns whether the label is a spreadsheet's missing value, such as "N/A", and not a class of that name."""
    return label.casefold() in _NO_LABEL and not (label and class_indices([label], class_names))


class _FileIndex:
    """Finds files by path, by name or by stem, whatever the case and the direction of the slashes."""

    def __init__(self, root: Path, files: Sequence[Path]) -> None:
        self._suffixes = {file.suffix.casefold() for file in files}
        self._exact = {file.relative_to(root).as_posix(): file for file in files}
        self._by_tail: dict[str, list[Path]] = defaultdict(list)
        self._by_path: dict[str, list[Path]] = defaultdict(list)
        for relative, file in self._exact.items():
            path = PurePosixPath(_folded(relative))
            for spelling in (path, path.with_suffix("")):
                self._by_path[str(spelling)].append(file)
            for tail in {*_tails(path), *_tails(path.with_suffix(""))}:
                self._by_tail[tail].append(file)

    def find(self, cell: str) -> list[Path]:
        """Returns the files that a cell may name."""
        cell = unquoted(cell)
        if cell in self._exact:
            return [self._exact[cell]]
        whole, *shorter = _tails(PurePosixPath(_folded(cell))) or [""]
        if whole in self._by_tail:
            return self._by_tail[whole]
        # A longer path must end with all of the file's own: train/1.jpg is not val/1.jpg.
        return next((self._by_path[tail] for tail in shorter if tail in self._by_path), [])

    def names_a_file(self, cell: str) -> bool:
        """Returns whether the cell names a file, even a missing one, whose row must not pass for a header."""
        return bool(self.find(cell)) or PurePosixPath(_folded(unquoted(cell))).suffix in self._suffixes


def _file_column(lines: Sequence[str], index: _FileIndex) -> tuple[str, int] | None:
    """Returns the delimiter and the column that name the most different files, or None if no column names any.

    `csv.Sniffer` does not know the files, and misjudges some tables as people save them.
    """
    names = {
        (delimiter, column): set(filter(index.find, cells))
        for delimiter in DELIMITERS
        for column, cells in enumerate(_columns(split_rows(lines, delimiter)))
    }
    naming = [key for key in names if names[key]]
    # Row numbers or labels may match files named 0.jpg and 1.jpg as well, so the longer names win a tie.
    return max(naming, key=lambda key: (len(names[key]), len("".join(names[key]))), default=None)


def _columns(rows: list[Row]) -> list[set[str]]:
    """Returns the different cells of each column. A row of one cell, such as a title, is in no column."""
    return [set(cells) for cells in zip_longest(*(row.cells for row in rows if len(row.cells) > 1), fillvalue="")]


def _header(above: list[Row]) -> list[str]:
    """Returns the header among the rows above the first file. A comment or a row of units may follow it."""
    names = (*LABEL_HEADERS, *_TRANSCRIPT_HEADERS)
    named = [row for row in above if len(row.cells) > 1 and column_named(row.cells, names) is not None]
    return (named or above)[-1].cells if above else []


def _label_column(table: Path, header: list[str], body: list[Row], file_column: int) -> int:
    """Returns the column that the header names as labels, or else the only one besides the files'."""
    named = column_named(header, (*LABEL_HEADERS, *_TRANSCRIPT_HEADERS))
    if named is not None and named != file_column:
        return named
    others = {i for row in body for i, cell in enumerate(row.cells) if cell and i != file_column}
    if len(others) != 1:
        raise InputError(f"{table}: cannot tell which column holds the labels. Name it 'label' in a header row.")
    return others.pop()


def _is_remark(cells: list[str], file_column: int, index: _FileIndex) -> bool:
    """Returns whether the row is a comment, or a footer such as a total."""
    if index.find(cell_at(cells, file_column)):
        return False
    first = next(cell for cell in cells if cell)
    if first.startswith("#"):
        return True
    is_footer = sum(map(bool, cells)) == 1 or first.casefold().startswith("total")
    return is_footer and not any(index.names_a_file(cell) for cell in cells)


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold().replace("\\", "/")


def _tails(path: PurePosixPath) -> list[str]:
    """Returns every ending of the path, the longest first: a/b/c, b/c and c."""
    return ["/".join(path.parts[start:]) for start in range(len(path.parts))]
