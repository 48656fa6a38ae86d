"""No guess at what an input is, or at what the samples share, may make the verdict more lenient."""

import numpy as np
import pytest

import onnx_amp
from tests.conversion import converted, kept
from tests.graphs import normal, parse, weight, with_names

POSITIVE = {"a": abs(normal(16, 16)) / 2, "b": abs(normal(16, 16)) / 5}
LONG = {"min_shapes": "x:1x1x16", "max_shapes": "x:1x8192x16"}


def validated(reference, data, candidate=None, **options):
    candidate = onnx_amp.convert(reference, level="O2", lower_ops="*").model if candidate is None else candidate
    return onnx_amp.validate(reference, candidate, data, runtime="emulated", **options)


def frames(*shape):
    return np.random.default_rng(shape).random(shape, np.float32)


def failure(report):
    return " ".join(check.detail for check in report.checks_that("failed"))


def test_a_length_grows_with_the_input_that_it_measures():
    text = """g (float[1,T,16] x, int64[1] n) => (float[1,16] y) { h = MatMul(x, a)
        real = Slice(h, zero, n, time) sum = ReduceSum<keepdims=0>(real, time) y = MatMul(sum, b) }"""
    data = [{"x": each, "n": np.array([32])} for each in frames(8, 1, 32, 16)]
    assert "the largest shapes" in failure(validated(parse(text, time=[1], zero=[0], **POSITIVE), data, **LONG))


@pytest.mark.parametrize("rows", [[1] * 8, range(1, 9), range(8, 0, -1)], ids=["single", "growing", "shrinking"])
def test_rows_that_meet_in_a_mean_are_judged_at_the_largest_batch(rows):
    text = """g (float[N,16] x) => (float[N,16] y) { h = MatMul(x, a) t = Transpose(h) gram = MatMul(t, h)
        s = Shape<end=1>(x) n = Cast<to=1>(s) mean = Div(gram, n) y = MatMul(h, mean) }"""
    model, data = parse(text, a=POSITIVE["a"]), [{"x": frames(8, 8, 16)[i, :n]} for i, n in enumerate(rows)]
    candidate = onnx_amp.convert(model, data=data).model
    assert "8192x16" in failure(validated(model, data, candidate, min_shapes="x:1x16", max_shapes="x:8192x16"))


def test_the_values_of_a_shape_tensor_may_be_given_by_axis():
    model = parse("g (float[1,16] x, int64[2] size) => (float[N,16] y) { y = Expand(x, size) }")
    data = [{"x": each, "size": np.array([2, 16])} for each in frames(8, 1, 16)]
    report = validated(model, data, profiles="size[0]=1:2:64,size[1]=16")
    assert report.validation.stress[-1].name == "the largest shapes, 64x16"


@pytest.mark.parametrize("filler", [np.nan, np.inf])
def test_an_output_slot_that_is_never_finite_drops_no_stress_input(filler):
    text = """g (float[1,T,16] x) => (float[1,17] y) { h = MatMul(x, a) sum = ReduceSum<keepdims=0>(h, time)
        o = MatMul(sum, b) y = Concat<axis=1>(o, pad) }"""
    model = parse(text, time=[1], pad=[[filler]], **POSITIVE)
    assert "the largest shapes" in failure(validated(model, {"x": frames(8, 1, 32, 16)}, **LONG))


@pytest.mark.parametrize(
    ("other", "feed"),
    [("int64[N,2]", np.tile([480, 640], (16, 1))), ("float[N,3,16,16]", frames(16, 3, 16, 16))],
    ids=["a size", "a larger image"],
)
def test_every_input_is_stressed(other, feed):
    text = f"""g (float[N,1,8,8] depth, {other} other) => (float[N,1,8,8] y, {other} same) {{ same = Identity(other)
        squares = Mul(depth, depth) power = ReduceMean(squares, axes) guarded = Add(power, tiny) root = Sqrt(guarded)
        y = Div(depth, root) }}"""
    depth = frames(16, 1, 8, 8) * (np.arange(8) > 0)
    report = validated(parse(text, axes=[2, 3], tiny=1e-12), {"depth": depth, "other": feed})
    assert "a black frame in 'depth'" in failure(report)


@pytest.mark.parametrize(("offset", "passes"), [(0.0, True), (0.05, False)])
def test_an_answer_of_about_zero_is_held_to_the_usual_size(offset, passes):
    edges = np.tile(np.float32([[1, 2, 1], [2, -12, 2], [1, 2, 1]]) / 12, (1, 3, 1, 1))
    text = """g (float[N,3,16,16] x) => (float[N,1,14,14] y) { c = Conv(x, k)
        least = ReduceMin(x, axes) most = ReduceMax(x, axes) flat = Equal(least, most) y = Where(flat, wrong, c) }"""
    reference = parse(text.replace("flat, wrong", "flat, c"), k=edges, axes=[1, 2, 3])
    faulty = parse(
        text.replace("y = Where", "wrong = Add(c, offset) y = Where"), k=edges, axes=[1, 2, 3], offset=offset
    )
    images = np.round(frames(16, 3, 16, 16) * 255) / 255
    report = validated(reference, {"x": images}, onnx_amp.convert(faulty).model)
    assert report.passed == passes, failure(report)
    assert any("is about zero" in note for note in report.validation.notes)


def texts(layout):
    ids, words = np.zeros((16, 12), np.int64), np.random.default_rng(0).integers(2, 40, (16, 6))
    if layout == "one text padded at either end":
        ids[:8, :6] = ids[8:, 6:] = words[:8]
        return ids, (ids > 0).astype(np.int64)
    ids[:, :6], ids[:, 6:] = words, words[0]
    return ids, np.tile(np.arange(12) >= 6, (16, 1)).astype(np.int64)


@pytest.mark.parametrize("layout", ["one text padded at either end", "token types over a shared passage"])
def test_rows_that_differ_anywhere_are_no_repeats(layout):
    text = """g (int64[N,T] ids, int64[N,T] flags, int64[N,T] language) => (float[N,T,16] y) {
        some = Add(ids, flags) all = Add(some, language) y = Gather(table, all) }"""
    ids, flags = texts(layout)
    data = {"ids": ids, "flags": flags, "language": np.full_like(ids, 4)}
    assert validated(parse(text, table=normal(50, 16)), data).validation.items == 16


def test_a_one_hot_input_is_no_padding_mask():
    model = parse("g (float[N,8] kind, float[N,8] level) => (float[N,8] y) { y = Add(kind, level) }")
    kind = np.eye(8, dtype=np.float32)[np.arange(64) // 8]
    data = {"kind": kind, "level": kind * (2 + np.arange(64, dtype=np.float32) % 8)[:, None]}
    assert validated(model, data).validation.items == 64


@pytest.mark.parametrize(
    "rest",
    [
        "(int64[N] y) { h = MatMul(x, w) y = ArgMax<axis=1, keepdims=0>(h) }",
        "(float[N,16] y, float[1] version) { y = MatMul(x, w) version = Identity(one) }",
    ],
    ids=["labels", "a constant output"],
)
def test_rows_without_an_answer_do_not_count_whatever_the_outputs(rest):
    x = normal(64, 16)
    x[2:, 0] = np.nan
    model = parse(f"g (float[N,16] x) => {rest}", w=weight(16, 16), one=[1.0])
    assert validated(model, {"x": x}).validation.items == 2


@pytest.mark.parametrize(
    "layer",
    [
        "a = Gemm(x, w, shift) y = Add(a, bias)",
        """y = If(yes) <else_branch = q () => (float[N,4] z) { z = MatMul(x, w) },
            then_branch = p () => (float[N,4] o) { a = Gemm(x, w, shift) o = Add(a, bias) }>""",
    ],
    ids=["in a bias", "in a branch"],
)
def test_a_shift_that_a_layer_undoes_hides_no_negated_channel(layer):
    def model(sign):
        w = weight(32, 4) * [30, 30, 30, 0.1 * sign]
        text = f"g (float[N,32] x) => (float[N,4] y) {{ {layer} }}"
        return parse(text, w=w, bias=[1e3, 1e3, 1e3, sign], shift=-100 * w.sum(0), yes=True)

    assert not validated(model(1.0), {"x": normal(64, 32) + 100}, model(-1.0)).passed


@pytest.mark.parametrize(
    ("update", "is_protected"),
    [
        ("old = MatMul(s, slow) t = Add(old, x)", True),
        ('old = Einsum<equation="bd,d->bd">(s, decay) t = Add(old, x)', True),
        ("old = Gemm<beta=0.9995>(x, w, s) t = Identity(old)", True),
        ("old = MatMul(s, w) t = Add(old, x)", False),
    ],
)
def test_a_state_is_followed_through_a_product_that_keeps_it(update, is_protected):
    text = f"g (float[1,16] x, float[1,16] s) => (float[1,16] y, float[1,16] t) {{ {update} y = MatMul(t, w) }}"
    model = parse(text, w=weight(16, 16), slow=0.9995 * np.eye(16), decay=np.full(16, 0.9995))
    assert ("old" in kept(converted(model))) == is_protected


@pytest.mark.parametrize("op", ["GroupNormalization<num_groups=1>(u, one, zero)", "LpPool<kernel_shape=[1]>(u)"])
def test_what_squares_unseen_stays_fp32_at_level_o2(op):
    text = f"g (float[N,1,16] x) => (float[N,1,16] y) {{ u = MatMul(x, w) v = {op} y = MatMul(v, w) }}"
    model = with_names(parse(text, w=weight(16, 16), one=[1.0], zero=[0.0]))
    assert "v" in kept(onnx_amp.convert(model, level="O2"))


def test_an_input_that_is_declared_as_a_scalar_bounds_no_sum():
    text = """g (float[1,16] x, int64 ids) => (float[1,16] y) { t = Tanh(x) picked = Gather(t, ids)
        rows = Reshape(picked, shape) sum = ReduceSum(rows, first) y = MatMul(sum, w) }"""
    model = with_names(parse(text, shape=[-1, 16], first=[0], w=weight(16, 16)))
    assert onnx_amp.convert(model).report.proof.first.tensor == "sum"


def test_the_share_names_a_branch_whose_work_it_cannot_know():
    text = """g (float[N,16] x, bool c) => (float[N,16] y) { y = If(c) <
        then_branch = p () => (float[N,16] a) { a = MatMul(x, w) },
        else_branch = q () => (float[N,16] b) { b = Neg(x) }> }"""
    report = validated(parse(text, w=weight(16, 16)), [{"x": normal(8, 16), "c": np.array(False)}], min_share=0.5)
    assert any("inside If" in check.detail for check in report.checks)


def two_layers(more_inputs="", more_outputs="", more=""):
    text = f"""g (float[N,32] x{more_inputs}) => (float[N,16] y{more_outputs}) {{
        h = MatMul(x, up) r = Relu(h) y = MatMul(r, down) {more} }}"""
    return parse(text, up=weight(32, 32), down=weight(32, 16))


COPIES = np.tile(normal(8, 32), (8, 1))
MOSTLY_NAN = normal(64, 32)
MOSTLY_NAN[(np.arange(64) // 8 % 2 == 1) & (np.arange(64) != 8), 0] = np.nan


@pytest.mark.parametrize(
    ("model", "data"),
    [
        (two_layers(), {"x": COPIES * (1 + normal(64, 32, scale=1e-6))}),
        (two_layers(", int64[N] id", ", int64[N] same", "same = Identity(id)"), {"x": COPIES, "id": np.arange(64)}),
        (two_layers(), {"x": MOSTLY_NAN}),
    ],
    ids=["near copies", "copies beside an id", "rows of NaN"],
)
def test_eight_bits_are_held_out_only_on_new_rows(model, data):
    with pytest.raises(onnx_amp.InputError, match="fewer than 4 are left"):
        onnx_amp.convert(model, precision="int8", data=data)


def test_eight_bits_take_batches_that_share_one_row():
    batches = normal(4, 64, 32) * (np.arange(64) > 0)[:, None]
    result = onnx_amp.convert(two_layers(), precision="int8", data=[{"x": each} for each in batches], max_drift=0.1)
    assert result.report.summary.eight_bit_macs
