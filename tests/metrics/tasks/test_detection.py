"""A detector is judged by its boxes, in every layout, and nothing else is taken for one."""

import numpy as np
import pytest

import onnx_amp
from onnx_amp.graph.metadata import About
from onnx_amp.metrics.budget import Budget
from onnx_amp.metrics.tasks import detection
from onnx_amp.metrics.tasks.reading import TaskHints
from onnx_amp.samples.sample import Sample
from tests.graphs import normal
from tests.metrics.tasks.yolo import ENDINGS, scenes, yolo

SCENES = scenes(6)
IMAGE = Sample("photo", {"images": np.zeros((1, 3, 640, 640), np.float32)})


def validated(reference, candidate, precision="fp16", **options):
    mixed = onnx_amp.convert(candidate, precision=precision, level="O2").model
    return onnx_amp.validate(reference, mixed, SCENES, runtime="emulated", **options)


def failed(report):
    return {check.name.split()[0]: check.detail for check in report.checks_that("failed")}


def reading(outputs, told=None, classes=()):
    return detection.read(TaskHints(About(classes=list(classes)), (), None).of_run(IMAGE, outputs, told))


def over_limit(*runs, told=None):
    """The figures that are over their FP16 limits, for pairs of both models' outputs."""
    task = reading(runs[0][0], told).start(Budget(1e-2), brief=True)
    for reference, candidate in runs:
        task.compare(IMAGE, reference, candidate, 0.01)
    figures = task.result().metrics
    return {name for name, limit in task.limits(0.01).items() if figures[name].value > limit}


def raw(*objects, classes=3):
    """YOLOv8's output. Each object is a centre's x, a class and a score, on an anchor of its own."""
    rows = np.full((200, 4 + classes), 1e-5, np.float32)
    rows[:, :4] = np.random.default_rng(0).uniform(50, 600, (200, 4))
    for anchor, (x, label, score) in enumerate(objects):
        rows[anchor, :4], rows[anchor, 4 + label] = (x, 300, 100, 100), score
    return {"output0": rows.T[None]}


def listed(*objects):
    rows = [(x - 50, 250, x + 50, 350, score, label) for x, label, score in objects]
    return {"output0": np.pad(np.array(rows, np.float32), ((0, 20 - len(rows)), (0, 0)))[None]}


@pytest.mark.slow
@pytest.mark.parametrize("ending", ENDINGS)
def test_every_ending_passes_with_no_search(ending):
    report = onnx_amp.convert(yolo(ending), data=SCENES).report
    assert report.passed, failed(report)
    assert (report.search, report.summary.mac_share) == (None, 1)
    task = report.validation.task
    assert task.replaces_limits
    assert ("objectness" in task.assumed) == ("objectness" in ending)
    assert task.metrics["map-vs-fp32"].value > 0.9


@pytest.mark.parametrize("ending", ["raw", "top k", "padded nms"])
def test_bf16_passes_with_ultralytics_metadata(ending):
    report = validated(yolo(ending, metadata=True), yolo(ending), "bf16")
    assert report.passed, failed(report)
    assert "metadata" in report.validation.task.assumed


@pytest.mark.slow
@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize(
    ("fault", "check"),
    [
        ({"gain": [1, 1, 1e-3, 1, 1, 1]}, "boxes-lost"),
        ({"ceiling": 0.6}, "boxes-"),
        ({"shift": 4.0}, "box-shift"),
        ({"gain": 0.95}, "score-change"),
    ],
    ids=["a class lost", "the best lost", "shifted", "rescored"],
)
def test_every_ending_fails_with_a_fault(ending, fault, check):
    assert check in " ".join(failed(validated(yolo(ending), yolo(ending, **fault))))


def test_the_failure_names_the_lost_class():
    report = validated(yolo("raw", metadata=True), yolo("raw", gain=[1, 1, 1e-3, 1, 1, 1]))
    assert "blue" in failed(report)["boxes-lost"]
    assert any(box.is_unmatched and box.label == "blue" for box in report.validation.task.examples[0].boxes)


@pytest.mark.slow
def test_a_broken_nms_gains_boxes():
    assert "boxes-gained" in failed(validated(yolo("nms"), yolo("nms", iou=[1.0])))


def test_with_nothing_found_the_elementwise_limits_stay():
    report = validated(yolo("raw", gain=0.1), yolo("raw", gain=0.1, shift=30.0))
    assert not report.validation.task.replaces_limits
    assert "drift" in failed(report)


def test_a_score_that_crosses_the_threshold_loses_nothing():
    assert not over_limit((raw((100, 0, 0.251), (400, 1, 0.9)), raw((100, 0, 0.249), (400, 1, 0.9))))


def test_a_tie_between_overlapping_boxes_moves_nothing():
    assert not over_limit((raw((100, 0, 0.801), (115, 0, 0.8)), raw((100, 0, 0.8), (115, 0, 0.801))))


def test_a_lost_box_cannot_hide_behind_its_neighbour():
    assert "boxes-lost" in over_limit((listed((100, 0, 0.9), (105, 0, 0.88)), listed((105, 0, 0.88))))


def test_one_lost_box_fails_among_hundreds():
    objects = [(60 + 110 * place, place % 3, 0.9 - 0.01 * place) for place in range(5)]
    runs = [(raw(*objects), raw(*objects))] * 60
    assert over_limit(*runs, (raw(*objects), raw(*objects[1:]))) == {"clear-boxes"}


def test_one_doubtful_box_in_hundreds_may_go_unless_its_class_goes_with_it():
    objects = [(60 + 110 * place, 0, 0.9) for place in range(4)]
    runs = [(raw(*objects), raw(*objects))] * 60
    assert not over_limit(*runs, (raw(*objects, (550, 0, 0.5)), raw(*objects)))
    assert over_limit(*runs, (raw(*objects, (550, 1, 0.5)), raw(*objects))) == {"clear-boxes", "class-change"}


def test_a_class_that_is_never_confident_may_not_vanish():
    run = raw((100, 0, 0.9), (400, 2, 0.008)), raw((100, 0, 0.9))
    assert over_limit(run) == {"class-change"}


def test_one_good_box_does_not_carry_a_wrong_detector():
    faint = [(200 + 110 * place, 0, 0.1) for place in range(4)]
    run = raw((60, 0, 0.9), *faint), raw((60, 0, 0.9), *[(x + 50, label, score) for x, label, score in faint])
    assert over_limit(run) == {"faint-boxes"}


def test_a_sample_that_cannot_be_read_brings_the_elementwise_limits_back():
    task = reading(raw((100, 0, 0.9))).start(Budget(1e-2), brief=True)
    task.compare(IMAGE, raw((100, 0, 0.9)), {}, 0.01)
    assert not task.result().replaces_limits


def queries(classes, *, softmax):
    logits = normal(1, 50, classes + softmax) - 10
    if softmax:
        logits[..., -1] = 5
    logits[0, 0, classes - 1] = 9
    return {"logits": logits, "boxes": np.random.default_rng(0).uniform(0.2, 0.8, (1, 50, 4)).astype(np.float32)}


@pytest.mark.parametrize("softmax", [True, False])
@pytest.mark.parametrize("classes", [1, 3, 4, 80])
def test_the_boxes_of_empty_queries_do_not_count(classes, softmax):
    outputs = queries(classes, softmax=softmax)
    assert ("softmax" in reading(outputs).layout) == softmax
    empty, real = outputs["boxes"].copy(), outputs["boxes"].copy()
    empty[0, 1:] = 0.5
    real[0, 0, 0] += 0.05
    assert not over_limit((outputs, outputs | {"boxes": empty}))
    assert "box-shift" in over_limit((outputs, outputs | {"boxes": real}))


def test_logits_that_all_grow_fail_though_every_box_is_kept():
    outputs = queries(80, softmax=True)
    assert over_limit((outputs, outputs | {"logits": outputs["logits"] * 1.03})) == {"scale-change"}


def test_a_background_class_is_no_object():
    scores = np.tile(np.float32([0.999, 0.001]), (1, 200, 1))
    outputs = {"scores": scores.copy(), "boxes": raw()["output0"].transpose(0, 2, 1)[..., :4]}
    outputs["scores"][0, 150] = 0.1, 0.9
    assert "background" in reading(outputs).layout
    assert "boxes-lost" in over_limit((outputs, outputs | {"scores": scores}))


def uniform(*shape):
    return np.random.default_rng(0).uniform(size=shape).astype(np.float32)


@pytest.mark.parametrize(
    "outputs",
    [
        {"classes": np.float32([[1, 2, 3, 4]]), "quality": np.float32([[0.9]])},
        {"ctc": uniform(1, 40, 97) ** 20},
        {"tokens": normal(1, 197, 64)},
        {"attention": uniform(1, 50, 4), "features": normal(1, 50, 64)},
        {"mixed": np.concatenate([100 * uniform(1, 50, 4), uniform(1, 50, 9)], axis=2)},
        {"undecoded": np.concatenate([normal(1, 4, 200), raw((100, 0, 0.9))["output0"][:, 4:]], axis=1)},
        {"with masks": np.concatenate([raw((100, 0, 0.9))["output0"], normal(1, 32, 200)], axis=1)},
    ],
    ids=lambda outputs: next(iter(outputs)),
)
def test_other_outputs_are_not_taken_for_boxes(outputs):
    assert reading(outputs) is None


def test_offsets_and_logarithms_of_sizes_are_not_taken_for_shares_of_the_image():
    rng = np.random.default_rng(0)
    offsets, log_sizes = rng.uniform(-0.2, 0.8, (400, 2)), rng.uniform(0.9, 1.9, (400, 2))
    scores = np.where(np.arange(400)[:, None] < 5, 0.9, [0.001, 0.5])
    assert reading({"y": np.float32(np.hstack([offsets, log_sizes, scores]))[None]}) is None

    centres, halves = rng.uniform(0, 1, (400, 2)), rng.uniform(0.02, 0.3, (400, 2))
    decoded = reading({"y": np.float32(np.hstack([centres - halves, centres + halves, scores]))[None]})
    assert "corners in shares of the image" in decoded.layout
