"""What running over many steps costs: `python -m benchmarks.rollouts FOLDER`, for the folder of a generator.

The peer is the same greedy loop over plain ONNX Runtime sessions of the FP32 graphs. Memory is that of a whole
`onnx_amp validate`, of a small recurrence over a stream and of the generator, as the steps grow.
"""

import argparse
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort

import onnx_amp
from benchmarks.processes import measure
from onnx_amp.execution.drivers import load_driver
from onnx_amp.execution.emulator import Emulator
from onnx_amp.execution.session import Session
from onnx_amp.validation.recording import samples_for

TOKENS = 32
VALIDATE = sys.executable, "-m", "onnx_amp", "validate", "--runtime", "emulated"
RECURRENCE = """<ir_version: 10, opset_import: ["" : 18]>
g (float[1,256] x, float[1,256] h) => (float[1,256] y, float[1,256] next) {
    s = Add(x, h) next = Tanh(s) y = Neg(next) }"""


class Plain:
    name, is_emulated = "ONNX Runtime", False

    def __init__(self, path: Path) -> None:
        self._session = ort.InferenceSession(path, providers=["CPUExecutionProvider"])
        self._outputs = [output.name for output in self._session.get_outputs()]

    def infer(self, feeds: dict) -> dict:
        return dict(zip(self._outputs, self._session.run(None, feeds), strict=True))


def time_ratio(source: Path, converted: Path, data: str) -> float:
    generator = load_driver(source)
    prompt = next(iter(samples_for(generator, data))).feeds

    def seconds(runners: dict, given: np.ndarray | None) -> tuple[float, np.ndarray]:
        started, most = time.perf_counter(), TOKENS if given is None else given.shape[1]
        tokens = [step.tokens for step in generator.steps(Session(runners), generator.routes[0], prompt, most, given)]
        return time.perf_counter() - started, np.stack(tokens, 1)

    plain = {name: Plain(path) for name, path in generator.model.graphs.items()}
    tokens = seconds(plain, None)[1]
    with ExitStack() as stack:
        ours = {name: stack.enter_context(Emulator.open(converted / name, ())) for name in plain}
        emulated, fp32 = (min(seconds(runners, tokens)[0] for _ in range(3)) for runners in (ours, plain))
    return emulated / fp32


def stream_megabytes(scratch: Path, steps: int) -> float:
    model, data = scratch / "stream.onnx", scratch / "stream.npz"
    onnx.save(onnx.parser.parse_model(RECURRENCE), model)
    np.savez(data, x=np.random.default_rng(0).standard_normal((steps, 1, 256), np.float32))
    return measure([*VALIDATE, model, model, "--data", data, "--state", "next=h"]).megabytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--data", default="sentences")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        scratch, source = Path(name), arguments.folder
        onnx_amp.convert(source, converted := scratch / "converted")
        print(f"An emulated rollout's time over plain FP32's: {time_ratio(source, converted, arguments.data):.2f}")
        for steps in 4_000, 40_000:
            print(f"A stream of {steps:,} steps: {stream_megabytes(scratch, steps):.0f} MB")
        for steps in 16, 64:
            cost = measure(
                [*VALIDATE, source, converted, "--data", arguments.data, "--max-new-tokens", steps], limit=900
            )
            print(f"Generations of {steps} tokens: {cost.megabytes:.0f} MB")


if __name__ == "__main__":
    main()
