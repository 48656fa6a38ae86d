import ml_dtypes
import numpy as np
import pytest

from onnx_amp.errors import InputError
from onnx_amp.samples.sources import open_samples
from tests.samples.inputs import feeds_of, ramp, spec


@pytest.mark.parametrize(
    ("given", "wanted"),
    [
        ("float64", "float32"),
        (">f4", "float32"),
        ("int32", "int64"),
        ("int64", "int32"),
        ("int64", "bool"),
        ("float32", "int64"),
        ("int64", "float32"),
        (ml_dtypes.bfloat16, "float32"),
        ("float64", ml_dtypes.bfloat16),
        ("int64", ml_dtypes.bfloat16),
    ],
)
def test_a_harmless_type_is_converted(tmp_path, given, wanted):
    np.save(tmp_path / "x.npy", ramp(2, dtype=given))
    [feed] = feeds_of(open_samples(tmp_path / "x.npy", [spec("x", 2, dtype=wanted)]))
    assert (feed.dtype, feed.tolist()) == (np.dtype(wanted), [0, 1])


@pytest.mark.parametrize(
    ("value", "wanted", "message"),
    [
        (0.5, "int64", "cannot hold its value 0.5"),
        (2**40, "int32", "cannot hold"),
        (-1, "uint8", "cannot hold"),
        (2, "bool", "cannot hold"),
        (1e300, "float32", "cannot hold"),
        (1j, "float32", "is complex128"),
        ("1", "float32", "wants float32"),
        (1, "object", "wants object"),
    ],
)
def test_a_type_that_loses_the_value_is_refused(value, wanted, message):
    with pytest.raises(InputError, match=message):
        list(open_samples({"x": [value]}, [spec("x", 1, dtype=wanted)]))


def test_strings_and_sequences_survive_a_generator():
    inputs = [spec("text", 2, dtype="object"), spec("parts", None, is_tensor=False)]
    [sample] = open_samples(iter([{"text": ["é", "two"], "parts": [ramp(1), [1.0, 2.0]]}]), inputs)
    assert (sample.feeds["text"].dtype, sample.feeds["text"].tolist()) == (object, ["é", "two"])
    assert [(part.dtype, part.tolist()) for part in sample.feeds["parts"]] == [("f4", [0]), ("f4", [1, 2])]


def test_a_data_loaders_pairs_carry_labels():
    [sample] = open_samples([(ramp(2, 3), np.array([7, 8]))], [spec("x", "batch", 3)])
    assert sample.labels.tolist() == [7, 8]


def test_what_is_ignored_or_suspect_is_noted():
    samples = open_samples({"x": ramp(3, dtype="uint8"), "extra": ramp(2)}, [spec("x", 3)])
    assert "extra" in samples.notes[0]
    assert "no scaling" in samples.notes[1]
