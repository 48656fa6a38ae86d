"""The tasks on texts and pictures, from a user's files to the report."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import onnx_amp
from tests.command_line import in_process
from tests.metrics.tasks.judging import write_upscaler
from tests.metrics.tasks.texts import ids_of, write_reader, write_reranker, write_tagger

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ONNX_AMP_CACHE", str(tmp_path / "cache"))
    Path("check.toml").write_text('stages = ["export", "convert", "validate"]')
    Path("net.toml").write_text('source = "net/model.onnx"\n[preprocess]\nlike = "net"')
    return tmp_path


def page_of(*arguments):
    done = in_process("run", *arguments, "--pipeline", "check.toml", "--out", "out", "--html", "page.html")
    assert done.returncode == 0, done.stdout + done.stderr
    return Path("page.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("write", "data", "task", "metric"),
    [
        (write_reranker, "pairs.csv", "text-ranking", "ndcg of logits"),
        (write_reader, "questions.jsonl", "question-answering", "exact-match of start_logits"),
        (write_tagger, "sentences.jsonl", "token-classification", "f1 of logits"),
    ],
)
def test_labelled_scores_in_8_bits_are_compared_with_those_in_16(folder, write, data, task, metric):
    write(folder / "net")
    options = {"data": data, "task": task, "pipeline": "check.toml"}
    assert onnx_amp.run("net.toml", out="first", **options).validation.task.name == task

    report = onnx_amp.run("net.toml", precision="int8", compare="first/report.json", **options)
    [check] = [check for check in report.checks if check.name == f"regression in {metric}"]
    assert report.validation.passed and report.validation.is_judged_by_task
    assert check.status == "passed" and "paired" in check.detail and "unpaired" not in check.detail


def test_a_release_that_ranks_worse_fails_the_comparison(folder):
    write_reranker(folder / "net")
    model = onnx.load("net/model.onnx")
    weights = {each.name: numpy_helper.to_array(each) for each in model.graph.initializer}
    scores = np.tanh(weights["table"][ids_of("anna", "oslo")] @ weights["first"]) @ weights["second"]
    rows = [
        f"who {n},{word},{int(scores.argmax() == place)}"
        for n in range(16)
        for place, word in enumerate(["anna", "oslo"])
    ]
    Path("pairs.csv").write_text("\n".join(["query,passage,relevance", *rows]))
    options = {"data": "pairs.csv", "pipeline": "check.toml"}
    assert onnx_amp.run("net.toml", out="first", **options).validation.scores()["ndcg of logits"].candidate == 1

    [head] = [each for each in model.graph.initializer if each.name == "second"]
    head.CopyFrom(numpy_helper.from_array(-weights["second"], "second"))
    onnx.save(model, "net/model.onnx")
    report = onnx_amp.run("net.toml", compare="first/report.json", **options)
    assert [check.name for check in report.checks if check.status == "failed"] == ["regression in ndcg of logits"]


def test_texts_stay_text_in_the_page_and_can_be_hidden(folder):
    write_reranker(folder / "net")
    Path("pairs.csv").write_text("query,passage\n<b>secret</b>,anna\n<b>secret</b>,oslo")
    command = "net.toml", "--data", "pairs.csv"
    assert "&lt;b&gt;secret" in page_of(*command)
    assert "secret" not in page_of(*command, "--hide-samples") + Path("out/report.json").read_text()


def test_the_page_shows_both_pictures_and_their_difference_unless_they_are_hidden(folder):
    command = str(write_upscaler(folder)), "--data", "frames.npz", "--task", "image-to-image"
    assert page_of(*command, "--precision", "int8").count('<img src="data:image/') == 4 * 3
    assert "data:image/" not in page_of(*command, "--hide-samples").partition("<body")[2]
    assert json.loads(Path("out/report.json").read_text())["validation"]["task"]["metrics"]["psnr"]["value"] > 52
