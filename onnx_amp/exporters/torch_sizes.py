"""Keeps `int(size)` in a model's code from freezing a dynamic size, as it does in Depth Anything's head.

PyTorch has no public switch for that. `torch.sym_int` helps only where the model's own code calls it.
"""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch

from onnx_amp.errors import UnavailableError

_MODELS = "transformers.models."


class _LikeInt(type):
    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, int)

    def __call__(cls, *arguments: Any) -> Any:
        is_size = len(arguments) == 1 and isinstance(arguments[0], torch.SymInt)
        return arguments[0] if is_size else int(*arguments)


class _SizeKeepingInt(metaclass=_LikeInt):
    """Acts as `int`, but passes a symbolic size through. Python's own `int` must return a plain number."""


@contextmanager
def sizes_kept_symbolic(model: Any) -> Iterator[None]:
    """Shadows `int`, during the block, in the files that define the model's transformers layers."""
    home = type(model).__module__
    if home.startswith("transformers.") and not home.startswith(_MODELS):
        raise UnavailableError(
            f"This release of transformers defines {type(model).__name__} in {home}, where its image size cannot be "
            "kept dynamic. Upgrade onnx_amp, or install an earlier transformers."
        )
    names = {type(layer).__module__ for layer in model.modules()}
    with ExitStack() as stack:
        for name in names:
            if name.startswith(_MODELS):
                stack.enter_context(mock.patch.object(sys.modules[name], "int", _SizeKeepingInt))
        yield
