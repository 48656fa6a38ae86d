"""Runs models on ONNX Runtime's CUDA provider, which computes a 16-bit model as it is written."""

import contextlib
import ctypes
import io
import warnings
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any, Self

import numpy as np
import onnx
import onnxruntime as ort
from numpy.typing import NDArray

from onnx_amp.errors import InputError, OnnxAmpWarning, UnavailableError
from onnx_amp.graph.load import ModelSource, describe, open_model
from onnx_amp.graph.save import scratch_copy
from onnx_amp.runtimes import devices
from onnx_amp.runtimes.arrays import BFLOAT16, feed_as, widened_array
from onnx_amp.runtimes.runner import Arrays
from onnx_amp.runtimes.sessions import CUDA_OPTIONS, Serving, SessionRunner, run_error_for

_PROVIDER = "CUDAExecutionProvider"
_PRODUCTS = frozenset({"Attention", "Conv", "ConvTranspose", "Einsum", "FusedMatMul", "Gemm", "MatMul"})
_INSTALL_LIBRARIES = "Install its CUDA and cuDNN libraries: pip install 'onnxruntime-gpu[cuda,cudnn]'"
_INSTALL_FOR_CUDA_12 = "install a build for CUDA 12: pip install 'onnxruntime-gpu[cuda,cudnn]==1.24.*'"
_LEAST_FOR_CUDA_13 = 7, 5


def unavailable() -> str | None:
    """Returns why this runtime cannot run here, or None when it can."""
    if reason := devices.why_no_gpu():
        return reason
    if _PROVIDER not in ort.get_available_providers():
        return "this ONNX Runtime has no CUDA provider. Uninstall onnxruntime, and reinstall onnxruntime-gpu"
    built_for = int(ort.cuda_version.partition(".")[0]) if getattr(ort, "cuda_version", None) else None
    gpu = devices.gpus()[0]
    if built_for and built_for >= 13 and gpu.compute_capability < _LEAST_FOR_CUDA_13:
        return (
            f"{gpu.name} has compute capability {gpu.capability}, below the 7.5 that ONNX Runtime for CUDA "
            f"{built_for} needs. Choose a newer GPU with CUDA_VISIBLE_DEVICES, or {_INSTALL_FOR_CUDA_12}"
        )
    if reason := devices.old_driver("ONNX Runtime", built_for, _INSTALL_FOR_CUDA_12):
        return reason
    return None if _provider_starts() else f"ONNX Runtime's CUDA provider does not start. {_INSTALL_LIBRARIES}"


def missing_cudnn() -> str | None:
    """Returns why a Conv does not run on the GPU, or None when it does.

    ONNX Runtime loads cuDNN only when a node first needs it, so a model with no Conv may run without.
    """
    probe = _probe_model("(float[1, 1, 2, 2] x) => (float[1, 1, 1, 1] y) { y = Conv(x, x) }")
    try:
        _open_session(probe, Serving()).run(None, {"x": np.ones((1, 1, 2, 2), np.float32)})
    except Exception as error:  # ONNX Runtime's errors share no narrower base.
        if "cudnn" in str(error).casefold():
            return f"ONNX Runtime cannot use cuDNN, which Conv and pooling need. {_INSTALL_LIBRARIES}"
        return f"ONNX Runtime cannot run a Conv on the GPU. Check the GPU and its driver: {_one_line(error)}"
    return None


class CudaRunner(SessionRunner):
    unavailable = staticmethod(unavailable)

    def __init__(self, source: ModelSource) -> None:
        if reason := unavailable():
            raise UnavailableError(f"Cannot run on ONNX Runtime CUDA: {reason}.")
        super().__init__(source)
        self.name = f"ONNX Runtime {ort.__version__} CUDA on {devices.gpus()[0].name}"

    def __enter__(self) -> Self:
        model = open_model(self._source)
        graph = model.proto.graph
        if any(not value.type.HasField("tensor_type") for value in (*graph.input, *graph.output)):
            raise InputError(f"{describe(self._source)} takes or gives more than tensors, so needs the emulator.")
        self._defaults = {weight.name for weight in graph.initializer}
        self._input_types = {
            value.name: onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type) for value in graph.input
        }
        with contextlib.ExitStack() as files:
            path = files.enter_context(scratch_copy(model))
            with self._explaining_errors("load"):
                session = _open_session(str(path), Serving.of(model.proto))
            if _PROVIDER not in session.get_providers():
                raise UnavailableError(
                    f"ONNX Runtime fell back to the CPU, which hides FP16 error. {_INSTALL_LIBRARIES}."
                )
            _warn_of_cpu_products(session)
            self._session, self._files = session, files.pop_all()
        return self

    def infer(self, feeds: Mapping[str, NDArray[Any]]) -> Arrays:
        arrays = {  # The OrtValues below borrow this memory.
            name: feed_as(feeds, name, dtype)
            for name, dtype in self._input_types.items()
            if name in feeds or name not in self._defaults
        }
        names = [output.name for output in self._session.get_outputs()]
        with self._explaining_errors("run", arrays):
            values = {name: _to_ort_value(array) for name, array in arrays.items()}
            results = self._session.run_with_ort_values(names, values)
        return {name: widened_array(_to_array(value)) for name, value in zip(names, results, strict=True)}

    @contextlib.contextmanager
    def _explaining_errors(self, verb: str, feeds: Arrays | None = None) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # ONNX Runtime's errors share no narrower base.
            failed = f"ONNX Runtime CUDA cannot {verb} {describe(self._source)}"
            if "cudnn" in str(error).casefold() and (reason := missing_cudnn()):
                raise UnavailableError(f"{failed}: {reason}.") from error
            error_type = run_error_for(self._session, feeds) if feeds else InputError
            raise error_type(f"{failed}: {_one_line(error)}") from error


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split()).removesuffix(".")


def _probe_model(graph: str) -> bytes:
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 18]> probe {graph}').SerializeToString()


def _open_session(model: str | bytes, serving: Serving) -> Any:
    options = serving.session_options()
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    with contextlib.redirect_stdout(io.StringIO()):  # ONNX Runtime prints its own troubles there.
        session = ort.InferenceSession(model, options, providers=[(_PROVIDER, CUDA_OPTIONS)])
    session.disable_fallback()  # Otherwise an error on the GPU is retried on the CPU.
    return session


@cache
def _provider_starts() -> bool:
    """Returns whether a session really gets the provider, which is listed even when its libraries are missing."""
    with contextlib.redirect_stdout(io.StringIO()):
        ort.preload_dlls()
    probe = _probe_model("(float[1] x) => (float[1] y) { y = Relu(x) }")
    return _PROVIDER in _open_session(probe, Serving()).get_providers()


def _warn_of_cpu_products(session: Any) -> None:
    """Warns of products that were placed on the CPU.

    Shape arithmetic on the CPU is normal, so forbidding every fallback would refuse good models.
    """
    on_cpu = {
        node.op_type
        for part in session.get_provider_graph_assignment_info()
        if part.ep_name != _PROVIDER
        for node in part.get_nodes()
    }
    if products := sorted(on_cpu & _PRODUCTS):
        warnings.warn(
            f"ONNX Runtime has no CUDA kernel for some {', '.join(products)} nodes and runs them on the CPU "
            "in FP32, so their 16-bit error is not measured.",
            OnnxAmpWarning,
            stacklevel=3,
        )


def _to_ort_value(array: NDArray[Any]) -> Any:
    if array.dtype == BFLOAT16:  # ONNX Runtime does not know ml_dtypes.
        return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(array.view(np.uint16), onnx.TensorProto.BFLOAT16)
    return ort.OrtValue.ortvalue_from_numpy(array)


def _to_array(value: Any) -> NDArray[Any]:
    """Returns an output as an array. It was not bound to a device, and so is in host memory."""
    if value.element_type() != onnx.TensorProto.BFLOAT16:
        return np.asarray(value.numpy())
    data = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
    return np.frombuffer(data, BFLOAT16).reshape(value.shape())
