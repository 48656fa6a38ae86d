"""One run's inputs, and a set of them that is read on demand."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnx_amp.exporters.preprocess import Preprocessor, Tokens
from onnx_amp.files import StrPath
from onnx_amp.runtimes.runner import Arrays


@dataclass(frozen=True)
class Sample:
    """What the model is fed in one run, which may be a batch."""

    name: str
    feeds: Arrays
    labels: NDArray[Any] | None = None
    """One label for each item. Integers are the model's class indices; strings only say which items belong together.

    Integers may also come as a row for each item, with one for each token.
    """
    items: tuple[str, ...] = ()
    """The names of the batch's rows, where rows are known to be separate items."""
    padding: int = 0
    """The number of rows after the `items` that only fill a fixed batch size."""
    truths: tuple[Any, ...] = ()
    """Each item's transcript, answers, tags or grade, or its boxes or mask as they lie in the model's input."""
    keys: tuple[str, ...] = ()
    """For images, texts and sounds, a hash of each item and its label as they were given."""
    tokens: tuple[Tokens, ...] = ()
    """Where each text's tokens came from, if the tokenizer says."""


Loader = Callable[[], Sample]


@dataclass(frozen=True)
class TentativeBatches:
    """What is needed to test, and to undo, the splitting of arrays into batches along their first axis.

    The split is right only if the model keeps rows apart.
    """

    together: Loader
    """Loads a few rows from all over one array."""
    alone: Loader
    """Loads the second of those rows by itself."""
    unsplit: Sequence[Loader]
    """The samples as they would be with each array whole."""
    is_named_batch: bool
    """The first axis is named as a batch is, or has no name of the user's."""


@dataclass(frozen=True, eq=False)
class Samples:
    """A set of samples that is the same on every pass, and holds one in memory at a time."""

    loaders: Sequence[Loader]
    description: str
    weak: bool = False
    """The inputs are synthetic, and do not reach the ranges that real ones do."""
    notes: Sequence[str] = ()
    """What was assumed or left out while reading."""
    identity: Callable[[], str] | None = None
    """Returns a text that stands for the content, where loading the samples would need a framework."""
    is_subset: bool = False
    tentative_batches: TentativeBatches | None = None
    """This field is set until the model has shown whether the samples' arrays may be split into batches."""
    annotated_with: str | None = None
    """What the user gave beside the items for a task to use, such as boxes, masks or transcripts."""
    preprocessor: Preprocessor | None = None
    keys: Callable[[], list[str]] | None = None
    """Returns the keys of all the items without preprocessing any."""
    is_labelled: bool = False
    """The user gave labels of some kind, whether or not a metric can use them."""

    def __len__(self) -> int:
        return len(self.loaders)

    def __iter__(self) -> Iterator[Sample]:
        return (load() for load in self.loaders)

    def subset(self, indices: Iterable[int]) -> "Samples":
        chosen, whole = list(indices), self.identity
        if chosen == list(range(len(self))):
            return self
        return replace(
            self,
            loaders=[self.loaders[index] for index in chosen],
            description=f"{len(chosen)} of the {len(self)} batches from {self.description}",
            is_subset=True,
            tentative_batches=None,
            keys=None,
            identity=(lambda: f"{whole()} {chosen}") if whole else None,
        )

    def fingerprint(self) -> str:
        """Returns a hash that changes when, and only when, the content does."""
        if self.identity:
            return hashlib.sha256(self.identity().encode()).hexdigest()
        digest = hashlib.sha256()
        for sample in self:
            feeds = {name: feed_digest(feed) for name, feed in sorted(sample.feeds.items())}
            digest.update(repr((sample.padding, feeds, feed_digest(sample.labels))).encode())
        return digest.hexdigest()


def feed_digest(feed: Any) -> str:
    """Returns a hash of an array, or of a sequence of them, with its type and shape."""
    digest = hashlib.sha256()
    for array in map(np.asarray, feed if isinstance(feed, list) else [feed]):
        digest.update(repr((str(array.dtype), array.shape)).encode())
        digest.update(repr(array.tolist()).encode() if array.dtype == object else array.tobytes())
    return digest.hexdigest()


Data = StrPath | Samples | Mapping[str, Any] | Iterable[Any] | Callable[[], Iterable[Any]]
"""A path, a built-in set's name, arrays by input name, an iterable of those, or a function that gives one."""
