"""Takes a user's PyTorch model: an object in memory, or whatever `file.py:function` returns."""

import importlib.util
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from onnx_amp.errors import InputError, near_names
from onnx_amp.exporters.options import ExportOptions
from onnx_amp.exporters.quiet import blamed_on_input, step
from onnx_amp.exporters.torch_module import trace_module
from onnx_amp.exporters.torch_program import trace_program
from onnx_amp.exporters.traced import Traced


def trace_object(model: Any, example: Any, options: ExportOptions) -> Traced:
    if isinstance(model, torch.export.ExportedProgram):
        return trace_program(model, options, example)
    if not isinstance(model, torch.nn.Module):
        raise InputError(f"Cannot export a {type(model).__name__}: expected a torch.nn.Module.")
    if example is None:
        raise InputError("A PyTorch module needs example inputs: a tensor, or a tuple or dict of them.")
    return trace_module(model, example, options)


def trace_script(path: Path, function: str, example: Any, options: ExportOptions) -> Traced:
    """The function takes no arguments, and returns `(module, example_inputs)`."""
    with _imported(path) as script:
        if not callable(make := getattr(script, function, None)):
            own = [name for name, item in vars(script).items() if getattr(item, "__module__", "") == script.__name__]
            raise InputError(f"{path} has no function '{function}'.{near_names(function, own)}")
        with step(f"Calling {function}"), blamed_on_input(f"{path}:{function} failed"):
            made = make()
        model, own_example = made if isinstance(made, tuple) and len(made) == 2 else (made, None)
        example = own_example if example is None else example
        if example is None and not isinstance(model, torch.export.ExportedProgram):
            raise InputError(f"{path}:{function} must return (module, example_inputs), not a {type(made).__name__}.")
        return trace_object(model, example, options)


@contextmanager
def _imported(path: Path) -> Iterator[Any]:
    """As `python file.py` would see it, neighbours importable, but not as `__main__`."""
    name = path.stem if path.stem not in sys.modules else f"{path.stem}_exported"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    script = importlib.util.module_from_spec(spec)
    folder = str(path.resolve().parent)
    sys.path.insert(0, folder)
    sys.modules[name] = script  # dataclasses and pickle look classes up there
    try:
        with step(f"Importing {path}"), blamed_on_input(f"Cannot import {path}"):
            # Compiled afresh: cached bytecode misses an edit made within the same second.
            exec(compile(path.read_bytes(), path, "exec"), vars(script))
        yield script
    finally:
        sys.modules.pop(name, None)
        sys.path.remove(folder)
