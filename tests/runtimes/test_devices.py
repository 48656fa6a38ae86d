import subprocess

import pytest

from onnx_amp.runtimes import devices
from onnx_amp.runtimes.devices import is_bfloat16_supported, is_float16_supported
from tests.programs import find_program
from tests.runtimes.doubles import nvml


@pytest.mark.parametrize("device", [None, "cpu", "gpu", "gpu:0", "cuda:0"])
def test_nothing_is_supported_without_a_gpu(monkeypatch, device):
    nvml.unplug(monkeypatch)
    assert not is_float16_supported(device)
    assert not is_bfloat16_supported(device)


@pytest.mark.parametrize(
    ("capability", "fp16", "bf16"),
    [
        ((5, 2), False, False),
        ((5, 3), True, False),
        ((7, 5), True, False),
        ((8, 0), True, True),
        ((12, 0), True, True),
    ],
)
def test_support_follows_compute_capability(monkeypatch, capability, fp16, bf16):
    nvml.plug_in(monkeypatch, ("Double", capability))
    for device in (None, "gpu", "gpu:0", "cuda:0"):
        assert (is_float16_supported(device), is_bfloat16_supported(device)) == (fp16, bf16)
    assert not is_float16_supported("cpu")


def test_an_index_picks_the_gpu(monkeypatch):
    nvml.plug_in(monkeypatch, nvml.TURING, nvml.ADA)
    assert [is_bfloat16_supported(f"gpu:{index}") for index in range(3)] == [False, True, False]


@pytest.mark.parametrize("device", ["xxx", 111, "gpu:", "gpu:-1", "cpu:0", ""])
@pytest.mark.parametrize("supported", [is_float16_supported, is_bfloat16_supported])
def test_an_unknown_device_is_a_value_error(supported, device):
    with pytest.raises(ValueError, match="Unknown device"):
        supported(device)


@pytest.mark.parametrize(
    ("visible", "expected"),
    [
        ("1", ["Ada"]),
        ("1, 0", ["Ada", "Turing"]),
        ("GPU-1a", ["Ada"]),
        ("0,7,1", ["Turing"]),
        ("", []),
        ("-1", []),
    ],
)
def test_gpus_are_those_that_cuda_would_see(monkeypatch, visible, expected):
    nvml.plug_in(monkeypatch, nvml.TURING, nvml.ADA)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert [(gpu.index, gpu.name) for gpu in devices.gpus()] == [(i, f"Double {n}") for i, n in enumerate(expected)]
    assert ("CUDA_VISIBLE_DEVICES" in (devices.why_no_gpu() or "")) == (not expected)


def test_a_card_that_is_refused_hides_no_other(monkeypatch):
    nvml.plug_in(monkeypatch, nvml.FORBIDDEN, nvml.TURING, nvml.FORBIDDEN, nvml.ADA)
    assert [(gpu.index, gpu.name) for gpu in devices.gpus()] == [(0, "Double Turing"), (1, "Double Ada")]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    assert [gpu.name for gpu in devices.gpus()] == ["Double Ada"]


DRIVER_LIBRARY = """
#include <stdio.h>
int cuInit(unsigned flags) { return 0; }
int cuDeviceGetCount(int *count) { *count = 2; return 0; }
int cuDeviceGet(int *device, int index) { *device = 1 - index; return 0; }
int cuDeviceGetPCIBusId(char *bus, int size, int device) { return snprintf(bus, size, "0000:%02x:00.0", device) < 0; }
"""


@pytest.mark.slow
def test_cards_of_several_kinds_are_numbered_as_cuda_does(monkeypatch, tmp_path):
    """The driver's library here puts the card on the second bus first, as CUDA does with the faster one."""
    compile_library = [find_program("cc"), "-shared", "-fPIC", "-x", "c", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(compile_library, input=DRIVER_LIBRARY, text=True, check=True)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    monkeypatch.setattr(devices, "_bus_ids_from_a_child", devices._bus_ids_from_a_child.__wrapped__)
    nvml.plug_in(monkeypatch, nvml.TURING, nvml.ADA)
    assert [gpu.name for gpu in devices.gpus()] == ["Double Turing", "Double Ada"]
    monkeypatch.delenv("CUDA_DEVICE_ORDER")
    assert [(gpu.index, gpu.name) for gpu in devices.gpus()] == [(0, "Double Ada"), (1, "Double Turing")]


@pytest.mark.parametrize(
    ("driver", "cuda", "remedy"),
    [
        (nvml.NEW_DRIVER, 13, None),
        (nvml.OLD_DRIVER, 12, None),
        (nvml.OLD_DRIVER, None, None),
        (("535.00", 13000), 13, None),  # with a compatibility package
        (nvml.OLD_DRIVER, 13, "Update the driver to 580 or later, or use CUDA 12"),
        (("470.00", 11040), 13, "Update the driver to 580 or later"),
        (("470.00", 11040), 12, "Update the driver to 525 or later"),
    ],
)
def test_a_driver_is_too_old_by_the_cuda_that_it_runs(monkeypatch, driver, cuda, remedy):
    nvml.plug_in(monkeypatch, nvml.ADA, driver=driver)
    reason = devices.old_driver("library", cuda, "use CUDA 12")
    assert (reason and reason.partition(". ")[2]) == remedy
