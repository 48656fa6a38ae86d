"""Images and sounds reach the model whole, or a note or a refusal says what did not."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image
from scipy.io import wavfile

from onnx_amp.errors import InputError
from onnx_amp.exporters.preprocess import Placement
from onnx_amp.samples.media_files import find_annotations
from onnx_amp.samples.sources import open_samples
from tests.samples.inputs import SUMMARY, Summariser, feeds_of, spec

RAMP = np.linspace(0, 1, 256).reshape(16, 16)


def read(folder, modality="image"):
    """Returns what the preprocessor was given, and the notes as one string."""
    preprocessor = Summariser(modality)
    samples = open_samples(folder, SUMMARY, preprocessor=preprocessor)
    list(samples)
    return [np.asarray(item) for item in preprocessor.seen], " ".join(samples.notes)


def save(path, values):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(values).save(path)
    return path


def photo(seed):
    return np.random.default_rng(seed).integers(0, 256, (16, 16), np.uint8)


def regions(label):
    return (label * (RAMP > 0.5)).astype(np.uint8)


@pytest.mark.parametrize(
    ("dtype", "white"), [("f4", 1), ("f4", 255), ("u2", 255), ("u2", 4095), ("u2", 65535), ("i4", 255), ("i4", 1023)]
)
def test_deep_images_share_one_white(tmp_path, dtype, white):
    save(tmp_path / "bright.tif", (RAMP * white).astype(dtype))
    save(tmp_path / "dark.tif", (RAMP * white / 8).astype(dtype))
    (bright, dark), notes = read(tmp_path)
    np.testing.assert_allclose([bright[..., 0], dark[..., 0]], [RAMP * 255, RAMP * 255 / 8], atol=1.5)
    assert f"{white:,} taken as white: 2 of 2 images" in notes


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ((RAMP * 3000 - 1000).astype("i4"), "below zero, down to -1000"),
        ((RAMP * 1e6).astype("i4"), "nothing says which value is white"),
        ((RAMP * 900).astype("f4"), "nothing says which value is white"),
        (np.where(RAMP > 0.5, np.nan, RAMP).astype("f4"), "NaN"),
        ((RAMP * 4).astype("f4"), "from 0 to 4, and most would be nearly blank"),
        ((RAMP * 200 + 29_000).astype("u2"), "nearly blank"),
    ],
)
def test_an_image_that_8_bits_cannot_hold_is_refused(tmp_path, values, message):
    with pytest.raises(InputError, match=rf"scan\.tif.*{message}"):
        read(save(tmp_path / "scan.tif", values))


def colour_png(path, white):
    """Pillow cannot write 16-bit colour."""
    rows = np.repeat(RAMP * white, 3, axis=1).astype(">u2")
    pixels = zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows))
    chunks = b"IHDR" + struct.pack(">IIBBBBB", 16, 16, 16, 2, 0, 0, 0), b"IDAT" + pixels, b"IEND"
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))
    return path


def test_16_bit_colour_is_read_unless_its_high_bytes_are_nearly_empty(tmp_path):
    [image], _ = read(colour_png(tmp_path / "a.png", 65535))
    np.testing.assert_allclose(image[..., 1], RAMP * 255, atol=1)
    with pytest.raises(InputError, match="nearly blank"):
        read(colour_png(tmp_path / "a.png", 4095))


@pytest.mark.parametrize(("ink", "ground"), [(0, 255), (255, 0)])
def test_strokes_on_a_transparent_ground_stay_visible(tmp_path, ink, ground):
    [image], notes = read(save(tmp_path / "a.png", np.dstack([np.full((16, 16, 3), ink, np.uint8), regions(255)])))
    assert (image[0, 0, 0], image[-1, -1, 0]) == (ground, ink)
    assert "Transparent parts" in notes


def test_each_page_is_a_sample_or_a_note_says_so(tmp_path):
    first, *others = (Image.new("L", (4, 4), shade) for shade in (10, 20, 30))
    first.save(tmp_path / "a.tif", save_all=True, append_images=others)
    assert [image.max() for image in read(tmp_path)[0]] == [10, 20, 30]
    (tmp_path / "labels.csv").write_text("a.tif,1")
    images, notes = read(tmp_path)
    assert len(images) == 1
    assert "first of several frames" in notes


@pytest.mark.parametrize(
    ("folders", "draw"),
    [(("mask", "face"), photo), (("labels", "boxes", "tape"), photo), (("mask", "no_mask"), regions)],
)
def test_a_class_may_have_the_name_of_a_folder_of_masks(tmp_path, folders, draw):
    for folder in folders:
        for index in range(2):
            save(tmp_path / folder / f"{index}.png", draw(index + 1))
    assert len(read(tmp_path)[0]) == 2 * len(folders)


def test_a_mask_goes_with_the_image_of_its_own_split(tmp_path):
    files = [save(tmp_path / split / "images/0.png", photo(0)) for split in ("train", "val", "test")]
    files += [save(tmp_path / split / "masks/0.png", regions(label)) for split, label in (("train", 1), ("val", 2))]
    found = find_annotations(tmp_path, [*files, save(tmp_path / "val/masks/lone.png", regions(1))])
    labels = {image: each.place((16, 16), Placement(1, 1), (16, 16)).max() for image, each in found.by_image.items()}
    assert labels == {files[0]: 1, files[1]: 2}
    assert found.notes == ["Left out 1 mask with no image: val/masks/lone.png."]


def test_hidden_files_are_noted_and_a_systems_litter_is_not(tmp_path):
    for name in "a.png", ".old/b.png", "._a.png":
        save(tmp_path / name, photo(0))
    assert read(tmp_path)[1] == f"Skipped 1 hidden or unreadable name in {tmp_path}: .old."


def test_transcripts_are_kept_as_written(tmp_path):
    transcripts = ["N/A", "", "#12", "'quoted'", "007", "null"]
    for index in range(len(transcripts)):
        save(tmp_path / f"{index}.png", photo(index))
    rows = "".join(f"{text},{index}.png\n" for index, text in enumerate(transcripts))
    (tmp_path / "labels.csv").write_text(f"transcript,file\n{rows}")
    [sample] = open_samples(tmp_path, SUMMARY, preprocessor=Summariser())
    assert list(sample.truths) == transcripts


def test_a_class_called_text_does_not_make_the_labels_transcripts(tmp_path):
    save(tmp_path / "a.png", photo(0))
    (tmp_path / "labels.csv").write_text("a.png,text")
    assert open_samples(tmp_path, SUMMARY, preprocessor=Summariser()).annotated_with is None


def test_channels_that_cancel_are_not_mixed_to_silence(tmp_path):
    tone = np.sin(np.arange(8000) / 5).astype(np.float32) / 2
    wavfile.write(tmp_path / "a.wav", 8000, np.stack([tone, -tone], 1))
    [wave], notes = read(tmp_path, "audio")
    assert wave.max() > 0.45
    assert "channels cancel" in notes
    assert "Resampled from 8,000 to 16,000 Hz" in notes


def test_arrays_whose_names_differ_only_in_punctuation_are_all_fed(tmp_path):
    for value, name in enumerate(["a-1", "a_1"]):
        np.save(tmp_path / f"{name}.npy", np.full((1, 3), value))
    assert [feed.max() for feed in feeds_of(open_samples(tmp_path, [spec("x", 1, 3)]))] == [0, 1]
    for name in "x-1", "x_1":
        np.save(tmp_path / f"{name}.npy", np.ones((1, 3)))
    with pytest.raises(InputError, match="both read as 'x'"):
        open_samples(tmp_path, [spec("x", 1, 3)])
