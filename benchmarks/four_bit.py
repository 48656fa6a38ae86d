"""4-bit weights beside ONNX Runtime's own quantiser: `python -m benchmarks.four_bit FOLDER`.

FOLDER is a causal language model as Optimum exports it. Each converter is a whole process, and packs every layer that
it can in symmetric blocks of 64. All are judged on the emulator, at every position of texts that none of them saw.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from benchmarks.processes import measure
from onnx_amp.execution.emulator import Emulator
from onnx_amp.graph.interface import input_specs
from onnx_amp.graph.load import model_files
from onnx_amp.graph.prepare import prepare
from onnx_amp.samples import builtin

HERE = Path(__file__).parent
HEADER = "| Converter | File MB | KL | Next tokens kept | Time / peak memory |\n|---|---:|---:|---:|---:|"
_LONGEST = 1800  # seconds


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(1, keepdims=True))


def next_tokens(graph: Path, texts: list[np.ndarray]) -> np.ndarray:
    """Returns the log-probabilities of the token after each position."""
    prepared = prepare(graph)
    specs, found = input_specs(prepared.model), []
    empty = {each.name: np.zeros((1, each.shape[1], 0, each.shape[3]), "f") for each in specs if len(each.shape) == 4}
    with Emulator(prepared) as runner:
        for ids in texts:
            made = {"input_ids": ids, "attention_mask": np.ones_like(ids), "position_ids": np.arange(ids.size)[None]}
            feeds = {each.name: (made | empty)[each.name] for each in specs}
            found.append(log_softmax(runner.infer(feeds)["logits"][0]))
    return np.concatenate(found)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--texts", type=Path, default=Path(builtin.__file__).with_name("sentences.txt"))
    arguments = parser.parse_args(argv)
    source, tokenizer = arguments.folder / "model.onnx", Tokenizer.from_file(str(arguments.folder / "tokenizer.json"))
    texts = [np.array([tokenizer.encode(line).ids]) for line in (HERE / "paragraphs.txt").read_text().splitlines()]
    exact = next_tokens(source, texts)
    print(f"{len(exact):,} positions; the source has {sum(f.stat().st_size for f in model_files(source)) / 1e6:.0f} MB")
    print(HEADER)
    with tempfile.TemporaryDirectory() as scratch:
        output = Path(scratch, "converted/model.onnx")
        convert = [sys.executable, "-m", "onnx_amp", "convert", arguments.folder]
        ours = [*convert, "-o", output.parent, "--data", arguments.texts]
        peer = [sys.executable, HERE / "converters.py"]
        commands = {
            "onnx_amp, `--max-drift inf`": [*ours, "--precision", "int4", "--max-drift", "inf"],
            "onnx_amp, `int8 --weights-only`": [*ours, "--precision", "int8", "--weights-only"],
            "ONNX Runtime": [*peer, "matmulnbits", source, output],
            "Rounding to nearest": [*peer, "nearest", source, output],
        }
        for name, command in commands.items():
            cost, figures = measure(command, limit=_LONGEST), ["-"] * 3
            if not cost.failure:
                found, size = next_tokens(output, texts), sum(file.stat().st_size for file in model_files(output))
                divergence = (np.exp(exact) * (exact - found)).sum(1).mean()
                kept = np.mean(exact.argmax(1) == found.argmax(1))
                figures = [f"{size / 1e6:.0f}", f"{divergence:.3f}", f"{kept:.1%}"]
            print(f"| {' | '.join([name, *figures, str(cost)])} |", flush=True)


if __name__ == "__main__":
    main()
