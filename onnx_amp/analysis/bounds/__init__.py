"""Finds a bound on each tensor that holds for every input, from the weights alone. Each operator has one short rule."""

from onnx_amp.analysis.bounds.walk import Bounds

__all__ = ["Bounds"]
