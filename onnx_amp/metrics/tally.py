"""Measures one output over all samples, and holds it to its limits."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from onnx_amp.checks import Check
from onnx_amp.errors import InputError
from onnx_amp.metrics.accuracy import Accuracy
from onnx_amp.metrics.catalog import ACCURACY, DRIFT, FLIPS, METRICS, MISMATCH, PARTS, UNPADDED, Definition
from onnx_amp.metrics.custom import CustomMeter
from onnx_amp.metrics.decisions import Flips, ScoreFlips, looks_like_scores, may_be_a_choice
from onnx_amp.metrics.discrete_parts import WorstDiscretePart
from onnx_amp.metrics.labelled import DOUBTFUL_SCORE
from onnx_amp.metrics.limit import JudgedCheck, Limit
from onnx_amp.metrics.meters import Drift, Meter, Mismatch, UnmeasurableError
from onnx_amp.metrics.pair import Pair, as_tensor
from onnx_amp.metrics.parts import PART_SLACK, WorstPart
from onnx_amp.metrics.result import Figure, Kind, OutputResult
from onnx_amp.metrics.task import FLIP_DIVISOR, Aligned
from onnx_amp.options.choices import Precision
from onnx_amp.runtimes.runner import Arrays
from onnx_amp.samples.sample import Sample
from onnx_amp.text import counted, percent

_NEW_NAN, _NEW_INFINITY, _LOST_INFINITY = "new NaN", "new infinite value", "lost infinite value"
_USUAL_DRIFT = Precision.FP16.default_drift  # Ties are this wide where the budget has no limit.


class Tally:
    """Holds the meters and the limits of one output."""

    def __init__(
        self,
        name: str,
        preview: Pair,
        limits: Sequence[Limit],
        max_drift: float,
        *,
        brief: bool,
        is_varied: bool,
        may_be_squashed: bool,
        is_open_ended: bool,
    ) -> None:
        """`preview` pairs the reference's output on the first sample with itself.

        `may_be_squashed` is false if the graph shows that the output holds no probabilities.
        """
        self.name, self._kind = name, preview.kind
        self._is_discrete = preview.kind is Kind.DISCRETE
        self._main_metric = MISMATCH if self._is_discrete else DRIFT
        self._main = Mismatch() if self._is_discrete else Drift()
        """Measures the main metric, and ranks the samples by it."""
        self._meters: dict[str, tuple[Definition, Meter]] = {self._main_metric.name: (self._main_metric, self._main)}
        self._limits: list[tuple[str, Limit]] = []
        self._bad_values = Counter[str]()
        self._first_bad_sample = ""
        self._incomparable: str | None = None
        self._reference_nans = self._seen_elements = 0
        self.compared_elements = 0
        """Counts the elements that carried a value in both models."""
        self.is_all_zeros = True
        """The reference has given only zeros so far."""

        stated = [limit.bound for limit in limits if limit.metric is self._main_metric]
        self.bound = min(stated, default=max_drift)
        self.tie_drift = self.bound if self.bound < math.inf else _USUAL_DRIFT
        """Gives the drift that counts as rounding, which tells a tie from a clear choice."""
        # A user who limits the mismatch means every element, tied or not.
        self._counts_ties = bool(stated) and self._is_discrete
        self._is_for_own_metrics = self.bound == math.inf and any(limit.metric not in METRICS for limit in limits)
        """Only the user's functions judge this output, so its shape may change."""
        self._stated_limits = limits
        self._shows_choices = looks_like_scores(preview, name) or any(each.metric is FLIPS for each in limits)
        if not stated:
            limits = [Limit(self._main_metric, max_drift), *limits]
        # The meters of these two metrics depend on the output, so the catalog cannot make them.
        parts = WorstPart(name, is_varied=is_varied, may_be_probabilities=may_be_squashed, may_be_a_wave=is_open_ended)
        own_meters: dict[Definition, Meter | None] = {
            PARTS: WorstDiscretePart(name) if self._is_discrete else parts,
            FLIPS: ScoreFlips(self.tie_drift, may_be_probabilities=may_be_squashed)
            if may_be_a_choice(preview)
            else None,
        }
        for limit in (*limits, *self._implied_limits(preview)):
            meter = own_meters[limit.metric] if limit.metric in own_meters else limit.metric.meter(**limit.options)
            self._add_limit(limit, meter)
        for metric in METRICS:
            if not brief and metric not in own_meters and metric.accepts(preview) and metric.usual(preview):
                self._meters.setdefault(metric.name, (metric, metric.meter()))

    def _implied_limits(self, preview: Pair) -> Iterator[Limit]:
        """Yields the limits that follow from the main one, except those that the user has set."""
        flips = self.bound if self._counts_ties else self.bound / FLIP_DIVISOR
        for metric, bound in (UNPADDED, self.bound), (PARTS, self.bound * PART_SLACK), (FLIPS, flips):
            is_stated = any(limit.metric is metric for limit in self._stated_limits)
            if bound < math.inf and metric.accepts(preview) and not is_stated:
                yield Limit(metric, bound)

    def _add_limit(self, limit: Limit, meter: Meter | None) -> None:
        key = limit.name
        while limit.metric not in METRICS and key in self._meters:  # Two of the user's functions may share a name.
            key += "'"
        self._limits.append((key, limit))
        if meter:
            self._meters.setdefault(key, (limit.metric, meter))

    @property
    def fault(self) -> str | None:
        """Returns what fails this output whatever the budget is, if anything does."""
        if self._incomparable or not self._bad_values:
            return self._incomparable
        counts = " and ".join(counted(count, what) for what, count in self._bad_values.items())
        return f"{counts}, first on {self._first_bad_sample}"

    @property
    def has_new_non_finite(self) -> bool:
        return bool(self._bad_values[_NEW_NAN] or self._bad_values[_NEW_INFINITY])

    def add(self, sample: Sample, reference: Arrays, candidate: Arrays, aligned: Aligned | None) -> None:
        """Measures the output on one sample. `aligned` comes from the task that claims this output."""
        if self.name not in candidate:
            self._fail_sample(sample, "the candidate has no such output")
            return
        expected, expected_shape = as_tensor(reference[self.name], sample)
        actual, actual_shape = as_tensor(candidate[self.name], sample)
        is_text = expected.dtype.kind in "OSU"
        if is_text != (actual.dtype.kind in "OSU") or (is_text and not self._is_discrete):
            self._fail_sample(sample, f"the type changed from {expected.dtype} to {actual.dtype}")
            return
        given = Pair(sample, self._kind, expected, actual, (reference, candidate))
        same_shape = expected_shape == actual_shape
        if not (same_shape or aligned or (self._is_for_own_metrics and expected.ndim == actual.ndim)):
            self._fail_sample(sample, f"the shape changed from {expected_shape} to {actual_shape} on {sample.name}")
            return
        matched = given if same_shape else None
        if aligned and not (same_shape and self._counts_ties):
            matched = self._pair_of(aligned, given)
        self._seen_elements += expected.size
        self.is_all_zeros = self.is_all_zeros and not (is_text or expected.any())
        is_in_place = matched is not None and not (aligned and aligned.is_rows)
        if not self._is_discrete and self._count_bad_values(matched if is_in_place else None, given):
            self._first_bad_sample = self._first_bad_sample or sample.name
            self._main.worst.add([sample.name], [math.inf])
            return
        self._measure(given, matched, same_shape=same_shape, is_in_place=is_in_place)

    def _measure(self, given: Pair, matched: Pair | None, *, same_shape: bool, is_in_place: bool) -> None:
        """Gives each meter the pair that it reads.

        `given` holds the outputs as the models gave them. `matched` has each element beside its counterpart, if that is
        possible, and `is_in_place` says that it still has the output's own shape.
        """
        if matched is None:
            self.compared_elements += given.reference.size
        else:
            self.compared_elements += matched.reference.size if self._is_discrete else matched.compared.elements
        for metric, meter in self._meters.values():
            if isinstance(meter, CustomMeter):
                pair = given if given.reference.size or given.candidate.size else None
            elif metric.reads_aligned or metric is FLIPS:
                pair = matched if matched and matched.reference.size and (is_in_place or metric is not FLIPS) else None
            else:
                pair = given if same_shape and given.reference.size else None
            # After a fault only the ranking of the samples still means anything.
            if pair and metric.accepts(pair) and (not self.fault or meter is self._main):
                meter.add(pair)

    def finish(
        self, runtime: str, is_subset: bool, flips: Flips | None
    ) -> tuple[OutputResult, list[JudgedCheck], list[str]]:
        """Returns the figures, the checks and the notes. `flips` comes from the task that claims this output."""
        if self._reference_nans and self._reference_nans == self._seen_elements and not self.fault:
            self._incomparable = "the FP32 model gives only NaN on these samples"
        figures, unmeasured = self._figures()
        if not self._shows_choices and FLIPS.name in figures and not figures[FLIPS.name].value:
            del figures[FLIPS.name]
        if flips and not self.fault:
            figures[FLIPS.name] = flips.figure()
        is_named_for_flips = any(limit.metric is FLIPS and limit.output for limit in self._stated_limits)
        if is_named_for_flips and FLIPS.name not in figures and not self.fault:
            unmeasured[FLIPS.name] = "it is not a choice"
        # A part of the samples may be too small for a metric that the whole can give.
        for key, _ in self._limits:
            if key in unmeasured and not is_subset:
                raise InputError(f"Cannot measure {key} of '{self.name}': {unmeasured[key]}.")
        result = OutputResult(
            name=self.name,
            kind=self._kind,
            drift=None if self._is_discrete else figures[DRIFT.name].value,
            drift_limit=None if self._is_discrete else self.bound,
            worst_samples=self._main.worst.all,
            metrics=figures,
            new_nans=self._bad_values[_NEW_NAN],
            new_infinities=self._bad_values[_NEW_INFINITY],
        )
        checks = [
            JudgedCheck(Check.not_run(f"{key} of {self.name}", unmeasured[key]), 0.0)
            if key in unmeasured
            else self._check(key, limit, figures.get(key), runtime)
            for key, limit in self._limits
            if key in figures or key in unmeasured or limit.metric not in (PARTS, FLIPS)
        ]
        return result, checks, list(self._caveats(figures, unmeasured))

    def _fail_sample(self, sample: Sample, reason: str) -> None:
        """Fails the output, because the two models' values cannot be compared on this sample."""
        self._incomparable = self._incomparable or reason
        self._main.worst.add([sample.name], [math.inf])

    def _pair_of(self, aligned: Aligned, given: Pair) -> Pair:
        """Returns the aligned output as a pair. Picked rows are no longer the sample's items, nor rows of scores."""
        sample = Sample(given.sample.name, given.sample.feeds) if aligned.is_rows else given.sample
        kind = Kind.TENSOR if aligned.is_rows and not self._is_discrete else self._kind
        reference, candidate = (as_tensor(side, sample)[0] for side in (aligned.reference, aligned.candidate))
        return Pair(sample, kind, reference, candidate, given.outputs)

    def _count_bad_values(self, in_place: Pair | None, given: Pair) -> int:
        """Counts the NaNs and infinities that are new or lost.

        Where the elements of the two models are not in the same places, only their totals can be compared.
        """
        if in_place:
            both = in_place.compared
            found = Counter(
                {_NEW_NAN: both.new_nans, _NEW_INFINITY: both.new_infinities, _LOST_INFINITY: both.lost_infinities}
            )
            self._reference_nans += both.reference_nans
        else:
            tests = {_NEW_NAN: np.isnan, _NEW_INFINITY: np.isinf}
            new = {what: test for what, test in tests.items() if not test(given.reference).any()}
            found = Counter({what: int(test(given.candidate).sum()) for what, test in new.items()})
        self._bad_values += found
        return found.total()

    def _figures(self) -> tuple[dict[str, Figure], dict[str, str]]:
        """Returns the figures that could be measured, and the reason for each that could not."""
        if self.fault:
            return {self._main_metric.name: Figure(value=math.inf, text=self.fault, worst=self._main.worst.first)}, {}
        figures, unmeasured = {}, {}
        for key, (_, meter) in self._meters.items():
            try:
                figures[key] = meter.figure()
            except UnmeasurableError as error:
                unmeasured[key] = str(error)
        for key, _ in self._limits:  # A limit on a score whose classes may be in the wrong order would prove nothing.
            _, limited = self._meters.get(key, (None, None))
            if isinstance(limited, Accuracy) and limited.depends_on_class_order and (doubt := figures[key].doubt):
                unmeasured[key] = doubt
        return figures, unmeasured

    def _caveats(self, figures: dict[str, Figure], unmeasured: dict[str, str]) -> Iterator[str]:
        """Yields notes on why the figures may say less than they seem to."""
        if self._reference_nans:
            nans = counted(self._reference_nans, "NaN")
            yield f"The FP32 model itself gives {nans} in '{self.name}', which are not compared."
        elif not self.fault and self._seen_elements and not self.compared_elements:
            yield f"No value of '{self.name}' was compared: each is masked, infinite or has no counterpart."
        elif not self.fault and not self._seen_elements:
            yield f"'{self.name}' is empty in every sample, so only its shape was compared."
        elif not self.fault and isinstance(self._main, Drift) and self._main.elements and not self._main.reference:
            yield f"The FP32 model's '{self.name}' is all zeros, so its drift is the RMS error itself."
        if ACCURACY.name in unmeasured:
            yield f"Accuracy of '{self.name}' was not measured: {unmeasured[ACCURACY.name]}."
        accuracy = figures.get(ACCURACY.name)
        if accuracy and accuracy.doubt:
            yield f"Accuracy of '{self.name}' is in doubt: {accuracy.doubt}."
        elif accuracy and accuracy.reference is not None and accuracy.reference < DOUBTFUL_SCORE:
            yield (
                f"The FP32 model itself gets only {percent(accuracy.reference)} right. "
                "Check that the labels are numbered as its classes are, from 0."
            )

    def _check(self, key: str, limit: Limit, figure: Figure | None, runtime: str) -> JudgedCheck:
        _, meter = self._meters.get(key, (None, None))
        is_stated = any(limit is each for each in self._stated_limits)
        if isinstance(meter, CustomMeter) and meter.gives_verdicts:
            limit = _for_boolean_metric(limit)
        judged = limit.judge(f"{key} of {self.name}", figure, runtime, self.fault)
        is_wiped = isinstance(meter, WorstPart) and meter.has_wiped
        return judged._replace(is_implied=not (is_stated or self.fault or is_wiped))


def _for_boolean_metric(limit: Limit) -> Limit:
    """Adapts a limit to a function that returns booleans, where a ceiling bounds the share that are false."""
    if not limit.stated:
        return replace(limit, bound=0)
    if not limit.floor and 0.5 <= limit.bound < math.inf:
        raise InputError(
            f"{limit.name} returns true or false, and a limit of {limit.bound:g} would let {limit.bound:.0%} be "
            f"false. For the share that must be true, write '{limit.name}>={limit.bound:g}'."
        )
    return limit
