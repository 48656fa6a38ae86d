"""Drives paddle_worker.py. paddle2onnx needs an onnx too old for us, so Paddle runs in another interpreter."""

import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import IO, Any, cast

import numpy as np
from numpy.typing import NDArray

from onnx_amp.errors import InputError, UnavailableError
from onnx_amp.exporters.captured import CodeLine, Feeds, OriginalFailedError
from onnx_amp.exporters.quiet import VERBOSE, uncoloured
from onnx_amp.files import scratch_folder, using_temporary_space

INTERPRETER = "ONNX_AMP_PADDLE_PYTHON"
_WORKER = Path(__file__).with_name("paddle_worker.py")
_REQUIREMENTS = Path(__file__).with_name("paddle-requirements.txt")
_DONE = b"onnx_amp: done"
_PRINT_VERSIONS = """
import importlib.metadata as metadata
print(sorted((each.name, each.version) for each in metadata.distributions() if "paddle" in each.name.lower()))
"""


@dataclass
class PaddleProcess:
    """A worker that keeps a Paddle model loaded. It exports the model, and is the `Original` for the checks."""

    label: str
    folder: Path
    process: "subprocess.Popen[bytes]"

    @cached_property
    def name(self) -> str:
        return self.exporter.partition(" (")[0]

    @property
    def exporter(self) -> str:
        self.ask("load")
        return (self.folder / "version.txt").read_text(encoding="utf-8")

    def run(self, feeds: Feeds) -> Sequence[NDArray[Any]]:
        with using_temporary_space():
            np.savez(self.folder / "inputs.npz", *feeds.values())
        self.ask("run")
        if (error := self.folder / "error.txt").exists():
            cause = _one_line(error.read_text(encoding="utf-8"))
            error.unlink()
            raise OriginalFailedError(f"{cause}.") from RuntimeError(cause)  # These are Paddle's words, not ours.
        return read_arrays(self.folder / "outputs.npz")

    def frozen_lines(self, feeds: Feeds) -> list[CodeLine]:
        """Returns no lines, since a saved Paddle model holds no Python."""
        return []

    def ask(self, command: str) -> None:
        """Sends the worker a command, and returns once it is carried out. Raises with the cause if the worker ends."""
        with suppress(BrokenPipeError):  # The worker has ended, and its log says why.
            cast(IO[bytes], self.process.stdin).write(f"{command}\n".encode())
        log = ""
        for line in cast(IO[bytes], self.process.stdout):
            if line.strip() == _DONE:
                return
            text = uncoloured(line.decode(errors="replace"))
            log += text
            if os.environ.get(VERBOSE):
                print(text, end="", file=sys.stderr)
        error = self.folder / "error.txt"
        if not error.exists() and (missing := re.search(r"^(?:ModuleNotFound|Import)Error: (.*)", log, re.M)):
            raise _unavailable(f"{interpreter()} cannot import it ({missing[1]})")
        # paddle2onnx logs the real cause, then aborts or fails with an unrelated error.
        causes = [line.strip() for line in log.splitlines() if "[ERROR]" in line][:3]
        causes = causes or [error.read_text(encoding="utf-8") if error.exists() else log[-300:]]
        raise InputError(
            f"Cannot {command} {self.label}: {_one_line(' '.join(causes))}. Set {VERBOSE}=1 for Paddle's log."
        )


@contextmanager
def start_worker(label: str, job: Mapping[str, Any], checkpoint: Mapping[str, Any] | None) -> Iterator[PaddleProcess]:
    with scratch_folder() as folder:
        (folder / "job.json").write_text(json.dumps(job), encoding="utf-8")
        if checkpoint:
            np.savez(folder / "checkpoint.npz", **checkpoint)
        # Without -I, this environment's PYTHONPATH would bring our newer onnx along.
        command = [interpreter(), "-I", str(_WORKER), str(folder)]
        pipe = subprocess.PIPE
        with subprocess.Popen(command, bufsize=0, stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT) as process:
            try:
                yield PaddleProcess(label, folder, process)
            finally:
                process.kill()


def read_arrays(path: Path) -> list[NDArray[Any]]:
    with np.load(path) as saved:
        return [saved[f"arr_{index}"] for index in range(len(saved))]


def paddle_versions() -> str:
    """Returns the versions of the Paddle packages in the other interpreter, without importing them."""
    command = [interpreter(), "-I", "-c", _PRINT_VERSIONS]
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout


def interpreter() -> str:
    """Returns the path of the Python that has Paddle, or raises UnavailableError."""
    chosen = os.environ.get(INTERPRETER)
    if python := shutil.which(chosen or ".venv-paddle/bin/python"):
        return python
    raise _unavailable(f"{INTERPRETER} is {chosen}, which cannot be run" if chosen else f"{INTERPRETER} is not set")


def _unavailable(why: str) -> UnavailableError:
    return UnavailableError(
        f"Paddle needs an environment of its own, and {why}. Make one:\n"
        f"  python -m venv .venv-paddle && .venv-paddle/bin/pip install -r {_REQUIREMENTS}\n"
        f"  export {INTERPRETER}=$PWD/.venv-paddle/bin/python"
    )


def _one_line(text: str) -> str:
    return " ".join(text.split())[:1000].rstrip(".")
