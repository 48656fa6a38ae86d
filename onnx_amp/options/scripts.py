"""Reads `file.py:function`, and runs a function from a user's Python file."""

import os
import re
import sys
import traceback
import types
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, chdir, contextmanager, redirect_stdout
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from typing import Any, NamedTuple, Self

from onnx_amp.errors import InputError, OnnxAmpError, near_names
from onnx_amp.files import in_home, real_path

_SCRIPT = re.compile(r"(?P<file>.+\.py)(?::(?P<function>\w*))?", re.DOTALL)
SCRIPT_IN_METRIC = re.compile(r"(?:\b[A-Za-z]:\\)?[^:,\s][^:,]*\.py:\w+")
"""This finds `file.py:function` in a metric's spec, where an output's name may come before it and a limit after."""
_STANDARD_LIBRARY = Path(types.__file__).parent
_imported: set[str] = set()
"""These are the user's own modules that scripts have imported."""


class Script(NamedTuple):
    path: Path
    function: str
    """The name is empty when only the file was given."""

    @classmethod
    def parse(cls, text: str, folder: Path = Path()) -> Self | None:
        """Returns None if `text` names no Python file. A relative path starts from `folder`."""
        found = _SCRIPT.fullmatch(text)
        return cls(folder / in_home(found["file"]), found["function"] or "") if found else None

    def __str__(self) -> str:
        return f"{self.path}:{self.function}" if self.function else str(self.path)

    def files(self) -> list[Path]:
        """Returns the file, and the neighbours that it can import."""
        return [self.path, *self.path.parent.glob("*.py")]


@contextmanager
def working_folder_kept() -> Iterator[None]:
    """Restores the working folder after the user's code, which may change it to find its own files."""
    with chdir(os.curdir):
        yield


@contextmanager
def user_code(origin: str) -> Iterator[None]:
    """Turns an error in the user's code into an InputError that gives its line."""
    try:
        with redirect_stdout(sys.stderr):  # A stray print would corrupt `--json -`.
            yield
    except OnnxAmpError:
        raise
    except (Exception, SystemExit) as error:
        frames = [
            frame
            for frame in traceback.extract_tb(error.__traceback__)
            if not Path(frame.filename).is_relative_to(Path(__file__).parents[1])
        ]
        where = f" at {Path(frames[0].filename).name}, line {frames[0].lineno}" if frames else ""
        raise InputError(f"{origin} failed{where}: {type(error).__name__}: {error}") from error


@contextmanager
def function_from(
    script: Script, guard: Callable[[str], AbstractContextManager[None]] = user_code
) -> Iterator[Callable[..., Any]]:
    """Runs the file and yields its function. In the block its neighbours can be imported, as under `python file.py`.

    The file's top level runs inside `guard(str(path))`.
    """
    path, name = script
    try:
        source = path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    module = types.ModuleType(path.stem if path.stem not in sys.modules else f"{path.stem}_script")
    module.__file__ = str(real_path(path))
    folder = str(real_path(path).parent)
    sys.modules[module.__name__] = module  # dataclasses and pickle look classes up there.
    finder = _OwnModuleFinder({str(Path(entry).absolute()) for entry in sys.path} - {folder, str(Path.cwd())})
    sys.meta_path.insert(sys.meta_path.index(PathFinder), finder)
    sys.path.insert(0, folder)
    working_folder = Path.cwd()
    try:
        with guard(str(path)):
            # The file is compiled afresh, since cached bytecode misses an edit made within the same second.
            exec(compile(source, path, "exec"), vars(module))
        if not callable(function := vars(module).get(name)):
            own = [key for key, item in vars(module).items() if getattr(item, "__module__", "") == module.__name__]
            raise InputError(f"{path} has no function '{name}'.{near_names(name, own)}")
        yield function
    finally:
        sys.modules.pop(module.__name__, None)
        sys.meta_path.remove(finder)
        sys.path.remove(folder)
        os.chdir(working_folder)


def forget_imports() -> None:
    """Makes scripts import their own modules afresh, as in a new process. Those may hold an old model or its code."""
    while _imported:
        sys.modules.pop(_imported.pop(), None)


@contextmanager
def imports_forgotten() -> Iterator[None]:
    """Forgets the modules that the block imports, once it ends, so that a model in one of them can be freed."""
    before = set(_imported)
    try:
        yield
    finally:
        for name in _imported - before:
            _imported.remove(name)
            sys.modules.pop(name, None)


def is_installed(file: str) -> bool:
    """Returns whether a file belongs to Python or to an installed package, and so not to the user's project."""
    path = Path(file)
    return not {"site-packages", "dist-packages"}.isdisjoint(path.parts) or path.is_relative_to(_STANDARD_LIBRARY)


class _OwnModuleFinder:
    """Notes the modules that a script imports from its folder, the working folder, or one that it adds to the path."""

    def __init__(self, other_folders: set[str]) -> None:
        self._other_folders = other_folders

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        parent = name.rpartition(".")[0]
        if (parent and parent not in _imported) or (spec := PathFinder.find_spec(name, path)) is None:
            return None
        place = next(iter(spec.submodule_search_locations or ()), spec.origin or "")
        if is_installed(place) or (not parent and str(Path(place).parent) in self._other_folders):
            return None
        if isinstance(spec.loader, SourceFileLoader):
            spec.loader = _FreshLoader(name, spec.loader.path)
        elif spec.loader is not None:  # A compiled extension cannot be loaded twice.
            return None
        _imported.add(name)
        return spec


class _FreshLoader(SourceFileLoader):
    """Ignores cached bytecode, which Python trusts while the source has the same size and time in seconds."""

    def get_code(self, fullname: str) -> types.CodeType:
        return self.source_to_code(self.get_data(self.path), self.path)
