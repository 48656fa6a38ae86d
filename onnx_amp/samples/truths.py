"""Reads what is right for each text: a question's answers, a passage's relevance, or a sentence's entities."""

import ast
import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from onnx_amp.errors import InputError
from onnx_amp.samples.label_tables import LABEL_HEADERS
from onnx_amp.samples.media import MediaItem
from onnx_amp.samples.rows import column_named, unquoted
from onnx_amp.text import counted

WORD_HEADERS = ("tokens", "words")
_ANSWER_HEADERS = ("answers", "answer", "answer_text")
RELEVANCE_HEADERS = ("relevance", "relevant", "grade")
_TAG_HEADERS = ("ner_tags", "tags", *LABEL_HEADERS)
_YES_AND_NO = {"true": 1, "yes": 1, "relevant": 1, "false": 0, "no": 0, "irrelevant": 0}
_OPENS_AN_ENTITY = re.compile(r"(?<![\w-])[BISU]-[A-Za-z]{2}")
_HAS_OFFSETS = re.compile(r"""['"]start['"]|[\[(]\d+, ?\d+""")


class TaggedSpan(NamedTuple):
    """A stretch of a text, by its characters, and its tag: a name, or the index of one of the model's classes."""

    start: int
    end: int
    tag: str


class Tags(NamedTuple):
    stretches: tuple[TaggedSpan, ...]
    are_words: bool
    """Each word has a stretch. Otherwise each entity has one, and its tag is the entity's type."""


class ItemsWithTruths(NamedTuple):
    items: Sequence[MediaItem]
    kind: str | None = None
    columns: Sequence[str] = ()
    """The columns that the truths came from."""


def with_truths(items: Sequence[MediaItem], columns: Mapping[str, Sequence[Any]]) -> ItemsWithTruths:
    """Returns the items with their truths, if one of the `columns` beside the texts holds any."""

    def first_filled(names: Sequence[str]) -> str:
        filled = [key for key, cells in columns.items() if any(cell is not None and str(cell) for cell in cells)]
        return "" if (place := column_named(filled, names)) is None else filled[place]

    texts = [item.load() for item in items]
    are_pairs = not all(isinstance(text, str) for text in texts)
    words_key = first_filled(WORD_HEADERS)
    words = columns[words_key] if words_key else [None] * len(items)
    truths: Iterator[Any]
    if are_pairs and (key := first_filled(_ANSWER_HEADERS)):
        kind, truths = "answers", map(_read_answers, columns[key])
    elif are_pairs and (key := first_filled(RELEVANCE_HEADERS)):
        kind, truths = "grades", map(relevance, columns[key])
    elif not are_pairs and (key := first_filled(_TAG_HEADERS)) and _are_tags(key, columns[key], words):
        kind, truths = "tags", map(_read_tags, map(str, texts), words, columns[key])
    elif not are_pairs and (key := first_filled(["entities"])) and _HAS_OFFSETS.search(str(columns[key])):
        kind, truths = "entities", map(_read_entities, map(str, texts), columns[key])
    else:
        return ItemsWithTruths(items)
    found = []
    for item, cell in zip(items, columns[key], strict=True):
        try:
            if cell is None:
                raise ValueError("It is missing. Label every text, or none.")
            truth = next(truths)
        except ValueError as error:
            raise InputError(f"{item.name}: cannot read {key!r}. {error}") from error
        found.append(replace(item, truth=truth, label=None if key == first_filled(LABEL_HEADERS) else item.label))
    return ItemsWithTruths(
        _with_all_answers(found) if kind == "answers" else found, kind, [key, *filter(None, [words_key])]
    )


def squad_rows(entry: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    """Yields a row for each question of a file in SQuAD's layout, and none for any other entry."""
    with suppress(KeyError, TypeError):
        for paragraph in [paragraph for article in entry["data"] for paragraph in article["paragraphs"]]:
            for question in paragraph.get("qas", ()):
                yield {
                    "question": question.get("question"),
                    "answers": question.get("answers"),
                    "context": paragraph.get("context"),
                }


def relevance(label: Any) -> float:
    """Returns how relevant a label says that a passage is."""
    text = unquoted(str(label)).casefold()
    with suppress(ValueError):
        if math.isfinite(grade := float(_YES_AND_NO.get(text, text.replace(",", ".")))):
            return grade
    raise ValueError(f"A relevance is a number, true or false, not {label!r}.")


def _parse_cell(cell: Any) -> Any:
    """Returns the list or the dict that a table's cell spells, as JSON or as Python does. Any other stays as it is."""
    if isinstance(cell, str) and cell.startswith(("[", "{")):
        for parse in json.loads, ast.literal_eval:
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return parse(cell)
    return cell.tolist() if hasattr(cell, "tolist") else cell


def _read_answers(cell: Any) -> tuple[str, ...]:
    """Returns every right answer. A question that has none has the empty one."""
    cell = _parse_cell(cell)
    if isinstance(cell, str) and re.match(r"""\{['"]|\[['"].*\]$""", cell):
        raise ValueError('Write several answers as a JSON list, such as ["Paris", "in Paris"].')
    if isinstance(cell, Mapping):
        if "text" not in cell:
            raise ValueError("An answer that is an object needs a text.")
        return _read_answers(cell["text"])
    if isinstance(cell, list | tuple):
        return tuple(answer for each in cell for answer in _read_answers(each)) or ("",)
    return (str(cell),)


def _with_all_answers(items: Sequence[MediaItem]) -> list[MediaItem]:
    """Gives each item the answers of all the rows with its question.

    A table may repeat a question in a row for each of its answers, and a repeated input counts only once.
    """
    answers: dict[Any, tuple[str, ...]] = {}
    for item in items:
        answers[item.load()] = (*answers.get(item.load(), ()), *item.truth)
    return [replace(item, truth=answers[item.load()]) for item in items]


def _are_tags(key: str, cells: Sequence[Any], words: Sequence[Any]) -> bool:
    """Returns whether the cells show that they tag words. Topics and classes have columns of the same names."""
    are_lists = all(any(isinstance(_parse_cell(cell), list) for cell in column) for column in (cells, words))
    return are_lists or column_named([key], _TAG_HEADERS[:1]) == 0 or bool(_OPENS_AN_ENTITY.search(str(cells)))


def _as_list(cell: Any) -> list[str]:
    return list(map(str, parsed)) if isinstance(parsed := _parse_cell(cell), list | tuple) else str(cell).split()


def _read_tags(text: str, words: Any, cell: Any) -> Tags:
    """Returns each word's stretch of the text with its tag. Without a list of `words`, the text is split at spaces."""
    words, tags = _as_list(words) if isinstance(_parse_cell(words), list | tuple) else text.split(), _as_list(cell)
    if len(words) != len(tags):
        raise ValueError(f"It has {counted(len(tags), 'tag')} for {counted(len(words), 'word')}.")
    stretches, end = [], 0
    for word, tag in zip(words, tags, strict=True):
        if (start := text.find(word, end)) < 0:
            raise ValueError(f"The word {word!r} is not in the text.")
        end = start + len(word)
        stretches.append(TaggedSpan(start, end, tag))
    return Tags(tuple(stretches), are_words=True)


def _read_entities(text: str, cell: Any) -> Tags:
    stretches = []
    for entity in _parse_cell(cell) or ():
        if isinstance(entity, Mapping):
            kind = next((entity[key] for key in ("label", "type", "entity_group") if key in entity), None)
            entity = entity.get("start"), entity.get("end"), kind
        match entity:
            case (int(start), int(end), str(kind)) if 0 <= start < end <= len(text):
                stretches.append(TaggedSpan(start, end, kind))
            case _:
                raise ValueError(f"An entity needs a start and an end within the {len(text)} characters, and a label.")
    return Tags(tuple(stretches), are_words=False)
