"""Time and peak memory of whole processes."""

import compileall
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Collection
from functools import cache
from pathlib import Path
from typing import NamedTuple

# A child inherits its parent's peak memory, so each command is started by a small interpreter of its own.
_LAUNCHER = """
import resource, signal, subprocess, sys, time
report, limit, command = sys.argv[1], float(sys.argv[2]), sys.argv[3:]
with open("/proc/self/oom_score_adj", "w") as score:
    score.write("1000")
started = time.perf_counter()
child = subprocess.Popen(command)
signal.signal(signal.SIGALRM, lambda *_: child.kill())  # waiting with a timeout would poll, in steps of 50 ms
signal.alarm(int(limit))
status = child.wait()
seconds = time.perf_counter() - started
status = 124 if seconds >= limit else status
with open(report, "w") as file:
    print(seconds, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024, status, file=file)
"""


class Cost(NamedTuple):
    seconds: float
    megabytes: float
    failure: str | None

    def __str__(self) -> str:
        return self.failure or f"{self.seconds:.{1 if self.seconds > 1 else 2}f} s / {self.megabytes:,.0f} MB"


@cache
def compile_package(home: Path = Path(__file__).parents[1]) -> None:
    """pip compiles what it installs, the peers included. With no bytecode, a checkout would be timed compiling."""
    compileall.compile_dir(home / "onnx_amp", quiet=1)


def measure(
    command: list,
    *,
    repeats: int = 1,
    limit: float = 300,
    before: Callable[[], None] = lambda: None,
    allowed: Collection[int] = (0,),
) -> Cost:
    """The fastest of `repeats` runs, each of which must exit with an `allowed` status. Linux only."""
    compile_package()
    costs = []
    for _ in range(repeats):
        before()
        os.sync()  # or one command pays for writing out the files of the one before
        with tempfile.NamedTemporaryFile("r") as report:
            launcher = [sys.executable, "-S", "-c", _LAUNCHER, report.name, str(limit), *map(str, command)]
            done = subprocess.run(launcher, capture_output=True, text=True, check=True)
            seconds, megabytes, status = map(float, report.read().split())
        if status not in allowed:
            print(f"{command[:4]} failed: {done.stderr.strip()[-300:]}", file=sys.stderr)
            failure = f"over {limit:.0f} s" if status == 124 else "killed" if status < 0 else "failed"
            return Cost(seconds, megabytes, failure)
        costs.append(Cost(seconds, megabytes, None))
    return min(costs)
