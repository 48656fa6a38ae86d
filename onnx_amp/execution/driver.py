"""How a model runs on an input. A driver needs no samples and no reference, and works with any runtime."""

from collections.abc import Mapping
from typing import ClassVar

import onnx_ir as ir

from onnx_amp.errors import InputError
from onnx_amp.execution.session import Session
from onnx_amp.graph.interface import TensorSpec, input_specs
from onnx_amp.graph.links import Links
from onnx_amp.graph.model import Model
from onnx_amp.runtimes.runner import Arrays


class Driver:
    """Runs a model's only graph once. A subclass runs it, or several graphs, in another way."""

    links = Links()
    """The outputs that the driver feeds back to inputs."""
    owns_a_cache: ClassVar[bool] = False
    """Whether the tensors that it feeds back are hidden from every caller, and so may take another type."""

    def __init__(self, model: Model, graphs: Mapping[str, ir.Model]) -> None:
        self.model = model
        self.specs = {name: input_specs(graph) for name, graph in graphs.items()}
        """The inputs of each graph."""
        self.first = self.last = next(iter(graphs))
        """The names of the graph that takes the caller's input, and of the one that gives the results."""

    @property
    def inputs(self) -> list[TensorSpec]:
        """Returns the inputs that a caller feeds."""
        if len(self.specs) > 1:
            raise InputError(
                f"The graphs in {self.model.label} are not a text generator's, so onnx_amp cannot run them "
                "together. Convert each with samples of its own, or the folder with none."
            )
        return self.specs[self.first]

    def run(self, session: Session, feeds: Arrays) -> Arrays:
        return session.run(self.first, feeds)

    def run_every_graph(self, session: Session, feeds: Arrays) -> None:
        """Takes an input just far enough for each graph to have run."""
        self.run(session, feeds)
