"""The sets that need no download: photos and digits that dependencies ship, sentences, synthetic speech."""

import importlib.resources
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from onnx_amp.errors import UnavailableError, import_extra
from onnx_amp.exporters.preprocess import AUDIO_RATE
from onnx_amp.files import sha256
from onnx_amp.samples.images import DeepPicture, Picture, read_image
from onnx_amp.samples.media import Media, MediaItem, text_item
from onnx_amp.samples.sounds import Sound
from onnx_amp.samples.speech import babble

# Each photo comes inside scikit-image's wheel, and its docstring there says that it is CC0 or in the public domain.
_PHOTOS = (
    *("astronaut.png", "chelsea.png", "coffee.png", "rocket.jpg"),
    *("camera.png", "hubble_deep_field.jpg", "coins.png", "ihc.png"),
)
_DIGITS_PER_CLASS = 16
_UTTERANCES = 4


def photos(limit: int | None) -> Media:
    """Returns each photo whole, then seeded crops of each in turn."""
    folder = Path(import_extra("skimage", "export").__path__[0]) / "data"
    files = [folder / name for name in _PHOTOS if (folder / name).is_file()]
    if not files:
        raise UnavailableError(f"This scikit-image ships no photos in {folder}. Pass a folder of your own.")
    items = []
    for index in range(limit or 4 * len(files)):
        turn, file = index // len(files), files[index % len(files)]
        name = f"{file.name}, crop {turn}" if turn else file.name
        items.append(MediaItem(name, partial(_crop, file, index if turn else None), partial(sha256, file)))
    return Media("built-in photos", "image", items)


def sentences(limit: int | None) -> Media:
    text = importlib.resources.files(__package__).joinpath("sentences.txt").read_text(encoding="utf-8")
    items = [text_item(f"sentence {number}", line) for number, line in enumerate(text.splitlines(), start=1)]
    return Media("built-in sentences", "text", items)


def digits(limit: int | None) -> Media:
    """Returns the UCI handwritten digits (Alpaydin and Kaynak), 8 by 8 pixels, as scikit-learn ships them."""
    dataset = import_extra("sklearn.datasets", "export").load_digits()
    items = [
        MediaItem(f"digit {index}", partial(_enlarged_digit, pixels), pixels.tobytes().hex, str(label))
        for label in range(10)
        for index in np.flatnonzero(dataset.target == label)[: None if limit else _DIGITS_PER_CLASS]
        for pixels in [dataset.images[index].astype(np.uint8)]
    ]
    return Media("built-in digits", "image", items, labels_are_names=True)


def speech(limit: int | None) -> Media:
    items = [
        MediaItem(f"utterance {seed + 1}", partial(_utterance, seed), partial(_speech_identity, seed))
        for seed in range(limit or _UTTERANCES)
    ]
    return Media("built-in synthetic speech", "audio", items, weak=True)


SETS: dict[str, Callable[[int | None], Media]] = {
    "photos": photos,
    "sentences": sentences,
    "digits": digits,
    "speech": speech,
}


def _crop(file: Path, seed: int | None) -> Picture | DeepPicture:
    """Returns a random square of the photo, or all of it if there is no seed."""
    picture = read_image(file)
    if seed is None or isinstance(picture, DeepPicture):
        return picture
    image = picture.image
    random = np.random.default_rng(seed)
    side = int(min(image.size) * random.uniform(0.45, 0.85))
    left, top = (int(random.integers(extent - side + 1)) for extent in image.size)
    return Picture(image.crop((left, top, left + side, top + side)))


def _enlarged_digit(pixels: NDArray[np.uint8]) -> Picture:
    """Enlarges a digit, with a margin so that a preprocessor's centre crop takes none of the strokes."""
    pillow = import_extra("PIL.Image", "export")
    grey = (np.pad(pixels, 1) * (255 / 16)).astype(np.uint8)
    return Picture(pillow.fromarray(grey).resize((256, 256), pillow.Resampling.BICUBIC).convert("RGB"))


def _utterance(seed: int) -> Sound:
    return Sound(babble(seed), AUDIO_RATE)


def _speech_identity(seed: int) -> str:
    return f"{sha256(Path(__file__).with_name('speech.py'))} {seed}"
