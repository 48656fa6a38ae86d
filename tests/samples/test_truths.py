"""Answers, grades and tags are read from the columns beside the texts."""

import json

import pytest

from onnx_amp.errors import InputError
from onnx_amp.samples.sources import open_samples
from tests.samples.inputs import SUMMARY
from tests.samples.test_texts import Recorder, table, written

ASKED = {"question": "Who?", "context": "Anna did."}


def opened(data, **options):
    return open_samples(data, SUMMARY, preprocessor=Recorder(), **options)


def truths(data):
    return [truth for sample in opened(data) for truth in sample.truths]


@pytest.mark.parametrize(
    ("cell", "answers"),
    [
        ("Anna", ("Anna",)),
        (1874, ("1874",)),
        ("[sic] Anna", ("[sic] Anna",)),
        (["Anna", "she"], ("Anna", "she")),
        ({"text": ["Anna", "she"], "answer_start": [0, 9]}, ("Anna", "she")),
        ([{"text": "Anna", "answer_start": 0}], ("Anna",)),
        ([], ("",)),
    ],
)
def test_answers_read_the_same_from_records_and_from_a_table(tmp_path, cell, answers):
    path = written(tmp_path / "q.csv", table([[*ASKED, "Answers"], [*ASKED.values(), cell]]))
    assert truths([ASKED | {"answers": cell}]) == truths(path) == truths(tmp_path) == [answers]
    assert (opened(tmp_path).annotated_with, list(opened(path).notes)) == ("answers", [])


def test_a_question_that_is_repeated_has_all_its_answers():
    assert truths([ASKED | {"answer": "Anna"}, ASKED | {"answer": "she"}])[0] == ("Anna", "she")


def test_squads_own_layout_is_read(tmp_path):
    asked = [{"question": "Who?", "id": "1", "answers": [{"text": "Anna"}]}, {"question": "Why?", "answers": []}]
    content = {"version": "2.0", "data": [{"title": "A", "paragraphs": [{"context": "Anna did.", "qas": asked}]}]}
    assert truths(written(tmp_path / "dev.json", json.dumps(content))) == [("Anna",), ("",)]


def test_other_answers_make_other_samples():
    one, other = (opened([ASKED | {"answer": answer}]) for answer in ("Anna", "Bo"))
    assert one.is_labelled and one.fingerprint() != other.fingerprint() and one.keys() != other.keys()


def test_grades_may_be_fractions_or_words(tmp_path):
    path = written(tmp_path / "p.csv", "query;passage;relevance\na;b;0,5\na;c;TRUE\na;d;no\n")
    assert truths(path) == [0.5, 1, 0]


def test_a_row_that_sums_the_grades_is_left_out(tmp_path):
    assert truths(written(tmp_path / "p.csv", "query,passage,relevance\na,b,2\na,c,0.5\nTotal,,2.5")) == [2, 0.5]


def test_the_passages_of_a_query_stay_together():
    rows = [{"query": query, "passage": str(n), "label": int(n == 0)} for query in "abc" for n in range(4)]
    [sample] = opened(rows, limit=4)
    assert sample.labels.tolist() == [1, 0, 0, 0]


@pytest.mark.parametrize("column", ["tags", "labels", "entities"])
def test_topics_are_not_taken_for_the_tags_of_words(column):
    assert opened([{"text": "It rains.", column: ["news"]}]).annotated_with is None


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([ASKED | {"answers": "{'text': array(['Anna'], dtype=object)}"}], "JSON list"),
        ([ASKED | {"answers": {"start": 0}}], "needs a text"),
        ([ASKED | {"answer": "Anna"}, ASKED], "text 1: cannot read 'answer'. It is missing"),
        ([{"query": "a", "passage": "b", "relevance": "high"}], "not 'high'"),
        ([{"text": "Anna did.", "tags": "B-PER O O"}], "3 tags for 2 words"),
        ([{"text": "Anna did.", "tokens": ["Bo"], "ner_tags": [1]}], "'Bo' is not in the text"),
        ([{"text": "Anna", "entities": [[0, 9, "PER"]]}], "within the 4 characters"),
    ],
)
def test_a_truth_that_cannot_be_read_is_refused(rows, message):
    with pytest.raises(InputError, match=message):
        opened(rows)
