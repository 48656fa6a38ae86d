"""How much a pass shows: what the samples held, and what they left untried."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from onnx_amp.graph.interface import TensorSpec, is_batched
from onnx_amp.runtimes.runner import Arrays
from onnx_amp.samples.sample import Sample
from onnx_amp.samples.stress import peaks_by_row
from onnx_amp.samples.variety import Variety
from onnx_amp.text import counted, some

FEWEST_ITEMS = 8  # The evidence is thin with fewer items than this.


class SampleSize(NamedTuple):
    """The two sizes of a sample that strain an accumulator: how long its sums are, and how large."""

    elements: int
    """The number of elements in its inputs."""
    peak: float
    """The largest magnitude in the FP32 model's outputs."""


class Evidence:
    """Counts the samples' items, and notes their sizes and whether they vary."""

    def __init__(self, inputs: Sequence[TensorSpec]) -> None:
        self._inputs = inputs
        self.variety = Variety()
        self.items: list[int] = []
        """How many separate inputs each sample holds, without those that the FP32 model has no answer for."""
        self.sizes: list[SampleSize] = []
        self._unanswered = 0

    def observe(self, sample: Sample, outputs: Arrays) -> None:
        """Takes note of a sample, and of the FP32 model's `outputs` on it."""
        self.variety.add(sample.feeds)
        self.variety.add({f"output {name}": output for name, output in outputs.items()})
        count = count_items(sample, self._inputs)
        peak = peaks_by_row(outputs, count + sample.padding)[:count]
        unanswered = int(np.isnan(peak).sum())
        self._unanswered += unanswered
        self.items.append(count - unanswered)
        elements = sum(feed.size for feed in sample.feeds.values() if isinstance(feed, np.ndarray))
        self.sizes.append(SampleSize(elements, float(np.nan_to_num(peak, posinf=0).max(initial=0))))

    def warnings(self, idle_branches: Sequence[str]) -> Iterator[str]:
        if self._unanswered:
            yield f"The FP32 model gives only NaN for {counted(self._unanswered, 'sample')}, which do not count."
        if sum(self.items) < FEWEST_ITEMS:
            given = counted(sum(self.items), "sample")
            yield f"The evidence is thin: {given}. Give {FEWEST_ITEMS} or more from real traffic."
        elif not self.variety.is_varied:
            yield "The evidence is thin: the samples are all much the same input, so no variation was checked."
        yield from idle_branch_warnings(idle_branches)


def count_items(sample: Sample, inputs: Sequence[TensorSpec]) -> int:
    """Returns how many separate inputs the sample holds."""
    feeds = (sample.feeds.get(spec.name) for spec in inputs if may_hold_items(spec))
    return len(sample.items) or next((len(feed) for feed in feeds if isinstance(feed, np.ndarray)), 1)


def idle_branch_warnings(idle_branches: Sequence[str]) -> Iterator[str]:
    if idle_branches:
        yield f"No sample ran {some(idle_branches)}, so nothing was measured there."


def may_hold_items(spec: TensorSpec) -> bool:
    """Returns whether the input's first axis may be a batch."""
    if not spec.is_tensor or spec.shape is None or len(spec.shape) < 2:
        return False
    return is_batched(spec) or isinstance(spec.shape[0], int)


def narrowed_input_warnings(reference: Sequence[TensorSpec], candidate: Sequence[TensorSpec]) -> Iterator[str]:
    """Warns of each input that accepts less in the candidate, which samples that fit both models cannot show."""
    taken = {spec.name: spec for spec in candidate}
    for spec in reference:
        other = taken.get(spec.name)
        if other is not None and (_has_fewer_shapes(spec, other) or _has_fewer_integers(spec, other)):
            yield f"The candidate accepts fewer shapes or values than the reference: {other}, against {spec}."


def _has_fewer_shapes(reference: TensorSpec, candidate: TensorSpec) -> bool:
    if reference.shape is None or candidate.shape is None:
        return reference.shape is None and candidate.shape is not None
    return any(
        isinstance(size, int) and size != own for own, size in zip(reference.shape, candidate.shape, strict=False)
    )


def _has_fewer_integers(reference: TensorSpec, candidate: TensorSpec) -> bool:
    if reference.dtype is None or candidate.dtype is None:
        return False
    return candidate.dtype.kind in "iub" and not np.can_cast(reference.dtype, candidate.dtype)
