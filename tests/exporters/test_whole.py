"""Generators exported whole, at toy sizes: they must generate what transformers does."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers as hf

from onnx_amp.checks import Status
from onnx_amp.errors import InputError
from onnx_amp.exporters.hub_files import HubFiles
from onnx_amp.exporters.sources import TransformersSource
from onnx_amp.exporters.whole_layout import input_fed_by, summarise_layers
from onnx_amp.graph.interface import TensorSpec, input_specs
from onnx_amp.graph.load import load
from onnx_amp.graph.model import Folder
from onnx_amp.operations.export import export
from onnx_amp.operations.export_samples import UserSamples
from onnx_amp.options.declared import ExportOptions
from onnx_amp.pipeline.recipes import load_recipe
from onnx_amp.reports.headline import headline
from onnx_amp.runtimes.cpu import CpuRunner
from onnx_amp.validation.export_check import check_generations
from tests.exporters.test_hub import SMALL, TEXTS, WORDS, bert, saved, tokenizer

pytestmark = pytest.mark.slow

STEPS = 5
GREEDY = {"max_new_tokens": STEPS, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}
TOKENS = {"vocab_size": len(WORDS), "pad_token_id": 0, "bos_token_id": 2, "eos_token_id": None}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def mistral():
    """With shared heads, rotary positions, and a window shorter than the texts."""
    config = hf.MistralConfig(**TOKENS, **SMALL, num_key_value_heads=1, sliding_window=4, initializer_range=0.5)
    return hf.MistralForCausalLM(config).eval()


def t5():
    config = hf.T5Config(**TOKENS, d_model=8, d_kv=4, d_ff=16, num_layers=1, num_heads=2, decoder_start_token_id=0)
    return hf.T5ForConditionalGeneration(config).eval()


def call(path, state):
    """Runs a graph on what it takes of `state`, and adds its outputs to it as the next inputs."""
    with CpuRunner(path) as runner:
        outputs = runner.infer({spec.name: state[spec.name] for spec in input_specs(load(path))})
    state |= {input_fed_by(name): array for name, array in outputs.items()}
    return outputs


def assert_appended_plainly(model):
    for value in model.graph.inputs:
        if value.name.startswith("past_key_values.") and ".encoder." not in value.name:
            (concat,) = [node for node in value.consumers() if node.op_type != "Shape"]
            assert (concat.op_type, input_fed_by(concat.outputs[0].name)) == ("Concat", value.name)
    assert not {"IsNaN", "If"} & {node.op_type for node in model.graph}


def test_a_causal_model_generates_from_an_empty_cache(tmp_path):
    model, chatty, out = mistral(), tokenizer(), tmp_path / "out"
    chatty.chat_template = "{{ messages[0].content }}"
    source = saved(tmp_path / "net", model, chatty)
    (source / "trainer_state.json").write_text("{}")
    out.mkdir()
    (out / "model.onnx.data").write_text("of an earlier export")

    result = export(source, output=out, whole=True)

    record, folder = result.report.export, Folder.open(out)
    assert list(result.graphs) == list(folder.graphs) == ["model.onnx"]
    names = "chat_template.jinja config.json generation_config.json tokenizer.json tokenizer_config.json"
    assert {path.name: path.read_bytes() for path in folder.companions} == {
        name: (source / name).read_bytes() for name in names.split()
    }
    assert (record.path, record.size) == (str(out), sum(path.stat().st_size for path in folder.files))
    assert record.inputs == [
        "input_ids: int64[batch_size, sequence_length]",
        "attention_mask: int64[batch_size, past_sequence_length + sequence_length]",
        "position_ids: int64[batch_size, sequence_length]",
        "past_key_values.0.key: float32[batch_size, 1, past_sequence_length, 4]",
        "past_key_values.0.value: float32[batch_size, 1, past_sequence_length, 4]",
    ]
    assert [check.status for check in record.checks] == [Status.PASSED] * 2
    assert "model.layers.0.self_attn/Softmax" in [node.name for node in result.model.graph]
    assert_appended_plainly(result.model)

    ids = np.array([[5, 6, 7, 8, 9, 10], [0, 0, 0, 0, 0, 9]])
    mask = (ids > 0).astype(np.int64)
    expected = model.generate(torch.tensor(ids), attention_mask=torch.tensor(mask), **GREEDY).logits
    state = {f"past_key_values.0.{part}": np.zeros((2, 1, 0, 4), np.float32) for part in ("key", "value")}
    for step in expected:
        positions = np.maximum(mask.cumsum(1) - 1, 0)[:, -ids.shape[1] :]
        state |= {"input_ids": ids, "attention_mask": mask, "position_ids": positions}
        logits = call(out / "model.onnx", state)["logits"][:, -1]
        np.testing.assert_allclose(logits, step, atol=1e-4)
        ids, mask = logits.argmax(-1)[:, None], np.pad(mask, ((0, 0), (0, 1)), constant_values=1)


def test_an_encoder_decoder_generates_from_a_recipe(tmp_path):
    model, out = t5(), tmp_path / "out"
    (saved(tmp_path / "net", model, tokenizer()) / "generation_config.json").unlink()
    (tmp_path / "own.toml").write_text('source = "net"\n[export]\nwhole = true\n')

    recipe = load_recipe(tmp_path / "own.toml")
    record = recipe.export(out, UserSamples(TEXTS, recipe))

    assert record.checks[-1].name == "export on 3 samples"
    assert recipe.check_earlier_export(out, UserSamples(TEXTS[:2], recipe)).name == "export on 2 samples"
    assert (record.task, record.left_out) == ("text2text-generation", None)
    assert json.loads((out / "generation_config.json").read_text())["decoder_start_token_id"] == 0
    assert [line for line in record.inputs if line.startswith("decoder_with") and ".value" not in line] == [
        "decoder_with_past_model.onnx:input_ids: int64[batch_size, decoder_sequence_length]",
        "decoder_with_past_model.onnx:encoder_attention_mask: int64[batch_size, encoder_sequence_length]",
        "decoder_with_past_model.onnx:past_key_values.0.decoder.key: "
        "float32[batch_size, 2, past_decoder_sequence_length, 4]",
        "decoder_with_past_model.onnx:past_key_values.0.encoder.key: "
        "float32[batch_size, 2, encoder_sequence_length, 4]",
    ]
    assert_appended_plainly(load(out / "decoder_with_past_model.onnx"))

    ids = np.array([[5, 6, 7, 8], [9, 0, 0, 0]])
    mask = (ids > 0).astype(np.int64)
    expected = model.generate(torch.tensor(ids), attention_mask=torch.tensor(mask), **GREEDY).logits
    state = {"input_ids": ids, "attention_mask": mask, "encoder_attention_mask": mask}
    call(out / "encoder_model.onnx", state)
    state["input_ids"] = np.zeros((2, 1), np.int64)
    for graph, step in zip(["decoder"] + ["decoder_with_past"] * (STEPS - 1), expected, strict=True):
        logits = call(out / f"{graph}_model.onnx", state)["logits"][:, -1]
        np.testing.assert_allclose(logits, step, atol=1e-4)
        state["input_ids"] = logits.argmax(-1)[:, None]


def test_a_speech_model_with_a_fixed_window_has_no_mask(tmp_path):
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    both = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
    config = hf.WhisperConfig(**TOKENS, **both, d_model=8, max_source_positions=50, decoder_start_token_id=2)
    extractor = hf.WhisperFeatureExtractor(chunk_length=1, return_attention_mask=True)

    result = export(saved(tmp_path, hf.WhisperForConditionalGeneration(config), extractor), whole=True)

    assert result.model is result.graphs["decoder_model.onnx"]
    assert result.report.export.inputs[:3] == [
        "encoder_model.onnx:input_features: float32[batch_size, 80, 100]",
        "decoder_model.onnx:input_ids: int64[batch_size, decoder_sequence_length]",
        "decoder_model.onnx:encoder_hidden_states: float32[batch_size, 50, 8]",
    ]


def test_the_check_finds_a_cache_that_is_wired_wrongly(tmp_path):
    whole = TransformersSource(HubFiles(saved(tmp_path, mistral()))).trace_whole(ExportOptions(whole=True))
    prompts = UserSamples(
        {"input_ids": np.array([[5, 6, 7], [8, 9, 0]]), "attention_mask": [[1, 1, 1], [1, 1, 0]]}, load_recipe(tmp_path)
    )
    assert prompts.check_whole(whole).name == "export on 2 samples"
    _, key, value = whole.graphs["model.onnx"].model.graph.outputs
    key.name, value.name = value.name, key.name
    with pytest.raises(InputError, match=r"'logits' of model.onnx differs from PyTorch .* in call 2, at a batch of 3"):
        check_generations(whole)
    with pytest.raises(InputError, match="in call 2, on data"):
        prompts.check_whole(whole)


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (lambda: bert(hf.BertForMaskedLM), {}, "is a BertForMaskedLM, which is not a causal language model"),
        (lambda: hf.T5EncoderModel(t5().config), {}, "is a T5EncoderModel, which is not"),
        (
            lambda: hf.MambaForCausalLM(hf.MambaConfig(**TOKENS, hidden_size=8, num_hidden_layers=1)),
            {},
            "MambaForCausalLM cannot be exported whole: it keeps",
        ),
        (mistral, {"task": "fill-mask"}, "is 'text-generation', not 'fill-mask'"),
        (mistral, {"dynamic_axes": {}}, "'dynamic_axes' does not apply to a whole export"),
        (mistral, {"exporter": "torchscript"}, "needs the dynamo exporter"),
    ],
)
def test_what_cannot_be_exported_whole_is_refused(make, options, message, tmp_path):
    with pytest.raises(InputError, match=message):
        export(saved(tmp_path / "net", make()), output=tmp_path / "out", whole=True, **options)
    assert not (tmp_path / "out").exists()


def test_only_a_transformers_model_is_exported_whole():
    with pytest.raises(InputError, match="'whole' does not apply to a PyTorch module"):
        export(torch.nn.Linear(2, 2), torch.zeros(2, 2), whole=True)


@pytest.mark.parametrize(
    ("output", "held", "message"),
    [
        ("net", None, r"would overwrite .*config.json, which is an input"),
        ("out.onnx", None, "A whole export is a folder"),
        ("net/config.json", None, "it is a file, not a folder"),
        ("out", "encoder_model.onnx", "holds .?encoder_model.onnx"),
        ("out", "spiece.model", "holds .?spiece.model"),
    ],
)
def test_the_folder_is_guarded(output, held, message, tmp_path):
    source = saved(tmp_path / "net", mistral())
    if held:
        (tmp_path / output).mkdir()
        (tmp_path / output / held).touch()
    with pytest.raises(InputError, match=message):
        export(source, output=tmp_path / output, whole=True)


def test_the_encoder_alone_points_to_the_whole(tmp_path):
    report = export(saved(tmp_path, t5()), exporter="torchscript").report
    assert headline(report).sentence.endswith("T5ForConditionalGeneration. Use --whole to export all of it.")


def test_layers_that_are_alike_take_one_line():
    mask = TensorSpec("mask", np.dtype("int64"), ("N",))
    keys = [replace(mask, name=f"past.{layer}.key", shape=(8 if layer == 3 else 4,)) for layer in range(5)]
    assert summarise_layers([mask, *keys]) == [
        "mask: int64[N]",
        "past.{0..2}.key: int64[4]",
        "past.4.key: int64[4]",
        "past.3.key: int64[8]",
    ]
