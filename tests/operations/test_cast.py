import ml_dtypes
import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
from torch import nn

import onnx_amp
from onnx_amp import InputError, OnnxAmpWarning
from onnx_amp.compat import convert_float_to_float16
from tests.conversion import stored_types
from tests.graphs import normal, parse, weight


class Dense:
    pass


class Linear(Dense):
    pass


class Block:
    pass


@pytest.fixture
def model():
    model = parse(
        """g (float[4,8] x) => (float[4,8] y) {
            [linear] h = Gemm(x, w) [norm] n = BatchNormalization(h, s, s, s, s) [head] y = MatMul(n, v) }""",
        w=weight(8, 8),
        v=weight(8, 8, seed=2),
        s=np.ones(8),
    )
    classes = ",".join(f"{kind.__module__}.{kind.__qualname__}" for kind in (Block, Linear))
    model.graph.node[0].metadata_props.add(key="onnx_amp.classes", value=classes)
    return model


def in_fp32(model):
    onnx.checker.check_model(model, full_check=True)
    return {name for name, dtype in stored_types(model).items() if dtype == "float32"} & set("wsv")


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(
    ("excluded", "expected"),
    [
        (None, {"s"}),
        ([], set()),
        (Linear, {"w"}),
        ("Linear", {"w"}),
        (Block, set()),
        ("Conv", set()),
        ([Linear, "BatchNormalization"], {"w", "s"}),
    ],
)
def test_excluded_layers_replace_the_default(model, dtype, excluded, expected):
    assert in_fp32(onnx_amp.cast(model, dtype, excluded)) == expected


@pytest.mark.parametrize(("excluded", "expected"), [(None, {"w", "s", "v"}), ("MatMul", {"w", "s"})])
def test_widening(model, excluded, expected):
    assert in_fp32(onnx_amp.cast(onnx_amp.cast(model, "float16", []), "float32", excluded)) == expected


def test_a_second_cast_takes_what_the_first_left_and_an_excluded_layer_keeps_its_type(model):
    first = onnx_amp.cast(model, "float16", Linear)
    assert in_fp32(first) == {"w"}
    assert in_fp32(onnx_amp.cast(first, "float16", "MatMul")) == set()
    assert in_fp32(onnx_amp.cast(first, "float16")) == set()


@pytest.mark.parametrize("excluded", [111, [111], Linear(), {"Gemm": 1}])
def test_anything_else_is_a_type_error(model, excluded):
    with pytest.raises(TypeError):
        onnx_amp.cast(model, "float16", excluded)


def test_mistakes(model):
    with pytest.raises(InputError, match="Did you mean 'Gemm'"):
        onnx_amp.cast(model, "float16", "Gem")
    with pytest.raises(ValueError, match="float16, bfloat16, float32"):
        onnx_amp.cast(model, "int8")
    del model.graph.node[0].metadata_props[:]
    with pytest.raises(InputError, match="does not record which modules"):
        onnx_amp.cast(model, "float16", Linear)


def test_a_device_that_lacks_the_type(model):
    with pytest.warns(OnnxAmpWarning, match="does not support float16"):
        assert onnx_amp.cast(model, "float16", device="cpu") == model


def test_an_onnx_ir_model_gives_one_back(model):
    assert onnx_amp.cast(ir.from_proto(model)).graph.initializers["w"].dtype is ir.DataType.FLOAT16


@pytest.mark.parametrize(
    ("dtype", "stored"),
    [
        (torch.float16, "float16"),
        (torch.bfloat16, "bfloat16"),
        (torch.float, "float32"),
        (np.float16, "float16"),
        (np.dtype(ml_dtypes.bfloat16), "bfloat16"),
        (onnx.TensorProto.FLOAT16, "float16"),
        (ir.DataType.FLOAT, "float32"),
        ("paddle.float16", "float16"),
    ],
)
def test_a_frameworks_dtype(model, dtype, stored):
    assert stored_types(onnx_amp.cast(model, dtype))["w"] == stored


def test_a_loaded_subclass_is_found_in_a_graph_with_no_record_of_bases(model):
    assert in_fp32(onnx_amp.cast(model, "float16", Dense)) == {"w"}


@pytest.mark.slow
def test_a_live_module_is_exported_and_left_as_it_was():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.attention = nn.Conv1d(8, 8, 1), nn.MultiheadAttention(8, 2, batch_first=True)

        def forward(self, x):
            x = self.conv(x)
            return self.attention(x, x, x)[0]

    net = Net()
    # The attention uses the weights of `out_proj`, a subclass of Linear, without calling it.
    types = stored_types(onnx_amp.cast(net, torch.half, nn.Linear, example_inputs=torch.randn(2, 8, 8)))
    assert (types["conv.weight"], types["attention.out_proj.weight"]) == ("float16", "float32")
    assert (net.training, net.conv.weight.dtype) == (True, torch.float32)
    with pytest.raises(InputError, match="needs example inputs"):
        onnx_amp.cast(net, "float16")
    with pytest.raises(InputError, match="example_inputs"):
        onnx_amp.cast(net, torch.randn(2, 8, 8))


@pytest.mark.parametrize("excluded", [nn.Linear, "Linear"])
def test_a_subclass_is_found_without_its_code(excluded):
    head = type("Head", (nn.Linear,), {})
    net = nn.Sequential(nn.Conv1d(8, 8, 1), head(8, 8))
    exported = onnx_amp.export(net, torch.randn(2, 8, 8), exporter="torchscript").model
    head.__qualname__ = "Gone"
    types = stored_types(ir.to_proto(onnx_amp.cast(exported, "float16", excluded)))
    assert (types["0.bias"], types["1.bias"]) == ("float16", "float32")


class TestCompat:
    def test_it_takes_the_same_arguments(self):
        import inspect

        from onnxconverter_common import float16

        def parameters(function):
            return [(each.name, each.default) for each in inspect.signature(function).parameters.values()]

        assert parameters(convert_float_to_float16) == parameters(float16.convert_float_to_float16)

    @pytest.mark.parametrize(("keep", "element"), [(False, 10), (True, 1)])
    def test_io_types(self, model, keep, element):
        graph = convert_float_to_float16(model, keep_io_types=keep).graph
        assert {value.type.tensor_type.elem_type for value in (*graph.input, *graph.output)} == {element}

    def test_block_lists_may_name_what_is_absent(self, model):
        result = convert_float_to_float16(model, op_block_list=["Gemm", "TopK"], node_block_list=["head", "gone"])
        assert in_fp32(result) == {"w", "s", "v"}

    def test_nothing_is_clamped(self):
        model = parse("g (float[1,2] x) => (float[1,2] y) { y = MatMul(x, w) }", w=np.eye(2) * 30000 + normal(2, 2))
        with pytest.warns(OnnxAmpWarning, match="ignored"):
            result = convert_float_to_float16(model, max_finite_val=5000)
        assert onnx.numpy_helper.to_array(result.graph.initializer[0]).max() == 30000
