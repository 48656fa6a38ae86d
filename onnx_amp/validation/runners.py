"""Picks the runtime that judges a candidate, and opens it."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import onnx_ir as ir

from onnx_amp.errors import UnavailableError
from onnx_amp.execution.emulator import Emulator
from onnx_amp.graph.load import ModelSource
from onnx_amp.graph.prepare import Prepared, prepare
from onnx_amp.metrics import Validation
from onnx_amp.options.choices import Runtime, Target
from onnx_amp.rewrite.emulation import emulate
from onnx_amp.runtimes import cuda, devices
from onnx_amp.runtimes.cpu import CpuRunner
from onnx_amp.runtimes.runner import Runner
from onnx_amp.samples import Sample


@dataclass(frozen=True)
class SummingLow:
    """A model that is to be emulated with FP16 accumulators, as often as need be. That uses up `prepared`."""

    prepared: Prepared

    @cached_property
    def emulation(self) -> ir.Model:
        return emulate(self.prepared, sums_in_fp16=True)


Candidate = ModelSource | Prepared | SummingLow
"""A model, or for TensorRT an engine's path. A prepared one opens faster, and emulating it uses it up."""

_SUMMING_LOW = "emulated 16-bit storage and accumulators on the CPU"
EMULATION_NOTE = "Emulation rounds every 16-bit tensor. It does not model what an engine fuses."


def choose_runtime(asked: Runtime, *, require_gpu: bool = False, target: Target = Target.TENSORRT) -> Runtime:
    """What `auto` means on this machine. A GPU runtime that was asked for and is missing is an error."""
    if asked is Runtime.EMULATED:
        if require_gpu:
            raise UnavailableError("A GPU is required, and the emulated runtime does not use one.")
        return asked
    preferred = [Runtime.TENSORRT, Runtime.CUDA] if target.covers(Target.TENSORRT) else [Runtime.CUDA]
    obstacles = []
    for runtime in preferred if asked is Runtime.AUTO else [asked]:
        if (obstacle := _obstacle(runtime)) is None:
            return runtime
        obstacles.append(obstacle)
    if asked is Runtime.AUTO and not require_gpu:
        return Runtime.EMULATED
    subject = "A GPU is required, and no GPU runtime can" if asked is Runtime.AUTO else f"The {asked} runtime cannot"
    raise UnavailableError(f"{subject} run here: {'; '.join(dict.fromkeys(obstacles))}.")


def open_runner(candidate: Candidate, runtime: Runtime, samples: Iterable[Sample]) -> Runner:
    """`runtime` is not `auto`."""
    if isinstance(candidate, SummingLow):
        return CpuRunner(candidate.emulation, name=_SUMMING_LOW, label=candidate.prepared.label)
    if runtime is Runtime.EMULATED:
        return Emulator(candidate if isinstance(candidate, Prepared) else prepare(candidate))
    source = candidate.model if isinstance(candidate, Prepared) else candidate
    if runtime is Runtime.CUDA:
        return cuda.CudaRunner(source)
    from onnx_amp.runtimes.tensorrt.runner import TensorRTRunner

    return TensorRTRunner(source, (sample.feeds for sample in samples))


def note_runtime(validation: Validation, runtime: Runtime) -> None:
    validation.emulated = runtime is Runtime.EMULATED
    if validation.emulated:
        validation.notes.append(EMULATION_NOTE)


def _obstacle(runtime: Runtime) -> str | None:
    if reason := devices.no_gpu():  # asked first, so that a machine with no GPU never loads TensorRT
        return reason
    if runtime is Runtime.CUDA:
        return cuda.unavailable()
    from onnx_amp.runtimes.tensorrt import runner

    return runner.unavailable()
