import math
import tracemalloc

import ml_dtypes
import numpy as np
import pytest

from onnx_amp.metrics.result import Validation
from onnx_amp.samples.sample import Sample
from tests.graphs import normal
from tests.metrics.comparing import compare, figure, stated

INF, NAN, LOWEST = np.inf, np.nan, np.finfo(np.float32).min


def floats(*values):
    return np.array(values, np.float32)


@pytest.mark.parametrize("scale", [1, 1e25, 1e-25])
def test_drift_pools_all_samples_in_float64(scale):
    references = [normal(3, 40_000, scale=scale), normal(5, 7, scale=100 * scale)]
    candidates = [array + normal(*array.shape, seed=1, scale=1e-3 * scale) for array in references]
    validation = compare(*zip(references, candidates, strict=True))
    reference, candidate = (np.concatenate(side, None, dtype=np.float64) for side in (references, candidates))
    expected = np.linalg.norm(candidate - reference) / np.linalg.norm(reference)
    assert validation.drift == validation.smooth_drift == pytest.approx(expected, rel=1e-9)
    assert figure(validation, "max-error").value == np.abs(candidate - reference).max()
    assert [worst.sample for worst in validation.outputs[0].worst_samples] == ["run 0", "run 1"]


@pytest.mark.parametrize(("precision", "passed"), [("fp16", False), ("bf16", True)])
def test_the_default_budget_follows_the_precision(precision, passed):
    validation = compare((floats(1), floats(1.03)), precision=precision)
    assert validation.passed is passed
    assert "the test" in validation.checks[0].detail


def test_a_small_output_cannot_hide_behind_a_large_one():
    validation = compare(({"a": floats(1e6), "b": floats(1)}, {"a": floats(1e6), "b": floats(1.5)}))
    assert [check.status for check in stated(validation)] == ["passed", "failed"]
    assert validation.excess == pytest.approx(50)


@pytest.mark.parametrize(
    ("reference", "candidate", "cause"),
    [
        (floats(1, 2), floats(1, NAN), "1 new NaN, first on run 1"),
        (floats(1, 2), floats(INF, -INF), "2 new infinite values"),
        (floats(1, LOWEST), floats(1, -INF), "1 new infinite value"),
        (floats(1, INF), floats(1, -INF), "1 new infinite value"),
        (floats(1, -INF), floats(1, -65504), "1 lost infinite value"),
        (floats(1, 1), floats(1), r"from [2] to [1] on run 1"),
        (floats(1, 1), floats([1, 1]), r"from [2] to [1, 2]"),
        (floats(), floats(1), r"from [0] to [1]"),
        ([floats(1), floats(1, 1)], [floats(1, 1), floats(1)], "shape changed"),
        (floats(1), None, "absent"),
        (floats(1), np.array(["1"]), "type changed"),
        (floats(1), {"other": floats(1)}, "no such output"),
    ],
)
def test_a_broken_output_fails_any_budget(reference, candidate, cause):
    fine = floats(1, 2), floats(1, 2)
    validation = compare(fine, (reference, candidate), fine, max_drift=INF, metric="cosine>=0")
    assert [check.status for check in validation.checks] == ["failed", "failed"]
    assert cause in validation.checks[0].detail
    assert validation.drift == validation.smooth_drift == validation.excess == INF
    assert validation.outputs[0].worst_samples[0].sample == "run 1"
    assert Validation.model_validate_json(validation.model_dump_json()) == validation


def test_no_samples_fail():
    validation = compare(max_drift=INF)
    assert (validation.passed, validation.excess, validation.smooth_drift) == (False, INF, INF)


@pytest.mark.parametrize(("reference", "candidate"), [(-INF, -INF), (NAN, NAN), (NAN, 0), (LOWEST, -3.3895314e38)])
def test_what_the_reference_masks_neither_fails_nor_hides_errors(reference, candidate):
    validation = compare((floats(4, reference), floats(5, candidate)), max_drift=0.3)
    assert (validation.drift, validation.passed) == (0.25, True)


def test_a_reference_of_nothing_but_nan_proves_nothing():
    assert not compare((floats(NAN), floats(NAN))).passed


def test_an_all_zero_reference_is_held_to_an_absolute_error():
    assert compare((floats(0, 0), floats(0, 0))).drift == 0
    validation = compare((floats(0, 0), floats(0.5, -0.5)))
    assert (validation.drift, validation.passed) == (0.5, False)
    assert "all zeros" in validation.notes[0]


@pytest.mark.parametrize(
    ("reference", "candidate"),
    [
        (np.float32(4), np.float32(5)),
        (floats(4), np.array([5], ml_dtypes.bfloat16)),
        (np.array([4j]), np.array([5j])),
        ([floats(0, 0), floats(4)], [floats(0, 0), floats(5)]),
        ([{"cat": 4.0, "dog": 0.0}], [{"dog": 0.0, "cat": 5.0}]),
    ],
)
def test_scalars_sequences_and_maps_have_drift(reference, candidate):
    assert compare((reference, candidate)).drift == 0.25


def test_empty_outputs_pass_with_a_note():
    validation = compare((np.zeros((0, 4)), np.zeros((0, 4))), (None, None), ([], []))
    assert validation.passed
    assert "empty" in validation.notes[0]


@pytest.mark.parametrize("values", [[2**60, 2**60 + 1], [True, False], np.array(["a", "b"], object)])
def test_discrete_outputs_are_held_to_a_mismatch_rate(values):
    reference, candidate = np.array(values)[[0, 0, 0, 0]], np.array(values)[[0, 0, 0, 1]]
    validation = compare((reference, candidate))
    assert (figure(validation, "mismatch").value, validation.outputs[0].drift) == (0.25, None)
    assert (validation.excess, validation.smooth_drift) == (25, 0)
    assert compare((reference, candidate), metric="mismatch=25%").passed
    assert compare((reference, candidate[:3])).smooth_drift == INF


def test_an_output_that_starts_empty_is_still_compared():
    validation = compare(([], []), ([np.array([1, 2])], [np.array([1, 3])]))
    assert not validation.passed


def test_scores_may_be_fewer_in_a_later_sample():
    runs = [({"scores": normal(1, width)}, {"scores": normal(1, width)}) for width in (9, 3, 1, 0)]
    assert figure(compare(*runs), "top5").value == 1


def test_the_worst_item_of_a_batch_is_named_and_filler_rows_do_not_count():
    sample = Sample("batch", {}, items=("a.jpg", "b.jpg"), padding=1)
    validation = compare((floats([1], [1], [1]), floats([1], [2], [9]), sample))
    assert validation.drift == pytest.approx(math.sqrt(0.5))
    assert "worst on b.jpg" in validation.checks[0].detail


@pytest.mark.parametrize(
    ("name", "shape", "feed", "kind", "extra"),
    [
        ("logits", (2, 10), np.ones((2, 5)), "classes", {"top1", "top5"}),
        ("logits", (2, 2), np.full((2, 5), 7), "classes", {"top1"}),
        ("logits", (2, 5, 9), np.full((2, 5), 7), "classes", {"top1", "top5"}),
        ("out", (2, 10, 1, 1), np.ones((2, 3, 4, 4)), "classes", {"top1", "top5"}),
        ("logits", (2, 5, 300), np.full((2, 5), 7), "tokens", {"kl", "next-token"}),
        ("last_hidden_state", (2, 5, 300), np.full((2, 5), 7), "embedding", set()),
        ("pooler_output", (2, 10), np.ones((2, 3, 4, 4)), "embedding", set()),
        ("out", (2, 10), np.ones((2, 5)), "tensor", set()),
        ("out", (2, 3, 4, 4), np.ones((2, 3, 4, 4)), "tensor", set()),
    ],
)
def test_metrics_follow_the_kind_of_output(name, shape, feed, kind, extra):
    run = {name: normal(*shape)}, {name: normal(*shape)}, Sample("sample", {"x": feed})
    [output] = compare(run).outputs
    checked = {
        "drift",
        "worst-part",
        *(["clear-flips"] * (kind != "embedding" and (kind != "tensor" or len(shape) == 2))),
    }
    assert (output.kind, set(output.metrics)) == (kind, {*checked, "max-error", "cosine", *extra})
    assert set(compare(run, brief=True).outputs[0].metrics) == checked


@pytest.mark.parametrize("metric", ["drift=1e-4", "worst-drift=1e-4", "max-error=1e-4", "cosine=0.9999999", "kl=1e-8"])
def test_excess_grows_linearly_with_the_error(metric):
    reference, noise = normal(8, 100), normal(8, 100, seed=1)
    once, twice = (compare((reference, reference + noise * size), metric=metric).excess for size in (1e-3, 2e-3))
    assert twice / once == pytest.approx(2, rel=0.01)


def test_logits_are_not_copied_and_not_changed():
    reference = np.tile(normal(1, 1, 5000), (2, 400, 1))
    candidate, sample = reference * np.float32(1.001), Sample("text", {"ids": np.ones((2, 400), int)})
    reference.flags.writeable = candidate.flags.writeable = False
    tracemalloc.start()
    validation = compare(({"logits": reference}, {"logits": candidate}, sample), brief=True, metric="kl")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert validation.passed
    assert peak < reference.nbytes / 4
