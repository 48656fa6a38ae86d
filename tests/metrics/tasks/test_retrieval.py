"""Embeddings are judged by their neighbours only when the user says that they are for search."""

import numpy as np
import pytest

from onnx_amp.graph.metadata import About
from tests.graphs import normal
from tests.metrics.tasks.judging import failed, judged, replaces_limits

TASK = "feature-extraction"
LABELS = np.arange(80) % 8
VECTORS = normal(8, 32)[LABELS] + normal(80, 32, scale=1.5)


def searched(reference, candidate, **options):
    return judged(reference, candidate, normal(len(reference), 5), name="embedding", **{"task": TASK, **options})


def top_ten(vectors):
    unit = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    return np.argsort(-unit @ unit.T, axis=1)[:, 1:11]


@pytest.mark.parametrize("about", [None, About(TASK)], ids=["guessed", "metadata"])
def test_unasked_it_only_adds_figures(about):
    validation = searched(VECTORS, VECTORS + normal(80, 32, seed=1, scale=0.025), task=None, about=about)
    assert "neighbours" in validation.task.metrics
    assert failed(validation) == {"drift"}


def test_asked_it_replaces_the_limits():
    assert searched(VECTORS, VECTORS + normal(80, 32, seed=1, scale=0.025)).passed


def test_overlap_and_recall_are_as_a_plain_search_finds():
    noisy = VECTORS + normal(80, 32, seed=1, scale=2)
    metrics = searched(VECTORS, noisy, labels=LABELS).task.metrics
    recalls = [(LABELS[top_ten(each)] == LABELS[:, None]).any(1).mean() for each in (VECTORS, noisy)]
    overlap = np.mean([len({*a} & {*b}) / 10 for a, b in zip(top_ten(VECTORS), top_ten(noisy), strict=True)])
    assert [metrics["recall"].reference, metrics["recall"].candidate] == pytest.approx(recalls)
    assert metrics["neighbours"].value == pytest.approx(overlap, abs=0.02)


def test_copies_of_one_sample_tie():
    copies = VECTORS[np.arange(80) % 4]
    assert searched(copies, copies + normal(80, 32, seed=1, scale=1e-3)).passed


def test_a_rotation_fails_against_an_index_from_fp32():
    assert "neighbours" in failed(searched(VECTORS, VECTORS[:, ::-1]))


def test_a_common_offset_hides_no_wrong_order():
    assert "neighbours" in failed(searched(VECTORS + 100, VECTORS[::-1] + 100))


def test_one_wrong_sample_fails_beyond_those_searched():
    reference = normal(2010, 16)
    candidate = reference.copy()
    candidate[-1] = reference[0]
    assert failed(searched(reference, candidate)) == {"embedding-drift"}


def test_too_few_samples_keep_their_limits():
    validation = searched(VECTORS[:3], 1.015 * VECTORS[:3])
    assert not replaces_limits(validation) and "drift" in failed(validation)
