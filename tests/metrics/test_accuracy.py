"""Accuracy for each form of classifier, and the doubt on a reading of the labels that nothing bears out."""

import numpy as np
import pytest

from onnx_amp.errors import InputError
from onnx_amp.samples.sample import Sample
from tests.metrics.comparing import compare

CLASSES = np.arange(60) % 4
NAMES = np.array(["ant", "bee", "cat", "dog"])
SCORES = np.eye(4, dtype=np.float32)


def validated(output, labels, **options):
    sample = Sample("all", {"x": np.arange(len(labels))}, labels)
    return compare(({"logits": output}, {"logits": output}, sample), **options)


def accuracy(output, labels):
    return validated(output, labels).scores()["accuracy of logits"]


@pytest.mark.parametrize(
    ("output", "labels"),
    [
        (SCORES[CLASSES], NAMES[CLASSES]),
        (CLASSES, CLASSES),
        (CLASSES[:, None], NAMES[CLASSES]),
        (NAMES[CLASSES].astype(object), NAMES[CLASSES]),
        (np.float32([[0.3], [0.7]])[CLASSES % 2], CLASSES % 2),
        (np.float32([-2, 0.2])[CLASSES % 2], NAMES[CLASSES % 2]),
        (SCORES[CLASSES].reshape(10, 6, 4), CLASSES.reshape(10, 6)),
        (CLASSES.reshape(10, 6), np.where(np.arange(60) % 7, CLASSES, -100).reshape(10, 6)),
    ],
)
def test_each_form_of_classifier_is_scored(output, labels):
    figure = accuracy(output, labels)
    assert (figure.candidate, figure.doubt, len(figure.outcomes)) == (1, None, len(labels))


@pytest.mark.parametrize("order", [[1, 2, 3, 0], [0, 1, 3, 2]])
def test_classes_in_another_order_are_in_doubt(order):
    output, labels = SCORES[order][CLASSES], NAMES[CLASSES]
    assert "sorted order" in accuracy(output, labels).doubt
    with pytest.raises(InputError, match="sorted order"):
        validated(output, labels, metric="accuracy")


def test_one_weak_class_casts_no_doubt_on_the_order():
    figure = accuracy(SCORES[[0, 1, 2, 2]][CLASSES], NAMES[CLASSES])
    assert (figure.candidate, figure.doubt) == (0.75, None)


def test_a_count_is_not_trusted_as_a_class():
    assert accuracy(np.ones(60, np.int64), CLASSES).doubt


def test_names_must_be_as_many_as_the_classes():
    found = validated(SCORES[CLASSES], NAMES[CLASSES % 3])
    assert not found.scores()
    assert "3 names, and it has 4 classes" in found.notes[0]


def test_named_classes_that_nothing_bears_out_take_a_limit_while_no_answer_changes():
    labels, unchanged = NAMES[CLASSES], SCORES[np.zeros(60, int)]
    validation = validated(unchanged, labels, metric="accuracy")
    assert validation.passed and validation.scores()["accuracy of logits"].doubt
    sample = Sample("all", {"x": np.arange(60)}, labels)
    with pytest.raises(InputError, match="sorted order"):
        compare(({"logits": unchanged}, {"logits": SCORES[CLASSES]}, sample), metric="accuracy")
