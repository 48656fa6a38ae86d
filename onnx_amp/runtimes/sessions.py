"""Sets up ONNX Runtime, both for the sessions here and wherever a converted model is served."""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Self

import onnx
import onnxruntime as ort

from onnx_amp.errors import InputError, ShapeError
from onnx_amp.graph.load import ModelSource
from onnx_amp.graph.walk import proto_graphs, proto_nodes
from onnx_amp.runtimes.runner import Arrays, Candidate, Runner, source_of

CUDA_OPTIONS = {"use_tf32": "0"}
"""TF32 is on by default, and would cut the products that were kept in FP32 to the digits of FP16."""

_FATAL_ONLY = 4


class SessionRunner(Runner):
    """A runner on ONNX Runtime. While it is open, it holds a session and the scratch files that the session reads."""

    def __init__(self, source: ModelSource) -> None:
        self._source = source
        self._files = ExitStack()
        self._session: Any = None

    @classmethod
    def open(cls, candidate: Candidate, feeds: Iterable[Arrays]) -> Runner:
        return cls(source_of(candidate))

    def __exit__(self, *exception: object) -> None:
        self._session = None
        self._files.close()


def quiet_options() -> Any:
    """Returns session options that log only fatal errors, since the others arrive as exceptions."""
    options = ort.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    return options


def cause_of(error: Exception) -> str:
    """Returns ONNX Runtime's message without its status code, our scratch path and its line breaks."""
    return " ".join(str(error).split(" : ", 3)[-1].split(" failed:", 1)[-1].split())


def run_error_for(session: Any, feeds: Mapping[str, Any]) -> type[InputError]:
    """Returns what to raise for a run that failed: ShapeError if a feed is not as the model declares it."""
    declared = ((value.shape, feeds.get(value.name)) for value in session.get_inputs())
    sizes = (pair for shape, feed in declared for pair in zip(shape, getattr(feed, "shape", ()), strict=False))
    return ShapeError if any(isinstance(wanted, int) and wanted != size for wanted, size in sizes) else InputError


@dataclass(frozen=True)
class Serving:
    """The settings under which ONNX Runtime computes what a graph says, with `CUDA_OPTIONS` on a GPU.

    The CUDA runner and Triton's config both follow them, so a model is served as it was judged.
    """

    optimises_graph: bool = True

    @classmethod
    def of(cls, model: onnx.ModelProto) -> Self:
        """Returns the settings for this model, which turn the graph optimiser off if it quantises activations.

        The optimiser quantises more than a Q/DQ model asks for, such as each bias. Triton has no switch for those
        passes alone, so a Q/DQ model of any tool is run with none. Weights that are packed alone give it nothing to
        quantise, and need it to fuse their unpacking into the products.
        """
        weights = {tensor.name for graph in proto_graphs(model) for tensor in graph.initializer}
        restored = (node.input[0] for node in proto_nodes(model) if node.op_type == "DequantizeLinear")
        return cls(optimises_graph=weights.issuperset(restored))

    def session_options(self) -> Any:
        options = quiet_options()
        if not self.optimises_graph:
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        return options
