"""Generators on engines whose bindings are the real builder's. The GPU is a double."""

import onnx
import pytest

import onnx_amp
from onnx_amp.errors import InputError, OnnxAmpWarning
from onnx_amp.execution.drivers import load_driver
from onnx_amp.execution.session import Session
from onnx_amp.runtimes.cpu import CpuRunner
from onnx_amp.runtimes.tensorrt.runner import TensorRTRunner
from tests.generators import PROMPTS, VOCABULARY, WIDTH, causal, encoder_decoder
from tests.graphs import normal, weight
from tests.runtimes.doubles.tensorrt import Machine

pytestmark = pytest.mark.slow

MERGED = "decoder_model_merged.onnx"
RANGES = "batch_size=8,sequence_length=1,encoder_sequence_length=2:5:9,past_decoder_sequence_length=0:2:4"


@pytest.fixture(autouse=True)
def machine(monkeypatch):
    return Machine(monkeypatch)


def merged(folder, axis):
    """Some releases of Optimum give the encoder's part of the cache an axis of its own."""
    model = onnx.load(encoder_decoder(folder, separate=False) / MERGED)
    for value in (value for value in model.graph.input if ".encoder." in value.name):
        value.type.tensor_type.shape.dim[2].dim_param = axis
    onnx.save(model, folder / MERGED)
    return folder


@pytest.mark.parametrize("axis", ["encoder_sequence_length", "encoder_sequence_length_out"])
def test_a_merged_decoder_takes_its_first_step(tmp_path, axis):
    source = merged(tmp_path / "source", axis)
    onnx_amp.build(source, tmp_path / "engines", data=PROMPTS, max_new_tokens=3)
    report = onnx_amp.validate(source, tmp_path / "engines", PROMPTS, max_new_tokens=3)
    assert (report.verdict, report.validation.drift) == ("passed", pytest.approx(0, abs=1e-5))


@pytest.mark.parametrize(
    ("axis", "refusal"), [("encoder_sequence_length", "must be equal"), ("other", "Shape calculation failed")]
)
def test_the_double_refuses_an_encoder_cache_of_another_length(tmp_path, axis, refusal):
    source = merged(tmp_path, axis)
    ranges = f"{RANGES},other=2:5:9" if axis == "other" else RANGES
    onnx_amp.build(source / MERGED, tmp_path / "m.engine", profiles=ranges)
    feeds = {
        "input_ids": PROMPTS["input_ids"][:, :1],
        "encoder_attention_mask": PROMPTS["attention_mask"],
        "encoder_hidden_states": normal(8, 5, WIDTH),
        "use_cache_branch": [False],
    }
    for part in "key", "value":
        feeds[f"past_key_values.0.decoder.{part}"] = normal(8, 1, 0, WIDTH)
        feeds[f"past_key_values.0.encoder.{part}"] = normal(8, 1, 3, WIDTH)
    with TensorRTRunner(tmp_path / "m.engine") as runner, pytest.raises(InputError, match=refusal):
        runner.infer(feeds)


@pytest.fixture
def parting(tmp_path):
    """FP32 ends its text within two tokens, and the candidate never writes that end token."""
    prompt, driver = {name: rows[:1] for name, rows in PROMPTS.items()}, load_driver(causal(tmp_path / "first"))
    with Session({"model.onnx": CpuRunner(tmp_path / "first/model.onnx")}) as session:
        end = int(list(driver.steps(session, driver.routes[0], prompt, 2))[-1].tokens[0])
    head = 4 * weight(WIDTH, VOCABULARY)
    head[:, end] = 0
    source, candidate = causal(tmp_path / "source"), causal(tmp_path / "candidate", head=head)
    (source / "config.json").write_text(f'{{"eos_token_id": {end}}}')
    return source, candidate, prompt


@pytest.mark.filterwarnings("error:.*was cut")
def test_a_candidate_that_writes_past_the_end_token_gets_a_verdict(parting):
    report = onnx_amp.validate(*parting, runtime="tensorrt", max_new_tokens=6)
    assert report.exit_status == 1


def test_a_text_ends_where_the_engines_profile_does(parting, tmp_path):
    source, candidate, prompt = parting
    onnx_amp.build(candidate, tmp_path / "engines", data=prompt, max_new_tokens=3)
    with pytest.warns(OnnxAmpWarning, match="was cut after 3 tokens"):
        report = onnx_amp.validate(source, tmp_path / "engines", prompt, max_new_tokens=6)
    assert report.exit_status == 1
