"""INT8 and FP8 beside NVIDIA ModelOpt: `python -m benchmarks.eight_bit --modelopt-python PYTHON`.

Each converter gets every other batch of a recipe's samples, and is judged on the rest. With --photos, the image models
get every eighth photo in that folder. Each conversion is a whole process, and ours includes its search and validation.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np

import onnx_amp
from benchmarks import subjects
from benchmarks.processes import measure
from onnx_amp.execution.drivers import load_driver
from onnx_amp.pipeline.recipes import load_recipe
from onnx_amp.samples.media_files import SUFFIXES
from onnx_amp.samples.sample import Samples

HEADER = (
    "| Model | Type | Converter | 8-bit MACs | Drift | Keeps | Our verdict | Kernels / fused attention / weight MB "
    "| MB moved / in FP16 | Time / peak memory |\n|---|---|---|---:|---:|---|---|---:|---:|---:|"
)
_LONGEST = 900  # seconds


def judged(source: Path, converted: Path, held_out: Samples, plan: Path | None) -> list[str]:
    try:
        report = onnx_amp.validate(source, converted, held_out, runtime="emulated", target="onnxruntime")
    except onnx_amp.InputError as error:
        print(error, file=sys.stderr)
        return ["-", "invalid", *["-"] * 4]
    for check in report.checks_that("failed"):
        print(f"{check.name}: {check.detail}", file=sys.stderr)
    measured = [f"{report.summary.eight_bit_share:.0%}", f"{report.validation.drift:.1e}", kept(report)]
    return [*measured, report.verdict, *built(converted, held_out, plan)]


def kept(report: onnx_amp.Report) -> str:
    """A model's last output is its answer: the logits, or the embedding."""
    figures = report.validation.outputs[-1].metrics | (report.validation.task.metrics if report.validation.task else {})
    name = next(name for name in ("map-vs-fp32", "top1", "cosine") if name in figures)
    return f"{name} {figures[name].value:.4f}" if name == "cosine" else f"{name} {figures[name].text}"


def built(converted: Path, samples: Samples, plan: Path | None) -> list[str]:
    """The engine is for the shapes of one batch."""
    try:
        engine = onnx_amp.build(converted, data=samples.subset([0]), plan=plan).engine
    except onnx_amp.InputError as error:
        print(error, file=sys.stderr)
        return ["does not build", "-"]
    audit, both = engine.audit, engine.beside_fp16
    if audit.not_quantised or audit.fused_attention < audit.attention_blocks:
        print(f"Not in 8-bit kernels: {audit.not_quantised}. Not fused: {audit.unfused}", file=sys.stderr)
    moved = f"{both.own.moved_bytes / 1e6:.0f} / {both.fp16.moved_bytes / 1e6:.0f}" if both else "-"
    return [f"{len(audit.kernels)} / {audit.fused_attention} / {audit.weight_bytes / 1e6:.0f}", moved]


def split(photos: Path, scratch: Path) -> list[Path]:
    """Two folders of links: to every eighth photo, and to the others."""
    folders = [scratch / "seen", scratch / "held-out"]
    for folder in folders:
        folder.mkdir()
    files = sorted(file for file in photos.rglob("*") if file.suffix.lower() in SUFFIXES["image"])
    for index, file in enumerate(files):
        (folders[index % 8 != 0] / f"{index}{file.suffix}").symlink_to(file.resolve())
    return folders


def exported(name: str) -> Path:
    source = subjects.HOME / f"{name}-exported" / "model.onnx"
    if not source.exists():
        onnx_amp.export(name, output=source)
    return source


def halves(name: str, photos: Path | None, scratch: Path) -> list[Samples]:
    """Returns the samples that a converter gets, and those that judge it."""
    recipe, driver = load_recipe(name), load_driver(exported(name))
    if photos and recipe.preprocessor.modality == "image":
        return [recipe.samples(driver, folder) for folder in split(photos, scratch)]
    samples = recipe.samples(driver)
    return [samples.subset(range(start, len(samples), 2)) for start in (0, 1)]


def compare(name: str, arguments: argparse.Namespace, scratch: Path) -> None:
    source, (seen, held_out) = exported(name), halves(name, arguments.photos, scratch)
    given, output = scratch / "samples", scratch / "converted.onnx"
    given.mkdir()
    for index, sample in enumerate(seen):
        np.savez(given / f"{index}.npz", **sample.feeds)
    for kind in arguments.types:
        convert = sys.executable, "-m", "onnx_amp", "convert", source, "-o", output, "--precision", kind
        plan, peer = scratch / f"{kind}.json", Path(__file__).with_name("converters.py")
        commands = {"onnx_amp": ([*convert, "--data", given, "--save-plan", plan], plan)}
        if arguments.modelopt_python:
            commands["ModelOpt"] = [arguments.modelopt_python, peer, kind, source, output, given], None
        for converter, (command, saved_plan) in commands.items():
            cost = measure(command, limit=_LONGEST)
            figures = ["-"] * 6 if cost.failure else judged(source, output, held_out, saved_plan)
            print(f"| {' | '.join([name, kind.upper(), converter, *figures, str(cost)])} |", flush=True)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="*", default=["rn50", "vit", "dino", "minilm", "detr"])
    parser.add_argument("--modelopt-python", help="without it, only our conversions are made")
    parser.add_argument("--types", nargs="+", choices=["int8", "fp8"], default=["int8", "fp8"])
    parser.add_argument("--photos", type=Path, help="a folder of photos, in place of the built-in ones")
    arguments = parser.parse_args(argv)
    print(HEADER)
    for name in arguments.recipes:
        with tempfile.TemporaryDirectory() as scratch:
            compare(name, arguments, Path(scratch))


if __name__ == "__main__":
    main()
