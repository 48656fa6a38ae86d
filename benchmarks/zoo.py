"""Every recipe, end to end: `python -m benchmarks.zoo [RECIPE ...]` prints one Markdown table.

Flags that are not listed below, such as `--precision bf16`, go to `onnx_amp run`.
"""

import argparse
import subprocess
import sys
from pathlib import Path

from onnx_amp.operations.recipe import recipe_paths
from onnx_amp.reports.engines import engines_of, kernel_count
from onnx_amp.reports.report import Report

COLUMNS = {
    "Recipe": "---",
    "Verdict": "---",
    "Drift": "---:",
    "With FP16 sums": "---:",
    "16-bit MACs": "---:",
    "FP32 MB": "---:",
    "Mixed MB": "---:",
    "Engine MB": "---:",
    "Kernels": "---:",
    "Fused attention": "---:",
    "Task metric": "---",
}
TASK_METRICS = ("map-vs-fp32", "few-shot", "accuracy", "next-token", "top1", "neighbours")
"""The first of these that a report has is shown."""


def run(name: str, folder: Path, flags: list[str]) -> int:
    """One process a recipe, so that memory is returned and a crash costs one row."""
    print(f"== {name}", file=sys.stderr, flush=True)
    (folder / "report.json").unlink(missing_ok=True)  # an old report must not stand for this run
    command = [sys.executable, "-m", "onnx_amp", "run", name, "--out", str(folder), *flags]
    return subprocess.run(command, stdout=sys.stderr, check=False).returncode


def row(name: str, report: Report | None) -> list[str]:
    if report is None:
        return [name, "no report", *["-"] * (len(COLUMNS) - 2)]
    kernels = kernel_count(report)
    fused = sum(engine.audit.fused_attention for engine in engines_of(report).values() if engine.audit)
    sizes = [report.files.get(role) for role in ("source", "model", "engine")]
    return [
        name,
        report.verdict,
        f"{report.validation.drift:.1e}" if report.validation else "-",
        f"{report.validation.low_sums.drift:.1e}" if report.validation and report.validation.low_sums else "-",
        f"{report.summary.mac_share:.1%}" if report.summary else "-",
        *(f"{file.size / 1e6:.0f}" if file and file.size else "-" for file in sizes),
        *(["-", "-"] if kernels is None else [str(kernels), str(fused)]),
        task_metric(report),
    ]


def task_metric(report: Report) -> str:
    validation = report.validation
    results = [*filter(None, [validation.task]), *validation.outputs] if validation else []
    found = (f"{name} {each.metrics[name].text}" for name in TASK_METRICS for each in results if name in each.metrics)
    return next(found, "-")


def print_table(reports: dict[str, Report | None]) -> None:
    for cells in (COLUMNS, COLUMNS.values(), *(row(name, report) for name, report in reports.items())):
        print(f"| {' | '.join(cells)} |")
    done = [report for report in reports.values() if report]
    runtimes = sorted({report.validation.runtime for report in done if report.validation})
    builders = sorted({engine.manifest.runtime for report in done for engine in engines_of(report).values()})
    print(f"\nDrift measured on: {'; '.join(runtimes) or 'nothing'}.", end=" ")
    print(f"Engines built by: {'; '.join(builders) or 'nothing'}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--out", type=Path, default=Path("build"), help="each recipe gets a folder in it")
    parser.add_argument("--table-only", action="store_true", help="read the reports of an earlier run")
    arguments, rest = parser.parse_known_args()
    first_flag = next((index for index, word in enumerate(rest) if word.startswith("-")), len(rest))
    names, flags = rest[:first_flag] or list(recipe_paths()), rest[first_flag:]

    reports, statuses = {}, []
    for name in names:
        folder = arguments.out / Path(name).stem
        if not arguments.table_only:
            statuses.append(run(name, folder, flags))
        path = folder / "report.json"
        reports[name] = Report.load(path) if path.is_file() else None
    print_table(reports)
    if any(statuses) or not all(report and report.passed for report in reports.values()):
        sys.exit("Not every recipe passed.")


if __name__ == "__main__":
    main()
