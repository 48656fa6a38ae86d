import pytest

from benchmarks import engines
from onnx_amp.operations.build import build
from onnx_amp.operations.convert import convert
from tests.graphs import parse, saved, weight

pytestmark = pytest.mark.slow

MODEL = parse(
    "g (float[n, 256] x) => (float[n, 256] y) { [first] h = MatMul(x, a) r = Relu(h) y = MatMul(r, b) }",
    a=weight(256, 256, seed=1),
    b=weight(256, 256, seed=2),
)


@pytest.mark.parametrize(("kept", "status", "verdict"), [([], 0, "yes"), (["first"], 1, "no")])
def test_the_allowance_can_be_met_and_missed(tmp_path, capsys, kept, status, verdict):
    folder = tmp_path / "dense"
    folder.mkdir()
    source, mixed = saved(MODEL, folder / "model.onnx"), folder / "model.fp16.onnx"
    convert(source, mixed, keep_nodes=kept, save_plan=folder / "plan.json")
    build(mixed, folder / engines.ENGINE, shapes="x:8x256")
    assert engines.main(["--root", str(tmp_path)]) == status
    [row] = [line for line in capsys.readouterr().out.splitlines() if line.startswith("| dense")]
    assert row.endswith(f"| passed | {verdict} |")
