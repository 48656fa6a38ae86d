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
from benchmarks.zoo import task_metric
from onnx_amp.execution.drivers import load_driver
from onnx_amp.pipeline.recipes import load_recipe
from onnx_amp.samples import Samples
from onnx_amp.samples.media_files import SUFFIXES

HEADER = (
    "| Model | Type | Converter | 8-bit MACs | Drift | Task metric | Kernels / weight MB | Time / peak memory |\n"
    "|---|---|---|---:|---:|---|---:|---:|"
)
_LONGEST = 900  # seconds


def judged(source: Path, converted: Path, held_out: Samples) -> list[str]:
    try:
        report = onnx_amp.validate(source, converted, held_out, runtime="emulated", target="onnxruntime")
    except onnx_amp.InputError as error:
        print(error, file=sys.stderr)
        return ["-", "invalid", "-", "-"]
    try:
        audit = onnx_amp.build(converted, data=held_out).engine.audit
        engine = f"{len(audit.kernels)} / {audit.weight_bytes / 1e6:.0f}"
    except onnx_amp.InputError as error:
        print(error, file=sys.stderr)
        engine = "does not build"
    same = report.validation.outputs[0].metrics.get("top1")
    metric = f"top1 {same.text}" if same else task_metric(report)
    return [f"{report.summary.eight_bit_share:.0%}", f"{report.validation.drift:.1e}", metric, engine]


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
        ours = [sys.executable, "-m", "onnx_amp", "convert", source, "-o", output, "--precision", kind, "--data", given]
        commands = {
            "onnx_amp": ours,
            "onnx_amp, no budget": [*ours, "--max-drift", "inf"],
            "ModelOpt": [
                arguments.modelopt_python,
                Path(__file__).with_name("converters.py"),
                kind,
                source,
                output,
                given,
            ],
        }
        if arguments.no_budget:
            del commands["onnx_amp"]
        if not arguments.modelopt_python:
            commands = {"onnx_amp": ours}
        for converter, command in commands.items():
            cost = measure(command, limit=_LONGEST)
            figures = ["-"] * 4 if cost.failure else judged(source, output, held_out)
            print(f"| {' | '.join([name, kind.upper(), converter, *figures, str(cost)])} |", flush=True)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="*", default=["rn50", "vit", "minilm", "detr"])
    parser.add_argument("--modelopt-python", help="without it, only our conversions at the default budget are made")
    parser.add_argument("--types", nargs="+", choices=["int8", "fp8"], default=["int8", "fp8"])
    parser.add_argument("--photos", type=Path, help="a folder of photos, in place of the built-in ones")
    parser.add_argument("--no-budget", action="store_true", help="only the conversions that quantise everything")
    arguments = parser.parse_args(argv)
    print(HEADER)
    for name in arguments.recipes:
        with tempfile.TemporaryDirectory() as scratch:
            compare(name, arguments, Path(scratch))


if __name__ == "__main__":
    main()
