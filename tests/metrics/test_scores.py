import numpy as np
import pytest
from scipy.spatial import distance
from scipy.special import softmax
from scipy.stats import entropy

from onnx_amp.samples.sample import Sample
from tests.graphs import normal
from tests.metrics.comparing import compare, figure

REFERENCE = normal(6, 50).astype(np.float64)
CANDIDATE = REFERENCE + normal(6, 50, seed=1, scale=0.3)


def test_cosine_is_the_mean_over_vectors():
    expected = np.mean([1 - distance.cosine(*rows) for rows in zip(REFERENCE, CANDIDATE, strict=True)])
    validation = compare(({"embedding": REFERENCE}, {"embedding": CANDIDATE}))
    assert figure(validation, "cosine").value == pytest.approx(expected)


def test_a_zero_vector_matches_only_another():
    reference, candidate = np.zeros((2, 2)), np.array([[0.0, 0], [0, 1]])
    assert figure(compare(({"embedding": reference}, {"embedding": candidate})), "cosine").value == 0.5


@pytest.mark.parametrize("form", ["logits", "probabilities", "masked logits"])
def test_kl_agrees_with_scipy(form):
    logits = [REFERENCE.copy(), CANDIDATE.copy()]
    if form == "masked logits":
        logits[0][:, :5] = logits[1][:, :5] = -np.inf
    probabilities = [softmax(side, axis=1) for side in logits]
    validation = compare(probabilities if form == "probabilities" else logits, metric="kl")
    assert figure(validation, "kl").value == pytest.approx(entropy(*probabilities, axis=1).mean())


def test_kl_of_a_row_that_both_models_mask_whole_is_zero():
    logits = np.array([[1.0, 2.0], [-np.inf, -np.inf]])
    assert figure(compare((logits, logits), metric="kl"), "kl").value == 0


def test_top1_and_top5_count_agreement():
    reference = np.tile(np.arange(8.0), (4, 1))
    candidate = reference.copy()
    candidate[0, 6] = 9  # another winner, from among the best five
    candidate[1, 0] = 3.5  # another fifth
    validation = compare(({"logits": reference}, {"logits": candidate}))
    assert (figure(validation, "top1").value, figure(validation, "top5").value) == (0.75, pytest.approx(0.95))


def test_padding_counts_for_drift_but_not_for_token_metrics():
    reference = normal(2, 3, 300)
    candidate = reference.copy()
    candidate[1, 2] *= -1
    feeds = {"input_ids": np.array([[5, 6, 7], [5, 8, 0]]), "attention_mask": np.array([[1, 1, 1], [1, 1, 0]])}
    sample = Sample("texts", feeds, items=("long", "short"))
    validation = compare(({"logits": reference}, {"logits": candidate}, sample))
    assert [figure(validation, name).value for name in ("next-token", "kl", "cosine")] == [1, 0, 1]
    assert figure(validation, "drift").worst.sample == "short"


def texts_with_errors(real, padding):
    """The first batch has no padding. The others have 4 tokens in 100."""
    for seed, length in enumerate([4, 100, 100, 100]):
        mask, reference = np.arange(length)[None] < 4, normal(1, length, 300, seed=seed)
        candidate = reference * np.where(mask, 1 + real, 1 + padding)[..., None].astype(np.float32)
        yield {"states": reference}, {"states": candidate}, Sample(f"text {seed}", {"attention_mask": mask.astype(int)})


def failed(validation):
    return [check.name for check in validation.checks if check.status == "failed"]


def test_accurate_padding_hides_no_error_in_the_real_tokens():
    validation = compare(*texts_with_errors(real=0.025, padding=0))
    assert failed(validation) == ["unpadded-drift of states"]
    assert figure(validation, "unpadded-drift").value == pytest.approx(0.025, rel=1e-3)
    assert validation.smooth_drift >= figure(validation, "unpadded-drift").value
    assert compare(*texts_with_errors(real=0.025, padding=0), max_drift=0.03).passed


def test_an_error_in_the_padding_fails_unless_the_user_lets_it_off():
    assert failed(compare(*texts_with_errors(real=0.002, padding=0.05))) == ["drift of states"]
    let_off = ["states:drift=inf", "states:unpadded-drift"]
    assert compare(*texts_with_errors(real=0.002, padding=0.05), metric=let_off).passed
    assert not compare(*texts_with_errors(real=0.02, padding=0.05), metric=let_off).passed


def test_an_output_with_no_attention_mask_has_no_unpadded_drift():
    reference = normal(2, 3, 300)
    assert "unpadded-drift" not in compare((reference, reference)).outputs[0].metrics
