"""Takes a user's PyTorch model: an object in memory, or whatever `file.py:function` returns."""

import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch

from onnx_amp.errors import InputError
from onnx_amp.exporters.captured import Captured
from onnx_amp.exporters.quiet import blamed_on_input, step
from onnx_amp.exporters.torch_module import TorchModel
from onnx_amp.exporters.torch_program import trace_program
from onnx_amp.options.declared import ExportOptions
from onnx_amp.options.scripts import Script, function_from, imports_forgotten


def trace_object(model: Any, example: Any, options: ExportOptions) -> Captured:
    if isinstance(model, torch.export.ExportedProgram):
        return trace_program(model, options, example)
    if not isinstance(model, torch.nn.Module):
        raise InputError(f"Cannot export a {type(model).__name__}: expected a torch.nn.Module.")
    if example is None:
        raise InputError("A PyTorch module needs example inputs: a tensor, or a tuple or dict of them.")
    return TorchModel(model, example, options).trace()


@contextmanager
def traced_script(script: Script, example: Any, options: ExportOptions) -> Iterator[Captured]:
    """Exports what the script's function returns. It takes no arguments, and returns `(module, example_inputs)`.

    Within the block the script's neighbours can still be imported, as a branch that only a sample takes may need.
    """
    with imports_forgotten(), ExitStack() as stack:
        with _seeded():
            make = stack.enter_context(function_from(script, _importing))
            with step(f"Calling {script.function}"), blamed_on_input(f"{script} failed"):
                made = make()
        model, own_example = made if isinstance(made, tuple) and len(made) == 2 else (made, None)
        example = own_example if example is None else example
        if example is None and not isinstance(model, torch.export.ExportedProgram):
            raise InputError(f"{script} must return (module, example_inputs), not a {type(made).__name__}.")
        yield trace_object(model, example, options)


@contextmanager
def _seeded() -> Iterator[None]:
    """Seeds the random generators during the block.

    A random example or weight would give other bytes on each export, and no later stage could be cached.
    """
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        random.seed(0)
        np.random.seed(0)
        torch.default_generator.manual_seed(0)
        yield


@contextmanager
def _importing(path: str) -> Iterator[None]:
    with step(f"Importing {path}"), blamed_on_input(f"Cannot import {path}"):
        yield
