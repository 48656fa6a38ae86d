"""Judges a token classifier by the entities that it finds."""

import re
import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from onnx_amp.exporters.preprocess import Tokens
from onnx_amp.metrics.moments import Floats
from onnx_amp.metrics.parts import PART_SLACK
from onnx_amp.metrics.result import Figure, ShownSample
from onnx_amp.metrics.scores import log_probabilities
from onnx_amp.metrics.tasks import classification
from onnx_amp.metrics.tasks.answers import AnswerTask, ScoreShare, margins
from onnx_amp.metrics.tasks.examples import side_by_side
from onnx_amp.metrics.tasks.reading import Reading, TaskHints
from onnx_amp.metrics.tasks.soundness import ScoreDrift
from onnx_amp.metrics.tasks.tokens import named_texts, token_ids, truth_of
from onnx_amp.options.choices import TaskName
from onnx_amp.runtimes.runner import Arrays
from onnx_amp.samples.keys import item_keys
from onnx_amp.samples.sample import Sample
from onnx_amp.samples.truths import TaggedSpan, Tags

_OUTSIDE = "O"
_PREFIXED = re.compile(r"([BIMELSU])(?:[-_](.+))?")
WordSpans = dict[int, tuple[int, int]]
"""Gives the span of each word's characters, by the index of its first token."""


def read(hints: TaskHints) -> Reading | None:
    ids, outputs = token_ids(hints.sample), classification.scores_among(hints, 3)
    named = [name for name in outputs if hints.outputs[name].shape[2] == len(hints.about.classes)]
    has_prefixes = any(_PREFIXED.fullmatch(name) and name[2:] for name in hints.about.classes)
    is_evident = has_prefixes and ids is not None and any(hints.outputs[n].shape[:2] == ids.shape for n in named)
    if not (outputs and (hints.told or is_evident)):
        return classification.read(hints) if hints.told else None
    [output, *_] = named or outputs
    hints = hints if named else replace(hints, about=replace(hints.about, classes=[]))
    meaning = "joined into entities" if _has_entities(hints) else "each an entity, since no class is named O"
    layout = f"a tag for each word from its first token, {meaning}"
    reading = Reading.of_answers(TaskName.TOKEN_CLASSIFICATION, [output], layout, hints, Entities)
    tags = np.unique(hints.outputs[output].argmax(2)).tolist()
    return replace(reading, has_findings=any(hints.class_name(tag) != _OUTSIDE for tag in tags))


def _has_entities(hints: TaskHints) -> bool:
    return _OUTSIDE in hints.about.classes


class Entities(AnswerTask):
    noun, answers_noun = "text", " words of entities"

    def __init__(self, reading: Reading) -> None:
        super().__init__(reading)
        self._class_drift = ScoreDrift(reading.hints)
        self._true_types: set[str] = set()

    def _add(self, sample: Sample, reference: Arrays, candidate: Arrays, drift: float) -> None:
        sides = [side[self._output].astype(np.float64) for side in (reference, candidate)]
        if self._hints.holds_distributions(self._output, sides[0][0]):
            sides = [log_probabilities(side) for side in sides]
        for row, (name, tokens) in enumerate(named_texts(sample, sides[0], as_pairs=False)):
            expected, actual = (side[row, list(tokens.positions)] for side in sides)
            self._class_drift.add(expected, actual)
            tie = PART_SLACK * drift * self._add_scores(name, expected, actual)
            given = truth_of(sample, row)
            self._has_labels |= given is not None
            truth = _tags_in(given, tokens) if sample.tokens or not sample.truths else None
            words = _word_spans(tokens, truth)
            before, after = self._add_words(name, words, expected[list(words)], actual[list(words)], tie)
            self._against_fp32["f1"].append(_f1_share(after, before))
            if truth:
                right = self._entities(truth.stretches) if truth.are_words else set(truth.stretches)
                self._true_types |= {entity.tag for entity in right}
                self._against_labels["f1"][item_keys(sample)[row]] = _f1_share(before, right), _f1_share(after, right)
            if before or after:
                self._offer_example(len(before ^ after), partial(_example, name, tokens.text, before, after))

    def _add_words(
        self, name: str, words: WordSpans, reference: Floats, candidate: Floats, tie: float
    ) -> tuple[set[TaggedSpan], set[TaggedSpan]]:
        """Counts the words that either model puts in an entity, and returns each model's entities."""
        tags = reference.argmax(1), candidate.argmax(1)
        before, after = (
            self._entities(TaggedSpan(*span, str(tag)) for span, tag in zip(words.values(), each, strict=True))
            for each in tags
        )
        counts, differs = (
            np.array([any(each.start <= start < each.end for each in found) for start, _ in words.values()], bool)
            for found in (before | after, before ^ after)
        )
        is_changed = differs & np.not_equal(*tags)  # B in place of I may leave the entity as it was.
        is_clear = is_changed & (margins(reference, candidate) > tie)
        self._changes.add([name] * int(counts.sum()), is_changed[counts], is_clear[counts])
        self._changes.add_leads(reference[counts], candidate[counts], tags[0][counts])
        return before, after

    def _entities(self, words: Iterable[TaggedSpan]) -> set[TaggedSpan]:
        """Joins tagged words into entities.

        It reads IO, BIO, BIOES, BILOU and BMES as conlleval does, so that an entity may start with any prefix.
        """
        entities: list[TaggedSpan] = []
        is_open = False
        for start, end, tag in words:
            prefix, kind = self._prefix_and_type(self._hints.class_name(int(tag)) if tag.isdecimal() else tag)
            if is_open and prefix in "IMEL" and entities[-1].tag == kind:
                entities[-1] = entities[-1]._replace(end=end)
            elif prefix != _OUTSIDE:
                entities.append(TaggedSpan(start, end, kind))
            is_open = prefix in "BIM"
        return set(entities)

    def _prefix_and_type(self, tag: str) -> tuple[str, str]:
        """Returns a tag's prefix and its type. Parts of speech, and classes with no names, stand alone."""
        if not _has_entities(self._hints):
            return "S", tag
        found = _PREFIXED.fullmatch(tag)
        return (found[1], found[2] or "entity") if found else (_OUTSIDE if tag == _OUTSIDE else "I", tag)

    def limits(self, drift: float) -> Mapping[str, float]:
        return {**super().limits(drift), "class-drift": PART_SLACK * drift}

    def _figures(self) -> dict[str, Figure]:
        known = {self._prefix_and_type(name)[1] for name in self._hints.about.classes}
        if self._true_types and not any(kind in known or re.fullmatch(r"class \d+", kind) for kind in self._true_types):
            self._against_labels.clear()  # Both models would score 0, which is no drop.
        return super()._figures() | (self._class_drift.figures() if self.has_enough else {})


def _tags_in(truth: Any, tokens: Tokens) -> Tags | None:
    """Returns the true tags of as much of the text as the model read.

    An array has a tag for each token, and a negative one marks a token that is no word.
    """
    if isinstance(truth, np.ndarray) and truth.ndim == 1 and truth.dtype.kind in "iu":
        tagged = [(span, truth[place]) for span, place in zip(tokens.spans, tokens.positions, strict=True)]
        return Tags(tuple(TaggedSpan(*span, str(tag)) for span, tag in tagged if tag >= 0), are_words=True)
    if not isinstance(truth, Tags):
        return None
    read_up_to = max((end for _, end in tokens.spans), default=0)
    return truth._replace(stretches=tuple(each for each in truth.stretches if each.start < read_up_to))


def _word_spans(tokens: Tokens, truth: Tags | None) -> WordSpans:
    """Returns the words that the user tagged, or else the tokenizer's, with punctuation apart."""
    if truth and truth.are_words:
        firsts = np.searchsorted([end for _, end in tokens.spans], [each.start for each in truth.stretches], "right")
        return {int(first): (each.start, each.end) for first, each in zip(firsts, truth.stretches, strict=True)}
    words: WordSpans = {}
    first, follows_punctuation = 0, False
    for index, (start, end) in enumerate(tokens.spans):
        piece = tokens.text[start:end]
        is_new = not index or tokens.words[index] != tokens.words[index - 1] or piece[:1].isspace()
        is_punctuation = {unicodedata.category(character)[0] for character in piece.strip()} == {"P"}
        if is_new or is_punctuation or follows_punctuation:
            first, words[index] = index, (end - len(piece.lstrip()), end)
        words[first], follows_punctuation = (words[first][0], end), is_punctuation
    return {first: (start, end) for first, (start, end) in words.items() if start < end}


def _f1_share(found: set[TaggedSpan], right: set[TaggedSpan]) -> ScoreShare:
    return ScoreShare(2 * len(found & right), len(found) + len(right))


def _example(name: str, text: str, reference: set[TaggedSpan], candidate: set[TaggedSpan]) -> ShownSample:
    def marked(entities: set[TaggedSpan]) -> str:
        result = text
        for start, end, kind in sorted(entities, reverse=True):
            result = f"{result[:start]}[{result[start:end]}]{kind}{result[end:]}"
        return result

    lost, gained = reference - candidate, candidate - reference
    caption = f"{len(lost):,} lost and {len(gained):,} gained, of FP32's {len(reference):,}"
    return side_by_side(ShownSample(sample=name, caption=caption), marked(reference), marked(candidate))
