"""All that is measured of one output."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from onnx_amp.accuracy.metrics.catalog import DRIFT, METRICS, MISMATCH
from onnx_amp.accuracy.metrics.custom import Custom
from onnx_amp.accuracy.metrics.kinds import kind_of
from onnx_amp.accuracy.metrics.limit import Limit
from onnx_amp.accuracy.metrics.meters import Drift, Meter, Mismatch, UnmeasurableError
from onnx_amp.accuracy.metrics.pair import Pair, as_tensor
from onnx_amp.accuracy.metrics.result import Figure, Kind, OutputResult
from onnx_amp.accuracy.samples.sample import Sample, counted
from onnx_amp.checks import Check, Status
from onnx_amp.errors import InputError
from onnx_amp.runtimes.runner import Arrays

_NEW_NAN, _NEW_INFINITY = "new NaN", "new infinite value"


class Tally:
    def __init__(self, name: str, sample: Sample, reference: Arrays) -> None:
        self.name = name
        first, _ = as_tensor(reference[name], sample)
        self.kind = kind_of(name, first, sample)
        self._main = Mismatch() if self.kind is Kind.DISCRETE else Drift()
        self._main_metric = MISMATCH if self.kind is Kind.DISCRETE else DRIFT
        self._meters: dict[str, Meter] = {self._main_metric.name: self._main}
        self._limits: list[tuple[str, Limit]] = []
        self._bad_values = Counter[str]()
        self._first_bad_sample = ""
        self._changed: str | None = None
        self._reference_nans = 0

    def preview(self, sample: Sample, reference: Arrays) -> Pair:
        """The reference against itself, for asking metrics whether they apply."""
        array, _ = as_tensor(reference[self.name], sample)
        return Pair(sample, self.kind, array, array, (reference, reference))

    def watch(self, limits: Sequence[Limit], max_drift: float, unasked_for: Pair | None) -> None:
        if not any(limit.metric is self._main_metric for limit in limits):
            limits = [Limit(self._main_metric, max_drift), *limits]
        for metric in METRICS:
            if unasked_for and metric.accepts(unasked_for) and metric.usual(unasked_for):
                self._meters.setdefault(metric.name, metric.meter())
        for limit in limits:
            key = limit.name
            while limit.metric not in METRICS and key in self._meters:  # two functions with one name
                key += "'"
            self._meters.setdefault(key, limit.metric.meter(**limit.options))
            self._limits.append((key, limit))

    def add(self, sample: Sample, reference: Arrays, candidate: Arrays) -> None:
        pair = self._pair(sample, reference, candidate)
        if isinstance(pair, str):
            self._changed = self._changed or pair
            self._main.worst.add([sample.name], [math.inf])
        elif not pair.reference.size:
            return
        elif self.kind is not Kind.DISCRETE and self._count_bad_values(pair):
            self._first_bad_sample = self._first_bad_sample or sample.name
            self._main.worst.add([sample.name], [math.inf])
        elif self._fault():
            self._main.add(pair)  # to rank the samples; the other figures no longer mean anything
        else:
            for meter in self._meters.values():
                meter.add(pair)

    def finish(self, runtime: str) -> tuple[OutputResult, list[tuple[Check, float]], list[str]]:
        """The figures, each check with its excess, and notes."""
        fault, notes = self._fault() or self._nothing_to_compare(), self._notes()
        figures: dict[str, Figure] = {}
        if fault:
            figures[self._main_metric.name] = Figure(value=math.inf, text=fault, worst=self._main.worst.first)
        for key, meter in () if fault else self._meters.items():
            try:
                figures[key] = meter.figure()
            except UnmeasurableError as error:
                if any(key == asked for asked, _ in self._limits):
                    raise InputError(f"Cannot measure {key} of '{self.name}': {error}.") from error
                if key == "accuracy":
                    notes.append(f"Accuracy of '{self.name}' was not measured: {error}.")
        result = OutputResult(
            name=self.name,
            kind=self.kind,
            drift=None if self.kind is Kind.DISCRETE else figures[DRIFT.name].value,
            worst_samples=self._main.worst.all,
            metrics=figures,
            new_nans=self._bad_values[_NEW_NAN],
            new_infinities=self._bad_values[_NEW_INFINITY],
        )
        checks = [
            self._check(key, limit, None if fault else figures[key], fault, runtime)
            for key, limit in self._limits
        ]
        return result, checks, notes

    def _pair(self, sample: Sample, reference: Arrays, candidate: Arrays) -> Pair | str:
        """Or why the two cannot be compared."""
        if self.name not in candidate:
            return "the candidate has no such output"
        expected, expected_shape = as_tensor(reference[self.name], sample)
        actual, actual_shape = as_tensor(candidate[self.name], sample)
        if expected_shape != actual_shape:
            return f"the shape changed from {expected_shape} to {actual_shape} on {sample.name}"
        if (expected.dtype.kind in "OSU") != (actual.dtype.kind in "OSU"):
            return f"the type changed from {expected.dtype} to {actual.dtype}"
        return Pair(sample, self.kind, expected, actual, (reference, candidate))

    def _count_bad_values(self, pair: Pair) -> int:
        sums = pair.sums
        self._reference_nans += sums.reference_nans
        found = {
            _NEW_NAN: sums.new_nans,
            _NEW_INFINITY: sums.new_infinities,
            "lost infinite value": sums.lost_infinities,
        }
        self._bad_values += Counter(found)
        return sum(found.values())

    def _fault(self) -> str | None:
        """What fails this output whatever the budget."""
        if self._changed or not self._bad_values:
            return self._changed
        counts = " and ".join(counted(count, what) for what, count in self._bad_values.items())
        return f"{counts}, first on {self._first_bad_sample}"

    def _nothing_to_compare(self) -> str | None:
        only_nan = self._reference_nans and self._reference_nans == self._main.elements
        return "the reference model gives only NaN on these samples" if only_nan else None

    def _notes(self) -> list[str]:
        notes = []
        if self._reference_nans:
            nans = counted(self._reference_nans, "NaN")
            notes.append(f"The reference model itself gives {nans} in '{self.name}', which are not compared.")
        elif self._fault():
            pass
        elif not self._main.elements:
            notes.append(f"'{self.name}' is empty in every sample, so only its shape was compared.")
        elif isinstance(self._main, Drift) and not self._main.reference:
            notes.append(f"The reference's '{self.name}' is all zeros, so its drift is the RMS error itself.")
        return notes

    def _check(
        self, key: str, limit: Limit, figure: Figure | None, fault: str | None, runtime: str
    ) -> tuple[Check, float]:
        meter = self._meters[key]
        if isinstance(meter, Custom) and meter.gives_verdicts and not limit.stated:
            limit = replace(limit, bound=0)
        excess = limit.excess(figure) if figure else math.inf
        found = f"{figure.text}, {limit.describe()}" if figure else fault
        worst = f"; worst on {figure.worst.sample}" if figure and figure.worst and excess > 1 else ""
        check = Check(
            name=f"{key} of {self.name}",
            status=Status.PASSED if excess <= 1 else Status.FAILED,
            detail=f"{found}{worst} ({runtime})",
            value=limit.measured(figure)
            if figure
            else math.inf
            if limit.metric is self._main_metric
            else None,
            limit=limit.bound,
        )
        return check, excess
