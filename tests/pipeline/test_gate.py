"""What a job that runs after every retraining relies on: its baseline, its last package and its private samples."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from onnx_amp.checks import Status
from onnx_amp.errors import InputError
from onnx_amp.graph.constants import weights_fingerprint
from onnx_amp.outputs.publish import Publication
from onnx_amp.pipeline.run import run
from tests.generators import PROMPTS, causal
from tests.graphs import normal, parse, saved, weight

pytestmark = pytest.mark.filterwarnings("ignore::onnx_amp.errors.OnnxAmpWarning")
INPUTS, WEIGHTS = normal(96, 16), weight(16, 3)
CLASSES = (INPUTS @ WEIGHTS).argmax(1)
PETS = np.array(["cat", "dog", "fox"])


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ONNX_AMP_CACHE", str(tmp_path / "cache"))
    Path("quick.toml").write_text('stages = ["export", "convert", "validate", "package"]')
    np.savez("val.npz", x=INPUTS, labels=CLASSES)
    train()


def train(weights=WEIGHTS, path="net.onnx"):
    Path(path).parent.mkdir(exist_ok=True)
    saved(parse("g (float[n,16] x) => (float[n,3] y) { y = MatMul(x, w) }", w=weights), path)


def release(model="net.onnx", **options):
    return run(model, **{"data": "val.npz", "pipeline": "quick.toml", "out": "out", **options})


def compared_with_first(first, second):
    train(first)
    release(out="first")
    train(second)
    return release(compare="first/report.json")


def unrun(report):
    return {check.name: check.detail for check in report.checks_that(Status.NOT_RUN)}


def test_a_loss_on_named_classes_fails():
    np.savez("val.npz", x=INPUTS, labels=PETS[CLASSES])
    assert compared_with_first(WEIGHTS, WEIGHTS[:, ::-1]).verdict == "failed"


def test_a_better_model_does_not_fail_for_a_wrong_guess_of_the_order():
    np.savez("val.npz", x=INPUTS, labels=PETS[[1, 2, 0]][CLASSES])
    report = compared_with_first(WEIGHTS + 2 * weight(16, 3, seed=5), WEIGHTS)
    assert report.passed
    assert "sorted order" in unrun(report)["regression in accuracy of y"]


@pytest.mark.parametrize(("labels", "cause"), [(CLASSES + 1, "the label 3"), (normal(96), "No metric holds 'y'")])
def test_labels_that_give_no_score_are_not_run(labels, cause):
    np.savez("val.npz", x=INPUTS, labels=labels)
    assert cause in unrun(compared_with_first(WEIGHTS, WEIGHTS))["regression in the labelled score"]


def test_labels_for_each_token_reach_the_score():
    saved(parse("g (float[n,4,16] x) => (float[n,4,3] y) { y = MatMul(x, w) }", w=WEIGHTS), "net.onnx")
    np.savez("val.npz", x=INPUTS.reshape(24, 4, 16), labels=CLASSES.reshape(24, 4))
    assert release().validation.scores()["accuracy of y"].reference == 1


def test_a_report_that_failed_is_no_baseline():
    assert not compared_with_first(WEIGHTS, -WEIGHTS).passed
    shutil.copy("out/report.json", "last.json")
    with pytest.raises(InputError, match="its verdict is 'failed'"):
        release(compare="last.json")


def test_a_loader_and_a_metric_may_change_folder():
    here = Path.cwd()
    Path("src").mkdir()
    np.save("src/rows.npy", INPUTS)
    Path("src/own.py").write_text(
        "import os, numpy\nos.chdir(os.path.dirname(__file__))\n"
        "def load_data():\n    yield {'x': numpy.load('rows.npy')}\n"
        "def gap(reference, candidate):\n    os.chdir(os.path.dirname(__file__))\n    return 0\n"
    )
    assert release(data="src/own.py", metric="src/own.py:gap<=1").passed
    assert Path.cwd() == here
    assert Path("out/triton/net/config.pbtxt").exists()


def test_a_publication_that_lacks_its_files_is_refused():
    Path("kept.txt").write_text("old")
    Path("elsewhere").mkdir()
    with Publication() as publication:
        staged = publication.file("kept.txt")
        with pytest.raises(InputError, match="is missing"):
            publication.require([staged])
        os.chdir("elsewhere")
        with pytest.raises(InputError, match="the working folder changed"):
            publication.commit()
    assert Path("../kept.txt").read_text() == "old"


@pytest.mark.parametrize(("data", "kept"), [("rows.py", "line 2: KeyError"), ("rows.json", "no array for")])
def test_hidden_samples_stay_out_of_errors(data, kept, monkeypatch):
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", "summary.md")
    Path("rows.py").write_text("def load_data():\n    raise KeyError(31337)\n")
    Path("rows.json").write_text(json.dumps({"patient 31337": 1, "other": 2}))
    with pytest.raises(InputError, match="31337"):
        release(data=data, show_samples=False, html="page.html")
    for page in "out/report.json", "page.html", "summary.md":
        assert "31337" not in Path(page).read_text(encoding="utf-8")
    assert kept in Path("out/report.json").read_text()


@pytest.mark.parametrize("data", [None, "val.npz"])
def test_runs_that_make_no_package_keep_the_last_one(data):
    Path("plain.toml").write_text('stages = ["export", "convert", "validate"]\noptional = ["validate"]')
    release()
    for _ in range(2):
        assert "last_good" in release(pipeline="plain.toml", data=data).files
    assert Path("out/.last-good/triton/net/config.pbtxt").exists()
    release()
    assert not Path("out/.last-good").exists()


def test_a_longer_default_folder_is_not_taken_by_a_model_of_that_name():
    for path in "a/net.onnx", "b/net.onnx", "b-net.onnx":
        train(path=path)
        release(path, out=None)
    assert len(list(Path("build").iterdir())) == 3


def generator(**options):
    causal(Path("talker"))
    np.savez("val.npz", **PROMPTS)
    return release("talker", max_new_tokens=2, **options)


def test_a_folder_that_misses_its_budget_fails():
    report = generator(max_drift=1e-6, lower_ops="MatMul")
    assert (report.exit_status, report.validation.passed) == (1, False)


def test_a_bf16_generator_keeps_its_cache_in_fp32_for_the_package():
    report = generator(precision="bf16")
    assert (report.passed, report.plan.io_names, "package" in report.files) == (True, [], True)


def test_the_weights_fingerprint_follows_the_layers_and_not_the_storage():
    text = "g (float[n,4] x) => (float[n,4] y) { h = MatMul(x, a) y = MatMul(h, b) }"
    first, second = weight(4, 4), weight(4, 4, seed=2)
    in_a_node = parse(text, b=second)
    in_a_node.graph.node.insert(
        0, onnx.helper.make_node("Constant", [], ["a"], value=onnx.numpy_helper.from_array(first))
    )
    models = parse(text, a=first, b=second), parse(text, b=second, a=first), in_a_node, parse(text, a=second, b=first)
    *same, swapped = (weights_fingerprint([ir.from_proto(model)]) for model in models)
    assert len(set(same)) == 1
    assert swapped not in same


def test_a_verdict_names_the_samples_of_its_own_run():
    Path("rows").mkdir()
    Path("val.npz").rename("rows/may.npz")
    release(data="rows")
    Path("rows/may.npz").rename("rows/june.npz")
    assert "may.npz" not in release(data="rows").to_json()


def test_the_runs_hidden_files_are_not_listed_among_the_samples():
    Path("rows").mkdir()
    Path("val.npz").rename("rows/val.npz")
    assert ".onnx_amp" not in release(data="rows", out="rows/out").to_json()
