"""Measures how far a candidate's outputs are from the reference's, and holds that to a budget."""

from onnx_amp.metrics.budget import Budget
from onnx_amp.metrics.comparison import Comparison
from onnx_amp.metrics.result import Validation
from onnx_amp.metrics.specs import Metric

__all__ = ["Budget", "Comparison", "Metric", "Validation"]
