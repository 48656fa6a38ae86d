"""A user's own function as a metric."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from onnx_amp.accuracy.metrics.meters import UnmeasurableError, Worst, small
from onnx_amp.accuracy.metrics.pair import Pair
from onnx_amp.accuracy.metrics.result import Figure
from onnx_amp.errors import InputError
from onnx_amp.scripts import user_code

Function = Callable[..., Any]
"""Takes one output of the reference and of the candidate, and returns a number or a verdict."""


class Custom:
    """The mean of the function's results over the samples."""

    def __init__(self, name: str, function: Function, *, higher_is_better: bool) -> None:
        self._name, self._function = name, function
        self._higher_is_better = higher_is_better
        self._worst = Worst(higher_is_better=higher_is_better)
        self._total, self._count = 0.0, 0
        self.gives_verdicts = False
        try:
            self._parameters = set(inspect.signature(function).parameters)
        except ValueError:  # a built-in
            self._parameters = set()

    def add(self, pair: Pair) -> None:
        offered = {
            "sample": pair.sample,
            "reference_outputs": pair.outputs[0],
            "candidate_outputs": pair.outputs[1],
        }
        extras = {name: value for name, value in offered.items() if name in self._parameters}
        with user_code(f"The metric {self._name}"):
            # Copies, because the search uses the reference's outputs again.
            returned = self._function(pair.reference.copy(), pair.candidate.copy(), **extras)
        result = np.asarray(returned)
        if result.dtype.kind not in "biuf" or not result.size:
            raise InputError(f"The metric {self._name} must return a number, and returned {returned!r}.")
        self.gives_verdicts = result.dtype.kind == "b"
        # A verdict counts as the share of successes against a floor, and of failures against a ceiling.
        value = float(np.mean(~result if self.gives_verdicts and not self._higher_is_better else result))
        self._worst.add([pair.sample.name], [value])
        self._total += value
        self._count += 1

    def figure(self) -> Figure:
        if not self._count:
            raise UnmeasurableError("the output is empty in every sample")
        value = self._total / self._count
        text = small(value) if abs(value) < 0.1 else f"{value:.6g}"
        if self.gives_verdicts:
            text = f"{value:.1%} {'true' if self._higher_is_better else 'false'}"
        return Figure(value=value, text=text, worst=self._worst.first)
