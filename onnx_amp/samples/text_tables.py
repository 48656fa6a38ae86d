"""Reads texts and pairs of texts, with their labels, from CSV and TSV files."""

import math
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from onnx_amp.errors import InputError
from onnx_amp.samples.label_tables import LABEL_HEADERS, is_no_label
from onnx_amp.samples.media import Media, text_item
from onnx_amp.samples.rows import (
    DELIMITERS,
    Row,
    cell_at,
    column_name,
    column_named,
    read_lines,
    require_clear_quotes,
    split_rows,
    text_as_written,
    trimmed,
    unquoted,
)
from onnx_amp.samples.texts import WHICH_COLUMNS, as_text, text_columns, text_media
from onnx_amp.samples.truths import RELEVANCE_HEADERS
from onnx_amp.text import counted, some


def read_text_table(table: Path, name: str, class_names: Sequence[str]) -> Media:
    """Returns a text or a pair for each row. `name` is what reports call the file."""
    titles, header, body = _split_at_header(table)
    require_clear_quotes(table, body)
    columns = [header.index(cell) for cell in text_columns(header)]
    label_column = column_named(header, LABEL_HEADERS)
    totals = [body.pop()] if _ends_with_total(body, column_named(header, (*LABEL_HEADERS, *RELEVANCE_HEADERS))) else []
    items, kept_rows, blank = [], [], []
    for row in (row for row in body if len(header) == 1 or row.cells != header):
        where = f"{table}, line {row.line}"
        if any(row.cells[len(header) :]):
            raise InputError(f"{where} has more cells than the header. Put quotes around its text.")
        cells = row.cells + [""] * (len(header) - len(row.cells))
        if not any(cells[column] for column in columns):
            blank.append(f"line {row.line}")
            continue
        if max(columns) >= len(row.cells):
            raise InputError(f"{where} has no {header[max(columns)]!r}.")
        label = None if label_column is None else unquoted(cells[label_column])
        if label is not None and is_no_label(label, class_names):
            raise InputError(f"{where} has no label.")
        text = as_text([text_as_written(cells[column], header[column]) for column in columns])
        items.append(text_item(f"{name}:{row.line}", text, label))
        kept_rows.append(cells)
    keys = [key + " " * header[:place].count(key) for place, key in enumerate(header)]  # Spaces tell namesakes apart.
    others = {key: [cells[place] for cells in kept_rows] for place, key in enumerate(keys) if place not in columns}
    remarks = {
        "Left out {} above the header of": [f"line {row.line}" for row in titles],
        "Left out {} of totals in": [f"line {row.line}" for row in totals],
        "Left out {} with no text in": blank,
        "Read {} with line breaks inside quotes in": [f"line {row.line}" for row in body if row.last_line > row.line],
    }
    notes = [f"{what.format(counted(len(at), 'row'))} {table}: {some(at)}." for what, at in remarks.items() if at]
    return text_media(str(table), items, others, None if label_column is None else header[label_column], notes)


def _ends_with_total(body: Sequence[Row], label_column: int | None) -> bool:
    """Returns whether the last row is a total. A text may read "Total" too, so its label must be the others' sum."""
    if label_column is None or len(body) < 2 or column_name(body[-1].cells[0]) != "total":
        return False
    with suppress(ValueError):
        *labels, total = (float(cell_at(row.cells, label_column).replace(",", ".")) for row in body)
        return math.isclose(sum(labels), total)
    return False


def _split_at_header(table: Path) -> tuple[list[Row], list[str], list[Row]]:
    """Returns the rows above the header, the header, and the rows below it."""
    lines = read_lines(table)
    rows_by_delimiter = {delimiter: split_rows(lines, delimiter) for delimiter in DELIMITERS if delimiter != " "}
    found = []
    for rows in rows_by_delimiter.values():
        # The first such row is the header, since a later text may itself read like a header: "Content, not form".
        start = next((i for i, row in enumerate(rows) if len(row.cells) > 1 and text_columns(row.cells)), None)
        if start is not None:
            found.append((rows[:start], rows[start], rows[start + 1 :]))
    # A header with a label or a pair of texts is no accident, so a lone "Text" above it is only a title.
    has_sure_header = any(
        column_named(header.cells, LABEL_HEADERS) is not None or len(text_columns(header.cells)) > 1
        for _, header, _ in found
    )
    rows = rows_by_delimiter["\t" if table.suffix.casefold() == ".tsv" else ","]
    start = next((i for i, row in enumerate(rows) if len(row.cells) == 1 and text_columns(row.cells)), None)
    if start is not None and not has_sure_header:
        found.append((rows[:start], rows[start], [_as_one_cell(row, lines) for row in rows[start + 1 :]]))
    if not found:
        raise InputError(f"{table} needs a header with {WHICH_COLUMNS}, and optionally one named 'label'.")
    titles, header, body = min(found, key=lambda each: (each[1].line, -len(each[1].cells)))
    return titles, header.cells, body


def _as_one_cell(row: Row, lines: Sequence[str]) -> Row:
    """Rejoins a row of a table with one column, where a delimiter outside quotes is part of the text."""
    if len(row.cells) == 1:
        return row
    return row._replace(cells=[trimmed("\n".join(lines[row.line - 1 : row.last_line]))])
