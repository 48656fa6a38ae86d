"""GPUs for NVML to list. Each function keeps the signature of the real one."""

from types import SimpleNamespace
from unittest.mock import create_autospec

import pynvml

ADA = ("Double Ada", (8, 9))
HOPPER = ("Double Hopper", (9, 0))
TURING = ("Double Turing", (7, 5))
VOLTA = ("Double Volta", (7, 0))
MAXWELL = ("Double Maxwell", (5, 2))
FORBIDDEN = ("Another container's", (8, 9))
"""NVML counts this card, and then refuses to open it."""
NEW_DRIVER = ("580.00", 13000)
OLD_DRIVER = ("535.00", 12020)


def plug_in(monkeypatch, *cards, driver=NEW_DRIVER):
    """`cards` are in the order of their buses. `driver` is its version, and the newest CUDA that it runs."""

    def handle_at(index):
        if cards[index] is FORBIDDEN:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NO_PERMISSION)
        return index

    functions = {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlSystemGetDriverVersion": lambda: driver[0],
        "nvmlSystemGetCudaDriverVersion_v2": lambda: driver[1],
        "nvmlDeviceGetHandleByPciBusId": lambda bus: int(bus.split(b":")[1], 16),
        "nvmlDeviceGetCount": lambda: len(cards),
        "nvmlDeviceGetHandleByIndex": handle_at,
        "nvmlDeviceGetName": lambda handle: cards[handle][0],
        "nvmlDeviceGetUUID": lambda handle: f"GPU-{handle}abc",
        "nvmlDeviceGetCudaComputeCapability": lambda handle: cards[handle][1],
        "nvmlDeviceGetMemoryInfo": lambda handle: SimpleNamespace(total=2**34),
    }
    for name, function in functions.items():
        _replace(monkeypatch, name, function)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if cards[1:]:  # or this machine's own driver would be asked for their order
        monkeypatch.setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")


def unplug(monkeypatch):
    _replace(monkeypatch, "nvmlInit", pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND))


_REAL = dict(vars(pynvml))


def _replace(monkeypatch, name, effect):
    monkeypatch.setattr(pynvml, name, create_autospec(_REAL[name], side_effect=effect))
