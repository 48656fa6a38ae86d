"""The export against its framework on the user's samples: what must fail, with its line, and what must not."""

import inspect
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from onnx_amp.checks import Status
from onnx_amp.errors import InputError
from onnx_amp.operations.export import export
from tests.exporters.test_torch_module import Calling
from tests.graphs import normal

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
ANY_LENGTH = {"x": {0: "batch", 1: "length"}}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def checked(forward, data, example=None, exporter="torchscript", **options):
    example = torch.rand(2, 4) if example is None else example
    return export(Calling(forward).eval(), example, data=data, exporter=exporter, **options).report.checks[-1]


def line_of(function):
    return f"{Path(__file__).name}:{inspect.getsourcelines(function)[1]} "


def small(rows=20):
    return np.random.default_rng(0).random((rows, 4), np.float32)


@pytest.mark.parametrize(
    "forward",
    [
        lambda linear, x: linear(x / 255 if x.max() > 2 else x),
        lambda linear, x: linear(x / max(x.max().item(), 1)),
        lambda linear, x: linear(x / max(float(x.numpy().max()), 1)),
        lambda linear, x: linear(x) if torch.equal(x, x.clamp(0, 1)) else -linear(x),
        lambda linear, x: (x if x.max() < 2 else -x).argmax(1),
        lambda linear, x: (x if x.max() < 2 else -x).topk(2).indices,
        lambda linear, x: (x if x.max() < 2 else x * 9) + torch.randn_like(x),
        lambda linear, x: (1 - x).sqrt() if x.max() < 2 else x,
        lambda linear, x: x if x.max() < 2 else x[:, :2],
        lambda linear, x: (x if x.max() < 2 else x * 1.01) * 1e-9,
    ],
)
def test_a_frozen_value_fails_on_the_last_sample_with_its_line(forward, tmp_path):
    data = small()
    data[-1] *= 255
    with pytest.raises(InputError, match=rf"differs from PyTorch .* on data(\[1[6-9]|,).*{line_of(forward)}"):
        checked(forward, data, output=tmp_path / "m.onnx")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("exporter", ["dynamo", "torchscript"])
def test_a_frozen_size_fails_with_its_line(exporter):
    def forward(linear, x):
        assert x.shape[0] > 0
        if x.shape[1] > 32:
            x = x * 2
        return linear(x)

    line = inspect.getsourcelines(forward)[1] + 2
    with pytest.raises(InputError, match=rf"test_on_samples.py:{line} \(`if x.shape\[1\] > 32:`\)"):
        checked(forward, normal(3, 40, 4), torch.rand(2, 5, 4), exporter, dynamic_axes=ANY_LENGTH)


def test_a_sample_on_the_very_threshold_is_not_taken_for_rounding():
    data = small()
    data[3, 0] = 1.5
    with pytest.raises(InputError, match="frozen"):
        checked(lambda linear, x: x * 2 if x.max() >= 1.5 else x, data)


def test_a_branch_that_the_samples_take_as_the_example_does_passes():
    check = checked(lambda linear, x: linear(x / 255 if x.max() > 2 else x), small())
    assert (check.name, check.status) == ("export on 20 samples", Status.PASSED)


@pytest.mark.parametrize(
    ("forward", "data", "excuse"),
    [
        (lambda linear, x: linear(x) + torch.randn_like(x), small(), "random draws"),
        (lambda linear, x: (torch.rand_like(x) < x).long(), small(), "random draws"),
        (lambda linear, x: x.repeat(1, 16).round().topk(5).indices, small(), "ties"),
        (lambda linear, x: linear(x).repeat(1, 9).relu().argsort(1, descending=True), small(), "ties"),
        (lambda linear, x: (linear(x).exp() * 1e5).sin(), small(), ""),
        (lambda linear, x: (x - 0.5).log(), small(), ""),
        (lambda linear, x: (x.sum(1) - 1).sigmoid(), small() - 4, ""),
        (lambda linear, x: ((x.half() * 3 + 0.1) * 7 + 0.3).float()[:, 0], small(200), ""),
    ],
    ids=["noise", "draws", "ties", "tied zeros", "ill-conditioned", "NaN", "saturated", "own casts"],
)
def test_what_two_right_runtimes_differ_in_passes(forward, data, excuse):
    check = checked(forward, data)
    assert check.status is Status.PASSED
    assert excuse in check.detail


def test_rows_that_fill_a_fixed_batch_are_not_counted():
    assert checked(lambda linear, x: linear(x), small(5), dynamic_axes={}).name == "export on 5 samples"


def test_samples_of_a_shape_that_the_export_fixed_say_how_to_free_it():
    with pytest.raises(InputError, match=r"(?s)wrong shape.*\[batch, 5, 4\].*\[3, 7, 4\].*--dynamic"):
        checked(lambda linear, x: linear(x), normal(3, 7, 4), torch.rand(2, 5, 4))


def test_a_sample_that_the_model_refuses_is_not_blamed_on_the_export():
    def forward(linear, x):
        assert x.min() >= 0, "pixels are positive"
        return linear(x)

    with pytest.raises(InputError, match=r"model itself does not take data.*pixels are positive.*test_on_samples.py:"):
        checked(forward, -small())
    assert checked(forward, "random").status is Status.NOT_RUN


def test_a_program_does_not_take_sizes_beyond_those_that_it_was_saved_for():
    length = torch.export.Dim("length", max=8)
    program = torch.export.export(nn.Linear(4, 4).eval(), (torch.rand(1, 5, 4),), dynamic_shapes=({1: length},))
    assert export(program, data=normal(1, 7, 4)).report.checks[-1].name == "export on 1 sample"
    with pytest.raises(InputError, match=r"model itself does not take .* at 1x9x4"):
        export(program, data=normal(1, 9, 4))


def test_arrays_are_matched_to_inputs_by_name():
    class Two(nn.Module):
        def forward(self, b, a):
            return b - 2 * a

    data = {"a": small(), "b": small() * 3}
    report = export(Two(), (torch.rand(2, 4), torch.rand(2, 4)), data=data, exporter="torchscript").report
    assert report.export.where_matched == "at 3 shapes and on 20 samples"
