"""Order and count are no errors, nor is a tie; a lost row and a clear flip are."""

import numpy as np
import onnx
import pytest

import onnx_amp
from onnx_amp.analysis.selection import find_selection
from onnx_amp.graph.prepare import prepare
from onnx_amp.metrics.matching import Columns, match_rows
from tests.detectors import CLASSES, ENDINGS, detector, scenes
from tests.graphs import normal, parse, weight


def validated(reference, candidate, data, precision="fp16", **options):
    mixed = onnx_amp.convert(candidate, precision=precision, level="O2").model
    return onnx_amp.validate(reference, mixed, data, runtime="emulated", **options)


def failures(report):
    return " ".join(f"{check.name}: {check.detail}" for check in report.checks_that("failed"))


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize("ending", ENDINGS)
def test_a_detector_passes_with_every_ending(ending, precision):
    report = validated(detector(ending), detector(ending), scenes(24), precision)
    assert report.passed, failures(report)


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_detector_needs_no_search(ending):
    report = onnx_amp.convert(detector(ending), data=scenes(12)).report
    assert (report.search, report.summary.mac_share) == (None, 1)


@pytest.mark.slow
@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize(
    "broken",
    [
        {"bias": np.array([-6.0] * (CLASSES - 1) + [-30])},
        {"w_scores": 4 * weight(32, CLASSES)[:, [1, 0, 2, 3, 4, 5]]},
        {"w_boxes": -20 * weight(32, 4)},
        {"bias": np.full(CLASSES, -6.5)},
    ],
    ids=["a class lost", "two swapped", "boxes negated", "less confident"],
)
def test_a_broken_detector_fails(ending, broken):
    assert not validated(detector(ending), detector(ending, **broken), scenes(4)).passed


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["nms", "padded nms"])
@pytest.mark.parametrize(
    ("broken", "word"), [({"iou": [1.0], "k": [600]}, "gained"), ({"k": [2]}, "lost"), ({"least": [0.4]}, "lost")]
)
def test_other_settings_of_nms_fail_and_a_row_is_shown(ending, broken, word):
    assert f"({word} [" in failures(validated(detector(ending), detector(ending, **broken), scenes(8)))


def test_no_finding_in_any_sample_is_no_pass():
    blind = detector("threshold", least=[2.0])
    assert "nothing was compared" in failures(validated(blind, blind, scenes(2)))


def ranker(ending="v, i = TopK(a, k)", outputs="float[batch,20] v, int64[batch,20] i", opset=18, **constants):
    text = f"g (float[batch,16] x) => ({outputs}) {{ a = MatMul(x, w) {ending} }}"
    return parse(text, opset=opset, **{"w": normal(16, 1000), "k": [20], **constants})


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [
        ranker(),
        ranker(outputs="int64[batch,20] i"),
        ranker("c = Reshape(a, s) v, i = TopK<axis=1>(c, k)", "int64[batch,20,10] i", s=[0, 100, 10]),
        ranker("v, i = TopK<k=20>(a)", opset=9),
        ranker("p = Softmax(a) v, i = TopK(p, k)"),
        ranker("on = Greater(a, t) at = NonZero(on)", "int64[2,n] at", t=6.0),
        ranker("r = Relu(a) at = NonZero(r)", "int64[2,n] at"),
        ranker("y = ArgMax<axis=1, keepdims=0>(a)", "int64[batch] y"),
        ranker(
            "at = ArgMax<axis=1, keepdims=0>(a) y = Gather(names, at)", "int64[batch] y", names=np.arange(1000)[::-1]
        ),
        ranker("y = Greater(a, t)", "bool[batch,1000] y", t=6.0),
        ranker("on = Greater(a, t) y = Cast<to=1>(on)", "float[batch,1000] y", t=6.0),
        ranker("on = Greater(a, t) y = Where(on, a, zero)", "float[batch,1000] y", t=6.0, zero=0.0),
        ranker("s = Mul(a, gain) y = Cast<to=6>(s)", "int32[batch,1000] y", gain=20.0),
        ranker(
            "y = If(yes)<then_branch=p () => (int64[batch,20] j) { u, j = TopK(a, k) },"
            "else_branch=q () => (int64[batch,20] m) { t, m = TopK<largest=0>(a, k) }>",
            "int64[batch,20] y",
            yes=True,
        ),
    ],
    ids=lambda model: "-".join(node.op_type for node in model.graph.node[1:]),
)
def test_ties_pass_and_another_answer_fails(model):
    data = {"x": normal(256, 16)}
    report = validated(model, model, data)
    assert report.passed, failures(report)
    other = onnx.ModelProto.FromString(model.SerializeToString())
    other.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(np.roll(normal(16, 1000), 1, axis=1), "w"))
    assert not validated(model, other, {"x": data["x"][:16]}).passed


def test_one_clear_label_in_hundreds_may_not_change():
    def labeller(w):
        return ranker("y = ArgMax<axis=1, keepdims=0>(a)", "int64[batch] y", w=w)

    x, w = normal(512, 16), normal(16, 10)
    x[:, 0], x[7], other = 0, np.eye(16)[0], w.copy()  # only that sample reads the first row
    other[0] *= -1
    report = validated(labeller(w), labeller(other), {"x": x})
    assert [check.name for check in report.checks_that("failed")] == ["clear-flips of y"]
    assert "data[7]" in failures(report)


def test_an_offset_does_not_make_every_label_a_tie():
    model = ranker("s = Add(a, b) y = ArgMax<axis=1, keepdims=0>(s)", "int64[batch] y", w=normal(16, 10) / 10, b=1000.0)
    assert not validated(model, model, {"x": normal(64, 16)}).passed


def test_a_limit_on_the_mismatch_counts_ties_too():
    model, data = ranker("y = Greater(a, t)", "bool[batch,1000] y", t=0.5), {"x": normal(64, 16)}
    assert validated(model, model, data).passed
    assert not validated(model, model, data, metric="mismatch=0").passed


@pytest.mark.slow
def test_scores_must_stay_with_their_indices():
    reversed_scores = ranker("u, i = TopK(a, k) v = Gather<axis=1>(u, back)", back=np.arange(20)[::-1])
    assert not validated(ranker(), reversed_scores, {"x": normal(8, 16)}).passed


def test_a_router_does_not_make_the_output_a_set():
    """The picks are summed over, so the output's columns have fixed meanings, although they are as many."""

    def mixture(order):
        ending = (
            "v, i = TopK(a, k) e = Gather(experts, i) s = ReduceSum<keepdims=0>(e, one) y = Gather<axis=1>(s, order)"
        )
        return ranker(ending, "float[batch,4] y", w=normal(16, 8), k=[4], experts=normal(8, 4), one=[1], order=order)

    assert not validated(mixture([0, 1, 2, 3]), mixture([1, 0, 2, 3]), {"x": normal(16, 16)}).passed


@pytest.mark.slow
def test_a_users_metric_gets_outputs_of_any_length():
    lengths = []

    def counts(reference, candidate):
        lengths.append((reference.shape[1], candidate.shape[1]))
        return abs(reference.shape[1] - candidate.shape[1]) / reference.shape[1]

    strict = detector("threshold", least=[0.3])
    assert validated(detector("threshold"), strict, scenes(4), metric={counts: 0.9}, max_drift=np.inf).passed
    assert len(lengths) == 2 * 4  # with each kind of accumulator
    assert any(before != after for before, after in lengths)


def test_masks_and_activations_are_no_selectors():
    text = """g (float[n,4] x, int64[n,4] ids) => (float[n,4] y) {
        real = Greater(ids, none) h = MatMul(x, w) up = Greater(h, zero) r = Where(up, h, zero)
        o = MatMul(r, w) y = Where(real, o, zero) }"""
    assert find_selection(prepare(parse(text, w=weight(4, 4), zero=0.0, none=0)).model) is None


@pytest.mark.parametrize("seed", range(5))
def test_shuffled_noisy_rows_find_their_partners(seed):
    random = np.random.default_rng(seed)
    reference = np.column_stack([random.uniform(0, 640, (500, 4)), random.integers(3, size=500)])
    reference[-50:] = 0
    order = random.permutation(500)[:-10]
    candidate = reference[order] * np.append(1 + 1e-3 * random.standard_normal(4), 1)
    found = match_rows(Columns.of(reference, np.arange(5) == 4), reference, candidate, 0.04)
    assert (len(found.lost), len(found.gained)) == (10, 0)
    assert np.array_equal(reference[found.reference], reference[order[found.candidate]])


ROWS = {"x": normal(64, 16)}


def ending_in(outputs, body, w=None, **constants):
    text = f"g (float[batch,16] x) => ({outputs}) {{ a = MatMul(x, w) {body} }}"
    return parse(text, w=normal(16, 10, seed=1) if w is None else w, **constants)


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_a_ranking_of_bare_indices_keeps_its_order_but_for_ties(precision):
    def ranking(sign):
        return ending_in("int64[batch,10] i", "v, i = TopK(a, k)", sign * normal(16, 10, seed=1), k=[10])

    assert validated(ranking(1), ranking(1), ROWS, precision).passed
    assert "moved from place" in failures(validated(ranking(1), ranking(-1), ROWS, precision))


def test_the_best_row_counts_for_more_than_one_of_many():
    def best(start):
        body = "v, i = TopK(a, k) y = Slice(v, start, stop, axis)"
        w = normal(16, 2000, seed=1) * np.r_[30, np.ones(1999, np.float32)].astype(np.float32)
        return ending_in("float[batch,300] y", body, w, k=[301], start=[start], stop=[300 + start], axis=[1])

    assert "clear-flips" in failures(validated(best(0), best(1), {"x": normal(8, 16)}, "bf16"))


def test_loud_samples_excuse_no_flip_in_quiet_ones():
    model, x = ending_in("int64[batch] y", "y = ArgMax<axis=1, keepdims=0>(a)"), normal(64, 16)
    x[::3] *= 1e-9
    assert not validated(model, model, {"x": x}).passed


def test_loud_channels_excuse_no_flip_in_quiet_ones():
    def signs(small):
        w = normal(16, 10, seed=1) * np.array([640] * 8 + [small] * 2, np.float32)
        return ending_in("bool[batch,10] y", "y = Greater(a, zero)", w, zero=0.0)

    assert validated(signs(1), signs(1), ROWS).passed
    assert not validated(signs(1), signs(-1), ROWS).passed


@pytest.mark.parametrize("ending", ["nms", "padded nms"])
def test_padding_and_a_count_of_zero_are_no_findings(ending):
    model = detector(ending, least=[2.0])
    assert "nothing was compared" in failures(validated(model, model, scenes(4)))


@pytest.mark.parametrize(("ending", "seed", "precision"), [("padded nms", 10, "fp16"), ("nms", 5, "bf16")])
def test_a_first_or_second_finding_may_come_on_the_cut(ending, seed, precision):
    model = detector(ending, bias=np.full(CLASSES, -8.0))
    report = validated(model, model, scenes(24, seed=seed), precision)
    assert report.passed, failures(report)


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize(
    ("kind", "body", "k"),
    [
        ("uint8", "p = Sigmoid(a) y = QuantizeLinear(p, k)", 1 / 255),
        ("uint8", "p = Sigmoid(a) q = Mul(p, k) y = Cast<to=2>(q)", 255.0),
        ("float", "q = Mul(a, k) y = Round(q)", 1.0),
        ("float", "q = Mul(a, k) y = ThresholdedRelu<alpha=3.0>(q)", 1.0),
        ("float", "q = Sub(a, k) y = Relu(q)", 8.0),
    ],
)
def test_rounded_and_clipped_endings_pass(kind, body, k, precision):
    model = ending_in(f"{kind}[batch,10] y", body, k=k)
    report = validated(model, model, {"x": normal(512, 16)}, precision)
    assert report.passed, failures(report)


def test_labels_may_be_strings():
    body = "i = ArgMax<axis=1, keepdims=0>(a) y = Gather(names, i)"
    model = ending_in("string[batch] y", body, names=np.array(list("abcdefghij"), object))
    assert validated(model, model, ROWS).passed


def instances(ending="masks = Greater(maps, zero)", kind="bool", **changes):
    text = f"""g (float[64,16] x) => (float[4] scores, {kind}[4,20,20] masks) {{
        a = MatMul(x, w) flat = Reshape(a, all) scores, i = TopK(flat, k) picked = Gather(x, i)
        pixels = MatMul(picked, bases) maps = Reshape(pixels, frames) {ending} }}"""
    constants = {"all": [-1], "k": [4], "frames": [4, 20, 20], "zero": 0.0}
    return parse(text, **{"w": weight(16, 1), "bases": normal(16, 400), **constants, **changes})


CANDIDATES = [{"x": normal(64, 16, seed=seed)} for seed in range(12)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ending", "kind"),
    [
        ("masks = Greater(maps, zero)", "bool"),
        ("on = Greater(maps, zero) masks = Cast<to=1>(on)", "float"),
        ("on = Greater(maps, zero) masks = Cast<to=2>(on)", "uint8"),
        ("masks = Sigmoid(maps)", "float"),
    ],
)
def test_an_instance_keeps_its_place_when_a_few_pixels_of_its_mask_change(ending, kind):
    model = instances(ending, kind)
    report = validated(model, model, CANDIDATES)
    assert report.passed, failures(report)
    bases = normal(16, 400)
    bases[:, :100] *= -1
    assert not validated(model, instances(ending, kind, bases=bases), CANDIDATES[:4]).passed
