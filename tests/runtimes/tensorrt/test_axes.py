"""Profiles by axis name, and from a generator's samples. Nothing is built here."""

import shlex

import numpy as np
import pytest

from onnx_amp.errors import InputError
from onnx_amp.options.declared import BuildTable
from onnx_amp.runtimes.results import Port
from onnx_amp.runtimes.tensorrt.profile import ShapeRequest
from onnx_amp.runtimes.tensorrt.resolution import resolve_profiles


def decoder(mask="past + new"):
    return [
        Port(name="encoder_mask", dtype="int64", shape=[-1, 3], axes=["b", None]),
        Port(name="input_ids", dtype="int64", shape=[-1, -1], axes=["b", "new"]),
        Port(name="cache", dtype="float32", shape=[-1, -1, 4], axes=["b", "past", None]),
        Port(name="mask", dtype="int64", shape=[-1, -1], axes=["b", mask]),
    ]


def step(new, past, mask=None):
    shapes = {"input_ids": (2, new), "cache": (2, past, 4), "mask": (2, mask or new + past), "encoder_mask": (2, 3)}
    return {name: np.ones(shape) for name, shape in shapes.items()}


GENERATION = [step(5, 0), step(1, 5), step(1, 6), step(9, 0), step(1, 9), step(1, 6)]


def lengths(inputs, samples=(), **flags):
    """For each profile: the tokens', the cache's and the mask's."""
    profiles = resolve_profiles(inputs, ShapeRequest.parse(**flags), samples).profiles
    ranges = ([profile[name] for name in ("input_ids", "cache", "mask")] for profile in profiles)
    return [[(each.min[1], each.opt[1], each.max[1]) for each in three] for three in ranges]


@pytest.mark.parametrize("mask", ["past + new", "new+past", "past + 1"])
def test_a_mask_is_as_long_as_the_cache_and_the_tokens(mask):
    assert lengths(decoder(mask), profiles=["b=1,new=1:8:64,past=0", "b=1,new=1,past=1:128:1024"]) == [
        [(1, 8, 64), (0, 0, 0), (1, 8, 64)],
        [(1, 1, 1), (1, 128, 1024), (2, 129, 1025)],
    ]


def test_samples_may_show_that_one_more_means_just_that():
    samples = [step(3, 2, mask=3), step(4, 6, mask=7)]
    assert lengths(decoder("past + 1"), samples, profiles=["past=1:2:9"]) == [[(3, 3, 4), (1, 2, 9), (2, 3, 10)]]


@pytest.mark.parametrize(("axis", "size"), [("2*past - new", 13), ("(past + 1)//2", 4), ("past / (new - 3)", 0)])
def test_other_arithmetic(axis, size):
    assert lengths(decoder(axis), profiles=["b=1,new=3,past=8"])[0][2] == (size,) * 3


@pytest.mark.parametrize("axis", ["total-length", "f(past)", "past ** 9", "a b"])
def test_any_other_name_is_an_axis_of_its_own(axis):
    assert lengths(decoder(axis), profiles=[f"b=1,new=3,past=8,{axis}=7"])[0][2] == (7, 7, 7)


@pytest.mark.parametrize("mask", ["past + new", "past + 1", "total", None])
def test_prompts_and_steps_get_a_profile_each(mask):
    assert lengths(decoder(mask), GENERATION) == [
        [(5, 5, 9), (0, 0, 0), (5, 5, 9)],
        [(1, 1, 1), (5, 6, 9), (6, 7, 10)],
    ]


@pytest.mark.parametrize("mask", ["past + new", "past + 1", "total", None])
def test_samples_fill_in_the_axes_that_a_profile_leaves_out(mask):
    assert lengths(decoder(mask), GENERATION, profiles=["past=0:128:1024"]) == [
        [(1, 1, 9), (0, 128, 1024), (1, 129, 1033)]
    ]
    prompt, later = lengths(decoder(mask), GENERATION, profiles=["past=0", "past=1:8:99"])
    assert (prompt[0], later[0]) == ((5, 5, 9), (1, 1, 1))


def test_a_stream_that_starts_empty_is_one_profile_and_is_not_tuned_for_its_start():
    assert lengths(decoder(), [step(1, past) for past in range(4)]) == [[(1, 1, 1), (0, 1, 3), (1, 2, 4)]]


def test_the_warning_gives_the_flags_that_build_the_same():
    sampled = resolve_profiles(decoder(), ShapeRequest(), GENERATION)
    [remark] = sampled.remarks
    words = shlex.split(remark[remark.index("--profile") :])
    assert resolve_profiles(decoder(), ShapeRequest.parse(profiles=words[1::2]), ()) == (sampled.profiles, [], [])


@pytest.mark.parametrize(
    "flags",
    [
        {"shapes": "b=2, new=1:4:8,past=0:3:6"},
        {"shapes": "past=0:3:6", "profiles": ["b=2,new=1:4:8"]},
        {"min_shapes": "new=1,past=0", "opt_shapes": "b=2,new=4,past=3", "max_shapes": "new=8,past=6"},
        {"min_shapes": "input_ids:2x1", "shapes": "input_ids:2x4,past=0:3:6", "max_shapes": "input_ids:2x8"},
        {"shapes": "input_ids:2x7,cache:2x7x4,mask:2x14", "profiles": ["new=1:4:8,past=0:3:6"]},
    ],
)
def test_axes_and_shapes_combine(flags):
    BuildTable(**flags)
    assert lengths(decoder(), **flags) == [[(1, 4, 8), (0, 3, 6), (1, 7, 14)]]


def test_only_the_decoders_own_part_of_a_merged_cache_may_be_empty():
    axes = {"states": "heard", "cache.own": "past", "cache.encoder": "heard"}
    inputs = [Port(name=name, dtype="float32", shape=[-1], axes=[axis]) for name, axis in axes.items()]
    request = ShapeRequest.parse(profiles=["past=0:4:9,heard=2:6:50"])
    [profile] = resolve_profiles([*inputs, Port(name="use_cache", dtype="bool", shape=[1])], request, ()).profiles
    assert [profile[name].min for name in axes] == [[2], [0], [2]]


def test_equal_profiles_are_one():
    request = ShapeRequest.parse(profiles=["b=1:2:4,past=0", "b=1:2:4,past=1:2:3"])
    assert len(resolve_profiles(decoder()[:1], request.for_inputs(decoder()[:1]), ()).profiles) == 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"profiles": ["pats=1"]}, "axis 'pats'.* Did you mean 'past'"),
        ({"profiles": ["b=1,new=2"]}, "none for 'cache' .*, 'mask' .* --profile past=1:8:64 "),
        ({"shapes": "past=4:2:1"}, "do not shrink"),
        ({"shapes": "past=1:2"}, "'past=1'|'past=1:2'"),
        ({"min_shapes": "past=4", "max_shapes": "past=2"}, "'past' must not shrink"),
    ],
)
def test_mistakes(flags, message):
    with pytest.raises(InputError, match=message):
        lengths(decoder(), **flags)
