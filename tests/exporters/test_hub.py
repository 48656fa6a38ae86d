"""Real transformers architectures, at toy sizes, saved as a hub repository is."""

import json

import numpy as np
import pytest
import torch
import transformers as hf
from PIL import Image

from onnx_amp.errors import InputError
from onnx_amp.execution.drivers import load_driver
from onnx_amp.exporters.hub_files import HubFiles
from onnx_amp.exporters.hub_load import load_model
from onnx_amp.exporters.hub_preprocess import hub_preprocessor
from onnx_amp.exporters.hub_tasks import find_task
from onnx_amp.graph.interface import input_specs
from onnx_amp.graph.metadata import About
from onnx_amp.operations.export import export
from onnx_amp.operations.export_samples import UserSamples
from onnx_amp.pipeline.recipes import load_recipe
from onnx_amp.runtimes.cpu import CpuRunner

pytestmark = pytest.mark.slow

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "half", "precision", "is", "often", "enough", "."]
TEXTS = ["half precision is often enough .", "enough", "often half"]
SMALL = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
TOKENS = ["input_ids: int64[batch, sequence]", "attention_mask: int64[batch, sequence]"]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def tokenizer():
    return hf.BertTokenizer(vocab={word: index for index, word in enumerate(WORDS)})


def saved(folder, *parts):
    for part in parts:
        part.save_pretrained(folder)
    return folder


def bert(kind, **settings):
    return kind(hf.BertConfig(vocab_size=len(WORDS), **SMALL, **settings)).eval()


def run(model, feeds):
    with CpuRunner(model) as runner:
        return runner.infer({spec.name: feeds[spec.name] for spec in input_specs(model)})


def in_pytorch(model, feeds, *names):
    with torch.no_grad():
        return model(**{name: torch.from_numpy(feeds[name]) for name in names or feeds})


def test_image_classifier_with_its_own_preprocessing(tmp_path):
    config = hf.ResNetConfig(
        embedding_size=4, hidden_sizes=[8], depths=[1], layer_type="basic", id2label={0: "cat", 1: "dog"}
    )
    classifier = hf.ResNetForImageClassification(config).eval()
    folder = saved(tmp_path / "net", classifier)
    processor = {"image_processor_type": "ViTImageProcessor", "size": 32, "image_mean": [0.5] * 3}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor | {"image_std": [0.25] * 3}))

    result = export(folder)
    recipe = load_recipe(f"hf:{folder}")

    assert (result.report.export.task, result.report.export.batchnorms) == ("image-classification", 4)
    assert result.report.export.inputs == ["pixel_values: float32[batch, 3, 32, 32]"]
    assert recipe.preprocessor.class_names == ["cat", "dog"]
    assert (recipe.preprocessor([Image.new("RGB", (50, 40), "white")])["pixel_values"] == 2).all()
    photos = next(iter(recipe.samples(load_driver(result.model)))).feeds
    np.testing.assert_allclose(run(result.model, photos)["logits"], in_pytorch(classifier, photos).logits, atol=1e-5)


@pytest.mark.parametrize(
    ("kind", "shape"),
    [(hf.BertForSequenceClassification, "batch, 3"), (hf.BertForTokenClassification, "batch, sequence, 3")],
)
def test_text_classifier_honours_the_padding_mask(kind, shape, tmp_path):
    classifier = bert(kind, num_labels=3, initializer_range=0.5)
    result = export(saved(tmp_path, classifier, tokenizer()), output=tmp_path / "m.onnx", data=TEXTS)

    assert result.report.checks[-1].name == "export on 3 samples"
    other = load_recipe(saved(tmp_path / "other", bert(kind, num_labels=3, initializer_range=0.5), tokenizer()))
    with pytest.raises(InputError, match=r"'logits' differs from PyTorch .* on text"):
        other.check_earlier_export(tmp_path / "m.onnx", UserSamples(TEXTS, other))
    assert result.report.export.inputs == [*TOKENS, "token_type_ids: int64[batch, sequence]"]
    assert result.report.export.outputs == [f"logits: float32[{shape}]"]
    feeds = hub_preprocessor(HubFiles(tmp_path))(TEXTS)
    assert not feeds["attention_mask"].all()
    np.testing.assert_allclose(run(result.model, feeds)["logits"], in_pytorch(classifier, feeds).logits, atol=1e-4)


def test_masked_language_model_gives_its_encoder_without_the_untrained_pooler(tmp_path):
    folder = saved(tmp_path, bert(hf.BertForMaskedLM))  # no tokenizer either
    record = export(folder).report.export

    assert (record.inputs, record.outputs) == (TOKENS, ["last_hidden_state: float32[batch, sequence, 8]"])
    assert "leaves out the head of BertForMaskedLM" in record.notes[0]
    assert record.left_out == "the head of BertForMaskedLM"
    with pytest.raises(InputError, match=r"no weights for .*classifier"):
        export(folder, task="text-classification")


def test_sentence_transformer_gives_the_pooled_embedding(tmp_path):
    encoder = bert(hf.BertModel)
    saved(tmp_path, encoder, tokenizer())
    steps = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
    modules = [{"type": f"sentence_transformers.models.{kind}", "path": path} for kind, path in steps.items()]
    (tmp_path / "modules.json").write_text(json.dumps(modules))
    (tmp_path / "1_Pooling").mkdir()
    (tmp_path / "1_Pooling/config.json").write_text('{"pooling_mode_mean_tokens": true}')

    preprocess = hub_preprocessor(HubFiles(tmp_path))
    embeddings = run(export(tmp_path).model, preprocess(TEXTS))["sentence_embedding"]

    unpadded = in_pytorch(encoder, preprocess(TEXTS[1:2])).last_hidden_state[0].mean(0)
    np.testing.assert_allclose(embeddings[1], unpadded / unpadded.norm(), atol=1e-5)


def test_causal_model_saved_in_bf16_has_fp32_logits_and_no_cache(tmp_path):
    llama = hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=len(WORDS), **SMALL)).bfloat16()
    result = export(saved(tmp_path, llama, tokenizer()))

    assert result.report.export.inputs == TOKENS
    assert result.report.export.outputs == [f"logits: float32[batch, sequence, {len(WORDS)}]"]
    assert (result.report.export.notes, result.report.export.left_out) == ([], None)
    assert About.of(result.model) == About("text-generation")
    assert [node.name for node in result.model.graph if node.op_type == "Softmax"] == [
        "model.layers.0.self_attn/Softmax"
    ]


@pytest.mark.parametrize("exporter", ["dynamo", "torchscript"])
def test_t5_gives_its_encoder(exporter, tmp_path):
    config = hf.T5Config(vocab_size=len(WORDS), d_model=8, d_kv=4, d_ff=16, num_layers=1, num_heads=2)
    t5 = hf.T5ForConditionalGeneration(config).eval()
    result = export(saved(tmp_path, t5, tokenizer()), exporter=exporter)

    assert result.report.export.left_out == "the decoder of T5ForConditionalGeneration"
    assert "encoder.block.0.layer.0.SelfAttention.q/MatMul" in [node.name for node in result.model.graph]
    feeds = hub_preprocessor(HubFiles(tmp_path))(TEXTS)
    expected = in_pytorch(t5.encoder, feeds, "input_ids", "attention_mask").last_hidden_state
    np.testing.assert_allclose(run(result.model, feeds)["last_hidden_state"], expected, atol=1e-5)


def test_whisper_gives_its_encoder_on_a_padded_window(tmp_path):
    halves = ("encoder", "decoder")
    sizes = {f"{half}_{size}": 1 for half in halves for size in ("layers", "attention_heads", "ffn_dim")}
    config = hf.WhisperConfig(d_model=8, num_mel_bins=10, max_source_positions=50, **sizes)
    extractor = hf.WhisperFeatureExtractor(feature_size=10, chunk_length=1)
    result = export(saved(tmp_path, hf.WhisperForConditionalGeneration(config), extractor))

    assert result.report.export.inputs == ["input_features: float32[batch, 10, 100]"]
    assert result.report.export.outputs == ["last_hidden_state: float32[batch, 50, 8]"]
    sound = hub_preprocessor(HubFiles(tmp_path))([np.ones(800, np.float32)])
    assert run(result.model, sound)["last_hidden_state"].shape == (1, 50, 8)


def test_joined_encoder_decoder_gives_its_encoder(tmp_path):
    encoder = hf.ViTModel(hf.ViTConfig(image_size=8, patch_size=4, **SMALL))
    decoder = bert(hf.BertLMHeadModel, is_decoder=True, add_cross_attention=True)
    record = export(saved(tmp_path, hf.VisionEncoderDecoderModel(encoder=encoder, decoder=decoder))).report.export

    assert record.inputs == ["pixel_values: float32[batch, 3, 8, 8]"]
    assert record.outputs[0] == "last_hidden_state: float32[batch, 5, 8]"


@pytest.mark.parametrize(
    ("make", "task", "left_out"),
    [
        (lambda: bert(hf.BertModel), None, None),
        (lambda: bert(hf.BertForMaskedLM), "fill-mask", None),
        (lambda: bert(hf.BertForPreTraining), "fill-mask", "the head of BertForPreTraining"),
        (
            lambda: hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=8, n_embd=8, n_layer=1, n_head=2)),
            "feature-extraction",
            "the head of GPT2LMHeadModel",
        ),
        (
            lambda: hf.CLIPVisionModelWithProjection(hf.CLIPVisionConfig(**SMALL)),
            None,
            "the head of CLIPVisionModelWithProjection",
        ),
    ],
)
def test_a_head_that_is_left_out_is_named(make, task, left_out, tmp_path):
    files = HubFiles(saved(tmp_path, make()))
    assert load_model(files, find_task(files.settings("config.json"), task)).left_out == left_out


def test_ctc_model_carries_its_vocabulary(tmp_path):
    (tmp_path / "vocab.json").write_text(json.dumps({"A": 0, "|": 1, "<unk>": 2, "<pad>": 3, "B": 4}))
    convolutions = {"conv_dim": [4], "conv_kernel": [400], "conv_stride": [400], "num_conv_pos_embedding_groups": 2}
    model = hf.Wav2Vec2ForCTC(hf.Wav2Vec2Config(vocab_size=7, pad_token_id=3, **convolutions, **SMALL))
    saved(tmp_path, model, hf.Wav2Vec2FeatureExtractor(), hf.Wav2Vec2CTCTokenizer(tmp_path / "vocab.json"))

    about = About.of(export(tmp_path, output=tmp_path / "m.onnx").model)

    assert about == About("automatic-speech-recognition", ["A", " ", "", "", "B", "", ""], 3)


def test_texts_are_cut_and_padded_on_the_right_even_with_no_pad_token(tmp_path):
    words = tokenizer()
    words.pad_token, words.eos_token, words.padding_side = None, "[SEP]", "left"
    feeds = hub_preprocessor(HubFiles(saved(tmp_path, words)), max_length=4)(TEXTS)
    assert feeds["attention_mask"].tolist() == [[1, 1, 1, 1], [1, 1, 1, 0], [1, 1, 1, 1]]


def test_repository_code_runs_only_when_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    folder, witness = saved(tmp_path / "own", bert(hf.BertModel)), tmp_path / "ran"
    (folder / "own.py").write_text(
        f"import transformers\nopen({str(witness)!r}, 'w').close()\n"
        "class Config(transformers.BertConfig):\n    model_type = 'own'\n"
        "class Model(transformers.BertModel):\n    config_class = Config\n"
    )
    own = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config", "AutoModel": "own.Model"}}
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | own))

    with pytest.raises(InputError, match="--trust-remote-code"):
        export(folder)
    assert not witness.exists()
    assert export(folder, trust_remote_code=True).report.export.inputs == TOKENS
    assert witness.exists()


def test_folder_fingerprint_follows_the_weights(tmp_path):
    first = load_recipe(saved(tmp_path, bert(hf.BertModel))).source_fingerprint()
    assert load_recipe(tmp_path).source_fingerprint() == first
    assert load_recipe(saved(tmp_path, bert(hf.BertModel))).source_fingerprint() != first


def test_missing_weights_are_named(tmp_path):
    with pytest.raises(InputError, match="has no weights"):
        export(saved(tmp_path, hf.BertConfig()))


@pytest.mark.parametrize(
    ("architecture", "task"),
    [
        ("GPT2LMHeadModel", "text-generation"),
        ("DeiTForImageClassificationWithTeacher", "image-classification"),
        ("DistilBertForQuestionAnswering", "question-answering"),
        ("Wav2Vec2ForCTC", "automatic-speech-recognition"),
        ("YolosForObjectDetection", "object-detection"),
        ("SegformerForSemanticSegmentation", "image-segmentation"),
        ("DPTForDepthEstimation", "depth-estimation"),
        ("Swin2SRForImageSuperResolution", "image-to-image"),
        ("Dinov2Model", "feature-extraction"),
    ],
)
def test_task_comes_from_the_architecture(architecture, task):
    assert find_task({"architectures": [architecture]}, None).name == task


def test_unknown_task_suggests_one():
    with pytest.raises(InputError, match="Did you mean 'fill-mask'"):
        find_task({}, "fillmask")
