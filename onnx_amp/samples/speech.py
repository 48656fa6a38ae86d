"""Sound with the spectrum and rhythm of speech, and no words: no dependency ships a recording."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnx_amp.exporters.preprocess import AUDIO_RATE

# The first three resonances of the vocal tract in Hz, roughly, for the vowels a, e, i, o and u.
_VOWELS = np.array([[730, 1090, 2440], [530, 1840, 2480], [270, 2290, 3010], [570, 840, 2410], [300, 870, 2240]])
_BANDWIDTHS = np.array([90, 110, 170])


def babble(seed: int) -> NDArray[np.float32]:
    """Syllables and pauses over faint room noise. Voice, length and loudness vary with the seed."""
    random = np.random.default_rng(seed)
    pitch, tract = random.uniform(95, 230), random.uniform(0.95, 1.2)
    parts = []
    for _ in range(random.integers(15, 70)):
        if random.random() < 0.6:
            parts.append(_consonant(random))
        parts.append(_vowel(random, pitch, tract))
        if random.random() < 0.25:
            parts.append(np.zeros(_samples(random, 0.05, 0.5)))
    wave = np.concatenate(parts)
    wave *= random.uniform(0.1, 0.9) / np.abs(wave).max()
    return np.asarray(wave + random.normal(0, 1e-3, len(wave)), dtype=np.float32)


def _vowel(random: np.random.Generator, pitch: float, tract: float) -> NDArray[Any]:
    length = _samples(random, 0.09, 0.28)
    glide = pitch * np.linspace(random.uniform(0.85, 1.2), random.uniform(0.85, 1.2), length)
    cycles = np.floor(np.cumsum(glide) / AUDIO_RATE)
    glottal_pulses = np.diff(cycles, prepend=0)
    formants = tract * _VOWELS[random.integers(len(_VOWELS))]
    return _shaped(glottal_pulses, formants, _BANDWIDTHS, peak=random.uniform(0.4, 1))


def _consonant(random: np.random.Generator) -> NDArray[Any]:
    hiss = random.standard_normal(_samples(random, 0.03, 0.11))
    return _shaped(hiss, random.uniform(2500, 6500, 1), np.array([1500]), peak=random.uniform(0.05, 0.25))


def _shaped(source: NDArray[Any], centres: NDArray[Any], widths: NDArray[Any], peak: float) -> NDArray[Any]:
    """Passes `source` through resonators in series, and fades it in and out."""
    hertz = np.fft.rfftfreq(len(source), 1 / AUDIO_RATE)[:, None]
    response = np.prod(centres**2 / (centres**2 - hertz**2 + 1j * widths * hertz), axis=1)
    response[0] = 0
    wave: NDArray[Any] = np.fft.irfft(np.fft.rfft(source) * response, len(source))
    wave *= np.sqrt(np.hanning(len(source)).clip(0))
    wave *= peak / np.abs(wave).max()
    return wave


def _samples(random: np.random.Generator, shortest: float, longest: float) -> int:
    return int(AUDIO_RATE * random.uniform(shortest, longest))
