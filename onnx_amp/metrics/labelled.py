"""Makes the figure of a score against labels, with the 95% interval of the two models' difference."""

from collections.abc import Callable

import numpy as np

from onnx_amp.metrics.moments import Floats
from onnx_amp.metrics.result import Figure, SampleFigure
from onnx_amp.text import counted, percent

Z_95 = 1.959964
DIGITS_STORED = 6
DOUBTFUL_SCORE = 0.1  # If the FP32 model scores below this, the labels may not be meant for it.
_DRAWS = 200


def paired_figure(
    scores: tuple[float, float],
    change: float,
    interval: tuple[float, float],
    basis: str,
    worst: SampleFigure | None = None,
) -> Figure:
    """Returns the figure for both models' scores on the same items. `basis` says what they were measured on."""
    low, high = interval
    text = (
        f"{percent(scores[0])} in FP32, {percent(scores[1])} now: {change * 100:+.2f} points "
        f"(95% interval {low * 100:+.2f} to {high * 100:+.2f}; {basis})"
    )
    return Figure(value=change, text=text, worst=worst, reference=scores[0], candidate=scores[1], interval=interval)


def bootstrap_figure(scores: Callable[[Floats], tuple[float, float]], items: int, noun: str) -> Figure:
    """Returns the figure of a score that is not a mean over the items.

    `scores` takes a weight for each item, and returns both models' scores. The interval is the middle 95% of the
    differences when the items are resampled, alike for both models. The seed is fixed, so that the draws of two
    releases on the same items pair up too.
    """
    random = np.random.default_rng(0)
    draws = [
        scores(np.bincount(random.integers(items, size=items), minlength=items).astype(float)) for _ in range(_DRAWS)
    ]
    low, high = np.percentile([candidate - reference for reference, candidate in draws], [2.5, 97.5])
    whole = scores(np.ones(items))
    figure = paired_figure(whole, whole[1] - whole[0], (float(low), float(high)), counted(items, noun))
    figure.draws = [round(float(candidate), DIGITS_STORED) for _, candidate in draws]
    return figure
