"""The inspector needs a GPU, so its formats are written out here. The log is read for real in test_audit."""

import json

import pytest

from onnx_amp.options.choices import Precision
from onnx_amp.runtimes.tensorrt.listing import Tensor, from_inspector, from_log

ROW = (
    "\nName: k, LayerType: {}, Inputs: [ {{ Name: x, Dimensions: [-1,4], Datatype: BFloat16, "
    "Format: Linear }}], Constants: [], Outputs: [], TacticName: , StreamId: 0, Metadata: [ONNX Layer: a]"
)


def test_tensorrt_10():
    convolution = {
        "Name": "conv + relu",
        "LayerType": "CaskConvolution",
        "Inputs": [
            {
                "Dimensions": [1, 8, 2, 2],
                "Format/Datatype": "Channel major FP16 format where channel % 8 == 0",
            }
        ],
        "Outputs": [{"Dimensions": [-1, 8, 2, 2], "Format/Datatype": "N/A due to dynamic shapes"}],
        "Weights": {"Type": "Half", "Count": 64},
        "Bias": {"Type": "Float", "Count": 0},
        "Metadata": "[ONNX Layer: conv[0]]\x1e[ONNX Layer: relu]",
    }
    [layer] = from_inspector(json.dumps({"Layers": [convolution], "Bindings": ["x"]}), ["conv[0]", "relu"])
    assert layer.nodes == ["conv[0]", "relu"]
    assert (layer.inputs, layer.outputs) == ([Tensor(Precision.FP16, 32)], [Tensor(None, None)])
    assert layer.constants == [Tensor(Precision.FP16, 64)]


def test_tensorrt_11():
    attention = {
        "Name": "_gemm_mha_v2_myl0_4",
        "LayerType": "kgen",
        "Inputs": [{"Dimensions": [2, 2], "Datatype": "BFloat16", "Format": "Row major linear format"}],
        "Constants": [{"Dimensions": [1], "Datatype": "Float"}],
        "Metadata": "[ONNX Layer: scores][ONNX Layer: softmax]",
    }
    wait = {"Name": "w", "LayerType": "wait"}
    [layer] = from_inspector(json.dumps({"Layers": [attention, wait], "I/O Tensors": []}), [])
    assert (layer.is_fused_attention, layer.nodes, layer.precisions) == (
        True,
        ["scores", "softmax"],
        {Precision.BF16},
    )


@pytest.mark.parametrize("text", ["", "[]", "{}", '{"Layers": []}', '{"Layers": ["names only"]}', '{"Layers": [{}]}'])
def test_an_unknown_inspector_format_gives_nothing(text):
    assert from_inspector(text, []) is None


def test_a_mention_may_have_a_suffix():
    layers = from_log(["Layers:" + ROW.format("gemm") + "__gemm_from_conv1x1" + ROW.format("kgen")], [])
    assert [layer.nodes for layer in layers] == [["a"], ["a"]]


def test_stream_ordering_is_not_a_kernel():
    [layer] = from_log(["Layers:" + ROW.format("signal") + ROW.format("kgen") + "\n\nI/O Tensors:"], [])
    assert (layer.kind, layer.inputs) == ("kgen", [Tensor(Precision.BF16, None)])


@pytest.mark.parametrize(
    "messages",
    [[], ["Layers:"], ["Layers:\nLayer(Myelin): x"], ["Layers:" + ROW.format("kgen") + "\nName: cut sh"]],
)
def test_an_unknown_or_partial_log_gives_nothing(messages):
    assert from_log(messages, []) is None


def test_a_row_with_no_named_tactic_as_around_a_large_if():
    station = "\nName: [t], LayerType: TrainStation, Inputs: [], Outputs: [], TacticValue: 0x0, StreamId: 0, Metadata: "
    assert [layer.nodes for layer in from_log([f"Layers:{station}{ROW.format('gemm')}"], ["a"])] == [["a"]]


def gemm(tactic=""):
    """Up to TensorRT 10.8, alpha and beta are among the inputs."""
    tensors = [([1, 64], "Half"), ([64, 32], "Half"), ([1], "Float"), ([1], "Float")]
    inputs = [{"Dimensions": dims, "Format/Datatype": dtype} for dims, dtype in tensors]
    entry = {"Name": "fc", "LayerType": "gemm", "Inputs": inputs, "TacticName": tactic}
    [layer] = from_inspector(json.dumps({"Layers": [entry]}), [])
    return layer


def test_alpha_and_beta_do_not_make_a_product_mixed():
    assert gemm().precisions == {"fp16"}


@pytest.mark.parametrize(
    ("tactic", "accumulator"),
    [
        ("sm80_xmma_fprop_implicit_gemm_f16f16_f16f16_f16_nhwckrsc_nhwc_tilesize64x64x64", "fp16"),
        ("sm80_xmma_gemm_f16f16_f16f32_f32_tn_n_tilesize64x64x64", "fp32"),
        ("sm50_xmma_cublas_gemvx_f16f16_f32_f32_tn_n_int32", "fp32"),
        ("trt_ampere_h16816gemm_128x64_ldg8_tn_v1", "fp16"),
        ("trt_volta_fp16_s884cudnn_fp16_256x128_ldg8_relu_exp_small_nhwc_tn_v1", "fp32"),
        ("__myl_MulSum_0xf51780477f7b66bae3896079c053d676", None),
    ],
)
def test_the_accumulator_is_read_from_the_tactic(tactic, accumulator):
    assert gemm(tactic).accumulator == accumulator
