from collections import Counter

import numpy as np
import pytest

from onnx_amp.errors import InputError
from onnx_amp.graph.interface import TensorSpec
from onnx_amp.samples.sources import open_samples
from tests.samples.inputs import SUMMARY, Summariser, feeds_of, labels_of, spec


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "modality", "weak"),
    [
        ("photos", "image", False),
        ("digits", "image", False),
        ("sentences", "text", False),
        ("speech", "audio", True),
    ],
)
def test_a_set_is_varied_and_repeatable(name, modality, weak):
    samples = open_samples(name, SUMMARY, preprocessor=Summariser(modality), limit=10)
    rows = np.concatenate(feeds_of(samples))
    assert len(np.unique(rows, axis=0)) == 10
    assert np.isfinite(rows).all()
    np.testing.assert_array_equal(np.concatenate(feeds_of(samples)), rows)
    assert samples.weak is weak


def test_digits_are_balanced_and_not_taken_for_a_classifiers_indices():
    birds = Summariser(class_names=[f"bird {index}" for index in range(10)])
    counts = Counter(labels_of(open_samples("digits", SUMMARY, preprocessor=birds, limit=20)).values())
    assert counts == {str(digit): 2 for digit in range(10)}


def test_a_folder_of_the_same_name_comes_first(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "random").mkdir()
    np.save("random/x.npy", np.ones((1, 3)))
    assert not open_samples("random", SUMMARY).weak
    assert open_samples("builtin:random", SUMMARY).weak


def test_random_inputs_fit_the_model():
    inputs = [
        spec("pixels", "batch", "channels", "height", "width"),
        spec("input_ids", "batch", "length", dtype="int64"),
        spec("attention_mask", "batch", "length", dtype="int64"),
        spec("scale"),
        spec("flag", dtype="bool"),
        spec("bias", 3, has_default=True),
    ]
    samples = open_samples("random", inputs)
    first, second, *_ = samples
    assert {name: (feed.shape, feed.dtype.name) for name, feed in first.feeds.items()} == {
        "pixels": ((2, 3, 224, 224), "float32"),
        "input_ids": ((2, 32), "int64"),
        "attention_mask": ((2, 32), "int64"),
        "scale": ((), "float32"),
        "flag": ((), "bool"),
    }
    assert first.feeds["attention_mask"].all()
    assert first.feeds["scale"] != second.feeds["scale"]
    assert samples.weak
    assert samples.fingerprint() == open_samples("random", inputs).fingerprint()


def test_random_inputs_need_a_shape():
    with pytest.raises(InputError, match="'x'"):
        open_samples("random", [TensorSpec("x", np.dtype("float32"), None)])
