"""What the weights alone achieve: `python -m benchmarks.proof [RECIPE ...]`, after `make zoo`.

Each model is converted with no samples, then judged on its recipe's samples and built. The zoo's own conversion, which
had those samples, is the peer. The proof's time is a share of what the rest of a whole `onnx_amp convert` takes.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import onnx_amp
from benchmarks.engines import ENGINE, built, shapes_of
from benchmarks.processes import measure
from onnx_amp.analysis.assumptions import InputAssumptions, ranges_of_inputs
from onnx_amp.analysis.dataflow import Dataflow
from onnx_amp.analysis.proof import Prover
from onnx_amp.execution.drivers import load_driver
from onnx_amp.graph.interface import input_specs
from onnx_amp.graph.load import load
from onnx_amp.graph.prepare import collector_paused, prepare
from onnx_amp.pipeline.recipes import load_recipe
from onnx_amp.runtimes.tensorrt.manifest import read_manifest
from onnx_amp.text import percent

MODELS = "minilm", "bert", "gpt2", "t5", "smollm2", "vit", "dino", "whisper", "rn50", "detr"
HEADER = (
    "| Model | Proved | Rescaled products | 16-bit MACs | Drift / with samples | Kernels / with samples | Time |\n"
    "|---|---:|---:|---:|---:|---:|---:|"
)


def seconds_to_prove(source: Path, plan: onnx_amp.Plan, ranges: list[str]) -> float:
    model = prepare(source).model
    flow = Dataflow(model)
    assert flow.constants is not None  # the planner measures them whether or not it proves anything
    with collector_paused():
        started = time.perf_counter()
        Prover(flow, plan, InputAssumptions(ranges_of_inputs([model.graph], ranges))).prove(plan)
        return time.perf_counter() - started


def row(name: str, root: Path, scratch: Path) -> str:
    recipe = load_recipe(name)
    folder, converted = root / recipe.name, scratch / "model.onnx"
    source, peer = folder / "model.onnx", onnx_amp.Report.load(folder / "report.json")
    inputs = input_specs(load(source))
    ranges = [*recipe.input_ranges(inputs), *recipe.options.input_range]
    command = [sys.executable, "-m", "onnx_amp", "convert", source, "-o", converted]
    whole = measure([*command, *(f"--input-range={entry}" for entry in ranges)], repeats=3).seconds
    result = onnx_amp.convert(source, converted, input_range=ranges)
    proving = min(seconds_to_prove(source, result.plan, ranges) for _ in range(3))
    drift = onnx_amp.validate(
        source, converted, recipe.samples(load_driver(source)), runtime="emulated"
    ).validation.drift
    kernels = built(converted, shapes_of(read_manifest(folder / ENGINE))).engine.audit.kernels
    proof = result.report.proof
    cells = [
        recipe.name,
        percent(proof.proved / proof.tensors),
        sum(bool(decision.shifts) for decision in result.plan.nodes.values()),
        percent(result.report.summary.mac_share),
        f"{drift:.1e} / {peer.validation.drift:.1e}",
        f"{len(kernels)} / {len(peer.engine.audit.kernels)}",
        f"+{proving / (whole - proving):.0%}",
    ]
    return f"| {' | '.join(map(str, cells))} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="*", default=MODELS)
    parser.add_argument("--out", type=Path, default=Path("build"), help="the folder that the zoo filled")
    arguments = parser.parse_args()
    print(HEADER)
    for name in arguments.recipes:
        with tempfile.TemporaryDirectory() as scratch:
            print(row(name, arguments.out, Path(scratch)), flush=True)


if __name__ == "__main__":
    main()
