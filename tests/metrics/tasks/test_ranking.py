"""Rerankers: the order within each query, and nDCG."""

import math

import numpy as np
import pytest

from onnx_amp.errors import InputError
from onnx_amp.graph.metadata import About
from tests.metrics.tasks.judging import failed, replaces_limits, sigmoid
from tests.metrics.tasks.texts import in_first, judged, noisy, opened, rounded, shown, unchanged

pytestmark = pytest.mark.slow  # The tokenizer takes seconds to import.

RANKING = "text-ranking"
SCORES = [4.0, 3.6, -2.0, -6.0, -6.001]
"""Each query has five passages, so the batches of four cut across the queries."""


def rows(**labels):
    return [
        {"query": f"who {query}", "passage": f"anna {passage}"} | {key: each[passage] for key, each in labels.items()}
        for query in range(4)
        for passage in range(5)
    ]


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    return opened(rows(), tmp_path_factory.mktemp("tokenizer"))


def by_passage(scores):
    return lambda sample: {"logits": [[scores[int(name.split()[1]) % 5]] for name in sample.items]}


def scoring(scores):
    return lambda sample, outputs: outputs.update(logits=np.float32(by_passage(scores)(sample)["logits"]))


reranker = by_passage(SCORES)


@pytest.mark.parametrize(("precision", "change"), [("fp16", rounded), ("bf16", noisy(0.05)), ("int8", noisy(0.1))])
def test_rounding_passes(pairs, precision, change):
    validation = judged(pairs, reranker, change, task=RANKING, precision=precision)
    assert validation.passed and replaces_limits(validation)
    assert "(4 queries)" in validation.task.metrics["ndcg"].text


def test_a_near_tie_may_flip(pairs):
    assert judged(pairs, reranker, scoring([4, 3.6, -2, -6.001, -6]), task=RANKING).passed


def test_queries_that_are_all_ties_pass(pairs):
    def ties(sample):
        return {"logits": [[(-1) ** (n // 5) * (5 + 1e-4 * n)] for n in (int(each[5:]) for each in sample.items)]}

    assert judged(pairs, ties, rounded, task=RANKING).passed


def test_a_clear_swap_fails_across_batches_though_the_scores_barely_move(pairs):
    def swap(sample, outputs):
        for name, score in ("text 15", 3.79), ("text 16", 3.81):
            if name in sample.items:
                outputs["logits"][sample.items.index(name)] = score

    validation = judged(pairs, reranker, swap, task=RANKING, max_drift=2e-2)
    assert failed(validation) == {"clear-answers"}
    assert validation.task.examples[0].sample == "who 3"
    assert {model for model, _ in shown(validation.task.examples[0])} == {"both", "reference", "candidate"}


@pytest.mark.parametrize("precision", ["fp16", "int8"])
@pytest.mark.parametrize(
    ("change", "check"),
    [
        (scoring([-score for score in SCORES]), "clear-answers"),
        (scoring([1.0] * 5), "clear-answers"),
        (scoring([4, 3.6, -6, -2, -6.001]), "clear-answers"),
        (in_first(lambda score: score.fill(-3)), "clear-answers"),
        (scoring([score + 1 for score in SCORES]), "score-drift"),
        (scoring([1.2 * score for score in SCORES]), "scale-change"),
        (in_first(lambda score: score.fill(9)), "sample-drift"),
        (in_first(lambda score: score.fill(np.nan)), "drift"),
    ],
)
def test_each_fault_fails(pairs, precision, change, check):
    assert check in failed(judged(pairs, reranker, change, task=RANKING, precision=precision))


@pytest.mark.parametrize("column", ["label", "relevance"])
def test_ndcg_is_that_of_the_formula(tmp_path, column):
    samples = opened(rows(**{column: [2, 0, 1, 0, 0]}), tmp_path)
    validation = judged(samples, reranker, scoring([3.6, 4, -2, -6, -7]), task=RANKING, metric="ndcg")
    figure, ideal = validation.scores()["ndcg of logits"], 2 + 1 / math.log2(3)
    assert (figure.reference, figure.candidate) == pytest.approx((2.5 / ideal, (2 / math.log2(3) + 0.5) / ideal))
    assert "ndcg" in failed(validation) and len(figure.outcomes) == 4


def test_equal_scores_earn_nothing_from_the_order_of_the_file(tmp_path):
    validation = judged(opened(rows(label=[1, 0, 0, 0, 0]), tmp_path), reranker, scoring([0.0] * 5), task=RANKING)
    assert validation.task.metrics["ndcg"].candidate == pytest.approx(1 / math.log2(6))


def test_labels_that_are_no_grades_take_no_limit(tmp_path):
    samples = opened(rows(label=["good", "bad", "bad", "bad", "bad"]), tmp_path)
    with pytest.raises(InputError, match="labels that it can read"):
        judged(samples, reranker, unchanged, task=RANKING, metric="ndcg>=0.9")


@pytest.mark.parametrize("about", [About(), About("text-classification")])
def test_queries_show_a_reranker_and_in_16_bits_only_add_checks(pairs, about):
    validation = judged(pairs, reranker, rounded, about=about)
    assert {"drift of logits", "clear-answers of logits"} <= {check.name for check in validation.checks}
    assert replaces_limits(judged(pairs, reranker, noisy(0.1), about=about, precision="int8"))


def test_pairs_without_queries_keep_the_elementwise_limits(tmp_path):
    samples = opened([(f"who {n}", "anna") for n in range(10)], tmp_path)
    assert judged(samples, reranker, unchanged).task is None
    assert "drift" in failed(judged(samples, reranker, noisy(0.15), task=RANKING, precision="int8"))


@pytest.mark.parametrize(
    "head", [sigmoid, lambda z: z[:, 0], lambda z: np.hstack([-z / 2, z / 2]), lambda z: sigmoid(np.hstack([-z, z]))]
)
def test_each_form_of_score_is_read(pairs, head):
    def model(sample, scores=SCORES):
        return {"logits": head(np.float32(by_passage(scores)(sample)["logits"]))}

    def swapped(sample, outputs):
        outputs.update(model(sample, [4, 3.6, -6, -2, -6.001]))

    assert judged(pairs, model, rounded, task=RANKING).passed
    assert "clear-answers" in failed(judged(pairs, model, swapped, task=RANKING))


def test_arrays_show_their_queries_by_the_separator(tmp_path):
    [batch] = opened(rows(), tmp_path, batch_size=20)
    samples = opened(batch.feeds | {"labels": np.tile([1, 0, 0, 0, 0], 4)}, tmp_path)

    def model(sample):
        return {"logits": [[SCORES[int(name[5:-1]) % 5]] for name in sample.items]}

    figure = judged(samples, model, rounded, task=RANKING).task.metrics["ndcg"]
    assert figure.candidate == 1 and "4 queries" in figure.text
