"""Turns images, text or audio into a model's inputs. Making a preprocessor imports no framework."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

Modality = Literal["image", "text", "audio"]
Text = str | tuple[str, str]
"""An item is one text, or a pair that the tokenizer joins."""
AUDIO_RATE = 16_000
"""The sampling rate of a model whose files name no other."""


class Placement(NamedTuple):
    """Places an image in the model's input: its pixel (x, y) goes to (x * scale_x + left, y * scale_y + top)."""

    scale_x: float
    scale_y: float
    left: float = 0.0
    top: float = 0.0


class Tokens(NamedTuple):
    """Says where a text lies in a row of the model's input. Of a pair, that is the second text."""

    text: str
    positions: Sequence[int]
    """The indices of the text's tokens in the row. Padding and special tokens are not among them."""
    spans: Sequence[tuple[int, int]]
    """The characters at which each of those tokens starts and ends."""
    words: Sequence[int | None]
    """The number of the word that each of those tokens belongs to."""
    first: str | None = None
    """The first text of a pair, or None for a lone text."""


def padded_batch(arrays: Sequence[NDArray[Any]]) -> NDArray[Any]:
    """Returns one batch, in which the smaller arrays end in zeros: for images, at the right and the bottom."""
    largest = np.max([array.shape for array in arrays], axis=0)
    return np.stack([np.pad(array, [(0, extra) for extra in largest - array.shape]) for array in arrays])


class Preprocessor(Protocol):
    @property
    def modality(self) -> Modality: ...

    @property
    def class_names(self) -> Sequence[str]:
        """Returns the names by class index. A model that is not a classifier has none."""

    @property
    def fingerprint(self) -> str:
        """Returns a text that changes whenever the same items would give other arrays."""

    def __call__(self, items: Sequence[Any]) -> dict[str, NDArray[Any]]:
        """Returns one batch, by input name, from RGB PIL images, texts, or mono float arrays at the model's rate."""

    def placements(self, sizes: Sequence[tuple[int, int]]) -> list[Placement]:
        """Returns where each of a batch of images of these widths and heights lands, so that labels can follow it."""
