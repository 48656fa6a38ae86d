"""Ties and outlines may move. A class, a region or a thin line may not be lost."""

import numpy as np
import pytest
from PIL import Image

import onnx_amp
from tests.command_line import onnx_amp as command
from tests.graphs import normal, parse, saved
from tests.metrics.tasks.judging import discs, failed, judged, photos, replaces_limits, sigmoid, softmax

TASK = "image-segmentation"
FORMS = {
    "logits": lambda logits: logits,
    "logits, classes last": lambda logits: np.moveaxis(logits, 1, 3),
    "probabilities": lambda logits: softmax(logits, 1),
    "labels": lambda logits: logits.argmax(1),
}


def scene():
    """A disc in each image, and in one a speck of 9 pixels of a third class."""
    logits = np.concatenate([-discs(), discs(), np.full_like(discs(), -3)], axis=1).clip(-5, 5)
    logits[2, 2, 2:5, 2:5] = 9
    return logits


def segmenter(ending, bias=(0.0, 0.0, 0.0)):
    """Each pixel's class is its brightest channel."""
    kind, node = {"logits": ("float[N,3,32,32]", "Identity"), "labels": ("int64[N,1,32,32]", "ArgMax<axis=1>")}[ending]
    return parse(
        f"g (float[N,3,32,32] x) => ({kind} y) {{ scores = Conv(x, w, b) y = {node}(scores) }}",
        w=np.eye(3).reshape(3, 3, 1, 1),
        b=np.array(bias),
    )


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_rounding_passes(form):
    noisy = scene() + normal(*scene().shape, scale=0.005)
    validation = judged(form(scene()), form(noisy), photos(), task=TASK)
    assert (failed(validation), replaces_limits(validation)) == (set(), True)


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_a_lost_small_class_fails(form):
    lost = scene()
    lost[:, 2] = -3
    validation = judged(form(scene()), form(lost), photos(), task=TASK)
    assert "stray-pixels" in failed(validation)
    assert validation.task.metrics["iou"].value == 0
    assert validation.task.examples[0].sample == "item 2"
    assert validation.task.examples[0].overlay.startswith("data:image/png")


def test_a_whole_tied_region_may_change():
    reference, candidate = scene(), scene()
    reference[:, 2, 50:], candidate[:, 2, 50:] = 4.999, 5.001
    validation = judged(reference, candidate, photos(), task=TASK)
    assert validation.passed and validation.task.metrics["iou"].value < 0.1


def test_a_narrow_lead_does_not_excuse_a_collapse():
    reference, candidate = scene(), scene()
    reference[0, 2, 55:60, 55:60] = 5.001
    assert "stray-pixels" in failed(judged(reference, candidate, photos(), task=TASK))


def test_a_sharp_outline_may_move_where_drift_would_fail():
    runs = sigmoid(20 * discs()), sigmoid(20 * (discs() + normal(4, 1, 64, 64, scale=0.1))), photos()
    validation = judged(*runs)
    assert validation.passed and 0.98 < validation.task.metrics["iou"].value < 1
    assert "drift" in failed(judged(*runs, task="none"))


def test_a_large_object_hides_no_small_one_of_its_class():
    candidate = sigmoid(20 * (discs(size=128) + 60))
    reference = candidate.copy()
    reference[1, 0, 120:124, 120:124] = 1
    assert failed(judged(reference, candidate, photos(size=128))) == {"stray-pixels"}


def test_a_lost_thin_line_is_no_outline():
    candidate = sigmoid(20 * discs())
    reference = candidate.copy()
    reference[1, 0, 60, 5:25] = 1
    assert failed(judged(reference, candidate, photos())) == {"stray-pixels"}


@pytest.mark.parametrize(
    ("fault", "check"),
    [
        (lambda mask: np.roll(mask, 1, axis=3), "clear-iou"),
        (lambda mask: np.maximum(mask, 0.2), "class-drift"),
        (lambda mask: mask * 0.97, "scale-change"),
        (lambda mask: np.where(mask < 1e-9, np.nan, mask), "drift"),
        (lambda mask: mask[..., 1:], "drift"),
    ],
    ids=["shifted", "grey background", "scaled", "NaN", "another shape"],
)
def test_a_faulty_mask_fails(fault, check):
    mask = sigmoid(20 * discs())
    assert check in failed(judged(mask, fault(mask), photos()))


def test_labels_are_told_from_ties_by_trials():
    images = np.zeros((8, 3, 32, 32), np.float32)
    images[:, 0], images[:, 1, :16], images[:, 2, 24:] = 1, 1.001, 2
    options = {"data": {"x": images}, "runtime": "emulated", "task": TASK}
    tied = onnx_amp.validate(segmenter("labels"), segmenter("labels", (0.002, 0, 0)), **options).validation
    lost = onnx_amp.validate(segmenter("labels"), segmenter("labels", (0, 0, -2.0)), **options).validation
    assert tied.passed and tied.task.metrics["iou"].value == 0
    assert "stray-pixels" in failed(lost)


def test_miou_leaves_out_what_is_unlabelled():
    truths = np.zeros((2, 8, 8), np.int32)
    truths[:, :4], truths[:, 6:], truths[1, :4] = 1, 255, 255  # the second image has only 0 and 255
    reference = np.zeros((2, 4, 4), np.int64)
    reference[:, :2] = 1
    candidate = reference.copy()
    candidate[0, 1] = 0
    miou = judged(reference, candidate, photos(2, 8), task=TASK, truths=truths).task.metrics["miou"]
    assert (miou.reference, miou.candidate) == pytest.approx((1, (16 / 32 + 32 / 48) / 2))


def test_white_is_the_object_in_a_black_and_white_mask():
    truths = np.where(discs()[:, 0] > 0, 255, 0)
    assert judged(discs(), discs(), photos(), task=TASK, truths=truths).task.metrics["miou"].reference == 1


@pytest.mark.slow
@pytest.mark.parametrize(("fit", "mode"), [("letterbox", "P"), ("crop", "L"), ("stretch", "P")])
def test_png_masks_follow_their_images(tmp_path, fit, mode):
    for folder in "images", "masks":
        (tmp_path / "data" / folder).mkdir(parents=True)
    for index in range(2):
        classes = np.zeros((64, 128), np.uint8)
        classes[:, 48:], classes[32:, 64 + 16 * index :] = 1, 2
        Image.fromarray(255 * np.eye(3, dtype=np.uint8)[classes]).save(tmp_path / f"data/images/{index}.png")
        classes[:8] = 255
        mask = Image.fromarray(classes)
        if mode == "P":
            mask.putpalette(np.random.default_rng(0).integers(256, size=768).tolist())
        mask.save(tmp_path / f"data/masks/{index}.png")
    saved(segmenter("logits"), tmp_path / "model.onnx")
    (tmp_path / "model.toml").write_text(
        f'source = "model.onnx"\n[preprocess.image]\nsize = 32\nfit = "{fit}"\n[samples]\ndata = "data"\n'
        f'[budget]\ntask = "{TASK}"\nmetric = ["miou>=0.999"]\n'
    )
    (tmp_path / "judge.toml").write_text('version = 1\nstages = ["export", "convert", "validate"]\n')
    options = "--pipeline", tmp_path / "judge.toml", "--out", tmp_path / "out", "--no-cache", "--verbose"
    result = command("run", tmp_path / "model.toml", *options)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "miou of y" in result.stdout and "stray-pixels of y" in result.stdout
