"""Token classifiers: the entities found, and F1."""

import numpy as np
import pytest

from onnx_amp.errors import InputError
from onnx_amp.exporters.preprocess import Tokens
from onnx_amp.graph.metadata import About
from onnx_amp.samples.sample import Sample, Samples
from tests.metrics.tasks.judging import failed, replaces_limits, softmax
from tests.metrics.tasks.texts import VOCABULARY, ids_of, in_first, judged, noisy, opened, rounded, shown, unchanged

pytestmark = pytest.mark.slow  # The tokenizer takes seconds to import.

TASK = "token-classification"
CLASSES = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]
ABOUT = About(classes=CLASSES)
TAGS = {"anna": 1, "b": 2, "##o": 3, "new": 3, "york": 4, "[SEP]": 1, "[PAD]": 3}
"""The second piece of "Bo", the separator and the padding have tags that nobody reads."""
WORDS = ["Anna", "Bo", "lives", "in", "New", "York"]
RIGHT = ["B-PER", "I-PER", "O", "O", "B-LOC", "I-LOC"]
MARKED = "[Anna Bo]PER lives in [New York]LOC"


def rows(**labels):
    return [{"text": " ".join(WORDS) + " ." * n} | labels for n in range(8)]


@pytest.fixture(scope="module")
def texts(tmp_path_factory):
    return opened(rows(), tmp_path_factory.mktemp("tokenizer"))


def tagger(tags=TAGS, lead=8.0, classes=5):
    table = np.sin(np.arange(len(VOCABULARY) * classes)).reshape(-1, classes) / 8 - 2
    table[np.arange(len(table)), [tags.get(token, 0) for token in VOCABULARY]] = 6
    table[ids_of("lives"), 1] = 6 - lead
    return lambda sample: {"logits": table[sample.feeds["input_ids"]]}


def as_model(model):
    return lambda sample, outputs: outputs.update(logits=np.float32(model(sample)["logits"]))


@pytest.mark.parametrize(("precision", "change"), [("fp16", rounded), ("bf16", noisy(0.05)), ("int8", noisy(0.1))])
def test_rounding_passes(texts, precision, change):
    validation = judged(texts, tagger(), change, task=TASK, about=ABOUT, precision=precision, metric="f1>=1")
    assert validation.passed and replaces_limits(validation)


@pytest.mark.parametrize(
    ("classes", "tags", "marked"),
    [
        (CLASSES, TAGS, MARKED),
        (CLASSES, {"anna": 2, "b": 2, "new": 4, "york": 3}, "[Anna Bo]PER lives in [New]LOC [York]LOC"),
        (["O", "PER", "LOC"], {"anna": 1, "b": 1, "new": 2, "york": 2}, MARKED),
        (
            ["O", "S-X", "B-X", "E-X"],
            {"anna": 1, "b": 3, "in": 2, "new": 3, "york": 3},
            "[Anna]X [Bo]X lives [in New]X [York]X",
        ),
        (
            ["O", "U_X", "B_X", "I_X", "L_X"],
            {"anna": 1, "in": 2, "new": 3, "york": 4},
            "[Anna]X Bo lives [in New York]X",
        ),
        (["X", "NOUN"], {"new": 1, "york": 1}, "[Anna]X [Bo]X [lives]X [in]X [New]NOUN [York]NOUN"),
    ],
)
def test_each_scheme_of_tags_is_read(texts, classes, tags, marked):
    validation = judged(texts, tagger(tags, classes=len(classes)), unchanged, task=TASK, about=About(classes=classes))
    assert shown(validation.task.examples[0]) == [("both", marked)]


def test_a_word_ends_at_punctuation_where_the_tokenizer_splits_only_at_spaces():
    text, spans = "in दिल्ली.", [(0, 2), (2, 3), (3, 4), (4, 5), (5, 9), (9, 10)]
    sample = Sample("one", {"ids": np.arange(6)[None]}, tokens=(Tokens(text, range(6), spans, [0, 1, 1, 1, 1, 1]),))
    scores = {"logits": 8 * np.eye(5)[None, [0, 3, 0, 1, 1, 0]]}
    validation = judged(Samples([lambda: sample], "a text"), lambda _: scores, unchanged, about=ABOUT)
    assert shown(validation.task.examples[0]) == [("both", "in [दिल्ली]LOC.")]


def test_a_near_tie_may_flip(texts):
    validation = judged(texts, tagger(lead=0.004), as_model(tagger(lead=-0.004)), task=TASK, about=ABOUT)
    assert validation.passed and validation.task.metrics["f1"].value == pytest.approx(0.8)


def test_padding_and_special_tokens_are_not_read(texts):
    assert judged(texts, tagger(), as_model(tagger(TAGS | {"[SEP]": 4, "[PAD]": 0})), task=TASK, about=ABOUT).passed


def scaled(factors):
    return lambda sample, outputs: np.multiply(outputs["logits"], factors, out=outputs["logits"])


@pytest.mark.parametrize("precision", ["fp16", "int8"])
@pytest.mark.parametrize(
    ("change", "check"),
    [
        (as_model(tagger(TAGS | {"new": 0, "york": 0})), "clear-answers"),
        (as_model(tagger(TAGS | {"in": 3})), "clear-answers"),
        (as_model(tagger(TAGS | {"new": 1, "york": 2})), "clear-answers"),
        (as_model(tagger(TAGS | {"york": 3})), "clear-answers"),
        (in_first(lambda scores: scores[1].put(0, 9)), "clear-answers"),
        (lambda sample, outputs: outputs.update(logits=np.roll(outputs["logits"], 1, axis=1)), "clear-answers"),
        (scaled([1, 1, 1, 1, 0.3]), "class-drift"),
        (scaled(1.2), "scale-change"),
        (in_first(lambda scores: scores.fill(np.nan)), "drift"),
    ],
)
def test_each_fault_fails(texts, precision, change, check):
    assert check in failed(judged(texts, tagger(), change, task=TASK, about=ABOUT, precision=precision))


@pytest.mark.parametrize(
    "data",
    [
        [{"tokens": [*WORDS, *"." * n], "ner_tags": [*RIGHT, *"O" * n]} for n in range(8)],
        [{"tokens": [*WORDS, *"." * n], "labels": [*map(CLASSES.index, RIGHT), *[0] * n]} for n in range(8)],
        [row | {"label": " ".join([*RIGHT, *"O" * n])} for n, row in enumerate(rows())],
        rows(entities=[{"start": 0, "end": 7, "label": "PER"}, [17, 25, "LOC"]]),
    ],
)
def test_f1_counts_whole_entities_in_each_form_of_label(tmp_path, data):
    change = as_model(tagger(TAGS | {"york": 3}))
    validation = judged(opened(data, tmp_path), tagger(), change, about=ABOUT, metric="f1")
    figure = validation.scores()["f1 of logits"]
    assert (figure.reference, figure.candidate) == pytest.approx((1, 0.4))
    assert "f1" in failed(validation) and figure.draws


def test_arrays_have_a_label_for_each_token(tmp_path):
    [batch] = opened(rows(), tmp_path, batch_size=8)
    first_pieces = {"anna": 1, "b": 2, "l": 0, "in": 0, "new": 3, "york": 4, "lives": 0}
    labels = np.array([first_pieces.get(token, -100) for token in VOCABULARY])[batch.feeds["input_ids"]]
    validation = judged(opened(batch.feeds | {"labels": labels}, tmp_path), tagger(), rounded, about=ABOUT)
    assert validation.task.metrics["f1"].candidate == 1


def test_tags_that_the_model_does_not_have_take_no_limit(tmp_path):
    samples = opened(rows(entities=[[0, 7, "DRUG"]]), tmp_path)
    with pytest.raises(InputError, match="labels that it can read"):
        judged(samples, tagger(), unchanged, about=ABOUT, metric="f1")


def test_probabilities_are_read(texts):
    def model(sample):
        return {"scores": softmax(tagger()(sample)["logits"], 2)}

    validation = judged(texts, model, rounded, task=TASK, about=ABOUT)
    assert validation.passed and shown(validation.task.examples[0]) == [("both", MARKED)]


def test_only_the_names_of_the_classes_show_the_task(texts):
    assert judged(texts, tagger(), unchanged).task is None
    assert replaces_limits(judged(texts, tagger(), unchanged, about=ABOUT, precision="int8"))
    assert "drift" in failed(judged(texts, tagger(), noisy(0.045), about=ABOUT))


def test_texts_with_no_entity_keep_the_elementwise_limits(texts):
    validation = judged(texts, tagger({}), noisy(0.1), task=TASK, about=ABOUT, precision="int8")
    assert "drift" in failed(validation)
