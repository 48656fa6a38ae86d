"""Extractive question answering: the answer's text, exact match and F1."""

import numpy as np
import pytest

from onnx_amp.errors import InputError
from onnx_amp.graph.metadata import About
from tests.metrics.tasks import judging
from tests.metrics.tasks.judging import failed, replaces_limits, softmax
from tests.metrics.tasks.texts import ids_of, in_first, judged, noisy, opened, rounded, shown, unchanged

pytestmark = pytest.mark.slow  # The tokenizer takes seconds to import.

TASK = "question-answering"
NEW, YORK, OSLO = ids_of("new", "york", "oslo")


def rows(**labels):
    return [
        {
            "question": f"where is new york{' it' * (n > 0)}",
            "context": f"Anna lives in the New-York and works in Oslo {'.' * n}",
        }
        | labels
        for n in range(12)
    ]


@pytest.fixture(scope="module")
def questions(tmp_path_factory):
    return opened(rows(), tmp_path_factory.mktemp("tokenizer"))


def reader(sample, lead=4.0):
    """It answers New-York before Oslo, and scores the question's own words and the padding higher still."""
    ids = sample.feeds["input_ids"]
    outside = 5 * ((np.arange(ids.shape[1]) < 5) & (ids > 3) | (ids == 0))
    rest = np.sin(ids) - 4 + outside
    return {
        f"{end}_logits": np.where(ids == word, 6 + outside, np.where(ids == OSLO, 6 - lead / 2, rest + 3 * outside))
        for end, word in (("start", NEW), ("end", YORK))
    }


def towards_oslo(by):
    def change(sample, outputs):
        for output in outputs.values():
            output += by / 2 * (sample.feeds["input_ids"] == OSLO)

    return change


@pytest.mark.parametrize(("precision", "change"), [("fp16", rounded), ("bf16", noisy(0.05)), ("int8", noisy(0.1))])
def test_rounding_passes(questions, precision, change):
    validation = judged(questions, reader, change, task=TASK, precision=precision, metric="exact-match>=1")
    assert validation.passed and replaces_limits(validation)


def test_the_answer_is_the_contexts_own_text(questions):
    [example, *_] = judged(questions, reader, towards_oslo(8), task=TASK).task.examples
    assert (example.caption, shown(example)) == (
        "where is new york",
        [("reference", "New-York"), ("candidate", "Oslo")],
    )


def test_an_answer_does_not_end_before_it_starts(questions):
    def backwards(sample):
        ids = sample.feeds["input_ids"]
        return {"start_logits": 9 * (ids == OSLO), "end_logits": 8 * (ids == YORK) + (ids == OSLO)}

    assert shown(judged(questions, backwards, unchanged, task=TASK).task.examples[0]) == [("both", "Oslo")]


def test_a_near_tie_may_flip_unless_the_user_limits_exact_match(questions):
    def tied(sample):
        return reader(sample, lead=0.004)

    assert judged(questions, tied, towards_oslo(0.008), task=TASK).passed
    assert failed(judged(questions, tied, towards_oslo(0.008), task=TASK, metric="exact-match")) == {"exact-match"}
    assert "answers-changed" in failed(judged(questions, tied, towards_oslo(0.008), task=TASK, precision="int8"))


def each_output(change):
    return lambda sample, outputs: outputs.update({name: change(output) for name, output in outputs.items()})


def swap_ends(sample, outputs):
    outputs.update(start_logits=outputs["end_logits"], end_logits=outputs["start_logits"])


@pytest.mark.parametrize("precision", ["fp16", "int8"])
@pytest.mark.parametrize(
    ("change", "check"),
    [
        (towards_oslo(5), "clear-answers"),
        (swap_ends, "clear-answers"),
        (each_output(lambda scores: np.roll(scores, 1, axis=1)), "clear-answers"),
        (each_output(np.negative), "clear-answers"),
        (in_first(lambda start, end: end.put(start.tolist().index(4), 12)), "clear-answers"),
        (in_first(lambda start, end: start.put(0, 20)), "clear-answers"),
        (each_output(lambda scores: 1.2 * scores), "scale-change"),
        (noisy(0.7), "score-drift"),
        (in_first(lambda start, end: start.fill(np.nan)), "drift"),
    ],
)
def test_each_fault_fails(questions, precision, change, check):
    assert check in failed(judged(questions, reader, change, task=TASK, precision=precision))


def test_scores_at_the_padding_are_not_read(questions):
    def change(sample, outputs):
        outputs["start_logits"] += 30 * (sample.feeds["attention_mask"] == 0)

    assert judged(questions, reader, change, task=TASK).passed


@pytest.mark.parametrize(
    ("answers", "exact", "f1"),
    [("the newyork.", 1, 1), (["Oslo", "NEW-YORK"], 1, 1), (["in the New-York", "Oslo"], 0, 2 / 3), ("New York", 0, 0)],
)
def test_answers_are_scored_as_in_squad(tmp_path, answers, exact, f1):
    scores = judged(opened(rows(answers=answers), tmp_path), reader, unchanged, task=TASK).scores()
    assert [each.candidate for each in scores.values()] == pytest.approx([exact, f1])
    assert [len(each.outcomes) for each in scores.values()] == [12, 12]


def test_a_loss_against_the_labels_fails(tmp_path):
    validation = judged(opened(rows(answer="New-York"), tmp_path), reader, towards_oslo(8), task=TASK, metric="f1")
    assert "f1" in failed(validation) and validation.task.metrics["f1-vs-fp32"].value == 0


def test_the_model_may_abstain_where_the_labels_do(tmp_path):
    def abstaining(sample):
        return {name: scores + 20 * (np.arange(scores.shape[1]) == 0) for name, scores in reader(sample).items()}

    samples = opened([*rows(answers=[])[:6], *rows(answers=["Oslo"])[6:]], tmp_path)
    assert judged(samples, abstaining, unchanged, task=TASK).task.metrics["exact-match"].candidate == 0.5


@pytest.mark.parametrize(
    "head",
    [
        lambda start, end: {"end": end, "start": start},
        lambda start, end: {"a": start[..., None], "b": end[..., None]},
        lambda start, end: {"logits": np.stack([start, end], axis=2)},
        lambda start, end: {"a": softmax(start, 1), "b": softmax(end, 1)},
    ],
)
def test_each_layout_is_read(questions, head):
    validation = judged(questions, lambda sample: head(*reader(sample).values()), unchanged, task=TASK)
    assert shown(validation.task.examples[0]) == [("both", "New-York")]


def test_other_outputs_are_refused(questions):
    with pytest.raises(InputError, match="no layout"):
        judged(questions, lambda sample: {"logits": np.ones((4, 3))}, unchanged, task=TASK)


@pytest.mark.parametrize("about", [About(), About(TASK)])
def test_unless_the_user_names_the_task_16_bits_keep_their_limits(questions, about):
    assert {"drift", "clear-answers"} <= failed(judged(questions, reader, towards_oslo(5), about=about))


def test_arrays_show_their_context_by_the_separator(tmp_path):
    [batch] = opened(rows(), tmp_path, batch_size=12)
    validation = judged(opened(batch.feeds, tmp_path), reader, towards_oslo(8), task=TASK)
    assert shown(validation.task.examples[0])[-1] == ("candidate", str(OSLO))
    assert shown(validation.task.examples[0])[0] == ("reference", " ".join(map(str, ids_of("new", "-", "york"))))


def test_a_head_that_takes_features_has_every_position_for_its_context():
    scores = 8 * np.eye(6)[np.arange(8) % 6, :, None].repeat(2, axis=2)
    validation = judging.judged(scores, np.roll(scores, 1, axis=1), np.ones((8, 6, 4)), task=TASK)
    assert "clear-answers" in failed(validation)
