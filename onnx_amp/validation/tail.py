"""Runs the FP32 graph from its selectors on, to learn by trial what rounding may do to its outputs.

What a tie is cannot be read off a label or a list of boxes. So the scores are moved by a few times the drift
budget, and the tail is run again: whatever it then gives is an answer that a correct conversion may give too.
"""

import math
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnx_amp.analysis.selection import PICKING_OPS, Selection
from onnx_amp.errors import InputError
from onnx_amp.graph.ops import op_of
from onnx_amp.graph.types import forget_inferred_types
from onnx_amp.graph.walk import name_of
from onnx_amp.metrics.distance import find_mask_values
from onnx_amp.metrics.parts import quietest_part
from onnx_amp.rewrite.editor import Editor, Writer
from onnx_amp.runtimes.cpu import CpuRunner
from onnx_amp.runtimes.runner import Arrays

_SCORE_NOISE, _PLACE_NOISE = 3.0, 1.0  # times the drift budget
_TRIALS, _TRIALS_WITH_LAYERS = 64, 8
# This many trials move each score by its full reach, which finds most ties. The rest find ties among several rivals.
_AT_FULL_REACH = 8
# However alike probabilities are, 16 bits round them, so each has a scale of at least this share of itself.
_SATURATED = 0.02
# An element's scale is at most its own size, or this many times the mean size of the quietest part.
_QUIET = 4.0
# This many random numbers are used over and over. It is a prime, so that no axis keeps step with them.
_POOL = 65537
_LOOKED_AT = 4099  # elements, from which a median is taken
_FIXED_PICKING_AXES = {"NonMaxSuppression": 0, "NonZero": 1}
_ROTATION = (1, 3), (0, 1), (3, 2**62)  # the slices of the picks, in their new order


class Tail(ExitStack):
    """A context manager that reruns a graph's tail. The tail is loaded only if the two models disagree."""

    def __init__(self, model: ir.Model, selection: Selection) -> None:
        """Extracts the tail, and makes its inputs outputs of `model`, so that the reference's outputs hold them."""
        super().__init__()
        self.selection = selection
        graph = ir.convenience.extract(model.graph, selection.inputs, list(selection.outputs))
        for value in *graph.inputs, *graph.outputs:
            value.shape = None
        self._model = ir.Model(graph, ir_version=model.ir_version)
        values = ir.convenience.create_value_mapping(model.graph, include_subgraphs=False)
        editor = Editor(model)
        copies = [editor.derive("Identity", [values[name]], "tail", _dtype(values[name])) for name in selection.inputs]
        model.graph.outputs.extend(copies)
        self.witnesses = dict(zip(selection.inputs, map(name_of, copies), strict=True))
        """For each of the tail's inputs, the added output that holds it."""
        self._runners: dict[bool, CpuRunner] = {}

    def trials(self, reference: Arrays, drift: float) -> Iterator[Arrays]:
        """Yields the outputs under new noise each time. The same `reference` outputs give the same trials."""
        feeds, selection = self._feeds(reference), self.selection
        reach = {
            name: _SCORE_NOISE * drift * _rounding_scale(feeds[name], axis) for name, axis in selection.scores.items()
        }
        reach |= {name: _PLACE_NOISE * drift * _rounding_scale(feeds[name], None) for name in sorted(selection.places)}
        random = np.random.default_rng(0)
        for trial in range(0, _TRIALS_WITH_LAYERS if selection.has_layers else _TRIALS, 2):
            noise = {name: size * _noise(size.shape, random, trial < _AT_FULL_REACH) for name, size in reach.items()}
            for sign in np.add, np.subtract:
                with suppress(InputError):  # The model may not cope with another number of rows.
                    moved = {name: np.asarray(sign(feeds[name], each)) for name, each in noise.items()}
                    yield self._runner(rotated=False).infer(feeds | moved)

    def rotated(self, reference: Arrays) -> Arrays:
        """Returns the outputs when every picker gives its first three picks in another order."""
        try:
            return self._runner(rotated=True).infer(self._feeds(reference))
        except InputError:
            return {}

    def _feeds(self, reference: Arrays) -> Arrays:
        return {name: reference[witness] for name, witness in self.witnesses.items()}

    def _runner(self, *, rotated: bool) -> CpuRunner:
        if rotated not in self._runners:
            model = self._model.clone()
            if rotated:
                _rotate_picks(model)
            forget_inferred_types(model)
            self._runners[rotated] = self.enter_context(CpuRunner(model, label="the model's tail"))
            self.callback(self._runners.pop, rotated)  # The tail may be entered again, for another candidate.
        return self._runners[rotated]


def _dtype(value: ir.Value) -> ir.DataType:
    assert value.dtype is not None
    return value.dtype


def _rounding_scale(tensor: NDArray[Any], axis: int | None) -> NDArray[np.float32]:
    """Returns what each element's rounding is a share of: its distance from the usual value, or the usual distance.

    An offset that all the scores share does not count, since a choice must survive it.
    """
    looked_at = slice(None, None, max(1, tensor.size // _LOOKED_AT) | 1)
    seen = tensor.reshape(-1)[looked_at]
    real = np.isfinite(seen) & ~find_mask_values(seen)
    if not real.any():
        return np.zeros(tensor.shape, np.float32)
    with np.errstate(invalid="ignore", over="ignore"):
        distance = np.abs(tensor - np.median(seen[real]))
        if axis is not None:
            distance = np.fmin(distance, np.abs(tensor - tensor.mean(axis, keepdims=True)))
    least = np.median(distance.reshape(-1)[looked_at][real])
    if np.abs(seen[real]).max() <= 1:
        least = np.maximum(least, _SATURATED * np.abs(tensor))
    sizes = np.abs(np.where(np.isfinite(tensor), tensor, 0))
    scale = np.minimum(np.maximum(distance, least), np.maximum(sizes, _QUIET * quietest_part(sizes)))
    return np.asarray(np.where(np.isfinite(tensor), scale, 0), np.float32)


def _noise(shape: tuple[int, ...], random: np.random.Generator, at_full_reach: bool) -> NDArray[np.float32]:
    pool = random.uniform(-1, 1, min(math.prod(shape), _POOL)).astype(np.float32)
    return np.resize(np.sign(pool) if at_full_reach else pool, shape)


def _rotate_picks(model: ir.Model) -> None:
    """Makes each picking operator give its first pick after its second and third."""
    editor = Editor(model)
    for node in (node for node in editor.nodes if op_of(node) in PICKING_OPS):
        write, op = Writer(editor, node, is_after=True), op_of(node)
        axis = _FIXED_PICKING_AXES.get(op, node.attributes.get_int("axis", -1 if op == "TopK" else 0))
        for picks in filter(name_of, node.outputs):
            readers, dtype = picks.uses(), _dtype(picks)
            if model.opset_imports[""] < 10:
                parts = [write("Slice", picks, dtype=dtype, starts=[a], ends=[b], axes=[axis]) for a, b in _ROTATION]
            else:
                parts = [write("Slice", picks, *np.array([[a], [b], [axis]]), dtype=dtype) for a, b in _ROTATION]
            editor.interpose(picks, write("Concat", *parts, dtype=dtype, axis=axis), readers, "picked")
