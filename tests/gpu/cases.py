"""The models that the GPU tests take through `run`. The small ones need no download."""

import os
import subprocess
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from onnx_amp.options.choices import PrecisionName
from tests.generators import encoder_decoder, with_tokenizer
from tests.graphs import normal, parse, saved, weight
from tests.metrics.tasks.yolo import scenes, yolo

PRECISIONS = "fp16", "bf16", "int8", "fp8"
TRANSLATIONS = [
    "translate English to German: The house is wonderful.",
    "translate English to French: I like to read books in the evening.",
    "translate English to German: Good morning, how are you today?",
    "translate English to Romanian: The weather is cold.",
]
WORDS = ["w5 w9 w33 w7", "w41 w12", "w8 w20 w3", "w60 w17 w4 w25 w30"]


class Case(NamedTuple):
    model: str
    precision: PrecisionName
    write: Callable | None = None
    """This writes the model and its samples to a folder, and returns the recipe. A bundled recipe needs none."""
    prompt: str | None = None
    attention_blocks: int | None = None
    """The inspector must show this many fused blocks."""

    def __str__(self):
        return f"{self.model}-{self.precision}"


def _recipe(folder, source, data, more=""):
    (folder / "recipe.toml").write_text(f'source = "{source}"\n[samples]\ndata = "{data}"\n{more}')
    return folder / "recipe.toml"


def _small_layers(folder):
    text = """g (float[n, 32, 8, 8] x) => (float[n, 32] y) {
        c = Conv<pads=[1, 1, 1, 1]>(x, k) r = Relu(c) f = Flatten(r) y = MatMul(f, w) }"""
    saved(parse(text, k=normal(32, 32, 3, 3, scale=1 / 17), w=weight(2048, 32)), folder / "layers.onnx")
    np.savez(folder / "inputs.npz", x=normal(32, 32, 8, 8))
    return _recipe(folder, "layers.onnx", "inputs.npz", "[budget]\nmax_drift = 0.3")  # It lets every precision in.


def _small_detector(folder):
    saved(yolo("raw", metadata=True), folder / "yolo.onnx")
    np.savez(folder / "inputs.npz", images=np.concatenate([each["images"] for each in scenes(2)]))
    return _recipe(folder, "yolo.onnx", "inputs.npz")


def _generator(folder, prompts, most):
    """TensorRT-RTX 1.7 builds T5's merged decoder only for one size of batch."""
    (folder / "prompts.txt").write_text("\n".join(prompts))
    return _recipe(folder, "merged", "prompts.txt", f"batch_size = {len(prompts)}\n[convert]\nmax_new_tokens = {most}")


def _small_merged(folder):
    with_tokenizer(encoder_decoder(folder / "merged", separate=False))
    return _generator(folder, WORDS, 4)


def _t5_merged(folder):
    export = ["export", "onnx", "--model", "google-t5/t5-small", "--task", "text2text-generation-with-past"]
    subprocess.run([os.environ.get("ONNX_AMP_OPTIMUM", "optimum-cli"), *export, folder / "merged"], check=True)
    for name in "decoder_model.onnx", "decoder_with_past_model.onnx":
        (folder / "merged" / name).unlink()
    return _generator(folder, TRANSLATIONS, 16)


CASES = [
    *(Case("small_layers", PrecisionName(precision), _small_layers) for precision in PRECISIONS),
    Case("small_layers", PrecisionName.INT4, _small_layers),
    Case("small_detector", PrecisionName.FP16, _small_detector),
    Case("small_merged", PrecisionName.FP16, _small_merged, WORDS[0]),
    *(Case("rn50", PrecisionName(precision), attention_blocks=0) for precision in PRECISIONS),
    Case("t5", PrecisionName.FP16, attention_blocks=8),
    Case("detr", PrecisionName.FP16),
    Case("t5_merged", PrecisionName.FP16, _t5_merged, TRANSLATIONS[0]),
]
