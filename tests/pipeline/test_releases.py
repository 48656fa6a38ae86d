"""`--compare` from end to end: two runs, and what the second says of the first."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from rich.console import Console

from onnx_amp.pipeline.run import run
from onnx_amp.reports.report import Report
from onnx_amp.reports.terminal import show
from onnx_amp.reports.write import Format, render
from tests.graphs import normal, parse, saved, weight

INPUTS, WEIGHTS = normal(128, 16), weight(16, 4)
LABELS = (INPUTS @ WEIGHTS).argmax(1)


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ONNX_AMP_CACHE", str(tmp_path / "cache"))
    Path("quick.toml").write_text('stages = ["export", "convert", "validate", "package"]')


def release(weights=WEIGHTS, nodes="y = MatMul(x, w)", rows=slice(None), labels=LABELS, model="net.onnx", **options):
    """The first becomes the one to compare with."""
    if model == "net.onnx":
        saved(parse(f"g (float[n,16] x) => (float[n,4] y) {{ {nodes} }}", w=weights), model)
        np.savez("val.npz", x=INPUTS[rows], labels=labels[rows])
    earlier = "last.json" if Path("last.json").exists() else None
    report = run(model, **{"data": "val.npz", "pipeline": "quick.toml", "out": "out", "compare": earlier, **options})
    if not earlier:
        shutil.copy("out/report.json", "last.json")
    return report


def changed(report):
    return {part.name: part.detail for part in report.changes.parts if part.changed}


def accuracy_check(report):
    return next(check for check in report.checks if check.name == "regression in accuracy of y")


def test_a_loss_of_accuracy_fails_and_leaves_no_package():
    release()
    report = release(weight(16, 4, seed=2))
    assert [check.name for check in report.checks_that("failed")] == ["regression in accuracy of y"]
    assert (report.exit_status, "package" in report.files, changed(report).keys()) == (1, False, {"weights"})


def test_each_part_is_said_to_change_only_when_it_does():
    release()
    assert changed(release(rows=slice(None, None, -1))) == {}
    assert changed(release(nodes="h = MatMul(x, w) y = Identity(h)"))["graph"] == "gains 1 Identity"
    assert changed(release(labels=np.roll(LABELS, 1))).keys() == {"samples"}
    moved = changed(release(precision="bf16", target="tensorrt"))
    assert moved.keys() == {"plan"}
    assert "precision bf16 (was fp16); 1 node from FP16 to BF16" in moved["plan"]


def test_other_samples_are_not_passed_over_in_silence():
    release(rows=slice(64))
    report = release(rows=slice(64, None))
    assert accuracy_check(report).status == "not run"
    assert any("samples or their labels are not those" in warning for warning in report.warnings)


def test_a_pass_says_what_changed_in_every_format():
    release()
    earlier = Report.load("last.json")
    earlier.versions["onnx"] = "1.0.0"
    Path("last.json").write_text(earlier.to_json())
    report = release(WEIGHTS * 1.01)
    assert (report.verdict, changed(report).keys()) == ("passed", {"weights", "versions"})
    assert Report.load("out/report.json").changes == report.changes
    console = Console(record=True)
    show(report, console)
    drift = next(figure for figure in report.changes.figures if figure.name == "drift of y")
    assert (drift.earlier.value, drift.now.value) == (earlier.validation.drift, report.validation.drift)
    for page in console.export_text(), render(report, Format.MARKDOWN), render(report, Format.HTML):
        assert all(text in page for text in ("weights", "was 1.0.0", "accuracy of y", drift.earlier.text))


def test_a_search_that_holds_samples_out_still_compares_on_all_of_them():
    release()
    report = release(max_drift=1e-5)
    assert report.search.held_out_samples
    assert "paired over 128 items" in accuracy_check(report).detail


def test_photos_are_the_same_samples_under_other_preprocessing():
    """The second recipe swaps red and blue, which are the two classes."""
    text = "g (float[n,3,4,4] x) => (float[n,2] y) { p = GlobalAveragePool(x) f = Flatten(p) y = MatMul(f, w) }"
    saved(parse(text, w=[[1.0, 0], [0, 0], [0, 1]]), "colours.onnx")
    Path("photos").mkdir()
    for index in range(12):
        Image.new("RGB", (4, 4), (200, index, 0) if index % 2 else (0, index, 200)).save(f"photos/{index}.png")
    Path("photos/labels.csv").write_text("file,label\n" + "".join(f"{n}.png,{1 - n % 2}\n" for n in range(12)))
    for channels in "rgb", "bgr":
        Path("net.toml").write_text(f'source = "colours.onnx"\n[preprocess.image]\nsize = 4\nchannels = "{channels}"')
        report = release(model="net.toml", data="photos")
    assert (accuracy_check(report).status, changed(report)) == ("failed", {"preprocessing": "channels bgr (was rgb)"})
