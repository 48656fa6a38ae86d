"""The 16-bit search on speech models, whose first plans miss the budget: `python -m benchmarks.search [MODEL ...]`.

The peer is an earlier commit of onnx_amp, by default the last release. Each conversion is a whole process, with the
default budget and time limit, and is judged by drift, as the release has no tasks. Phonemes come from espeak-ng, which
must be installed.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from importlib.resources import files
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

import onnx_amp
from benchmarks.processes import compile_package, measure
from benchmarks.subjects import HOME
from onnx_amp.samples.speech import babble
from onnx_amp.text import percent

RELEASE = "2ca52bf"
SAMPLES = 4
HEADER = (
    "| Model | Version | Verdict | Drift | 16-bit MACs | Trials | Search | Whole command |\n"
    "|---|---|---|---:|---:|---:|---:|---:|"
)
Subject = tuple[Path, list[dict]]


def phonemes() -> list[str]:
    sentences = files("onnx_amp.samples").joinpath("sentences.txt").read_text(encoding="utf-8").splitlines()
    said = (subprocess.check_output(["espeak-ng", "-q", "--ipa", "-v", "en-us", each]) for each in sentences[:SAMPLES])
    return [" ".join(each.decode().split()) for each in said]


def piper() -> Subject:
    voice = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    model, settings = (Path(hf_hub_download("rhasspy/piper-voices", name)) for name in (voice, f"{voice}.json"))
    ids = json.loads(settings.read_text(encoding="utf-8"))["phoneme_id_map"]
    rows = [[ids[each][0] for each in f"^_{'_'.join(text)}_$" if each in ids] for text in phonemes()]
    scales = np.array([0.667, 1, 0.8], np.float32)
    return model, [{"input": np.array([row]), "input_lengths": np.array([len(row)]), "scales": scales} for row in rows]


def kokoro() -> Subject:
    """Its voice is drawn at random."""
    repository = "onnx-community/Kokoro-82M-v1.0-ONNX"
    model, tokenizer = (Path(hf_hub_download(repository, name)) for name in ("onnx/model.onnx", "tokenizer.json"))
    ids = json.loads(tokenizer.read_text(encoding="utf-8"))["model"]["vocab"]
    rows = [[0, *(ids[each] for each in text if each in ids), 0] for text in phonemes()]
    style = np.random.default_rng(0).normal(0, 0.1, (1, 256)).astype(np.float32)
    return model, [{"input_ids": np.array([row]), "style": style, "speed": np.ones(1, np.float32)} for row in rows]


def wav2vec2() -> Subject:
    model = HOME / "wav2vec2" / "model.onnx"
    if not model.exists():
        onnx_amp.export("hf:facebook/wav2vec2-base-960h", output=model)
    return model, [{"input_values": ((wave - wave.mean()) / wave.std())[None]} for wave in map(babble, range(SAMPLES))]


SUBJECTS = {"piper": piper, "kokoro": kokoro, "wav2vec2": wav2vec2}


def row(commit: str, model: Path, samples: Path, scratch: Path) -> list[str]:
    """`scratch` holds that commit's package."""
    path = scratch / "report.json"
    convert = "-m", "onnx_amp", "convert", model.resolve(), "-o", scratch / "converted.onnx", "--data", samples
    flags = ["--json", path] if commit == RELEASE else ["--json", path, "--task", "none"]
    cost = measure(["env", "-C", scratch, sys.executable, *convert, *flags], limit=900, allowed=(0, 1))
    report = onnx_amp.Report.load(path)
    search, drift, share = report.search, report.validation.drift, percent(report.summary.mac_share)
    searched = ["0", "-"] if search is None else [str(search.trials), f"{search.seconds:.0f} s"]
    verdict = f"{report.verdict}, out of time" if search and search.timed_out else report.verdict
    return [verdict, f"{drift:.1e}", share, *searched, str(cost)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(SUBJECTS))
    parser.add_argument("--commits", nargs="+", default=["HEAD", RELEASE])
    arguments = parser.parse_args()
    print(HEADER)
    for name in arguments.models:
        model, feeds = SUBJECTS[name]()
        for commit in arguments.commits:
            with tempfile.TemporaryDirectory() as folder:
                scratch = Path(folder)
                (samples := scratch / "samples").mkdir()
                for index, each in enumerate(feeds):
                    np.savez(samples / f"{index}.npz", **each)
                package = subprocess.check_output(["git", "archive", commit, "onnx_amp"], cwd=Path(__file__).parents[1])
                subprocess.run(["tar", "-xC", scratch], input=package, check=True)
                compile_package(scratch)
                print(f"| {' | '.join([name, commit, *row(commit, model, samples, scratch)])} |", flush=True)


if __name__ == "__main__":
    main()
