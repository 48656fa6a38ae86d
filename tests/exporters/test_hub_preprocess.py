"""Texts and sounds go up to the model's own limits, and what is cut is counted."""

import json

import numpy as np
import pytest
import transformers as hf
from scipy.io import wavfile

from onnx_amp.errors import InputError
from onnx_amp.exporters.hub_files import HubFiles
from onnx_amp.exporters.hub_preprocess import hub_preprocessor
from onnx_amp.exporters.text_limits import position_limit
from onnx_amp.files import read_toml
from onnx_amp.pipeline.recipe_draft import start_recipe
from onnx_amp.samples.sources import open_samples
from tests.samples.inputs import spec

pytestmark = pytest.mark.slow

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "row", "boat", "user", "answer"]
LONG = "row " * 600


def words(folder, config=(), max_length=None, **settings):
    hf.BertTokenizer(vocab={word: index for index, word in enumerate(WORDS)}, **settings).save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps({"model_type": "bert", **dict(config)}))
    return hub_preprocessor(HubFiles(folder), max_length)


def fed(data, preprocessor, length="length", names=("input_ids", "attention_mask", "token_type_ids")):
    samples = open_samples(
        data, [spec(name, "batch", length, dtype="int64") for name in names], preprocessor=preprocessor
    )
    [sample] = samples
    return sample.feeds, list(samples.notes)


def test_a_pair_gets_its_token_types_even_beside_a_lone_text(tmp_path):
    preprocessor = words(tmp_path, model_input_names=["input_ids", "attention_mask"])
    feeds, notes = fed(["boat", ("row", "boat boat")], preprocessor)
    assert feeds["input_ids"].tolist() == [[2, 6, 3, 0, 0, 0], [2, 5, 3, 6, 6, 3]]
    assert feeds["token_type_ids"][1].tolist() == [0, 0, 0, 1, 1, 1]
    assert not notes


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, 602),
        ({"model_max_length": 300}, 300),
        ({"config": {"max_position_embeddings": 200}}, 200),
        ({"config": {"max_position_embeddings": 200}, "max_length": 400}, 200),
        ({"model_max_length": 300, "max_length": 400}, 400),
    ],
)
def test_a_text_is_cut_only_at_a_real_limit_and_is_counted(tmp_path, settings, expected):
    feeds, notes = fed(["boat", LONG], words(tmp_path, **settings))
    assert feeds["input_ids"].shape == (2, expected)
    assert len(notes) == (expected < 602)
    assert all(f"Cut to {expected} tokens" in note and "1 of 2 texts (text 1)" in note for note in notes)


def test_a_graph_of_a_fixed_length_gets_that_length(tmp_path):
    for text, real in ("boat", 3), (LONG, 16):
        feeds, notes = fed([text], words(tmp_path), length=16)
        assert (feeds["input_ids"].shape, feeds["attention_mask"].sum(), len(notes)) == ((1, 16), real, real == 16)


@pytest.mark.parametrize("kind", ["bert", "roberta", "xlm-roberta", "mpnet", "gpt2"])
def test_the_position_limit_is_the_longest_text_that_the_model_runs(kind):
    import torch

    sizes = {"hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1, "max_position_embeddings": 20}
    config = hf.AutoConfig.for_model(kind, vocab_size=8, **sizes)
    model, limit = hf.AutoModel.from_config(config), position_limit(config.to_dict())
    model(torch.full((1, limit), 5))
    with pytest.raises((IndexError, RuntimeError)):
        model(torch.full((1, limit + 1), 5))


def test_a_long_turn_keeps_the_end_of_its_template_and_room_for_the_answer(tmp_path):
    template = "user {{ messages[0].content }} answer"
    chat = words(tmp_path, {"max_position_embeddings": 100}, chat_template=template).as_chat()
    feeds, [note] = fed([LONG], chat)
    assert feeds["input_ids"].tolist() == [[7, *[5] * 66, 8]]
    assert "Cut to 68 tokens" in note
    with pytest.raises(InputError, match="takes one text"):
        fed([("row", "boat")], chat)


def heard(folder, extractor, seconds):
    extractor.save_pretrained(folder / "model")
    wavfile.write(folder / "a.wav", 8000, np.sin(np.arange(8000 * seconds, dtype=np.float32)))
    inputs = [spec(extractor.model_input_names[0], "batch", *(["bins"] * hasattr(extractor, "n_samples")), "time")]
    samples = open_samples(folder / "a.wav", inputs, preprocessor=hub_preprocessor(HubFiles(folder / "model")))
    [sample] = samples
    return sample.feeds[inputs[0].name], " ".join(samples.notes)


def test_a_sound_reaches_the_model_at_its_own_rate(tmp_path):
    feed, notes = heard(tmp_path, hf.Wav2Vec2FeatureExtractor(sampling_rate=24_000), 1)
    assert feed.shape == (1, 24_000)
    assert "Cut" not in notes


def test_a_sound_longer_than_the_window_is_counted(tmp_path):
    assert "Cut to 2 seconds" in heard(tmp_path, hf.WhisperFeatureExtractor(chunk_length=2), 3)[1]


@pytest.mark.parametrize(("positions", "max_length", "longest"), [(40, None, 40), (2048, 512, 512)])
def test_a_first_recipe_builds_for_the_texts_that_it_feeds(tmp_path, positions, max_length, longest):
    words(tmp_path / "net")
    sizes = {"hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 4}
    config = hf.BertConfig(vocab_size=len(WORDS), max_position_embeddings=positions, **sizes)
    hf.BertModel(config).save_pretrained(tmp_path / "net")
    recipe = read_toml(start_recipe(tmp_path / "net", tmp_path / "net.toml"))
    assert recipe.get("preprocess", {}).get("max_length") == max_length
    assert recipe["build"]["max_shapes"]["input_ids"] == f"32x{longest}"
