"""What a rule sees of a node, and the table of the rules."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnx_amp.graph.ops import op_of, ops
from onnx_amp.runtimes.kernels import Content, NodeRunner

Gradient = NDArray[Any]
"""A gradient has the shape of its tensor. A sequence's is one flat array, with all its tensors in order."""


@dataclass(frozen=True)
class RecordedCall:
    """One run of a node, with the tensors that it read and gave."""

    node: ir.Node
    inputs: Sequence[Content]
    outputs: Sequence[Content]
    kernels: NodeRunner
    result: int = 0
    """The index of the output whose gradient a rule is given."""

    @property
    def op(self) -> str:
        return op_of(self.node)

    @property
    def opset(self) -> int:
        return self.kernels.opset

    @property
    def x(self) -> NDArray[Any]:
        """Returns the first input."""
        return cast(NDArray[Any], self.inputs[0])

    @property
    def y(self) -> NDArray[Any]:
        """Returns the output whose gradient a rule is given."""
        return cast(NDArray[Any], self.outputs[self.result])

    def input(self, index: int) -> Content:
        """Returns an input, or None for an optional one that is left out."""
        return self.inputs[index] if index < len(self.node.inputs) else None

    def setting(self, name: str, default: Any = None) -> Any:
        """Returns the value of one of the node's attributes."""
        attribute = self.node.attributes.get(name)
        return default if attribute is None else attribute.value

    def rerun(self, changed: Mapping[int, Content]) -> Content:
        """Returns the result with some of the inputs replaced."""
        inputs = [changed.get(index, content) for index, content in enumerate(self.inputs)]
        return self.kernels.run(self.node, inputs)[self.result]


GradientRule = Callable[[RecordedCall, int, Gradient], Gradient | None]
"""Takes the call, the index of an input and the gradient of the result, and returns the gradient of that input."""
RULES: dict[str, GradientRule] = {}
_COVERING_EVERY_RESULT: set[str] = set()


def rule(names: str | Iterable[str], *, of_every_result: bool = False) -> Callable[[GradientRule], GradientRule]:
    """Registers a rule for these operators. It covers only their first result, unless `of_every_result` is set."""

    def register(function: GradientRule) -> GradientRule:
        covered = ops(names) if isinstance(names, str) else set(names)
        RULES.update(dict.fromkeys(covered, function))
        _COVERING_EVERY_RESULT.update(covered if of_every_result else ())
        return function

    return register


def gradient_of(call: RecordedCall, index: int, gradients: Mapping[int, Gradient]) -> Gradient | None:
    """Returns an input's gradient from those of the results, or None if no rule covers the node."""
    total = None
    for result, gradient in gradients.items():
        is_covered = call.op in (_COVERING_EVERY_RESULT if result else RULES)
        with np.errstate(all="ignore"):
            part = RULES[call.op](replace(call, result=result), index, gradient) if is_covered else None
            if part is None:
                return None
            part = np.asarray(part, np.float32)
            # A slope is infinite or undefined only where a linear prediction says nothing, as at the root of 0.
            if not np.may_share_memory(part, gradient) and not np.isfinite(part.sum()):
                part = np.nan_to_num(part, posinf=0, neginf=0)
        total = part if total is None else total + part
    return total


def is_differentiable(content: Content) -> bool:
    """Returns whether the content is a tensor or a sequence that holds FP32 or FP64 numbers, and so has a gradient."""
    if isinstance(content, list):
        return any(map(is_differentiable, content))
    return isinstance(content, np.ndarray) and content.dtype in (np.float32, np.float64) and content.size > 0


def summed_to(gradient: Gradient, shape: Sequence[int]) -> Gradient:
    """Undoes the broadcasting of a tensor of this shape."""
    padded = (1,) * (gradient.ndim - len(shape)) + tuple(shape)
    axes = tuple(axis for axis, size in enumerate(padded) if size != gradient.shape[axis])
    return np.reshape(gradient.sum(axes) if axes else gradient, shape)


def scattered(gradient: Gradient, places: NDArray[Any], shape: Sequence[int]) -> Gradient:
    """Adds each element of the gradient into a new tensor of this shape, at its flat index in `places`."""
    return np.bincount(places.ravel(), gradient.ravel(), math.prod(shape)).astype(np.float32).reshape(shape)


def along(axis: int, values: NDArray[Any], rank: int) -> NDArray[Any]:
    """Returns a vector in the shape that broadcasts it along one axis."""
    return values.reshape([-1 if each == axis % rank else 1 for each in range(rank)])
