"""Paddle for real, in the environment that `make test` makes for it."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from onnx_amp.checks import Status
from onnx_amp.errors import InputError, UnavailableError
from onnx_amp.exporters.paddle_model import find_graph
from onnx_amp.exporters.paddle_process import INTERPRETER
from onnx_amp.graph.save import save
from onnx_amp.operations.export import export
from onnx_amp.operations.export_samples import UserSamples
from onnx_amp.pipeline.recipes import load_recipe
from onnx_amp.runtimes.cpu import CpuRunner

pytestmark = pytest.mark.slow

SAVE_MODEL = """
import numpy as np, paddle
from paddle import nn
paddle.seed(0)
conv = nn.Conv2D(3, 4, 3, bias_attr=False)
net = nn.Sequential(conv, nn.BatchNorm2D(4), nn.ReLU(), nn.Flatten(), nn.Linear(144, 5))
x = paddle.randn([5, 3, 8, 8]) * 3 + 1
net(x)
net.eval()
paddle.jit.save(net, "net/inference", input_spec=[paddle.static.InputSpec([None, 3, 8, 8], "float32", "x")])
np.savez("expected.npz", x=x.numpy(), y=net(x).numpy())
"""


@pytest.fixture
def paddle(monkeypatch):
    python = os.environ.get(INTERPRETER) or str(Path(__file__).parents[2] / ".venv-paddle/bin/python")
    if not Path(python).exists():
        pytest.skip("needs `make .venv-paddle/.installed`")
    monkeypatch.setenv(INTERPRETER, python)
    return python


def run(model, **feeds):
    with CpuRunner(model) as runner:
        return runner.infer(feeds)


def test_saved_inference_model(paddle, tmp_path, capfd):
    subprocess.run([paddle, "-c", SAVE_MODEL], cwd=tmp_path, check=True, capture_output=True)
    expected = np.load(tmp_path / "expected.npz")
    result = export(tmp_path / "net", output_names=["scores"], fold_batchnorm=True, data=expected["x"])

    record = result.report.export
    assert (record.inputs, record.outputs) == (["x: float32[batch, 3, 8, 8]"], ["scores: float32[batch, 5]"])
    assert (record.batchnorms, record.folded_batchnorms) == (0, 1)
    assert [check.status for check in record.checks] == [Status.PASSED] * 3
    assert record.checks[-1].name == "export on 5 samples"
    assert "Constant" not in [node.op_type for node in result.model.graph]
    np.testing.assert_allclose(run(result.model, x=expected["x"])["scores"], expected["y"], atol=1e-4)
    assert capfd.readouterr() == ("", "")

    save(result.model, tmp_path / "earlier.onnx")
    check = load_recipe(tmp_path / "net").check_earlier_export(
        tmp_path / "earlier.onnx", UserSamples(expected["x"][:3])
    )
    assert (check.name, check.status) == ("export on 3 samples", Status.PASSED)


def test_architecture_carries_pytorch_weights(paddle, tmp_path):
    class Block(nn.Module):
        def __init__(self, width, out):
            super().__init__()
            self.conv1, self.bn1 = nn.Conv2d(width, out, 3, out // width, 1, bias=False), nn.BatchNorm2d(out)
            self.conv2, self.bn2 = nn.Conv2d(out, out, 3, 1, 1, bias=False), nn.BatchNorm2d(out)
            shortcut = (nn.Conv2d(width, out, 1, 2, bias=False), nn.BatchNorm2d(out)) if out != width else ()
            self.downsample = nn.Sequential(*shortcut)

        def forward(self, x):
            return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + self.downsample(x)).relu()

    torch.manual_seed(0)
    layers = {"conv1": nn.Conv2d(3, 64, 7, 2, 3, bias=False), "bn1": nn.BatchNorm2d(64), "relu": nn.ReLU()}
    layers["pool"] = nn.MaxPool2d(3, 2, 1)
    for stage, (width, out) in enumerate([(64, 64), (64, 128), (128, 256), (256, 512)], start=1):
        layers[f"layer{stage}"] = nn.Sequential(Block(width, out), Block(out, out))
    resnet18 = nn.Sequential()
    for name, layer in (layers | {"flatten": nn.Flatten(), "fc": nn.Linear(512, 7)}).items():
        resnet18.add_module(name, layer)
    images = torch.randn(4, 3, 32, 32)
    resnet18(images)  # moves the running statistics off their defaults
    save_file(resnet18.state_dict(), tmp_path / "model.safetensors")
    config = {"num_classes": 7, "pretrained_cfg": {"input_size": [3, 32, 32]}}
    (tmp_path / "config.json").write_text(json.dumps(config))

    result = export("paddle:resnet18", weights=f"timm:{tmp_path}")

    assert (result.report.export.batchnorms, result.report.export.notes) == (20, [])
    logits = run(result.model, pixel_values=images.numpy())["logits"]
    np.testing.assert_allclose(logits, resnet18.eval()(images).detach(), atol=1e-4)


def test_damaged_model_is_bad_input(paddle, tmp_path):
    (tmp_path / "net.json").write_text("{}")
    (tmp_path / "net.pdiparams").write_text("")
    with pytest.raises(InputError, match=r"Cannot export .*net\.json"):
        export(tmp_path)


@pytest.mark.parametrize(("python", "why"), [(sys.executable, "cannot import"), ("absent", "cannot be run")])
def test_missing_environment_says_how_to_make_it(python, why, monkeypatch):
    monkeypatch.setenv(INTERPRETER, python)
    with pytest.raises(UnavailableError, match=rf"(?s){why}.*pip install -r .*paddle-requirements"):
        export("paddle:resnet18")


def test_model_is_found_by_any_of_its_names(tmp_path):
    for name in ("v1.2.json", "v1.2.pdiparams"):
        (tmp_path / name).touch()
    names = ("", "v1.2", "v1.2.json", "v1.2.pdiparams")
    assert {find_graph(tmp_path / name) for name in names} == {tmp_path / "v1.2.json"}

    (tmp_path / "other.pdiparams").touch()
    with pytest.raises(InputError, match="several Paddle models"):
        find_graph(tmp_path)
    with pytest.raises(InputError, match="no graph beside it"):
        find_graph(tmp_path / "other")
