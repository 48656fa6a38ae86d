"""What the real builder makes of our conversions."""

import numpy as np
import pytest

from onnx_amp.checks import Status
from onnx_amp.operations.build import build
from onnx_amp.operations.convert import convert
from tests.graphs import normal, parse, weight

pytestmark = pytest.mark.slow

PRECISIONS = pytest.mark.parametrize("precision", ["fp16", "bf16"])
DENSE = "8, 64", "MatMul({}, outer)", {"outer": weight(64, 64, seed=2), "w": weight(64, 64), "b": normal(64)}
IMAGE = (
    "1, 16, 8, 8",
    "Conv({}, outer)",
    {"outer": normal(16, 16, 1, 1), "w": normal(16, 16, 3, 3), "b": normal(16), "planes": normal(16, 1, 1)},
)
AUDIO = "1, 16, 32", "Conv({}, outer)", {"outer": normal(16, 16, 1), "w": normal(16, 16, 3), "b": normal(16)}
KEPT = {
    "MatMul": (DENSE, "[kept] out = MatMul(in, w)"),
    "MatMul, then a view": (DENSE, "[kept] m = MatMul(in, w) out = Identity(m)"),
    "MatMul of activations": (DENSE, "t = Transpose(in) [kept] out = MatMul(t, in)"),
    "Gemm": (DENSE, "[kept] out = Gemm<transB=1>(in, w)"),
    "Gemm with a bias": (DENSE, "[kept] out = Gemm(in, w, b)"),
    "Einsum": (DENSE, '[kept] out = Einsum<equation="ab,bc->ac">(in, w)'),
    "Conv": (IMAGE, "[kept] out = Conv(in, w)"),
    "Conv with a bias": (IMAGE, "[kept] out = Conv(in, w, b)"),
    "Conv, then its bias": (IMAGE, "[kept] c = Conv(in, w) [kept_bias] out = Add(c, planes)"),
    "Conv in one dimension": (AUDIO, "[kept] out = Conv(in, w)"),
    "Conv in one dimension with a bias": (AUDIO, "[kept] out = Conv(in, w, b)"),
    "two Convs in one dimension": (AUDIO, "[kept] c = Conv(in, w) [kept_too] out = Conv(c, w)"),
    "ConvTranspose": (IMAGE, "[kept] out = ConvTranspose(in, w)"),
}


def between_16_bit_layers(case):
    (shape, outer, weights), nodes = KEPT[case]
    unknown = ", ".join("?" for _ in shape.split(","))
    body = f"in = {outer.format('x')} {nodes} y = {outer.format('out')}"
    return parse(f"g (float[{shape}] x) => (float[{unknown}] y) {{ {body} }}", opset=22, **weights)


def built(model, shapes=None, **options):
    result = convert(model, **options)
    report = build(result.model, plan=result.plan, shapes=shapes)
    return report.engine.audit, report.checks[0]


@PRECISIONS
@pytest.mark.parametrize("case", KEPT)
def test_a_kept_node_stays_fp32_in_the_engine(case, precision):
    model = between_16_bit_layers(case)
    kept = [node.name for node in model.graph.node if node.name]
    audit, check = built(model, precision=precision, keep_nodes=kept)
    assert check.status is Status.PASSED, check.detail
    assert audit.confirmed == len(kept)


@pytest.mark.parametrize("case", ["MatMul", "Conv", "Conv in one dimension"])
def test_a_kept_first_layer_stays_fp32(case):
    model = between_16_bit_layers(case)
    model.graph.node[0].name = "first"
    audit, check = built(model, keep_nodes=["first"])
    assert (check.status, audit.confirmed) == (Status.PASSED, 1)


def test_a_kept_node_between_16_bit_inputs_and_outputs():
    model = parse("g (float[8, 64] x) => (float[8, 64] y) { [kept] y = MatMul(x, w) }", w=weight(64, 64))
    audit, check = built(model, keep_nodes=["kept"], io="low")
    assert (check.status, audit.confirmed) == (Status.PASSED, 1)


def test_the_audit_catches_a_conversion_for_another_target():
    """Only a plan for TensorRT guards its lone products."""
    audit, check = built(between_16_bit_layers("MatMul"), keep_nodes=["kept"], target="onnxruntime")
    assert (check.status, [found.node for found in audit.narrowed]) == (Status.FAILED, ["kept"])


def encoder():
    return parse(
        """g (int64[1, n] ids, int64[1, n] mask) => (float[1, n, 128] y) {
            embedded = Gather(table, ids)
            x = LayerNormalization(embedded, gain, bias)
            q0 = MatMul(x, wq) q1 = Reshape(q0, heads) q = Transpose<perm=[0, 2, 1, 3]>(q1)
            k0 = MatMul(x, wk) k1 = Reshape(k0, heads) k = Transpose<perm=[0, 2, 3, 1]>(k1)
            v0 = MatMul(x, wv) v1 = Reshape(v0, heads) v = Transpose<perm=[0, 2, 1, 3]>(v1)
            kept = Cast<to=1>(mask) padding = Sub(one, kept) penalty = Mul(padding, lowest)
            [scores] scores = MatMul(q, k)
            scaled = Mul(scores, scale)
            masked = Add(scaled, penalty)
            [softmax] attention = Softmax(masked)
            mixed = MatMul(attention, v)
            joined = Transpose<perm=[0, 2, 1, 3]>(mixed)
            flat = Reshape(joined, width)
            projected = MatMul(flat, wo)
            residual = Add(projected, x)
            y = LayerNormalization(residual, gain, bias)
        }""",
        table=normal(4000, 128),
        gain=normal(128, seed=1),
        bias=normal(128, seed=2),
        **{name: weight(128, 128, seed) for seed, name in enumerate(["wq", "wk", "wv", "wo"])},
        heads=np.array([1, -1, 2, 64]),
        width=np.array([1, -1, 128]),
        one=1.0,
        scale=0.125,
        lowest=np.finfo(np.float32).min,
    )


@PRECISIONS
@pytest.mark.parametrize("level", ["OD", "O1", "O2"])
def test_attention_stays_fused_with_no_false_alarm(level, precision):
    audit, check = built(encoder(), "*:1x128", precision=precision, level=level)
    assert audit.fused_attention == 1
    assert check.status is not Status.FAILED, check.detail


def test_keeping_the_scores_costs_the_fusion_and_not_the_precision():
    audit, check = built(encoder(), "*:1x128", keep_nodes=["scores"])
    assert (audit.fused_attention, check.status) == (0, Status.PASSED)


@PRECISIONS
def test_the_embedding_table_goes_low(precision):
    audit, _ = built(encoder(), "*:1x128", precision=precision)
    assert audit.weight_bytes < 1.05 * 2 * (4000 * 128 + 4 * 128 * 128)


@PRECISIONS
def test_batch_norm_is_confirmed_beside_16_bit_convolutions(precision):
    model = parse(
        """g (float[1, 16, 8, 8] x) => (float[1, 16, 4, 4] y) {
            a = Conv(x, w) b = BatchNormalization(a, gain, bias, mean, variance) c = Relu(b) y = Conv(c, w)
        }""",
        w=normal(16, 16, 3, 3),
        **{name: abs(normal(16, seed=seed)) for seed, name in enumerate(["gain", "bias", "mean", "variance"])},
    )
    audit, check = built(model, precision=precision)
    assert (check.status, audit.confirmed, audit.opaque) == (Status.PASSED, 1, [])


@pytest.mark.parametrize("case", ["MatMul", "Conv", "Conv with a bias", "Conv in one dimension"])
def test_a_rescaled_product_builds(case):
    model = between_16_bit_layers(case)
    x = normal(*map(int, KEPT[case][0][0].split(",")), scale=1e5)
    result = convert(model, data=[{"x": x}], runtime="emulated")
    assert result.plan.nodes["kept"].shifts
    assert build(result.model, plan=result.plan).passed
