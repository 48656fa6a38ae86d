"""Draws the samples that a report shows, as pictures or as two texts side by side."""

import base64
import difflib
import io
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from onnx_amp.metrics.result import ShownSample, Words
from onnx_amp.samples.feeds import images_in
from onnx_amp.samples.sample import Sample

PICTURE_SIDE = 480


def with_picture(sample: Sample, row: int, name: str, caption: str) -> ShownSample:
    """Returns an example with the picture that the model was fed, stretched to the full range of brightness."""
    example, images = ShownSample(sample=name, caption=caption), images_in(sample.feeds)
    if images is not None and row < len(images):
        image = np.nan_to_num(images[row, :, :, :3].astype(np.float32))
        low, high = image.min((0, 1)), image.max((0, 1))
        pixels = (255 * (image - low) / np.where(high > low, high - low, 1)).astype(np.uint8)
        example.picture = data_uri(np.broadcast_to(pixels, (*pixels.shape[:2], 3)), "jpeg")
        example.aspect = image.shape[1] / image.shape[0]
    return example


def data_uri(pixels: NDArray[np.uint8], kind: str) -> str | None:
    """Returns the picture as a data URI, or None without Pillow, which a verdict must not need."""
    with suppress(ImportError):
        from PIL import Image

        image, file = Image.fromarray(np.ascontiguousarray(pixels)), io.BytesIO()
        image.thumbnail((PICTURE_SIDE, PICTURE_SIDE) if kind == "jpeg" else (2 * PICTURE_SIDE, 2 * PICTURE_SIDE))
        image.save(file, kind)
        return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"
    return None


def side_by_side(example: ShownSample, reference: str, candidate: str) -> ShownSample:
    """Adds to the example the words that both models gave, and those that only one did."""
    reference_words, candidate_words = reference.split(), candidate.split()
    matcher = difflib.SequenceMatcher(None, reference_words, candidate_words, autojunk=False)
    for change, start, stop, candidate_start, candidate_stop in matcher.get_opcodes():
        reference_part = " ".join(reference_words[start:stop])
        candidate_part = " ".join(candidate_words[candidate_start:candidate_stop])
        if change == "equal":
            example.words.append(Words(model="both", text=reference_part))
        else:
            sides = Words(model="reference", text=reference_part), Words(model="candidate", text=candidate_part)
            example.words += [words for words in sides if words.text]
    return example
