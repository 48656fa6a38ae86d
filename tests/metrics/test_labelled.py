import numpy as np
import pytest
from sklearn.neighbors import NearestCentroid
from sklearn.preprocessing import normalize

from onnx_amp.errors import InputError
from onnx_amp.samples.sample import Sample
from tests.graphs import normal
from tests.metrics.comparing import compare, figure, stated


def classified(right, lost, gained, wrong):
    """A run whose true class is always 1."""
    reference = np.repeat([1, 1, 0, 0], [right, lost, gained, wrong])
    candidate = np.repeat([1, 0, 1, 0], [right, lost, gained, wrong])
    sample = Sample("all", {}, np.ones(len(reference), int), tuple(f"item {i}" for i in range(len(reference))))
    return np.eye(2)[reference], np.eye(2)[candidate], sample


def embedded(noise, spread=1.0, classes=6, each=12):
    labels = np.tile(np.arange(classes), each)
    reference = normal(classes, 16)[labels] + normal(len(labels), 16, scale=spread)
    candidate = reference + normal(len(labels), 16, seed=1, scale=noise)
    return {"embedding": reference}, {"embedding": candidate}, Sample("all", {}, labels.astype(str))


def test_accuracy_is_a_paired_difference():
    found = figure(compare(classified(80, 6, 2, 12)), "accuracy")
    assert (found.reference, found.candidate, found.value) == (0.86, 0.82, -0.04)
    assert found.worst.sample == "item 80"


@pytest.mark.slow
def test_the_interval_covers_the_true_difference_about_95_times_in_100():
    draws = np.random.default_rng(0).multinomial(200, [0.8, 0.06, 0.03, 0.11], size=300)
    found = [figure(compare(classified(*draw), metric="accuracy", brief=True), "accuracy") for draw in draws]
    assert 0.92 < np.mean([each.interval[0] <= -0.03 <= each.interval[1] for each in found]) < 0.985


def test_no_flips_on_few_items_is_not_certainty():
    few, many = (figure(compare(classified(count, 0, 0, 0)), "accuracy").interval for count in (10, 1000))
    assert few[0] < -0.1 < -0.01 < many[0] < 0


@pytest.mark.parametrize(
    ("metric", "passed"),
    [
        ("accuracy", False),
        ("accuracy=0.04", True),
        ("accuracy-drop<=3%", False),
        ("accuracy>=-0.04", True),
        ("accuracy>=82%", True),
        ("accuracy>=0.83", False),
        ("accuracy>=0.9", False),
    ],
)
def test_accuracy_is_bounded_by_its_drop_or_a_floor(metric, passed):
    assert compare(classified(80, 6, 2, 12), metric=metric, max_drift=np.inf).passed is passed


def test_accuracy_of_a_model_that_gives_class_indices():
    run = np.array([1, 2]), np.array([1, 0]), Sample("all", {}, np.array([1, 2]))
    assert figure(compare(run, metric="accuracy"), "accuracy").value == -0.5


def test_accuracy_that_cannot_be_measured_is_noted_or_if_asked_for_refused():
    run = np.eye(2), np.eye(2), Sample("all", {}, np.array([1, 2]))
    assert "label 2, with 2 classes" in compare(run).notes[0]
    with pytest.raises(InputError, match="label 2"):
        compare(run, metric="accuracy")
    with pytest.raises(InputError, match="no labels"):
        compare(run[:2], metric="accuracy")


def test_labels_that_the_reference_itself_misses_are_doubted():
    assert "numbered" in compare(classified(2, 0, 0, 98)).notes[0]
    assert not compare(classified(90, 0, 0, 10)).notes


def test_both_models_get_the_same_episodes():
    found = figure(compare(embedded(noise=0)), "few-shot")
    assert 0.5 < found.reference == found.candidate < 1
    assert found.interval == (0, 0)
    assert "5-way 5-shot, 100 episodes" in found.text


@pytest.mark.slow
def test_few_shot_agrees_with_scikit_learns_nearest_centroid():
    reference, _, sample = run = embedded(noise=0, spread=1.5, classes=5, each=20)
    vectors, random, scores = normalize(reference["embedding"]), np.random.default_rng(1), []
    for _ in range(100):
        rows = np.array([random.permutation(np.flatnonzero(sample.labels == str(way))) for way in range(5)])
        support, query = rows[:, :5].ravel(), rows[:, 5:].ravel()
        classifier = NearestCentroid().fit(vectors[support], sample.labels[support])
        scores.append(np.mean(classifier.predict(vectors[query]) == sample.labels[query]))
    assert figure(compare(run), "few-shot").reference == pytest.approx(np.mean(scores), abs=0.02)


def test_few_shot_is_a_budget():
    options = {"metric": "few-shot(ways=3, shots=1)=2%", "max_drift": np.inf}
    assert compare(embedded(noise=1e-3), **options).passed
    validation = compare(embedded(noise=1), **options)
    assert not validation.passed
    low, high = figure(validation, "few-shot(ways=3,shots=1)").interval
    assert low < -validation.checks[1].value < high < 0


def test_few_shot_takes_the_class_token_when_there_is_no_pooled_output():
    reference, _, sample = embedded(noise=0)
    tokens = {"hidden": np.stack([reference["embedding"], normal(72, 16, seed=5)], axis=1)}
    pooled = figure(compare((reference, reference, sample)), "few-shot")
    assert figure(compare((tokens, tokens, sample), metric="few-shot"), "few-shot") == pooled


def test_few_shot_needs_enough_of_each_class():
    assert "few-shot" not in compare(embedded(noise=0, each=5)).outputs[0].metrics
    with pytest.raises(InputError, match="5 classes with at least 6 items each"):
        compare(embedded(noise=0, each=5), metric="few-shot")


def test_a_subset_too_small_for_few_shot_says_so_and_goes_on():
    validation = compare(embedded(noise=0, each=5), metric="few-shot", is_subset=True)
    assert [check.status for check in stated(validation)] == ["passed", "not run"]
