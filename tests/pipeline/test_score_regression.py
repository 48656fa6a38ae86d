"""Two releases on labelled samples. Each is judged against itself, so its drift is zero and only its score moves."""

import numpy as np
import pytest

from onnx_amp.pipeline.score_regression import score_regressions
from onnx_amp.reports.release import Ingredients
from onnx_amp.reports.report import Report
from onnx_amp.samples.annotations import TrueBoxes
from onnx_amp.samples.sample import Sample
from tests.graphs import normal
from tests.metrics.comparing import compare
from tests.metrics.tasks.judging import discs, judged, photos
from tests.metrics.tasks.test_transcription import TEXTS, heard, logits

INPUTS, LABELS = normal(400, 4), np.arange(400) % 10


def report_of(validation, samples="the same"):
    return Report(command="run", model="m", validation=validation, ingredients=Ingredients(weights="", samples=samples))


def classifier(wrong, rows=slice(400), output="logits", samples="the same"):
    """It gets the items at `wrong` wrong."""
    scores = np.eye(10, dtype=np.float32)[(LABELS + np.isin(np.arange(400), wrong)) % 10][rows]
    validation = compare(({output: scores}, {output: scores}, Sample("all", {"x": INPUTS[rows]}, LABELS[rows])))
    validation.items = len(scores)
    return report_of(validation, samples)


def as_first_release(report):
    """It stored no fingerprint, and nothing about single items."""
    report = report.model_copy(deep=True, update={"ingredients": None})
    for figure in report.validation.scores().values():
        figure.outcomes, figure.draws = {}, []
    return report


def statuses(now, earlier, margin=0.001):
    return [check.status for check in score_regressions(now, earlier, margin)]


def test_few_items_lost_are_noise_and_more_are_not():
    """Five of five is a chance of 1 in 32, and six of six is 1 in 64."""
    earlier = classifier(range(100))
    assert statuses(classifier(range(105)), earlier) == ["passed"]
    assert statuses(classifier(range(106)), earlier) == ["failed"]
    assert statuses(classifier(range(106)), earlier, margin=0.02) == ["passed"]
    assert statuses(classifier([]), earlier) == ["passed"]


def test_the_same_loss_is_noise_among_many_changes():
    assert statuses(classifier(range(50, 156)), classifier(range(100))) == ["passed"]


def test_equally_good_releases_seldom_fail():
    random = np.random.default_rng(0)
    releases = [classifier(np.flatnonzero(random.random(400) < 0.2)) for _ in range(30)]
    verdicts = [statuses(now, earlier)[0] for now in releases for earlier in releases if now is not earlier]
    assert 0 < verdicts.count("failed") / len(verdicts) < 0.05


def test_order_repetition_and_an_outputs_name_do_not_matter():
    shuffled_twice = np.tile(np.random.default_rng(0).permutation(400), 2)
    for lost, status in (5, "passed"), (6, "failed"):
        assert statuses(classifier(range(lost), shuffled_twice, "scores"), classifier([])) == [status]
    one_often = np.r_[np.arange(400), [0] * 100]
    assert statuses(classifier([0], one_often), classifier([], one_often)) == ["passed"]


def test_added_samples_leave_the_earlier_ones_to_compare_on():
    earlier = classifier([], slice(300), samples="fewer")
    assert statuses(classifier(range(20)), earlier) == ["failed"]
    assert statuses(classifier(range(300, 400)), earlier) == ["passed"]


@pytest.mark.parametrize("rows", [slice(200, 400), slice(190, 400)])
def test_other_samples_neither_pass_nor_fail(rows):
    now, earlier = classifier(range(200, 400), rows), classifier([], slice(200), samples="others")
    (check,) = score_regressions(now, earlier, 0)
    assert (check.status, "labels differ" in check.detail) == ("not run", True)


def test_a_score_that_vanishes_on_the_same_samples_fails():
    unscored = report_of(compare((INPUTS, INPUTS)))
    assert statuses(unscored, classifier([])) == ["failed"]
    assert statuses(unscored, classifier([], samples="others")) == statuses(classifier([]), unscored) == ["not run"]


def test_a_report_of_the_first_release_is_compared_unpaired_if_its_samples_have_the_name():
    earlier = as_first_release(classifier(range(100)))
    assert statuses(classifier(range(115)), earlier) == ["passed"]
    assert statuses(classifier(range(135)), earlier) == ["failed"]
    assert statuses(classifier(range(135), slice(399)), earlier) == ["not run"]
    earlier.validation.data = "1 of the 2 batches from /runner/made-up outputs"
    assert statuses(classifier(range(135), slice(399)), earlier) == ["failed"]
    earlier.validation.data = "other outputs"
    assert statuses(classifier(range(135)), earlier) == ["not run"]


def speech(damage):
    texts = ["the bat sat on the hat" if index < damage else text for index, text in enumerate(TEXTS * 10)]
    return heard(logits(texts), logits(texts), truths=TEXTS * 10)


def masks(damage):
    found = discs(1).repeat(40, 0) - 9.0 * (np.arange(40) < damage)[:, None, None, None]
    return judged(found, found, photos(40), task="image-segmentation", truths=(discs(1)[:, 0] > 0).repeat(40, 0) * 1)


def boxes(damage):
    found = np.zeros((40, 20, 6))
    found[:, 0] = 5, 5, 25, 25, 0.9, 0
    found[:damage, 0, :4] += 30
    truths = [TrueBoxes(np.array([[5.0, 5, 25, 25]]), [0])] * 40
    return judged(found, found, photos(40), task="object-detection", truths=truths)


def embeddings(damage):
    labels = np.arange(160) % 20
    vectors = 3 * normal(20, 32)[labels] + normal(160, 32)
    vectors[:damage] = normal(damage, 32, seed=1)
    sample = {"name": "embedding", "task": "feature-extraction", "labels": labels}
    return judged(vectors, vectors, normal(160, 4), **sample)


@pytest.mark.parametrize(
    ("release", "much", "metrics"),
    [
        (speech, 24, {"wer", "cer"}),
        (masks, 24, {"miou"}),
        (boxes, 24, {"map"}),
        (embeddings, 96, {"recall", "few-shot"}),
    ],
)
def test_every_labelled_metric_is_held(release, much, metrics):
    def outcome(now, earlier):
        return {check.name.split()[2]: check.status for check in score_regressions(now, earlier, 0.001)}

    good, scratched, broken = (release(damage) for damage in (2, 3, much))
    good.items = scratched.items = broken.items = 160 if release is embeddings else 40
    for earlier in report_of(good), as_first_release(report_of(good)):
        assert outcome(report_of(scratched), earlier) == dict.fromkeys(metrics, "passed")
        assert outcome(report_of(broken), earlier) == dict.fromkeys(metrics, "failed")
    assert outcome(report_of(good), report_of(broken)) == dict.fromkeys(metrics, "passed")


def test_pairing_finds_a_loss_that_the_spread_between_items_hides():
    now, earlier = speech(26), speech(20)
    now.items = earlier.items = 40
    assert statuses(report_of(now), report_of(earlier)) == ["failed", "failed"]
    assert statuses(report_of(now), as_first_release(report_of(earlier))) == ["passed", "passed"]
