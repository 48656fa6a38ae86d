"""Rounds layers' weights in blocks, so as to spoil least what each layer computes on the samples.

One run writes the vectors that the layers read to disk. After that, only one layer is in memory at a time.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnx_amp import progress
from onnx_amp.formats.plan import Plan
from onnx_amp.graph.eight_bit import Layer
from onnx_amp.graph.walk import name_of
from onnx_amp.planning.rounding import InputMoments, Matrix, rounded_in_blocks
from onnx_amp.rewrite.pack import Codes
from onnx_amp.runtimes.arrays import BFLOAT16
from onnx_amp.samples.stored import Spool
from onnx_amp.text import qualified
from onnx_amp.tuning.calibration import measure_activations
from onnx_amp.validation.reference import ReferenceOutputs

_MOST_ROWS = 8192  # The samples share these rows equally. Each step of a generator takes a sample's share.
_ROWS_AT_ONCE = 1024


class SpooledVectors:
    """Keeps the vectors that a layer reads, on disk."""

    def __init__(self, spool: Spool, most_of_a_run: int, inputs: int) -> None:
        """Keeps at most `most_of_a_run` random vectors from each run. Each vector has `inputs` elements."""
        self._spool, self._most, self._inputs = spool, most_of_a_run, inputs
        self._parts: list[Any] = []
        self.rows = 0

    def add(self, activation: NDArray[Any], axis: int) -> None:
        rows = np.moveaxis(activation, axis, -1).reshape(-1, self._inputs)
        if len(rows) > self._most:
            rows = rows[np.sort(np.random.default_rng(self.rows).choice(len(rows), self._most, replace=False))]
        rows = rows[np.isfinite(rows).all(1)]
        self._parts.append(self._spool.keep(rows.astype(BFLOAT16)))
        self.rows += len(rows)

    def batches(self) -> Iterator[Matrix]:
        waiting: list[NDArray[Any]] = []
        for part in self._parts:
            waiting.append(part[...])
            if sum(map(len, waiting)) >= _ROWS_AT_ONCE or part is self._parts[-1]:
                yield np.concatenate(waiting).astype(np.float32)
                waiting = []


def round_in_blocks(
    reference: ReferenceOutputs[Any],
    layers: Mapping[str, Sequence[Layer]],
    leaders: Mapping[str, str],
    samples: Sequence[int],
    plan: Plan,
) -> dict[str, Codes]:
    """Returns the rounded weights of each layer, by its qualified name.

    `layers` lists the layers of each graph. Layers with the same leader hold the same weights, which are rounded once
    for them all.
    """
    assert plan.scheme is not None
    spool, groups = Spool(), dict[object, dict[str, tuple[Layer, SpooledVectors]]]()
    vectors = measure_activations(
        reference, layers, samples, partial(SpooledVectors, spool, max(_MOST_ROWS // len(samples), 1))
    )
    for graph, own in layers.items():
        for layer in own:
            name = qualified(graph, name_of(layer.node))
            group = groups.setdefault((leaders[name], plan.nodes[name].weight_shift), {})
            group[name] = layer, vectors[graph][layer.reads]

    @lru_cache(1)  # The layers that read one tensor are mostly neighbours.
    def moments_of(read: tuple[SpooledVectors, ...], inputs: int) -> InputMoments:
        return InputMoments((batch for each in read for batch in each.batches()), inputs)

    found, rounded = dict[str, Codes](), Spool()
    for group in progress.track(list(groups.values()), f"Rounding the weights to {plan.scheme.bits} bits"):
        name, (layer, _) = next(iter(group.items()))
        moments = moments_of(tuple(dict.fromkeys(each for _, each in group.values())), layer.inputs)
        weights = layer.equalised([-plan.nodes[name].weight_shift])[..., 0]
        steps, scales = rounded_in_blocks(weights, moments, plan.scheme)
        found |= dict.fromkeys(group, Codes(partial(_recalled, rounded.keep(steps)), scales))
    return found


def _recalled(stored: Any) -> NDArray[Any]:
    return np.asarray(stored[...])
