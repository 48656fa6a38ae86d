"""Turns gradients into what each node adds to the squared drift. There is one scorer for each way of storing a node."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnx_amp.analysis.dataflow import reach
from onnx_amp.formats.plan import Quantisation
from onnx_amp.graph.eight_bit import Layer, layer_of
from onnx_amp.graph.ops import BROADCASTING_OPS, CAST_OPS, EXACT_OPS, MAC_OPS, MATRIX_OPS, op_of
from onnx_amp.graph.products import Product
from onnx_amp.graph.walk import name_of, present_inputs
from onnx_amp.metrics.distance import squares
from onnx_amp.planning.eight_bit import Quantiser
from onnx_amp.rewrite.equalise import Divisors
from onnx_amp.rewrite.low_sums import TERMS_A_STEP
from onnx_amp.tuning.backward import Backward, Gradients, Visit
from onnx_amp.tuning.gradients import RecordedCall, is_differentiable, summed_to
from onnx_amp.tuning.storage import Storage

Errors = dict[tuple[str, ...], float]
"""Parts of the squared drift, each keyed by the nodes that cause it.

A part is gone only once all of those have more bits.

The first node of a key is the one that a diagnosis names. A part whose key is empty is always there.
"""

_KEEPING_VALUES = EXACT_OPS | CAST_OPS | {"If"}
_AT_ONCE = 1 << 16  # This many elements stay in the CPU's cache between the steps of a computation.
_FP16_VARIANCE = 4.4e-8  # This is the mean squared relative error of rounding to FP16.


def mean_of(predictions: Sequence[Errors]) -> Errors:
    """Returns the mean of several predictions. An error that one of them lacks counts as 0 there."""
    mean: Errors = defaultdict(float)
    for errors in predictions:
        for nodes, error in errors.items():
            mean[nodes] += error / len(predictions)
    return dict(mean)


@dataclass
class Scorer(ABC):
    """Gathers errors from one backward pass over one graph."""

    errors: Errors = field(default_factory=lambda: defaultdict(float), init=False)

    @abstractmethod
    def add(self, visit: Visit, backward: Backward) -> None:
        """Adds the errors of the visited node."""


@dataclass
class RoundingScorer(Scorer):
    """Scores rounding to 16 bits.

    A tensor is rounded once, by the node that makes it or by any low node that gets its values.
    """

    storage: Storage

    def __post_init__(self) -> None:
        self._readers: defaultdict[ir.Value, dict[str, None]] = defaultdict(dict)
        """The low nodes that get each tensor's values, either directly or after nodes that only move them."""
        self._reads: defaultdict[ir.Value, list[tuple[tuple[str, ...], float]]] = defaultdict(list)
        """For each read of a tensor: the low nodes that get it, and the error of rounding it along that path."""

    def add(self, visit: Visit, backward: Backward) -> None:
        call, node = visit.call, visit.call.node
        later = {name: None for value in node.outputs for name in self._readers.pop(value, ())}
        later = later if call.op in _KEEPING_VALUES else {}
        for index, gradients in visit.of_results.items():
            self._score_result(visit, index, gradients, is_returned=node.outputs[index] in backward.of_outputs)

        def rounding(index: int) -> dict[str, None]:
            return ({name_of(node): None} if self.storage.rounds_input(node, index) else {}) | later

        for index, gradients in visit.of_inputs.items():
            value, readers = visit.values[index], rounding(index)
            assert value is not None
            self._readers[value] |= readers
            self._score_read(value, call.inputs[index], gradients, tuple(readers), self.storage.shift(node, index))
        constants = [i for i, value in enumerate(visit.values) if value and backward.is_constant(value) and rounding(i)]
        constants = [index for index in constants if is_differentiable(call.inputs[index])]
        if constants and 0 in visit.of_results and (visit.of_inputs or call.op not in _KEEPING_VALUES):
            rounded = {i: self.storage.rounded(call.inputs[i], self.storage.shift(node, i)) for i in constants}
            if not all(np.array_equal(each, call.inputs[index]) for index, each in rounded.items()):
                error = _error_of_weights(call, call.rerun(rounded), visit.of_results[0], constants[0])
                self.errors[tuple(rounding(constants[0]))] += error

    def _score_read(
        self, value: ir.Value, content: Any, gradients: Gradients, readers: tuple[str, ...], shift: int
    ) -> None:
        """Scores the rounding of one input of a node.

        A tensor that was only moved is scored where it was made instead.
        """
        producer = value.producer()
        is_made_low = producer is not None and self.storage.rounds_result(value)
        if isinstance(content, list) or self.storage.is_moved(value) or not (readers or is_made_low):
            return
        error = self._noise(content, gradients, self.storage.shift_of_result(value) or shift)
        if is_made_low:
            self._reads[value].append((readers, error))
        else:
            self.errors[readers] += error

    def _score_result(self, visit: Visit, index: int, gradients: Gradients, *, is_returned: bool) -> None:
        """Scores the rounding of one result of a node.

        The errors that one rounding causes along several reads may cancel, so they are scaled to add up to their joint
        error.
        """
        value, content = visit.call.node.outputs[index], visit.call.outputs[index]
        if isinstance(content, list) or self.storage.is_moved(value) or not self.storage.rounds_result(value):
            return
        reads, owner = self._reads.pop(value, []), name_of(visit.call.node)
        apart = sum(error for _, error in reads)
        is_one_read = len(reads) == 1 and not is_returned
        joint = apart if is_one_read else self._noise(content, gradients, self.storage.shift_of_result(value))
        scale = joint / apart if joint < apart < np.inf else 1.0
        for readers, error in reads:
            self.errors[owner, *readers] += scale * error
        if joint > apart:
            self.errors[owner,] += joint - apart

    def _noise(self, tensor: NDArray[Any], gradients: Gradients, shift: int) -> float:
        """Returns the squared drift from rounding a tensor, if the errors of its elements are independent.

        An overflow is an infinite error, unless no output depends on that element.
        """
        flat, flat_gradients, total = tensor.ravel(), [each.ravel() for each in gradients], 0.0
        with np.errstate(all="ignore"):
            for start in range(0, flat.size, _AT_ONCE):
                part = slice(start, start + _AT_ONCE)
                error = self.storage.rounded(flat[part], shift) - flat[part]
                total += sum(_sum_of_squares(error * each[part]) for each in flat_gradients)
        return total / len(gradients)


@dataclass
class Accumulators(Scorer):
    """Scores the FP16 accumulator of each named product, which rounds a running sum as it goes from 0 to the result."""

    products: Collection[str]

    def add(self, visit: Visit, backward: Backward) -> None:
        call, node = visit.call, visit.call.node
        if node.name not in self.products or 0 not in visit.of_results:
            return
        tensors = zip((*visit.values, *node.outputs), (*call.inputs, *call.outputs), strict=True)
        steps = Product(node).work({value: np.shape(each) for value, each in tensors}) / call.y.size / TERMS_A_STEP
        # On its way, a sum holds its share of the result, and it also wanders by about a usual result.
        usual = _sum_of_squares(call.y) / call.y.size
        sums = [_sum_of_squares(each * call.y) / 3 + usual * _sum_of_squares(each) / 6 for each in visit.of_results[0]]
        self.errors[name_of(node),] += _FP16_VARIANCE * steps * float(np.mean(sums))


@dataclass
class QuantisedLayers(Scorer):
    """Scores layers by running each with its operands quantised."""

    quantisers: Mapping[str, Quantiser]

    def add(self, visit: Visit, backward: Backward) -> None:
        call, node = visit.call, visit.call.node
        if (quantiser := self.quantisers.get(name_of(node))) is None or 0 not in visit.of_results:
            return
        quantisation = quantiser.quantisation
        if layer := layer_of(node):
            result, owners = _layer_as_quantised(call, layer, quantiser), [node]
        else:
            residual = present_inputs(node)[quantisation.operand]
            readers = self._layers_among(residual.consumers())
            divisors = Divisors(self.quantisers[name_of(readers[0])].equalising or (0,), call.y.ndim - 2).values
            rounded = _as_quantised(call.inputs[quantisation.operand] / divisors, quantisation) * divisors
            result, owners = call.rerun({quantisation.operand: rounded}), self._owners_of(node, readers)
        error = _error_of_operands(call, result, visit.of_results[0])
        for owner in owners:
            self.errors[name_of(owner),] += error

    def _owners_of(self, add: ir.Node, readers: list[ir.Node]) -> list[ir.Node]:
        """Returns the layers to which the error of a quantised Add is charged.

        They are the reader of its residual input among `readers`, and the layer that reads its result, each if it is
        the only one. The Add reads 8 bits only while both do. So keeping either one saves its error, which counts for
        each.
        """
        after = reach([add], ir.Node.successors, lambda node: op_of(node) == "Relu")
        later = self._layers_among([each for node in after for each in node.successors()])
        return [each[0] for each in (readers, later) if len(each) == 1]

    def _layers_among(self, nodes: Sequence[ir.Node]) -> list[ir.Node]:
        return [node for node in nodes if node.name in self.quantisers and layer_of(node)]


@dataclass
class OtherWeights(Scorer):
    """Scores layers by running each with other weights."""

    weights: Mapping[str, Callable[[], dict[int, Any]]]
    """For each layer's name, a function that returns the new weights by their index among the node's inputs."""

    def add(self, visit: Visit, backward: Backward) -> None:
        call, name = visit.call, name_of(visit.call.node)
        if name in self.weights and 0 in visit.of_results:
            self.errors[name,] += _error_of_weights(call, call.rerun(self.weights[name]()), visit.of_results[0], 1)


def _as_quantised(activation: NDArray[Any], quantisation: Quantisation) -> NDArray[Any]:
    return quantisation.activation.rounded(activation, quantisation.scale) if quantisation.activation else activation


def _layer_as_quantised(call: RecordedCall, layer: Layer, quantiser: Quantiser) -> NDArray[Any]:
    (quantisation, shifts), activation = quantiser, call.inputs[0]
    if shifts:
        activation = activation / Divisors(shifts, len(layer.weights.shape) - 2).values
    changed = {0: _as_quantised(activation, quantisation)}
    if quantisation.weights:
        changed[1] = layer.in_own_layout(quantisation.weights.restored(layer.equalised(shifts)))
    result: NDArray[Any] = call.rerun(changed)
    if quantisation.offsets:
        result += np.array(quantisation.offsets, np.float32).reshape(_channels_of(call))
    return result


def _error_of_weights(call: RecordedCall, result: NDArray[Any], gradients: Gradients, constant: int) -> float:
    """Returns the squared drift from a change of the input at index `constant`, which gave this `result`.

    A weight errs alike at every position, so the positions add up before they are squared.
    """
    shape = call.inputs[constant].shape if call.op in BROADCASTING_OPS else _channels_of(call)
    with np.errstate(all="ignore"):
        change = result - call.y
        return float(np.mean([_sum_of_squares(summed_to(_without_nans(change * each), shape)) for each in gradients]))


def _error_of_operands(call: RecordedCall, result: NDArray[Any], gradients: Gradients) -> float:
    """Returns the squared drift from a change of both the weights and the activation, which gave this `result`.

    A weight's error adds up over the positions. An activation's reaches all the channels of its position, so those too
    add up before they are squared.
    """
    channels, errors = _channels_of(call), []
    with np.errstate(all="ignore"):
        change = result - call.y
        for effect in (_without_nans(change * each) for each in gradients):
            by_channel, by_position = summed_to(effect, channels), effect.sum(-len(channels) if channels else None)
            # Both sums hold each element's own square.
            errors.append(_sum_of_squares(by_channel) + max(_sum_of_squares(by_position) - _sum_of_squares(effect), 0))
    return float(np.mean(errors))


def _channels_of(call: RecordedCall) -> tuple[int, ...]:
    """Returns the shape of one number for each channel of the result."""
    shape = call.y.shape
    has_channels_first = call.op in MAC_OPS - MATRIX_OPS or call.op in ("BatchNormalization", "InstanceNormalization")
    return (shape[1], *[1] * (len(shape) - 2)) if has_channels_first and shape[1:] else shape[-1:]


def _without_nans(tensor: NDArray[Any]) -> NDArray[Any]:
    """Replaces each NaN by 0.

    A NaN is an infinite change that nothing depends on, or a value that the FP32 model does not have either.
    """
    return np.where(np.isnan(tensor), 0, tensor) if np.isnan(tensor.sum()) else tensor


def _sum_of_squares(tensor: NDArray[Any]) -> float:
    flat = tensor.ravel()
    total = float(np.einsum("i,i->", flat, flat))
    return total if np.isfinite(total) else squares(_without_nans(flat))
