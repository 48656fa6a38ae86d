"""The cache never gives an old model, and never stands in for a check on new samples."""

import json
import os
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch

from onnx_amp.errors import InputError
from onnx_amp.exporters.hub_files import HubFiles
from onnx_amp.exporters.sources import ProgramSource
from onnx_amp.pipeline import stages
from onnx_amp.pipeline.cache_keys import cache_key
from onnx_amp.pipeline.recipes import load_recipe
from onnx_amp.pipeline.run import run
from onnx_amp.runtimes.cpu import CpuRunner
from tests.graphs import normal
from tests.projects import outcomes

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

SCRIPT = """
import torch
from parts.settings import SCALE

class Net(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x) * 0 + x * SCALE * float(open("gain.txt").read())

def build():
    return Net(4, 4), torch.rand(2, 4)
"""
RECIPE = 'source = "net.py:build"\ndepends_on = ["net.py"]\n[export]\nexporter = "torchscript"\n'


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ONNX_AMP_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    Path("quick.toml").write_text('stages = ["export", "convert", "validate"]')
    Path("net.toml").write_text(RECIPE)
    Path("net.py").write_text(SCRIPT)
    Path("gain.txt").write_text("1")
    Path("parts").mkdir()
    rewrite("parts/settings.py", "SCALE = 2")
    np.save("x.npy", normal(16, 4))


def rewrite(path, text):
    """With a time that never changes, as some checkouts and images have it."""
    Path(path).write_text(text)
    os.utime(path, (1e9, 1e9))


def quick(model="net.toml", data="x.npy", **options):
    return run(model, pipeline="quick.toml", data=data, out="out", **options)


def gain():
    with CpuRunner("out/model.onnx") as runner:
        return runner.infer({"x": np.ones((1, 4))})["output"].max()


def test_a_script_is_exported_afresh_and_the_later_stages_follow_what_it_built():
    quick()
    again = outcomes(quick())
    assert (again["export"], again["convert"], gain()) == ("done", "cached", 2)
    Path("gain.txt").write_text("5")
    assert (outcomes(quick())["convert"], gain()) == ("done", 10)
    rewrite("parts/settings.py", "SCALE = 3")
    assert (outcomes(quick())["convert"], gain()) == ("done", 15)


def test_the_module_is_freed_before_the_conversion(monkeypatch):
    real, seen = stages.convert, []

    def convert(*arguments, **options):
        seen.extend(type(layer).__name__ for layer in layers)
        return real(*arguments, **options)

    rewrite("parts/settings.py", "import torch\nSCALE = 2\nspare = torch.nn.ReLU()\nspare(torch.ones(1))")
    layers = weakref.WeakSet()
    monkeypatch.setattr(stages, "convert", convert)
    with torch.nn.modules.module.register_module_forward_pre_hook(lambda layer, _: layers.add(layer)):
        assert quick().passed
    assert seen == []


def test_a_stream_is_checked_step_by_step_on_its_own_state():
    Path("net.py").write_text(
        "import torch\n"
        "class Net(torch.nn.Module):\n"
        "    def forward(self, x, total):\n"
        "        return {'sum': x + (total if total.max() < 5 else 0)}\n"
        "def build():\n"
        "    return Net(), (torch.ones(1, 4), torch.zeros(1, 4))\n"
    )
    np.savez("steps.npz", x=np.ones((8, 4), np.float32))
    with pytest.raises(InputError, match=r"on steps.npz\[5\].*net.py:4 "):
        quick(data="steps.npz", state="sum=total")


@pytest.fixture
def program():
    length = torch.export.Dim("length", max=8)
    exported = torch.export.export(torch.nn.ReLU(), (torch.rand(1, 5, 4),), dynamic_shapes=({1: length},))
    torch.export.save(exported, "net.pt2")
    return "net.pt2"


def test_a_cached_export_is_checked_on_new_samples_and_only_on_new_ones(program, monkeypatch):
    def checked_on(*shape):
        np.save("x.npy", normal(*shape))
        report = quick(program)
        return outcomes(report)["export"], [check.name for check in report.checks if "export on" in check.name]

    assert checked_on(3, 6, 4) == ("done", ["export on 3 samples"])
    assert checked_on(5, 6, 4) == ("cached", ["export on 5 samples"])
    with pytest.raises(InputError, match="model itself does not take"):
        checked_on(5, 9, 4)
    monkeypatch.setattr(ProgramSource, "original", None)
    assert checked_on(3, 6, 4) == ("cached", ["export on 3 samples"])


def test_a_model_that_is_rewritten_during_its_export_is_not_stored(program, monkeypatch):
    prints = iter(["before", "after"])
    monkeypatch.setattr(ProgramSource, "fingerprint", lambda source: next(prints))
    assert "export on" in quick(program, "random").export.checks[-1].name
    assert not list(Path("cache").glob("stages/export*"))


@pytest.mark.parametrize("name", ["model.pth", "tuned.safetensors", "shards/one.safetensors", "bpe.codes"])
def test_a_folders_fingerprint_follows_any_file_that_a_loader_may_read(name):
    Path("hub/shards").mkdir(parents=True)
    Path("hub/model.safetensors.index.json").write_text(json.dumps({"weight_map": {"w": "shards/one.safetensors"}}))
    prints = set()
    for content in "ab":
        rewrite(Path("hub", name), content)
        prints.add(HubFiles(Path("hub")).fingerprint(weights=True))
        Path("hub/optimizer.pt").write_text(content)
        prints.add(HubFiles(Path("hub")).fingerprint(weights=True))
    assert len(prints) == 2


def test_a_folder_that_may_load_from_elsewhere_is_not_cached():
    Path("hub").mkdir()
    Path("hub/config.json").write_text("{}")
    Path("code.toml").write_text('source = "hub"\n[export]\ntrust_remote_code = true')
    assert load_recipe("hub").source_fingerprint()
    assert load_recipe("code.toml").source_fingerprint() is None
    Path("hub/adapter_config.json").write_text("{}")
    assert load_recipe("hub").source_fingerprint() is None


def test_a_key_with_a_pipe_in_it_is_never_found_again():
    os.mkfifo("policy.toml")
    assert cache_key("convert", Path("policy.toml")) != cache_key("convert", Path("policy.toml"))
