"""The reference is FP32 from end to end, and gives the same answer every time."""

import numpy as np
import pytest

import onnx_amp
from onnx_amp.runtimes.cpu import CpuRunner
from tests.conversion import drift, run
from tests.graphs import normal, parse, weight, with_names


def broken_fp16(kind="float"):
    """Its squares overflow, so every output is zero."""
    text = f"""g ({kind}[batch,32] x) => ({kind}[batch,32] y) {{ low = Cast<to=10>(x) h = MatMul(low, a) s = Mul(h, h)
        m = ReduceMean(s, last) r = Sqrt(m) n = Div(h, r) o = MatMul(n, b) y = CastLike(o, x) }}"""
    weights = {"a": normal(32, 32, scale=60).astype(np.float16), "b": weight(32, 32).astype(np.float16)}
    return with_names(parse(text, last=[-1], **weights))


@pytest.mark.parametrize("kind", ["float", "float16"])
def test_a_16_bit_model_is_judged_against_itself_widened_and_is_repaired(kind):
    model, data = broken_fp16(kind), {"x": normal(16, 32)}
    assert onnx_amp.validate(model, model, data, runtime="emulated").validation.drift == pytest.approx(1, abs=0.05)
    assert onnx_amp.diagnose(model, model, data).diagnosis.first.node == "s"
    mended, wide = onnx_amp.convert(model, data=data), onnx_amp.convert(model, precision="fp32").model
    assert mended.report.summary.mac_share == 1
    assert drift(run(mended.model, data)["y"], run(wide, data)["y"]) < 1e-2


@pytest.mark.parametrize(
    ("nodes", "threads"),
    [
        ('y = ScatterND<reduction="add">(x, fixed, x)', 1),
        ("y = ScatterND(x, cells, x)", 1),
        ("n = Shape(cells) places = ConstantOfShape<value=int64[1] {0}>(n) y = ScatterND(x, places, x)", 0),
        ("listed = NonZero(cells) places = Transpose(listed) y = ScatterND(x, places, x)", 0),
        ("listed = NonZero(cells) y = ScatterND(x, listed, x)", 1),
        ("y = Relu(x)", 0),
    ],
)
def test_a_scatter_that_can_race_runs_on_one_thread(nodes, threads):
    model = parse(f"g (float[4,8] x, int64[4,1] cells) => (float[4,8] y) {{ {nodes} }}", fixed=np.zeros((4, 1), int))
    with CpuRunner(model) as runner:
        assert runner._session.get_session_options().intra_op_num_threads == threads
