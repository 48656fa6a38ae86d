"""Turns labels as users write them into the model's class indices."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Sequence
from decimal import Decimal
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnx_amp.errors import InputError, near_names
from onnx_amp.text import some

_NUMBER = re.compile(r"[+-]?\d+([.,]\d+)?([eE][+-]?\d{1,2})?")


def resolve_labels(
    labels: Sequence[str], class_names: Sequence[str], origin: str, *, names_only: bool = False
) -> tuple[NDArray[Any], list[str]]:
    """Returns class indices, or the labels themselves if they are not this model's classes, and notes on them.

    With `names_only`, a label can only be the name of a class, and never its index.
    """
    distinct = sorted(set(labels))
    indices, notes = class_indices(distinct, class_names), list[str]()
    if len(indices) < len(distinct):
        indices, notes = ({}, []) if names_only else _infer_indices(distinct, indices, class_names, origin)
    return np.array([indices[label] for label in labels], np.int64) if indices else np.array(labels), notes


def _infer_indices(
    labels: Sequence[str], named: Collection[str], class_names: Sequence[str], origin: str
) -> tuple[dict[str, int], list[str]]:
    """Returns an index for each of the distinct `labels`, or for none, and notes. Only the `named` are class names."""
    if len(class_names) == 1:  # The score is a reranker's relevance, or a regression's target.
        has_fractions = any(_NUMBER.fullmatch(label) and float(label.replace(",", ".")) % 1 for label in labels)
        if len(labels) == 2 and not has_fractions:  # One score can choose between two classes.
            return {}, []
        return {}, ["Accuracy was not measured: the model gives one score, and has no classes."]
    if 2 * sum(bool(_NUMBER.fullmatch(label)) for label in labels) >= len(labels):
        return {label: _parse_index(label, class_names, origin) for label in labels}, []
    if 2 * len(named) > len(labels):
        unknown = next(label for label in labels if label not in named)
        raise InputError(
            f"{origin}: {unknown!r} is not the name of exactly one of the model's classes."
            f"{near_names(unknown, class_names)} A class index works too."
        )
    if len(labels) == len(class_names) and not named:
        meanings = [f"{label!r} is {name!r}" for label, name in zip(labels, class_names, strict=True)]
        note = f"Labels were numbered in sorted order, as torchvision does: {some(meanings)}."
        return {label: index for index, label in enumerate(labels)}, [note]
    return {}, [f"Accuracy was not measured: the model has no classes named {some(labels)}."] if class_names else []


def class_indices(labels: Sequence[str], class_names: Sequence[str]) -> dict[str, int]:
    """Returns the index for each label that names exactly one of the classes."""
    known = _indices_by_name(class_names)
    return {label: known[_folded(label)] for label in labels if _folded(label) in known}


def _parse_index(label: str, class_names: Sequence[str], origin: str) -> int:
    """Reads a class index. A spreadsheet may write 4 as 4.0 or 4,00, and NumPy as 4.000000e+00."""
    number = Decimal(label.replace(",", ".")) if _NUMBER.fullmatch(label) else None
    may_be_thousands = re.fullmatch(r"[1-9]\d*[.,]\d{3}", label)
    if number is None or may_be_thousands or number != int(number) or abs(number) >= 2**63:
        raise InputError(f"{origin}: class indices are whole numbers, not {label!r}.")
    if class_names and not 0 <= number < len(class_names):
        raise InputError(f"{origin} has the label {label}, and the model's classes are 0 to {len(class_names) - 1}.")
    return int(number)


def _indices_by_name(class_names: Sequence[str]) -> dict[str, int]:
    """Returns the index for each name and synonym, as in "tench, Tinca tinca", unless two classes share it."""
    whole, synonyms = defaultdict[str, set[int]](set), defaultdict[str, set[int]](set)
    for index, name in enumerate(class_names):
        whole[_folded(name)].add(index)
        for synonym in name.split(","):
            synonyms[_folded(synonym)].add(index)
    return {name: min(indices) for name, indices in (synonyms | whole).items() if len(indices) == 1}


def _folded(name: str) -> str:
    """Returns a name in a form that ignores case and separators."""
    name = unicodedata.normalize("NFKC", name)  # macOS stores a folder's accents apart from their letters.
    return name if _NUMBER.fullmatch(name) else re.sub(r"[\s_-]+", " ", name.casefold()).strip()
