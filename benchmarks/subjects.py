"""The models that the converters are compared on. Each is made once, under build/bench."""

import subprocess
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

import onnx_amp
from onnx_amp.execution.drivers import load_driver
from onnx_amp.pipeline.recipes import load_recipe

HOME = Path("build/bench")
MODELS = {
    "rn50": "ResNet-50",
    "dino": "DINOv2-small",
    "minilm": "MiniLM",
    "gpt2": "distilgpt2",
    "t5": "T5-small encoder",
    "smollm2": "SmolLM2-135M",
}


def published(name: str) -> tuple[Path, Path]:
    """The FP32 model, and the first batch of its recipe's photos or sentences."""
    model, samples = HOME / name / "model.onnx", HOME / name / "samples.npz"
    if not samples.exists():
        if name == "minilm":  # as published, since converters meet other exporters' graphs too
            from huggingface_hub import hf_hub_download

            model.parent.mkdir(parents=True, exist_ok=True)
            model.write_bytes(Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")).read_bytes())
        else:
            onnx_amp.export(name, output=model)
        data = "photos" if name in ("rn50", "dino") else "sentences"
        np.savez(samples, **next(iter(load_recipe(name).samples(load_driver(model), data))).feeds)
    return model, samples


def from_optimum(repository: str, optimum: str) -> Path:
    """`optimum` is the path of its command."""
    model = HOME / f"optimum-{repository.partition('/')[2]}" / "model.onnx"
    if not model.exists():
        subprocess.run([optimum, "export", "onnx", "-m", repository, model.parent], check=True, capture_output=True)
    return model


def detr_with_sdpa() -> Path:
    """With transformers' default attention, as someone would export it by hand."""
    path = HOME / "detr-sdpa" / "model.onnx"
    if not path.exists():
        import torch

        from onnx_amp.exporters.hub_files import HubFiles
        from onnx_amp.exporters.hub_load import load_model
        from onnx_amp.exporters.hub_tasks import DETECTION

        model = load_model(HubFiles("facebook/detr-resnet-50"), DETECTION).model
        model.config._attn_implementation = "sdpa"
        inputs = {"pixel_values": torch.randn(2, 3, 480, 640), "pixel_mask": torch.ones(2, 480, 640, dtype=torch.int64)}
        onnx_amp.export(model, inputs, path)
    return path


def _save(path: Path, nodes: list, weights: list, width: int) -> Path:
    ends = [[helper.make_tensor_value_info(name, 1, [1, width])] for name in ("t0", nodes[-1].output[0])]
    graph = helper.make_graph(nodes, path.parent.name, *ends, weights)
    onnx.save(helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 18)]), path)
    return path


def chain(count: int) -> Path:
    """`count` small nodes in a row: MatMul, Add and Relu in turn, with weights of their own."""
    path = HOME / f"chain-{count}" / "model.onnx"
    path.parent.mkdir(parents=True, exist_ok=True)
    rng, nodes, weights = np.random.default_rng(0), [], []
    for index in range(count):
        op, shape = [("MatMul", (8, 8)), ("Add", (8,)), ("Relu", None)][index % 3]
        if shape:
            weights.append(numpy_helper.from_array(rng.standard_normal(shape, np.float32) / 3, f"w{index}"))
        inputs = [f"t{index}", f"w{index}"] if shape else [f"t{index}"]
        nodes.append(helper.make_node(op, inputs, [f"t{index + 1}"], f"n{index}"))
    return _save(path, nodes, weights, 8)


def three_gibibytes() -> Path:
    """48 MatMuls of 4096 x 4096, with external data."""
    path, width = HOME / "3gib" / "model.onnx", 4096
    if path.exists():
        return path
    path.parent.mkdir(parents=True, exist_ok=True)
    matrix = np.random.default_rng(0).standard_normal((width, width), np.float32) / 64
    weights = []
    with path.with_name("model.onnx.data").open("wb") as data:
        for index in range(48):
            weight = onnx.TensorProto(name=f"w{index}", data_type=1, dims=matrix.shape, data_location="EXTERNAL")
            for key, value in {
                "location": "model.onnx.data",
                "offset": data.tell(),
                "length": matrix.nbytes,
            }.items():
                weight.external_data.add(key=key, value=str(value))
            data.write(np.roll(matrix, index, 0).data)
            weights.append(weight)
    nodes = [helper.make_node("MatMul", [f"t{i}", f"w{i}"], [f"t{i + 1}"], f"n{i}") for i in range(48)]
    return _save(path, nodes, weights, width)
