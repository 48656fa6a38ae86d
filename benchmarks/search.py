"""Conversions whose first plans miss the budget, beside the last release: `python -m benchmarks.search [NAME ...]`.

Each conversion is a whole process, with the full verdict. Phonemes come from espeak-ng, which must be installed. With
--photos, ResNet-50 gets every eighth photo in that folder, and otherwise half of the built-in ones, as the others do.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

import numpy as np
from huggingface_hub import hf_hub_download

import onnx_amp
from benchmarks import subjects
from benchmarks.eight_bit import exported, halves
from benchmarks.processes import Cost, compile_package, measure
from onnx_amp.execution.observers import ShapeObserver, observe
from onnx_amp.graph.cost import count_macs, counted_tensors
from onnx_amp.graph.prepare import prepare
from onnx_amp.graph.walk import name_of
from onnx_amp.text import percent

RELEASE = "3a5fa62"
SENTENCES = 4
HEADER = (
    "| Conversion | Version | Verdict | Drift | Share of MACs | Trials | Whole command | Times as fast |\n"
    "|---|---|---|---:|---:|---:|---:|---:|"
)
INT8 = "--precision", "int8"
WITHIN_2E_2 = "--max-drift", "2e-2"


class Subject(NamedTuple):
    model: Path
    feeds: list[dict]
    flags: tuple[str, ...] = ()


def phonemes() -> list[str]:
    text = files("onnx_amp.samples").joinpath("sentences.txt").read_text(encoding="utf-8")
    commands = (["espeak-ng", "-q", "--ipa", "-v", "en-us", each] for each in text.splitlines()[:SENTENCES])
    return [" ".join(subprocess.check_output(command).decode().split()) for command in commands]


def piper(photos: Path | None) -> Subject:
    voice = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    model, settings = (Path(hf_hub_download("rhasspy/piper-voices", name)) for name in (voice, f"{voice}.json"))
    ids = json.loads(settings.read_text(encoding="utf-8"))["phoneme_id_map"]
    rows = [[ids[each][0] for each in f"^_{'_'.join(text)}_$" if each in ids] for text in phonemes()]
    scales = np.array([0.667, 1, 0.8], np.float32)
    feeds = [{"input": np.array([row]), "input_lengths": np.array([len(row)]), "scales": scales} for row in rows]
    return Subject(model, feeds)


def kokoro(photos: Path | None) -> Subject:
    """Its voice is drawn at random."""
    repository = "onnx-community/Kokoro-82M-v1.0-ONNX"
    model, tokenizer = (Path(hf_hub_download(repository, name)) for name in ("onnx/model.onnx", "tokenizer.json"))
    ids = json.loads(tokenizer.read_text(encoding="utf-8"))["model"]["vocab"]
    rows = [[0, *(ids[each] for each in text if each in ids), 0] for text in phonemes()]
    style = np.random.default_rng(0).normal(0, 0.1, (1, 256)).astype(np.float32)
    feeds = [{"input_ids": np.array([row]), "style": style, "speed": np.ones(1, np.float32)} for row in rows]
    return Subject(model, feeds)


def dino(photos: Path | None) -> Subject:
    model, batch = subjects.published("dino")
    return Subject(model, [dict(np.load(batch))])


def in_int8(recipe: str, photos: Path | None, *flags: str) -> Subject:
    with tempfile.TemporaryDirectory() as scratch:
        seen, _ = halves(recipe, photos, Path(scratch))
        return Subject(exported(recipe), [sample.feeds for sample in seen], (*INT8, *flags))


SUBJECTS = {
    "piper": piper,
    "kokoro": kokoro,
    "dino": dino,
    "vit-int8": lambda photos: in_int8("vit", None, *WITHIN_2E_2),
    "rn50-int8": lambda photos: in_int8("rn50", photos, *WITHIN_2E_2),
    "detr-int8": lambda photos: in_int8("detr", None),
}


def converted_by(commit: str, subject: Subject, samples: Path) -> tuple[onnx_amp.Report, Cost]:
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        package = subprocess.check_output(["git", "archive", commit, "onnx_amp"], cwd=Path(__file__).parents[1])
        subprocess.run(["tar", "-xC", scratch], input=package, check=True)
        compile_package(scratch)
        convert = "-m", "onnx_amp", "convert", subject.model.resolve(), "-o", "converted.onnx", "--data", samples
        command = ["env", "-C", scratch, sys.executable, *convert, "--json", "report.json", *subject.flags]
        cost = measure(command, limit=900, allowed=(0, 1))
        return onnx_amp.Report.load(scratch / "report.json"), cost


def work_of(subject: Subject) -> dict[str, int]:
    """Counts each node's multiply-accumulates on the first sample, so that both versions share one measure."""
    prepared = prepare(subject.model)
    shapes = ShapeObserver(name_of(value) for node in prepared.model.graph for value in counted_tensors(node))
    observe(prepared.model, [shapes], subject.feeds[:1])
    return count_macs(prepared, shapes.shapes)


def cells(report: onnx_amp.Report, cost: Cost, work: dict[str, int]) -> list[str]:
    verdict = f"{report.verdict}, out of time" if any(each.timed_out for each in report.searches) else report.verdict
    lowest = [
        name for name, each in report.plan.nodes.items() if (each.quantisation if report.plan.scheme else each.is_low)
    ]
    share = sum(work.get(name, 0) for name in lowest) / sum(work.values())
    trials = sum(each.trials for each in report.searches)
    return [verdict, f"{report.validation.drift:.1e}", percent(share), str(trials), str(cost)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(SUBJECTS))
    parser.add_argument("--commits", nargs="+", default=[RELEASE, "HEAD"], help="the first is the peer")
    parser.add_argument("--photos", type=Path)
    arguments = parser.parse_args()
    print(HEADER)
    for name in arguments.names:
        subject, peer = SUBJECTS[name](arguments.photos), None
        work = work_of(subject)
        with tempfile.TemporaryDirectory() as samples:
            for index, feeds in enumerate(subject.feeds):
                np.savez(Path(samples, f"{index}.npz"), **feeds)
            for commit in arguments.commits:
                report, cost = converted_by(commit, subject, Path(samples))
                peer = peer or cost
                row = [name, commit, *cells(report, cost, work), f"{peer.seconds / cost.seconds:.1f}"]
                print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
