"""Exporters spell one danger in many ways. Each is protected, and the layers around it still go low.

Each case also shows that it is a danger: with no protection, the same inputs miss the budget. The tests at the end show
the opposite, that something which only looks dangerous costs no layer its 16 bits.
"""

import numpy as np
import onnx
import pytest

from tests.conversion import converted, drift, kept, low, run, unscaled
from tests.graphs import normal, weight
from tests.planning.test_patterns import between_layers, with_faint_rows, with_outlier

pytestmark = pytest.mark.parametrize("level", ["O1", "O2"])
BUDGET = 1e-2
NUMBERS = {"eps": 1e-12, "small": 1e-4, "zero": 0.0, "half": 0.5, "one": 1.0, "two": 2.0, "last": [-1], "once": 1}
ROOT = "guarded = Add(power, eps) root = Sqrt(guarded) out = Div(h, root)"
WIDTH = "shape = Shape<start=1>(h) n = Cast<to=1>(shape)"
POSITIONS = np.arange(30001, 30005, dtype=np.float32)[:, None]
RATES = 1e4 ** -np.linspace(0, 1, 16)[None]


def unprotected_drift(model, feeds):
    """Returns the drift with every node forced into FP16 and no product rescaled."""
    return drift(run(unscaled(model, lower_ops="*"), feeds)["y"], run(model, feeds)["y"])


def check_model(level, model, feeds, *, is_dangerous=True, **options):
    result = converted(model, feeds, within=BUDGET, level=level, **options)
    assert {"h", "y"} <= low(result)
    unprotected = unprotected_drift(model, feeds)
    misses_budget = not np.isfinite(unprotected) or unprotected > BUDGET
    assert misses_budget == is_dangerous, f"With no protection, the drift is {unprotected}."
    return result


def check(level, body, feeds, inputs="", *, is_dangerous=True, **weights):
    model = between_layers(body, inputs=inputs, **NUMBERS, **weights)
    return check_model(level, model, feeds, is_dangerous=is_dangerous)


SQUARES = {
    "negated exponent": """squares = Mul(h, h) power = ReduceMean<axes=[-1]>(squares) exponent = Neg(half)
        inverse = Pow(power, exponent) out = Mul(h, inverse)""",
    "mean by a dynamic width": f"{WIDTH} squares = Mul(h, h) sum = ReduceSum(squares, last) power = Div(sum, n) {ROOT}",
    "unbiased variance": f"""{WIDTH} squares = Mul(h, h) biased = ReduceMean<axes=[-1]>(squares) sum = Mul(biased, n)
        fewer = Sub(n, one) power = Div(sum, fewer) {ROOT}""",
    "one factor cast": f"same = Cast<to=1>(h) squares = Mul(same, h) power = ReduceMean<axes=[-1]>(squares) {ROOT}",
    "scaled before the sum": f"squares = Mul(h, h) parts = Div(squares, two) power = ReduceSum(parts, last) {ROOT}",
    "einsum": f'sum = Einsum<equation="ij,ij->i">(h, h) power = Unsqueeze(sum, last) {ROOT}',
    "zero replaced": """squares = Mul(h, h) sum = ReduceSum(squares, last) root = Sqrt(sum) empty = Equal(root, zero)
        length = Where(empty, one, root) out = Div(h, length)""",
    "through a branch": f"""squares = Mul(h, h) mean = ReduceMean<axes=[-1]>(squares) yes = Cast<to=9>(once)
        power = If<then_branch = a () => (float[4,1] p) {{ p = Identity(mean) }},
                   else_branch = b () => (float[4,1] q) {{ q = Add(mean, one) }}>(yes) {ROOT}""",
    "root as a power": "squares = Mul(h, h) sum = Add(squares, one) out = Pow(sum, half)",
    "padded": f"""squares = Mul(h, h) pads = Constant<value_ints=[0, 1, 0, 1]>() padded = Pad(squares, pads)
        power = ReduceMean<axes=[-1]>(padded) {ROOT}""",
    "distance": "squares = Mul(h, h) sum = ReduceSum(squares, last) root = Sqrt(sum) out = Add(h, root)",
    "complex magnitude": """k = MatMul(x, eye) real = Mul(h, h) imaginary = Mul(k, k) sum = Add(real, imaginary)
        guarded = Add(sum, eps) out = Sqrt(guarded)""",
    "cosine": """k = MatMul(x, eye) products = Mul(h, k) dot = ReduceSum(products, last) a = ReduceL2<axes=[-1]>(h)
        b = ReduceL2<axes=[-1]>(k) both = Mul(a, b) floored = Clip(both, eps) cosine = Div(dot, floored)
        out = Mul(cosine, h)""",
}


@pytest.mark.parametrize("form", SQUARES)
def test_squares(level, form):
    check(level, SQUARES[form], with_outlier())


GUARDS = {
    "computed": "tiny = Mul(small, small) size = Abs(h) guarded = Add(size, tiny) out = Div(h, guarded)",
    "sum": "size = Abs(h) guarded = Sum(size, eps) out = Div(h, guarded)",
    "where": "n = ReduceL2<axes=[-1]>(h) under = Less(n, eps) floor = Where(under, eps, n) out = Div(h, floor)",
    "loop state": """out, unused = Loop<body = step (int64 i, bool go, float[4,16] state, float e)
        => (bool again, float[4,16] next, float same) {
            again = Identity(go) same = Identity(e) inner = MatMul(state, eye) size = Abs(inner)
            guarded = Add(size, e) unit = Div(inner, guarded) next = MatMul(unit, w)
        }>(once, "", h, eps)""",
}


@pytest.mark.parametrize("form", GUARDS)
def test_guards(level, form):
    check(level, GUARDS[form], with_faint_rows())


def test_an_epsilon_that_is_also_an_input(level):
    model = between_layers("size = Abs(h) guarded = Add(size, eps) out = Div(h, guarded)", eps=1e-12)
    model.graph.input.append(onnx.helper.make_tensor_value_info("eps", onnx.TensorProto.FLOAT, []))
    check_model(level, model, with_faint_rows())


@pytest.mark.parametrize("spelling", ["big = CastLike(million, h)", "big = Pow(thousand, two)"])
def test_a_large_factor_that_is_not_stored_as_a_float(level, spelling):
    model = between_layers(f"{spelling} up = Mul(h, big) out = Div(up, big)", million=10**6, thousand=1e3, two=2.0)
    check_model(level, model, {"x": normal(4, 16)})


def test_centring_after_scaling(level):
    body = """mean = ReduceMean<axes=[-1]>(h) centred = Sub(h, mean) squares = Mul(centred, centred)
        variance = ReduceMean<axes=[-1]>(squares) root = Sqrt(variance) inverse = Reciprocal(root)
        k = Mul(inverse, two) scaled = Mul(h, k) shift = Mul(mean, k) offset = Sub(one, shift)
        out = Add(scaled, offset)"""
    check(level, body, {"x": np.round(normal(4, 16) * 4) / 4 + 200})


def test_log_odds(level):
    body = """p = Sigmoid(h) q = Sub(one, p) above = Clip(p, eps) below = Clip(q, eps) odds = Div(above, below)
        out = Log(odds)"""
    check(level, body, {"x": normal(4, 16, scale=5)})


def test_the_scaling_of_an_integer_product(level):
    body = """bytes, step, origin = DynamicQuantizeLinear(h) sums = MatMulInteger(bytes, codes, origin)
        floats = Cast<to=1>(sums) steps = Mul(step, small) scaled = Mul(floats, steps) out = Relu(scaled)"""
    check(level, body, {"x": np.abs(normal(4, 16))}, codes=np.full((16, 16), 200, np.uint8))


@pytest.mark.parametrize(
    "loop",
    [
        "Scan<num_scan_inputs=1, body = row (float[16] a) => (float[16] s) { s = Sin(a) }>(angle)",
        """Loop<body = step (int64 i, bool go, float[4,16] a) => (bool again, float[4,16] s) {
            again = Identity(go) s = Sin(a) }>(once, "", angle)""",
    ],
    ids=["scan", "loop"],
)
def test_an_angle_made_outside_the_loop_that_takes_its_sine(level, loop):
    body = f"angle = MatMul(positions, rates) sines = {loop} out = Mul(sines, h)"
    feeds = {"x": normal(4, 16), "positions": POSITIONS}
    assert "angle" in kept(check(level, body, feeds, ", float[4,1] positions", rates=RATES))


SINE_OF_A_PRODUCT = "angle = MatMul(x, rates) features = Sin(angle) out = Mul(features, h)"


def test_fourier_features(level):
    assert "angle" in kept(check(level, SINE_OF_A_PRODUCT, {"x": normal(4, 16)}, rates=normal(16, 16, scale=60)))


def test_samples_overrule_the_guess_that_a_quotient_vanishes(level):
    model, feeds = between_layers("out = Div(h, full_scale)", full_scale=1e6), {"x": normal(4, 16, scale=3000)}
    check_model(level, model, feeds, data=[feeds])


VISIBLE = np.arange(16) < np.array([[16], [0], [5], [9]])
FED_MASKS = {
    "concatenated": "masked = Add(h, mask) joined = Concat<axis=0>(masked) out = Softmax(joined)",
    "shifted": "masked = Add(h, mask) top = ReduceMax<axes=[-1]>(masked) under = Sub(masked, top) out = Softmax(under)",
    "clipped": "masked = Add(h, mask) clipped = Clip(masked, lowest) out = Softmax(clipped)",
}


@pytest.mark.parametrize("form", FED_MASKS)
def test_a_fed_mask_on_a_longer_way_to_its_softmax(level, form):
    feeds = {"x": normal(4, 16), "mask": np.where(VISIBLE, 0, -1e9).astype(np.float32)}
    check(level, FED_MASKS[form], feeds, ", float[4,16] mask", lowest=-3e38)


MASKS = {
    "as a bias": """seen = Cast<to=1>(visible) hidden = Sub(one, seen) mask = Mul(hidden, fill)
        scores = Gemm(h, eye, mask) out = Softmax(scores)""",
    "scanned": """mask = Where(visible, zero, fill) out = Scan<num_scan_inputs=2,
        body = row (float[16] a, float[16] b) => (float[16] p) { masked = Add(a, b) p = Softmax(masked) }>(h, mask)""",
    "before a minimum": """far = Neg(fill) masked = Where(visible, h, far) least = ReduceMin<axes=[-1]>(masked)
        above = Sub(least, masked) out = Softmax(above)""",
    "in place of infinities": """seen = Cast<to=1>(visible) logs = Log(seen) scores = Add(h, logs)
        infinite = IsInf(scores) finite = Where(infinite, fill, scores) out = Softmax(finite)""",
}


@pytest.mark.parametrize("form", MASKS)
def test_a_fill_is_followed_as_far_as_it_goes(level, form):
    check(level, MASKS[form], {"x": normal(4, 16), "visible": VISIBLE}, ", bool[4,16] visible", fill=-1e9)


def test_a_large_value_that_a_loop_brings_back_to_size(level):
    body = """up = Mul(h, big) out = Scan<num_scan_inputs=1, body = row (float[16] a) => (float[16] down) {
        positive = Relu(a) down = Div(positive, big) }>(up)"""
    check(level, body, {"x": normal(4, 16)}, big=1e6)


def test_an_expected_position(level):
    body = "p = Softmax(h) place = MatMul(p, places) whole = Round(place) near = Sub(whole, middle) out = Add(h, near)"
    check(level, body, {"x": np.eye(4, 16, dtype=np.float32) * 30}, places=np.arange(5001.0, 5017)[:, None], middle=5e3)


def test_a_quotient_just_below_the_normal_numbers_protects_no_layer(level):
    check(level, "out = Div(h, full_scale)", {"x": normal(4, 16)}, is_dangerous=False, full_scale=32768.0)


def test_an_ordinary_layer_before_a_sine_is_not_protected(level):
    result = check(level, SINE_OF_A_PRODUCT, {"x": normal(4, 16)}, is_dangerous=False, rates=weight(16, 16))
    assert "angle" in low(result)


UNSEEN_FILLS = {
    "a minimum drops it": """far = Neg(fill) masked = Where(visible, h, far) least = ReduceMin<axes=[0]>(masked)
        out = Add(h, least)""",
    "nothing is infinite": "infinite = IsInf(h) out = Where(infinite, fill, h)",
}


@pytest.mark.parametrize("form", UNSEEN_FILLS)
def test_a_fill_that_never_reaches_the_next_layer_does_not_protect_it(level, form):
    feeds = {"x": normal(4, 16), "visible": VISIBLE}
    check(level, UNSEEN_FILLS[form], feeds, ", bool[4,16] visible", is_dangerous=False, fill=-1e9)
