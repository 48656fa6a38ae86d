"""Judges a generator by its choice of token at every step, and shows which of its texts changed.

The limits are on teacher forcing, where both models are given FP32's tokens. Running free, one tie changes all that
follows it, so a changed text is shown and fails nothing.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np

from onnx_amp.graph.links import LOGITS
from onnx_amp.metrics.decisions import ScoreFlips, clear_flips
from onnx_amp.metrics.meters import WorstItems
from onnx_amp.metrics.pair import Pair
from onnx_amp.metrics.result import Figure, Kind, ShownSample
from onnx_amp.metrics.scores import kl_divergence
from onnx_amp.metrics.task import FLIP_DIVISOR
from onnx_amp.metrics.tasks.decoding import DecodingTask, pair_of
from onnx_amp.metrics.tasks.examples import side_by_side
from onnx_amp.metrics.tasks.reading import Reading, TaskHints
from onnx_amp.metrics.tasks.soundness import ScoreDrift
from onnx_amp.metrics.tasks.strings import TextErrors
from onnx_amp.options.choices import TaskName
from onnx_amp.runtimes.runner import Arrays
from onnx_amp.samples.sample import Sample
from onnx_amp.text import counted, percent

MEAN_KL, _WORST_KL = 10.0, 200.0  # The limits on KL are these multiples of the squared drift budget.

Spell = Callable[[Sequence[int]], str]


def read(hints: TaskHints) -> Reading | None:
    """Reads a language model that is one graph, and so gives the scores for every position of a text at once."""
    outputs = [name for name, each in hints.outputs.items() if each.dtype.kind == "f" and each.ndim == 3]
    if not (hints.task and outputs):
        return None
    scores = max(outputs, key=lambda name: hints.outputs[name].shape[-1])
    layout = "scores over a vocabulary at each position"
    return Reading(hints.task, [scores], layout, hints, make_in_eight_bits=TokenChoices)


class TokenChoices(DecodingTask):
    """Compares the two models' choices of token, from logits with the axes [items, steps, vocabulary]."""

    def __init__(self, reading: Reading) -> None:
        super().__init__(reading)
        self._steps = self._agreed = 0
        self._total_kl, self._worst_kl = 0.0, WorstItems()
        self._flips: ScoreFlips | None = None
        self._score_drift = ScoreDrift(reading.hints)

    def _add(self, sample: Sample, reference: Arrays, candidate: Arrays, drift: float) -> None:
        self._add_pair(pair_of(self._output, Kind.TOKENS, sample, reference, candidate), drift)

    def _add_pair(self, pair: Pair, drift: float) -> None:
        self._flips = self._flips or ScoreFlips(drift, may_be_probabilities=False)
        self._flips.add(pair)
        real = pair.real_positions(len(pair.best[0]))
        self._score_drift.add(*(side[real] for side in pair.vectors))
        divergences = np.where(real, kl_divergence(pair), 0)
        self._steps += int(real.sum())
        self._agreed += int(np.equal(*pair.best)[real].sum())
        self._total_kl += float(divergences.sum())
        self._worst_kl.add(pair.items, divergences.reshape(len(pair.items), -1).max(1))

    def limits(self, drift: float) -> Mapping[str, float]:
        return {
            "mean-kl": MEAN_KL * drift**2,
            "worst-kl": _WORST_KL * drift**2,
            "clear-tokens": drift / FLIP_DIVISOR,
            **self._score_drift.limits(drift),
        }

    def _figures(self) -> dict[str, Figure]:
        share = self._agreed / max(self._steps, 1)
        return {
            "same-token": Figure(value=share, text=f"{percent(share)} of {counted(self._steps, 'step')}"),
            "clear-tokens": (self._flips or ScoreFlips(0, may_be_probabilities=False)).figure(),
            "mean-kl": Figure.of(self._total_kl / max(self._steps, 1)),
            "worst-kl": self._worst_kl.figure(),
            **self._score_drift.figures(),
        }


class Generation(TokenChoices):
    """Compares a generator's tokens, a few steps of one item at a time, and the texts that each model writes."""

    def __init__(self, hints: TaskHints, spell: Spell, how: str, *, is_speech: bool, brief: bool) -> None:
        name = TaskName.SPEECH if is_speech else TaskName.TEXT_GENERATION
        super().__init__(Reading(name, [LOGITS], how, hints, is_brief=brief))
        self._spell = spell
        self._texts = TextErrors(is_speech=is_speech)
        self._first_flip_was_clear: dict[str, bool] = {}

    def _add_pair(self, pair: Pair, drift: float) -> None:
        super()._add_pair(pair, drift)
        agree = np.equal(*pair.best)
        if not agree.all():
            was_clear = clear_flips(pair, drift, may_be_probabilities=False)[agree.argmin()]
            self._first_flip_was_clear.setdefault(pair.sample.name, bool(was_clear))

    def has_flipped(self, name: str) -> bool:
        """Returns whether any token of this item changed. If none did, running free would give FP32's very tokens."""
        return name in self._first_flip_was_clear

    def add_texts(
        self, sample: Sample, row: int, name: str, reference: Sequence[int], candidate: Sequence[int]
    ) -> None:
        """Compares what each model generates by itself for one item."""
        reference_text, candidate_text = self._spell(reference), self._spell(candidate)
        edits = self._texts.add(name, reference_text, candidate_text, is_changed=list(reference) != list(candidate))
        self._texts.add_transcript(sample, row, reference_text, candidate_text)
        place = next((n for n, (a, b) in enumerate(zip(reference, candidate, strict=False), 1) if a != b), None)
        kind = "a clear choice" if self._first_flip_was_clear.get(name) else "a near tie"
        caption = (
            f"changed at token {place} of {len(reference)}, {kind}"
            if place
            else f"{counted(len(reference), 'token')}, the same"
        )
        badness = edits + 1e6 * self._first_flip_was_clear.get(name, False)
        self._offer_example(
            badness, partial(side_by_side, ShownSample(sample=name, caption=caption), reference_text, candidate_text)
        )

    def _figures(self) -> dict[str, Figure]:
        against_reference = self._texts.against_reference() if self._texts.strings.length else {}
        return super()._figures() | against_reference | self._texts.against_transcripts()
