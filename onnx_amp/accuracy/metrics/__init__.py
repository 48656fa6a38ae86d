"""Metrics and budgets."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from onnx_amp.accuracy.metrics.budget import Budget, Metric
    from onnx_amp.accuracy.metrics.comparison import Comparison
    from onnx_amp.accuracy.metrics.result import Validation

__all__ = ["Budget", "Comparison", "Metric", "Validation"]

_HOMES = {"Budget": "budget", "Metric": "budget", "Comparison": "comparison", "Validation": "result"}


def __getattr__(name: str) -> Any:
    """Imported on first use: reading a report needs only `result`, and must not wait for NumPy and ONNX."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
