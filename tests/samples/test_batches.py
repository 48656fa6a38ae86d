import numpy as np
import pytest

from onnx_amp.errors import InputError
from onnx_amp.samples.sources import open_samples
from tests.samples.inputs import feeds_of, ramp, spec


@pytest.mark.parametrize(
    ("wanted", "given", "fed"),
    [
        ((4, 3), (4, 3), [(4, 3)]),
        ((4, 3), (2, 4, 3), [(4, 3)] * 2),
        ((4, 3), (8, 3), [(4, 3)] * 2),
        ((1, 3), (3, 3), [(1, 3)] * 3),
        ((1, 2, 3), (2, 3), [(1, 2, 3)]),
        (("batch", 3), (3,), [(1, 3)]),
        (("batch", 3), (18, 3), [(8, 3), (8, 3), (2, 3)]),
        (("s77", 3), (10, 3), [(8, 3), (2, 3)]),
        ((None, 3), (10, 3), [(8, 3), (2, 3)]),
        (("batch", 3), (1, 18, 3), [(18, 3)]),
        (("batch", 3), (0, 3), [(0, 3)]),
        (("frames", 3), (18, 3), [(8, 3), (8, 3), (2, 3)]),
        (("frames", 3), (6400, 3), [(100, 3)] * 64),
        ((None, "batch", 3), (18, 2, 3), [(18, 2, 3)]),
        (("n", "n"), (18, 18), [(18, 18)]),
        ((None,), (18,), [(18,)]),
        ((), (), [()]),
        ((), (1,), [()]),
        ((), (3,), [()] * 3),
        ((1,), (), [(1,)]),
    ],
)
def test_an_array_is_a_batch_a_stack_or_rows(wanted, given, fed):
    array = ramp(*given)
    feeds = feeds_of(open_samples({"x": array}, [spec("x", *wanted)]))
    assert [feed.shape for feed in feeds] == fed
    assert all(isinstance(feed, np.ndarray) for feed in feeds)
    assert np.concatenate([feed.ravel() for feed in feeds]).tolist() == array.ravel().tolist()


def test_a_short_last_batch_is_filled_and_marked():
    samples = open_samples({"x": ramp(6, 1), "labels": np.arange(6)}, [spec("x", 4, 1)])
    last = list(samples)[-1]
    assert last.feeds["x"].ravel().tolist() == [4, 5, 4, 5]
    assert (last.items, last.padding, last.labels.tolist()) == (("data[4]", "data[5]"), 2, [4, 5])
    assert "repeats" in samples.notes[0]


@pytest.mark.parametrize(("scale", "expected"), [(2.0, [2, 2]), ([2.0], [2, 2]), ([2.0, 3.0], [2, 3])])
def test_a_scalar_is_shared_or_stacked(scale, expected):
    samples = open_samples({"x": ramp(2, 4, 3), "scale": scale}, [spec("x", 4, 3), spec("scale")])
    assert [feed.tolist() for feed in feeds_of(samples, "scale")] == expected


def test_a_dynamic_batch_keeps_step_with_a_fixed_one():
    inputs = [spec("x", 1, 3), spec("mask", "batch", 2)]
    samples = open_samples({"x": ramp(3, 3), "mask": ramp(3, 2)}, inputs)
    assert [feed.tolist() for feed in feeds_of(samples, "mask")] == [[[0, 1]], [[2, 3]], [[4, 5]]]


def test_an_input_with_a_default_may_be_given_or_not():
    inputs = [spec("x", 3), spec("bias", 3, has_default=True)]
    samples = open_samples([{"x": ramp(3)}, {"x": ramp(3), "bias": ramp(3)}], inputs)
    assert [sorted(sample.feeds) for sample in samples] == [["x"], ["bias", "x"]]


def test_a_model_with_no_inputs_has_an_empty_sample():
    assert [sample.feeds for sample in open_samples([{}], [])] == [{}]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"pixels": ramp(1, 3, 4, 4)}, r"no array for 'pixel_values'(.|\n)*pixels: float32\[1, 3, 4, 4\]"),
        ({"pixel_values": ramp(1, 3, 5, 5)}, r"wants +pixel_values: float32\[2, 3, 4, 4\]\n.*\[1, 3, 5, 5\]"),
        ({"pixel_values": ramp(1, 3, 4, 4)}, "wrong shape"),
        ({"pixel_values": ramp(2, 4, 4, 3)}, "channels come last"),
        ({"pixel_values": ramp(0, 2, 3, 4, 4)}, "no samples"),
        ({"pixel_values": ramp(4, 3, 4, 4), "labels": [1, 2, 3]}, "3 labels for 4 rows"),
    ],
)
def test_a_mismatch_shows_both_sides(data, message):
    with pytest.raises(InputError, match=message):
        list(open_samples(data, [spec("pixel_values", 2, 3, 4, 4)]))


def test_stacks_must_be_equally_tall():
    with pytest.raises(InputError, match="different numbers of samples: 'x' 2, 'z' 3"):
        open_samples({"x": ramp(2, 4), "z": ramp(3, 4)}, [spec("x", 4), spec("z", 4)])
