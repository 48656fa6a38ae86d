"""Reads texts and pairs of texts, with their labels, from records: JSON entries and Python objects."""

import itertools
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from onnx_amp.errors import InputError
from onnx_amp.exporters.preprocess import Text
from onnx_amp.samples.label_tables import LABEL_HEADERS
from onnx_amp.samples.media import Media, MediaItem, text_item
from onnx_amp.samples.rows import (
    column_name,
    column_named,
)
from onnx_amp.samples.truths import WORD_HEADERS, squad_rows, with_truths
from onnx_amp.text import counted, some

_SINGLE_HEADERS = ("text", "sentence", "prompt", "content", "review")
_PAIR_HEADERS = (
    *(("text", "text_pair"), ("query", "passage"), ("question", "context"), ("premise", "hypothesis")),
    *(("question", "sentence"), ("question", "passage"), ("query", "document"), ("query", "doc"), ("query", "text")),
    *(("claim", "evidence"), ("1_string", "2_string")),
    *(
        (stem + first, stem + second)
        for stem in ("text", "sentence", "sent", "question")
        for first, second in (("1", "2"), ("_1", "_2"), ("_a", "_b"), ("", "2"), ("", "_2"))
    ),
)
_TEXT_HEADERS = {*_SINGLE_HEADERS, *itertools.chain(*_PAIR_HEADERS)}
# These columns describe a text, or hold the answer that is expected for it.
_NOT_AN_INPUT = re.compile(
    r"(^|_)(notes?|comments?|remarks?|source|url|path|file|filename|id|date|time|author|name|label|class|category"
    r"|completion|summary|translation|target)($|_)"
)
_SENTENCE = re.compile(r"[^\W\d]\S*\s+\S+\s+\S|[\u0e00-\u0e7f\u3040-\u9fff]{6}")
WHICH_COLUMNS = "a column named 'text', or a pair such as 'text' and 'text_pair' or 'query' and 'passage'"


def is_text(entry: Any, input_names: Collection[str]) -> bool:
    """Returns whether an entry of the user's data is a text, a pair or a record of them, and not arrays."""
    if isinstance(entry, Mapping):
        has_text = bool(text_columns(list(entry))) or any(is_text(value, ()) for value in entry.values())
        return has_text and not any(key in input_names for key in entry)
    return isinstance(entry[0] if isinstance(entry, list | tuple) and entry else entry, str)


def text_rows(entry: Any) -> list[Any]:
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
    """Reads a text or a pair from each object, which comes with its name.

    An object is a string, a dict, or a tuple of one or two strings that may end with a class index.
    """
    records = [(name, _as_record(entry, f"{origin}: {name}")) for name, entry in objects]
    keys = list(dict.fromkeys(key for _, record in records for key in record))
    label_key = None if (place := column_named(keys, LABEL_HEADERS)) is None else keys[place]
    items, used = [], set[str]()
    for name, record in records:
        if not (columns := text_columns(list(record))):
            raise InputError(f"{origin}: {name} needs {WHICH_COLUMNS}. It has {some(list(map(repr, record)), 6)}.")
        if lacking := [key for key in columns if not isinstance(record[key], str)]:
            raise InputError(f"{origin}: {name} has no string under {lacking[0]!r}.")
        label: Any = record.get(label_key or "")
        label = label.item() if hasattr(label, "item") else label  # It may be NumPy's or PyTorch's number.
        items.append(text_item(name, as_text([record[key] for key in columns]), None if label is None else str(label)))
        used.update(columns)
    others = {key: [record.get(key) for _, record in records] for key in keys if key not in used}
    return text_media(origin, items, others, label_key)


def text_media(
    origin: str,
    items: Sequence[MediaItem],
    columns: Mapping[str, Sequence[Any]],
    label: str | None,
    notes: Sequence[str] = (),
) -> Media:
    """Returns the items with any truths that the `columns` beside the texts hold, and a note on the unused columns.

    `label` names the column that gave the items their labels.
    """
    truths = with_truths(items, columns)
    unused = {key: cells for key, cells in columns.items() if key not in (label, *truths.columns)}
    unfed = _unfed_notes(unused, items, origin)
    return Media(origin, "text", truths.items, notes=[*unfed, *notes], annotated_with=truths.kind)


def _as_record(entry: Any, where: str) -> Mapping[str, Any]:
    """Returns an entry as a dict of its columns. A record that has only words gets a text made of them."""
    if isinstance(entry, Mapping):
        record = {str(key): value for key, value in entry.items()}
        words = next((record[key] for key in WORD_HEADERS if _is_column(record.get(key))), None)
        if words is not None and not text_columns(list(record)) and all(isinstance(word, str) for word in words):
            record["text"] = " ".join(words)
        return record
    values = list(entry) if isinstance(entry, list | tuple) else [entry]
    label = {"label": values.pop()} if len(values) > 1 and hasattr(values[-1], "__index__") else {}
    if len(values) not in (1, 2):
        raise InputError(f"{where} has {counted(len(values), 'text')}, and a tokenizer takes one or a pair.")
    return dict(zip(("text", "text_pair"), values, strict=False)) | label


def as_text(parts: Sequence[str]) -> Text:
    return parts[0] if len(parts) == 1 else (parts[0], parts[1])


def text_columns(header: Sequence[Any]) -> list[Any]:
    """Returns the headers of a pair of texts, or the header of a lone text, or an empty list."""
    by_name = {column_name(str(cell)): cell for cell in reversed(header)}
    choices: list[Sequence[str]] = [*_PAIR_HEADERS, *([name] for name in _SINGLE_HEADERS)]
    return next(([by_name[name] for name in names] for names in choices if all(map(by_name.get, names))), [])


def _unfed_notes(columns: Mapping[str, Sequence[Any]], items: Sequence[MediaItem], origin: str) -> list[str]:
    """Returns a note on the columns that the model is not fed, and refuses one that may be the second of a pair."""
    are_single_texts = all(isinstance(item.load(), str) for item in items)
    names = []
    for key, cells in columns.items():
        name, filled = key.rstrip(), [str(cell) for cell in cells if cell]
        if not any(filled):
            continue
        if are_single_texts and _may_be_an_input(name, filled):
            raise InputError(
                f"{origin} has a second column of texts, {name!r}. If the model takes both, name them 'text' and "
                "'text_pair'. If it does not, remove that column or name it 'notes'."
            )
        names.append(repr(name))
    note = f"The model was not fed {counted(len(names), 'other column')} of {origin}: {some(names, 6)}."
    return [note] if names else []


def _may_be_an_input(header: str, cells: Sequence[str]) -> bool:
    """Returns whether a column is named as a text is, or holds sentences under a name that does not explain them."""
    has_sentences = 2 * sum(bool(_SENTENCE.search(cell)) for cell in cells) >= len(cells)
    return column_name(header) in _TEXT_HEADERS or (has_sentences and not _NOT_AN_INPUT.search(column_name(header)))
