"""Defines what every exporter returns: a graph, and the framework's own outputs to check that graph against."""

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
class ExpectedRun:
    """One set of inputs, and what the framework's own model returns for it."""

    feeds: Feeds
    expected: Sequence[NDArray[Any]]
    """The framework's outputs, in the order of the graph's."""


class CodeLine(NamedTuple):
    file: str
    number: int
    text: str

    def __str__(self) -> str:
        return f"{self.file}:{self.number}" + (f" (`{self.text}`)" if self.text else "")


class OriginalFailedError(InputError):
    """The framework's own model fails on an input. The message is the cause alone."""


class Original(Protocol):
    """The framework's own model, which can run on any input that the graph takes."""

    @property
    def name(self) -> str:
        """Returns the framework and its version, such as "PyTorch 2.13.0"."""

    def run(self, feeds: Feeds) -> Sequence[NDArray[Any]]:
        """Returns the model's outputs, or raises RefusedError. Inputs and outputs are in the graph's order."""

    def frozen_lines(self, feeds: Feeds) -> list[CodeLine]:
        """Returns the lines of the model's code that read other values on `feeds` than the trace kept.

        The line that is likeliest to explain a mismatch comes first.
        """


@dataclass
class Captured:
    """An exported graph, with what is needed to check it and to fill in its `Export` record."""

    model: ir.Model
    exporter: str
    probes: list[ExpectedRun]
    notes: list[str] = field(default_factory=list)
    task: str | None = None
    revision: str | None = None
    left_out: str | None = None
    original: Original | None = None
    """The framework's own model, or None if the source was ONNX already."""


@dataclass(frozen=True)
class Turn:
    """One call of one of a generator's graphs. The inputs that `feeds` lacks are the outputs of earlier calls."""

    graph: str
    feeds: Feeds
    output: str
    expected: NDArray[Any]
    """The right value of `output`, taken from one pass of the framework over the whole text with no cache."""
    compared: NDArray[np.bool_] | None = None
    """The positions to compare, which never include padding. None means all of them."""


@dataclass(frozen=True)
class ExpectedGeneration:
    """A short generation to check the graphs on: the calls to make, and what each must return."""

    sizes: str
    """A description for the report, such as "a batch of 3 and a prompt of 7"."""
    start: Feeds
    """The initial state, such as an empty cache. Each turn is fed what it takes of this, until outputs replace it."""
    turns: list[Turn]


class OriginalGenerator(Protocol):
    """The framework's own model of a whole generator."""

    @property
    def name(self) -> str: ...

    def generation(self, prompt: Feeds) -> ExpectedGeneration:
        """Returns what the graphs must give on a prompt and a few further tokens, or raises RefusedError."""


@dataclass(frozen=True)
class CapturedWhole:
    """The exported graphs of a generator, with the files that go beside them and the generations to check."""

    graphs: dict[str, Captured]
    """The graphs, by file name."""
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
    """Returns the size that each dynamic axis has in these feeds, by the axis's name."""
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
    """Returns the user's `chosen` names once they are checked, or else the model's `own`.

    `kind` is "input" or "output".
    """
    names = list(own if chosen is None else chosen)
    if len(names) != len(own):
        raise InputError(f"{len(names)} {kind} names were given for {len(own)} {kind}s: {', '.join(own)}.")
    if len(set(names)) != len(names) or not all(names):
        raise InputError(f"The {kind} names must be distinct and not empty: {names}.")
    return names
