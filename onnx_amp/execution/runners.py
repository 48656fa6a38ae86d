"""Picks the runtime that judges a candidate."""

from onnx_amp.errors import UnavailableError
from onnx_amp.execution.emulator import Emulator
from onnx_amp.options.choices import Runtime, Target
from onnx_amp.runtimes.runner import Runner


def choose_runner(asked: Runtime, *, require_gpu: bool = False, target: Target = Target.TENSORRT) -> type[Runner]:
    """Returns the runtime that was asked for, or for `auto` the best that this machine has."""
    if asked is Runtime.EMULATED:
        if require_gpu:
            raise UnavailableError(
                "A GPU is required, and the emulated runtime does not use one. "
                "Leave out --require-gpu, or give --runtime auto."
            )
        return Emulator
    runners = _gpu_runners()
    suitable = [each for each in runners.values() if each.only_for is None or target.covers(each.only_for)]
    obstacles = []
    for runner in suitable if asked is Runtime.AUTO else [runners[asked]]:
        if (obstacle := runner.unavailable()) is None:
            return runner
        obstacles.append(obstacle)
    if asked is Runtime.AUTO and not require_gpu:
        return Emulator
    subject = "A GPU is required, and no GPU runtime can" if asked is Runtime.AUTO else f"The {asked} runtime cannot"
    raise UnavailableError(f"{subject} run here: {'; '.join(dict.fromkeys(obstacles))}.")


def _gpu_runners() -> dict[Runtime, type[Runner]]:
    """Returns the GPU runtimes, in the order that `auto` tries.

    They are imported late, since most conversions need neither.
    """
    from onnx_amp.runtimes.cuda import CudaRunner
    from onnx_amp.runtimes.tensorrt.runner import TensorRTRunner

    return {Runtime.TENSORRT: TensorRTRunner, Runtime.CUDA: CudaRunner}
