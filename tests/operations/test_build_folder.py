"""An engine for each graph of a folder, from the real builder."""

import pytest

from onnx_amp.checks import Status
from onnx_amp.errors import InputError
from onnx_amp.formats.plan import Plan
from onnx_amp.graph.model import Model
from onnx_amp.operations import build as operation
from onnx_amp.operations.build import build, protect_build
from onnx_amp.options.declared import JsonOption
from onnx_amp.reports.html import to_html
from onnx_amp.reports.markdown import to_markdown
from onnx_amp.runtimes.tensorrt.manifest import read_manifest
from tests.generators import PROMPTS, causal, encoder_decoder
from tests.graphs import parse, saved, with_names
from tests.operations.test_build_profiles import protecting
from tests.projects import names_in
from tests.runtimes.doubles import nvml

pytestmark = pytest.mark.slow

RANGES = "batch_size=1:2:4,sequence_length=1,encoder_sequence_length=1:5:9,past_decoder_sequence_length=1:4:8"
MERGED = "decoder_model_merged.onnx"


@pytest.fixture(autouse=True)
def _no_gpu(monkeypatch):
    nvml.unplug(monkeypatch)


@pytest.fixture
def pair(tmp_path):
    (folder := tmp_path / "pair").mkdir()
    saved(with_names(parse("g (float[b, n] x) => (float[b, n] y) { y = Neg(x) }")), folder / "a.onnx")
    saved(with_names(parse("g (float16[b, 4] z) => (float16[b, 4] y) { y = Exp(z) }")), folder / "b.onnx")
    return folder


def refusing(monkeypatch, *graphs):
    real = operation.build_engine

    def build_engine(flavor, path, **given):
        if path.name in graphs:
            raise InputError("TensorRT cannot build the model.")
        return real(flavor, path, **given)

    monkeypatch.setattr(operation, "build_engine", build_engine)


def test_each_graph_takes_the_axes_that_it_has(pair, tmp_path):
    report = build(pair, out := tmp_path / "out", profiles=["b=1:2:4,n=1", "b=1:2:4,n=2:8:9"])
    assert names_in(out) == {"a.engine", "a.engine.json", "b.engine", "b.engine.json"}
    assert [len(read_manifest(out / name).profiles) for name in ("a.engine", "b.engine")] == [2, 1]
    assert (report.engine, list(report.engines)) == (None, ["a.onnx", "b.onnx"])
    assert report.files["engine"].size == sum(path.stat().st_size for path in out.glob("*.engine"))
    assert f"--onnx={pair / 'b.onnx'} --saveEngine={out / 'b.engine'}" in report.engines["b.onnx"].trtexec
    assert "n=2:8:9" in to_markdown(report)
    assert "<summary>b.onnx</summary>" in to_html(report)


def test_engines_may_lie_among_the_graphs_and_be_built_again(pair):
    for _ in range(2):
        assert build(pair, pair, shapes="x:1x2,z:1x4").passed


def test_the_engine_of_a_graph_that_is_gone_leaves_the_folder(pair, tmp_path):
    build(pair, out := tmp_path / "out", shapes="x:1x2,z:1x4")
    (pair / "b.onnx").unlink()
    (out / "mine.engine").write_text("mine")
    build(pair, out, shapes="x:1x2")
    assert names_in(out) == {"a.engine", "a.engine.json", "mine.engine"}


def test_the_settings_go_with_the_engines_and_replace_none_of_the_users(pair, tmp_path):
    (out := tmp_path / "out").mkdir()
    (out / "tokenizer.json").write_text("mine")
    for text in "first", "second":
        for name in "config.json", "tokenizer.json", "notes.txt":
            (pair / name).write_text(text)
        build(pair, out, shapes="x:1x2,z:1x4")
        assert [(out / name).read_text() for name in ("config.json", "tokenizer.json")] == [text, "mine"]
    assert "notes.txt" not in names_in(out)
    with pytest.raises(InputError, match="an input"):
        protect_build(Model.at(pair), out, JsonOption(json=pair / "config.json"))


def test_one_failed_audit_writes_nothing(pair, tmp_path):
    plan = Plan.joined({"a.onnx": protecting(y="Neg"), "b.onnx": protecting(y="Exp")})
    report = build(pair, tmp_path / "out", shapes="b=1,n=2", plan=plan)
    assert [check.name for check in report.checks_that(Status.FAILED)] == ["engine audit of b.onnx"]
    assert "b.onnx:y" in to_markdown(report)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"profiles": "b=1,nn=2"}, "axis 'nn'.* Did you mean 'n'"),
        ({"shapes": "x:1x2"}, "b.onnx: An engine needs a range"),
        ({"shapes": "b=1,n=1", "plan": protecting(y="Neg")}, "plan is for another model"),
        ({"shapes": "b=1,n=1", "timing_cache": "out/b.engine"}, "another output"),
        ({"shapes": "b=1,n=1", "timing_cache": "pair/b.onnx"}, "an input"),
        ({"shapes": "b=1,n=1", "output": "pair/a.onnx"}, "the output must be one too"),
    ],
)
def test_mistakes_write_nothing(pair, monkeypatch, options, message):
    monkeypatch.chdir(pair.parent)
    with pytest.raises(InputError, match=message):
        build(pair, **{"output": "out", **options})
    assert names_in(pair.parent) == {"pair"}


def test_prompts_give_a_generator_its_two_profiles(tmp_path):
    report = build(causal(tmp_path / "g"), data=PROMPTS, max_new_tokens=3)
    prompt, step = report.engines["model.onnx"].manifest.profiles
    assert (prompt["attention_mask"].max[1], step["input_ids"].max[1], step["attention_mask"].max[1]) == (5, 1, 7)
    [warning] = report.warnings
    assert "takes no size beyond those of the samples" in warning


def test_a_merged_decoder_may_fail_where_the_separate_ones_build(tmp_path, monkeypatch):
    refusing(monkeypatch, MERGED)
    report = build(encoder_decoder(tmp_path / "g"), tmp_path / "out", profiles=RANGES)
    assert (report.passed, len(report.engines)) == (True, 3)
    assert f"build of {MERGED}" in [check.name for check in report.checks_that(Status.NOT_RUN)]
    assert "Use decoder_model.onnx and decoder_with_past_model.onnx" in report.warnings[0]


@pytest.mark.parametrize(
    ("refused", "graphs"),
    [
        ([MERGED], {"separate": False}),
        ([MERGED, "decoder_model.onnx"], {}),
        (["decoder_model.onnx"], {"merged": False}),
    ],
)
def test_a_graph_with_no_stand_in_must_build(tmp_path, monkeypatch, refused, graphs):
    refusing(monkeypatch, *refused)
    with pytest.raises(InputError, match=r"\.onnx: TensorRT cannot build"):
        build(encoder_decoder(tmp_path / "g", **graphs), tmp_path / "out", profiles=RANGES)
    assert not (tmp_path / "out").exists()
