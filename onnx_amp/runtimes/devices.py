"""Lists the NVIDIA GPUs that CUDA would offer. They are read from NVML, so that no context is created."""

import ctypes
import os
import re
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from functools import cache
from typing import Any, TypeVar

import pynvml

from onnx_amp.errors import InputError, OnnxAmpError
from onnx_amp.options.choices import Precision
from onnx_amp.runtimes.child import Child
from onnx_amp.runtimes.results import Gpu

T = TypeVar("T")

LEAST_DRIVERS = {13: 580, 12: 525}
"""Gives the oldest driver for each major version of CUDA."""

_DEVICE = re.compile(r"cpu|(?:gpu|cuda)(?::(?P<index>[0-9]+))?", re.IGNORECASE)


def gpus() -> list[Gpu]:
    """Returns the GPUs, of which the first does the work. There are none without a driver."""
    return _from_nvml(_list_gpus) or []


def driver_version() -> str | None:
    return _from_nvml(lambda: str(pynvml.nvmlSystemGetDriverVersion()))


def why_no_gpu() -> str | None:
    """Returns why there is no GPU to run on, or None when there is one."""
    if gpus():
        return None
    if driver_version() is None:
        return "there is no NVIDIA GPU, or its driver is not loaded"
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return f"CUDA_VISIBLE_DEVICES={visible!r} leaves no GPU"
    return "the NVIDIA driver lists no GPU"


def old_driver(product: str, cuda: int | None, remedy_with_cuda_12: str) -> str | None:
    """Returns why the driver cannot run a `product` that was built for this major version of CUDA, or None."""
    version = driver_version()
    if version is None or cuda not in LEAST_DRIVERS or (newest := _newest_cuda(version)) >= cuda:
        return None
    otherwise = f", or {remedy_with_cuda_12}" if newest == 12 else ""
    return (
        f"NVIDIA driver {version} is too old for this {product}, which is built for CUDA {cuda}. "
        f"Update the driver to {LEAST_DRIVERS[cuda]} or later{otherwise}"
    )


def _newest_cuda(driver: str) -> int:
    """Returns the newest major version of CUDA that the driver runs.

    Its library is asked first, since with a compatibility package it runs more than its number says.
    """
    if (reported := _from_nvml(lambda: int(pynvml.nvmlSystemGetCudaDriverVersion_v2()))) is not None:
        return reported // 1000
    branch = driver.partition(".")[0]
    fitting = (cuda for cuda, least in LEAST_DRIVERS.items() if not branch.isdecimal() or int(branch) >= least)
    return max(fitting, default=0)


def is_float16_supported(device: str | None = None) -> bool:
    """Returns whether `device` ("cpu", "gpu", "gpu:0", "cuda:0"; by default the first GPU) computes in FP16."""
    return _supports(device, Precision.FP16)


def is_bfloat16_supported(device: str | None = None) -> bool:
    """Returns whether `device` ("cpu", "gpu", "gpu:0", "cuda:0"; by default the first GPU) computes in BF16."""
    return _supports(device, Precision.BF16)


def _supports(device: object, precision: Precision) -> bool:
    name = "gpu" if device is None else device
    match = _DEVICE.fullmatch(name) if isinstance(name, str) else None
    if match is None:
        raise InputError(f"Unknown device {device!r}: write 'cpu', 'gpu', 'gpu:0' or 'cuda:0'.")
    if match[0].casefold() == "cpu":
        return False
    return any(gpu.index == int(match["index"] or 0) and gpu.supports(precision) for gpu in gpus())


def _from_nvml(query: Callable[[], T]) -> T | None:
    """Runs the query while NVML is open. Returns None if NVML does not start, or cannot answer."""
    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        try:
            return query()
        finally:
            pynvml.nvmlShutdown()
    return None


def _list_gpus() -> list[Gpu]:
    handles = []
    for index in range(pynvml.nvmlDeviceGetCount()):
        with suppress(pynvml.NVMLError):  # NVML also counts the cards that this process may not use, and CUDA does not.
            handles.append(pynvml.nvmlDeviceGetHandleByIndex(index))
    return [_describe(index, handle) for index, handle in enumerate(_in_cuda_order(handles))]


def _in_cuda_order(handles: list[Any]) -> list[Any]:
    """Returns the GPUs in CUDA's order.

    NVML counts by bus, and CUDA from the fastest. Among cards of several kinds, only CUDA knows which that is.
    """
    order, visible = os.environ.get("CUDA_DEVICE_ORDER"), os.environ.get("CUDA_VISIBLE_DEVICES")
    if order != "PCI_BUS_ID" and len(set(map(pynvml.nvmlDeviceGetName, handles))) > 1:
        buses = _bus_ids_from_a_child(order, visible)
        if buses is not None:
            with suppress(pynvml.NVMLError):
                return [pynvml.nvmlDeviceGetHandleByPciBusId(bus) for bus in buses]
    return list(_visible_handles(handles))


@cache
def _bus_ids_from_a_child(*settings: str | None) -> list[bytes] | None:
    """Gets CUDA's order of devices from a child process, since starting CUDA here would break later forks.

    `settings` are the environment variables that decide the order, and serve only as the cache's key.
    """
    try:
        with closing(Child()) as child:
            return child.call(_cuda_bus_ids)
    except OnnxAmpError:
        return None


def _cuda_bus_ids() -> list[bytes] | None:
    """Returns the PCI address of each of CUDA's devices, or None where the driver's library does not tell."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError:
        return None
    count, device, bus = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(32)
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return None
    buses = []
    for index in range(count.value):
        if driver.cuDeviceGet(ctypes.byref(device), index) or driver.cuDeviceGetPCIBusId(bus, len(bus), device):
            return None
        buses.append(bus.value)
    return buses


def _visible_handles(handles: list[Any]) -> Iterator[Any]:
    """Applies CUDA_VISIBLE_DEVICES, which NVML ignores. CUDA reads it up to the first entry that names no GPU."""
    setting = os.environ.get("CUDA_VISIBLE_DEVICES")
    if setting is None:
        yield from handles
        return
    for entry in map(str.strip, setting.split(",")):
        if entry.isdecimal():
            named = handles[int(entry) : int(entry) + 1]
        elif entry.startswith("GPU-"):
            named = [handle for handle in handles if pynvml.nvmlDeviceGetUUID(handle).startswith(entry)]
        elif entry.startswith("MIG-"):
            named = [pynvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(pynvml.nvmlDeviceGetHandleByUUID(entry))]
        else:
            return
        if len(named) != 1:
            return
        yield named[0]


def _describe(index: int, handle: Any) -> Gpu:
    try:
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle).total
    except pynvml.NVMLError:  # A MIG parent hides it, and a GPU that shares the host's memory has none.
        memory = None
    return Gpu(
        index=index,
        name=pynvml.nvmlDeviceGetName(handle),
        compute_capability=pynvml.nvmlDeviceGetCudaComputeCapability(handle),
        memory_bytes=memory,
    )
