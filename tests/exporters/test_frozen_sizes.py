"""Frozen branches that a small batch, or an absolute error, would hide."""

import numpy as np
import pytest
import torch

from onnx_amp.errors import InputError
from onnx_amp.operations.export import export
from onnx_amp.pipeline.run_outputs import stop_for
from onnx_amp.reports.privacy import hide_samples
from onnx_amp.reports.report import Report
from tests.exporters.test_torch_module import Calling

pytestmark = pytest.mark.filterwarnings("ignore")


def exported(forward, exporter="torchscript", **options):
    return export(Calling(forward).eval(), torch.ones(2, 4), exporter=exporter, **options).report


@pytest.mark.parametrize("exporter", ["dynamo", "torchscript"])
def test_a_branch_on_the_batch_size_fails_with_its_line(exporter):
    with pytest.raises(InputError, match=r"1025x4.*test_frozen_sizes\.py"):
        exported(lambda _, x: x.sin() if x.shape[0] > 300 else x.cos(), exporter)


def test_a_branch_that_computes_the_same_passes():
    assert exported(lambda _, x: x + x if x.shape[0] > 300 else x * 2).passed


def test_a_small_output_that_the_framework_zeroes_fails():
    samples = np.ones((12, 4), np.float32)
    samples[9] = -1
    with pytest.raises(InputError, match="differs from PyTorch"):
        exported(lambda _, x: x * 1e-5 if x.min() > 0 else x * 0, data={"x": samples})


def test_hidden_samples_stay_out_of_a_failed_assertion():
    def forward(_, x):
        if x.max() > 5:
            raise AssertionError(f"out of range: {x.max().item():.0f}")
        return x.sin()

    with pytest.raises(InputError, match="31337") as raised:
        exported(forward, data={"x": np.full((2, 4), 31337, np.float32)})
    message = hide_samples(Report(command="run", model="m", stop=stop_for(raised.value))).stop.message
    assert "31337" not in message
    assert "AssertionError: [hidden]. That is at test_frozen_sizes.py" in message
