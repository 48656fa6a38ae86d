"""Models that give pictures: PSNR, and the change in levels of 8 bits."""

import base64
import io

import numpy as np
import pytest
from PIL import Image

from onnx_amp.errors import InputError
from onnx_amp.metrics.budget import Budget
from tests.graphs import normal
from tests.metrics.tasks.judging import failed, judged, replaces_limits

TASK = "image-to-image"
SMALL = np.random.default_rng(0).random((8, 3, 64, 64), np.float32)
LARGE = SMALL.repeat(2, 2).repeat(2, 3)
LEVEL = 1 / 255


def upscaled(candidate, reference=LARGE, task=TASK, **options):
    return judged(reference, candidate, SMALL, task=task, **options)


def changed(where, by):
    pictures = LARGE.copy()
    pictures[where] += by * LEVEL
    return pictures


@pytest.mark.parametrize(("precision", "levels"), [("fp16", 0.3), ("bf16", 2), ("int8", 2)])
def test_rounding_passes(precision, levels):
    validation = upscaled(LARGE + levels * LEVEL * normal(*LARGE.shape), precision=precision)
    assert validation.passed and replaces_limits(validation)


@pytest.mark.parametrize("precision", ["fp16", "int8"])
@pytest.mark.parametrize(
    ("candidate", "check"),
    [
        (lambda: LARGE[:, ::-1], "psnr"),
        (lambda: np.roll(LARGE, 1, axis=3), "psnr"),
        (lambda: LARGE * 1.05, "psnr"),
        (lambda: changed(np.s_[:, 0], 8), "psnr"),
        (lambda: changed(np.s_[3], 7), "worst-psnr"),
        (lambda: changed(np.s_[3, :, 20:28, 20:28], 70), "patch-change"),
        (lambda: changed(np.s_[3, :, :, 64], 80), "patch-change"),
        (lambda: changed(np.s_[3, 1, 5, 5], 200), "level-change"),
        (lambda: changed(np.s_[3, 1, 5, 5], np.nan), "drift"),
    ],
)
def test_each_fault_fails(precision, candidate, check):
    assert check in failed(upscaled(candidate(), precision=precision))


@pytest.mark.parametrize(
    "form",
    [
        lambda pictures: pictures,
        lambda pictures: 2 * pictures - 1,
        lambda pictures: 255 * pictures.transpose(0, 2, 3, 1),
        lambda pictures: np.uint8(np.round(240 * LARGE) + np.round(255 * (pictures - LARGE))),
        lambda pictures: pictures[:, :1],
        lambda pictures: pictures[:, 0],
        lambda pictures: np.stack([pictures] * 2, axis=1),
        lambda pictures: np.stack([pictures] * 2, axis=2),
    ],
)
def test_each_range_and_layout_gives_the_same_figures(form):
    metrics = upscaled(form(changed(np.s_[:], 2)), form(LARGE)).task.metrics
    assert metrics["psnr"].value == pytest.approx(20 * np.log10(255 / 2), abs=1e-3)
    assert metrics["level-change"].value == 2


@pytest.mark.parametrize("scale", [0.01, 5])
def test_values_on_no_usual_scale_are_held_to_their_own(scale):
    assert "psnr" in failed(upscaled(scale * changed(np.s_[:], 2), scale * LARGE))


def test_a_guess_adds_figures_and_no_limits():
    validation = upscaled(changed(np.s_[:], 1), task=None)
    assert validation.passed and validation.task.name == TASK and not replaces_limits(validation)
    assert failed(upscaled(changed(np.s_[:], 1), task=None, metric="psnr>=50")) == {"psnr"}
    assert upscaled(LARGE[::-1], LARGE[::-1], task=None).task is None


@pytest.mark.parametrize(("limit", "passes"), [("psnr", False), ("psnr=48", True), ("psnr>=48.5dB", False)])
def test_psnr_takes_a_floor(limit, passes):
    validation = upscaled(changed(np.s_[:], 1), metric=limit)
    assert validation.passed == passes == (validation.excess <= 1)


@pytest.mark.parametrize(("limit", "message"), [("psnr<=40", "higher"), ("psnr>=99%", "decibels")])
def test_a_limit_that_would_pass_anything_is_refused(limit, message):
    with pytest.raises(InputError, match=message):
        Budget.parse("fp16", metric=limit)


def test_equal_pictures_have_no_noise():
    validation = upscaled(LARGE)
    assert validation.passed and validation.task.metrics["psnr"].value == np.inf


def test_features_are_refused():
    with pytest.raises(InputError, match="no layout"):
        upscaled(normal(8, 16, 8, 8), normal(8, 16, 8, 8))


def test_the_difference_shows_one_wrong_pixel_of_a_large_picture():
    reference = np.full((1, 1, 1000, 600), 0.4, np.float32)
    candidate = reference.copy()
    candidate[0, 0, 300, 90] += 40 * LEVEL
    [example] = judged(reference, candidate, SMALL[:1], task=TASK).task.examples
    assert [panel.label for panel in example.panels] == ["FP32", "Candidate", "Difference: white is 40 levels"]
    difference = np.asarray(Image.open(io.BytesIO(base64.b64decode(example.panels[2].picture.partition(",")[2]))))
    assert np.argwhere(difference).tolist() == [[100, 30]] and difference.max() == 255
