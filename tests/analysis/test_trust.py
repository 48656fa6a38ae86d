"""In a proof, a size or a range is certain, or it is a listed assumption, or it is unknown."""

import numpy as np
import onnx
import pytest

import onnx_amp
from onnx_amp.analysis.assumptions import InputAssumptions
from onnx_amp.analysis.dataflow import Dataflow
from onnx_amp.analysis.proof import Prover
from onnx_amp.graph.prepare import prepare
from onnx_amp.graph.ranges import Ranges
from tests.analysis.random_sizes import SPELLINGS, respelt
from tests.conversion import run
from tests.graphs import normal, parse, weight, with_names

MASK_ASSUMED = "'m' holds only 0 and 1"


def proof_of(model, **options):
    return onnx_amp.convert(model, **options).report.proof


def pooled(inputs, body, **weights):
    """Sums the rows of `c`, so it is proved only if they are known to be few."""
    text = f"g ({inputs}) => (float[1,8] y) {{ t = Tanh(x) {body} s = ReduceSum(c, first) y = MatMul(s, w) }}"
    return with_names(parse(text, w=weight(8, 8), first=[0], **weights))


def spelt(model, spelling):
    return respelt(model, 0, [spelling])


@pytest.mark.parametrize("spelling", [0, *dict.fromkeys(SPELLINGS)])
def test_a_dynamic_size_bounds_no_sum(spelling):
    body = "c = Flatten<axis=2>(t)"
    assert proof_of(pooled("float[2,3,8] x", body)).first is None
    assert proof_of(spelt(pooled("float[n,m,8] x", body), spelling)).first.tensor == "s"


def test_sizes_of_minus_one_leave_no_false_declaration_in_the_result():
    model = spelt(pooled("float[n,m,8] x", "c = Reshape(t, rows)", rows=[-1, 8]), -1)
    model.graph.value_info.append(onnx.helper.make_tensor_value_info("c", onnx.TensorProto.FLOAT, [-1, 8]))
    result = onnx_amp.convert(model).model
    [declared] = [info for info in result.graph.value_info if info.name == "c"]
    assert not declared.type.tensor_type.shape.dim[0].HasField("dim_value")
    assert result.graph.input == model.graph.input
    assert run(result, {"x": normal(2, 3, 8)})["y"].shape == (1, 8)


def test_two_sizes_of_one_name_may_differ():
    body = """n = Shape<end=1>(#) wanted = Concat<axis=0>(n, rest) r = Reshape(t, wanted)
        c = ReduceMax<keepdims=0>(r, first)"""
    own, other = (pooled("float[n,8] x, float[n,8] z", body.replace("#", name), rest=[-1, 8]) for name in "xz")
    assert (proof_of(own).first, proof_of(other).first.tensor) == (None, "s")


def test_a_shape_that_can_be_fed_is_not_known():
    body = "c = Reshape(t, wanted)"
    assert proof_of(pooled("float[n,8] x", body, wanted=[4, 8])).first is None
    assert proof_of(pooled("float[n,8] x, int64[2] wanted", body, wanted=[4, 8])).first.tensor == "s"


@pytest.mark.parametrize(("step", "is_proved"), [("Neg(state)", True), ("Concat<axis=0>(state, state)", False)])
def test_a_loop_keeps_only_the_sizes_that_its_body_keeps(step, is_proved):
    body = f"""r = Loop(steps, , t) <body = b (int64 i, bool go, float[2,8] state) => (bool on, float[2,8] next) {{
        on = Identity(go) next = {step} }}> c = Tanh(r)"""
    assert (proof_of(pooled("float[2,8] x, int64 steps", body)).first is None) == is_proved


def test_an_empty_part_of_a_concat_fixes_no_size():
    model = pooled("float[n,8] x, float[1,p] past", "c = Concat<axis=1>(past, t)")
    assert proof_of(model, input_range="past=-1:1").first.tensor == "s"


def attending(masking, kind="int64", last="Softmax"):
    text = f"""g (float[4,16] x, {kind}[4,16] m) => (float[4,16] y) {{ t = Tanh(x) h = MatMul(t, w) {masking}
        p = {last}(masked) y = MatMul(p, w) }}"""
    numbers = {"one": 1.0, "whole_one": 1, "huge": -1e4, "minus_huge": 1e4, "small": -2.0}
    return with_names(parse(text, w=weight(16, 16), **{k: v for k, v in numbers.items() if k in masking}))


HIDING = "f = Cast<to=1>(m) hidden = Sub(one, f) bias = Mul(hidden, huge) masked = Add(h, bias)"
LOW_MASK = {"lower_nodes": "masked"}


@pytest.mark.parametrize(
    "masking",
    [
        HIDING,
        "hidden = Sub(whole_one, m) f = Cast<to=1>(hidden) bias = Mul(huge, f) masked = Add(bias, h)",
        "f = Cast<to=1>(m) hidden = Sub(f, one) bias = Mul(hidden, minus_huge) masked = Add(h, bias)",
        "f = Cast<to=1>(m) bias = Mul(f, minus_huge) masked = Sub(h, bias)",
        "both = Mul(m, m) shown = Cast<to=9>(both) f = Cast<to=1>(m) g = Mul(h, f) masked = Where(shown, g, huge)",
    ],
)
def test_a_mask_is_found_from_its_use_and_listed(masking):
    proof = proof_of(attending(masking), **LOW_MASK)
    assert (proof.first, proof.assumptions) == (None, [MASK_ASSUMED])


@pytest.mark.parametrize(
    "model", [attending(HIDING, last="Tanh"), attending(HIDING.replace("huge", "small"))], ids=["no Softmax", "a bias"]
)
def test_other_arithmetic_makes_no_mask(model):
    proof = proof_of(model, **LOW_MASK)
    assert (proof.first is None, proof.assumptions) == (False, [])


def test_a_mask_that_is_cast_to_bool_needs_no_assumption():
    proof = proof_of(attending("shown = Cast<to=9>(m) masked = Where(shown, h, huge)"), **LOW_MASK)
    assert (proof.first, proof.assumptions) == (None, [])


def test_a_cast_to_bool_says_nothing_of_an_input_where_it_is_read_as_a_number():
    masking = "shown = Cast<to=9>(m) f = Cast<to=1>(m) g = Mul(h, f) masked = Where(shown, g, huge)"
    proof = proof_of(attending(masking), lower_nodes="g")
    assert (proof.first.tensor, proof.assumptions) == ("f", [])
    assert "--input-range" in proof.first.why


def test_a_mask_that_is_filled_where_it_is_set_needs_no_assumption():
    masking = """f = Cast<to=1>(m) hidden = Sub(one, f) set = Cast<to=9>(hidden) bias = Where(set, huge, hidden)
        masked = Add(h, bias)"""
    proof = proof_of(attending(masking), **LOW_MASK)
    assert (proof.first, proof.assumptions) == (None, [])


def test_samples_whose_mask_holds_other_numbers_withdraw_the_proof():
    for most, is_proved in (1, True), (2, False):
        data = {"x": normal(4, 16), "m": np.eye(4, 16, dtype=np.int64) * most}
        assert (proof_of(attending(HIDING), data=data).first is None) == is_proved


def with_default():
    text = """g (float[4,16] x, float[16,16] w, float[1] unread) => (float[4,16] y) { t = Tanh(x) y = MatMul(t, w) }"""
    return with_names(parse(text, w=weight(16, 16), unread=[1.0]))


def test_only_the_assumptions_that_were_used_are_listed():
    assert proof_of(with_default()).assumptions == ["inputs with a default keep it: 'w'"]
    assert proof_of(with_default(), input_range="w=-1:1,unread=0:1").assumptions == ["'w' lies from -1 to 1"]


def test_samples_that_replace_a_default_withdraw_the_proof():
    assert proof_of(with_default(), data={"x": normal(4, 16)}).first is None
    assert proof_of(with_default(), data={"x": normal(4, 16), "w": weight(16, 16) / 2}).first.tensor == "w"


def test_ids_are_listed_for_a_table_of_any_size():
    text = "g (int64[4] ids) => (float[4,2] y) { e = Gather(table, ids) y = MatMul(e, w) }"
    model = parse(text, table=normal(3, 2), w=weight(2, 2))
    assert proof_of(model).assumptions == ["ids lie within the table that they index"]


def in_fp16(shape, body, opset=23, **weights):
    """Its FP16 tensor `h` lies from -10 to 10."""
    text = f"""g (float[{shape}] x) => (float[{shape}] y) {{ t = Tanh(x) m = Mul(t, ten) h = Cast<to=10>(m) {body}
        y = Cast<to=1>(r) }}"""
    return parse(text, opset=opset, ten=10.0, **weights)


ONE = np.ones(1, np.float16)


@pytest.mark.parametrize(
    ("shape", "body", "weights"),
    [
        ("1,#", "r = Softmax(h)", {}),
        ("1,#", "r = LogSoftmax(h)", {}),
        ("1,1,#", "r = InstanceNormalization(h, one, one)", {"one": ONE}),
        ("1,1,#", "r = GlobalAveragePool(h)", {}),
        ("1,#", "r = ReduceMean(h)", {}),
        ("1,#", "r = ReduceL2(h)", {}),
        ("1,#", "r = CumSum(h, axis)", {"axis": 1}),
        ("1,#", 'r = Einsum<equation="ij,k->ik">(h, faint)', {"faint": ONE / 1000}),
        ("1,1,1,#", "r = Attention(h, h, h)", {}),
        ("1,1,#,1", "r = Attention(h, h, h)", {}),
        ("1,1,1,#", "r = GridSample(h, grid)", {"grid": np.ones((1, 1, 1, 2), np.float16)}),
    ],
)
def test_a_sum_inside_an_operator_must_fit(shape, body, weights):
    short, long = (onnx_amp.inspect(in_fp16(shape.replace("#", n), body, **weights)).proof for n in ("8", "70000"))
    assert (short.first, long.first.tensor) == (None, "r")


@pytest.mark.parametrize(
    "body",
    [
        "d = Add(h, h) r = Softplus(d)",
        "r = DequantizeLinear(codes, faint)",
        'r = ScatterElements<reduction="add">(h, places, h)',
        'r = ScatterElements<reduction="mul">(h, places, h)',
    ],
)
def test_an_operator_whose_inner_values_grow_is_not_proved(body):
    weights = {"places": [0] * 8, "codes": np.full(8, 100_000, np.int32), "faint": np.float16(1e-3)}
    assert onnx_amp.inspect(in_fp16("8", body, **weights)).proof.first.tensor == "r"


def test_a_dynamic_row_of_an_fp16_softmax_is_an_assumption_that_samples_can_break():
    flow = Dataflow(prepare(in_fp16("1,n", "r = Softmax(h)")).model)
    short, long = (
        Prover(flow, None, InputAssumptions()).prove(None, Ranges(shapes={"r": (1, n)})) for n in (512, 40_000)
    )
    assert (short.first, long.first.tensor) == (None, "r")
    assert short.assumptions == ["a dynamic axis under an FP16 Softmax has from 1 to 32,768 elements"]
