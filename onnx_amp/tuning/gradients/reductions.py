"""The gradients of sums, and of the operators that divide by one: softmax and the norms."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnx_amp.graph.composite import FIRST_GROUP_NORM_WITH_STASH
from onnx_amp.tuning.gradients.call import Gradient, RecordedCall, along, rule, summed_to

_FIRST_OPSET_WITH_ONE_SOFTMAX_AXIS = 13
# Each function takes the operator's input and its result.
_SLOPES: dict[str, Callable[[NDArray[Any], NDArray[Any]], Any]] = {
    "GlobalAveragePool": lambda x, y: y.size / x.size,
    "GlobalMaxPool": lambda x, y: x == y,
    "ReduceL1": lambda x, y: np.sign(x),
    "ReduceL2": lambda x, y: x / y,
    "ReduceLogSum": lambda x, y: np.exp(-y),
    "ReduceLogSumExp": lambda x, y: np.exp(x - y),
    "ReduceMax": lambda x, y: x == y,
    "ReduceMean": lambda x, y: y.size / x.size,
    "ReduceMin": lambda x, y: x == y,
    "ReduceProd": lambda x, y: y / x,
    "ReduceSum": lambda x, y: 1,
    "ReduceSumSquare": lambda x, y: 2 * x,
}


@rule(_SLOPES)
def _reduce(call: RecordedCall, index: int, gradient: Gradient) -> Gradient:
    x, given = call.x, call.input(1)
    axes = call.setting("axes", []) if given is None else given.tolist()
    if not axes and not call.setting("noop_with_empty_axes"):
        axes = range(2 if call.op.startswith("Global") else 0, x.ndim)
    shape = [1 if axis in axes or axis - x.ndim in axes else size for axis, size in enumerate(x.shape)]
    return np.broadcast_to(gradient.reshape(shape) * _SLOPES[call.op](x, call.y.reshape(shape)), x.shape)


@rule("CumSum")
def _running_sum(call: RecordedCall, index: int, gradient: Gradient) -> Gradient:
    exclusive, reverse = call.setting("exclusive", 0), 1 - call.setting("reverse", 0)
    return call.kernels.compute("CumSum", gradient, call.inputs[1], exclusive=exclusive, reverse=reverse)


@rule("Softmax LogSoftmax")
def _softmax(call: RecordedCall, index: int, gradient: Gradient) -> Gradient:
    has_one_axis = call.opset >= _FIRST_OPSET_WITH_ONE_SOFTMAX_AXIS
    axes = call.setting("axis", -1) if has_one_axis else _axes_from(call.setting("axis", 1), call.x)
    if call.op == "LogSoftmax":
        return np.asarray(gradient - np.exp(call.y) * gradient.sum(axes, keepdims=True))
    found: Gradient = gradient * call.y
    found -= call.y * found.sum(axes, keepdims=True)
    return found


@rule("BatchNormalization")
def _batch_norm(call: RecordedCall, index: int, gradient: Gradient) -> Gradient | None:
    gains = call.inputs[1] / np.sqrt(call.inputs[4] + call.setting("epsilon", 1e-5))
    return None if index else gradient * along(min(1, gradient.ndim - 1), gains, gradient.ndim)


@rule("LayerNormalization RMSNormalization SimplifiedLayerNormalization")
def _layer_norm(call: RecordedCall, index: int, gradient: Gradient) -> Gradient:
    if index == 2:
        return summed_to(gradient, call.inputs[2].shape)
    axes, is_centred = _axes_from(call.setting("axis", -1), call.x), call.op == "LayerNormalization"
    norm = _Norm(call.x, axes, call.setting("epsilon", 1e-5), is_centred=is_centred)
    return summed_to(gradient * norm.unit, call.inputs[1].shape) if index else norm.back(gradient * call.inputs[1])


@rule("com.microsoft.SkipLayerNormalization com.microsoft.SkipSimplifiedLayerNormalization", of_every_result=True)
def _skip_layer_norm(call: RecordedCall, index: int, gradient: Gradient) -> Gradient | None:
    """Covers the first result, and the fourth, which is the sum that the operator normalises."""
    if index > 1 or call.result not in (0, 3):
        return None
    if call.result == 0:
        is_centred = call.node.op_type == "SkipLayerNormalization"
        bias = call.input(4 if is_centred else 3)
        total = call.x + call.inputs[1] + (0 if bias is None else bias)
        norm = _Norm(total, (-1,), call.setting("epsilon", 1e-12), is_centred=is_centred)
        gradient = norm.back(gradient * call.inputs[2])
    return summed_to(gradient, call.inputs[index].shape)


@rule("InstanceNormalization GroupNormalization")
def _group_norm(call: RecordedCall, index: int, gradient: Gradient) -> Gradient | None:
    x, scales = call.x, call.inputs[1]
    if index or (call.op == "GroupNormalization" and call.opset < FIRST_GROUP_NORM_WITH_STASH):
        return None
    grouped = len(x), call.setting("num_groups", x.shape[1]), -1
    norm = _Norm(x.reshape(grouped), (-1,), call.setting("epsilon", 1e-5))
    return norm.back((gradient * along(1, scales, x.ndim)).reshape(grouped)).reshape(x.shape)


@rule("LpNormalization")
def _unit_length(call: RecordedCall, index: int, gradient: Gradient) -> Gradient:
    axis, order = call.setting("axis", -1), call.setting("p", 2)
    outwards = call.y if order == 2 else np.sign(call.x)
    length = np.linalg.norm(call.x, order, axis, keepdims=True)
    return np.asarray((gradient - outwards * (gradient * call.y).sum(axis, keepdims=True)) / length)


class _Norm:
    """Divides a tensor by its deviation along some axes, or by its root mean square."""

    def __init__(self, x: NDArray[Any], axes: tuple[int, ...], epsilon: float, *, is_centred: bool = True) -> None:
        self._axes, self._is_centred = axes, is_centred
        centred = self._centred(x)
        self._deviation = np.sqrt(np.square(centred).mean(axes, keepdims=True) + epsilon)
        self.unit = centred / self._deviation

    def back(self, gradient: Gradient) -> Gradient:
        """Returns the tensor's gradient, given that of `unit`."""
        lengthening = self.unit * (gradient * self.unit).mean(self._axes, keepdims=True)
        return np.asarray((self._centred(gradient) - lengthening) / self._deviation)

    def _centred(self, tensor: NDArray[Any]) -> NDArray[Any]:
        return tensor - tensor.mean(self._axes, keepdims=True) if self._is_centred else tensor


def _axes_from(first: int, tensor: NDArray[Any]) -> tuple[int, ...]:
    return tuple(range(first % tensor.ndim, tensor.ndim))
