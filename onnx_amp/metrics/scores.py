"""Scores how alike the two models' vectors are. Each function gives one score for each vector."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnx_amp.metrics.kinds import are_probabilities
from onnx_amp.metrics.moments import Floats, row_blocks
from onnx_amp.metrics.pair import Pair
from onnx_amp.metrics.result import Kind

# A 16-bit softmax rounds rare classes to 0, which would make every KL divergence infinite.
_SMALLEST_PROBABILITY = 2.0**-25


def cosine(pair: Pair) -> Floats:
    """Returns the cosine of each pair of vectors. An output of no known kind has one vector for each item."""
    by_vector = pair.kind is not Kind.TENSOR and len(pair.shape) > 1
    sums = pair.sums.rows if by_vector else pair.sums.rows.grouped(len(pair.items))
    dot = (sums.reference + sums.candidate - sums.error) / 2
    lengths = np.sqrt(sums.reference) * np.sqrt(sums.candidate)
    # A zero vector has no direction: it matches only another zero vector.
    return np.where(sums.error == 0, 1.0, np.where(lengths > 0, dot / lengths, 0.0)).clip(-1, 1)


def same_best(pair: Pair) -> Floats:
    """Returns 1 for each vector in which both models choose the same class, and 0 for the others."""
    return np.asarray(np.equal(*pair.best), dtype=np.float64)


def shared_best_five(pair: Pair) -> Floats:
    """Returns the share of the reference's five best classes that are among the candidate's."""
    shares = []
    for rows in row_blocks(pair.vectors[0]):
        reference, candidate = (np.argpartition(side[rows], -5)[:, -5:] for side in pair.vectors)
        shares.append((reference[:, :, None] == candidate[:, None, :]).sum((1, 2)) / 5)
    return np.concatenate(shares)


def kl_divergence(pair: Pair) -> Floats:
    """Returns KL(reference || candidate) in nats, from logits or from probabilities."""
    reference, candidate = pair.vectors
    normalised = are_probabilities(reference)
    divergences = []
    for rows in row_blocks(reference):
        log_p, p = _distribution(reference[rows], normalised)
        log_q, _ = _distribution(candidate[rows], normalised)
        divergences.append(np.sum(p * (log_p - log_q), axis=1, where=p > 0))
    return np.asarray(np.concatenate(divergences).clip(0))


def log_probabilities(probabilities: Floats) -> Floats:
    return np.asarray(np.log(probabilities.clip(_SMALLEST_PROBABILITY)))


def _distribution(scores: NDArray[Any], normalised: bool) -> tuple[Floats, Floats]:
    """Returns each row's log probabilities and its probabilities."""
    logits = scores.astype(np.float64)
    if normalised:
        logits = log_probabilities(logits)
    logits -= logits.max(1, keepdims=True)
    weights = np.exp(logits)
    total = weights.sum(1, keepdims=True)
    logits -= np.log(total)
    weights /= total
    return logits, weights
