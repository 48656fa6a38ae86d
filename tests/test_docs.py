"""Runs the manual's examples on a small classifier, and follows its links.

An example whose comment starts with "needs" is not run, nor is one for another program. One whose comment is
"exits 1" must do so.
"""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import onnx_amp as api
from onnx_amp.pipeline.definition import load_pipeline
from onnx_amp.pipeline.recipes import load_recipe
from tests.command_line import onnx_amp
from tests.graphs import normal, parse, saved, weight

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
on_each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


@pytest.fixture
def folder(tmp_path):
    model = parse(
        """g (float[N,3,224,224] x) => (float[N,10] y) {
            c = Conv<strides=[56,56]>(x, k) t = Tanh(c) f = Flatten(t) scores = MatMul(f, w) y = Softmax(scores) }""",
        k=normal(2, 3, 1, 1),
        w=weight(32, 10),
    )
    api.convert(saved(model, tmp_path / "model.onnx"), tmp_path / "model.fp16.onnx")
    np.savez(tmp_path / "inputs.npz", x=normal(4, 3, 224, 224))
    return tmp_path


@pytest.mark.slow
@on_each_page
def test_examples_run(page, folder):
    for language, code in blocks(page, "(sh|python)"):
        if language == "python" and not code.startswith("# needs"):
            done = subprocess.run([sys.executable, "-c", code], cwd=folder, capture_output=True, text=True)
            assert done.returncode == 0, f"{code}\n{done.stderr}"
        for line in (line for line in code.splitlines() if line.startswith("onnx_amp ") and "# needs" not in line):
            done = onnx_amp(
                *shlex.split(line, comments=True)[1:], cwd=folder, env={"ONNX_AMP_CACHE": str(folder / "cache")}
            )
            assert done.returncode == line.endswith("# exits 1"), f"{line}\n{done.stdout}{done.stderr}"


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
