"""Runs a model with every tensor as an output, and measures each against what the analysis says of it."""

import math
from collections import defaultdict

import numpy as np
import onnx_ir as ir

from onnx_amp.analysis.assumptions import InputAssumptions, ranges_of_inputs
from onnx_amp.analysis.dataflow import Dataflow
from onnx_amp.analysis.proof import Prover
from onnx_amp.graph.dtypes import is_float, tensor_dtype
from onnx_amp.graph.prepare import prepare
from onnx_amp.graph.walk import all_nodes
from onnx_amp.rewrite.apply import apply_plan
from onnx_amp.rewrite.emulation import add_rounding
from onnx_amp.runtimes.cpu import CpuRunner


class Watched:
    """The bounds of `model` under `plan`, beside a run of it with that plan's rounding."""

    def __init__(self, model, plan=None, ranges=(), runnable=None):
        """`runnable` is run in place of a model whose declarations would mislead ONNX Runtime."""
        prepared = prepare(model).model
        self.flow = Dataflow(prepared)
        self.prover = Prover(self.flow, plan, InputAssumptions(ranges_of_inputs([prepared.graph], ranges)))
        self.values = {v.name: v for node in prepared.graph for v in node.outputs if v.name and tensor_dtype(v)}
        for value in prepared.graph.outputs if plan and plan.io == "low" else ():
            self.values.pop(value.name)  # that name goes to a copy which is narrowed once more
        probed = prepared.clone() if runnable is None else prepare(runnable).model
        if plan:
            apply_plan(probed, plan)
        add_rounding(probed)
        made = [value for node in probed.graph for value in node.outputs if value.name in self.values]
        probed.graph.outputs.extend(value for value in made if not value.is_graph_output())
        if runnable is not None:
            for value in (value for node in all_nodes(probed.graph) for value in node.outputs):
                value.shape = None
        self.runner = CpuRunner(probed)

    def __enter__(self):
        self.runner.__enter__()
        return self

    def __exit__(self, *error):
        return self.runner.__exit__(*error)

    def run(self, feeds):
        return {name: array for name, array in self.runner.infer(feeds).items() if name in self.values}

    def reach(self, name, array):
        """How far the tensor goes: 0 is the middle of its bound, and 1 the edge. NaN goes nowhere."""
        bound, dtype = self.prover.bounds.of(self.values[name]), self.values[name].dtype
        if not array.size or not (is_float(self.values[name]) or dtype.is_integer() or dtype is ir.DataType.DOUBLE):
            return 0.0
        array = array.astype(np.float64)
        assert np.broadcast_shapes(array.shape, bound.low.shape) == array.shape, name
        if (array < bound.low).any() or (array > bound.high).any():
            return math.inf
        with np.errstate(all="ignore"):
            shares = [np.abs(2 * array - bound.low - bound.high) / (bound.high - bound.low)]
            shares += [_in_ball(array, bound.ball)] if bound.ball else []
            shares += [np.abs(array[np.isfinite(array)]) / bound.finite.peak] if bound.finite else []
        return max(float(np.max(share[~np.isnan(share)], initial=0)) for share in shares)

    def escapes(self, results):
        """Up to the first infinity: the bounds hold only as long as nothing has overflowed."""
        escaped = []
        for name, value in self.values.items():
            if name in results:
                array = results[name]
                if array.dtype.kind == "f" and not np.isfinite(array).all() and not self.prover.bounds.of(value).finite:
                    break
                escaped += [name] if self.reach(name, array) > 1 + 1e-9 else []
        return escaped

    def wrong_shapes(self, results):
        sizes, wrong = defaultdict(set), []
        for name, array in results.items():
            shape = self.flow.shapes.certain(self.values[name])
            if shape is not None and len(shape) != array.ndim:
                wrong.append(name)
            for said, real in zip(shape or (), array.shape, strict=False):
                sizes[said].add(real)
                wrong += [name] if len(sizes[said]) > 1 or (isinstance(said, int) and said != real) else []
        return wrong


def _in_ball(array, ball):
    beyond = np.maximum(np.maximum(ball.offset.low - array, array - ball.offset.high), 0)
    rows = np.moveaxis(np.where(beyond > 0, beyond / ball.gain, 0), ball.axis, -1)
    if ball.head:
        rows = np.concatenate([rows, np.zeros((*rows.shape[:-1], -rows.shape[-1] % ball.head))], -1)
        rows = rows.reshape(-1, ball.head)
    return np.asarray(np.linalg.norm(rows, ball.order, axis=-1))
