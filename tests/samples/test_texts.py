"""Texts and pairs reach the preprocessor as the user wrote them."""

import csv
import io
import json
import random
from dataclasses import dataclass, field

import numpy as np
import pytest

from onnx_amp.errors import InputError
from onnx_amp.samples.sources import open_samples
from tests.samples.inputs import SUMMARY, labels_of

PAIRS = [("Who rows?", "The crew does, at dawn."), ("Where?", 'On the "old" river')]


@dataclass
class Recorder:
    class_names: tuple = ()
    modality: str = "text"
    fingerprint: str = "recorder"
    seen: list = field(default_factory=list)

    def __call__(self, items):
        self.seen += items
        return {"x": np.zeros((len(items), 3))}


def read(data, **options):
    """Returns the texts that the preprocessor was given, and the notes."""
    recorder = Recorder()
    samples = open_samples(data, SUMMARY, preprocessor=recorder, **options)
    list(samples)
    return recorder.seen, list(samples.notes)


def written(path, content):
    path.write_text(content, encoding="utf-8")
    return path


def table(rows, **dialect):
    out = io.StringIO()
    csv.writer(out, lineterminator="\n", **dialect).writerows(rows)
    return out.getvalue()


@pytest.mark.parametrize("suffix", ["csv", "tsv", "jsonl", "json"])
@pytest.mark.parametrize(
    "names",
    [
        "text text_pair",
        "query passage",
        "Question Context",
        "sentence1 sentence2",
        "premise hypothesis",
        "text_a text_b",
    ],
)
def test_a_pair_is_read_from_every_table(tmp_path, suffix, names):
    rows = [names.split()[::-1], *(pair[::-1] for pair in PAIRS)]
    records = [dict(zip(rows[0], row, strict=True)) for row in rows[1:]]
    content = {
        "csv": table(rows),
        "tsv": "\n".join(map("\t".join, rows)),
        "jsonl": "\n".join(map(json.dumps, records)),
        "json": json.dumps(records),
    }
    assert read(written(tmp_path / f"pairs.{suffix}", content[suffix])) == read(tmp_path) == (PAIRS, [])


@pytest.mark.parametrize(
    "data",
    [
        PAIRS,
        [list(pair) for pair in PAIRS],
        [(*pair, 1) for pair in PAIRS],
        [{"query": query, "passage": passage} for query, passage in PAIRS],
        dict(zip(("text", "text_pair"), zip(*PAIRS, strict=True), strict=True)),
        np.array(PAIRS),
        lambda: iter(PAIRS),
    ],
)
def test_a_pair_is_read_from_python(data):
    assert read(data) == (PAIRS, [])


def test_arrays_are_not_taken_for_texts():
    [sample] = open_samples(iter([{"x": np.ones((1, 3)), "text": "source"}]), SUMMARY, preprocessor=Recorder())
    assert sample.feeds["x"].tolist() == [[1, 1, 1]]


def test_the_fingerprint_follows_the_second_text():
    prints = {open_samples([("a", second)], SUMMARY, preprocessor=Recorder()).fingerprint() for second in "bc"}
    assert len(prints) == 2


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", "text,hypothesis\nyes,no", "second column of texts, 'hypothesis'"),
        ("t.csv", "text,text\nyes,no", "second column of texts, 'text'"),
        ("t.tsv", "text\tbody\nyes\tThe tide came in.", "second column of texts, 'body'"),
        ("t.jsonl", '{"text": "a", "body": "这部电影非常好看"}', "second column of texts, 'body'"),
        ("t.csv", "left,right\nyes,no", "needs a header with a column named 'text', or a pair"),
        ("t.tsv", "query\tpassage\na\tb\nc", "line 3 has no 'passage'"),
        ("t.jsonl", '{"text": "a", "text_pair": ["b", "c"]}', "t.jsonl:1 has no string under 'text_pair'"),
        ("t.jsonl", '["a", "b", "c"]', "has 3 texts"),
        ("t.csv", 'text,label\n"good.,1\nbad.,0\nworse.",0', "opens on line 2 and closes on line 4"),
        ("t.tsv", 'text\n"good.\nworse."\nfine', "opens on line 2 and closes on line 3"),
        ("t.tsv", 'text\tid\n"good.\t1\nbad.\nworse."\t3', "opens on line 2 and closes on line 4"),
    ],
)
def test_a_table_that_would_lose_text_is_refused(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        read(written(tmp_path / name, content))


def test_all_that_the_model_is_not_fed_is_noted(tmp_path):
    texts, notes = read(written(tmp_path / "t.csv", "Export\nid,text,notes\n1,yes,we checked this one\n2,,\n"))
    assert texts == ["yes"]
    assert all(part in " ".join(notes) for part in ("'id', 'notes'", "1 row above the header", "1 row with no text"))


def texts_with(pieces, seed):
    draw = random.Random(seed)
    return [" ".join(draw.choices(pieces, k=draw.randint(1, 3))).strip() or "a" for _ in range(6)]


@pytest.mark.parametrize("dialect", [{}, {"delimiter": ";"}, {"delimiter": "\t"}, {"quoting": csv.QUOTE_ALL}])
def test_a_table_that_a_program_quoted_reads_back_the_same(tmp_path, dialect):
    for seed in range(30):
        texts = texts_with(["word", '"said"', '"open', "well,", "'tis'", "N/A", "two\nlines", "text"], seed)
        rows = [("id", "text", "n"), *((index, text, 1) for index, text in enumerate(texts))]
        assert read(written(tmp_path / "t.csv", table(rows, **dialect)))[0] == texts


def test_the_quotes_of_a_plain_tsv_belong_to_its_texts(tmp_path):
    for seed in range(100):
        texts = texts_with(["word", '"said"', '"open', 'close"', "'tis'"], seed)
        pairs = list(zip(texts, texts_with(["word", '"open', 'close"'], -seed), strict=True))
        content = "\n".join(map("\t".join, [("query", "passage"), *pairs]))
        assert read(written(tmp_path / "t.tsv", content))[0] == pairs
    content = 'text\tid\n"good.\t1\nbad.\t2\nworse."\t3'
    assert read(written(tmp_path / "t.tsv", content))[0] == ['"good.', "bad.", 'worse."']


def test_one_stray_quote_leaves_the_other_rows_quoted(tmp_path):
    content = 'text,id\n"Fine" film,1\n"Slow, long\nand dull",2'
    assert read(written(tmp_path / "t.csv", content))[0] == ['"Fine" film', "Slow, long\nand dull"]


def test_a_very_long_text_is_one_cell(tmp_path):
    text = "on, and " * 20_000 + "on"
    assert read(written(tmp_path / "t.csv", table([("text", "id"), (text, 1)])))[0] == [text]


def test_a_class_may_be_called_na(tmp_path):
    path = written(tmp_path / "t.csv", "text,label\nOhio,NA\nLyon,EU")
    assert labels_of(open_samples(path, SUMMARY, preprocessor=Recorder(("EU", "NA")))) == {"t.csv:2": 1, "t.csv:3": 0}
    with pytest.raises(InputError, match="line 2 has no label"):
        read(path)


@pytest.mark.parametrize(("last", "texts"), [("2", ["a", "b"]), ("1", ["a", "b", "Total"])])
def test_a_row_of_totals_is_told_from_a_text_that_reads_total(tmp_path, last, texts):
    assert read(written(tmp_path / "t.csv", f"text,label\na,1\nb,1\nTotal,{last}"))[0] == texts


def test_the_scores_of_pairs_are_not_taken_for_class_indices(tmp_path):
    path = written(tmp_path / "t.csv", "sentence1,sentence2,label\na,b,3.8\nc,d,1")
    assert "one score" in open_samples(path, SUMMARY, preprocessor=Recorder(("LABEL_0",))).notes[0]


def test_a_json_list_whose_first_text_is_null_says_so(tmp_path):
    with pytest.raises(InputError, match="no string under 'text'"):
        read(written(tmp_path / "t.json", '[{"text": null}, {"text": "a"}]'))
