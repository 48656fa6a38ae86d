"""Gets the shapes that ONNX Runtime infers for a model's outputs, which may say more than the model declares."""

import onnxruntime as ort

from onnx_amp.errors import InputError
from onnx_amp.graph.load import ModelSource
from onnx_amp.graph.save import on_disk
from onnx_amp.runtimes.sessions import Serving, cause_of


def output_shapes(model: ModelSource, serving: Serving) -> dict[str, list[int]]:
    """Returns each output's shape, with -1 for a dynamic dimension.

    It loads the model on the CPU, and raises InputError with ONNX Runtime's reason if that fails.
    """
    options = serving.session_options()
    options.add_session_config_entry("session.disable_prepacking", "1")
    if serving.optimises_graph:  # Folding constants settles more sizes. The higher levels only fuse.
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    with on_disk(model) as path:
        try:
            session = ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        except Exception as error:  # ONNX Runtime's errors share no narrower base.
            raise InputError(f"ONNX Runtime {ort.__version__} refuses it: {cause_of(error)}") from error
    return {each.name: [dim if isinstance(dim, int) else -1 for dim in each.shape] for each in session.get_outputs()}
