"""A PyTorch model as the original that its exported graph is held to."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from numpy.typing import NDArray

from onnx_amp.exporters.captured import CodeLine, Feeds, RefusedError
from onnx_amp.exporters.quiet import cause, silenced
from onnx_amp.exporters.torch_eval import plain_fp32
from onnx_amp.exporters.torch_flat import FlatModule
from onnx_amp.exporters.torch_reads import differing_reads, failing_line

PYTORCH = f"PyTorch {torch.__version__.partition('+')[0]}"


@dataclass(frozen=True)
class TorchOriginal:
    flat: FlatModule
    traced_on: Feeds
    name = PYTORCH

    def run(self, feeds: Feeds) -> Sequence[NDArray[Any]]:
        with running_a_sample():
            return self.flat.probe(feeds).expected

    def frozen_lines(self, feeds: Feeds) -> list[CodeLine]:
        with silenced(), plain_fp32():
            return differing_reads(self.flat, self.traced_on, feeds)


@contextmanager
def running_a_sample() -> Iterator[None]:
    """Runs the model as it was traced, and turns its errors into RefusedError."""
    with silenced(), plain_fp32():
        try:
            yield
        except (Exception, SystemExit) as error:
            line = failing_line(error)
            raise RefusedError(f"{cause(error)}{f' That is at {line}.' if line else ''}") from error
