"""One rule for each operator, which carries a gradient from a node's result back to one of its inputs.

A rule that returns None does not cover the node's settings. The tests check every rule against finite differences.
"""

from onnx_amp.tuning.gradients import elementwise, movement, products, reductions, signals  # noqa: F401
from onnx_amp.tuning.gradients.call import Gradient, RecordedCall, gradient_of, is_differentiable, summed_to
from onnx_amp.tuning.gradients.elementwise import STEPS

__all__ = ["STEPS", "Gradient", "RecordedCall", "gradient_of", "is_differentiable", "summed_to"]
