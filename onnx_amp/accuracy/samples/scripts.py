"""Runs a function from a user's Python file."""

import sys
import traceback
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from onnx_amp.errors import InputError, OnnxAmpError, near_names


@contextmanager
def function_from(path: Path, name: str) -> Iterator[Callable[..., Any]]:
    """Within the block the file's neighbours can be imported, as under `python file.py`."""
    try:
        source = path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    module = types.ModuleType(f"_onnx_amp_script_{path.stem}")
    module.__file__ = str(path.resolve())
    folder = str(path.resolve().parent)
    sys.modules[module.__name__] = module  # dataclasses and worker processes look classes up there
    sys.path.insert(0, folder)
    try:
        with user_code(str(path)):
            exec(compile(source, path, "exec"), vars(module))
        functions = {key: value for key, value in vars(module).items() if callable(value)}
        if name not in functions:
            raise InputError(f"{path} has no function '{name}'.{near_names(name, functions)}")
        yield functions[name]
    finally:
        sys.path.remove(folder)


@contextmanager
def user_code(origin: str) -> Iterator[None]:
    """An error in the user's code is bad input, and is reported with its line."""
    try:
        yield
    except OnnxAmpError:
        raise
    except (Exception, SystemExit) as error:
        frames = [
            frame
            for frame in traceback.extract_tb(error.__traceback__)
            if not Path(frame.filename).is_relative_to(Path(__file__).parents[2])
        ]
        where = f" at {Path(frames[0].filename).name}, line {frames[0].lineno}" if frames else ""
        raise InputError(f"{origin} failed{where}: {type(error).__name__}: {error}") from error
