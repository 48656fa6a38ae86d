"""The build options with a few fixed values. Light enough for `--help` to import."""

from onnx_amp.precision import Choice


class Flavor(Choice):
    AUTO = "auto"
    TENSORRT = "tensorrt"
    RTX = "rtx"

    @property
    def product(self) -> str:
        return "TensorRT-RTX" if self is Flavor.RTX else "TensorRT"

    @property
    def module(self) -> str:
        return "tensorrt_rtx" if self is Flavor.RTX else "tensorrt"


class Compatibility(Choice):
    """Which GPUs, beyond the one that builds it, an ordinary TensorRT engine must run on."""

    NONE = "none"
    AMPERE_PLUS = "ampere+"
    SAME_COMPUTE_CAPABILITY = "same-compute-capability"
