"""Temporary files: none is left behind, and a lack of room for them is no crash."""

import resource
import signal
import subprocess
import sys

import numpy as np
import pytest

from tests.graphs import normal, parse, saved, weight

CANCELLED = """
import os, sys, time
from onnx_amp.files import scratch_folder
from onnx_amp.outputs.publish import Publication

os.mkdir("out")
with scratch_folder() as folder, Publication() as publication:
    (folder / "weights").write_text("large")
    publication.file("out/model.onnx").write_text("half")
    os.kill(os.getpid(), int(sys.argv[1]))
    time.sleep(30)
"""
CLOSED_FROM_ELSEWHERE = """
import contextlib, os, sys, time
from onnx_amp.files import scratch_folder

os.mkdir("out")
with contextlib.closing(contextlib.ExitStack()) as files:
    files.enter_context(scratch_folder())
    os.kill(os.getpid(), int(sys.argv[1]))
    time.sleep(30)
"""


@pytest.mark.slow
@pytest.mark.parametrize("script", [CANCELLED, CLOSED_FROM_ELSEWHERE], ids=["in a block", "in a runner"])
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP, signal.SIGINT])
def test_a_signal_ends_the_process_and_leaves_no_file(tmp_path, number, script):
    def as_from_a_terminal():
        signal.signal(number, signal.SIG_DFL)

    done = subprocess.run(
        [sys.executable, "-c", script, str(number.value)],
        cwd=tmp_path,
        env={"TMPDIR": str(tmp_path)},
        capture_output=True,
        preexec_fn=as_from_a_terminal,
    )
    assert done.returncode == -number
    assert [path.name for path in tmp_path.rglob("*")] == ["out"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rows", "columns", "samples"), [(16, 2000, 400), (200, 2000, 1)], ids=["for the answers", "for the weights"]
)
def test_no_room_names_the_temporary_folder(tmp_path, rows, columns, samples):
    text = f"g (float[n,{rows}] x) => (float[n,{columns}] y) {{ y = MatMul(x, w) }}"
    saved(parse(text, w=weight(rows, columns)), tmp_path / "m.onnx")
    np.savez(tmp_path / "d.npz", x=normal(samples, rows))
    done = subprocess.run(
        [sys.executable, "-m", "onnx_amp", "convert", "m.onnx", "--data", "d.npz"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, 10**6)),
    )
    assert done.returncode == 2
    assert "TMPDIR" in done.stderr.splitlines()[-1]
