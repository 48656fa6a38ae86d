"""Lists every built-in metric: what it applies to, when it is reported unasked, and its default limit."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import partial

from onnx_amp.metrics import accuracy, decisions, few_shot, meters, parts, scores
from onnx_amp.metrics.meters import MeanScore, Meter
from onnx_amp.metrics.moments import Floats
from onnx_amp.metrics.pair import Pair
from onnx_amp.metrics.result import Kind
from onnx_amp.options.choices import Precision
from onnx_amp.text import decibels, near_one, number, percent

OutputTest = Callable[[Pair], bool]


class Scale(Enum):
    """Says how a metric's value is read, and so which way its limit points."""

    ERROR = auto()
    """0 is perfect."""
    AGREEMENT = auto()
    """1 is perfect."""
    TASK = auto()
    """Each model has a score of its own, and the limit is on the drop."""
    TASK_ERROR = auto()
    """Each model has an error rate of its own, and the limit is on the rise."""
    DECIBELS = auto()
    """Each 20 more stand for a tenth of the error."""

    @property
    def has_a_floor(self) -> bool:
        return self in (Scale.AGREEMENT, Scale.DECIBELS)


@dataclass(frozen=True, eq=False)
class Definition:
    """Describes one metric."""

    name: str
    meter: Callable[..., Meter]
    """Makes a new meter, from the limit's options."""
    scale: Scale
    defaults: tuple[float, float] | None
    """Gives the limits for FP16 and for BF16 that apply when the user names the metric without one."""
    show: Callable[[float], str]
    """Spells a value of the metric."""
    needs: str
    """Says what the metric needs, for the error when no output has it."""
    accepts: OutputTest
    """Picks the outputs that the metric can measure."""
    usual: OutputTest
    """Picks, among the outputs that the metric accepts, those that it is reported for unasked.

    A limit that names no output falls on these.
    """
    aliases: tuple[str, ...] = ()
    quadratic: bool = False
    """The metric grows with the square of the error."""
    options: Mapping[str, int] = field(default_factory=dict)
    """Names the meter's parameters, each with its smallest value."""
    reads_aligned: bool = False
    """The metric compares element with element, so a task may first match the rows and settle the ties."""


def anything(pair: Pair) -> bool:
    return True


def holds_floats(pair: Pair) -> bool:
    return pair.kind is not Kind.DISCRETE


def _is_of_kind(*kinds: Kind) -> OutputTest:
    return lambda pair: pair.kind in kinds


def _has_classes(fewest: int) -> OutputTest:
    return lambda pair: holds_floats(pair) and len(pair.shape) > 0 and pair.shape[-1] >= fewest


def _has_a_mask(pair: Pair) -> bool:
    return holds_floats(pair) and pair.attention_mask is not None


def _agreement(score: Callable[[Pair], Floats], show: Callable[[float], str]) -> Callable[[], Meter]:
    return partial(MeanScore, score, show, higher_is_better=True)


_BUDGETS = Precision.FP16.default_drift, Precision.BF16.default_drift
_FLOATS, _SCORES = "a floating-point output", "an output with class scores on its last axis"

# fmt: off
DRIFT = Definition(
    "drift", meters.Drift, Scale.ERROR, _BUDGETS, number, _FLOATS, holds_floats, anything,
    aliases=("l2", "rel-l2", "relative-l2", "max-drift"), reads_aligned=True,
)
MISMATCH = Definition(
    "mismatch", meters.Mismatch, Scale.ERROR, _BUDGETS, percent,
    "an integer, boolean or string output", _is_of_kind(Kind.DISCRETE), anything, aliases=("mismatch-rate",),
    reads_aligned=True,
)
# Padding that is accurate would water down the drift of the real positions, so they are held to its limit too.
UNPADDED = Definition(
    "unpadded-drift", partial(meters.Drift, with_padding=False), Scale.ERROR, _BUDGETS, number,
    "an attention mask, and an output with a vector for each of its entries", _has_a_mask, anything, reads_aligned=True,
)
# The limits on the next two follow from each output's drift budget, and `Tally` makes their meters.
PARTS = Definition(
    "worst-part", parts.WorstPart, Scale.ERROR, (0.1, 0.5), number, "an output", anything, anything, reads_aligned=True,
)
FLIPS = Definition(
    "clear-flips", decisions.ScoreFlips, Scale.ERROR, (1e-3, 5e-3), percent, "an output", anything, anything,
)
ACCURACY = Definition(
    "accuracy", accuracy.Accuracy, Scale.TASK, (0.01, 0.01), percent,
    "samples labelled with the model's classes, and an output with scores or a class for each",
    accuracy.answers_labels, accuracy.is_classifier, aliases=("acc", "top1-accuracy"),
)
METRICS = (
    DRIFT,
    UNPADDED,
    MISMATCH,
    PARTS,
    FLIPS,
    Definition(
        "worst-drift", meters.WorstDrift, Scale.ERROR, (2e-2, 1e-1), number, _FLOATS, holds_floats,
        lambda pair: False,  # Drift already names its worst sample.
        reads_aligned=True,
    ),
    Definition(
        "max-error", meters.LargestError, Scale.ERROR, None, number, _FLOATS, holds_floats, anything,
        aliases=("max-abs", "max-abs-error", "max-abs-diff", "largest-error", "atol"), reads_aligned=True,
    ),
    Definition(
        "cosine", _agreement(scores.cosine, near_one), Scale.AGREEMENT, (0.9999, 0.998), near_one,
        _FLOATS, holds_floats, anything, aliases=("cos", "cosine-similarity"), quadratic=True, reads_aligned=True,
    ),
    Definition(
        "top1", _agreement(scores.same_best, percent), Scale.AGREEMENT, (0.99, 0.95), percent,
        _SCORES, _has_classes(2), _is_of_kind(Kind.CLASSES), aliases=("top1-agreement", "argmax"),
    ),
    Definition(
        "top5", _agreement(scores.shared_best_five, percent), Scale.AGREEMENT, (0.98, 0.9), percent,
        "an output with more than five class scores", _has_classes(6), _is_of_kind(Kind.CLASSES),
        aliases=("top5-agreement",),
    ),
    Definition(
        "next-token", _agreement(scores.same_best, percent), Scale.AGREEMENT, (0.98, 0.9), percent,
        _SCORES, _has_classes(2), _is_of_kind(Kind.TOKENS), aliases=("next-token-agreement",),
    ),
    Definition(
        "kl", partial(MeanScore, scores.kl_divergence, number, higher_is_better=False), Scale.ERROR, (1e-3, 2e-2),
        number, _SCORES, _has_classes(2), _is_of_kind(Kind.TOKENS), aliases=("kld", "kl-div", "kl-divergence"),
        quadratic=True,
    ),
    ACCURACY,
    Definition(
        "few-shot", few_shot.FewShot, Scale.TASK, (0.01, 0.01), percent,
        "labelled samples, and an output with an embedding for each", few_shot.has_labelled_embeddings,
        lambda pair: pair.kind is Kind.EMBEDDING and len(pair.shape) == 2, aliases=("few-shot-accuracy",),
        options={"ways": 2, "shots": 1, "queries": 1, "episodes": 2, "seed": 0},
    ),
)
# fmt: on


def _of_task(
    name: str, scale: Scale, show: Callable[[float], str], needs: str, *, quadratic: bool = False
) -> Definition:
    """Defines a metric that a task measures, so its meter is never used and no output is chosen for it."""
    defaults = (0.01, 0.01) if scale in (Scale.TASK, Scale.TASK_ERROR) else None
    return Definition(name, meters.Drift, scale, defaults, show, needs, anything, anything, quadratic=quadratic)


_CLASSIFIER = "a classifier in 8 bits, with no --max-drift"
_EMBEDDINGS = "embeddings in 8 bits, with no --max-drift"
_ANSWERS = "a reranker, question answering or a token classifier"
_PICTURES = "a model that gives pictures"
_GENERATOR = "a folder that holds a generator"
_ANSWER_SCORES = {
    "ndcg": "a reranker and several passages for a query",
    "exact-match": "question answering",
    "f1": "question answering or a token classifier",
}
TASK_METRICS = {
    metric.name: metric
    for metric in (
        _of_task("boxes-lost", Scale.ERROR, percent, "a detector"),
        _of_task("boxes-gained", Scale.ERROR, percent, "a detector"),
        _of_task("boxes-moved", Scale.ERROR, percent, "a detector"),
        _of_task("box-shift", Scale.ERROR, percent, "a detector"),
        _of_task("score-change", Scale.ERROR, number, "a detector"),
        _of_task("clear-boxes", Scale.ERROR, percent, "a detector"),
        _of_task("faint-boxes", Scale.ERROR, percent, "a detector"),
        _of_task("class-change", Scale.ERROR, number, "a detector"),
        _of_task("map-vs-fp32", Scale.AGREEMENT, percent, "a detector"),
        _of_task("map", Scale.TASK, percent, "a detector, and images labelled with boxes"),
        _of_task("iou", Scale.AGREEMENT, percent, "a segmentation"),
        _of_task("clear-iou", Scale.AGREEMENT, percent, "a segmentation"),
        _of_task("stray-pixels", Scale.ERROR, percent, "a segmentation"),
        _of_task("miou", Scale.TASK, percent, "a segmentation, and images labelled with masks"),
        _of_task("strings-changed", Scale.ERROR, percent, "CTC scores"),
        _of_task("word-error", Scale.ERROR, percent, "CTC scores"),
        _of_task("char-error", Scale.ERROR, percent, "CTC scores"),
        _of_task("clear-char-error", Scale.ERROR, percent, "CTC scores"),
        _of_task("wer", Scale.TASK_ERROR, percent, "CTC scores, and transcripts"),
        _of_task("cer", Scale.TASK_ERROR, percent, "CTC scores, and transcripts"),
        _of_task("neighbours", Scale.AGREEMENT, percent, "an embedding for each of 4 or more samples"),
        _of_task("same-token", Scale.AGREEMENT, percent, _GENERATOR),
        _of_task("clear-tokens", Scale.ERROR, percent, _GENERATOR),
        _of_task("mean-kl", Scale.ERROR, number, _GENERATOR, quadratic=True),
        _of_task("worst-kl", Scale.ERROR, number, _GENERATOR, quadratic=True),
        _of_task("answers-changed", Scale.ERROR, percent, _CLASSIFIER),
        _of_task("clear-answers", Scale.ERROR, percent, f"{_ANSWERS}, or {_CLASSIFIER}"),
        _of_task("sample-drift", Scale.ERROR, number, f"{_ANSWERS}, or {_CLASSIFIER}"),
        _of_task("score-drift", Scale.ERROR, number, _ANSWERS),
        *(
            _of_task(name, Scale.TASK, percent, f"{needs}, with labels that it can read or with none")
            for name, needs in _ANSWER_SCORES.items()
        ),
        *(
            _of_task(f"{name}-vs-fp32", Scale.AGREEMENT, percent, f"{needs}, with labels. Without them it is {name}")
            for name, needs in _ANSWER_SCORES.items()
        ),
        replace(_of_task("psnr", Scale.DECIBELS, decibels, _PICTURES), defaults=(52.0, 38.0)),
        replace(_of_task("worst-psnr", Scale.DECIBELS, decibels, _PICTURES), defaults=(46.0, 32.0)),
        _of_task("level-change", Scale.ERROR, number, _PICTURES),
        _of_task("patch-change", Scale.ERROR, number, _PICTURES),
        _of_task("mean-cosine", Scale.AGREEMENT, near_one, _EMBEDDINGS, quadratic=True),
        _of_task("worst-cosine", Scale.AGREEMENT, near_one, _EMBEDDINGS, quadratic=True),
        _of_task("mistaken-embeddings", Scale.ERROR, "{:g}".format, "a stress input"),
        _of_task("recall", Scale.TASK, percent, "embeddings, and labelled samples"),
        _of_task("embedding-drift", Scale.ERROR, number, "an embedding for each of 4 or more samples"),
        _of_task("class-drift", Scale.ERROR, number, "a segmentation's scores, or CTC scores"),
        _of_task("scale-change", Scale.ERROR, percent, "a detector's logits, scores for pixels or CTC, or embeddings"),
    )
}
