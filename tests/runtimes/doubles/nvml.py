"""GPUs for NVML to list. Each function keeps the signature of the real one."""

from types import SimpleNamespace
from unittest.mock import create_autospec

import pynvml

ADA = ("Double Ada", (8, 9))
HOPPER = ("Double Hopper", (9, 0))
TURING = ("Double Turing", (7, 5))
MAXWELL = ("Double Maxwell", (5, 2))


def plug_in(monkeypatch, *cards):
    functions = {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlSystemGetDriverVersion": lambda: "580.00",
        "nvmlDeviceGetCount": lambda: len(cards),
        "nvmlDeviceGetHandleByIndex": lambda index: index,
        "nvmlDeviceGetName": lambda handle: cards[handle][0],
        "nvmlDeviceGetUUID": lambda handle: f"GPU-{handle}abc",
        "nvmlDeviceGetCudaComputeCapability": lambda handle: cards[handle][1],
        "nvmlDeviceGetMemoryInfo": lambda handle: SimpleNamespace(total=2**34),
    }
    for name, function in functions.items():
        _replace(monkeypatch, name, function)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def unplug(monkeypatch):
    _replace(monkeypatch, "nvmlInit", pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND))


_REAL = dict(vars(pynvml))


def _replace(monkeypatch, name, effect):
    monkeypatch.setattr(pynvml, name, create_autospec(_REAL[name], side_effect=effect))
