"""Makes an FP32 eval copy of a module, whatever state training left the caller's in."""

import copy
import functools
import types
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch

# Attributes of these types may lead back to a module or a tensor. The rest (configs, locks, files) are shared.
_COPIED = (torch.nn.Module, dict, list, tuple, set, types.MethodType, functools.partial)


def unwrapped(module: Any) -> Any:
    """Returns the model inside torch.compile and DataParallel, whose paths are the ones that its author knows."""
    while True:
        if isinstance(module, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
            module = module.module
        elif isinstance(getattr(module, "_orig_mod", None), torch.nn.Module):
            module = module._orig_mod
        else:
            return module


def differences_from_eval(module: Any) -> list[str]:
    """Returns notes on what the export will not take over from the module or from the calling code."""
    notes = []
    if any(layer.training for layer in module.modules()):
        notes.append("The module was in train mode; the export is of its eval mode.")
    types_held = {weight.dtype for weight in module.parameters() if weight.is_floating_point()}
    if others := sorted(str(dtype).removeprefix("torch.") for dtype in types_held - {torch.float32}):
        notes.append(f"The module held {' and '.join(others)} weights; the export has them in FP32.")
    if torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda"):
        notes.append("An autocast was active; the export ignores it. Choose a precision with convert.")
    return notes


def fp32_on_cpu(tensor: Any) -> Any:
    """Returns the tensor on the CPU and, if it holds floats, in FP32. It shares memory where nothing changes."""
    tensor = tensor.detach().cpu()
    return tensor.float() if tensor.is_floating_point() else tensor


def eval_copy(module: Any) -> Any:
    """Returns a copy in eval mode and FP32. Weights that are FP32 already are shared, so it costs no memory."""
    if isinstance(module, torch.jit.ScriptModule):
        return copy.deepcopy(module).cpu().float().eval()
    memo: dict[int, Any] = {}
    for layer in module.modules():
        for value in vars(layer).values():
            if isinstance(value, torch.Tensor):
                memo[id(value)] = fp32_on_cpu(value)
            elif not isinstance(value, _COPIED):
                memo[id(value)] = value
    for buffer in module.buffers():
        memo[id(buffer)] = fp32_on_cpu(buffer).clone()  # A forward pass may write to it.
    for weight in module.parameters():
        memo[id(weight)] = torch.nn.Parameter(fp32_on_cpu(weight), requires_grad=False)
    twin = copy.deepcopy(module, memo)
    twin.eval()
    return twin


@contextmanager
def fp32_inference() -> Iterator[None]:
    """Turns off gradients, the fused fast path and autocast, both the caller's and any inside `forward`."""
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        for device in ("cpu", "cuda"):
            stack.callback(torch.set_autocast_enabled, device, torch.is_autocast_enabled(device))
            torch.set_autocast_enabled(device, False)
        # PyTorch has no switch that outranks an inner `with autocast()`.
        stack.enter_context(mock.patch.object(torch.autocast, "__enter__", lambda self: self))
        stack.enter_context(mock.patch.object(torch.autocast, "__exit__", lambda self, *error: False))
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        # nn.TransformerEncoder's fast path has no ONNX form, and gives other values at padded positions.
        stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        yield
