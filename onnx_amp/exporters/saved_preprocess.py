"""Describes a preprocessor as files, from which a client can make the same feeds without onnx_amp."""

from pathlib import Path
from typing import Any, Literal

from onnx_amp.checks import Record
from onnx_amp.exporters.hub_preprocess import LOADERS, HubPreprocessor
from onnx_amp.exporters.image_preprocess import ImagePreprocessor
from onnx_amp.exporters.preprocess import Modality, Preprocessor
from onnx_amp.files import sha256


class Preprocessing(Record):
    """A preprocessor as it is saved: either transformers' class with its keywords, or a recipe's steps for images."""

    version: Literal[1] = 1
    modality: Modality
    loader: str | None = None
    """The class whose `from_pretrained` reads the files."""
    files: dict[str, str] = {}
    """The SHA-256 of each of the preprocessor's files, by name."""
    load: dict[str, Any] = {}
    """The keywords of `from_pretrained`."""
    call: dict[str, Any] = {}
    """The keywords that go with each batch."""
    chat: bool = False
    """Whether each text first becomes a user's turn in the chat template, with the generation prompt."""
    image: dict[str, Any] | None = None
    """The keys of a recipe's [preprocess.image]."""
    classes: list[str] = []


def describe_preprocessor(preprocessor: Preprocessor) -> Preprocessing:
    described = Preprocessing(modality=preprocessor.modality, classes=list(preprocessor.class_names))
    if isinstance(preprocessor, ImagePreprocessor):
        described.image = preprocessor.steps.model_dump(mode="json", exclude_none=True)
        return described
    assert isinstance(preprocessor, HubPreprocessor)
    processor = preprocessor.processor
    described.call, described.chat = preprocessor.call_keywords, preprocessor.has_template
    described.loader, keywords = LOADERS[preprocessor.modality]
    described.load = {**keywords, "trust_remote_code": preprocessor.files.with_code}
    folder, names = preprocessor.files.folder, {path.name for path in preprocessor.files.companions()}
    if preprocessor.modality == "text":
        names.update(name for name in processor.vocab_files_names.values() if (folder / name).is_file())
        described.load |= {"padding_side": processor.padding_side, "pad_token": processor.pad_token}
    described.files = {name: sha256(folder / name) for name in sorted(names)}
    return described


def preprocessor_files(preprocessor: Preprocessor, described: Preprocessing) -> dict[str, Path]:
    """Returns where each of the described files lies now. This loads no framework."""
    if not isinstance(preprocessor, HubPreprocessor):
        return {}
    return {name: preprocessor.files.folder / name for name in described.files}
