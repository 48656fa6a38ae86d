"""Makes batches of images, texts and sounds with a model's own preprocessing."""

import itertools
import shlex
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from onnx_amp.errors import InputError
from onnx_amp.exporters.hub_preprocess import HubPreprocessor
from onnx_amp.exporters.preprocess import AUDIO_RATE, Modality, Preprocessor, Text
from onnx_amp.graph.interface import TensorSpec
from onnx_amp.runtimes.runner import Arrays
from onnx_amp.samples.annotations import Annotation
from onnx_amp.samples.batches import shape_fits
from onnx_amp.samples.feeds import Bundle, cast_to_input, images_in, match_inputs, required_inputs
from onnx_amp.samples.images import DeepPicture, Picture, white_level
from onnx_amp.samples.keys import key_of
from onnx_amp.samples.labels import resolve_labels
from onnx_amp.samples.sample import Sample, Samples
from onnx_amp.samples.sounds import Sound
from onnx_amp.text import counted, some

_NOUNS = {"image": "image", "text": "text", "audio": "sound"}


@dataclass(frozen=True)
class MediaItem:
    """One image, text or sound, which is loaded only when it is needed."""

    name: str
    load: Callable[[], Picture | DeepPicture | Sound | Text]
    identity: Callable[[], str]
    """Returns a text that changes whenever the content does."""
    label: str | None = None
    annotation: Annotation | None = None
    truth: Any = None
    """What a task should find in a text, such as the answers to a question."""

    @property
    def truth_identity(self) -> Any:
        return self.annotation.identity() if self.annotation else self.truth

    @cached_property
    def key(self) -> str:
        return key_of(self.identity(), self.label, self.truth_identity)


def text_item(name: str, text: Text, label: str | None = None) -> MediaItem:
    return MediaItem(name, lambda: text, lambda: repr(text), label)


@dataclass(frozen=True)
class Media:
    """A set of items of one modality, before any preprocessing."""

    origin: str
    modality: Modality
    items: Sequence[MediaItem]
    weak: bool = False
    """The items are synthetic."""
    notes: Sequence[str] = ()
    labels_are_names: bool = False
    """The label "3" means a class of that name, and never the class at index 3."""
    annotated_with: str | None = None
    """What the items come with for a task to use, such as "boxes" or "transcripts"."""
    annotation_files: Collection[Path] = ()


class _ItemReader:
    """Loads items as the preprocessor takes them, and records each way in which the model gets less than the file."""

    def __init__(self, items: Sequence[MediaItem], preprocessor: Preprocessor) -> None:
        self._items, self._noun = items, _NOUNS[preprocessor.modality]
        self._hub = preprocessor if isinstance(preprocessor, HubPreprocessor) else None
        self._changes: dict[str, tuple[str, ...]] = {}

    def read(self, item: MediaItem) -> Any:
        loaded = item.load()
        content: Any
        if isinstance(loaded, Sound):
            sound = loaded.at_rate(self._hub.sampling_rate if self._hub else AUDIO_RATE)
            content, changes = sound.wave, sound.changes
        elif isinstance(loaded, Picture | DeepPicture):
            picture = loaded.scaled(self._white) if isinstance(loaded, DeepPicture) else loaded
            content, changes = picture.image, picture.changes
        else:
            content, changes = loaded, ()
        if item.name not in self._changes:
            cut = self._hub.describe_truncation(content) if self._hub else None
            self._changes[item.name] = (*changes, cut) if cut else changes
        return content

    def notes(self) -> list[str]:
        """Returns a note for each kind of change. It loads the items that have not been read yet."""
        names: dict[str, list[str]] = defaultdict(list)
        for item in self._items:
            if item.name not in self._changes:
                self.read(item)
            for change in self._changes[item.name]:
                names[change].append(item.name)
        total = counted(len(self._items), self._noun)
        return [f"{change}: {len(found):,} of {total} ({some(found)})." for change, found in names.items()]

    @cached_property
    def _white(self) -> int:
        return white_level(picture for item in self._items if isinstance(picture := item.load(), DeepPicture))


class _LazyNotes(Sequence[str]):
    """Notes that are computed when they are first read, so that a cached run loads no tokenizer and no image."""

    def __init__(self, compute: Callable[[], list[str]]) -> None:
        self._all = cache(compute)

    def __len__(self) -> int:
        return len(self._all())

    def __getitem__(self, index: Any) -> Any:
        return self._all()[index]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and self._all() == list(other)


def media_samples(
    media: Media,
    inputs: Sequence[TensorSpec],
    preprocessor: Preprocessor | None,
    *,
    batch_size: int,
    limit: int | None,
) -> Samples:
    """Returns the items in batches, each of which is loaded and preprocessed on demand."""
    noun = _NOUNS[media.modality]
    if preprocessor is None:
        raise InputError(
            f"{media.origin} holds {noun}s, and nothing says how to preprocess them. That takes a [preprocess] table. "
            "Make a recipe with `onnx_amp init MODEL.onnx -o model.toml`, unless you have one. "
            "Uncomment and check that table in it, then run "
            f"`onnx_amp run model.toml --data {shlex.quote(media.origin)}`. Or save the model's inputs as an .npz file."
        )
    if preprocessor.modality != media.modality:
        raise InputError(f"{media.origin} holds {noun}s, and the model takes {_NOUNS[preprocessor.modality]}s.")

    items = _interleave_classes(media)
    labels, notes = None, list[str]()
    unlabelled = [item.name for item in items if item.label is None]
    if 0 < len(unlabelled) < len(items):
        notes.append(f"Labels were not used, as there is none for {some(unlabelled)}.")
    elif items and not unlabelled:
        written = [str(item.label) for item in items]
        labels, notes = resolve_labels(
            written, preprocessor.class_names, media.origin, names_only=media.labels_are_names
        )
        labels = labels[:limit]
    items = items[:limit]
    fixed_batch = _fixed_batch_size(inputs)
    rows = fixed_batch or batch_size
    spans = [slice(start, start + rows) for start in range(0, len(items), rows)]
    if isinstance(preprocessor, HubPreprocessor):
        preprocessor = preprocessor.for_inputs(inputs)
    reader = _ItemReader(items, preprocessor)
    load = partial(_load_batch, inputs, preprocessor, reader, fixed_batch)

    def identity() -> str:
        content = [(item.name, item.identity(), item.label, item.truth_identity) for item in items]
        classes = None if labels is None else labels.tolist()
        return repr((content, classes, preprocessor.fingerprint, rows, [str(spec) for spec in inputs]))

    is_labelled = labels is not None or media.annotated_with
    return Samples(
        [partial(load, items[span], None if labels is None else labels[span]) for span in spans],
        f"{media.origin} ({counted(len(items), f'labelled {noun}' if is_labelled else noun)})",
        media.weak,
        _LazyNotes(lambda: [*media.notes, *notes, *reader.notes()]),
        identity,
        annotated_with=media.annotated_with,
        preprocessor=preprocessor,
        keys=lambda: [item.key for item in items],
        is_labelled=any(item.label is not None or item.annotation or item.truth is not None for item in items),
    )


def _interleave_classes(media: Media) -> list[MediaItem]:
    """Orders the items one of each class at a time, so that any part of the set covers the classes evenly.

    The passages of queries stay in their order, so that a part of the set has whole queries.
    """
    texts = [item.load() for item in media.items if media.modality == "text"]
    if 0 < 2 * len({text[0] for text in texts if isinstance(text, tuple)}) <= len(texts):
        return list(media.items)
    classes: dict[str | None, list[MediaItem]] = defaultdict(list)
    for item in media.items:
        classes[item.label].append(item)
    return [item for turn in itertools.zip_longest(*classes.values()) for item in turn if item]


def _fixed_batch_size(inputs: Sequence[TensorSpec]) -> int | None:
    first = next((spec.shape[0] for spec in required_inputs(inputs) if spec.shape), None)
    return first if isinstance(first, int) else None


def _load_batch(
    inputs: Sequence[TensorSpec],
    preprocessor: Preprocessor,
    reader: _ItemReader,
    fixed_batch: int | None,
    items: Sequence[MediaItem],
    labels: NDArray[Any] | None,
) -> Sample:
    """Preprocesses the items as one sample. Copies of them fill a batch of fixed size."""
    names = tuple(item.name for item in items)
    name = some(names, 1)
    rows = fixed_batch or len(items)
    loaded = list(itertools.islice(itertools.cycle([reader.read(item) for item in items]), rows))
    arrays = by_input_name(inputs, preprocessor(loaded))
    bundle = Bundle(f"{name}, preprocessed", arrays)
    feeds = {}
    for spec in match_inputs(bundle, inputs).values:
        if not shape_fits(arrays[spec.name].shape, spec.shape):
            raise bundle.mismatch(f"'{spec.name}' has the wrong shape.", inputs)
        feeds[spec.name] = cast_to_input(arrays[spec.name], spec, bundle.name)
    truths, keys = _truths_of(items, loaded, preprocessor, feeds), tuple(item.key for item in items)
    located = map(preprocessor.locate, loaded[: len(items)]) if isinstance(preprocessor, HubPreprocessor) else []
    return Sample(name, feeds, labels, names, rows - len(items), truths, keys, tuple(filter(None, located)))


def by_input_name(inputs: Sequence[TensorSpec], arrays: Arrays) -> Arrays:
    """Returns a preprocessor's arrays by input name. A lone input may have any name."""
    needed = required_inputs(inputs)
    return {needed[0].name: next(iter(arrays.values()))} if len(arrays) == len(needed) == 1 else arrays


def _truths_of(
    items: Sequence[MediaItem], loaded: list[Any], preprocessor: Preprocessor, feeds: Arrays
) -> tuple[Any, ...]:
    """Returns what a task should find in each item: a text's truth, an image's annotation, or else the label."""
    if any(item.truth is not None for item in items):
        return tuple(item.truth for item in items)
    annotations = [item.annotation for item in items if item.annotation]
    if not annotations or (images := images_in(feeds)) is None:
        return tuple(item.label for item in items) if all(item.label is not None for item in items) else ()
    sizes = [image.size for image in loaded]
    placed = zip(annotations, sizes, preprocessor.placements(sizes), strict=False)
    return tuple(each.place(size, placement, (images.shape[2], images.shape[1])) for each, size, placement in placed)
