"""A model that is not of a task keeps its elementwise limits, and --task has the last word."""

import numpy as np
import pytest

import onnx_amp
from onnx_amp.errors import InputError
from onnx_amp.graph.metadata import About
from tests.command_line import onnx_amp as command
from tests.graphs import normal, parse, saved, weight
from tests.metrics.tasks.judging import discs, judged, photos, replaces_limits, sigmoid, softmax

TOKENS = np.arange(4 * 30).reshape(4, 30) + 2
MOSTLY_FIRST = normal(4, 30, 40) + 2.5 * np.eye(40, dtype=np.float32)[0]
SCAN = sigmoid(20 * discs())
LOOKALIKES = {
    "depth": ("depth", 40 + discs(), photos()),
    "disparity from a sigmoid": ("y", sigmoid(discs() / 4 - 2), photos()),
    "depth in bins": ("y", softmax(-((discs() / 8 - np.arange(-4, 3)[:, None, None]) ** 2), 1), photos()),
    "super-resolution": ("y", sigmoid(photos(size=128)), photos()),
    "a denoiser": ("y", sigmoid(photos()[:, :1]), photos()),
    "a cleaned scan": ("y", SCAN, np.float32(SCAN) + normal(4, 1, 64, 64, scale=0.1)),
    "inpainting": ("masked_image", photos(), photos()),
    "a matte": ("mask", sigmoid(discs()), photos()),
    "one matte among cut-outs": ("y", np.concatenate([SCAN[:3], sigmoid(discs(1))]), photos()),
    "a heat map": ("y", np.exp(-((discs() - 15) ** 2) / 18), photos()),
    "features": ("mask_features", normal(4, 32, 16, 16), photos()),
    "a mask in each channel": ("masks", np.concatenate([SCAN, SCAN[::-1]], axis=1), photos()),
    "a language model": ("logits", MOSTLY_FIRST, TOKENS),
    "a token classifier": ("y", softmax(MOSTLY_FIRST, 2), TOKENS),
    "sound events": ("logits", MOSTLY_FIRST, normal(4, 400)),
}


@pytest.mark.parametrize(("name", "output", "feed"), LOOKALIKES.values(), ids=LOOKALIKES)
def test_a_lookalike_keeps_its_limits(name, output, feed):
    validation = judged(output, 0.985 * output, feed, name=name)
    assert not replaces_limits(validation) and not validation.passed


def test_a_plain_mask_is_recognised_unless_the_metadata_says_otherwise():
    assert replaces_limits(judged(SCAN, SCAN, photos()))
    assert judged(SCAN, SCAN, photos(), about=About("depth-estimation")).task is None


def test_a_vocabulary_of_another_size_vouches_for_nothing():
    about = About("image-to-text", ["", "a", "b"], 0)
    assert not replaces_limits(judged(MOSTLY_FIRST, MOSTLY_FIRST, photos(), name="logits", about=about))


def test_a_decoders_logits_are_not_ctc_even_when_asked():
    with pytest.raises(InputError, match=r"no layout that this task reads.*\[4, 30, 40\]"):
        judged(MOSTLY_FIRST, MOSTLY_FIRST, TOKENS, name="logits", task="automatic-speech-recognition")


def test_every_sample_must_bear_out_a_guess():
    model = parse(
        "g (float[1,3,64,64] x) => (float[1,1,64,64] y) { z = Conv(x, w) y = Sigmoid(z) }", w=np.ones((1, 3, 1, 1))
    )
    sharp, soft = (np.repeat(discs(1) * slope, 3, axis=1).astype(np.float32) for slope in (7, 0.2))
    plain, mixed = (
        onnx_amp.validate(model, model, [{"x": sharp}, {"x": last}], runtime="emulated").validation
        for last in (sharp, soft)
    )
    assert (replaces_limits(plain), replaces_limits(mixed)) == (True, False)


def encoder(scale=1.0):
    return parse("g (float[N,16] x) => (float[N,32] embedding) { embedding = MatMul(x, w) }", w=scale * weight(16, 32))


@pytest.mark.parametrize(("task", "passes"), [(None, False), ("none", False), ("feature-extraction", True)])
def test_the_task_through_the_api(task, passes):
    report = onnx_amp.validate(encoder(), encoder(1.015), {"x": normal(40, 16)}, runtime="emulated", task=task)
    assert (report.passed, report.validation.task is None) == (passes, task == "none")


@pytest.mark.slow
def test_the_task_on_the_command_line(tmp_path):
    models = saved(encoder(), tmp_path / "a.onnx"), saved(encoder(1.015), tmp_path / "b.onnx")
    np.savez(tmp_path / "x.npz", x=normal(40, 16))
    arguments = "validate", *models, "--data", tmp_path / "x.npz", "--runtime", "emulated", "--verbose", "--task"
    right, wrong = command(*arguments, "sentence-similarity"), command(*arguments, "image-segmentation")
    assert right.returncode == 0 and "neighbours of embedding" in right.stdout
    assert wrong.returncode == 2 and "no layout" in wrong.stderr
