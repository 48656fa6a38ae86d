import pytest

from onnx_amp.runtimes import devices
from onnx_amp.runtimes.devices import is_bfloat16_supported, is_float16_supported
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
    assert ("CUDA_VISIBLE_DEVICES" in (devices.no_gpu() or "")) == (not expected)
