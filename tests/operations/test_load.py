"""`load` on the emulator, and on doubles of the two GPU runtimes."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import onnx_amp
from onnx_amp import InputError, OnnxAmpWarning, UnavailableError
from onnx_amp.execution.drivers import load_driver
from onnx_amp.execution.session import Session
from onnx_amp.runtimes.cpu import CpuRunner
from onnx_amp.runtimes.tensorrt.manifest import manifest_path
from tests.end_to_end.test_other_tools import ending_in_a_zipmap
from tests.generators import END, causal, encoder_decoder, with_tokenizer
from tests.graphs import normal, parse, saved, weight
from tests.runtimes.doubles import nvml
from tests.runtimes.doubles.onnxruntime import Provider
from tests.runtimes.doubles.tensorrt import Machine

W = weight(4, 4)
MODEL = parse(
    "g (float[n, 4] x, int32[1] k) => (float[n, 4] y, int32[1] same) { y = MatMul(x, w) same = Identity(k) }", w=W
)
TEXTS = ["w5 w9 w33 w7", "w41 w12"]


@pytest.fixture(autouse=True)
def _no_gpu(monkeypatch):
    nvml.unplug(monkeypatch)


@pytest.fixture
def machine(monkeypatch):
    return Machine(monkeypatch)


@pytest.fixture
def converted(tmp_path):
    onnx_amp.convert(MODEL, tmp_path / "m.onnx")
    return tmp_path / "m.onnx"


@pytest.fixture
def engine(machine, converted, tmp_path):
    onnx_amp.build(converted, tmp_path / "m.engine", profiles=["n=1:2:4", "n=8"])
    return tmp_path / "m.engine"


def assert_runs_in_fp16(model, sizes=(2, 2, 8, 1)):
    """The inputs have other types than the model's, and all the results are read after the last call."""
    inputs, k = [normal(rows, 4, seed=seed) for seed, rows in enumerate(sizes)], np.array([7], np.int32)
    results = [model(x=x.astype(np.float64), k=[7] if index else k) for index, x in enumerate(inputs)]
    k[0] = 0
    for x, result in zip(inputs, results, strict=True):
        assert (result["y"].dtype, result["same"].tolist()) == (np.float32, [7])
        np.testing.assert_allclose(result["y"], x @ W, atol=5e-3)
        np.testing.assert_array_equal(result["y"], result["y"].astype(np.float16))


def test_with_no_gpu_a_model_runs_on_the_emulator(converted):
    model = onnx_amp.load(converted)
    assert model.runtime == "emulated 16-bit storage on the CPU"
    assert_runs_in_fp16(model)


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_16_bit_inputs_and_a_default_are_fed(precision):
    source = parse("g (float[2] x, float[2] b) => (float[2] y) { y = Add(x, b) }", b=[1.0, 2.0])
    model = onnx_amp.load(onnx_amp.convert(source, precision=precision, io="low").model)
    assert model(x=[1, 1])["y"].tolist() == [2, 3]
    assert model(x=[1, 1], b=[5, 5])["y"].tolist() == [6, 6]


def test_an_optional_input_may_be_left_out_and_a_map_comes_back():
    text = """g (float[2] x, optional(float[2]) prior) => (bool has, float[2] y) {
        has = OptionalHasElement(prior) y = Neg(x) }"""
    model = onnx_amp.load(parse(text))
    assert [model(x=[1, 2])["has"], model(x=[1, 2], prior=normal(2))["has"]] == [False, True]
    classifier = onnx_amp.load(onnx_amp.convert(ending_in_a_zipmap()).model)
    assert classifier(x=normal(1, 64))["scores"][0].keys() == {"a", "b", "c"}


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"x": normal(2, 4)}, r"also needs k: int32\[1\]"),
        ({"xx": normal(2, 4), "k": [1]}, "no input 'xx'.*Did you mean 'x'"),
        ({"x": "words", "k": [1]}, "'x' cannot be read as float32"),
        ({"x": normal(2, 4), "k": [0.5]}, "'k' that int32 cannot hold"),
        ({"x": normal(2, 5), "k": [1]}, "invalid dimensions for input: x"),
    ],
)
def test_a_wrong_input_is_named(converted, inputs, message):
    with pytest.raises(InputError, match=message):
        onnx_amp.load(converted)(**inputs)


def test_what_cannot_be_loaded_or_generate_says_why(converted, tmp_path):
    with pytest.raises(InputError, match="no such file or folder"):
        onnx_amp.load(tmp_path / "absent.engine")
    with pytest.raises(InputError, match="not a generator's folder"):
        onnx_amp.load(tmp_path).generate("w5")
    with pytest.raises(InputError, match="has no tokenizer"):
        onnx_amp.load(causal(tmp_path / "mute")).generate("w5")
    with pytest.raises(UnavailableError, match="no NVIDIA GPU"):
        onnx_amp.load(converted, runtime="cuda")
    saved(MODEL, tmp_path / "other.onnx")
    with pytest.raises(InputError, match=r"Load one of them: m\.onnx"):
        onnx_amp.load(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("has_manifest", [True, False])
def test_an_engine_runs_in_the_profile_that_fits(engine, has_manifest):
    if not has_manifest:
        manifest_path(engine).unlink()
    model = onnx_amp.load(engine)
    assert model.runtime.startswith("TensorRT-RTX") and model.runtime.endswith("on Double Ada")
    assert_runs_in_fp16(model)
    with pytest.raises(InputError, match="'x' is 5x4, and the engine takes 1x4 to 4x4"):
        model(x=normal(5, 4), k=[1])


@pytest.mark.slow
def test_threads_may_share_an_engine(engine):
    model, inputs = onnx_amp.load(engine), [normal(1 + seed % 4, 4, seed=seed) for seed in range(40)]
    with ThreadPoolExecutor(4) as pool:
        for x, result in zip(inputs, pool.map(lambda x: model(x=x, k=[1]), inputs), strict=True):
            np.testing.assert_allclose(result["y"], x @ W, atol=5e-3)


@pytest.mark.slow
def test_closing_or_dropping_a_model_frees_the_gpu(machine, engine):
    with onnx_amp.load(engine) as model:
        model(x=normal(2, 4), k=[1])
        assert machine.device.memory
    with pytest.raises(InputError, match="has been closed"):
        model(x=normal(2, 4), k=[1])
    onnx_amp.load(engine)(x=normal(2, 4), k=[1])
    gc.collect()
    assert not machine.device.memory


@pytest.mark.slow
def test_a_folder_runs_its_engine_where_it_can_and_else_its_graph(engine, monkeypatch):
    assert "TensorRT" in onnx_amp.load(engine.parent).runtime
    assert "emulated" in onnx_amp.load(engine.parent, runtime="emulated").runtime
    with pytest.raises(InputError, match="Give its ONNX model"):
        onnx_amp.load(engine, runtime="emulated")
    nvml.unplug(monkeypatch)
    assert "emulated" in onnx_amp.load(engine.parent).runtime
    with pytest.raises(UnavailableError, match="no NVIDIA GPU"):
        onnx_amp.load(engine)


def test_with_a_gpu_a_model_runs_on_onnx_runtime(monkeypatch, converted):
    Provider(monkeypatch)
    model = onnx_amp.load(converted)
    assert model.runtime.endswith("CUDA on Double Ada")
    np.testing.assert_allclose(model(x=normal(3, 4), k=[1])["y"], normal(3, 4) @ W, atol=5e-3)


@pytest.mark.slow
def test_tensorrt_builds_again_only_for_a_shape_outside_those_that_it_has_met(machine, converted, tmp_path):
    with onnx_amp.load(converted, runtime="tensorrt") as model:
        assert_runs_in_fp16(model, (2, 2, 8, 5))
        with pytest.raises(InputError, match="does not fit"):
            model(x=normal(2, 5), k=[1])
        assert_runs_in_fp16(model, (3,))
    assert (machine.builds, machine.device.memory) == (2, {})
    with pytest.raises(InputError, match="default of 'b'"):
        defaulted = parse("g (float[2] x, float[2] b) => (float[2] y) { y = Add(x, b) }", b=[1.0, 2.0])
        onnx_amp.load(defaulted, runtime="tensorrt")(x=[1, 1], b=[5, 5])
    with pytest.raises(UnavailableError, match="Run `onnx_amp build`"):
        onnx_amp.load(causal(tmp_path / "generator"), runtime="tensorrt")


def in_fp32(folder, text, most):
    driver, prompt = load_driver(folder), np.array([[int(word[1:]) for word in text.split()]])
    with Session({name: CpuRunner(graph) for name, graph in driver.model.graphs.items()}) as session:
        feeds = {"input_ids": prompt, "attention_mask": np.ones_like(prompt)}
        tokens = [int(step.tokens[0]) for step in driver.steps(session, driver.routes[-1], feeds, most)]
    return " ".join(f"w{token}" for token in tokens if token > END)


@pytest.mark.slow
@pytest.mark.parametrize("make", [causal, encoder_decoder])
def test_a_converted_folder_generates_with_no_gpu(make, tmp_path):
    source = with_tokenizer(make(tmp_path / "source"))
    onnx_amp.convert(source, tmp_path / "fp16")
    model, expected = onnx_amp.load(tmp_path / "fp16"), [in_fp32(source, text, 5) for text in TEXTS]
    assert all(expected) and "emulated" in model.runtime
    assert model.generate(TEXTS[0], max_new_tokens=5) == expected[0]
    assert model.generate(TEXTS, max_new_tokens=5) == expected
    with pytest.warns(OnnxAmpWarning, match="Cut to 16 tokens"):
        model.generate("w5 " * 20, max_new_tokens=1)
    for wrong in [], 5, np.zeros(3):
        with pytest.raises(InputError, match="generates from a text"):
            model.generate(wrong)


@pytest.mark.slow
def test_engines_that_were_built_for_a_batch_of_longer_prompts_generate_from_one(machine, tmp_path):
    source = with_tokenizer(encoder_decoder(tmp_path / "source", separate=False))
    (source / "onnx").mkdir()  # This is the hub's layout.
    for graph in source.glob("*.onnx"):
        graph.rename(source / "onnx" / graph.name)
    (prompts := tmp_path / "prompts.txt").write_text("\n".join(TEXTS))
    onnx_amp.build(source, tmp_path / "engines", data=prompts, max_new_tokens=4)
    model = onnx_amp.load(tmp_path / "engines")
    assert "Double Ada" in model.runtime
    assert model.generate(TEXTS[1], max_new_tokens=4) == in_fp32(source, TEXTS[1], 4) != ""
    with pytest.warns(OnnxAmpWarning, match="was cut after 4 tokens"):
        assert model.generate(TEXTS[0]) == in_fp32(source, TEXTS[0], 4)
