import numpy as np
import pytest

from onnx_amp.errors import InputError
from onnx_amp.metrics.budget import Budget
from onnx_amp.samples.sample import Sample
from tests.graphs import normal
from tests.metrics.comparing import compare, figure, stated

REFERENCE = {"logits": normal(4, 10), "pooled:0": normal(4, 8), "ids": np.arange(4)}
CANDIDATE = REFERENCE | {"pooled:0": REFERENCE["pooled:0"] * 1.03}
RUN = REFERENCE, CANDIDATE


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ("top1", ("top1", 0.99, True, None)),
        ("Top-1 >= 98%", ("top1", 0.98, True, None)),
        ("top_1_agreement=0.98", ("top1", 0.98, True, None)),
        ("cosine>0.999", ("cosine", 0.999, True, None)),
        ("KL<=1e-4", ("kl", 1e-4, False, None)),
        ("mismatch=0", ("mismatch", 0, False, None)),
        ("out:0:max_abs<0.5", ("max-error", 0.5, False, "out:0")),
        ("present.*:drift=5e-2", ("drift", 0.05, False, "present.*")),
        ("fewshot(shots=1,ways=2)=1%", ("few-shot(shots=1,ways=2)", 0.01, False, None)),
        ({"next_token": 0.9}, ("next-token", 0.9, True, None)),
    ],
)
def test_spellings(spec, expected):
    [limit] = Budget.parse("fp16", metric=spec).limits
    assert (limit.name, limit.bound, limit.floor, limit.output) == expected


def test_several_metrics_and_bf16_defaults():
    budget = Budget.parse("bf16", metric=["top1, kl=0.5", "drift"])
    assert [limit.bound for limit in budget.limits] == [0.95, 0.5, 0.05]


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("cosin", "Did you mean 'cosine'"),
        ("top1:0.99", "top1=LIMIT"),
        ("", "Unknown metric"),
        ("top1=", "must be a number"),
        ("top1=0,99", "must be a number"),
        ("top1=nan", "must be a number"),
        ("top1=99", "write 99% or 0.99"),
        ("top1<=0.99", "higher top1 is better"),
        ("kl>=0.1", "lower kl is better"),
        ("kl=-1", "negative"),
        ("cosine=1e-3", "Write cosine=0.999"),
        ("accuracy=0.9", "accuracy>=0.9"),
        ("accuracy<=0.9", "accuracy>=0.9"),
        ("max-error", "needs a limit"),
        ("few-shot(way=3)", "Its options are ways"),
        ("few-shot(ways=1)", "from 2 up"),
        ("mine.py", "mine.py:FUNCTION"),
        ("missing.py:score", "Cannot read missing.py"),
        (3, "not 3"),
        ("logit:top1", "Did you mean 'logits'"),
        ("ids:cosine", r"needs a floating-point output. The model gives ids: int64\[4\]"),
    ],
)
def test_a_mistake_is_refused_with_its_cause(spec, message):
    with pytest.raises(InputError, match=message):
        compare(RUN, metric=spec)


def test_a_metric_adds_to_the_drift_budget_on_the_outputs_that_it_suits():
    assert {check.name: check.status for check in stated(compare(RUN, metric="top1"))} == {
        "drift of logits": "passed",
        "top1 of logits": "passed",
        "drift of pooled:0": "failed",
        "mismatch of ids": "passed",
    }


@pytest.mark.parametrize("name", ["pooled:0", "pool*"])
def test_an_output_can_have_a_limit_of_its_own(name):
    validation = compare(RUN, max_drift=1e-3, metric=["drift=1e-4", f"{name}:drift=0.05"])
    assert validation.passed
    assert [check.limit for check in stated(validation)] == [1e-4, 1e-3, 0.05, 1e-3]


def test_a_limit_that_is_just_met_passes():
    candidate = np.eye(2)[[1] * 7 + [0] * 93]
    validation = compare((np.eye(2)[[0] * 100], candidate), metric="top1>=93%", max_drift=np.inf)
    assert validation.excess == pytest.approx(1)
    assert validation.passed


@pytest.mark.parametrize(("bound", "passed"), [(">=30", True), (">=31", False), ("=31", True), ("<=30", False)])
def test_a_function_from_a_file(tmp_path, bound, passed):
    (tmp_path / "mine.py").write_text(
        "import numpy as np\ndef snr(a, b):\n    return 10 * np.log10((a**2).sum() / ((a - b)**2).sum())"
    )
    validation = compare(RUN, max_drift=1, metric=f"pooled:0:{tmp_path}/mine.py:snr{bound}")
    assert validation.passed is passed
    assert validation.outputs[1].metrics["snr"].value == pytest.approx(30.46, abs=0.01)


def test_a_function_with_no_limit_is_an_error_or_a_verdict():
    assert compare(RUN, max_drift=0.04, metric=lambda a, b: 0.04).passed
    assert not compare(RUN, max_drift=0.04, metric=lambda a, b: 0.05).passed
    assert not compare(RUN, max_drift=np.inf, metric=np.allclose).passed
    assert compare((REFERENCE, REFERENCE), metric=np.allclose).passed
    assert not compare(RUN, max_drift=1, metric={lambda a, b: np.nan: ">=0"}).passed


def test_functions_with_one_name_stay_apart():
    validation = compare(RUN, max_drift=1, metric={(lambda a, b: 1): 5, (lambda a, b: 2): 5})
    assert [check.value for check in validation.checks[1:3]] == [1, 2]


def test_a_function_may_ask_for_the_sample_and_cannot_change_the_outputs():
    def score(reference, candidate, sample, candidate_outputs):
        reference[...] = 0
        return len(sample.name) + len(candidate_outputs)

    assert figure(compare(RUN, metric=score), "score").value == len("run 0") + 3
    assert REFERENCE["logits"].all()


@pytest.mark.parametrize(("function", "message"), [(lambda a, b: a[9], "IndexError"), (lambda a, b: None, "a number")])
def test_a_faulty_function_is_bad_input(function, message):
    with pytest.raises(InputError, match=message):
        compare(RUN, metric=function)


def test_an_exact_match_does_not_outweigh_bad_samples():
    def snr(a, b):
        return 10 * np.log10((a**2).sum() / ((a - b) ** 2).sum())

    exact, bad = (np.ones(2), np.ones(2)), (np.ones(2), np.full(2, 1.1))
    validation = compare(exact, bad, max_drift=np.inf, metric={snr: ">=40"})
    assert (validation.passed, figure(validation, "snr").value) == (False, pytest.approx(20))
    assert compare(exact, metric={snr: ">=40"}).passed


def test_a_short_batch_counts_for_its_items_alone():
    full = np.zeros((3, 1)), np.zeros((3, 1)), Sample("full", {}, items=("a", "b", "c"))
    short = np.zeros((1, 1)), np.ones((1, 1)), Sample("short", {}, items=("d",))
    assert figure(compare(full, short, metric=lambda a, b: np.abs(a - b).mean()), "lambda").value == 0.25


def test_a_verdict_cannot_be_given_a_limit_that_passes_anything():
    with pytest.raises(InputError, match="allclose>=1"):
        compare(RUN, metric={np.allclose: "100%"})
