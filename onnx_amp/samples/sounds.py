"""Reads sound files, and brings them to the rate that a model takes."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnx_amp.errors import InputError, import_extra

# Channels cancel if their sum has less than this share of the loudest one's amplitude.
_CANCELLED = 0.1


@dataclass(frozen=True)
class Sound:
    wave: NDArray[Any]
    """One channel, from -1 to 1."""
    rate: int
    changes: tuple[str, ...] = ()
    """The ways in which reading changed the sound, for the report."""

    def at_rate(self, rate: int) -> "Sound":
        if rate == self.rate:
            return self
        wave = import_extra("scipy.signal", "export").resample_poly(self.wave, rate, self.rate)
        return Sound(wave.astype(np.float32), rate, (*self.changes, f"Resampled from {self.rate:,} to {rate:,} Hz"))


def read_sound(path: Path) -> Sound:
    wavfile = import_extra("scipy.io.wavfile", "export")
    try:
        rate, stored = wavfile.read(path)
    except Exception as error:  # SciPy lets its parser's own errors through.
        raise InputError(f"Cannot read the sound {path}: {error}") from error
    if not stored.size or not rate:
        raise InputError(f"The sound {path} is empty.")
    wave = stored.astype(np.float64)
    if stored.dtype.kind in "iu":
        full_scale = 2.0 ** (8 * stored.dtype.itemsize - 1)
        wave = wave / full_scale - (stored.dtype.kind == "u")
    if wave.ndim == 1:
        return Sound(wave.astype(np.float32), rate)
    mono, change = wave.mean(axis=1), "Mixed down to one channel"
    loudness = wave.std(axis=0)
    if mono.std() * len(loudness) < _CANCELLED * loudness.max():
        mono, change = wave[:, loudness.argmax()], "Only the loudest channel was used, as the channels cancel"
    return Sound(mono.astype(np.float32), rate, (change,))
