"""Finds the lines at which a model's code turns a tensor into a Python value. A trace keeps the value that it saw."""

import inspect
import linecache
import traceback
import zlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from onnx_amp.exporters.captured import CodeLine, DynamicAxes, ExpectedRun, Feeds, axis_sizes, resized_feeds
from onnx_amp.exporters.torch_flat import FlatModule, tensors_of
from onnx_amp.options.scripts import is_installed

_READ_RANKS = {
    **dict.fromkeys(["__bool__", "__contains__", "allclose", "equal", "is_nonzero"], 0),
    **dict.fromkeys(["__array__", "__complex__", "__float__", "item", "numpy", "tolist"], 1),
    **dict.fromkeys(["__index__", "__int__", "__len__", "unbind"], 2),
}
"""Ranks the methods that read a tensor, from the likeliest to spoil a trace.

A branch is always frozen, while the last kind often reads a size that dynamo keeps symbolic.
"""
_LIBRARY_FOLDERS = [Path(np.__file__).parent, Path(torch.__file__).parent, Path(__file__).parents[1]]
_LARGE_BATCH = 1025  # Code that treats large batches apart mostly draws the line at a power of two.
_MOST_ELEMENTS = 2**25  # No tensor of such a batch may have more.

Reads = dict[tuple[CodeLine, int], list[str]]
"""The values that were read in turn, by the line and by the rank of the read."""


def differing_reads(flat: FlatModule, example: Feeds, feeds: Feeds) -> list[CodeLine]:
    """Returns the lines that read one value on the example and another on `feeds`, with branches first."""
    traced, given = _record_reads(flat, example), _record_reads(flat, feeds)
    differing = [read for read, values in given.items() if traced.get(read, values) != values]
    return list(dict.fromkeys(line for line, _ in sorted(differing, key=lambda read: read[1])))


def large_batch_probes(flat: FlatModule, axes: DynamicAxes) -> list[ExpectedRun]:
    """Returns a probe far beyond the example's batch, if the user's own code reads a size or a value.

    Samples are checked in small batches, while the graph takes any, so only this shows a branch on the batch size.
    """
    leading = {named[0] for named in axes.values() if 0 in named}
    files = {getattr(inspect.getmodule(type(layer)), "__file__", None) for layer in flat.inner.modules()}
    is_library_code = all(file and is_installed(file) for file in files)
    if len(leading) != 1 or is_library_code or not _record_reads(flat, flat.example):
        return []
    axis = leading.pop()
    batch = axis_sizes(flat.example, axes)[axis]
    with suppress(Exception):  # The model need not take such a batch.
        rows = min(_LARGE_BATCH, _MOST_ELEMENTS * batch // _largest_tensor(flat))
        if rows > batch + 1:
            return [flat.probe(resized_feeds(flat.example, axes, {axis: rows}))]
    return []


def failing_line(error: BaseException) -> CodeLine | None:
    """Returns the line of the model's code that raised `error`, if there is one."""
    calls = traceback.walk_tb(error.__traceback__)
    return _innermost_model_line([(frame.f_code.co_filename, line) for frame, line in calls])


def _record_reads(flat: FlatModule, feeds: Feeds) -> Reads:
    """Runs the model, and returns the Python values that its code read from tensors.

    It runs under TorchScript's tracer, where a size is a tensor too, so that reading a size is seen as well.
    """
    reads: Reads = {}

    def record(name: str, result: Any) -> None:
        if name in _READ_RANKS:
            stack = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(inspect.currentframe())]
            if line := _innermost_model_line(stack[::-1]):
                reads.setdefault((line, _READ_RANKS[name]), []).append(_comparable(result))

    def forward(*tensors: Any) -> Any:
        with _Watching(record):
            return flat(*tensors)

    with suppress(Exception):  # If the tracer refuses the model, the reads before that point still count.
        torch.jit.trace(forward, tensors_of(feeds), check_trace=False)
    return reads


def _largest_tensor(flat: FlatModule) -> int:
    """Returns the number of elements in the largest tensor that the model makes on its example."""
    sizes = [1]

    def measure(name: str, result: Any) -> None:
        if isinstance(result, torch.Tensor) and result.numel():
            # A fused attention hides its scores, which have a row and a column for each position.
            scores = result.numel() // result.shape[-1] * result.shape[-2] if result.ndim > 2 else 0
            sizes.append(max(result.numel(), scores))

    with _Watching(measure):
        flat.probe(flat.example)
    return max(sizes)


class _Watching(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """While it is active, passes the name and the result of each PyTorch call to `observe`."""

    def __init__(self, observe: Callable[[str, Any], None]) -> None:
        super().__init__()
        self._observe = observe

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        self._observe(getattr(function, "__name__", ""), result)
        return result


def _comparable(value: Any) -> str:
    """Returns a text for a value that was read, which is equal for two values that give the same graph."""
    if isinstance(value, np.ndarray):
        return str(zlib.crc32(value.tobytes()))
    # A loop over a tensor unbinds it, and the graph keeps only the number of turns.
    return str(len(value)) if isinstance(value, tuple) else repr(value)


def _innermost_model_line(stack: list[tuple[str, int]]) -> CodeLine | None:
    """Returns the innermost line of the model's code in a `stack` of files and line numbers, which runs inwards.

    The user's own line is preferred to that of a library which it calls.
    """
    start = max(index for index, (file, _) in enumerate(stack) if index == 0 or Path(file).name == "torch_flat.py")
    frames = [
        (file, number)
        for file, number in stack[start:]
        if not any(map(Path(file).is_relative_to, _LIBRARY_FOLDERS))
        and not file.startswith(("<eval_with_key>", "<string>"))
    ]
    if not frames:
        return None
    file, number = ([frame for frame in frames if not is_installed(frame[0])] or frames)[-1]
    linecache.checkcache(file)
    return CodeLine(Path(file).name, number, linecache.getline(file, number).strip())
