"""Every exporter hands back a graph, and the framework's own outputs to check it against."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnx_amp.errors import InputError

Feeds = dict[str, NDArray[Any]]
DynamicAxes = dict[str, dict[int, str]]
"""For each input, the names of its dynamic axes, by index."""
BATCH = "batch"


@dataclass(frozen=True)
class Probe:
    feeds: Feeds
    expected: Sequence[NDArray[Any]]
    """The framework's outputs, in the order of the graph's."""


class CodeLine(NamedTuple):
    file: str
    number: int
    text: str

    def __str__(self) -> str:
        return f"{self.file}:{self.number}" + (f" (`{self.text}`)" if self.text else "")


class RefusedError(InputError):
    """The framework's own model fails on an input. The message is the cause alone."""


class Original(Protocol):
    """The framework's own model, which can answer any input that the graph takes."""

    @property
    def name(self) -> str:
        """Returns the framework and its version, such as "PyTorch 2.13.0"."""

    def run(self, feeds: Feeds) -> Sequence[NDArray[Any]]:
        """Returns its outputs, or raises RefusedError. Inputs and outputs are in the order of the graph's."""

    def frozen_lines(self, feeds: Feeds) -> list[CodeLine]:
        """Returns the lines whose Python values on `feeds` are not those that the trace kept, the likeliest first."""


@dataclass
class Captured:
    model: ir.Model
    exporter: str
    probes: list[Probe]
    notes: list[str] = field(default_factory=list)
    task: str | None = None
    revision: str | None = None
    left_out: str | None = None
    original: Original | None = None
    """None for a model that was ONNX already."""


@dataclass(frozen=True)
class Turn:
    """One call of one of a generator's graphs. Its other inputs are what the calls before it gave."""

    graph: str
    feeds: Feeds
    output: str
    expected: NDArray[Any]
    """From one pass of the framework over the whole text, with no cache."""
    compared: NDArray[np.bool_] | None = None
    """The positions to compare, if not all. Padding is never among them."""


@dataclass(frozen=True)
class ExpectedGeneration:
    sizes: str
    start: Feeds
    """Inputs for any turn that takes them, until an output replaces them."""
    turns: list[Turn]


class OriginalGenerator(Protocol):
    """The framework's own model of a whole generator."""

    @property
    def name(self) -> str: ...

    def generation(self, prompt: Feeds) -> ExpectedGeneration:
        """Returns what the graphs must give on a prompt and a few further tokens, or raises RefusedError."""


@dataclass(frozen=True)
class CapturedWhole:
    graphs: dict[str, Captured]
    """By file name."""
    generations: list[ExpectedGeneration]
    beside: dict[str, bytes]
    """The settings and the tokenizer's files, by name."""
    task: str
    revision: str | None
    original: OriginalGenerator

    @property
    def models(self) -> dict[str, ir.Model]:
        return {name: traced.model for name, traced in self.graphs.items()}


def axis_sizes(feeds: Feeds, axes: DynamicAxes) -> dict[str, int]:
    return {axis: feeds[name].shape[index] for name in axes for index, axis in axes[name].items()}


def resized_feeds(feeds: Feeds, axes: DynamicAxes, sizes: Mapping[str, int]) -> Feeds:
    """Returns the feeds cut or repeated to new sizes, so that ids, masks and pixels stay valid."""
    result = dict(feeds)
    for name in axes:
        for index, axis in axes[name].items():
            if axis in sizes:
                result[name] = np.take(result[name], range(sizes[axis]), axis=index, mode="wrap")
    return result


def other_sizes(sizes: Mapping[str, int]) -> Iterator[dict[str, int]]:
    """Yields sizes at which to try a graph again, best first: the framework may refuse some of them.

    Doubling and halving keep a side divisible by a stride or a patch.
    """
    batch = {BATCH: sizes[BATCH] + 1} if BATCH in sizes else {}
    rest = {axis: size for axis, size in sizes.items() if axis != BATCH}
    if rest:
        yield batch | {axis: size * 2 for axis, size in rest.items()}
        yield batch | {axis: max(1, size // 2) for axis, size in rest.items()}
    if batch:
        yield batch


def choose_names(kind: str, own: Sequence[str], chosen: Sequence[str] | None) -> list[str]:
    names = list(own if chosen is None else chosen)
    if len(names) != len(own):
        raise InputError(f"{len(names)} {kind} names were given for {len(own)} {kind}s: {', '.join(own)}.")
    if len(set(names)) != len(names) or not all(names):
        raise InputError(f"The {kind} names must be distinct and not empty: {names}.")
    return names
