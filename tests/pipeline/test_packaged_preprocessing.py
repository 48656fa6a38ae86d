"""A client that has only the package makes the feeds that the verdict was given on."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from onnx_amp.exporters.image_preprocess import ImagePreprocessor, ImageSteps
from onnx_amp.files import sha256
from onnx_amp.pipeline.run import run
from tests.generators import PROMPTS, encoder_decoder
from tests.graphs import normal, parse, saved

pytestmark = pytest.mark.slow

FOLDER = Path("out/triton/net/preprocessing")
TEXTS = ["half half is enough is enough half", "enough"]


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ONNX_AMP_CACHE", str(tmp_path / "cache"))
    Path("quick.toml").write_text('stages = ["export", "convert", "validate", "package"]')
    Path("hub").mkdir()


def judged_feeds(preprocess, data):
    """Deploys, and then deletes all but the package."""
    feeds = []

    def note(reference, candidate, sample):
        feeds.append(sample.feeds)
        return 0.0

    Path("net.toml").write_text(f'source = "net.onnx"\n{preprocess}')
    assert run("net.toml", data=data, pipeline="quick.toml", out="out", metric=note).passed
    shutil.rmtree("hub")
    hashes = json.loads((FOLDER.parent / "manifest.json").read_text())["files"]
    assert all(hashes[f"preprocessing/{path.name}"] == sha256(path) for path in FOLDER.iterdir())
    return feeds[0]


def settings():
    return json.loads((FOLDER / "preprocessing.json").read_text())


def as_a_client(items):
    import transformers

    found = settings()
    processor = getattr(transformers, found["loader"]).from_pretrained(FOLDER, **found["load"])
    return processor(items, return_tensors="np", **found["call"])


def photo():
    text = "g (float[n,3,16,16] pixel_values) => (float[n,4,16,16] y) { y = Conv(pixel_values, k) }"
    saved(parse(text, k=normal(4, 3, 1, 1)), "net.onnx")
    Path("photos").mkdir()
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(20, 30, 3), dtype=np.uint8))
    image.save("photos/one.png")
    return image


def test_a_tokenizer_comes_with_its_length_and_the_padding_that_it_was_given():
    import transformers

    words = ["[UNK]", "[CLS]", "[SEP]", "[MASK]", "half", "is", "enough"]
    vocabulary = {word: index for index, word in enumerate(words)}
    transformers.BertTokenizer(vocab=vocabulary, pad_token=None, padding_side="left").save_pretrained("hub")
    Path("hub/config.json").write_text('{"model_type": "bert"}')
    Path("hub/trainer_state.json").write_text("{}")
    saved(
        parse("g (int64[n,t] input_ids) => (float[n,t,4] y) { y = Gather(e, input_ids) }", e=normal(8, 4)), "net.onnx"
    )
    Path("texts.txt").write_text("\n".join(TEXTS))
    fed = judged_feeds('[preprocess]\nlike = "hub"\nmax_length = 6', "texts.txt")["input_ids"]
    assert fed.shape == (2, 6)
    np.testing.assert_array_equal(as_a_client(TEXTS)["input_ids"], fed)
    assert not (FOLDER / "trainer_state.json").exists()


def test_an_image_processor_comes_with_the_recipes_size():
    image = photo()
    Path("hub/config.json").write_text('{"model_type": "vit"}')
    Path("hub/preprocessor_config.json").write_text('{"image_processor_type": "ViTImageProcessor", "size": 32}')
    fed = judged_feeds('[preprocess]\nlike = "hub"\nimage_size = 16', "photos")["pixel_values"]
    np.testing.assert_array_equal(as_a_client([image])["pixel_values"], fed)


def test_a_recipes_steps_come_whole_and_also_from_the_cache():
    image = photo()
    fed = judged_feeds('[preprocess.image]\nsize = 16\nfit = "letterbox"\nchannels = "bgr"', "photos")["pixel_values"]
    np.testing.assert_array_equal(ImagePreprocessor(ImageSteps(**settings()["image"]))([image])["pixel_values"], fed)
    first = settings()
    assert not [
        each for each in run("net.toml", data="photos", pipeline="quick.toml", out="out").warnings if "kept" in each
    ]
    assert settings() == first


def test_each_graph_of_a_folder_has_the_settings_that_decoding_needs():
    encoder_decoder(Path("gen"), separate=False)
    run("gen", data=PROMPTS, pipeline="quick.toml", out="out", max_new_tokens=2)
    carried = [[path.name for path in model.glob("preprocessing/*")] for model in Path("out/triton").iterdir()]
    assert carried == [["config.json"]] * 2
