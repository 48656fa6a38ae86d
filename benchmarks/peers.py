"""onnx_amp beside onnxconverter-common, ONNX Runtime's converter and NVIDIA's AutoCast: `make bench`.

Every conversion is a whole process, and all are measured in one run. Prints Markdown, and exits 1 on a missed target.
"""

import argparse
import shutil
import statistics
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort

import onnx_amp
from benchmarks import eight_bit, subjects
from benchmarks.processes import Cost, measure
from onnx_amp.graph.load import model_files
from onnx_amp.rewrite.emulation import emulate
from onnx_amp.runtimes.cpu import CpuRunner
from onnx_amp.runtimes.tensorrt import runner

OURS, OURS_WITH_DATA = "onnx_amp", "onnx_amp --data"
PEERS = {"occ": "onnxconverter-common", "ort": "ONNX Runtime", "autocast": "AutoCast"}
TIMED = ("rn50", "gpt2", "smollm2")
ONNX_AMP = [sys.executable, "-m", "onnx_amp"]


class Bench:
    def __init__(self, autocast_python: str, scratch: Path) -> None:
        self.autocast_python = autocast_python
        self.output = scratch / "out" / "model.onnx"
        self.costs: dict[tuple[str, str], Cost] = {}
        self.drifts: dict[tuple[str, str], float] = {}
        self.targets: list[list[str]] = []
        self.runtimes: set[str] = set()

    def convert(self, name: str, converter: str, model: Path, samples: Path | None = None, **how) -> Cost:
        print(f"== {name}: {converter}", file=sys.stderr, flush=True)
        if converter in PEERS:
            python = self.autocast_python if converter == "autocast" else sys.executable
            command = [python, Path(__file__).with_name("converters.py"), converter, model, self.output]
            command += [samples] if samples else []
        else:
            command = [*ONNX_AMP, "convert", model, "-o", self.output]
            command += ["--data", samples] if converter == OURS_WITH_DATA else []
        self.costs[name, converter] = measure(command, before=self.clear, **how)
        return self.costs[name, converter]

    def clear(self) -> None:
        shutil.rmtree(self.output.parent, ignore_errors=True)
        self.output.parent.mkdir()

    def target(self, what: str, ratio: float | None, *, least: float = 0, most: float = np.inf) -> None:
        bound = f"at least {least:g}" if least else f"at most {most:g}"
        met = "not run" if ratio is None else "yes" if least <= ratio <= most else "**no**"
        self.targets.append([what, "-" if ratio is None else f"{ratio:.2f}", bound, met])

    def ratio(self, field: str, pairs: list[tuple[tuple[str, str], tuple[str, str]]]) -> float | None:
        """The geometric mean of first over second; None unless every run succeeded."""
        costs = [(self.costs.get(first), self.costs.get(second)) for first, second in pairs]
        if any(cost is None or cost.failure for pair in costs for cost in pair):
            return None
        return statistics.geometric_mean(getattr(first, field) / getattr(second, field) for first, second in costs)

    def published_models(self, names: list[str]) -> None:
        columns = ["Model", "Converter", "Drift", "16-bit MACs", "File MB", "Kernels / fused attention / weight MB"]
        rows = []
        for name in names:
            model, samples = subjects.published(name)
            for converter in OURS_WITH_DATA, OURS, *PEERS:
                cost = self.convert(name, converter, model, samples, repeats=2 if name in TIMED else 1)
                figures = ["-"] * 5 if cost.failure else self.judge(name, converter, model, samples)
                title = subjects.MODELS[name] if converter == OURS_WITH_DATA else ""
                rows.append([title, PEERS.get(converter, converter), *figures, str(cost)])
            best = min(self.drifts.get((name, peer), np.inf) for peer in PEERS)
            ours = self.drifts.get((name, OURS_WITH_DATA), np.inf)
            self.target(f"{subjects.MODELS[name]}: our drift with data over the best peer's", ours / best, most=1.25)
        print_table([*columns, "GPU ms", "Time / peak memory"], rows, without="GPU ms" if runner.unavailable() else "")
        for ours, peer, speed in (OURS, "occ", 3), (OURS_WITH_DATA, "autocast", 5):
            pairs = [((name, peer), (name, ours)) for name in TIMED]
            self.target(f"{PEERS[peer]}'s time over that of {ours}", self.ratio("seconds", pairs), least=speed)
            self.target(f"{PEERS[peer]}'s memory over that of {ours}", self.ratio("megabytes", pairs), least=2)

    def judge(self, name: str, converter: str, model: Path, samples: Path) -> list[str]:
        size = f"{sum(path.stat().st_size for path in model_files(self.output)) / 1e6:.0f}"
        try:
            onnx.checker.check_model(self.output, full_check=True)
            with CpuRunner(self.output):
                pass
        except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, onnx_amp.InputError):
            return ["invalid", "-", size, "-", "-"]
        report = onnx_amp.validate(model, self.output, samples, runtime="emulated")
        self.runtimes.add(report.validation.runtime)
        self.drifts[name, converter] = drift = report.validation.drift
        shown = f"{drift:.1e}" if report.passed else f"**{drift:.1e}**"
        return [shown, f"{report.summary.mac_share:.0%}", size, *self.engine(samples)]

    def engine(self, samples: Path) -> list[str]:
        path = self.output.with_suffix(".engine")
        try:
            built = onnx_amp.build(self.output, path, data=samples).engine
        except onnx_amp.OnnxAmpError as error:
            print(error, file=sys.stderr)
            return ["not built", "-"]
        self.runtimes.add(built.manifest.runtime)
        audit = built.audit
        listed = f"{len(audit.kernels)} / {audit.fused_attention} / {audit.weight_bytes / 1e6:.0f}" if audit else "-"
        timed = None if runner.unavailable() else onnx_amp.bench([path], data=samples).timings[0]
        return [listed, f"{timed.median_ms:.2f}" if timed else "-"]

    def large_graphs(self) -> None:
        large = subjects.three_gibibytes()
        models = {"3 GiB": large, "10,000 nodes": subjects.chain(10_000), "100,000 nodes": subjects.chain(100_000)}
        rows = [
            [
                name,
                *(
                    str(self.convert(name, each, model, limit=90, repeats=1 + (each in (OURS, "occ"))))
                    for each in (OURS, *PEERS)
                ),
            ]
            for name, model in models.items()
        ]
        copy = ["cp", "--reflink=never", *model_files(large), self.output.parent]
        self.costs["3 GiB", "cp"] = measure(copy, before=self.clear, repeats=2)
        rows.append(["`cp` of the 3 GiB", str(self.costs["3 GiB", "cp"]), "", "", ""])
        print_table(["Time / peak memory", OURS, *PEERS.values()], rows)
        ours, chain = ("3 GiB", OURS), ("100,000 nodes", OURS)
        self.target("3 GiB: our time over `cp`'s", self.ratio("seconds", [(ours, ("3 GiB", "cp"))]), most=3)
        self.target(
            "3 GiB: our peak memory, MB", None if self.costs[ours].failure else self.costs[ours].megabytes, most=400
        )
        for what, other, most in ("10,000", ("10,000 nodes", OURS), 12), (PEERS["occ"], ("100,000 nodes", "occ"), 3):
            self.target(
                f"100,000 nodes: our time over that of {what}", self.ratio("seconds", [(chain, other)]), most=most
            )

    def overheads(self) -> None:
        emulation = [emulator_over_plain(*subjects.published(name)) for name in TIMED]
        self.target("An emulated run's time over a plain FP32 run's", statistics.geometric_mean(emulation), most=2.5)

        model, samples = subjects.published("rn50")
        for copies in 2, 20:
            folder = self.output.parent.with_name(f"{copies}-batches")
            folder.mkdir()
            for index in range(copies):
                shutil.copy(samples, folder / f"{index}.npz")
            self.convert(f"{copies} batches", OURS_WITH_DATA, model, folder)
        pair = ("20 batches", OURS_WITH_DATA), ("2 batches", OURS_WITH_DATA)
        self.target("Peak memory with 10 times the samples", self.ratio("megabytes", [pair]), most=1.2)

        helping = measure([*ONNX_AMP, "--help"], repeats=10)
        importing = measure([sys.executable, "-c", "import typer"], repeats=10)
        self.target("`--help`'s time over that of importing typer", helping.seconds / importing.seconds, most=2)


def emulator_over_plain(model: Path, samples: Path) -> float:
    """The plain run has all of ONNX Runtime's optimisations. Loading is left out of both."""

    def fastest(run) -> float:
        times = []
        for _ in range(4):
            started = time.perf_counter()
            run()
            times.append(time.perf_counter() - started)
        return min(times)

    feeds = dict(np.load(samples))
    with CpuRunner(emulate(onnx_amp.convert(model, data=samples).model)) as emulated:
        emulating = fastest(lambda: emulated.infer(feeds))
    session = ort.InferenceSession(model, providers=["CPUExecutionProvider"])
    return emulating / fastest(lambda: session.run(None, feeds))


def print_table(columns: list[str], rows: list[list[str]], without: str = "") -> None:
    for row in columns, ["---"] * len(columns), *rows:
        print(f"| {' | '.join(cell for cell, column in zip(row, columns, strict=True) if column != without)} |")
    print(flush=True)


def main() -> None:
    parts = ["models", "large", "overheads", "8-bit"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--autocast-python", default=".venv-autocast/bin/python")
    parser.add_argument("--models", nargs="+", choices=subjects.MODELS, default=list(subjects.MODELS))
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", onnx_amp.OnnxAmpWarning)
    subjects.HOME.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=subjects.HOME) as scratch:
        bench = Bench(arguments.autocast_python, Path(scratch))
        if "models" in arguments.parts:
            bench.published_models(arguments.models)
        if "large" in arguments.parts:
            bench.large_graphs()
        if "overheads" in arguments.parts:
            bench.overheads()
    if "8-bit" in arguments.parts:
        eight_bit.main(["--modelopt-python", arguments.autocast_python])
    print_table(["Target", "Measured", "Bound", "Met"], bench.targets)
    print(f"Drift and engines from: {'; '.join(sorted(bench.runtimes)) or 'nothing'}.")
    if any(row[-1] == "**no**" for row in bench.targets):
        sys.exit("A target was missed.")


if __name__ == "__main__":
    main()
