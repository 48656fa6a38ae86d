"""Nothing replaces a file that its command reads or writes, and the refusal comes before any work."""

import shutil
import sys
from pathlib import Path

import onnx
import pytest

import onnx_amp
from onnx_amp.cli.commands import app
from tests.projects import write_project

PAIR = "net.onnx low.onnx --data"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(write_project(tmp_path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    onnx_amp.convert("net.onnx", "low.onnx", save_plan="plan.json")
    onnx.save(onnx.load("net.onnx"), "net.onnx", save_as_external_data=True, location="net.data")
    for folder, file in ("samples", "inputs.npz"), ("models", "net.toml"):
        Path(folder).mkdir()
        shutil.copy(file, folder)
    Path("linked").mkdir()
    Path("linked/inner").symlink_to("../samples")
    Path("checkpoint").mkdir()
    Path("checkpoint/config.json").write_text("{}")
    Path("saves.toml").write_text('source = "net.onnx"\n[convert]\nsave_plan = "net.data"')
    Path("broken.toml").write_text('source = "net.onnx"\n[samples\ndata = "inputs.npz"')
    for name in "checkpoint/model.safetensors", "helper.py", "policy.toml", "code.py", "low.engine", "low.engine.json":
        Path(name).write_text("")


def contents():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


@pytest.mark.parametrize(
    "line",
    [
        "convert net.onnx -o out.onnx --json net.data",
        "convert net.onnx -o out.onnx --json out.onnx",
        "convert net.onnx -o out.onnx --json out.onnx.data",
        "convert net.onnx -o out.onnx --policy policy.toml --html policy.toml",
        "convert net.onnx -o out.onnx --plan plan.json --json plan.json",
        "convert net.onnx -o out.onnx --data inputs.npz --markdown inputs.npz",
        "convert net.onnx -o out.onnx --data code.py:load --json code.py",
        "convert net.onnx -o net.data",
        "convert net.onnx --json twice --html twice",
        "convert net.onnx --data samples --save-plan samples/inputs.npz",
        "convert net.onnx --data linked -o samples/inputs.npz",
        "convert net.onnx --data code.py:load --save-plan code.py",
        "convert net.onnx --data code.py:load --save-plan helper.py",
        "convert net.onnx --data inputs.npz --metric y:code.py:score>=1 -o code.py",
        "convert net.onnx --plan plan.json -o plan.json",
        "build low.onnx --data samples --timing-cache samples/inputs.npz",
        "export net.toml -o inputs.npz",
        "export net.toml -o net.toml",
        "export checkpoint -o checkpoint/model.safetensors",
        "run net.toml --save-plan inputs.npz",
        "run net.toml --timing-cache net.data",
        "run saves.toml",
        "run net.onnx --data inputs.npz --max-drift -1 --json inputs.npz",
        "inspect low.onnx --plan plan.json --json plan.json",
        f"validate {PAIR} samples --junit samples/inputs.npz",
        f"validate {PAIR} inputs.npz --metric code.py:score>=1 --json code.py",
        "validate net.onnx low.engine --data inputs.npz --json low.engine.json",
        f"diagnose {PAIR} inputs.npz --html net.data",
        "build low.onnx -o new.engine --data inputs.npz --json new.engine.json",
        "build low.onnx --data inputs.npz --plan plan.json --json plan.json",
        "build low.onnx --data inputs.npz -o inputs.npz",
        "bench net.onnx low.onnx --json net.data",
        "export net.toml -o out.onnx --json net.data",
        "recipes net.toml --json net.toml",
        "run net --json models/net.toml",
        "run net.toml --json inputs.npz",
        "run net.onnx --pipeline mistyped --json net.data",
    ],
)
def test_an_output_may_not_replace_another_file_of_the_command(line):
    before = contents()
    with pytest.raises(onnx_amp.InputError, match="overwrit"):
        app(line.split(), standalone_mode=False)
    assert contents() == before


def test_a_recipe_that_cannot_be_read_costs_no_file_that_it_may_name():
    before = contents()
    with pytest.raises(onnx_amp.InputError, match="not valid TOML"):
        onnx_amp.run("broken.toml", json="inputs.npz", junit="report.xml")
    assert "not valid TOML" in Path("report.xml").read_text()
    Path("report.xml").unlink()
    assert contents() == before


@pytest.mark.parametrize("flags", ["-o out.onnx --json samples", "-o samples", "-o ."])
def test_a_folder_is_refused_before_the_work(flags):
    with pytest.raises(onnx_amp.InputError, match="is a folder"):
        app(f"convert net.onnx {flags}".split(), standalone_mode=False)
    assert not Path("out.onnx").exists()


def test_an_earlier_page_among_the_samples_is_replaced():
    Path("samples/report.html").write_text("old")
    app(f"validate {PAIR} samples --runtime emulated --html samples/report.html".split(), standalone_mode=False)
    assert "<html" in Path("samples/report.html").read_text()


def test_python_callers_are_guarded_too():
    before = contents()
    with pytest.raises(onnx_amp.InputError, match="is an input"):
        onnx_amp.convert("net.onnx", data="samples", save_plan="samples/inputs.npz")
    assert contents() == before


def test_outputs_among_the_samples_can_be_written_again():
    for _ in range(2):
        app(
            ["convert", "net.onnx", "--data", "samples", "-o", "samples/low.onnx", "--save-plan", "samples/p.json"],
            standalone_mode=False,
        )
    assert Path("samples/p.json").exists()


def test_a_replayed_plan_may_be_saved_in_its_own_place():
    assert onnx_amp.convert("net.onnx", plan="plan.json", save_plan="plan.json").report.passed


ODD = {"loop": "loop", "long": "a" * 300, "under a file": "net.toml/x", "no such user": "~nobody-at-all/x"}


@pytest.mark.parametrize("odd", ODD.values(), ids=ODD)
@pytest.mark.parametrize(
    "line",
    [
        "convert {}",
        "convert net.onnx --data {}",
        "convert net.onnx --data {}.py:load",
        "convert net.onnx --data inputs.npz --metric {}.py:score",
        "convert net.onnx --policy {}",
        "convert net.onnx --plan {}",
        "validate net.onnx {}.engine --data inputs.npz",
        "build low.onnx --plugin {}",
        "export {} -o out.onnx",
        "init {}.onnx",
        "run {}",
        "run {}.toml",
        "run net.onnx --pipeline {}",
        "run net.onnx --compare {}",
    ],
)
def test_an_impossible_input_is_bad_input(line, odd):
    Path("loop").symlink_to("loop")
    with pytest.raises(onnx_amp.InputError):
        app(line.format(odd).split(), standalone_mode=False)


@pytest.mark.parametrize("odd", ["loop", "a" * 300, "net.toml/x"], ids=["loop", "long", "under a file"])
@pytest.mark.parametrize(
    "line",
    ["convert net.onnx -o", "inspect net.onnx --json", "build low.onnx -o", "export net.onnx -o", "run net.onnx --out"],
)
def test_an_impossible_output_is_bad_input(line, odd):
    Path("loop").symlink_to("loop")
    with pytest.raises(onnx_amp.InputError, match="Cannot write"):
        app([*line.split(), odd], standalone_mode=False)


def test_the_longest_name_can_be_written():
    assert onnx_amp.convert("net.onnx", save_plan="p" * 255).report.files["plan"].size


@pytest.mark.slow
def test_names_that_are_not_utf8_work_throughout():
    shutil.copy("net.onnx", "caf\udce9.onnx")
    shutil.copy("inputs.npz", "donn\udce9es.npz")
    options = {"data": "donn\udce9es.npz", "out": "r\udce9sultat", "cache_dir": "cache", "allow_emulated": True}
    for _ in range(2):
        assert onnx_amp.run("caf\udce9.onnx", pipeline="deploy", **options).passed
    assert "udce9" in onnx_amp.Report.load("r\udce9sultat/report.json").validation.data


def test_a_timing_cache_replaces_no_text():
    Path("notes.txt").write_text("mine")
    with pytest.raises(onnx_amp.InputError, match="is a text file"):
        onnx_amp.run("net.toml", timing_cache="notes.txt")


def test_an_element_type_that_does_not_exist_is_bad_input():
    model = onnx.load("net.onnx")
    model.graph.input[0].type.tensor_type.elem_type = 99
    with pytest.raises(onnx_amp.InputError, match="type 99"):
        onnx_amp.inspect(model)
