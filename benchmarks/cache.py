"""What the cache saves: `python -m benchmarks.cache [MODEL]` times `onnx_amp run` as whole processes."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

TARGET_SECONDS = 5


def timed_run(model: str, scratch: Path, *flags: str) -> tuple[float, list[str]]:
    """The seconds that it took, and the stages that the cache served."""
    places = "--out", str(scratch / "out"), "--cache-dir", str(scratch / "cache")
    command = [sys.executable, "-m", "onnx_amp", "run", model, *places, *flags]
    start = time.perf_counter()
    result = subprocess.run(command, capture_output=True, text=True)
    seconds = time.perf_counter() - start
    if result.returncode:
        sys.exit(result.stdout + result.stderr)
    stages = json.loads((scratch / "out/report.json").read_text(encoding="utf-8"))["stages"]
    return seconds, [stage["name"] for stage in stages if stage["outcome"] == "cached"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="rn50")
    parser.add_argument("--repeats", type=int, default=5, help="of the cached run")
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        rows = {
            "Empty cache": [timed_run(arguments.model, scratch)],
            "Changed budget": [timed_run(arguments.model, scratch, "--max-drift", "0.02")],
            "Nothing changed": [timed_run(arguments.model, scratch) for _ in range(arguments.repeats)],
        }
    print("| Run | Seconds | From the cache |\n|---|---:|---|")
    medians = {name: statistics.median(seconds for seconds, _ in runs) for name, runs in rows.items()}
    for name, runs in rows.items():
        print(f"| {name} | {medians[name]:.1f} | {', '.join(runs[-1][1]) or 'nothing'} |")
    if medians["Nothing changed"] >= TARGET_SECONDS:
        sys.exit(f"A cached rerun should take under {TARGET_SECONDS} seconds.")


if __name__ == "__main__":
    main()
