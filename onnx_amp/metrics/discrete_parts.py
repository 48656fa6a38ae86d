"""Finds the worst part of a discrete output. Its parts are its samples and its classes."""

from collections import Counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnx_amp.metrics.pair import Pair
from onnx_amp.metrics.parts import SMALL_PART, PartDrift
from onnx_amp.metrics.result import Figure
from onnx_amp.text import percent

_MOST_CLASSES = 4096


class WorstDiscretePart:
    """Finds the sample or the class of a discrete output in which the largest share of elements changed."""

    def __init__(self, output: str) -> None:
        self._output = output
        self._members = Counter[Any]()
        self._lost = Counter[Any]()
        self._gained = Counter[Any]()
        self._worst_sample = PartDrift(0.0, "")

    def add(self, pair: Pair) -> None:
        reference, candidate = pair.reference.reshape(-1), pair.candidate.reshape(-1)
        changed = np.asarray(reference != candidate)
        by_item = changed.reshape(len(pair.items), -1)
        shares = by_item.sum(1) / max(by_item.shape[1], SMALL_PART)
        name = pair.items[int(shares.argmax())]
        self._worst_sample = max(
            self._worst_sample, PartDrift(float(shares.max()), f"{{output}} on {name}", sample=name)
        )
        if len(self._members) <= _MOST_CLASSES:
            self._members.update(_count_classes(reference))
            self._lost.update(_count_classes(reference[changed]))
            self._gained.update(_count_classes(candidate[changed]))

    def figure(self) -> Figure:
        found = [(self._worst_sample, f"changes in {percent(self._worst_sample.drift)} of its elements")]
        for label in self._lost.keys() | self._gained.keys() if len(self._members) <= _MOST_CLASSES else ():
            members, lost, gained = self._members[label], self._lost[label], self._gained[label]
            part = PartDrift(max(lost, gained) / max(members, SMALL_PART), f"class {label!r} of {{output}}")
            found.append((part, f"loses {lost:,} of its {members:,} elements and gains {gained:,}"))
        part, changed = max(found, key=lambda entry: (entry[0].drift, entry[1]))
        return part.figure(self._output, changed)


def _count_classes(values: NDArray[Any]) -> dict[Any, int]:
    """Returns the count of each class, for at most one class more than are ever tracked."""
    labels, counts = np.unique(values, return_counts=True)
    return dict(zip(labels[: _MOST_CLASSES + 1].tolist(), counts.tolist(), strict=False))
