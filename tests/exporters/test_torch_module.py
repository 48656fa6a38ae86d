import copy
import threading
from dataclasses import dataclass

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
from torch import nn

from onnx_amp.checks import Status
from onnx_amp.errors import InputError
from onnx_amp.operations.export import export
from onnx_amp.runtimes.cpu import CpuRunner

pytestmark = pytest.mark.slow

both_exporters = pytest.mark.parametrize("exporter", ["dynamo", "torchscript"])


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([nn.Sequential(nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4))])
        self.heads = nn.ModuleDict({"label": nn.Linear(4, 5)})
        self.act, self.drop = nn.ReLU(), nn.Dropout(0.5)

    def forward(self, image):
        features = self.act(self.blocks[0](image)).mean((2, 3))
        return self.act(self.heads["label"](self.drop(features)))


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.linear = function, nn.Linear(4, 4)

    def forward(self, x):
        return self.function(self.linear, x)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def net():
    net = Net()
    net(torch.randn(8, 3, 8, 8) * 3 + 1)  # moves the running statistics off their defaults
    return net.half().float().eval()  # weights that FP16 holds exactly


@pytest.fixture
def images():
    return torch.randn(2, 3, 8, 8).half().float()


def run(model, **feeds):
    with CpuRunner(model) as runner:
        return runner.infer({name: np.asarray(value) for name, value in feeds.items()})


def ops(model):
    return [node.op_type for node in model.graph]


@both_exporters
def test_graph_matches_the_module_at_an_unseen_batch(net, images, exporter, tmp_path):
    record = export(net, images[:1], tmp_path / "m.onnx", exporter=exporter).report.export

    onnx.checker.check_model(tmp_path / "m.onnx", full_check=True)
    assert record.inputs == ["image: float32[batch, 3, 8, 8]"]
    assert record.outputs == ["output: float32[batch, 5]"]
    assert (record.batchnorms, record.folded_batchnorms, record.notes) == (1, 0, [])
    assert [check.status for check in record.checks] == [Status.PASSED] * 2
    batch = torch.randn(7, 3, 8, 8)
    np.testing.assert_allclose(run(tmp_path / "m.onnx", image=batch)["output"], net(batch).detach(), atol=1e-5)


@both_exporters
def test_nodes_know_their_modules_and_nothing_of_this_machine(net, images, exporter, tmp_path):
    model = export(net, images, tmp_path / "m.onnx", exporter=exporter).model

    nodes = {node.name: node for node in model.graph}
    assert nodes["blocks.0.0/Conv"].metadata_props == {
        "onnx_amp.module": "blocks.0.0",
        "onnx_amp.classes": ",".join(f"{c.__module__}.{c.__name__}" for c in (Net, nn.Sequential, nn.Conv2d)),
    }
    assert [value.name for value in nodes["blocks.0.0/Conv"].inputs] == ["image", "blocks.0.0.weight"]
    assert nodes["heads.label/Gemm"].metadata_props["onnx_amp.classes"].endswith(".Linear")
    assert nodes["act/Relu_1"].metadata_props["onnx_amp.module"] == "act"
    content = (tmp_path / "m.onnx").read_bytes()
    assert b".py" not in content
    assert b"inner" not in content


def test_training_state_does_not_reach_the_graph_and_is_left_as_it_was(net, images, tmp_path):
    export(net, images, tmp_path / "clean.onnx")
    trained = copy.deepcopy(net).half().train()
    trained.act.eval()
    trained.lock = threading.Lock()  # cannot be copied
    state = copy.deepcopy(trained.state_dict())

    with torch.autocast("cpu", torch.bfloat16), torch.inference_mode():
        report = export(nn.DataParallel(trained), images.half(), tmp_path / "trained.onnx").report
        assert torch.is_autocast_enabled("cpu")

    assert (tmp_path / "trained.onnx").read_bytes() == (tmp_path / "clean.onnx").read_bytes()
    notes = " ".join(report.export.notes)
    assert all(cause in notes for cause in ("train mode", "float16 weights", "autocast"))
    assert (trained.training, trained.drop.training, trained.act.training) == (True, True, False)
    torch.testing.assert_close(trained.state_dict(), state, rtol=0, atol=0)
    assert all(weight.requires_grad for weight in trained.parameters())


@both_exporters
def test_autocast_inside_forward_is_ignored(exporter):
    def forward(linear, x):
        with torch.autocast("cpu", torch.bfloat16):
            return linear(x)

    module, x = Calling(forward).eval(), torch.randn(2, 4)
    model = export(module, x, exporter=exporter).model

    assert ops(model) == ["Gemm"]
    np.testing.assert_allclose(run(model, x=x)["output"], module.linear(x).detach(), atol=1e-6)
    assert module(x).dtype == torch.bfloat16


def test_explicit_half_in_forward_is_reported():
    module = Calling(lambda linear, x: linear(x).half().float()).eval()
    assert "16-bit" in export(module, torch.randn(2, 4)).report.export.notes[0]


def test_model_in_memory_does_not_follow_further_training(net, images):
    model = export(net, images).model
    expected = net(images).detach()
    with torch.no_grad():
        net.heads["label"].bias += 1
    np.testing.assert_allclose(run(model, image=images)["output"], expected, atol=1e-5)


@both_exporters
def test_batchnorm_folds_on_request(net, images, exporter):
    result = export(net, images, exporter=exporter, fold_batchnorm=True)

    assert (result.report.export.batchnorms, result.report.export.folded_batchnorms) == (0, 1)
    assert "BatchNormalization" not in ops(result.model)
    conv = next(node for node in result.model.graph if node.op_type == "Conv")
    assert (conv.name, conv.metadata_props["onnx_amp.module"]) == ("blocks.0.0/Conv", "blocks.0.0")
    np.testing.assert_allclose(run(result.model, image=images)["output"], net(images).detach(), atol=1e-5)


def test_tiny_epsilon_survives_tidying():
    module = Calling(lambda linear, x: x / (x.abs().sum(1, keepdim=True) + 1e-12)).eval()
    model = export(module, torch.randn(2, 4)).model
    assert not run(model, x=np.zeros((1, 4), np.float32))["output"].any()


@both_exporters
def test_nested_inputs_and_outputs_get_names(exporter):
    @dataclass
    class Scores:
        logits: torch.Tensor
        extras: tuple
        loss: None = None

    class Nested(nn.Module):
        def forward(self, ids, pair, scale=1.0):
            return Scores(ids * pair["a"] * scale, (ids.argmax(1), pair["b"].sum(1)))

    ones = np.ones((2, 6), np.float32)
    axes = {name: {0: "batch", -1: "length"} for name in ("ids", "pair_a", "pair_b")}
    example = {"ids": torch.arange(12).reshape(2, 6), "pair": {"a": ones, "b": ones}, "scale": 3.0}
    result = export(Nested().eval(), example, dynamic_axes=axes, exporter=exporter)

    assert result.report.export.outputs == [
        "logits: float32[batch, length]",
        "extras_0: int64[batch]",
        "extras_1: float32[batch]",
    ]
    assert [check.name for check in result.report.checks] == [
        "export at 2x6",
        "export at 3x12",
        "export at 1x6",
    ]
    outputs = run(result.model, ids=[[1, 2]], pair_a=ones[:1, :2], pair_b=ones[:1, :2])
    assert outputs["logits"].tolist() == [[3, 6]]


def test_attention_stays_matmul_and_softmax():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    result = export(layer, torch.randn(2, 5, 8), input_names=["tokens"], output_names=["hidden"], opset=22)

    assert result.report.export.outputs == ["hidden: float32[batch, 5, 8]"]
    assert "Softmax" in ops(result.model)
    assert "Attention" not in ops(result.model)


def test_falls_back_to_torchscript_and_says_what_was_frozen(capfd):
    module = Calling(lambda linear, x: linear(x) if x.abs().sum() > 0 else x).eval()
    record = export(module, torch.randn(2, 4)).report.export

    assert "TorchScript" in record.exporter
    assert "Fell back" in record.notes[0]
    assert "test_torch_module.py" in record.notes[1]
    assert capfd.readouterr() == ("", "")


def test_scripted_module(net, images):
    model = export(torch.jit.script(nn.Sequential(net.blocks[0])), images).model
    assert ops(model) == ["Conv", "BatchNormalization"]


def test_batch_frozen_by_the_trace_is_refused(tmp_path):
    module = Calling(lambda linear, x: linear(x) / len(x)).eval()
    with pytest.raises(InputError, match=r"differs .* at 3x4.*frozen"):
        export(module, torch.randn(2, 4), tmp_path / "m.onnx", exporter="torchscript")
    assert not list(tmp_path.iterdir())


def test_size_read_in_python_stays_dynamic_through_dynamo():
    module, x = Calling(lambda linear, x: linear(x) / len(x)).eval(), torch.randn(5, 4)
    model = export(module, x[:2]).model

    assert "linear/Gemm" in [node.name for node in model.graph]
    np.testing.assert_allclose(run(model, x=x)["output"], module(x).detach(), atol=1e-6)


def test_model_with_a_fixed_batch_is_exported_with_it():
    module = Calling(lambda linear, x: linear(x).view(8)).eval()
    record = export(module, torch.randn(2, 4)).report.export

    assert record.inputs == ["x: float32[2, 4]"]
    assert "Shapes are fixed" in record.notes[0]


def test_weights_over_the_protobuf_limit_go_to_one_data_file(tmp_path, monkeypatch):
    monkeypatch.setattr("onnx_amp.graph.save._PROTOBUF_LIMIT", 2**20)
    module, x = nn.Linear(1024, 512).eval(), torch.randn(2, 1024)
    record = export(module, x, tmp_path / "m.onnx").report.export

    assert sorted(path.name for path in tmp_path.iterdir()) == ["m.onnx", "m.onnx.data"]
    assert record.size == sum(path.stat().st_size for path in tmp_path.iterdir())
    weight = ir.load(tmp_path / "m.onnx").graph.initializers["weight"].const_value
    np.testing.assert_array_equal(weight.numpy(), module.weight.detach())


def test_unsupported_operator_is_named_and_nothing_is_printed(capfd):
    module = Calling(lambda linear, x: torch.special.bessel_j0(x)).eval()
    with pytest.raises(InputError, match=r"dynamo exporter failed.*TorchScript exporter failed.*bessel_j0"):
        export(module, torch.randn(2, 4))
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("example", "options", "message"),
    [
        (None, {}, "needs example inputs"),
        ("m.onnx", {}, "pass output="),
        ((3,), {}, "hold no tensor"),
        (torch.ones(2, 5), {}, "fails on its example inputs.*shapes cannot be multiplied"),
        (torch.ones(2, 4), {"input_names": ["a", "b"]}, "2 input names were given for 1"),
        (torch.ones(2, 4), {"output_names": ["input"]}, "both an input and an output"),
        (torch.ones(2, 4), {"dynamic_axes": {"inputs": {0: "n"}}}, "Did you mean 'input'"),
        (torch.ones(2, 4), {"dynamic_axes": {"input": {2: "n"}}}, "has 2 axes"),
        (torch.ones(2, 4), {"dynamic_axes": {"input": {0: "n", 1: "n"}}}, "both 2 and 4"),
        (torch.ones(2, 4), {"opset": 23}, "--opset.*22"),
        (torch.ones(2, 4), {"task": "fill-mask"}, "'task' does not apply"),
    ],
)
def test_mistakes_name_their_cause(example, options, message):
    with pytest.raises(InputError, match=message):
        export(nn.Linear(4, 4), example, **options)
