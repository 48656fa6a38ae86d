"""Makes the inputs to trace a transformers model with. They can be made up, as accuracy is measured on samples."""

import inspect
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnx_amp.errors import InputError, import_extra
from onnx_amp.exporters.captured import BATCH, DynamicAxes, Feeds
from onnx_amp.exporters.hub_files import HubFiles
from onnx_amp.exporters.hub_preprocess import hub_preprocessor
from onnx_amp.exporters.image_preprocess import IMAGE_INPUT
from onnx_amp.exporters.preprocess import AUDIO_RATE, Modality

# The lengths differ, so that the trace goes through the padding mask and not a shortcut for full batches.
_SENTENCES = ("Half precision keeps about three decimal digits of each number.", "That is often enough.")
_SECOND_AXIS = {"input_ids": "sequence", "input_values": "samples"}
_PHOTO_SIZES = ((300, 225), (300, 200))
# The check doubles these, which at a detector's own 800 pixels takes gigabytes. Patches of 14, 16 and 32 divide them.
_TRACED_HEIGHT_AND_WIDTH = 224, 448


@dataclass(frozen=True)
class Example:
    feeds: Feeds
    axes: DynamicAxes
    """The axes that are dynamic, unless the user chooses others."""
    others: list[Feeds] = field(default_factory=list)
    """Further inputs that the graph must be right on."""


def find_example(files: HubFiles, model: Any, main_input: str, *, any_image_size: bool) -> Example:
    """Returns inputs for the model, made by its own preprocessor if it has one.

    With `any_image_size`, height and width are dynamic if the model's processor lets them vary.
    """
    preprocessor = hub_preprocessor(files)
    if preprocessor:
        feeds = preprocessor(_made_up_items(preprocessor.modality))
    else:
        feeds = _feeds_from_config(files, model.config, main_input)
    if main_input not in feeds:
        raise InputError(
            f"{files.location} takes '{main_input}', which its preprocessor does not give. "
            "Export it from Python, or as file.py:function, with example inputs."
        )
    names = [name for name in inspect.signature(model.forward).parameters if name in feeds]
    if not names:
        raise InputError(
            f"The encoder of {files.location} does not take '{main_input}', so it cannot be exported alone. "
            "Choose a --task, or export the model from Python, or as file.py:function."
        )
    if any_image_size and preprocessor and preprocessor.modality == "image":
        photos = preprocessor(_made_up_images(_PHOTO_SIZES))
        if photos[IMAGE_INPUT].shape != feeds[IMAGE_INPUT].shape:
            return _example_of_any_size({name: photos[name] for name in names})
    second = {1: _SECOND_AXIS[main_input]} if main_input in _SECOND_AXIS else {}
    return Example({name: feeds[name] for name in names}, {name: {0: BATCH, **second} for name in names})


def _example_of_any_size(photos: Feeds) -> Example:
    """Returns small images to trace on, and a padded one at the processor's own size to check on.

    No stride need divide that size.
    """
    axes = {name: {0: BATCH, array.ndim - 2: "height", array.ndim - 1: "width"} for name, array in photos.items()}
    small = {name: _at_traced_size(array) for name, array in photos.items()}
    return Example(small, axes, [{name: array[-1:] for name, array in photos.items()}])


def _at_traced_size(array: NDArray[Any]) -> NDArray[Any]:
    for axis, size in zip((-2, -1), _TRACED_HEIGHT_AND_WIDTH, strict=True):
        array = array.take(np.arange(size) * array.shape[axis] // size, axis)
    return array


def _made_up_items(modality: Modality) -> list[Any]:
    if modality == "text":
        return list(_SENTENCES)
    if modality == "audio":
        random = np.random.default_rng(0)
        return [random.normal(0, 0.1, length).astype(np.float32) for length in (AUDIO_RATE, AUDIO_RATE // 2)]
    return _made_up_images(((256, 256), (256, 256)))


def _made_up_images(sizes: tuple[tuple[int, int], ...]) -> list[Any]:
    random, image = np.random.default_rng(0), import_extra("PIL.Image", "export")
    return [image.fromarray(random.integers(0, 256, (8, 8, 3), np.uint8)).resize(size) for size in sizes]


def _feeds_from_config(files: HubFiles, config: Any, main_input: str) -> Feeds:
    """Makes up inputs for a checkpoint that was saved without its tokenizer or processor."""
    random = np.random.default_rng(0)
    if main_input == "input_ids":
        mask = np.arange(8) < np.array([[8], [5]])
        return {
            "input_ids": random.integers(config.vocab_size, size=(2, 8)),
            "attention_mask": mask.astype(np.int64),
        }
    if main_input == IMAGE_INPUT:
        size = np.broadcast_to(getattr(config, "image_size", 224), 2)
        return {IMAGE_INPUT: random.standard_normal((2, getattr(config, "num_channels", 3), *size), np.float32)}
    raise InputError(
        f"{files.location} has no preprocessor_config.json to tell the shape of its input. "
        "Add that file, or export it as file.py:function, with example inputs."
    )
