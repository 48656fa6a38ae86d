"""Runs the CLI: as a user does, in a process of its own, or a second sooner, in this one."""

import contextlib
import io
import os
import subprocess
import sys
import warnings
from unittest import mock

import pytest

from onnx_amp.cli.app import main


def onnx_amp(*arguments, cwd=None, env=None):
    return subprocess.run(
        [sys.executable, "-m", "onnx_amp", *map(str, arguments)],
        capture_output=True,
        text=True,
        cwd=cwd,
        env={**os.environ, "COLUMNS": "160", **(env or {})},
        check=False,
    )


def in_process(*arguments, cwd="."):
    """Returns the same as `onnx_amp`. It cannot show imports, what native code prints, or what a signal does."""
    words = ["onnx_amp", *map(str, arguments)]
    stdout = io.TextIOWrapper(io.BytesIO(), encoding="utf-8", write_through=True)  # Reports go to its buffer.
    stderr = io.StringIO()
    with (
        contextlib.chdir(cwd),
        contextlib.redirect_stdout(stdout),
        contextlib.redirect_stderr(stderr),
        mock.patch.dict(os.environ, COLUMNS="160"),
        mock.patch.object(sys, "argv", words),
        mock.patch("gc.freeze"),  # It would keep this command's garbage for the rest of the suite.
        warnings.catch_warnings(),
        pytest.raises(SystemExit) as ended,
    ):
        main()
    return subprocess.CompletedProcess(words, ended.value.code, stdout.buffer.getvalue().decode(), stderr.getvalue())
