"""Turns images, text or audio into a model's inputs. Making a preprocessor imports no framework."""

from collections.abc import Sequence
from typing import Any, Literal, Protocol

from numpy.typing import NDArray

Modality = Literal["image", "text", "audio"]
AUDIO_RATE = 16_000


class Preprocessor(Protocol):
    @property
    def modality(self) -> Modality: ...

    @property
    def class_names(self) -> Sequence[str]:
        """By class index; empty for a model that is not a classifier."""

    @property
    def fingerprint(self) -> str:
        """Changes whenever the same items would give other arrays."""

    def __call__(self, items: Sequence[Any]) -> dict[str, NDArray[Any]]:
        """One batch, by input name, from RGB PIL images, strings, or mono float arrays at AUDIO_RATE."""
