"""Preprocesses samples as a transformers model's own files describe."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnx_amp.errors import InputError, import_extra
from onnx_amp.exporters.hub_files import HubFiles
from onnx_amp.exporters.image_preprocess import IMAGE_INPUT
from onnx_amp.exporters.placement import measure_placement
from onnx_amp.exporters.preprocess import AUDIO_RATE, Modality, Placement, Text, Tokens, padded_batch
from onnx_amp.exporters.quiet import blamed_on_input, step
from onnx_amp.exporters.text_limits import finite_limit, position_limit
from onnx_amp.graph.interface import TensorSpec

# With another backend, the pixels would depend on whether torchvision happens to be installed.
LOADERS: dict[Modality, tuple[str, dict[str, Any]]] = {
    "text": ("AutoTokenizer", {}),
    "image": ("AutoImageProcessor", {"backend": "pil"}),
    "audio": ("AutoFeatureExtractor", {}),
}
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "vocab.txt", "vocab.json", "spiece.model")
_TOKEN_TYPES = "token_type_ids"
_ANSWER_ROOM = 32  # A generator writes this many tokens by default.
_FRAMES_A_SECOND = 100  # This is the frame rate of a filter bank.


def hub_preprocessor(files: HubFiles, max_length: int | None = None) -> "HubPreprocessor | None":
    """Returns the model's own preprocessor, or None when it came without a tokenizer or a processor."""
    if settings := _processor_settings(files):
        return HubPreprocessor(files, "audio" if "sampling_rate" in settings else "image")
    if has_tokenizer(files):
        return HubPreprocessor(files, "text", max_length)
    return None


def _processor_settings(files: HubFiles) -> Any:
    processors = files.settings("processor_config.json") or {}
    return (
        files.settings("preprocessor_config.json")
        or processors.get("image_processor")
        or processors.get("feature_extractor")
    )


def has_tokenizer(files: HubFiles) -> bool:
    return any((files.folder / name).is_file() for name in _TOKENIZER_FILES)


@dataclass(eq=False)
class HubPreprocessor:
    """A `Preprocessor` that calls the model's own tokenizer, image processor or feature extractor."""

    files: HubFiles
    modality: Modality
    max_length: int | None = None
    """The most tokens of each text, where a recipe sets that."""
    image_size: tuple[int, int] | None = None
    """The height and width that every image is stretched to, in place of the processor's own resizing."""
    is_chat: bool = False
    fixed_length: int | None = None
    """The one length that the graph takes, if its sequence axis is static."""
    takes_token_types: bool = False
    _placements: dict[tuple[int, int], Placement] = field(default_factory=dict)

    def __call__(self, items: Sequence[Any]) -> dict[str, NDArray[Any]]:
        with blamed_on_input(f"Cannot preprocess the samples for {self.files.location}"):
            if self.modality == "text":
                batch = self._encode_texts(items)
            elif self.modality == "image":
                batch = self._encode_images(items)
            else:
                batch = self.processor(list(items), return_tensors="np", **self.call_keywords)
        arrays = {name: np.asarray(array) for name, array in batch.items()}
        return {name: a.astype(np.float32) if a.dtype == np.float64 else a for name, a in arrays.items()}

    @cached_property
    def processor(self) -> Any:
        """Returns transformers' own tokenizer, image processor or feature extractor, which is loaded on first use."""
        folder = self.files.folder  # A download is a step of its own, with its own errors.
        loader, settings = LOADERS[self.modality]
        with step("Loading the preprocessor"), blamed_on_input(f"Cannot load {self.files.location}"):
            transformers = import_extra("transformers", "export")
            processor = getattr(transformers, loader).from_pretrained(
                folder, trust_remote_code=self.files.with_code, **settings
            )
        if self.modality == "text":
            # The graph counts positions from the left, and the mask hides whichever token pads.
            processor.padding_side = "right"
            processor.pad_token = processor.pad_token or processor.eos_token or processor.unk_token
        return processor

    @property
    def call_keywords(self) -> dict[str, Any]:
        """Returns what the processor is called with, besides the batch."""
        if self.modality == "image":
            return self._resize_keywords()
        if self.modality == "audio":
            # A spectrogram model such as Whisper has a fixed window, which its extractor pads to.
            padding = "max_length" if hasattr(self.processor, "n_samples") else True
            return {"sampling_rate": self.sampling_rate, "padding": padding}
        return {
            "padding": "max_length" if self.fixed_length else "longest",
            "truncation": self.token_limit is not None,
            "max_length": self.token_limit,
            "add_special_tokens": not self.has_template,
            **({"return_token_type_ids": True} if self.takes_token_types else {}),
        }

    @cached_property
    def class_names(self) -> Sequence[str]:
        config = self.files.settings("config.json") or {}
        if not any(name.endswith("Classification") for name in config.get("architectures") or []):
            return []
        labels = config.get("id2label") or {}
        return [str(labels[index]) for index in sorted(labels, key=int)]

    @property
    def fingerprint(self) -> str:
        settings = self.modality, self.max_length, self.image_size, self.is_chat, self.fixed_length
        return f"{self.files.fingerprint(weights=False)} {settings}"

    def describe_truncation(self, item: Any) -> str | None:
        """Returns a sentence on how a text or a sound is truncated, or None if the model gets all of it."""
        if self.modality == "text" and (limit := self.token_limit):
            is_cut = self._token_count(self._as_chat_turn(item) if self.has_template else item) > limit
            is_asked = self.max_length is not None and limit >= self.max_length
            whose = "the recipe's max_length" if is_asked else "the most that the model takes"
            return f"Cut to {self.max_length if is_asked else limit:,} tokens, {whose}" if is_cut else None
        if self.modality == "audio" and (window := self._audio_window) and len(item) > window:
            return f"Cut to {window / self.sampling_rate:g} seconds, the most that the model takes"
        return None

    # Text

    def as_chat(self) -> "HubPreprocessor":
        """Returns a preprocessor that makes each text a user's turn, if the tokenizer has a chat template."""
        return HubPreprocessor(self.files, self.modality, self.max_length, is_chat=True)

    def for_inputs(self, inputs: Sequence[TensorSpec]) -> "HubPreprocessor":
        """Returns the same tokenizer, giving the length and the token types that this graph takes."""
        if self.modality != "text":
            return self
        fitted = copy.copy(self)  # The copy shares the tokenizer, if that has been loaded.
        shapes = (spec.shape for spec in inputs if spec.name == "input_ids" or len(inputs) == 1)
        length = next((shape[1] for shape in shapes if shape and len(shape) == 2), None)
        fitted.fixed_length = length if isinstance(length, int) and length > 0 else None
        fitted.takes_token_types = any(spec.name == _TOKEN_TYPES for spec in inputs)
        return fitted

    @property
    def has_template(self) -> bool:
        return self.is_chat and self.modality == "text" and bool(self.processor.chat_template)

    @property
    def token_limit(self) -> int | None:
        """Returns the most tokens that the model is fed, or None if nothing sets a limit."""
        stated = self.max_length or self.fixed_length or finite_limit(self.processor.model_max_length)
        if self.max_length and self.has_template:
            stated = self.max_length + self._template_length
        positions = self._position_limit
        if positions and self.is_chat:  # The answer takes positions too.
            positions -= min(_ANSWER_ROOM, positions // 2)
        return min(filter(None, (stated, self.fixed_length, positions)), default=None)

    def spell(self, tokens: Sequence[int]) -> str:
        """Returns the text of these tokens, without the special ones."""
        return str(self.processor.decode(list(tokens), skip_special_tokens=True, clean_up_tokenization_spaces=False))

    def locate(self, text: Text) -> Tokens | None:
        """Returns where the text's tokens lie, if the tokenizer keeps track of that."""
        if self.modality != "text" or self.has_template or not getattr(self.processor, "is_fast", False):
            return None
        first, last = (None, text) if isinstance(text, str) else text
        [found] = self.processor([text], verbose=False, **self.call_keywords).encodings
        positions = [place for place, part in enumerate(found.sequence_ids) if part == int(first is not None)]
        spans, words = ([each[place] for place in positions] for each in (found.offsets, found.word_ids))
        return Tokens(last, positions, spans, words, first)

    def _encode_texts(self, texts: Sequence[Text]) -> dict[str, Any]:
        settings = self.call_keywords
        padding = settings.pop("padding")
        if self.has_template:
            texts = [self._as_chat_turn(self._cut_to_fit_template(text)) for text in texts]
        encoded = [self._encode(text, **settings) for text in texts]
        return dict(self.processor.pad(encoded, padding=padding, max_length=self.fixed_length, return_tensors="np"))

    def _encode(self, text: Text, **settings: Any) -> dict[str, list[int]]:
        # Only in a batch is an empty second text still part of a pair. A template writes its own special tokens.
        batch = self.processor([text], verbose=False, **{"add_special_tokens": not self.has_template, **settings})
        return {name: rows[0] for name, rows in batch.items()}

    def _token_count(self, text: Text) -> int:
        return len(self._encode(text)["input_ids"])

    @cached_property
    def _position_limit(self) -> int | None:
        return position_limit(self.files.settings("config.json") or {})

    @cached_property
    def _template_length(self) -> int:
        return self._token_count(self._as_chat_turn(""))

    def _as_chat_turn(self, text: Text) -> str:
        if not isinstance(text, str):
            raise InputError(
                f"The samples are pairs, and the chat template of {self.files.location} takes one text. "
                "Join each pair into one text."
            )
        with blamed_on_input(f"Cannot apply the chat template of {self.files.location}"):
            turn = [{"role": "user", "content": text}]
            return str(self.processor.apply_chat_template(turn, tokenize=False, add_generation_prompt=True))

    def _cut_to_fit_template(self, text: Text) -> Text:
        """Shortens the text until its turn fits. Truncating the turn would lose its end, which asks for an answer."""
        tokens = self._encode(text)["input_ids"]
        while (
            self.token_limit
            and tokens
            and (excess := self._token_count(self._as_chat_turn(text)) - self.token_limit) > 0
        ):
            tokens = tokens[:-excess]
            text = self.processor.decode(tokens, clean_up_tokenization_spaces=False)
        return text

    # Images

    def at_size(self, height: int, width: int) -> "HubPreprocessor":
        """Returns the same processor, stretching every image to one size."""
        return HubPreprocessor(self.files, self.modality, self.max_length, (height, width))

    def placements(self, sizes: Sequence[tuple[int, int]]) -> list[Placement]:
        # A batch is padded at the right and the bottom, so an image's neighbours do not move it.
        for size in set(sizes) - self._placements.keys():
            self._placements[size] = measure_placement(lambda images: self(images)[IMAGE_INPUT], size)
        return [self._placements[size] for size in sizes]

    def _encode_images(self, images: Sequence[Any]) -> dict[str, Any]:
        """Returns the images as one padded batch. Some processors keep each image's aspect, and do not pad."""
        batch = dict(self.processor(list(images), **self._resize_keywords()))
        if IMAGE_INPUT in batch:
            batch[IMAGE_INPUT] = padded_batch([np.asarray(pixels) for pixels in batch[IMAGE_INPUT]])
        if self.image_size and (given := batch[IMAGE_INPUT].shape[-2:]) != self.image_size:
            raise InputError(
                f"The processor of {self.files.location} turns an image_size of {list(self.image_size)} into "
                f"{list(given)}. Choose that size, or use [preprocess.image]."
            )
        return batch

    def _resize_keywords(self) -> dict[str, Any]:
        if self.image_size is None:
            return {}
        size = dict(zip(("height", "width"), self.image_size, strict=True))
        off = {key: False for key in ("do_center_crop", "keep_aspect_ratio") if getattr(self.processor, key, False)}
        return {"do_resize": True, "size": size, **off}

    # Audio

    @cached_property
    def sampling_rate(self) -> int:
        return int((_processor_settings(self.files) or {}).get("sampling_rate") or AUDIO_RATE)

    @cached_property
    def _audio_window(self) -> int | None:
        """Returns how many samples of a sound the extractor keeps. Whisper and CLAP count samples, and AST frames."""
        extractor = self.processor
        if hasattr(extractor, "num_mel_bins") and (frames := getattr(extractor, "max_length", None)):
            return int(frames * self.sampling_rate // _FRAMES_A_SECOND)
        return finite_limit(getattr(extractor, "n_samples", None) or getattr(extractor, "nb_max_samples", None))
