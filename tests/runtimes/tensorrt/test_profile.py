import numpy as np
import pytest

from onnx_amp.errors import InputError
from onnx_amp.options.declared import BuildTable
from onnx_amp.options.shapes import parse_shapes
from onnx_amp.runtimes.results import Port, ShapeRange
from onnx_amp.runtimes.tensorrt import resolution
from onnx_amp.runtimes.tensorrt.profile import ShapeRequest

IDS = Port(name="ids", dtype="int64", shape=[-1, -1])
MASK = Port(name="mask", dtype="int64", shape=[-1, -1])
FIXED = Port(name="fixed", dtype="float32", shape=[3])


def resolve(*given):
    [profile] = resolution.resolve_profiles(*given).profiles
    return profile


def batch(rows, columns):
    return {"ids": np.ones((rows, columns)), "mask": np.ones((rows, columns))}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("ids:4x64, mask:4x64", {"ids": [4, 64], "mask": [4, 64]}),
        ("input:0:1x3", {"input:0": [1, 3]}),
        ("'a:0,b':2,c:scalar", {"a:0,b": [2], "c": []}),
        ({"ids": "4x64", "mask": (0, np.int64(2))}, {"ids": [4, 64], "mask": [0, 2]}),
    ],
)
def test_spellings(text, expected):
    assert parse_shapes(text) == expected


@pytest.mark.parametrize(
    "text",
    ["", "4x64", "ids:", "ids:4,64", "ids:-1x64", "ids:4xx64", "ids:1.5", f"ids:{10**30}", {"ids": 4}, 7],
)
def test_bad_spellings_name_the_flag(text):
    with pytest.raises(InputError, match="--max-shapes"):
        BuildTable(max_shapes=text)


@pytest.mark.parametrize(
    ("flags", "rows"),
    [
        ({"shapes": "ids:4x8"}, (4, 4, 4)),
        ({"min_shapes": "ids:1x8"}, (1, 1, 1)),
        ({"min_shapes": "ids:1x8", "max_shapes": "ids:9x8"}, (1, 9, 9)),
        ({"shapes": "ids:4x8", "max_shapes": "ids:9x8"}, (4, 4, 9)),
        ({"min_shapes": "*:1x8", "opt_shapes": "i*:4x8"}, (1, 4, 4)),
    ],
)
def test_a_missing_bound_is_copied(flags, rows):
    low, usual, high = ([count, 8] for count in rows)
    assert resolve([IDS, FIXED], ShapeRequest.parse(**flags), ()) == {"ids": ShapeRange(min=low, opt=usual, max=high)}


def test_samples_give_the_range_and_the_commonest_is_tuned_for():
    profile = resolve([IDS, MASK], ShapeRequest(), [batch(8, 12), batch(3, 40), batch(4, 20), batch(4, 20)])
    assert profile["ids"] == profile["mask"] == ShapeRange(min=[3, 12], opt=[4, 20], max=[8, 40])


def test_samples_are_not_read_when_the_flags_are_enough():
    samples = iter([batch(1, 1)])
    assert resolve([IDS], ShapeRequest.parse("ids:2x2"), samples)["ids"].max == [2, 2]
    assert next(samples, None) is not None


@pytest.mark.parametrize(
    ("flags", "samples", "message"),
    [
        ({"shapes": "ids:1x8"}, [], r"none for 'mask' \(\?x\?\)"),
        ({"shapes": "idz:1x8"}, [], "Did you mean 'ids'"),
        ({"shapes": "*:8"}, [], r"8 does not fit the input 'ids', which is \?x\?"),
        ({"shapes": "*:1x8,fixed:4"}, [], "4 does not fit the input 'fixed'"),
        ({"min_shapes": "*:4x8", "max_shapes": "*:2x8"}, [], "must not shrink"),
        ({}, [{"ids": np.ones((1, 1))}], "no value for the input 'mask'"),
        ({}, [batch(1, 1), {"ids": np.ones(1), "mask": np.ones(1)}], "different ranks"),
    ],
)
def test_mistakes(flags, samples, message):
    with pytest.raises(InputError, match=message):
        resolve([IDS, MASK, FIXED], ShapeRequest.parse(**flags), samples)
