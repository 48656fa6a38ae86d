"""The one shape that every runtime has. Running is apart from comparing."""

from collections.abc import Mapping
from typing import Any, Protocol, Self

from numpy.typing import NDArray

Arrays = dict[str, NDArray[Any]]


class Runner(Protocol):
    """A context manager that holds a loaded model: arrays by name in, arrays by name out."""

    @property
    def name(self) -> str:
        """The runtime as reports name it, such as "TensorRT 11.4 on NVIDIA L4"."""

    def __enter__(self) -> Self: ...

    def __exit__(self, *exception: object) -> None: ...

    def infer(self, feeds: Mapping[str, NDArray[Any]]) -> Arrays:
        """Floats are fed in any width and narrowed as needed. The caller owns the results, and
        16-bit ones come back as float32."""
