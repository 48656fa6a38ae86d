"""Compares two models' strings with each other, and with true transcripts."""

import difflib
import re
import unicodedata
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnx_amp.metrics.labelled import resampled
from onnx_amp.metrics.meters import Rate
from onnx_amp.metrics.result import Example, Figure, Words
from onnx_amp.samples import Sample


class TextErrors:
    """Measures the candidate's strings against the reference's, and both models' against true transcripts."""

    def __init__(self, *, is_speech: bool) -> None:
        self._is_speech = is_speech
        self.strings, self._words = Rate(), Rate()
        self._rows: dict[str, list[tuple[int, int, int]]] = {"wer": [], "cer": []}
        """Holds both models' edits and the transcript's length, for each item."""

    def add(self, name: str, ours: str, theirs: str, *, is_changed: bool) -> int:
        """Counts one item, and returns its edits in words. `is_changed` may hold for two strings that read alike."""
        edits = edit_distance(ours.split(), theirs.split())
        self.strings.count([name], [int(is_changed)], 1)
        self._words.count([name], [edits], len(ours.split()))
        return edits

    def add_transcript(self, sample: Sample, row: int, ours: str, theirs: str) -> None:
        """Counts both models' errors against the item's transcript, if it has one."""
        truths = sample.truths or (() if sample.labels is None else sample.labels.tolist())
        if row >= len(truths) or not isinstance(truths[row], str):
            return
        truth, ours, theirs = map(self._normalised, (truths[row], ours, theirs))
        for name, split in ("wer", str.split), ("cer", list):
            our_edits, their_edits = (edit_distance(split(truth), split(text)) for text in (ours, theirs))
            self._rows[name].append((our_edits, their_edits, len(split(truth))))

    def against_reference(self) -> dict[str, Figure]:
        return {"strings-changed": self.strings.figure(), "word-error": self._words.figure()}

    def against_transcripts(self) -> dict[str, Figure]:
        return {
            name: resampled(partial(_error_rates, np.array(rows)), len(rows), "transcript")
            for name, rows in self._rows.items()
            if rows
        }

    def _normalised(self, text: str) -> str:
        """Speech has no case and no punctuation. Print has both."""
        text = unicodedata.normalize("NFKC", text)
        if self._is_speech:
            text = "".join(map(_spoken, text.casefold().replace("\u2019", "'")))
            text = re.sub(r"(?<!\w)'|'(?!\w)", " ", text)  # quotes, unlike the apostrophe in "don't"
        return " ".join(text.split())


def _spoken(character: str) -> str:
    """By category, since `\\w` leaves out the vowel signs of Indic scripts."""
    return " " if unicodedata.category(character).startswith("P") and character != "'" else character


def edit_distance(ours: Sequence[str], theirs: Sequence[str]) -> int:
    from rapidfuzz.distance import Levenshtein

    return Levenshtein.distance(ours, theirs)


def _error_rates(rows: NDArray[Any], weights: NDArray[Any]) -> tuple[float, float]:
    ours, theirs, length = weights @ rows
    return float(ours / max(length, 1)), float(theirs / max(length, 1))


def side_by_side(example: Example, ours: str, theirs: str) -> Example:
    """Adds the words that both gave, and those that only one did."""
    our_words, their_words = ours.split(), theirs.split()
    matcher = difflib.SequenceMatcher(None, our_words, their_words, autojunk=False)
    for change, start, stop, their_start, their_stop in matcher.get_opcodes():
        our_part, their_part = " ".join(our_words[start:stop]), " ".join(their_words[their_start:their_stop])
        if change == "equal":
            example.words.append(Words(model="both", text=our_part))
        else:
            sides = Words(model="reference", text=our_part), Words(model="candidate", text=their_part)
            example.words += [words for words in sides if words.text]
    return example
