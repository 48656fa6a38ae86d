"""Parses an ONNX file into a strongly typed TensorRT network."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from onnx_amp.errors import InputError
from onnx_amp.formats.scheme import SCHEMES
from onnx_amp.options.choices import Precision, PrecisionName
from onnx_amp.runtimes.results import Port
from onnx_amp.runtimes.tensorrt import failures
from onnx_amp.runtimes.tensorrt.library import Library

_NUMPY_NAMES = {"FLOAT": "float32", "HALF": "float16", "BF16": "bfloat16", "FP8": "float8_e4m3fn"}
_LOW = {"HALF": Precision.FP16, "BF16": Precision.BF16}


class Network:
    """Holds a parsed network.

    It is made without Polygraphy's loader, which hides the parser's errors and uses a logger of its own.
    """

    def __init__(self, library: Library, path: Path) -> None:
        trt = library.trt
        trt.init_libnvinfer_plugins(library.logger, "")
        self.builder = instantiate(library, trt.Builder)
        # TensorRT 10 must be asked for strong types. Later releases have no other mode.
        self.definition = self.builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
        self.parser = trt.OnnxParser(self.definition, library.logger)  # It owns the weights, so it must be kept.
        is_parsed = self.parser.parse_from_file(str(path))
        inputs = [self.definition.get_input(i) for i in range(self.definition.num_inputs)]
        self.inputs = [_port(tensor, tensor.is_shape_tensor) for tensor in inputs]
        if not is_parsed:
            raise failures.parse_failure(library, self.parser, self.inputs)

        layers = [self.definition.get_layer(i) for i in range(self.definition.num_layers)]
        self.has_attention = any(layer.type.name == "ATTENTION_INPUT" for layer in layers)
        if self.has_attention:  # Otherwise the build fails wherever there is no fused kernel, as in FP32.
            library.loaders.set_decomposable_attentions((self.builder, self.definition, self.parser))
        outputs = [self.definition.get_output(i) for i in range(self.definition.num_outputs)]
        results = [layer.get_output(i) for layer in layers for i in range(layer.num_outputs)]
        restored = {dtype_name(layer.get_input(0).dtype) for layer in layers if layer.type.name == "DEQUANTIZE"}
        schemes = [scheme for scheme in SCHEMES.values() if scheme.dtype in restored]
        newest = max(schemes, key=lambda scheme: scheme.least_capability, default=None)
        self.eight_bit = PrecisionName(newest.name) if newest else None
        self.outputs = [_port(tensor, False) for tensor in outputs]
        self.low_tensors = {t.name: _LOW[t.dtype.name] for t in (*inputs, *results) if t and t.dtype.name in _LOW}

    @property
    def precision(self) -> Precision:
        """Returns the 16-bit type that most of the network's tensors have, or FP32 when there are none."""
        counts = Counter(self.low_tensors.values())
        return max(counts, key=counts.__getitem__, default=Precision.FP32)


def instantiate(library: Library, kind: Any) -> Any:
    """Returns a new Builder or Runtime.

    Where CUDA does not start, the bindings say only that they got a null pointer.
    """
    try:
        return kind(library.logger)
    except TypeError as error:
        if "nullptr" not in str(error):
            raise
        raise failures.start_failure(library, library.logger.heard.errors) from error


def dtype_name(dtype: Any) -> str:
    """Returns NumPy's name, or that of ml_dtypes, for one of TensorRT's types."""
    return _NUMPY_NAMES.get(dtype.name, str(dtype.name).lower())


def load_plugins(library: Library, plugins: Iterable[str]) -> None:
    for plugin in plugins:
        try:
            library.loaders.load_plugins([plugin])
        except OSError as error:
            raise InputError(f"Cannot load the plugin library {plugin}: {error}.") from error


def _port(tensor: Any, is_shape_tensor: bool) -> Port:
    return Port(
        name=tensor.name,
        dtype=dtype_name(tensor.dtype),
        shape=list(tensor.shape),
        is_shape_tensor=is_shape_tensor,
    )
