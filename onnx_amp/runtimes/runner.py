"""Defines the interface that every runtime has. A runner only runs, and comparing its results is left to others."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, Self

from numpy.typing import NDArray

from onnx_amp.graph.load import ModelSource
from onnx_amp.graph.prepare import Prepared
from onnx_amp.options.choices import Target

Arrays = dict[str, NDArray[Any]]
Candidate = ModelSource | Prepared
"""A graph to run, or for TensorRT an engine's path. A `Prepared` graph opens faster, but emulating it uses it up."""


class Runner(ABC):
    """A context manager that holds a loaded graph, and runs it from arrays by name to arrays by name."""

    name: str
    """The runtime as reports name it, such as "TensorRT 11.4 on NVIDIA L4"."""
    is_emulated: ClassVar[bool] = False
    only_for: ClassVar[Target | None] = None
    """The target that a model must be meant for, if `auto` is to pick this runtime."""

    @staticmethod
    def unavailable() -> str | None:
        """Returns why the runtime cannot run on this machine, or None if it can."""
        return None

    @classmethod
    @abstractmethod
    def open(cls, candidate: Candidate, feeds: Iterable[Arrays]) -> "Runner":
        """Returns a runner for the candidate. A runtime that compiles it does so for the shapes of the `feeds`."""

    @abstractmethod
    def __enter__(self) -> Self: ...

    @abstractmethod
    def __exit__(self, *exception: object) -> None: ...

    @abstractmethod
    def infer(self, feeds: Mapping[str, NDArray[Any]]) -> Arrays:
        """Runs the graph, whose floats may be fed in any width. The caller owns the results, and 16 bits become 32."""

    def overflow(self) -> str | None:
        """Describes the first tensor that overflowed since the last call, if the runtime can see inside the graph."""
        return None


def source_of(candidate: Candidate) -> ModelSource:
    return candidate.model if isinstance(candidate, Prepared) else candidate
