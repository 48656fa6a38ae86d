"""Runs a PyTorch model as the `Original` that its exported graph is checked against."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from numpy.typing import NDArray

from onnx_amp.exporters.captured import CodeLine, Feeds, OriginalFailedError
from onnx_amp.exporters.quiet import describe_error, silenced
from onnx_amp.exporters.torch_eval import fp32_inference
from onnx_amp.exporters.torch_flat import FlatModule
from onnx_amp.exporters.torch_reads import differing_reads, failing_line

PYTORCH = f"PyTorch {torch.__version__.partition('+')[0]}"


@dataclass(frozen=True)
class TorchOriginal:
    flat: FlatModule
    traced_on: Feeds
    name = PYTORCH

    def run(self, feeds: Feeds) -> Sequence[NDArray[Any]]:
        with running_original():
            return self.flat.probe(feeds).expected

    def frozen_lines(self, feeds: Feeds) -> list[CodeLine]:
        with silenced(), fp32_inference():
            return differing_reads(self.flat, self.traced_on, feeds)


@contextmanager
def running_original() -> Iterator[None]:
    """Runs the model as it was traced, and turns its errors into RefusedError."""
    with silenced(), fp32_inference():
        try:
            yield
        except (Exception, SystemExit) as error:
            line = failing_line(error)
            raise OriginalFailedError(f"{describe_error(error)}{f' That is at {line}.' if line else ''}") from error
