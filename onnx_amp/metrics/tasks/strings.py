"""Compares two models' strings with each other, and with true transcripts."""

import re
import unicodedata
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnx_amp.metrics.labelled import bootstrap_figure
from onnx_amp.metrics.meters import ErrorRate
from onnx_amp.metrics.result import Figure
from onnx_amp.metrics.tasks.tokens import truth_of
from onnx_amp.samples.sample import Sample


class TextErrors:
    """Measures the candidate's strings against the reference's, and both models' against true transcripts."""

    def __init__(self, *, is_speech: bool) -> None:
        self._is_speech = is_speech
        self.strings, self._words = ErrorRate(), ErrorRate()
        self._rows: dict[str, list[tuple[int, int, int]]] = {"wer": [], "cer": []}
        """Holds both models' edits and the transcript's length, for each item."""

    def add(self, name: str, reference: str, candidate: str, *, is_changed: bool) -> int:
        """Counts one item, and returns its edits in words. `is_changed` may hold for two strings that read alike."""
        edits = edit_distance(reference.split(), candidate.split())
        self.strings.count([name], [int(is_changed)], 1)
        self._words.count([name], [edits], len(reference.split()))
        return edits

    def add_transcript(self, sample: Sample, row: int, reference: str, candidate: str) -> None:
        """Counts both models' errors against the item's transcript, if it has one."""
        truth = truth_of(sample, row)
        if not isinstance(truth, str):
            return
        truth, reference, candidate = map(self._normalised, (truth, reference, candidate))
        for name, split in ("wer", str.split), ("cer", list):
            reference_edits, candidate_edits = (
                edit_distance(split(truth), split(text)) for text in (reference, candidate)
            )
            self._rows[name].append((reference_edits, candidate_edits, len(split(truth))))

    def against_reference(self) -> dict[str, Figure]:
        return {"strings-changed": self.strings.figure(), "word-error": self._words.figure()}

    def against_transcripts(self) -> dict[str, Figure]:
        return {
            name: bootstrap_figure(partial(_error_rates, np.array(rows)), len(rows), "transcript")
            for name, rows in self._rows.items()
            if rows
        }

    def _normalised(self, text: str) -> str:
        """Returns the text as it is compared. Speech has no case and no punctuation, and print has both."""
        text = unicodedata.normalize("NFKC", text)
        if self._is_speech:
            text = "".join(map(_spoken, text.casefold().replace("\u2019", "'")))
            text = re.sub(r"(?<!\w)'|'(?!\w)", " ", text)  # Quotes go, and the apostrophe in "don't" stays.
        return " ".join(text.split())


def _spoken(character: str) -> str:
    """Turns punctuation into a space, by its category, since `\\w` leaves out the vowel signs of Indic scripts."""
    return " " if unicodedata.category(character).startswith("P") and character != "'" else character


def edit_distance(reference: Sequence[str], candidate: Sequence[str]) -> int:
    from rapidfuzz.distance import Levenshtein

    return Levenshtein.distance(reference, candidate)


def _error_rates(rows: NDArray[Any], weights: NDArray[Any]) -> tuple[float, float]:
    reference, candidate, length = weights @ rows
    return float(reference / max(length, 1)), float(candidate / max(length, 1))
