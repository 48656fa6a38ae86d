"""Keeps frameworks off the terminal, and turns their failures into one line."""

import io
import logging
import os
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from typing import TextIO, cast

from onnx_amp import progress
from onnx_amp.errors import InputError, OnnxAmpError

VERBOSE = "ONNX_AMP_VERBOSE"
_CAUSE_LENGTH = 300


@contextmanager
def step(description: str) -> Iterator[None]:
    """Shows a progress line for the block, and hides all that the block prints."""
    with progress.task(description), silenced():
        yield


@contextmanager
def silenced() -> Iterator[None]:
    """Hides what a framework prints. With ONNX_AMP_VERBOSE, it goes to standard error."""
    with _native_output_discarded(), ExitStack() as stack:
        if not os.environ.get(VERBOSE):
            stack.enter_context(warnings.catch_warnings(action="ignore"))
            stack.callback(logging.disable, logging.root.manager.disable)
            logging.disable()
            mute = _Mute()
            stack.callback(setattr, mute, "stream", sys.stderr)
            stack.enter_context(redirect_stderr(cast(TextIO, mute)))
        with redirect_stdout(sys.stderr):
            yield


@contextmanager
def blamed_on_input(what: str) -> Iterator[None]:
    """Reports any exception as bad input. It goes around a user's code or files, which are theirs to mend."""
    try:
        yield
    except OnnxAmpError:
        raise
    except (Exception, SystemExit) as error:
        raise InputError(f"{what}: {describe_error(error)}") from error


def describe_error(error: BaseException) -> str:
    """Returns the error's type and first line. PyTorch's exporter wraps the cause in advice, which is skipped."""
    if os.environ.get(VERBOSE):
        logging.getLogger(__name__).error("The full error:", exc_info=error)
    while error.__cause__ is not None and type(error).__module__.startswith("torch.onnx"):
        error = error.__cause__
    line = uncoloured(str(error)).strip().partition("\n")[0].rstrip(".: ")
    return f"{type(error).__name__}: {line[:_CAUSE_LENGTH]}." if line else f"{type(error).__name__}."


def uncoloured(text: str) -> str:
    return re.sub(r"\x1b\[[0-9;]*m", "", text)


class _Mute(io.TextIOBase):
    """A stream that drops text until `stream` is set. Log handlers made meanwhile keep it, and must work later."""

    stream: TextIO | None = None

    def write(self, text: str) -> int:
        return self.stream.write(text) if self.stream else len(text)


@contextmanager
def _native_output_discarded() -> Iterator[None]:
    """Discards native code's standard output, where a failing TorchScript export prints its whole graph."""
    sys.stdout.flush()
    saved, null = os.dup(1), os.open(os.devnull, os.O_WRONLY)
    try:
        os.dup2(null, 1)
        yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)
        os.close(null)
