"""Judges speech recognition and OCR by the strings that their CTC scores spell."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnx_amp.metrics.decisions import clear_flips
from onnx_amp.metrics.kinds import are_probabilities, is_named_as_scores, tensor_feeds, token_feeds
from onnx_amp.metrics.meters import ErrorRate
from onnx_amp.metrics.pair import Pair
from onnx_amp.metrics.result import Figure, Kind, ShownSample
from onnx_amp.metrics.task import FLIP_DIVISOR
from onnx_amp.metrics.tasks.decoding import DecodingTask
from onnx_amp.metrics.tasks.examples import side_by_side, with_picture
from onnx_amp.metrics.tasks.reading import Reading, TaskHints, item_names
from onnx_amp.metrics.tasks.soundness import ScoreDrift
from onnx_amp.metrics.tasks.strings import TextErrors, edit_distance
from onnx_amp.options.choices import TaskName
from onnx_amp.runtimes.runner import Arrays
from onnx_amp.samples.feeds import images_in
from onnx_amp.samples.sample import Sample
from onnx_amp.text import counted

_FEWEST_PIECES = 10  # The smallest alphabet is the digits.
_USUAL_BLANKS = 0.3  # At least this share of the frames is usually blank.
# A piece counts as winning this many frames, since one tie may halve the probability of one that occurs once.
_RARE_PIECE = 20
_TIES_SLACK = 5.0  # With ties, the character error may be this many times the drift budget.
_SHORT_TEXT = 100  # In fewer characters than this, a single tie would use up the allowance.


@dataclass(frozen=True)
class _Spelling:
    """Turns the best piece of each frame into a text, as greedy CTC decoding does."""

    pieces: Sequence[str]
    """Holds the vocabulary. If it is empty, each piece is a word, and is written as its number."""
    blank: int
    are_probabilities: bool

    def text(self, frames: NDArray[np.intp]) -> str:
        is_new = np.diff(frames, prepend=-1) != 0
        spelt = frames[is_new & (frames != self.blank)].tolist()
        text = "".join(self.pieces[piece] if self.pieces else f"{piece} " for piece in spelt)
        return " ".join(text.split())

    def characters(self, text: str) -> Sequence[str]:
        return text if self.pieces else text.split()


def read(hints: TaskHints) -> Reading | None:
    fitting = [name for name, output in hints.outputs.items() if _has_frames(output, hints.sample)]
    # Hidden states may come first, and have the same rank.
    fitting.sort(key=lambda name: (not _vocabulary(name, hints), not _are_scores(name, hints.outputs[name])))
    return next(filter(None, (_read_output(name, hints) for name in fitting)), None)


def _read_output(name: str, hints: TaskHints) -> Reading | None:
    output, pieces = hints.outputs[name], _vocabulary(name, hints)
    wins = np.bincount(output.argmax(2).ravel(), minlength=output.shape[2])
    blank = hints.about.blank
    is_stated = bool(pieces) and blank is not None and 0 <= blank < len(wins)
    if blank is None or not is_stated:
        blank = int(wins.argmax())
        looks_so = _are_scores(name, output) and len(wins) >= _FEWEST_PIECES and blank in (0, len(wins) - 1)
        if wins[blank] < _USUAL_BLANKS * wins.sum() or not (looks_so or hints.is_asked):
            return None
    spelling = _Spelling(pieces, blank, hints.holds_probabilities(name, output))
    vocabulary = "the model's vocabulary" if pieces else "no vocabulary, so pieces are shown by number"
    return Reading(
        TaskName.SPEECH if images_in(hints.sample.feeds) is None else TaskName.OCR,
        [name],
        f"CTC scores with the blank at {blank} and {vocabulary}",
        hints,
        has_findings=bool(wins[blank] < wins.sum()),
        make=partial(Transcription, spelling=spelling),
        # Speakers, sound events and tags are scored by the frame too, and there the timing is the answer.
        may_replace=hints.is_asked or (is_stated and hints.told is not None),
    )


def _has_frames(output: NDArray[Any], sample: Sample) -> bool:
    """Returns whether the output may hold scores for frames.

    Scores at each of the input's tokens are a language model's or a tagger's, whose repeats count.
    """
    if output.ndim != 3 or output.dtype.kind != "f" or not output.size or output.shape[2] < 2:
        return False
    return not any(feed.shape == output.shape[:2] and feed.max() > 1 for feed in token_feeds(sample))


def _vocabulary(name: str, hints: TaskHints) -> Sequence[str]:
    return hints.about.classes if len(hints.about.classes) == hints.outputs[name].shape[2] else []


def _are_scores(name: str, output: NDArray[Any]) -> bool:
    """Returns whether the output is named as scores, or holds probabilities or their logarithms."""
    first = output.reshape(-1, output.shape[2])[:8]
    are_logarithms = first.max() <= 0 and are_probabilities(np.exp(first))
    return is_named_as_scores(name) or are_probabilities(first) or bool(are_logarithms)


class Transcription(DecodingTask):
    def __init__(self, reading: Reading, spelling: _Spelling) -> None:
        super().__init__(reading)
        self._spelling = spelling
        self._characters, self._clear = ErrorRate(), ErrorRate()
        self._score_drift = ScoreDrift(reading.hints, _RARE_PIECE if spelling.are_probabilities else None)
        self._texts = TextErrors(is_speech=reading.name == TaskName.SPEECH)

    def _add(self, sample: Sample, reference: Arrays, candidate: Arrays, drift: float) -> None:
        reference_scores, candidate_scores = (
            _items_first(side[self._output], sample) for side in (reference, candidate)
        )
        names = item_names(sample, len(reference_scores))
        reference_scores, candidate_scores = reference_scores[: len(names)], candidate_scores[: len(names)]
        self._score_drift.add(reference_scores, candidate_scores)

        pair = Pair(Sample(sample.name, {}), Kind.CLASSES, reference_scores, candidate_scores, (reference, candidate))
        ties_conceded = np.where(clear_flips(pair, drift), *pair.best)
        frames = [each.reshape(len(names), -1) for each in (*pair.best, ties_conceded)]
        for row, name in enumerate(names):
            reference_text, candidate_text, conceded = (self._spelling.text(each[row]) for each in frames)
            edits, clear_edits = self._add_item(name, reference_text, candidate_text, conceded)
            if reference_text or candidate_text:
                self._offer_example(
                    edits + clear_edits, partial(_example, sample, row, name, reference_text, candidate_text, edits)
                )
            if self._spelling.pieces:
                self._texts.add_transcript(sample, row, reference_text, candidate_text)

    def limits(self, drift: float) -> Mapping[str, float]:
        with_ties = _TIES_SLACK * drift * max(1, _SHORT_TEXT / max(self._characters.length, 1))
        return {"clear-char-error": drift / FLIP_DIVISOR, "char-error": with_ties, **self._score_drift.limits(drift)}

    def _figures(self) -> dict[str, Figure]:
        return {
            **self._texts.against_reference(),
            "char-error": self._characters.figure(),
            "clear-char-error": self._clear.of_worst_sample(),
            **self._score_drift.figures(),
            **self._texts.against_transcripts(),
        }

    def _add_item(self, name: str, reference: str, candidate: str, conceded: str) -> tuple[int, int]:
        """Counts one item, and returns its edits and those of them that were clear.

        `conceded` is the reference's text, with each tied frame decided as the candidate did.
        """
        characters = self._spelling.characters
        edits = edit_distance(characters(reference), characters(candidate))
        # A letter that moves to the next frame may be a tie in one frame and not in the other, and is no edit.
        clear_edits = min(edits, edit_distance(characters(conceded), characters(candidate)))
        self._texts.add(name, reference, candidate, is_changed=reference != candidate)
        self._characters.count([name], [edits], len(characters(reference)))
        self._clear.count([name], [clear_edits], len(characters(reference)))
        return edits, clear_edits


def _items_first(scores: NDArray[Any], sample: Sample) -> NDArray[Any]:
    """Returns the scores with the items on the first axis. Time may come first instead, as CTC losses want it."""
    batches = {len(feed) for feed in tensor_feeds(sample) if feed.ndim > 1}
    return scores.swapaxes(0, 1) if len(scores) not in batches and scores.shape[1] in batches else scores


def _example(sample: Sample, row: int, name: str, reference: str, candidate: str, edits: int) -> ShownSample:
    return side_by_side(with_picture(sample, row, name, f"{counted(edits, 'character')} changed"), reference, candidate)
