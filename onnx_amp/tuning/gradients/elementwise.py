"""The gradient of an elementwise operator is that of its result, times its slope."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnx_amp.graph.ops import ops
from onnx_amp.tuning.gradients.call import Gradient, RecordedCall, rule, summed_to

STEPS = ops("Ceil Floor Hardmax Round Sign")
"""The operators that are flat between their jumps, as is any that gives whole numbers or booleans."""

# Each function takes the operator's input and its result.
_SLOPES: dict[str, Callable[[NDArray[Any], NDArray[Any]], Any]] = {
    "Abs": lambda x, y: np.sign(x),
    "Atan": lambda x, y: 1 / (1 + x * x),
    "Clip": lambda x, y: x == y,
    "Cos": lambda x, y: -np.sin(x),
    "Erf": lambda x, y: np.exp(-x * x) * (2 / math.sqrt(math.pi)),
    "Exp": lambda x, y: y,
    "Log": lambda x, y: 1 / x,
    "Neg": lambda x, y: -1,
    "Reciprocal": lambda x, y: -y * y,
    "Relu": lambda x, y: x > 0,
    "Sigmoid": lambda x, y: y * (1 - y),
    "Sin": lambda x, y: np.cos(x),
    "Sqrt": lambda x, y: 0.5 / y,
    "Tanh": lambda x, y: 1 - y * y,
}
_NUDGE = 2.0**-7


@rule(_SLOPES)
def _by_its_slope(call: RecordedCall, index: int, gradient: Gradient) -> Gradient:
    if index:  # This input is one of a Clip's bounds.
        return summed_to(gradient * (call.y == call.inputs[index]), call.inputs[index].shape)
    return np.asarray(gradient * _SLOPES[call.op](call.x, call.y))


@rule(
    "Acos Acosh Asin Asinh Atanh Celu Cosh Elu Gelu HardSigmoid HardSwish Mish Selu Sinh Softplus Softsign Swish Tan "
    "com.microsoft.BiasGelu com.microsoft.FastGelu com.microsoft.Gelu com.microsoft.QuickGelu"
)
def _by_a_difference(call: RecordedCall, index: int, gradient: Gradient) -> Gradient:
    """Takes the slope from a central difference of the operator itself. These all bend over distances of about 1."""
    x = call.inputs[index]
    slope = call.rerun({index: x + _NUDGE}) - call.rerun({index: x - _NUDGE})
    slope *= gradient
    return summed_to(slope / (2 * _NUDGE), x.shape)


@rule("LeakyRelu PRelu")
def _leaky(call: RecordedCall, index: int, gradient: Gradient) -> Gradient:
    if index:
        return summed_to(gradient * np.minimum(call.x, 0), call.inputs[1].shape)
    leak = call.inputs[1] if call.op == "PRelu" else np.float32(call.setting("alpha", 0.01))
    return np.asarray(gradient * ((call.x > 0) * (1 - leak) + leak))


@rule("Add Sum Sub Mean Mod")
def _add(call: RecordedCall, index: int, gradient: Gradient) -> Gradient:
    if call.op == "Mean":
        gradient = gradient / len(call.inputs)
    elif index and call.op == "Mod":
        gradient = gradient * -np.trunc(call.x / call.inputs[1])
    elif index and call.op == "Sub":
        gradient = -gradient
    return summed_to(gradient, call.inputs[index].shape)


@rule("Mul")
def _multiply(call: RecordedCall, index: int, gradient: Gradient) -> Gradient:
    return summed_to(gradient * call.inputs[1 - index], call.inputs[index].shape)


@rule("Div")
def _divide(call: RecordedCall, index: int, gradient: Gradient) -> Gradient:
    return summed_to((-gradient * call.y if index else gradient) / call.inputs[1], call.inputs[index].shape)


@rule("Pow")
def _power(call: RecordedCall, index: int, gradient: Gradient) -> Gradient:
    exponent = call.inputs[1].astype(call.x.dtype)
    slope = call.y * np.log(call.x) if index else exponent * call.rerun({1: np.asarray(exponent - 1)})
    return summed_to(gradient * slope, call.inputs[index].shape)


@rule("Max Min")
def _extreme(call: RecordedCall, index: int, gradient: Gradient) -> Gradient:
    return summed_to(gradient * (call.y == call.inputs[index]), call.inputs[index].shape)


@rule("Where")
def _where(call: RecordedCall, index: int, gradient: Gradient) -> Gradient:
    return summed_to(gradient * (call.x if index == 1 else ~call.x), call.inputs[index].shape)
