"""A folder of graphs is converted as one model, and judged on what it generates."""

import json

import numpy as np
import onnx
import pytest

import onnx_amp
from onnx_amp.execution.drivers import load_driver
from onnx_amp.execution.session import Session
from onnx_amp.reports.html import to_html
from onnx_amp.runtimes.cpu import CpuRunner
from tests.command_line import onnx_amp as command
from tests.conversion import casts
from tests.generators import END, PROMPTS, VOCABULARY, WIDTH, causal, encoder_decoder
from tests.graphs import normal, parse, saved, weight

either_kind = pytest.mark.parametrize("make", [causal, encoder_decoder])


def types_in(path):
    graph = onnx.load(path).graph
    return {value.name: value.type.tensor_type.elem_type for value in (*graph.input, *graph.output)}


def failed(report):
    return {check.name.split()[0] for check in report.checks_that("failed")}


@either_kind
def test_a_folder_gets_the_same_files_one_verdict_and_a_16_bit_cache(make, tmp_path):
    source, out = make(tmp_path / "source"), tmp_path / "out"
    report = onnx_amp.convert(source, out, data=PROMPTS).report
    assert (report.verdict, report.summary.mac_share, report.proof.first) == ("passed", 1, None)
    assert sorted(path.name for path in out.glob("[!.]*")) == sorted(path.name for path in source.iterdir())
    for path in out.glob("*.onnx"):
        onnx.checker.check_model(path, full_check=True)
        for name, kind in types_in(path).items():
            assert (kind == onnx.TensorProto.FLOAT16) == name.startswith(("past", "present")), name
        touched = [name for node in casts(onnx.load(path)) for name in (*node.input, *node.output)]
        assert not any(name.startswith(("past", "present", "y_out1", "f_out1")) for name in touched)
    assert onnx_amp.validate(source, out, PROMPTS, runtime="emulated").validation.drift == report.validation.drift
    assert 'id="steps"' in to_html(report)


def test_io_keep_leaves_the_cache_and_a_name_takes_its_other_end_along(tmp_path):
    source = encoder_decoder(tmp_path / "source")
    onnx_amp.convert(source, tmp_path / "kept", io="keep")
    assert onnx.TensorProto.FLOAT16 not in types_in(tmp_path / "kept/decoder_model_merged.onnx").values()
    onnx_amp.convert(source, tmp_path / "named", io="last_hidden_state")
    assert types_in(tmp_path / "named/decoder_model.onnx")["encoder_hidden_states"] == onnx.TensorProto.FLOAT16


def test_a_cache_that_does_not_fit_stays_fp32(tmp_path):
    source = causal(tmp_path / "source", wv=weight(WIDTH, WIDTH) * 3e4)
    assert onnx_amp.convert(source, data=PROMPTS).plan.io_names == []


def test_a_cache_whose_rounding_misses_the_budget_stays_fp32_unless_it_is_asked_for(tmp_path):
    # Every key has the same large part. A Softmax cancels it, and 16 bits keep few digits of the rest.
    source = causal(tmp_path / "source")
    graph = onnx.load(source / "model.onnx")
    [made] = [node for node in graph.graph.node if node.output[0] == "dwk_out"]
    made.output[0] = "small"
    graph.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(2000 + normal(WIDTH)), "common"))
    place = list(graph.graph.node).index(made) + 1
    graph.graph.node.insert(place, onnx.helper.make_node("Add", ["small", "common"], ["dwk_out"], "shift"))
    onnx.save(graph, source / "model.onnx")

    with pytest.warns(onnx_amp.OnnxAmpWarning, match="The KV cache stays FP32"):
        result = onnx_amp.convert(source, data=PROMPTS)
    assert result.report.passed and result.plan.io_names == [] and result.report.summary.mac_share > 0.5
    with pytest.raises(onnx_amp.BudgetError):
        onnx_amp.convert(source, data=PROMPTS, io="past_key_values.*,present.*")


def generated(folder, prompts, most=6):
    generator = load_driver(folder)
    with Session({"model.onnx": CpuRunner(folder / "model.onnx")}) as session:
        steps = generator.steps(session, generator.routes[0], prompts, most)
        return np.stack([np.where(step.is_running, step.tokens, -1) for step in steps], 1)


def test_decoding_with_a_cache_and_padding_equals_decoding_each_prompt_afresh(tmp_path):
    folder = causal(tmp_path)
    empty = {f"past_key_values.0.{part}": np.zeros((1, 1, 0, WIDTH), np.float32) for part in ("key", "value")}
    with CpuRunner(folder / "model.onnx") as runner:
        for ids, mask, tokens in zip(*PROMPTS.values(), generated(folder, PROMPTS), strict=True):
            text = ids[mask == 1].tolist()
            for token in tokens[tokens >= 0]:
                feeds = {"input_ids": np.array([text]), "attention_mask": np.ones((1, len(text)), np.int64)}
                assert runner.infer(feeds | empty)["logits"][0, -1].argmax() == token
                text.append(token)


def test_the_settings_end_a_text_and_suppress_tokens(tmp_path):
    folder = causal(tmp_path)
    first = generated(folder, PROMPTS)[0, 0]
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [END, int(first)]}))
    assert generated(folder, PROMPTS)[0, :2].tolist() == [first, -1]
    (folder / "generation_config.json").write_text(json.dumps({"suppress_tokens": [int(first)]}))
    assert first not in generated(folder, PROMPTS)


def speaking(folder, **settings):
    """Returns a generator with the settings of a multilingual Whisper, whose forced tokens say "transcribe German"."""
    tables = {"lang_to_id": {"<|de|>": 10, "<|fr|>": 11}, "task_to_id": {"transcribe": 20, "translate": 21}}
    tables |= {"forced_decoder_ids": [[1, 10], [2, 20]], "no_timestamps_token_id": 30}
    (encoder_decoder(folder, separate=False) / "generation_config.json").write_text(json.dumps(tables | settings))
    return load_driver(folder)


@pytest.mark.parametrize(
    ("settings", "start"),
    [
        ({}, [[10], [20], [30]]),
        ({"language": "<|fr|>"}, [[11], [20], [30]]),
        ({"language": "fr", "task": "translate"}, [[11], [21], [30]]),
        ({"task": "translate"}, [[10, 11], [21], [30]]),
        pytest.param({"language": "French"}, [[11], [20], [30]], marks=pytest.mark.slow),
    ],
)
def test_a_language_and_a_task_come_before_the_forced_tokens(tmp_path, settings, start):
    assert speaking(tmp_path, **settings).fixed_tokens() == start


def test_an_unknown_task_is_named(tmp_path):
    with pytest.raises(onnx_amp.InputError, match="the task 'sing', which task_to_id lacks"):
        speaking(tmp_path, task="sing").fixed_tokens()


@pytest.mark.slow
@pytest.mark.parametrize("graph", ["encoder_model", "decoder_model", "decoder_with_past_model", "decoder_model_merged"])
def test_a_fault_in_any_one_graph_fails_the_folder(graph, tmp_path):
    source, out = encoder_decoder(tmp_path / "source"), tmp_path / "out"
    onnx_amp.convert(source, out)
    faulty = encoder_decoder(tmp_path / "faulty", wv=weight(WIDTH, WIDTH, 9), we=weight(WIDTH, WIDTH, 9))
    onnx_amp.convert(faulty, tmp_path / "wrong")
    (tmp_path / f"wrong/{graph}.onnx").replace(out / f"{graph}.onnx")
    report = onnx_amp.validate(source, out, PROMPTS, runtime="emulated")
    assert {"mean-kl", "clear-tokens"} <= failed(report)
    assert "a clear choice" in report.validation.task.examples[0].caption


def test_a_tie_changes_a_text_and_fails_nothing(tmp_path):
    head = 4 * weight(WIDTH, VOCABULARY)
    head[:, 32:] = head[:, :32] + normal(WIDTH, 32, scale=1e-4)
    task = onnx_amp.convert(causal(tmp_path, head=head), data=PROMPTS, time_limit=0).report.validation.task
    assert task.metrics["strings-changed"].value > 0
    assert "a near tie" in task.examples[0].caption


@pytest.mark.slow
def test_the_search_and_the_plan_treat_shared_weights_alike(tmp_path):
    source = encoder_decoder(tmp_path / "source")
    result = onnx_amp.convert(source, data=PROMPTS, max_drift=4e-4, io="keep", save_plan=tmp_path / "plan.json")
    assert result.report.search.kept
    for ending in "logits", "wq_out", "wv_out":
        names = [name for name in result.plan.nodes if name.endswith(ending) and result.plan.nodes[name].op == "MatMul"]
        assert len({result.plan.nodes[name].precision for name in names}) == 1
    again = onnx_amp.convert(source, data=PROMPTS, max_drift=4e-4, plan=tmp_path / "plan.json")
    assert again.report.validation.drift <= 2 * result.report.validation.drift
    with pytest.raises(onnx_amp.InputError, match="different graph"):
        onnx_amp.convert(causal(tmp_path / "other"), plan=tmp_path / "plan.json")


def test_an_override_need_match_in_only_one_graph_and_reaches_the_same_weights_in_the_others(tmp_path):
    nodes = onnx_amp.convert(encoder_decoder(tmp_path), keep_nodes="ywq_out").plan.nodes
    assert nodes["decoder_model.onnx:dwq_out"].precision == "fp32"
    with pytest.raises(onnx_amp.InputError, match="matches nothing"):
        onnx_amp.convert(tmp_path, keep_nodes="absent")


def test_a_folder_with_one_plain_graph_is_judged_as_that_graph(tmp_path):
    (source := tmp_path / "source").mkdir()
    saved(parse("g (float[n,16] x) => (float[n,16] y) { y = MatMul(x, w) }", w=weight(16, 16)), source / "model.onnx")
    assert onnx_amp.convert(source, tmp_path / "out", data={"x": normal(8, 16)}).report.verdict == "passed"
    assert (tmp_path / "out/model.onnx").is_file()


def test_what_cannot_be_done_with_a_folder_is_refused_and_nothing_is_lost(tmp_path):
    source = encoder_decoder(tmp_path / "source")
    before = {path: path.read_bytes() for path in source.iterdir()}
    (tmp_path / "file").touch()
    for output, complaint in (source, "which is an input"), (tmp_path / "file", "must be one too"):
        with pytest.raises(onnx_amp.InputError, match=complaint):
            onnx_amp.convert(source, output)
    assert {path: path.read_bytes() for path in source.iterdir()} == before
    with pytest.raises(onnx_amp.InputError, match="has no decoder_model"):
        onnx_amp.validate(source, encoder_decoder(tmp_path / "merged", separate=False), PROMPTS)
    (source / "decoder_model_copy.onnx").write_bytes(before[source / "decoder_model.onnx"])
    with pytest.raises(onnx_amp.InputError, match="work together"):
        onnx_amp.convert(source)


@pytest.mark.slow
def test_the_command_line(tmp_path):
    causal(tmp_path / "source")
    np.savez(tmp_path / "prompts.npz", **PROMPTS)
    arguments = "--data", "prompts.npz", "--max-new-tokens", "4", "--html", "report.html"
    done = command("convert", "source", "-o", "out", *arguments, cwd=tmp_path)
    assert (done.returncode, "100% of 32 steps" in done.stdout) == (0, True), done.stdout + done.stderr


@either_kind
def test_the_verdict_covers_the_longest_text_that_is_built_for(make, tmp_path):
    source = make(tmp_path / "source")
    axis = "past_sequence_length" if make is causal else "past_decoder_sequence_length"
    report = onnx_amp.convert(source, data=PROMPTS, profiles=f"{axis}=1:8:200").report
    assert report.validation.stress[-1].name == "a text of 200 tokens, the longest"
    assert 0 < report.validation.stress[-1].drift < 1e-2


def test_an_axis_that_only_one_graph_names_may_be_given_a_range(tmp_path):
    source = encoder_decoder(tmp_path / "source")
    encoder = onnx.load(source / "encoder_model.onnx")
    for value in encoder.graph.input:
        value.type.tensor_type.shape.dim[1].dim_param = "source_length"
    onnx.save(encoder, source / "encoder_model.onnx")
    decoder = onnx.load(source / "decoder_model.onnx")
    [ids] = (value for value in decoder.graph.input if value.name == "input_ids")
    ids.type.tensor_type.shape.dim[1].dim_param = "target_length"
    onnx.save(decoder, source / "decoder_model.onnx")
    assert onnx_amp.convert(source, data=PROMPTS, profiles="source_length=1:8:16,target_length=1:1:2").report.passed
