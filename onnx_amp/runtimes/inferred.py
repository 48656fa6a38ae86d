"""The shapes that ONNX Runtime works out for a model's outputs, which may say more than the model declares."""

from pathlib import Path

import onnxruntime as ort

from onnx_amp.graph.save import on_disk
from onnx_amp.runtimes.sessions import Serving


def output_shapes(model: Path, serving: Serving) -> dict[str, list[int]] | None:
    """-1 is a dynamic dimension. None if the model does not load on the CPU."""
    options = serving.session_options()
    options.add_session_config_entry("session.disable_prepacking", "1")
    if serving.optimises_graph:  # Folding constants settles more sizes. The higher levels only fuse.
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    with on_disk(model) as path:
        try:
            session = ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        except Exception:  # ONNX Runtime's errors share no narrower base
            return None
    return {each.name: [dim if isinstance(dim, int) else -1 for dim in each.shape] for each in session.get_outputs()}
