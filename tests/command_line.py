"""Runs the CLI as a user does: in a process of its own."""

import os
import subprocess
import sys


def onnx_amp(*arguments, cwd=None, env=None):
    return subprocess.run(
        [sys.executable, "-m", "onnx_amp", *map(str, arguments)],
        capture_output=True,
        text=True,
        cwd=cwd,
        env={**os.environ, "COLUMNS": "160", **(env or {})},
        check=False,
    )
