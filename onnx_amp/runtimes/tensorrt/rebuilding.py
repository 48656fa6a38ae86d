"""Runs an ONNX model on TensorRT when nothing tells in advance which shapes it will be fed."""

from collections.abc import Mapping
from contextlib import ExitStack, suppress
from typing import Any, Self

from numpy.typing import NDArray

from onnx_amp.errors import InputError, ShapeError
from onnx_amp.runtimes.arrays import shape_only
from onnx_amp.runtimes.runner import Arrays
from onnx_amp.runtimes.tensorrt.runner import TensorRTRunner


class RebuildingRunner(TensorRTRunner):
    """Builds an engine at the first run, and again for each input outside the range of all the earlier ones."""

    def __enter__(self) -> Self:
        self._engine: TensorRTRunner | None = None
        self._open, self._seen = ExitStack(), list[Arrays]()
        return self

    def __exit__(self, *exception: object) -> None:
        self._open.close()

    def infer(self, feeds: Mapping[str, NDArray[Any]]) -> Arrays:
        if self._engine:
            with suppress(ShapeError):
                return _infer_on(self._engine, feeds)
        seen = [{name: shape_only(feed) for name, feed in feeds.items()}, *self._seen]
        with ExitStack() as stack:  # If this build fails, the last engine still serves.
            self._engine = stack.enter_context(TensorRTRunner(self._source, seen))
            self._open.close()
            self._open, self._seen = stack.pop_all(), seen
        return _infer_on(self._engine, feeds)


def _infer_on(engine: TensorRTRunner, feeds: Mapping[str, NDArray[Any]]) -> Arrays:
    if ignored := sorted(feeds.keys() - {port.name for port in engine.inputs}):
        raise InputError(
            f"TensorRT builds the default of {ignored[0]!r} into the engine, so it cannot be fed. "
            "Leave it out of the samples, or remove its initializer from the model."
        )
    return engine.infer(feeds)
