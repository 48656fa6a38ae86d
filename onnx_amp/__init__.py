"""Mixed-precision ONNX conversion for TensorRT: valid, within budget, and able to say why.

The names in `__all__`, and `onnx_amp.compat`, are the public API. The other modules may change in any release.
"""

import importlib
from typing import TYPE_CHECKING

from onnx_amp.errors import BudgetError, InputError, OnnxAmpError, OnnxAmpWarning, UnavailableError

if TYPE_CHECKING:
    from onnx_amp.formats.plan import Plan
    from onnx_amp.operations.bench import bench
    from onnx_amp.operations.build import build
    from onnx_amp.operations.cast import cast
    from onnx_amp.operations.convert import ConvertResult, convert
    from onnx_amp.operations.diagnose import diagnose
    from onnx_amp.operations.export import ExportResult, export
    from onnx_amp.operations.inspect import inspect
    from onnx_amp.operations.load import load
    from onnx_amp.operations.loaded import LoadedModel
    from onnx_amp.operations.validate import validate
    from onnx_amp.pipeline.run import run
    from onnx_amp.reports.report import Report
    from onnx_amp.runtimes.devices import is_bfloat16_supported, is_float16_supported

__version__ = "0.1.0"
__all__ = [
    "BudgetError",
    "ConvertResult",
    "ExportResult",
    "InputError",
    "LoadedModel",
    "OnnxAmpError",
    "OnnxAmpWarning",
    "Plan",
    "Report",
    "UnavailableError",
    "bench",
    "build",
    "cast",
    "convert",
    "diagnose",
    "export",
    "inspect",
    "is_bfloat16_supported",
    "is_float16_supported",
    "load",
    "run",
    "validate",
]

# Imported on first use, so that `--help` does not wait for onnx. A function is in operations/NAME.py unless listed.
_HOMES = {
    "ConvertResult": "operations.convert",
    "ExportResult": "operations.export",
    "LoadedModel": "operations.loaded",
    "Plan": "formats.plan",
    "Report": "reports.report",
    "run": "pipeline.run",
    "is_bfloat16_supported": "runtimes.devices",
    "is_float16_supported": "runtimes.devices",
}


def __getattr__(name: str) -> object:
    if name == "compat":
        return importlib.import_module("onnx_amp.compat")
    if name not in __all__:
        raise AttributeError(f"module 'onnx_amp' has no attribute {name!r}")
    return getattr(importlib.import_module(f"onnx_amp.{_HOMES.get(name, f'operations.{name}')}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__", "compat"]
