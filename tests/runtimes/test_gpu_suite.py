"""Runs some of `make test-gpu` on the doubles, so that its code works on the day that it meets a GPU."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
def test_it_ends_with_a_table_that_tells_what_failed_and_what_did_not_run(tmp_path):
    doubles = ["-p", "tests.runtimes.doubles.plugin", "-p", "no:cacheprovider"]
    chosen = ["-m", "gpu", "-k", "small_layers-fp8", ROOT / "tests/gpu"]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", *doubles, *chosen, "--basetemp", tmp_path / "temp"],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
    )
    assert " 1 failed, 3 passed, 1 skipped" in done.stdout, done.stdout + done.stderr
    table = (tmp_path / "build/gpu/results.md").read_text()
    assert done.stdout.endswith(table) and table.startswith("Double Ada, compute capability 8.9, driver 580.00")
    layers = table.splitlines()[-1].strip("| ").split(" | ")
    # The doubles have no inspector.
    assert [*layers[:2], *layers[4:]] == ["small_layers", "FP8", "not run", "4", "4 in FP16", "FAILED: inspector"]
    assert all(0 < float(drift) < 0.1 for drift in layers[2:4])
