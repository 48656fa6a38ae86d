"""Folders as the hub and diffusers lay them out."""

import json
import shutil

import onnx
import pytest

import onnx_amp
from onnx_amp.errors import InputError
from onnx_amp.graph.model import Model
from tests.generators import PROMPTS, causal
from tests.graphs import parse, saved, weight


def listing(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("[!.]*") if path.is_file()}


def write(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(".onnx"):
            saved(parse("g (float[1,64] x) => (float[1,64] y) { y = MatMul(x, w) }", w=weight(64, 64)), folder / name)
        else:
            (folder / name).write_text(json.dumps({"name": name}))
    return folder


@pytest.fixture
def repository(tmp_path):
    folder = causal(tmp_path / "repository")
    write(folder, "onnx/model_q4f16.onnx", "onnx/model_q4f16.onnx_data", "1_Pooling/config.json")
    shutil.move(folder / "model.onnx", folder / "onnx")
    return folder


KEPT = {"config.json", "notes.txt", "1_Pooling/config.json", "onnx/model.onnx"}


def test_a_repository_converts_from_its_root_and_keeps_its_layout(repository, tmp_path):
    write(repository, "model.safetensors", "openvino/openvino_model.bin")
    report = onnx_amp.convert(repository, tmp_path / "out", data=PROMPTS, save_plan=tmp_path / "plan.json").report
    assert report.validation.task.name == "text-generation"
    assert listing(tmp_path / "out") == KEPT
    left_out = "Other versions of its graphs were left out: onnx/model_q4f16.onnx."
    assert f"{left_out} To convert one of them, name its file." in report.warnings
    assert onnx_amp.validate(repository, tmp_path / "out", PROMPTS).passed
    onnx_amp.convert(repository, tmp_path / "again", plan=tmp_path / "plan.json")
    assert onnx.load(tmp_path / "again/onnx/model.onnx") == onnx.load(tmp_path / "out/onnx/model.onnx")


def test_an_output_inside_the_repository_is_no_part_of_it(repository):
    for _ in range(2):
        onnx_amp.convert(repository, repository / "fp16")
    assert listing(repository / "fp16") == KEPT


def test_a_graph_in_a_subfolder_is_never_overwritten_by_its_own_conversion(repository):
    with pytest.raises(InputError, match="would overwrite"):
        onnx_amp.convert(repository, repository)


def test_a_second_conversion_removes_the_first_ones_parts(repository, tmp_path):
    onnx_amp.convert(write(tmp_path / "old", "model_index.json", "unet/model.onnx"), tmp_path / "out")
    onnx_amp.convert(repository, tmp_path / "out")
    assert listing(tmp_path / "out") == KEPT


def test_a_graph_of_the_users_in_the_output_is_not_mixed_in(repository, tmp_path):
    with pytest.raises(InputError, match=r"holds onnx/mine.onnx"):
        onnx_amp.convert(repository, write(tmp_path / "out", "onnx/mine.onnx"))


PIPELINE = {"model_index.json", "unet/model.onnx", "unet/config.json", "vae/model.onnx", "tokenizer/vocab.json"}


def test_each_part_of_a_diffusion_pipeline_converts(tmp_path):
    result = onnx_amp.convert(write(tmp_path / "pipeline", *PIPELINE), tmp_path / "out")
    assert listing(tmp_path / "out") == PIPELINE and result.report.summary.ops["MatMul"].fp16 == 2


@pytest.mark.slow
def test_each_part_gets_its_own_engine_and_a_second_run_is_cached(tmp_path):
    folder = write(tmp_path / "pipeline", *PIPELINE)
    for _ in range(2):
        report = onnx_amp.run(folder, out=tmp_path / "out")
    assert report.passed and listing(tmp_path / "out/model.fp16") == PIPELINE
    assert listing(tmp_path / "out/model.fp16.engines") >= {"unet/model.engine", "vae/model.engine"}
    assert [stage.outcome for stage in report.stages if stage.name in ("convert", "build")] == ["cached"] * 2


@pytest.mark.slow
def test_a_repository_is_packaged(repository, tmp_path):
    options = {"pipeline": "deploy", "allow_emulated": True, "target": "onnxruntime", "max_new_tokens": 2}
    assert onnx_amp.run(repository, data=PROMPTS, out=tmp_path / "out", **options).passed
    assert "repository_model/1/model.onnx" in listing(tmp_path / "out/triton")


def test_a_folder_of_unrelated_models_lists_them_all(tmp_path):
    with pytest.raises(InputError, match=r"Did you mean .*cats, .*dogs\?"):
        Model.at(write(tmp_path, "cats/model.onnx", "dogs/model.onnx"))


def test_only_another_version_of_a_graph_that_is_there_is_left_out(tmp_path):
    graphs = "decoder_model.onnx", "decoder_model_merged.onnx", "head_int8.onnx", "model.onnx"
    variants = "decoder_model_merged_quantized.onnx", "model.opt.onnx", "model_O2.onnx", "model_qint8_avx512_vnni.onnx"
    model = Model.at(write(tmp_path, *graphs, *variants))
    assert (tuple(model.graphs), tuple(model.variants), model.companions) == (graphs, variants, [])
