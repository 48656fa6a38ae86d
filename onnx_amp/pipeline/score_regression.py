"""Tests whether a release does its task worse than an earlier one, by more than chance explains."""

import math
import re
from collections.abc import Iterator
from enum import Enum, auto
from pathlib import PureWindowsPath
from typing import NamedTuple

import numpy as np

from onnx_amp.checks import Check, Status
from onnx_amp.metrics.catalog import ACCURACY, TASK_METRICS, Scale
from onnx_amp.metrics.labelled import Z_95
from onnx_amp.metrics.result import Figure, Validation
from onnx_amp.pipeline.changes import sample_change
from onnx_amp.reports.report import Report
from onnx_amp.text import counted, percent

_HELD_OUT = re.compile(r"^\d+ of the \d+ batches from ")
_SETTING = re.compile(r"^at \d+|\d+-way \d+-shot")


class _SampleMatch(Enum):
    """Says whether two releases were judged on the same inputs and labels."""

    SAME = auto()
    SAME_NAME = auto()
    """A report has no fingerprint, so only their name and number say so."""
    OTHER = auto()


class _Score(NamedTuple):
    """Holds one release's result in one labelled metric."""

    figure: Figure
    items: int

    @property
    def value(self) -> float:
        return self.figure.candidate or 0.0

    @property
    def setting(self) -> list[str]:
        """Returns the metric's settings, which reports hold only in the figure's text.

        Recall at 10 is another metric than recall at 5.
        """
        return _SETTING.findall(self.figure.text)

    @property
    def standard_error(self) -> float:
        """Returns the score's standard error.

        Without draws it is that of a share, which is the most that a mean of scores from 0 to 1 can have.
        """
        if self.figure.draws:
            return float(np.std(self.figure.draws, ddof=1))
        items = len(self.figure.outcomes) or self.items
        share = (min(self.value, 1.0) * items + 1) / (items + 2)  # A score of 100% is not certain either.
        return math.sqrt(share * (1 - share) / (items + 2))


class _Comparison(NamedTuple):
    """Holds two releases' scores, and how far chance alone could set them apart."""

    now: float
    earlier: float
    noise: float
    """Chance exceeds this difference, in one direction, once in 40 times."""
    basis: str


def score_regressions(now: Report, earlier: Report, margin: float) -> Iterator[Check]:
    """Yields a check for each labelled metric of either release."""
    new = _scores(now.validation)
    old = _under_new_names(_scores(earlier.validation), new)
    samples = _compare_samples(now, earlier)
    for name in new | old:
        check = f"regression in {name}"
        if name not in old:
            yield measured_once(check, has_new=True)
        elif (doubt := old[name].figure.doubt) and (name not in new or new[name].figure.doubt):
            yield Check.not_run(check, doubt)  # Where the labels are misread, a better model may score lower.
        elif name in new:
            yield _judge(check, _metric_of(name), new[name], old[name], samples, margin)
        elif samples is _SampleMatch.SAME:
            detail = f"it was {percent(old[name].value)} on these same samples, and this run could not measure it"
            yield Check(name=check, status=Status.FAILED, detail=f"{detail}. Give the same --task and --metric")
        else:
            yield measured_once(check, has_new=False)


def measured_once(name: str, *, has_new: bool) -> Check:
    """Returns the check for a figure that only one of the two runs has."""
    return Check.not_run(name, f"{'the earlier' if has_new else 'this'} run did not measure it")


def _judge(name: str, metric: str, new: _Score, old: _Score, samples: _SampleMatch, margin: float) -> Check:
    """Checks one metric, with the most sensitive test that the two reports allow."""
    if new.setting != old.setting:
        return Check.not_run(name, f"the earlier run measured it with other settings: {', '.join(old.setting)}")
    shared = new.figure.outcomes.keys() & old.figure.outcomes.keys()
    most = max(len(new.figure.outcomes), len(old.figure.outcomes))
    if samples is _SampleMatch.SAME_NAME and new.figure.outcomes and old.figure.outcomes:
        samples = _SampleMatch.SAME if len(shared) == most else _SampleMatch.OTHER
    # Only in accuracy does an item's outcome not depend on the other items.
    if shared and (len(shared) == most or samples is _SampleMatch.SAME or metric == ACCURACY.name):
        test = _item_by_item(new, old, sorted(shared))
    elif samples is _SampleMatch.OTHER:
        scores = f"{percent(new.value)} here, and {percent(old.value)} earlier"
        return Check.not_run(name, f"the samples or their labels differ, so the scores do not compare: {scores}")
    elif new.figure.draws and len(new.figure.draws) == len(old.figure.draws):
        test = _draw_by_draw(new, old)
    else:
        noise = Z_95 * math.hypot(new.standard_error, old.standard_error)
        test = _Comparison(new.value, old.value, noise, "unpaired")

    is_error_rate = metric in TASK_METRICS and TASK_METRICS[metric].scale is Scale.TASK_ERROR
    loss = (test.now - test.earlier) * (1 if is_error_rate else -1)
    limit = max(test.noise, margin)
    by_name = "; the samples are taken to be the same from their name"
    basis = test.basis + by_name if samples is _SampleMatch.SAME_NAME else test.basis
    detail = (
        f"{percent(test.now)}, was {percent(test.earlier)}: {(test.now - test.earlier) * 100:+.2f} points, "
        f"and a {'rise' if is_error_rate else 'loss'} of {limit * 100:.2f} is allowed ({basis})"
    )
    if loss <= limit and samples is _SampleMatch.OTHER and 0 < 2 * len(shared) < most:
        return Check.not_run(name, f"most of the samples or their labels differ. On the rest it is {detail}")
    return Check.judged(name, loss <= limit, detail, loss, limit)


def _item_by_item(new: _Score, old: _Score, keys: list[str]) -> _Comparison:
    """Pairs the items. For right and wrong answers this is McNemar's test, with its correction for continuity.

    An item that the samples repeat counts once.
    """
    after, before = (np.array([score.figure.outcomes[key] for key in keys]) for score in (new, old))
    changes = after - before
    noise = float(Z_95 * np.linalg.norm(changes) + np.abs(changes).max()) / len(keys)
    is_part = len(keys) < max(len(new.figure.outcomes), len(old.figure.outcomes))
    basis = f"paired over {counted(len(keys), 'item')}{' that both runs had' if is_part else ''}"
    return _Comparison(float(after.mean()), float(before.mean()), noise, basis)


def _draw_by_draw(new: _Score, old: _Score) -> _Comparison:
    """Runs a paired bootstrap, since every run draws the same places.

    If the items changed order, it is an unpaired one.
    """
    freedom = max(new.items - 1, 1)
    quantile = Z_95 + (Z_95**3 + Z_95) / (4 * freedom)  # This is Student's t, to the first order.
    spread = np.std(np.subtract(new.figure.draws, old.figure.draws), ddof=1) * math.sqrt(new.items / freedom)
    return _Comparison(new.value, old.value, quantile * float(spread), f"{len(new.figure.draws)} paired resamples")


def _scores(validation: Validation | None) -> dict[str, _Score]:
    if validation is None:
        return {}
    items = max(validation.items or validation.samples, 1)
    return {name: _Score(figure, items) for name, figure in validation.scores().items()}


def _metric_of(name: str) -> str:
    return name.partition(" of ")[0]


def _under_new_names(old: dict[str, _Score], new: dict[str, _Score]) -> dict[str, _Score]:
    """Returns the earlier scores under today's names.

    An export may rename its outputs, so those that lost their names are matched in order.
    """
    renamed: dict[str, str] = {}
    for metric in set(map(_metric_of, old)):
        gone = [name for name in old if name not in new and _metric_of(name) == metric]
        added = [name for name in new if name not in old and _metric_of(name) == metric]
        renamed.update(zip(gone, added, strict=False))
    return {renamed.get(name, name): score for name, score in old.items()}


def _compare_samples(now: Report, earlier: Report) -> _SampleMatch:
    new, old = now.validation, earlier.validation
    change = sample_change(now, earlier)
    if not (new and old and change):
        return _SampleMatch.OTHER
    if change.changed is not None:
        return _SampleMatch.OTHER if change.changed else _SampleMatch.SAME
    # A checkout's path differs from runner to runner. A Windows path splits at either slash.
    names = {PureWindowsPath(_HELD_OUT.sub("", each.data).partition(" (")[0]).name for each in (new, old)}
    is_part = any(_HELD_OUT.match(each.data) for each in (new, old))
    counts_agree = is_part or (new.items == old.items if old.items else new.samples == old.samples)
    return _SampleMatch.SAME_NAME if len(names) == 1 and counts_agree else _SampleMatch.OTHER
