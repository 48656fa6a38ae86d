"""A script for any release of onnxruntime-gpu: prints its kernels, and its reason to refuse each given model."""

import json
import sys

import onnxruntime as ort
from onnxruntime.capi import _pybind_state

CUDA = "CUDAExecutionProvider"


def refusal(model):
    try:
        session = ort.InferenceSession(model, providers=[CUDA], enable_fallback=False)
    except Exception as error:  # ONNX Runtime's errors share no narrower base
        return str(error)
    return None if CUDA in session.get_providers() else "the CUDA provider did not start"


if __name__ == "__main__":
    kernels = [
        [
            f"{kernel.domain}.{kernel.op_name}".lstrip("."),
            kernel.provider == CUDA,
            *kernel.version_range,
            kernel.type_constraints,
        ]
        for kernel in _pybind_state.get_all_opkernel_def()
    ]
    json.dump({"kernels": kernels, "refusals": {model: refusal(model) for model in sys.argv[1:]}}, sys.stdout)
