"""Preprocessing as a transformers model's own files describe it."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnx_amp.errors import import_extra
from onnx_amp.exporters.hub_files import HubFiles
from onnx_amp.exporters.preprocess import AUDIO_RATE, Modality
from onnx_amp.exporters.quiet import blamed_on_input, step

DEFAULT_MAX_LENGTH = 128
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "vocab.txt", "vocab.json", "spiece.model")


def hub_preprocessor(files: HubFiles, max_length: int | None = None) -> "HubPreprocessor | None":
    """None when the model came without a tokenizer or a processor."""
    processors = files.settings("processor_config.json") or {}
    settings = (
        files.settings("preprocessor_config.json")
        or processors.get("image_processor")
        or processors.get("feature_extractor")
    )
    if settings:
        return HubPreprocessor(files, "audio" if "sampling_rate" in settings else "image")
    if any((files.folder / name).is_file() for name in _TOKENIZER_FILES):
        return HubPreprocessor(files, "text", max_length or DEFAULT_MAX_LENGTH)
    return None


class HubPreprocessor:
    def __init__(self, files: HubFiles, modality: Modality, max_length: int = DEFAULT_MAX_LENGTH) -> None:
        self.modality = modality
        self._files = files
        self._max_length = max_length

    @cached_property
    def class_names(self) -> Sequence[str]:
        config = self._files.settings("config.json") or {}
        if not any(name.endswith("Classification") for name in config.get("architectures") or []):
            return []
        labels = config.get("id2label") or {}
        return [str(labels[index]) for index in sorted(labels, key=int)]

    @property
    def fingerprint(self) -> str:
        return f"{self._files.fingerprint(weights=False)} {self.modality} {self._max_length}"

    def __call__(self, items: Sequence[Any]) -> dict[str, NDArray[Any]]:
        processor = self._processor
        settings: dict[str, Any] = {}
        if self.modality == "text":
            limit = min(self._max_length, processor.model_max_length)
            settings = {"padding": True, "truncation": True, "max_length": limit}
        elif self.modality == "audio":
            # A spectrogram model such as Whisper has a fixed window, which its extractor pads to.
            padding = "max_length" if hasattr(processor, "n_samples") else True
            settings = {"sampling_rate": AUDIO_RATE, "padding": padding}
        with blamed_on_input(f"Cannot preprocess the samples for {self._files.location}"):
            batch = processor(list(items), return_tensors="np", **settings)
        arrays = {name: np.asarray(array) for name, array in batch.items()}
        return {name: a.astype(np.float32) if a.dtype == np.float64 else a for name, a in arrays.items()}

    @cached_property
    def _processor(self) -> Any:
        folder = self._files.folder
        # Otherwise the pixels would depend on whether torchvision happens to be installed.
        settings = {"backend": "pil"} if self.modality == "image" else {}
        with step("Loading the preprocessor"), blamed_on_input(f"Cannot load {self._files.location}"):
            transformers = import_extra("transformers", "export")
            loader = {"text": "AutoTokenizer", "image": "AutoImageProcessor", "audio": "AutoFeatureExtractor"}
            processor = getattr(transformers, loader[self.modality]).from_pretrained(
                folder, trust_remote_code=self._files.with_code, **settings
            )
        if self.modality == "text":
            # The graph counts positions from the left, and the mask hides whichever token pads.
            processor.padding_side = "right"
            processor.pad_token = processor.pad_token or processor.eos_token or processor.unk_token
        return processor
