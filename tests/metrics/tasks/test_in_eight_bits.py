"""8 bits are held to their task's terms: rounding must pass, and a fault that changes an answer must fail."""

import numpy as np
import pytest

import onnx_amp
from onnx_amp.graph.metadata import About
from tests.graphs import normal, parse, weight
from tests.metrics.tasks.judging import failed, judged, replaces_limits, softmax

ROWS = 64
FEED = normal(ROWS, 10)


def logits(rows=ROWS, classes=100, seed=0):
    """The answer leads by anything from nothing to 8."""
    scores, rng = normal(rows, classes, seed=seed), np.random.default_rng(seed)
    scores[np.arange(rows), rng.integers(classes, size=rows)] = 8 + scores.max(1)
    scores[np.arange(rows), rng.integers(classes, size=rows)] += rng.uniform(0, 1, rows) * scores.max(1)
    return scores


def embeddings(*shape):
    vectors = normal(ROWS, *shape, 64) + 2 * normal(8, *shape, 64, seed=1).repeat(ROWS // 8, 0)
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def noisy(values, drift):
    return np.float32(values + drift * values.std() * normal(*values.shape, seed=7))


def in_int8(reference, candidate, **options):
    return judged(reference, candidate, normal(len(reference), 10), precision="int8", **options)


@pytest.mark.parametrize("form", [lambda each: each, lambda each: softmax(each, 1)], ids=["logits", "probabilities"])
def test_a_classifier_keeps_its_answers_at_several_times_the_drift(form):
    reference, candidate = form(logits()), form(noisy(logits(), 0.09))
    validation = in_int8(reference, candidate)
    assert (validation.passed, validation.task.name, validation.drift > 2e-2) == (True, "classification", True)
    assert "drift" in failed(in_int8(reference, candidate, max_drift=2e-2))
    assert judged(reference, reference, FEED).task is None, "16 bits are judged as before"


def swapped(scores):
    scores[:, [3, 4]] = scores[:, [4, 3]]


def with_an_answer_lost(scores):
    scores[5, scores[5].argmax()] = 0


def with_samples_mixed_up(scores):
    scores[0] = scores[1]


def with_a_class_favoured(scores):
    scores[:, 7] += 2


@pytest.mark.parametrize("fault", [swapped, with_an_answer_lost, with_samples_mixed_up, with_a_class_favoured])
def test_a_classifier_with_a_fault_fails(fault):
    candidate = noisy(logits(), 0.03)
    fault(candidate)
    assert not in_int8(logits(), candidate).passed


@pytest.mark.parametrize(
    ("reference", "change"),
    [(softmax(logits(), 1), lambda each: each * 1.3), (logits() - 5, lambda each: each + 2)],
    ids=["probabilities that grew", "logits that a threshold would see"],
)
def test_scores_may_not_all_move_together(reference, change):
    assert "scale-change" in failed(in_int8(reference, change(reference), task="audio-classification"))


@pytest.mark.parametrize("outputs", [logits()[:7], embeddings()[:3]], ids=["scores", "embeddings"])
def test_too_few_samples_for_a_task_are_judged_by_their_drift(outputs):
    assert "drift" in failed(in_int8(outputs, noisy(outputs, 0.08)))


def test_a_masked_class_makes_no_embedding():
    outputs = normal(ROWS, 64) + np.float32([-np.inf] + [0] * 63)
    assert "drift" in failed(in_int8(outputs, outputs + 0.06 * normal(ROWS, 64, seed=3)))


@pytest.mark.parametrize("lengths", [[1e-3] + [1] * (ROWS - 1), [0.81, 1.19] * (ROWS // 2)], ids=["one", "all"])
def test_an_embedding_keeps_its_length(lengths):
    assert not in_int8(embeddings(), embeddings() * np.float32(lengths)[:, None]).passed


@pytest.mark.parametrize("drift", [0.1, 0.3])
def test_a_few_dozen_samples_estimate_the_answers_that_change_in_thousands(drift):
    reference = logits(rows=20_000, classes=30)
    candidate = noisy(reference, drift)
    true = (reference.argmax(1) != candidate.argmax(1)).mean()
    sets = [slice(start, start + 48) for start in range(0, 480, 48)]
    found = [in_int8(reference[rows], candidate[rows], task="image-classification") for rows in sets]
    assert 0.7 * true < np.median([each.task.metrics["answers-changed"].value for each in found]) < 3 * true


@pytest.mark.parametrize(
    "outputs",
    [normal(ROWS, 100), np.abs(logits()), normal(ROWS, 100) + np.float32([30] + [0] * 99), 1 / (1 + np.exp(-logits()))],
    ids=["nothing stands out", "rectified features", "one large channel", "several labels"],
)
def test_a_name_alone_makes_no_classifier(outputs):
    validation = in_int8(outputs, noisy(outputs, 0.06), name="logits")
    assert (replaces_limits(validation), "drift" in failed(validation)) == (False, True)


@pytest.mark.parametrize("told", [{"task": "text-classification"}, {"about": About("text-classification")}])
def test_two_classes_need_to_be_told(told):
    reference = 4 * normal(ROWS, 2)
    assert "drift" in failed(in_int8(reference, noisy(reference, 0.025)))
    assert in_int8(reference, noisy(reference, 0.025), **told).passed
    assert "answers-changed" in failed(in_int8(reference, noisy(reference, 0.2), **told))


def test_a_regression_that_is_called_a_classifier_is_judged_by_its_drift():
    scores = normal(ROWS, 1)
    assert "drift" in failed(in_int8(scores, noisy(scores, 0.06), task="text-classification"))


@pytest.mark.parametrize(("drift", "failures"), [(0.09, set()), (0.12, {"mean-cosine"})])
@pytest.mark.parametrize(("shape", "task"), [((), None), ((), "feature-extraction"), ((5,), "feature-extraction")])
def test_an_embedding_keeps_its_direction(shape, task, drift, failures):
    validation = in_int8(embeddings(*shape), noisy(embeddings(*shape), drift), task=task)
    assert failed(validation) == failures
    assert {check.name: check.limit for check in validation.checks}["mean-cosine of y"] == 0.995


def test_one_wrong_embedding_fails_among_many():
    candidate = embeddings()
    candidate[3] = noisy(candidate[3], 0.5)
    assert "worst-cosine" in failed(in_int8(embeddings(), candidate))


@pytest.mark.parametrize("options", [{"name": "embedding"}, {"task": "feature-extraction", "max_drift": 2e-2}])
def test_drift_decides_for_an_embedding_by_name_alone_and_where_the_user_limits_it(options):
    assert "drift" in failed(in_int8(3 * embeddings(), noisy(3 * embeddings(), 0.05), **options))


@pytest.mark.parametrize(("drift", "passes"), [(0.05, True), (0.2, False)])
def test_a_language_model_of_one_graph_keeps_its_kl(drift, passes):
    reference = 2 * normal(8, 6, 50)
    validation = in_int8(reference, noisy(reference, drift), task="text-generation")
    assert (validation.passed, "mean-kl" in failed(validation)) == (passes, not passes)


@pytest.mark.parametrize(("turned", "passes"), [("away from every sample", True), ("into a sample's", False)])
def test_a_blank_frame_may_turn_far_unless_it_is_taken_for_a_real_input(turned, passes):
    """The two models differ only on a frame of one colour, whose pixels have no spread."""
    text = """g (float[N,3,4,4] x) => (float[N,64] y) { f = Flatten(x) r = ReduceMax<axes=[2,3], keepdims=0>(x)
        l = ReduceMin<axes=[2,3], keepdims=0>(x) d = Sub(r, l) s = ReduceMax<axes=[1]>(d) blank = Equal(s, zero)
        q = QuantizeLinear(f, step, z) a = DequantizeLinear(q, step, z) b = DequantizeLinear(stored, step, z)
        e = MatMul(%s) y = Where(blank, answer, e) }"""
    x, stored = np.float32(np.random.default_rng(0).uniform(-1, 1, (16, 3, 4, 4))), np.int8(weight(48, 64) * 100)
    constants = {"zero": 0.0, "step": np.float32(1 / 127), "z": np.int8(0), "stored": stored}
    source = parse(text % "f, b", opset=17, **constants, answer=normal(64))
    wrong = normal(64) + normal(64, seed=5) if passes else x[0].ravel() @ stored
    candidate = parse(text % "a, b", opset=17, **constants, answer=np.float32(wrong))
    report = onnx_amp.validate(source, candidate, {"x": x}, task="feature-extraction")
    assert min(each.drift for each in report.validation.stress) > 0.7
    assert report.passed == passes, turned
