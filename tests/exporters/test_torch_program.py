from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch import nn

from onnx_amp.errors import InputError
from onnx_amp.operations.export import export
from onnx_amp.runtimes.cpu import CpuRunner

pytestmark = pytest.mark.slow


class Net(nn.Module):
    def __init__(self, autocast=False):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.5))
        self.autocast = autocast

    def forward(self, x, *, bias):
        x = self.body[0](x)
        with torch.autocast("cpu", torch.bfloat16) if self.autocast else nullcontext():
            x = self.body[1:](x)
        return {"scores": x + bias + torch.ones(4, dtype=x.dtype)}


def saved(module, path, dtype=torch.float32):
    x, bias = torch.randn(2, 4).to(dtype), torch.randn(4).to(dtype)
    shapes = {"x": {0: torch.export.Dim("n")}, "bias": None}
    torch.export.save(torch.export.export(module, (x,), {"bias": bias}, dynamic_shapes=shapes), path)
    return path


@pytest.mark.parametrize(("dtype", "autocast"), [(torch.float32, False), (torch.float16, False), (torch.float32, True)])
def test_program_becomes_an_fp32_graph_with_its_dynamic_batch(dtype, autocast, tmp_path):
    module = Net(autocast).to(dtype).eval()
    result = export(saved(module, tmp_path / "net.pt2", dtype))

    record = result.report.export
    assert record.inputs == ["x: float32[batch, 4]", "bias: float32[4]"]
    assert record.outputs == ["scores: float32[batch, 4]"]
    assert (record.batchnorms, len(record.checks)) == (1, 3)
    assert bool(record.notes) == (autocast or dtype is torch.float16)
    assert "body.0/Gemm" in [node.name for node in result.model.graph]
    x, bias = torch.randn(5, 4), torch.randn(4)
    with CpuRunner(result.model) as runner:
        scores = runner.infer({"x": x.numpy(), "bias": bias.numpy()})["scores"]
    np.testing.assert_allclose(scores, (module.float().body(x) + bias + 1).detach(), atol=1e-6)


def test_program_captured_in_train_mode_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"train mode.*model\.eval\(\)"):
        export(saved(Net().train(), tmp_path / "net.pt2"))


def test_damaged_file_is_named(tmp_path):
    (tmp_path / "net.pt2").write_text("not a program")
    with pytest.raises(InputError, match=r"Cannot read .*net\.pt2"):
        export(tmp_path / "net.pt2")
