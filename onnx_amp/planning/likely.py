"""The size that constants and weights are likely to give a tensor, if activations are near 1.

A bound is the worst case, and there is none after an input of unknown size. This is the usual case. It helps the
planner where there is neither a bound nor a sample, and is never part of a proof.

Where the samples ran a node, they show its sizes, and no guess overrules them. The exception is a mask or a fill that
they never set to work. A node that no sample ran is guessed at as if there were no samples at all.
"""

import math
from typing import NamedTuple

import onnx_ir as ir

from onnx_amp.analysis.dataflow import Dataflow, reach
from onnx_amp.graph.constants import constant_of, median_magnitude
from onnx_amp.graph.ops import LINEAR_OPS, MAC_OPS, RESHAPE_OPS, op_of, ops
from onnx_amp.graph.products import Product
from onnx_amp.graph.ranges import Ranges
from onnx_amp.graph.walk import name_of, present_inputs, subgraphs
from onnx_amp.planning.lists import BOUNDED, NORMS
from onnx_amp.planning.patterns.norms import normalisations
from onnx_amp.planning.patterns.sums import terms_summed

_DROPS_NEGATIVES = ops("Elu Exp Gelu GlobalMaxPool MaxPool ReduceLogSumExp ReduceMax Relu Softplus")
_KEEPS_THE_SIZE = _DROPS_NEGATIVES | RESHAPE_OPS | ops("Add Sub")
_FILLING = ops("Clip Concat Max Min Pad ScatterElements ScatterND Where")  # They may pass a constant on.
_CREST = 4.0  # of a measured peak over the likely size
_ORDINARY_FACTOR = 8.0  # up to this, factors are many and mostly cancel, so they are not multiplied up
_CERTAIN_FACTOR = 4096.0
_WIDEST_GUESS = 2.0**20  # a product can be rescaled for both this and 1
_NORMAL_RMS_OVER_MEDIAN = 1.48
_FAINT = 2.0**-17  # down to here, FP16 still has two digits
_EXTREME = 1e60


class Likely(NamedTuple):
    low: float
    high: float
    least: float
    """The size that it may have instead: where no mask is set, say, or if the weights cancel."""

    @property
    def peak(self) -> float:
        return max(-self.low, self.high)

    def times(self, other: "Likely") -> "Likely":
        corners = [a * b for a in (self.low, self.high) for b in (other.low, other.high) if a and b] or [0.0]
        return Likely(min(corners), max(corners), self.least * other.least)


ORDINARY = Likely(-1.0, 1.0, 1.0)


def likely_sizes(flow: Dataflow, ranges: Ranges | None) -> dict[ir.Value, Likely]:
    """Returns the sizes that are not ordinary, and that the samples have not shown already."""
    return _Sizes(flow, ranges or Ranges()).found


class _Sizes:
    def __init__(self, flow: Dataflow, ranges: Ranges) -> None:
        self._flow, self._ranges = flow, ranges
        self.found: dict[ir.Value, Likely] = {}
        written_out = [node for node, _ in normalisations(flow)]
        self._quotients = {n for n in written_out if flow.op[n] in ("Div", "Mul") and len(set(flow.variables(n))) == 2}
        # Only a norm ahead lets training grow a map without limit. Elsewhere a large gain undoes a small one.
        norms = [*flow.of_type(NORMS - {"BatchNormalization"}), *self._quotients]
        self._before_a_norm = {node for node in reach(norms, flow.producers) if not ranges.covers(node)}
        self._measured: set[ir.Value] = set()
        """These sizes in `found` come from the samples, and are no guess."""
        for node in flow.nodes:
            if ranges.tensors and not ranges.covers(node):
                self._take_measured_operands(node)
            for value in filter(flow.origins.__contains__, flow.inputs[node]) if flow.origins else ():
                self._record(value, self._of(flow.origins[value][0]))
            if flow.op[node] in ("If", "Loop", "Scan"):
                for body in subgraphs(node):
                    for value, returned in zip(reversed(node.outputs), reversed(body.outputs), strict=False):
                        self._record(value, _hull([self._of(returned), self.found.get(value, self._of(returned))]))
            elif flow.op[node] not in BOUNDED and node not in self._quotients and self._needs_a_guess(node):
                result = self._result(node)
                for value in flow.outputs[node]:
                    self._record(value, result)

    def _take_measured_operands(self, node: ir.Node) -> None:
        """Records the large measured tensors that a node would read, although no sample ran it."""
        operands = (self._flow.origins.get(value, [value])[0] for value in self._flow.variables(node))
        for value in (each for each in operands if self._ranges.has(each) and each not in self.found):
            if (peak := self._ranges.peak(value) / _CREST) > _ORDINARY_FACTOR:
                self.found[value] = Likely(-peak, peak, 1.0)
                self._measured.add(value)

    def _needs_a_guess(self, node: ir.Node) -> bool:
        is_open = not self._ranges.covers(node) or self._flow.op[node] in _FILLING
        return (is_open or any(map(self._may_do_more, self._flow.variables(node)))) and not self._stays_ordinary(node)

    def _may_do_more(self, value: ir.Value) -> bool:
        """Returns whether the value may hold a mask that the samples did not show, or may be a switch for one."""
        seen = self._ranges.tensors.get(name_of(value))
        is_guessed = value in self.found and value not in self._measured
        return is_guessed or value in self._flow.from_integers or seen is None or seen.low == seen.high

    def _stays_ordinary(self, node: ir.Node) -> bool:
        """Gives a short cut for most nodes, which read no floats, or add or rectify ordinary ones."""
        values, constants = self._flow.inputs[node], self._flow.constants
        return not values or (
            self._flow.op[node] in _KEEPS_THE_SIZE
            and values[0] not in constants
            and all(constants[v].peak <= _ORDINARY_FACTOR if v in constants else v not in self.found for v in values)
        )

    def _record(self, value: ir.Value, size: Likely) -> None:
        """Keeps a size that is not ordinary.

        A modest divisor usually makes something large ordinary, so only a faint size counts as small.
        """
        if self._ranges.has(value) and size.peak <= _CREST * self._ranges.peak(value):
            return  # The samples have shown as much.
        if (size.peak > _ORDINARY_FACTOR or 0 < size.peak < _FAINT) and value not in self._flow.constants:
            low, high, least = (math.copysign(min(max(abs(n), 1 / _EXTREME), _EXTREME), n) if n else n for n in size)
            self.found[value] = Likely(low, high, least)

    def _of(self, value: ir.Value) -> Likely:
        if (extent := self._flow.constants.get(value)) is None:
            return self.found.get(value, ORDINARY)
        # Gains and biases by channel, as a frozen BatchNorm has, are large only where the channel is small.
        is_by_channel = extent.low != extent.high and 1 < extent.peak < _CERTAIN_FACTOR
        scale = extent.peak if is_by_channel else 1.0
        return Likely(extent.low / scale, extent.high / scale, min(extent.rms, 1.0) if is_by_channel else extent.rms)

    def _result(self, node: ir.Node) -> Likely:
        flow = self._flow
        op, values = flow.op[node], flow.inputs[node]
        sizes = list(map(self._of, values))
        if op in MAC_OPS:
            return self._layer(node, sizes) if op in LINEAR_OPS and len(sizes) > 1 else ORDINARY
        if op in ("Div", "Mul") and len(sizes) == 2:
            return self._product(node, sizes[0], sizes[1] if op == "Mul" else _power(sizes[1], -1))
        if op in ("Reciprocal", "Sqrt"):
            return _power(sizes[0], 0.5 if op == "Sqrt" else -1)
        if op == "Clip":
            floor, ceiling = (flow.constants.get(value) if value else None for value in (*node.inputs, None, None)[1:3])
            return _clipped(sizes[0], floor.low if floor else -math.inf, ceiling.high if ceiling else math.inf)
        if op in ("Max", "Min"):
            pick = max if op == "Max" else min
            return Likely(pick(size.low for size in sizes), pick(size.high for size in sizes), _hull(sizes).least)
        if op in _DROPS_NEGATIVES or op == "ReduceMin":
            rest = max(sizes[0].least, -sizes[0].low if op == "ReduceMin" else sizes[0].high)
            return Likely(-rest, rest, sizes[0].least)
        if op == "Where" and _replaces_infinities(node) and values[-1] in flow.learned and values[0] in flow.constants:
            return sizes[-1]
        if op in ("Neg", "Sub"):
            sizes[-1] = sizes[-1].times(Likely(-1, -1, 1))
        if op == "Pad":
            fill = node.attributes.get_float("value", 0.0)
            sizes.append(Likely(fill, fill, 0.0))
        variable = [size.least for size, value in zip(sizes, values, strict=False) if value not in flow.constants]
        return _hull(sizes)._replace(least=max(variable, default=min(_hull(sizes).least, 1.0)))

    def _product(self, node: ir.Node, first: Likely, second: Likely) -> Likely:
        flow = self._flow
        if _is_ordinary(first.peak) and _is_ordinary(second.peak):
            return ORDINARY
        result = _beyond_ordinary(first).times(_beyond_ordinary(second))
        variables = flow.variables(node)
        if flow.learned.issuperset(variables) or not self.found.keys().isdisjoint(variables):
            return result
        # The constant may well be there to bring a raw input to an ordinary size.
        is_mask = min(first.low, second.low) < -_CERTAIN_FACTOR
        if result.peak < 1 or (self._ranges.covers(node) and not is_mask):
            return ORDINARY
        return Likely(result.low, 1.0, 1.0) if is_mask else result._replace(least=1.0)

    def _layer(self, node: ir.Node, sizes: list[Likely]) -> Likely:
        operands, (first, second, *bias) = self._flow.inputs[node][:2], sizes
        alpha = abs(Product(node).alpha)
        if not (weights := [value for value in operands if value in self._flow.constants]):
            result = first.times(second).times(Likely(-alpha, alpha, alpha))
        else:
            x = second if weights[-1] is operands[0] else first
            gain, is_certain = self._gain(node, weights[-1], alpha, x)
            peak, least = x.peak * gain, x.least * gain
            if gain > 1 and not is_certain:  # so it may as well stay the size that it was
                peak, least = max(x.peak, min(peak, x.least * _WIDEST_GUESS)), x.least
            result = Likely(-peak, peak, least)
        return _hull([result, *(size._replace(least=0.0) for size in bias)])

    def _gain(self, node: ir.Node, weights: ir.Value, alpha: float, x: Likely) -> tuple[float, bool]:
        """Returns what a layer multiplies sizes by, and whether that is beyond doubt."""
        flow = self._flow
        spread = alpha * math.sqrt(terms_summed(flow, node) or 1)
        gain = spread * flow.constants[weights].rms
        if _is_ordinary(gain):
            return 1.0, False
        if not 1 / _CERTAIN_FACTOR < gain < _CERTAIN_FACTOR and not flow.learned.isdisjoint(flow.inputs[node][:2]):
            return gain, True
        if gain < 1:
            return gain if x.peak > _ORDINARY_FACTOR else 1.0, False
        if node not in self._before_a_norm or (tensor := constant_of(weights)) is None:
            return 1.0, False
        # A folded BatchNorm leaves a few huge weights, on channels that are nearly dead.
        gain = min(gain, spread * _NORMAL_RMS_OVER_MEDIAN * median_magnitude(tensor))
        return gain if gain > _ORDINARY_FACTOR else 1.0, False


def _is_ordinary(factor: float) -> bool:
    return 1 / _ORDINARY_FACTOR <= factor <= _ORDINARY_FACTOR


def _beyond_ordinary(factor: Likely) -> Likely:
    """Returns the factor, or only its signs if it is of ordinary size."""
    return Likely(-float(factor.low < 0), float(factor.high > 0), 1.0) if _is_ordinary(factor.peak) else factor


def _hull(sizes: list[Likely]) -> Likely:
    return Likely(min(size.low for size in sizes), max(size.high for size in sizes), max(size.least for size in sizes))


def _power(size: Likely, exponent: float) -> Likely:
    if size.low * size.high > 0 and exponent < 0:  # a constant, every element of which counts
        return Likely(1 / size.high, 1 / size.low, 1 / size.peak)
    ends = [(abs(end) or 1.0) ** exponent for end in (size.least, size.peak)]
    return Likely(-max(ends), max(ends), min(ends))


def _clipped(size: Likely, floor: float, ceiling: float) -> Likely:
    low, high = (min(max(end, floor), ceiling) for end in (size.low, size.high))
    return Likely(low, high, min(size.least, max(-low, high)))


def _replaces_infinities(where: ir.Node) -> bool:
    """Finds nan_to_num, whose fill stands in for values that a healthy model does not have."""

    def operands(node: ir.Node) -> list[ir.Node]:
        inputs = present_inputs(node)[: {"Where": 1, "IsInf": 0}.get(op_of(node))]
        return [producer for value in inputs if (producer := value.producer())]

    tests = reach([where], operands, lambda node: op_of(node) in ("And", "Cast", "IsInf"))
    return any(op_of(node) == "IsInf" for node in tests)
