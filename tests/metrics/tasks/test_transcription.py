"""A wrong word fails. A near tie does not, and nor does a letter that comes a frame late."""

import jiwer
import numpy as np
import pytest

from onnx_amp.graph.metadata import About
from tests.graphs import normal
from tests.metrics.tasks.judging import failed, judged, photos, replaces_limits, softmax

PIECES = ["", *"abcdefghijklmnopqrstuvwxyz' "]
SPEECH, OCR = (About(task, PIECES, 0) for task in ("automatic-speech-recognition", "image-to-text"))
TEXTS = ["the cat sat on the mat", "a little green bottle", "don't look down", "one two three four"]


def logits(texts):
    """Each letter takes one frame in three."""
    scores = normal(len(texts), 72, len(PIECES))
    frames = np.zeros(scores.shape[:2], int)
    for row, text in enumerate(texts):
        frames[row, : 3 * len(text) : 3] = [PIECES.index(letter) for letter in text]
    np.put_along_axis(scores, frames[..., None], 12, axis=2)
    return scores


def heard(reference, candidate, **options):
    return judged(reference, candidate, normal(len(reference), 400), name="logits", **{"about": SPEECH, **options})


def test_error_rates_are_jiwers():
    reference = ["the cat sat on a mat", *TEXTS[1:]]
    candidate = ["the cat sat on a mat", "a litle green bottle", "", "one two two three for"]
    metrics = heard(logits(reference), logits(candidate), truths=TEXTS).task.metrics
    for labelled, unlabelled, rate in ("wer", "word-error", jiwer.wer), ("cer", "char-error", jiwer.cer):
        assert metrics[labelled].reference == pytest.approx(rate(TEXTS, reference))
        assert metrics[labelled].candidate == pytest.approx(rate(TEXTS, candidate))
        assert metrics[unlabelled].value == pytest.approx(rate(reference, candidate))
    assert metrics["strings-changed"].value == 0.75


@pytest.mark.parametrize("form", [np.asarray, lambda scores: softmax(scores, 2)], ids=["logits", "probabilities"])
def test_one_wrong_letter_fails_among_thousands(form):
    texts = TEXTS * 100
    validation = heard(form(logits(texts)), form(logits(["the bat sat on the mat", *texts[1:]])))
    assert failed(validation) == {"clear-char-error"}
    words = [(each.model, each.text) for each in validation.task.examples[0].words]
    assert words == [("both", "the"), ("reference", "cat"), ("candidate", "bat"), ("both", "sat on the mat")]


def test_a_near_tie_passes_in_a_short_text():
    reference, candidate = logits(["cat"]), logits(["cat"])
    reference[0, 0, PIECES.index("b")], candidate[0, 0, PIECES.index("b")] = 11.99, 12.01
    validation = heard(reference, candidate)
    assert validation.passed and validation.task.metrics["strings-changed"].value == 1


def test_a_letter_may_come_a_frame_late():
    reference, candidate = logits(TEXTS), logits(TEXTS)
    reference[0, 0, 0], candidate[0, 0, 0] = 11.99, 12.01
    candidate[0, 1, PIECES.index("t")] = 12.5
    assert heard(reference, candidate).task.metrics["clear-char-error"].value == 0


def test_scores_are_held_where_the_strings_stay():
    negated = logits(TEXTS)
    negated[..., PIECES.index("z")] *= -1
    assert failed(heard(logits(TEXTS), negated)) == {"class-drift"}
    assert failed(heard(logits(TEXTS), 1.03 * logits(TEXTS))) == {"scale-change"}


def test_case_and_punctuation_count_in_print_alone():
    truths, scores = ["The cat sat, on the 'mat'.", TEXTS[1], "Don\u2019t look down!", TEXTS[3]], logits(TEXTS)
    assert heard(scores, scores, truths=truths).task.metrics["wer"].reference == 0
    assert judged(scores, scores, photos(), about=OCR, truths=truths).task.metrics["wer"].reference > 0


def test_time_may_come_first():
    scores = logits(TEXTS).swapaxes(0, 1)
    assert judged(scores, scores, photos(), about=OCR, truths=TEXTS).task.metrics["cer"].reference == 0


def test_a_limit_on_wer_is_on_its_rise():
    reference, candidate = logits(TEXTS), logits(["the bat sat on the mat", *TEXTS[1:]])
    assert "wer" in failed(heard(reference, candidate, truths=TEXTS, metric=["wer=0.01"]))
    assert "wer" not in failed(heard(candidate, reference, truths=TEXTS, metric=["wer=0.01"]))


def test_without_a_vocabulary_only_the_user_replaces_the_limits():
    scores = logits(TEXTS)[..., ::-1].copy()
    guessed, asked = (heard(scores, scores, about=None, task=task) for task in (None, SPEECH.task))
    assert "blank at 28" in guessed.task.assumed
    assert (replaces_limits(guessed), replaces_limits(asked)) == (False, True)


def test_silence_replaces_no_limit():
    assert not replaces_limits(heard(logits([""]), logits([""])))
