"""Runs the manual's examples on small models, and follows its links.

An example whose comment starts with "needs" gets a stand-in for what it names. If there can be none, a command is only
parsed and a script is only compiled. An example whose comment is "exits 1" must do so. Other programs are not run.
"""

import re
import shlex
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import typer
from PIL import Image

import onnx_amp as api
from onnx_amp.cli.commands import app
from onnx_amp.pipeline.definition import load_pipeline
from onnx_amp.pipeline.recipes import load_recipe
from tests.command_line import in_process
from tests.generators import PROMPTS, encoder_decoder
from tests.graphs import normal, parse, saved, weight
from tests.metrics.tasks.judging import write_upscaler
from tests.metrics.tasks.texts import write_reader, write_reranker, write_tagger
from tests.metrics.tasks.yolo import scene, yolo

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
on_each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


on_each_page_with_examples = pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "(sh|python)")], ids=lambda page: page.name
)


class Example(NamedTuple):
    language: str
    code: str

    @property
    def need(self):
        found = re.search(r"# needs ([^;\n]*)", self.code)
        return found[1] if found else None

    @property
    def words(self):
        return shlex.split(self.code, comments=True)[1:]


def examples_in(page):
    """Yields each script, and each line that calls onnx_amp, in the page's order."""
    for language, code in blocks(page, "(sh|python)"):
        if language == "python":
            yield Example(language, code)
        else:
            yield from (Example(language, line) for line in code.splitlines() if line.startswith("onnx_amp "))


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The working folder, with the classifier and the samples that most examples name."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ONNX_AMP_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("GITHUB_STEP_SUMMARY", raising=False)
    model = parse(
        """g (float[N,3,224,224] x) => (float[N,10] y) {
            c = Conv<strides=[56,56]>(x, k) t = Tanh(c) f = Flatten(t) scores = MatMul(f, w) y = Softmax(scores) }""",
        k=normal(2, 3, 1, 1),
        w=weight(32, 10),
    )
    api.convert(saved(model, tmp_path / "model.onnx"), tmp_path / "model.fp16.onnx")
    np.savez(tmp_path / "inputs.npz", x=normal(16, 3, 224, 224))
    return tmp_path


def write_photos(name):
    Path(name).mkdir()
    for seed in range(4):
        Image.fromarray(np.uint8(255 * scene(seed)[0])).save(f"{name}/{seed}.png")


def write_detector():
    """It has the metadata that Ultralytics writes, from which `init` learns the preprocessing."""
    model = yolo("raw", metadata=True)
    model.metadata_props.add(key="imgsz", value="[640, 640]")
    saved(model, "yolo.onnx")


def write_rn50_and_photos():
    """A recipe in ./models hides the bundled one, which would download its model."""
    Path("models").mkdir()
    Path("models/rn50.toml").write_text('source = "../model.onnx"\n[preprocess.image]\nsize = 224')
    write_photos("my_photos")


def write_generator():
    """It has no processor, so its clips are arrays of the encoder's inputs."""
    encoder_decoder(Path("whisper"), merged=False)
    Path("clips").mkdir()
    np.savez("clips/all.npz", **PROMPTS)


def write_stream():
    text = """g (float[1,8] x, float[1,16] state) => (float[1,4] y, float[1,16] stateN) {
        heard = MatMul(x, w) faded = Mul(state, decay) stateN = Add(faded, heard) y = MatMul(stateN, v) }"""
    saved(parse(text, w=weight(8, 16), v=weight(16, 4), decay=0.9), "vad.onnx")
    np.savez("stream.npz", x=normal(32, 1, 8))


STAND_INS = {
    "a detector": write_detector,
    "its photos": lambda: write_photos("images"),
    "a folder of photos": write_rn50_and_photos,
    "a folder": write_generator,
    "a model with state": write_stream,
    "a reranker": lambda: write_reranker(Path("reranker")),
    "a reader": lambda: write_reader(Path("reader")),
    "a tagger": lambda: write_tagger(Path("tagger")),
    "an upscaler": lambda: write_upscaler(Path()),
}
WITHOUT_STAND_IN = {"a download", "the hub", "a GPU", "a saved Paddle model", "a package of a transformers model"}


def run(example):
    if example.language == "python":  # A new interpreter shows that the script imports all that it uses.
        return subprocess.run([sys.executable, "-c", example.code], capture_output=True, text=True)
    return in_process(*example.words)


@pytest.mark.slow
@on_each_page_with_examples
def test_examples_run(page, folder):
    examples = [example for example in examples_in(page) if example.need not in WITHOUT_STAND_IN]
    assert examples, "None of the page's examples can be run."
    for need in {example.need for example in examples if example.need}:
        STAND_INS[need]()
    for example in examples:
        done = run(example)
        assert done.returncode == example.code.endswith("# exits 1"), f"{example.code}\n{done.stdout}{done.stderr}"


def parse_command(words):
    """Raises the command line's own error for a wrong command, flag, choice or number of arguments."""
    name, *arguments = words
    typer.main.get_command(app).commands[name].make_context(name, arguments)


@pytest.mark.parametrize(
    "example",
    [
        pytest.param(example, id=f"{page.name}: {example.need}")
        for page in PAGES
        for example in examples_in(page)
        if example.need in WITHOUT_STAND_IN
    ],
)
def test_an_example_that_cannot_run_here_is_well_formed(example, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # `run` writes a report even of a line that it cannot parse.
    if example.language == "python":
        compile(example.code, "example", "exec")
    else:
        parse_command(example.words)


def test_a_stale_flag_would_be_noticed():
    with pytest.raises(Exception, match="No such option"):
        parse_command(["export", "hf:openai/whisper-tiny", "--entire", "-o", "whisper"])


def test_toml_examples_are_read(folder):
    def example(page):
        (folder / "example.toml").write_text(blocks(ROOT / "docs" / page, "toml")[0])
        return folder / "example.toml"

    plan = api.convert(folder / "model.onnx", policy=example("precision.md")).plan
    assert [decision.rule for decision in plan.nodes.values() if decision.op == "Tanh"] == ["override"]
    assert "package" in load_pipeline(example("ci.md")).stages
    (folder / "net.py").write_text("def build(): ...")
    assert load_recipe(example("recipes.md")).options.max_drift == 5e-3


@on_each_page
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\((?!https?:)([^)]+)\)", page.read_text(encoding="utf-8")):
        name, _, anchor = target.partition("#")
        path = page.parent / name if name else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}, target
