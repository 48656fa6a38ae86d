"""Lists Optimum's names for a generator's files, tensors and axes. Nothing here imports torch."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from onnx_amp.graph.interface import TensorSpec

CAUSAL = "model.onnx"
ENCODER = "encoder_model.onnx"
DECODER = "decoder_model.onnx"
DECODER_WITH_PAST = "decoder_with_past_model.onnx"
GRAPHS = (CAUSAL, ENCODER, DECODER, DECODER_WITH_PAST)
GENERATION_CONFIG = "generation_config.json"

PAST = "past_key_values."
PRESENT = "present."
ENCODER_OUTPUT = "last_hidden_state"
ENCODED = "encoder_hidden_states"
ENCODER_MASK = "encoder_attention_mask"

BATCH_DIM = "batch_size"
LENGTH = "sequence_length"
PAST_LENGTH = "past_sequence_length"
ENCODER_LENGTH = "encoder_sequence_length"
DECODER_LENGTH = "decoder_sequence_length"
PAST_DECODER_LENGTH = "past_decoder_sequence_length"
INPUT_LENGTH = "encoder_input_length"
"""The length of an input that the encoder shortens, such as a sound."""
CACHE_LENGTH_AXIS = 2

_LAYER = re.compile(r"\.(\d+)\.")


def input_fed_by(output: str) -> str:
    """Returns the input of a later call that this output goes to."""
    return ENCODED if output == ENCODER_OUTPUT else output.replace(PRESENT, PAST, 1)


def summarise_layers(specs: Sequence[TensorSpec]) -> list[str]:
    """Returns one line for each run of layers that are alike: "present.{0..29}.key: float32[...]"."""
    layers: dict[TensorSpec, list[int]] = {}
    for spec in specs:
        template = replace(spec, name=_LAYER.sub(".{}.", spec.name))
        layers.setdefault(template, []).extend(map(int, _LAYER.findall(spec.name)))
    return [
        str(replace(spec, name=spec.name.format(run))) for spec, seen in layers.items() for run in _spell_runs(seen)
    ]


def _spell_runs(numbers: list[int]) -> list[str]:
    """Spells each run of consecutive numbers, as in "{0..29}" or "31". With no numbers, it gives one empty text."""
    runs = [[number for _, number in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
    return [f"{{{run[0]}..{run[-1]}}}" if len(run) > 1 else str(run[0]) for run in runs] or [""]
