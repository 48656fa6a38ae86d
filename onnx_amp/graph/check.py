"""ONNX's full check, as a set of faults, so that a converted model can be held to adding none."""

import re

import onnx

from onnx_amp.errors import InputError

_NODE_CONTEXT = re.compile(
    r"\[\w+Error\]|Inference error\(s\):|\(op_type:.*?\):| with domain_version of \d+|==> Context:.*", re.DOTALL
)
# Said of every node downstream of the one that failed, or of a custom operator.
_KNOCK_ON = re.compile(r"instead is null|is null$|expected to have (tensor )?type|Element type of .* unknown")


def find_faults(model: onnx.ModelProto) -> set[str]:
    """Returns the faults that `check_model(full_check=True)` finds. The messages name no node or opset."""
    content = model.SerializeToString()
    try:
        onnx.checker.check_model(content, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, ValueError) as error:
        faults = _messages(error)
    else:
        return set()
    try:  # the checker stops at a fault of structure, which would hide those of type
        onnx.shape_inference.infer_shapes(content, check_type=True, strict_mode=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        faults |= _messages(error)
    except ValueError as error:  # such as an element type that does not exist
        raise InputError(f"The model is not a valid graph: {error}") from error
    return faults


def new_faults(after: set[str], before: set[str]) -> set[str]:
    return {fault for fault in after - before if not (before and _KNOCK_ON.search(fault))}


def _messages(error: Exception) -> set[str]:
    lines = [" ".join(line.split()) for line in _NODE_CONTEXT.sub("", str(error)).splitlines() if line.strip()]
    return {line for line in lines if not _KNOCK_ON.search(line)} or set(lines[:1]) or {type(error).__name__}
