"""No part hides behind another, and rounding trips none of their limits."""

import pickle
import re

import ml_dtypes
import numpy as np
import pytest

from onnx_amp.metrics.distance import find_mask_values
from onnx_amp.metrics.pair import Pair
from onnx_amp.metrics.parts import WorstPart
from onnx_amp.metrics.result import Kind
from onnx_amp.samples.sample import Sample
from tests.graphs import normal
from tests.metrics.comparing import compare

ROWS = 64


def judged(reference, candidate, name="y", inputs=None, rows=8, **budget):
    """In batches, as rows of an array are fed."""
    inputs = normal(len(reference), 16, seed=9) if inputs is None else inputs
    runs = []
    for start in range(0, len(reference), rows):
        part = slice(start, start + rows)
        items = tuple(f"item {row}" for row in range(len(reference))[part])
        sample = Sample(f"batch {start}", {"x": inputs[part]}, items=items)
        runs.append(({name: reference[part]}, {name: candidate[part]}, sample))
    return compare(*runs, **budget)


def failures(validation):
    return " ".join(check.detail for check in validation.checks if check.status == "failed")


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def changed(array, place, value):
    copy = array.copy()
    copy[place] = value
    return copy


def detections(x):
    """[N, 4 + C, A]: pixels beside probabilities, most of which are near zero."""
    return np.concatenate([320 + 100 * x[:, :4], sigmoid(3 * x[:, 4:] - 8)], axis=1)


HEADS = {
    "logits": ((ROWS, 1000), lambda x: 4 * x - 8),
    "logits far from zero": ((ROWS, 1000), lambda x: 4 * x - 80),
    "two classes": ((ROWS, 1), lambda x: np.hstack([x, -x])),
    "a scalar": ((512, 1), lambda x: x),
    "a vector": ((512,), lambda x: x),
    "probabilities": ((ROWS, 100), lambda x: softmax(5 * x)),
    "an empty mask": ((ROWS, 1, 32, 32), lambda x: sigmoid(x - 15 + 16 * (np.arange(ROWS) == 0)[:, None, None, None])),
    "nearly dead features": ((ROWS, 96), lambda x: np.maximum(x - np.linspace(0, 3, 96), 0)),
    "saturated features": ((ROWS, 8), lambda x: np.tanh(x + np.linspace(0, 9, 8))),
    "detections": ((16, 24, 300), detections),
    "a tiny scale": ((ROWS, 16), lambda x: 1e-2 * x),
}


@pytest.mark.parametrize(
    ("precision", "dtype", "noise"), [("fp16", np.float16, 2e-3), ("bf16", ml_dtypes.bfloat16, 1e-2)]
)
@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("seed", range(3))
def test_rounding_passes(head, precision, dtype, noise, seed):
    shape, function = HEADS[head]
    x = normal(*shape, seed=seed)
    rounded = function(x + noise * normal(*shape, seed=seed + 100)).astype(dtype).astype(np.float32)
    validation = judged(function(x).astype(np.float32), rounded, precision=precision)
    assert validation.passed, failures(validation)


@pytest.mark.parametrize("width", [10, 100, 1000])
def test_one_input_many_times_over_shows_no_channels_own_size(width):
    row = changed(normal(1, width), (0, 3), 1e-4)
    reference = row + 1e-6 * normal(ROWS, width)
    inputs = np.tile(normal(1, 16), (ROWS, 1))
    assert judged(reference, reference + 2e-3 * normal(1, width, seed=5), inputs=inputs).passed


def test_a_channel_that_is_zero_in_theory_is_not_held_to_its_own_noise():
    reference = normal(ROWS, 8) * np.float32([1e-7, *[1] * 7])
    assert judged(reference, reference + 1e-3 * normal(ROWS, 8, seed=3)).passed


BOXES = detections(normal(16, 24, 300))
QUIET = changed(normal(ROWS, 16) * np.float32(1e-6), 5, normal(16))
OFFSET = 1000 + normal(ROWS, 10) / 2
SHIFTED = 20 * normal(ROWS, 1) - 80 + 4 * normal(ROWS, 2000)
BESIDE = np.hstack([1013 + normal(ROWS, 1) / 2, 50 * normal(ROWS, 1, seed=2)])
TEMPLATE = 300 * normal(1, 50, 20) + normal(ROWS, 50, 20)


@pytest.mark.parametrize(
    ("reference", "candidate", "named"),
    [
        (BOXES, changed(BOXES, np.s_[:, 4], 0), "channel 4 on axis 1 of y is all zeros"),
        (BOXES, BOXES[:, [*range(22), 23, 22]], "channel 2[23] on axis 1 of y drifts"),
        (BOXES.swapaxes(1, 2), changed(BOXES, np.s_[:, 9], 0).swapaxes(1, 2), "channel 9 of y is all zeros"),
        (
            BOXES[:1, :6, 0] + np.float32([0, 0, 0, 0, 0.9, 0.1]),
            BOXES[:1, :6, 0] * np.float32([1, 1, 1, 1, 0, 0]),
            "zeros",
        ),
        (QUIET, changed(QUIET, 9, 0), "y on item 9 is all zeros"),
        (QUIET, changed(QUIET, 9, QUIET[10]), "y on item 9 drifts"),
        (QUIET[:, :2], changed(QUIET, 9, -QUIET[9])[:, :2], "y on item 9 drifts"),
        (SHIFTED, SHIFTED[:, [1, 0, *range(2, 2000)]], "channel [01] of y drifts"),
        (OFFSET, 2000 - OFFSET, "the variation"),
        (BESIDE, changed(BESIDE, np.s_[:, 0], 1013), "the variation in channel 0 of y"),
        (TEMPLATE, np.roll(TEMPLATE, 1, 0), "from sample to sample"),
    ],
)
def test_a_broken_part_fails_and_is_named_although_the_drift_passes(reference, candidate, named):
    validation = judged(reference, candidate)
    assert validation.drift < 1e-2
    assert re.search(named, failures(validation))
    assert judged(reference, candidate, max_drift=np.inf).passed


def test_the_limits_follow_the_budget_and_can_be_set():
    off = changed(BOXES, np.s_[:, 4], BOXES[:, 4] * 1.2)
    assert not judged(BOXES, off).passed
    assert judged(BOXES, off, max_drift=3e-2).passed
    assert judged(BOXES, off, metric="y:drift=3e-2").passed
    assert judged(BOXES, off, metric="worst-part=0.3").passed


@pytest.mark.parametrize("fill", [-100, -1e4, -65504, -1e9, np.finfo(np.float32).min, 255, 1e30])
def test_a_mask_of_any_size_is_left_out_of_the_drift(fill):
    scores, where = normal(ROWS, 10), normal(ROWS, 10, seed=4) > 1
    assert judged(
        np.where(where, np.float32(fill), scores), np.where(where, np.float32(fill), scores * 1.5)
    ).drift == pytest.approx(0.5)


def test_added_and_stacked_masks_are_found():
    scores, times = normal(ROWS, 10), np.arange(10) % 3
    assert (find_mask_values(scores - np.float32(1e4) * times.astype(np.float32)) == (times > 0)).all()


@pytest.mark.parametrize(
    "values",
    [
        [0.3, -0.2, 3012.7],
        [0.0, 1.0, 1e-9],
        [255.0, 254.0, 3.0, 100.0],
        [-1e-9, -20.0, -300.0, -1500.5],
        [6.0, 0.0, 0.0],
    ],
    ids=["an outlier", "a saturated probability", "pixels", "log-probabilities", "a clipped activation"],
)
def test_real_values_are_no_masks(values):
    assert not find_mask_values(np.float32(values)).any()


@pytest.mark.parametrize("head", [lambda x: x, softmax], ids=["logits", "probabilities"])
@pytest.mark.parametrize("name", ["logits", "output"])
def test_a_clear_choice_may_not_flip_and_a_tie_may(head, name):
    def flipped(margin):
        scores = changed(4 * normal(512, 1000), np.s_[3, :2], [20, 20 - margin])
        return judged(head(scores), head(changed(scores, np.s_[3, :2], [20 - margin, 20])), name)

    assert flipped(0.02).passed
    assert "class 0 became 1" in failures(flipped(1.5))


def test_two_classes_that_are_nearly_tied_may_flip():
    scores = changed(normal(ROWS, 2), 0, [0.001, -0.001])
    assert judged(scores, changed(scores, 0, [-0.001, 0.001]), "logits", rows=1).passed


def test_a_rare_class_can_neither_vanish_nor_spread():
    labels = changed(np.zeros((ROWS, 32, 32), np.int64), np.s_[:, 0, :2], 7)
    assert "class 7 of y loses 128 of its 128 elements" in failures(judged(labels, labels * 0))
    assert "gains 128" in failures(judged(labels, changed(labels, np.s_[:, 1, :2], 7)))
    assert judged(labels, changed(labels, np.s_[:3, 0, 0], 0)).passed


def test_comparing_nothing_is_no_pass():
    nothing = np.full((8, 4), np.inf, np.float32)
    assert "nothing was compared" in failures(judged(nothing, nothing))
    beside = compare(({"mask": -nothing, "y": normal(8, 4)}, {"mask": -nothing, "y": normal(8, 4)}))
    assert beside.passed
    assert "No value of 'mask' was compared" in beside.notes[0]


def test_what_is_kept_does_not_grow_with_the_samples():
    def kept(count):
        parts = WorstPart("y")
        for index in range(count):
            reference = normal(8, 32, seed=index)
            parts.add(
                Pair(Sample(f"{index:05}", {"x": reference}), Kind.TENSOR, reference, reference * 1.001, ({}, {}))
            )
        return len(pickle.dumps(parts))

    assert kept(200) < 1.1 * kept(20)


@pytest.mark.parametrize(("rows", "groups"), [(ROWS, 50), (4, 1)], ids=["on a long axis", "in few samples"])
def test_scores_among_pixels_are_measured_against_each_other(rows, groups):
    scale = np.tile(np.float32([640, 640, 640, 640, 1, 1]), groups)
    reference = sigmoid(normal(rows, 6 * groups)) * scale
    assert judged(reference, reference.astype(np.float16).astype(np.float32)).passed
    assert not judged(reference, np.where(scale > 1, reference, 1 - reference)).passed


def test_a_flat_output_has_channels_too():
    rows = sigmoid(normal(ROWS, 6)) * np.float32([640, 640, 640, 640, 1, 1])
    runs = [
        ({"y": row}, {"y": row * (np.arange(6) < 5)}, Sample(f"{index}", {"x": row})) for index, row in enumerate(rows)
    ]
    assert "channel 5 of y is all zeros" in failures(compare(*runs))


def test_a_quiet_sample_with_zeros_in_it_may_not_vanish():
    reference = normal(ROWS, 8).clip(0)
    reference[:20] *= 1e-9
    assert "is all zeros" in failures(judged(reference, reference.astype(np.float16).astype(np.float32)))


def test_a_wave_may_round_at_its_zero_crossings_but_not_click():
    loudness = np.repeat([1e-3, 1, 1e-3, 1e-3], 1000)
    wave = (loudness * np.sin(np.arange(4000) / 3))[None].astype(np.float32)
    rounded = (wave + 2e-3 * loudness * normal(1, 4000)).astype(np.float32)
    assert compare((wave, rounded), open_ended=["y"]).passed
    assert "channel" in failures(compare((wave, rounded)))
    assert "position 3500 on axis 1" in failures(compare((wave, changed(rounded, (0, 3500), 0.15)), open_ended=["y"]))
