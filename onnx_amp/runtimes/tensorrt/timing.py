"""Times execution and the two copies apart. Polygraphy's own figure is their sum, plus its Python."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from onnx_amp.errors import UnavailableError

_FEWEST_RUNS = 20


@dataclass(frozen=True)
class Times:
    """Holds what was timed, in seconds."""

    latencies: list[float]
    """Holds the times of single runs, each from its enqueue to the end of its last kernel."""
    interval: float
    """Holds the time between runs that are enqueued back to back."""
    uploads: list[float]
    downloads: list[float]


def time_engine(
    runner: Any, inputs: Mapping[str, Any], outputs: Mapping[str, Any], *, warmup: float, duration: float
) -> Times:
    """Times an engine. `runner` is an active TrtRunner that has just turned the raw `inputs` into the raw `outputs`."""
    stream = runner.stream

    def execute() -> None:
        if not runner.context.execute_async_v3(stream.ptr):
            raise UnavailableError(
                "TensorRT failed while the engine was being timed. "
                "Check the GPU with `onnx_amp doctor`, or try smaller --shapes."
            )

    def upload() -> None:
        for name, buffer in runner.device_input_buffers.items():
            buffer.copy_from(inputs[name].array, stream)

    def download() -> None:
        for name, buffer in runner.output_allocator.buffers.items():
            host = outputs[name].array
            buffer.view(shape=host.shape).copy_to(host, stream)

    def timed(work: Callable[[], None], times: int = 1) -> float:
        started = time.perf_counter()
        for _ in range(times):
            work()
        stream.synchronize()
        return time.perf_counter() - started

    def repeated(work: Callable[[], None], seconds: float) -> list[float]:
        taken: list[float] = []
        deadline = time.perf_counter() + seconds
        while len(taken) < _FEWEST_RUNS or time.perf_counter() < deadline:
            taken.append(timed(work))
        return taken

    # An allocator is called in every run, and Polygraphy's is written in Python. Like trtexec, this leaves one only to
    # the outputs whose shapes the run decides. Polygraphy sets them all again when it next runs the engine.
    for name, buffer in runner.output_allocator.buffers.items():
        if buffer.ptr and -1 not in tuple(runner.context.get_tensor_shape(name)):
            runner.context.set_output_allocator(name, None)
            runner.context.set_tensor_address(name, buffer.ptr)

    repeated(execute, warmup)  # The GPU's clocks rise.
    latencies = repeated(execute, duration)
    interval = timed(execute, len(latencies)) / len(latencies)
    return Times(latencies, interval, repeated(upload, 0), repeated(download, 0))
