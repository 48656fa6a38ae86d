"""Measures with a user's own function as a metric."""

import inspect
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from onnx_amp.errors import InputError
from onnx_amp.metrics.meters import UnmeasurableError, WorstItems
from onnx_amp.metrics.pair import Pair
from onnx_amp.metrics.result import Figure
from onnx_amp.options.scripts import user_code, working_folder_kept
from onnx_amp.text import number, percent

MetricFunction = Callable[..., Any]
"""A user's metric takes one output of each model, the reference's first, and returns a number or a boolean."""


class CustomMeter:
    """Takes the mean of a user's function, in which a batch counts once for each of its items."""

    def __init__(self, name: str, function: MetricFunction, *, higher_is_better: bool) -> None:
        self._name, self._function = name, function
        self._higher_is_better = higher_is_better
        self._worst = WorstItems(higher_is_better=higher_is_better)
        self._total, self._count = 0.0, 0.0
        # An infinitely good result, such as the SNR of an exact match, would outweigh all bad ones in a mean.
        self._unbeatable = math.inf if higher_is_better else -math.inf
        self.gives_verdicts = False
        """The function returns booleans."""
        try:
            self._parameters = set(inspect.signature(function).parameters)
        except ValueError:  # A built-in function has no signature.
            self._parameters = set()

    def add(self, pair: Pair) -> None:
        offered = {
            "sample": pair.sample,
            "reference_outputs": pair.outputs[0],
            "candidate_outputs": pair.outputs[1],
        }
        extras = {name: value for name, value in offered.items() if name in self._parameters}
        with working_folder_kept(), user_code(f"The metric {self._name}"):
            # The function gets copies, because the search uses the reference's outputs again.
            returned = self._function(pair.reference.copy(), pair.candidate.copy(), **extras)
        result = np.asarray(returned)
        if result.dtype.kind not in "biuf" or not result.size:
            raise InputError(f"The metric {self._name} must return a number, and returned {returned!r}.")
        self.gives_verdicts = result.dtype.kind == "b"
        # A verdict counts as the share of successes against a floor, and of failures against a ceiling.
        scores = ~result if self.gives_verdicts and not self._higher_is_better else result
        bounded = scores[scores != self._unbeatable]
        value = float(bounded.mean(dtype=np.float64)) if bounded.size else self._unbeatable
        self._worst.add([pair.sample.name], [value])
        if bounded.size:
            weight = len(pair.items) * bounded.size / scores.size
            self._total += weight * value
            self._count += weight

    def figure(self) -> Figure:
        if not self._worst.first:
            raise UnmeasurableError("the output is empty in every sample")
        value = self._total / self._count if self._count else self._unbeatable
        text = number(value) if abs(value) < 0.1 else f"{value:.6g}"
        if self.gives_verdicts:
            text = f"{percent(value)} {'true' if self._higher_is_better else 'false'}"
        return Figure(value=value, text=text, worst=self._worst.first)
