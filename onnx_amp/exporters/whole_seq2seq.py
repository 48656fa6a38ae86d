"""Describes an encoder-decoder as three graphs: the encoder, the decoder's first call, and its later steps."""

from dataclasses import dataclass
from typing import Any

from transformers import EncoderDecoderCache

from onnx_amp.exporters.captured import DynamicAxes, ExpectedGeneration, Feeds, Turn, resized_feeds
from onnx_amp.exporters.hub_example import find_example
from onnx_amp.exporters.hub_files import HubFiles
from onnx_amp.exporters.whole_cache import cache_from, cache_keyword, present_outputs, require_keys_and_values
from onnx_amp.exporters.whole_graph import GraphSpec, Tensors, as_tensors, run_in_pytorch
from onnx_amp.exporters.whole_layout import (
    BATCH_DIM,
    CACHE_LENGTH_AXIS,
    DECODER,
    DECODER_LENGTH,
    DECODER_WITH_PAST,
    ENCODED,
    ENCODER,
    ENCODER_LENGTH,
    ENCODER_MASK,
    ENCODER_OUTPUT,
    INPUT_LENGTH,
    PAST,
    PAST_DECODER_LENGTH,
    PRESENT,
    input_fed_by,
)
from onnx_amp.exporters.whole_tokens import TRACED_BATCH, TRACED_LENGTH, made_up_tokens, token_spans
from onnx_amp.options.shapes import spell_shape

_MASK = "attention_mask"
# Each check has a batch size, the input's length as a share of the example's, and the tokens of each decoder call.
_CHECKED = ((3, 0.75, (4, 1, 1, 1, 3)), (1, 2.0, (1, 1, 1)))


def describe_seq2seq(model: Any, files: HubFiles) -> tuple[dict[str, GraphSpec], list[ExpectedGeneration]]:
    """Returns the graphs to trace, by file name, and the generations to check them on."""
    source, has_length = _encoder_example(model, files)
    tokens = made_up_tokens(model.config, TRACED_BATCH, TRACED_LENGTH)
    require_keys_and_values(model, as_tensors(source | {"decoder_input_ids": tokens}))
    encoded = model.get_encoder()(**as_tensors(source))
    features = encoded.last_hidden_state.numpy()
    decode = _Decode(type(encoded), features.shape[-1])
    first = {"input_ids": tokens, ENCODED: features, **_mask_of(source)}
    cache = {name: array for name, array in run_in_pytorch(decode, model, first).items() if name.startswith(PRESENT)}
    # A step has one token, but its length stays dynamic: TensorRT fuses no attention whose query is always one token.
    later = {"input_ids": tokens[:, 1:], **_mask_of(source), **{input_fed_by(name): cache[name] for name in cache}}

    is_shortened = source[model.main_input_name].shape[1] != features.shape[1]
    given = _axes(1, INPUT_LENGTH if is_shortened else ENCODER_LENGTH, has_length)
    source_axes, features_axes = dict.fromkeys(source, given), _axes(1, ENCODER_LENGTH, has_length)
    axes = {ENCODER_MASK: given, ENCODED: features_axes}
    axes |= dict.fromkeys(["input_ids", "logits"], _axes(1, DECODER_LENGTH))
    first_axes, later_axes = dict(axes), dict(axes)
    for name in cache:
        if ".encoder." in name:
            first_axes[name] = later_axes[input_fed_by(name)] = _axes(CACHE_LENGTH_AXIS, ENCODER_LENGTH, has_length)
        else:
            first_axes[name] = _axes(CACHE_LENGTH_AXIS, DECODER_LENGTH)
            later_axes[input_fed_by(name)] = _axes(CACHE_LENGTH_AXIS, PAST_DECODER_LENGTH)
            later_axes[name] = _axes(CACHE_LENGTH_AXIS, f"{PAST_DECODER_LENGTH} + {DECODER_LENGTH}")
    specs = {
        ENCODER: GraphSpec(_encode, source, source_axes | {ENCODER_OUTPUT: features_axes}),
        DECODER: GraphSpec(decode, first, first_axes),
        DECODER_WITH_PAST: GraphSpec(decode, later, later_axes),
    }
    return specs, [_expected_at_sizes(model, source, source_axes, *sizes) for sizes in _CHECKED]


def _encode(model: Any, tensors: Tensors) -> Tensors:
    return {ENCODER_OUTPUT: model.get_encoder()(**tensors).last_hidden_state}


@dataclass(frozen=True)
class _Decode:
    """The `Forward` of both decoder graphs.

    It calls the whole model, since some scale or project between the decoder and the logits.
    """

    encoder_result: Any
    """The class of what the encoder returns."""
    width: int

    def __call__(self, model: Any, tensors: Tensors) -> Tensors:
        own, cross = cache_from(tensors, "decoder."), cache_from(tensors, "encoder.")
        is_first = ENCODED in tensors
        features = tensors[ENCODED] if is_first else self._placeholder_features(tensors[f"{PAST}0.encoder.key"])
        logits = model(
            decoder_input_ids=tensors["input_ids"],
            encoder_outputs=self.encoder_result(last_hidden_state=features),
            **({_MASK: tensors[ENCODER_MASK]} if ENCODER_MASK in tensors else {}),
            **{cache_keyword(model): EncoderDecoderCache(own, cross)},
            use_cache=True,
        ).logits
        sides = {"decoder.": own, "encoder.": cross} if is_first else {"decoder.": own}
        return {"logits": logits, **dict(present_outputs(sides))}

    def _placeholder_features(self, keys: Any) -> Any:
        """Returns zeros in the shape of the encoder's result. Once its keys are cached, only that shape is read."""
        return keys.new_zeros(keys.shape[0], keys.shape[CACHE_LENGTH_AXIS], self.width)


def _encoder_example(model: Any, files: HubFiles) -> tuple[Feeds, bool]:
    """Returns the encoder's inputs, and whether their second axis is a length that varies. Whisper's does not."""
    main = model.main_input_name
    example = find_example(files, model.get_encoder(), main, any_image_size=False)
    source = {main: example.feeds[main]}
    if _MASK in example.feeds and example.feeds[_MASK].shape == source[main].shape[:2]:
        source[_MASK] = example.feeds[_MASK].astype("int64")
    return source, _MASK in source or 1 in example.axes[main]


def _axes(index: int, length: str, varies: bool = True) -> dict[int, str]:
    return {0: BATCH_DIM, index: length} if varies else {0: BATCH_DIM}


def _mask_of(source: Feeds) -> Feeds:
    return {ENCODER_MASK: source[_MASK]} if _MASK in source else {}


def _expected_at_sizes(
    model: Any, example: Feeds, axes: DynamicAxes, batch: int, share: float, lengths: tuple[int, ...]
) -> ExpectedGeneration:
    length = int(example[model.main_input_name].shape[1] * share)
    source = resized_feeds(example, axes, {BATCH_DIM: batch, ENCODER_LENGTH: length, INPUT_LENGTH: length})
    return expected_seq2seq_generation(model, source, lengths)


def expected_seq2seq_generation(model: Any, source: Feeds, lengths: tuple[int, ...] = (2, 1, 1)) -> ExpectedGeneration:
    """Returns what the encoder must give on `source`, and the decoder on as many tokens as each of `lengths`."""
    tokens = made_up_tokens(model.config, len(source[model.main_input_name]), sum(lengths))
    result = model(**as_tensors(source | {"decoder_input_ids": tokens}), use_cache=False)
    turns = [Turn(ENCODER, source, ENCODER_OUTPUT, result.encoder_last_hidden_state.numpy())]
    for span in token_spans(lengths):
        graph = DECODER_WITH_PAST if span.start else DECODER
        turns.append(Turn(graph, {"input_ids": tokens[:, span]}, "logits", result.logits.numpy()[:, span]))
    shape = spell_shape(source[model.main_input_name].shape)
    return ExpectedGeneration(f"{shape} and a prompt of {lengths[0]}", _mask_of(source), turns)
