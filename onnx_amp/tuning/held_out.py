"""Splits the samples in two: those that set 8-bit scales, and other rows that judge them."""

from collections.abc import Sequence

from onnx_amp.errors import InputError
from onnx_amp.graph.interface import TensorSpec
from onnx_amp.samples import Sample, Samples
from onnx_amp.samples.repeats import batched_feeds, row_keys
from onnx_amp.text import counted
from onnx_amp.validation.evidence import THIN, may_hold_items


def refuse_noise(samples: Samples) -> None:
    if samples.weak:
        raise InputError(
            f"8-bit scales cannot come from {samples.description}: they would clip real inputs, and the verdict could "
            "not see that. Give --data a few dozen samples from real traffic."
        )


def split_for_scales(samples: Samples, inputs: Sequence[TensorSpec]) -> tuple[list[int], list[int]]:
    """Returns every other sample, and those of the rest that share no row with them."""
    keys = [_rows_of(sample, inputs) for sample in samples]
    seen = list(range(len(keys)))[::2]
    calibrating = set().union(*(keys[index] for index in seen))
    held_out = [index for index in range(len(keys))[1::2] if calibrating.isdisjoint(keys[index])]
    if (count := len(set().union(*keys))) < THIN:
        cause = f"there are only {counted(count, 'different sample')}, and {THIN} are the least"
    elif len(keys) == 1:
        cause = f"all {count:,} different samples are in one batch"
    elif 2 * len(set().union(*(keys[index] for index in held_out))) < THIN:
        cause = f"fewer than {THIN // 2} are left once the batches that set the scales, and their copies, are taken out"
    else:
        return seen, held_out
    raise InputError(
        f"8 bits must be judged on other samples than those that set their scales, and {cause}. "
        "Give a few dozen different ones from real traffic, in several batches."
    )


def _rows_of(sample: Sample, inputs: Sequence[TensorSpec]) -> set[str]:
    """A batch that the user made has no items, and its rows may still be copies of another batch's."""
    if sample.items:
        return set(row_keys(sample, batched_feeds(sample, inputs), len(sample.items)))
    named = [spec.name for spec in inputs if spec.name in sample.feeds and may_hold_items(spec)]
    rows = {len(sample.feeds[name]) for name in named}
    return set(row_keys(sample, named if len(rows) == 1 else [], max(rows, default=0)))
