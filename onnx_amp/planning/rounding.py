"""Rounds a layer's weights in blocks, so that its results change as little as they can.

For a change D of the weights, the squared error of the results is D H D', where H holds the second moments of what
the layer reads. Two steps lessen that. Each block takes the scale with the least error, weighted by H's diagonal. Then
the weights are rounded an input at a time, and those still to come make up for each error (GPTQ).
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnx_amp.formats.scheme import Scheme

Matrix = NDArray[np.float32]

_CLIPPINGS = np.linspace(1.05, 0.65, 9, dtype=np.float32)  # of the scale that just holds a block
_LEAST_DAMPING, _DAMPING_BY_ROWS = 0.01, 0.5
_INPUTS_AT_ONCE, _ELEMENTS_AT_ONCE, _ELEMENTS_IN_CACHE = 32, 1 << 22, 1 << 16


class InputMoments:
    """Holds what rounding needs of the vectors that a layer reads. Layers that read the same ones share it."""

    def __init__(self, batches: Iterable[Matrix], inputs: int) -> None:
        moments, rows = np.zeros((inputs, inputs), np.float64), 0
        for batch in batches:
            moments += batch.T @ batch
            rows += len(batch)
        squares = np.diag(moments) / (np.median(np.diag(moments)) or 1.0)
        moments /= np.median(np.diag(moments)) or 1.0
        self.loudness: Matrix = (squares + _LEAST_DAMPING).astype(np.float32)
        # The fewer rows there are for each input, the more of what they have in common is chance.
        moments[np.diag_indices(inputs)] += _LEAST_DAMPING * squares.mean() + _DAMPING_BY_ROWS * inputs / max(rows, 1)
        self.order = np.argsort(-squares, kind="stable")
        """The loudest input is rounded first, while most others can still make up for it."""
        last_first = self.order[::-1]
        factor = np.linalg.cholesky(moments[np.ix_(last_first, last_first)])[::-1, ::-1]
        self.feedback: Matrix = np.ascontiguousarray((factor / np.diag(factor)).T, np.float32)
        """Row i says how much of each earlier input's error the i-th makes up for."""


def rounded_in_blocks(weights: Matrix, moments: InputMoments, scheme: Scheme) -> tuple[NDArray[np.int8], NDArray[Any]]:
    """Takes weights as [outputs, inputs]. Returns their steps, and FP16 scales as [outputs, blocks]."""
    count = max(_ELEMENTS_AT_ONCE // weights.shape[1], 1)
    steps, scales = [], []
    for part in (weights[start : start + count] for start in range(0, len(weights), count)):
        scales.append(_best_scales(part, moments.loudness, scheme))
        steps.append(_with_feedback(part, scales[-1], moments, scheme))
    return np.concatenate(steps), np.concatenate(scales)


def _nearest(exact: Matrix, scheme: Scheme) -> Matrix:
    return np.rint(exact).clip(scheme.lowest, scheme.largest)


def _best_scales(weights: Matrix, loudness: Matrix, scheme: Scheme) -> NDArray[Any]:
    size, found = scheme.block_for(weights.shape[1]), []
    count = max(_ELEMENTS_IN_CACHE // weights.shape[1], 1)
    for start in range(0, len(weights), count):
        blocks = weights[start : start + count].reshape(-1, weights.shape[1] // size, size)
        peaks = np.maximum(blocks.max(2), blocks.min(2) * scheme.largest / scheme.lowest)
        scales = scheme.scale_for(_CLIPPINGS[:, None, None] * peaks)
        errors = np.empty(scales.shape, np.float32)
        for index, each in enumerate(scales.astype(np.float32)):
            exact = blocks / each[..., None]
            exact -= _nearest(exact, scheme)
            errors[index] = np.einsum("obi,bi->ob", np.square(exact, out=exact), loudness.reshape(-1, size)) * each**2
        found.append(np.take_along_axis(scales, errors.argmin(0)[None], 0)[0])
    return np.concatenate(found)


def _with_feedback(weights: Matrix, scales: NDArray[Any], moments: InputMoments, scheme: Scheme) -> NDArray[np.int8]:
    order, feedback = moments.order, moments.feedback
    exact, by_block = weights.T[order], np.ascontiguousarray(scales.T, np.float32)
    blocks = order // (len(order) // len(by_block))
    steps, errors = np.empty(exact.shape, np.int8), np.empty_like(exact)
    for start in range(0, len(order), _INPUTS_AT_ONCE):
        stop = start + _INPUTS_AT_ONCE
        wanted = exact[start:stop] + feedback[start:stop, :start] @ errors[:start]
        for index, row in enumerate(wanted, start):
            scale = by_block[blocks[index]]
            # BLAS would wake its threads for each of these small products, which takes longer than they do.
            row += np.einsum("i,io->o", feedback[index, start:index], errors[start:index])
            nearest = _nearest(row / scale, scheme)
            steps[order[index]], errors[index] = nearest, exact[index] - nearest * scale
    return steps.T
