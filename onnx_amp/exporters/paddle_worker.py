"""Runs in Paddle's own interpreter, where onnx_amp is not installed: `python paddle_worker.py JOB_FOLDER`.

It reads job.json, and then takes one command a line from standard input, until that closes:

    load     does nothing, so that its answer says that version.txt is there
    export   writes model.onnx, and Paddle's own results as probe*.npz
    run      runs the model on inputs.npz, and writes outputs.npz

After each it prints DONE. A failure leaves its cause in error.txt.
"""

import json
import sys
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import paddle
import paddle2onnx

# Each pair is the batch and the size of any other dynamic axis. A saved model has no example inputs, so it is probed
# at the first two pairs that it accepts.
_SIZES = ((2, 32), (3, 64), (2, 224), (1, 224), (1, 32))
_STATISTICS = {"running_mean": "_mean", "running_var": "_variance"}
_DONE = "onnx_amp: done"


def main(folder: Path) -> None:
    job = json.loads((folder / "job.json").read_text(encoding="utf-8"))
    paddle.set_device("cpu")
    graph = Path(job["graph"]) if "graph" in job else _save_architecture(job, folder)
    (folder / "version.txt").write_text(f"Paddle {paddle.__version__} (paddle2onnx {paddle2onnx.__version__})")
    for command in sys.stdin:
        if command.strip() == "export":
            _export(graph, job["opset"], folder)
            _record_probes(_predictor(graph), folder)
        elif command.strip() == "run":
            _run_saved_inputs(_predictor(graph), folder)
        print(f"\n{_DONE}", flush=True)


def _export(graph: Path, opset: int, folder: Path) -> None:
    paddle2onnx.export(
        str(graph),
        str(graph.with_suffix(".pdiparams")),
        str(folder / "model.onnx"),
        opset_version=opset,
        external_file=str(folder / "weights.data"),  # It is written only past 2 GB.
        enable_optimize=False,  # It would fold BatchNorm.
        optimize_tool=None,  # The default tool runs pip.
    )


def _save_architecture(job: dict[str, Any], folder: Path) -> Path:
    models = paddle.vision.models
    known = [name for name in models.__all__ if name.islower()]
    if job["architecture"] not in known:
        raise ValueError(f"paddle.vision.models has no '{job['architecture']}'. It has {', '.join(known)}")
    paddle.seed(0)
    model = getattr(models, job["architecture"])(num_classes=job["classes"])
    if (folder / "checkpoint.npz").exists():
        _load_pytorch_weights(model, dict(np.load(folder / "checkpoint.npz")))
    model.eval()
    example = paddle.static.InputSpec([None, *job["input_size"]], "float32", "x")
    paddle.jit.save(model, str(folder / "inference"), input_spec=[example])
    return folder / "inference.json"


def _load_pytorch_weights(model: Any, checkpoint: dict[str, Any]) -> None:
    """Loads a PyTorch checkpoint, whose BatchNorm statistics have other names and whose Linears are transposed."""
    linears = {path for path, layer in model.named_sublayers() if isinstance(layer, paddle.nn.Linear)}
    mapped = {}
    for key, array in checkpoint.items():
        path, _, name = key.rpartition(".")
        if name != "num_batches_tracked":
            mapped[f"{path}.{_STATISTICS.get(name, name)}"] = array.T if path in linears else array
    wanted = {key: tuple(weight.shape) for key, weight in model.state_dict().items()}
    found = {key: array.shape for key, array in mapped.items()}
    if misfits := sorted({key for key, _ in wanted.items() ^ found.items()}):
        raise ValueError(f"the checkpoint does not fit the architecture, at {', '.join(misfits[:3])}")
    model.set_state_dict(mapped)


@cache
def _predictor(graph: Path) -> Any:
    config = paddle.inference.Config(str(graph), str(graph.with_suffix(".pdiparams")))
    config.disable_gpu()
    config.disable_mkldnn()
    config.switch_ir_optim(False)
    return paddle.inference.create_predictor(config)


def _predict(predictor: Any, feeds: Mapping[str, Any]) -> list[Any]:
    for name, array in feeds.items():
        predictor.get_input_handle(name).copy_from_cpu(array)
    predictor.run()
    return [predictor.get_output_handle(name).copy_to_cpu() for name in predictor.get_output_names()]


def _run_saved_inputs(predictor: Any, folder: Path) -> None:
    with np.load(folder / "inputs.npz") as saved:
        feeds = {name: saved[f"arr_{index}"] for index, name in enumerate(predictor.get_input_names())}
    try:
        np.savez(folder / "outputs.npz", *_predict(predictor, feeds))
    except Exception as error:  # The model does not take this input, and may take the next.
        _record_error(error, folder)


def _record_error(error: Exception, folder: Path) -> None:
    (folder / "error.txt").write_text(f"{type(error).__name__}: {error}", encoding="utf-8")


def _record_probes(predictor: Any, folder: Path) -> None:
    inputs = onnx.load(str(folder / "model.onnx"), load_external_data=False).graph.input
    tried, recorded = set(), 0
    for batch, other in _SIZES:
        feeds = {value.name: _random_input(value.type.tensor_type, batch, other) for value in inputs}
        shapes = tuple(array.shape for array in feeds.values())
        if shapes in tried or recorded == 2:
            continue
        tried.add(shapes)
        try:
            outputs = _predict(predictor, feeds)
        except Exception:  # The model does not take this size.
            continue
        np.savez(folder / f"probe{recorded}.npz", *feeds.values(), *outputs)
        recorded += 1


def _random_input(kind: Any, batch: int, other: int) -> Any:
    dims = enumerate(kind.shape.dim)
    shape = [max(dim.dim_value, 0) or (other if axis else batch) for axis, dim in dims]
    dtype = onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type)
    random = np.random.default_rng(0)
    # Zeros and ones are valid as ids, token types and masks alike.
    return (random.standard_normal(shape) if dtype.kind == "f" else random.integers(0, 2, shape)).astype(dtype)


if __name__ == "__main__":
    job_folder = Path(sys.argv[1])
    try:
        main(job_folder)
    except Exception as error:
        _record_error(error, job_folder)
        raise
