"""Reads texts and pairs of texts, with their labels, from files and from Python objects."""

import itertools
import math
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from onnx_amp.errors import InputError
from onnx_amp.exporters.preprocess import Text
from onnx_amp.samples.json_files import json_entries, json_lines
from onnx_amp.samples.media import Item, Media, text_item
from onnx_amp.samples.rows import (
    DELIMITERS,
    Row,
    as_written,
    cell_at,
    column_name,
    column_named,
    read_lines,
    require_single,
    split_rows,
    trimmed,
    unquoted,
)
from onnx_amp.samples.tables import LABEL_HEADERS, is_no_label
from onnx_amp.samples.truths import RELEVANCE_HEADERS, WORD_HEADERS, squad_rows, with_truths
from onnx_amp.text import counted, some

_SINGLES = ("text", "sentence", "prompt", "content", "review")
_PAIRS = (
    *(("text", "text_pair"), ("query", "passage"), ("question", "context"), ("premise", "hypothesis")),
    *(("question", "sentence"), ("question", "passage"), ("query", "document"), ("query", "doc"), ("query", "text")),
    *(("claim", "evidence"), ("1_string", "2_string")),
    *(
        (stem + first, stem + second)
        for stem in ("text", "sentence", "sent", "question")
        for first, second in (("1", "2"), ("_1", "_2"), ("_a", "_b"), ("", "2"), ("", "_2"))
    ),
)
_TEXT_NAMES = {*_SINGLES, *itertools.chain(*_PAIRS)}
# These columns describe a text, or hold the answer that is expected for it.
_NO_INPUT = re.compile(
    r"(^|_)(notes?|comments?|remarks?|source|url|path|file|filename|id|date|time|author|name|label|class|category"
    r"|completion|summary|translation|target)($|_)"
)
_SENTENCE = re.compile(r"[^\W\d]\S*\s+\S+\s+\S|[\u0e00-\u0e7f\u3040-\u9fff]{6}")
_WHICH_COLUMNS = "a column named 'text', or a pair such as 'text' and 'text_pair' or 'query' and 'passage'"


def read_texts(path: Path, name: str, class_names: Sequence[str]) -> Media:
    """Returns a text for each line, row or JSON entry. `name` is how reports call the file."""
    match path.suffix.casefold():
        case ".csv" | ".tsv":
            return _from_table(path, name, class_names)
        case ".jsonl":
            numbered = json_lines(path, map(trimmed, read_lines(path)))
            return from_records(((f"{name}:{line}", entry) for line, entry in numbered), str(path))
        case ".json":
            rows = (row for entry in json_entries(path) for row in rows_of(entry))
            return from_records(((f"{name}[{index}]", row) for index, row in enumerate(rows)), str(path))
    lines = enumerate(map(trimmed, read_lines(path)), start=1)
    return Media(str(path), "text", [text_item(f"{name}:{line}", text) for line, text in lines if text])


def is_text(entry: Any, input_names: Collection[str]) -> bool:
    """Returns whether an entry of the user's data is a text, a pair or a record of them, and not arrays."""
    if isinstance(entry, Mapping):
        has_text = bool(text_columns(list(entry))) or any(is_text(value, ()) for value in entry.values())
        return has_text and not any(key in input_names for key in entry)
    return isinstance(entry[0] if isinstance(entry, list | tuple) and entry else entry, str)


def rows_of(entry: Any) -> list[Any]:
    """Returns the rows of a dict whose texts come as columns, or in SQuAD's layout. Anything else is one row."""
    if not isinstance(entry, Mapping):
        return [entry]
    columns = {key: value for key, value in entry.items() if _is_column(value)}
    names = text_columns(list(entry))
    if not names or not all(name in columns for name in names):
        return list(squad_rows(entry)) or [entry]
    if len({len(column) for column in columns.values()}) > 1:
        lengths = some([f"{key!r} has {len(column)}" for key, column in columns.items()])
        raise InputError(f"The columns of the texts differ in length: {lengths}.")
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _is_column(value: Any) -> bool:
    return isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0


def from_records(objects: Iterable[tuple[str, Any]], origin: str) -> Media:
    """Each object comes with its name, and is a string, a tuple of one or two with maybe a class index, or a dict."""
    records = [(name, _record(entry, f"{origin}: {name}")) for name, entry in objects]
    keys = list(dict.fromkeys(key for _, record in records for key in record))
    label_key = None if (place := column_named(keys, LABEL_HEADERS)) is None else keys[place]
    items, used = [], set[str]()
    for name, record in records:
        if not (columns := text_columns(list(record))):
            raise InputError(f"{origin}: {name} needs {_WHICH_COLUMNS}. It has {some(list(map(repr, record)), 6)}.")
        if lacking := [key for key in columns if not isinstance(record[key], str)]:
            raise InputError(f"{origin}: {name} has no string under {lacking[0]!r}.")
        label: Any = record.get(label_key or "")
        label = label.item() if hasattr(label, "item") else label  # a number of NumPy's or of PyTorch's
        items.append(text_item(name, _text([record[key] for key in columns]), None if label is None else str(label)))
        used.update(columns)
    others = {key: [record.get(key) for _, record in records] for key in keys if key not in used}
    return _media(origin, items, others, label_key)


def _media(
    origin: str,
    items: Sequence[Item],
    columns: Mapping[str, Sequence[Any]],
    label: str | None,
    notes: Sequence[str] = (),
) -> Media:
    """`columns` are those beside the texts, and `label` names the one that gave the items their labels."""
    truths = with_truths(items, columns)
    unused = [(key, cells) for key, cells in columns.items() if key not in (label, *truths.columns)]
    unfed = _account_for([(key.rstrip(), [str(cell or "") for cell in cells]) for key, cells in unused], items, origin)
    return Media(origin, "text", truths.items, notes=[*unfed, *notes], annotated_with=truths.kind)


def _record(entry: Any, where: str) -> Mapping[str, Any]:
    if isinstance(entry, Mapping):
        record = {str(key): value for key, value in entry.items()}
        words = next((record[key] for key in WORD_HEADERS if _is_column(record.get(key))), None)
        has_only_words = words is not None and not text_columns(list(record)) and all(isinstance(w, str) for w in words)
        return record | {"text": " ".join(words)} if words is not None and has_only_words else record
    values = list(entry) if isinstance(entry, list | tuple) else [entry]
    label = {"label": values.pop()} if len(values) > 1 and hasattr(values[-1], "__index__") else {}
    if len(values) not in (1, 2):
        raise InputError(f"{where} has {counted(len(values), 'text')}, and a tokenizer takes one or a pair.")
    return dict(zip(("text", "text_pair"), values, strict=False)) | label


def _text(parts: Sequence[str]) -> Text:
    return parts[0] if len(parts) == 1 else (parts[0], parts[1])


def text_columns(header: Sequence[Any]) -> list[Any]:
    """Returns the two names of a pair, or the name of a lone text, or none."""
    by_name = {column_name(str(cell)): cell for cell in reversed(header)}
    choices: list[Sequence[str]] = [*_PAIRS, *([name] for name in _SINGLES)]
    return next(([by_name[name] for name in names] for names in choices if all(map(by_name.get, names))), [])


def _account_for(others: Sequence[tuple[str, Sequence[str]]], items: Sequence[Item], origin: str) -> list[str]:
    """Returns a note on the columns that the model is not fed, and refuses one that may be the second of a pair."""
    others = [(key, cells) for key, cells in others if any(cells)]
    for key, cells in others if all(isinstance(item.load(), str) for item in items) else ():
        has_sentences = 2 * sum(bool(_SENTENCE.search(cell)) for cell in cells) >= sum(map(bool, cells))
        if column_name(key) in _TEXT_NAMES or (has_sentences and not _NO_INPUT.search(column_name(key))):
            raise InputError(
                f"{origin} has a second column of texts, {key!r}. If the model takes both, name them 'text' and "
                "'text_pair'. If it does not, remove that column or name it 'notes'."
            )
    names = some([repr(key) for key, _ in others], 6)
    return [f"The model was not fed {counted(len(others), 'other column')} of {origin}: {names}."] if others else []


def _from_table(table: Path, name: str, class_names: Sequence[str]) -> Media:
    titles, header, body = _table(table)
    require_single(table, body)
    columns = [header.index(cell) for cell in text_columns(header)]
    label_column = column_named(header, LABEL_HEADERS)
    totals = [body.pop()] if _ends_with_total(body, column_named(header, (*LABEL_HEADERS, *RELEVANCE_HEADERS))) else []
    items, used, blank = [], [], []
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
        text = _text([as_written(cells[column], header[column]) for column in columns])
        items.append(text_item(f"{name}:{row.line}", text, label))
        used.append(cells)
    keys = [key + " " * header[:place].count(key) for place, key in enumerate(header)]  # Two may have one name.
    others = {key: [cells[place] for cells in used] for place, key in enumerate(keys) if place not in columns}
    remarks = {
        "Left out {} above the header of": [f"line {row.line}" for row in titles],
        "Left out {} of totals in": [f"line {row.line}" for row in totals],
        "Left out {} with no text in": blank,
        "Read {} with line breaks inside quotes in": [f"line {row.line}" for row in body if row.last_line > row.line],
    }
    notes = [f"{what.format(counted(len(at), 'row'))} {table}: {some(at)}." for what, at in remarks.items() if at]
    return _media(str(table), items, others, None if label_column is None else header[label_column], notes)


def _ends_with_total(body: Sequence[Row], label_column: int | None) -> bool:
    """A text may read "Total" too, so the row's label must be the sum of the others."""
    if label_column is None or len(body) < 2 or column_name(body[-1].cells[0]) != "total":
        return False
    with suppress(ValueError):
        *labels, total = (float(cell_at(row.cells, label_column).replace(",", ".")) for row in body)
        return math.isclose(sum(labels), total)
    return False


def _table(table: Path) -> tuple[list[Row], list[str], list[Row]]:
    """Returns the rows above the header, the header, and the rows below it."""
    lines = read_lines(table)
    readings = {delimiter: split_rows(lines, delimiter) for delimiter in DELIMITERS if delimiter != " "}
    found = []
    for rows in readings.values():
        # The first will do, since a later text may itself read like a header: "Content, not form".
        start = next((i for i, row in enumerate(rows) if len(row.cells) > 1 and text_columns(row.cells)), None)
        if start is not None:
            found.append((rows[:start], rows[start], rows[start + 1 :]))
    rows = readings["\t" if table.suffix.casefold() == ".tsv" else ","]
    is_title = any(
        column_named(header.cells, LABEL_HEADERS) is not None or len(text_columns(header.cells)) > 1
        for _, header, _ in found
    )
    start = next((i for i, row in enumerate(rows) if len(row.cells) == 1 and text_columns(row.cells)), None)
    if start is not None and not is_title:
        # With one column, a delimiter outside quotes is part of the text.
        body = [
            row
            if len(row.cells) == 1
            else row._replace(cells=[trimmed("\n".join(lines[row.line - 1 : row.last_line]))])
            for row in rows[start + 1 :]
        ]
        found.append((rows[:start], rows[start], body))
    if not found:
        raise InputError(f"{table} needs a header with {_WHICH_COLUMNS}, and optionally one named 'label'.")
    titles, header, body = min(found, key=lambda each: (each[1].line, -len(each[1].cells)))
    return titles, header.cells, body
