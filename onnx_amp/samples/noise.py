"""Random inputs, for when the user has no others."""

import re
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnx_amp.errors import InputError
from onnx_amp.graph.interface import TensorSpec
from onnx_amp.samples.feeds import required_inputs
from onnx_amp.samples.sample import Sample, Samples

_COUNT, _BATCH, _LENGTH, _IMAGE_SIDE = 4, 2, 32, 224
_SMALLEST_VOCABULARY = 100
_TOKEN_INPUT = re.compile(r"input_?ids|tokens|token_?ids", re.IGNORECASE)


def random_samples(inputs: Sequence[TensorSpec], limit: int | None) -> Samples:
    needed = required_inputs(inputs)
    for spec in needed:
        if spec.shape is None or spec.dtype is None or spec.dtype.kind in "OSU" or not spec.is_tensor:
            raise InputError(
                f"Cannot make random values for '{spec.name}': only a numeric tensor with a declared shape "
                "can have them. Pass real samples."
            )
    shapes = _guess_shapes(needed)
    return Samples(
        [partial(_random_sample, shapes, seed) for seed in range(limit or _COUNT)], "random inputs", weak=True
    )


def _guess_shapes(inputs: Sequence[TensorSpec]) -> dict[TensorSpec, list[int]]:
    """Returns a likely shape for each input. Dynamic axes that share a name get one size."""
    named: dict[str, int] = {}
    # An input that is fixed at a batch of one decides for those that are free.
    batch = 1 if any(spec.shape and len(spec.shape) > 1 and spec.shape[0] == 1 for spec in inputs) else _BATCH
    shapes = {}
    for spec in inputs:
        dims = spec.shape or ()
        is_image = len(dims) == 4 and (dims[1] in (1, 3) or dims[3] in (1, 3) or not isinstance(dims[1], int))
        if not is_image:
            guesses = [batch, *[_LENGTH] * len(dims)]
        elif dims[3] in (1, 3):
            guesses = [batch, _IMAGE_SIDE, _IMAGE_SIDE, 3]
        else:
            guesses = [batch, 3, _IMAGE_SIDE, _IMAGE_SIDE]
        sizes = [
            named.setdefault(dim, guess) if isinstance(dim, str) else dim
            for dim, guess in zip(dims, guesses, strict=False)
        ]
        shapes[spec] = [guess if size is None else size for size, guess in zip(sizes, guesses, strict=False)]
    return shapes


def _random_sample(shapes: dict[TensorSpec, list[int]], seed: int) -> Sample:
    random = np.random.default_rng(seed)
    feeds = {spec.name: _random_values(spec, shape, random).astype(spec.dtype) for spec, shape in shapes.items()}
    return Sample(f"random {seed}", feeds)


def _random_values(spec: TensorSpec, shape: list[int], random: np.random.Generator) -> NDArray[Any]:
    if "mask" in spec.name.casefold():
        return np.ones(shape)
    if spec.dtype is not None and spec.dtype.kind not in "iub":
        return random.standard_normal(shape)
    # Other integers may index a table of two rows, as token types do.
    bound = _SMALLEST_VOCABULARY if _TOKEN_INPUT.search(spec.name) else 2
    return np.asarray(random.integers(256 if spec.dtype == np.uint8 else bound, size=shape))
