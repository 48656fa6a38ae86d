"""Writes Triton's config.pbtxt as text, so that packaging needs none of Triton's packages."""

import re
from collections.abc import Iterator, Sequence

from google.protobuf.text_encoding import CEscape

from onnx_amp.errors import InputError
from onnx_amp.graph.interface import TensorSpec
from onnx_amp.runtimes.results import Port
from onnx_amp.runtimes.sessions import CUDA_OPTIONS, Serving

ENGINE_PLATFORM = "tensorrt_plan"
ONNX_PLATFORM = "onnxruntime_onnx"

_NO_OPTIMISATION = 2  # The backend reads -1 as basic, 1 as extended, 2 as none, and any other level as all.
_TYPES = {
    "bool": "TYPE_BOOL",
    "float16": "TYPE_FP16",
    "bfloat16": "TYPE_BF16",
    "float32": "TYPE_FP32",
    "float64": "TYPE_FP64",
    "object": "TYPE_STRING",
    **{f"{sign}int{bits}": f"TYPE_{sign.upper()}INT{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)},
}


def model_name(name: str) -> str:
    """Returns the name with only the characters that are safe in a folder's name and in a URL."""
    return re.sub(r"[^A-Za-z0-9_.-]+", "_", name).strip("._-") or "model"


def port_of(spec: TensorSpec, inferred: Sequence[int] | None = None) -> Port:
    """Describes an input or an output for the ONNX Runtime backend.

    That backend refuses an output whose dims are not exactly those that it has `inferred`.
    """
    if not spec.is_tensor or spec.dtype is None or spec.shape is None:
        raise InputError(
            f"Triton serves only tensors of a declared type and rank, and '{spec.name}' is not one. "
            "Export the model with a typed tensor in its place."
        )
    shape = list(inferred or ()) or [dim if isinstance(dim, int) else -1 for dim in spec.shape]
    return Port(name=spec.name, dtype=spec.dtype.name, shape=shape)


def config(
    name: str, platform: str, batch: int, inputs: Sequence[Port], outputs: Sequence[Port], profiles: int = 1
) -> str:
    lines = [f"name: {_quoted(name)}", f'platform: "{platform}"', f"max_batch_size: {batch}"]
    for role, ports in (("input", inputs), ("output", outputs)):
        for port in ports:
            lines += [f"{role} {{", *(f"  {line}" for line in _fields(port, batched=batch > 0)), "}"]
    if profiles > 1:  # Triton uses only the first profile unless they are listed.
        lines += ["instance_group {", "  kind: KIND_GPU", *(f'  profile: "{at}"' for at in range(profiles)), "}"]
    return "\n".join(lines) + "\n"


def onnx_settings(serving: Serving) -> str:
    """Returns the config's settings for an ONNX model.

    The backend hands the parameters of the accelerator "cuda" to ONNX Runtime as its provider options.
    """
    level = [] if serving.optimises_graph else [f"  graph {{ level: {_NO_OPTIMISATION} }}"]
    options = [f'      parameters {{ key: "{key}" value: "{value}" }}' for key, value in CUDA_OPTIONS.items()]
    accelerator = ["    gpu_execution_accelerator {", '      name: "cuda"', *options, "    }"]
    return "\n".join(["optimization {", *level, "  execution_accelerators {", *accelerator, "  }", "}"]) + "\n"


def _fields(port: Port, *, batched: bool) -> Iterator[str]:
    if port.dtype not in _TYPES:
        raise InputError(
            f"Triton has no type for '{port.name}', which is {port.dtype}. Cast it to a common type in the model."
        )
    if 0 in port.shape:
        raise InputError(
            f"Triton cannot serve '{port.name}', which has a dimension of 0. "
            "Make that axis dynamic, or remove the tensor from the inputs and outputs."
        )
    dims = port.shape[1:] if batched else port.shape
    yield f"name: {_quoted(port.name)}"
    yield f"data_type: {_TYPES[port.dtype]}"
    yield f"dims: [ {', '.join(map(str, dims or [1]))} ]"
    # Triton wants at least one dimension, and takes an empty reshape only from a model that batches.
    if batched and not dims:
        yield "reshape: { shape: [ ] }"
    if port.is_shape_tensor:
        yield "is_shape_tensor: true"


def _quoted(text: str) -> str:
    return f'"{CEscape(text.encode(), as_utf8=False)}"'
