"""Decides whether arrays are one sample, a stack of samples or rows to batch, and splits them accordingly."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from onnx_amp.errors import InputError
from onnx_amp.graph.interface import Dim, TensorSpec, is_batched
from onnx_amp.samples.feeds import LABEL_KEYS, Bundle, MatchedArrays, as_labels, cast_to_input, match_inputs
from onnx_amp.samples.sample import Loader, Sample, Samples, TentativeBatches
from onnx_amp.samples.stored import FeedValue
from onnx_amp.text import counted, some

# An axis of frames or points has many small rows, so it is split into about this many batches at most.
_MOST_BATCHES = 64


@dataclass(frozen=True)
class _Split:
    """How one array is spread over samples along its first axis."""

    length: int
    rows: int | None
    """The rows in each sample. It is None for a stack of samples, whose first axis is not the model's."""
    is_fixed: bool = False
    """The model takes exactly that many rows, so a short batch is filled up."""
    is_optional: bool = False
    """The model would take the array whole too."""

    @property
    def count(self) -> int:
        """Returns the number of samples."""
        return -(-self.length // (self.rows or 1))

    def slice_for(self, index: int) -> slice:
        """Returns the part of the array that goes into the sample at `index`."""
        step = self.rows or 1
        return slice(index * step, (index + 1) * step)


def array_samples(
    bundles: Iterable[Bundle],
    inputs: Sequence[TensorSpec],
    origin: str,
    *,
    batch_size: int | None,
    limit: int | None,
) -> Samples:
    """Splits the bundles into samples. With no `batch_size`, a batch that the model accepts is fed as it is."""
    loaders: list[Loader] = []
    unsplit: list[Loader] = []
    tentative_batches, is_labelled = None, False
    notes: dict[str, None] = {}
    for bundle in bundles:
        matched = match_inputs(bundle, inputs)
        is_labelled |= matched.labels is not None or any(key.casefold() in LABEL_KEYS for key in matched.ignored)
        splits = _choose_splits(bundle, matched, inputs, batch_size)
        lead = next(iter(splits.values()), _Split(1, 1))
        batches = [partial(_load, bundle.name, matched, splits, index) for index in range(lead.count)]
        loaders += batches
        unsplit += [partial(_load, bundle.name, matched, {}, 0)] if lead.is_optional else batches
        if lead.is_optional and lead.count > 1 and tentative_batches is None:
            rows = sorted({0, (lead.length + 1) // 2, lead.length - 1})
            together, alone = (partial(_load_rows, bundle.name, matched, splits, each) for each in (rows, rows[1:2]))
            # The list `unsplit` is shared, so it takes in the later bundles too.
            tentative_batches = TentativeBatches(together, alone, unsplit, all(map(is_batched, splits)))
        notes |= dict.fromkeys(_notes_on(matched, splits))
        if limit is not None and len(loaders) >= limit:
            break
    return Samples(
        loaders[:limit], origin, notes=list(notes), tentative_batches=tentative_batches, is_labelled=is_labelled
    )


def shape_fits(shape: Sequence[int], wanted: Sequence[Dim] | None) -> bool:
    """Returns whether a shape is one that the declared shape allows."""
    if wanted is None:
        return True
    return len(shape) == len(wanted) and all(
        size == dim for size, dim in zip(shape, wanted, strict=True) if isinstance(dim, int)
    )


def _choose_splits(
    bundle: Bundle, matched: MatchedArrays, inputs: Sequence[TensorSpec], batch_size: int | None
) -> dict[TensorSpec, _Split]:
    """Returns the split of each array that is split. Each of the others goes whole into every sample."""
    splits: dict[TensorSpec, _Split] = {}
    whole: dict[TensorSpec, tuple[int, ...]] = {}
    for spec, value in matched.values.items():
        if isinstance(value, list) or not spec.is_tensor:
            continue
        if shape_fits(value.shape, spec.shape):
            whole[spec] = value.shape
        elif split := _forced_split(value.shape, spec):
            splits[spec] = split
        elif not shape_fits((1, *value.shape), spec.shape):
            raise bundle.mismatch(f"'{spec.name}' has the wrong shape.{_layout_hint(value.shape, spec)}", inputs)

    dynamic = {spec: shape[0] for spec, shape in whole.items() if spec.has_dynamic_rows}
    if not splits:
        if not (batch_size and _may_be_split(dynamic, whole, inputs)):
            return {}
        length = next(iter(dynamic.values()))
        rows = batch_size if all(map(is_batched, dynamic)) else max(batch_size, length // _MOST_BATCHES)
        return dict.fromkeys(dynamic, _Split(length, rows, is_optional=True))
    lead = max(splits.values(), key=lambda split: split.count)
    # A scalar that was saved as [1] is not a stack of one.
    splits = {spec: split for spec, split in splits.items() if split.count == lead.count or split.length != 1}
    if any(split.count != lead.count for split in splits.values()):
        counts = some([f"'{spec.name}' {split.count}" for spec, split in splits.items()])
        raise bundle.mismatch(f"the arrays hold different numbers of samples: {counts}.", inputs)
    if lead.rows or all(not spec.shape or spec.shape[0] == 1 for spec in splits):
        # A dynamic batch keeps step with a fixed one.
        follower = _Split(lead.length, lead.rows or 1, lead.is_fixed)
        splits |= {spec: follower for spec, length in dynamic.items() if length == lead.length}
    return splits


def _forced_split(shape: tuple[int, ...], spec: TensorSpec) -> _Split | None:
    """Returns the split that makes an array fit: as a stack of samples, or in batches of the model's fixed size."""
    if not shape or spec.shape is None:
        return None
    if shape_fits(shape[1:], spec.shape):
        return _Split(shape[0], None)
    batch = spec.shape[0] if spec.shape else None
    if not (isinstance(batch, int) and 0 < batch < shape[0] and shape_fits(shape[1:], spec.shape[1:])):
        return None
    # A longer vector is a wrong shape, unless the model takes a single number.
    return _Split(shape[0], batch, is_fixed=True) if len(shape) > 1 or batch == 1 else None


def _may_be_split(
    dynamic: dict[TensorSpec, int], whole: dict[TensorSpec, tuple[int, ...]], inputs: Sequence[TensorSpec]
) -> bool:
    """Returns whether the shapes allow separate items along the dynamic first axis. Only the model can confirm it."""
    if len(set(dynamic.values())) != 1 or 0 in dynamic.values() or not all(spec.is_tensor for spec in inputs):
        return False
    axes = {(spec.shape or ())[0] for spec in dynamic} - {None}
    inner = {dim for spec in inputs for dim in (spec.shape or ())[1:] if isinstance(dim, str)}
    if axes & inner or any("batch" in dim.casefold() for dim in inner):
        return False
    if axes and all("batch" in str(axis).casefold() for axis in axes):
        return True
    return any(len(whole[spec]) > 1 for spec in dynamic)  # A lone vector is a signal, and not a batch.


def _layout_hint(shape: tuple[int, ...], spec: TensorSpec) -> str:
    wanted = (spec.shape or ())[-3:]
    if len(shape) >= 3 and shape_fits((shape[-1], shape[-3], shape[-2]), wanted) and not shape_fits(shape[-3:], wanted):
        return " Its channels come last, and the model wants them before height and width."
    return ""


def _notes_on(matched: MatchedArrays, splits: dict[TensorSpec, _Split]) -> Iterable[str]:
    if matched.ignored:
        yield f"Ignored, as the model has no such input: {some(matched.ignored)}."
    for spec, value in matched.values.items():
        wants_floats = spec.dtype is not None and spec.dtype.kind == "f"
        if wants_floats and not isinstance(value, list) and value.dtype == "uint8":
            yield f"'{spec.name}' was given as uint8, and is fed as floats from 0 to 255 with no scaling."
    for split in splits.values():
        if split.is_fixed and split.rows and split.length % split.rows:
            yield f"The model takes {counted(split.rows, 'row')} at once: the last batch repeats some."


def _load(origin: str, matched: MatchedArrays, splits: dict[TensorSpec, _Split], index: int) -> Sample:
    """Loads the sample at `index` among those of one bundle."""
    feeds = {spec.name: _feed(value, spec, splits.get(spec), index, origin) for spec, value in matched.values.items()}
    lead = max(splits.values(), key=lambda split: split.rows or 0, default=None)
    labels = _labels(matched.labels, lead, index, origin)
    if lead is None:
        return Sample(origin, feeds, labels)
    if lead.rows is None:
        return Sample(f"{origin}[{index}]", feeds, labels)
    rows = range(lead.length)[lead.slice_for(index)]
    items = tuple(f"{origin}[{row}]" for row in rows)
    part = items[0] if len(rows) == 1 else f"{origin}[{rows.start}:{rows.stop}]"
    padding = lead.rows - len(rows) if lead.is_fixed else 0
    return Sample(origin if lead.count == 1 else part, feeds, labels, items, padding)


def _load_rows(origin: str, matched: MatchedArrays, splits: dict[TensorSpec, _Split], rows: list[int]) -> Sample:
    """Loads these rows of the split arrays as one sample."""
    values = {spec: value[rows] if spec in splits else value for spec, value in matched.values.items()}  # type: ignore[call-overload]
    return _load(origin, MatchedArrays(values, None, []), {}, 0)


def _feed(value: FeedValue, spec: TensorSpec, split: _Split | None, index: int, origin: str) -> Any:
    """Returns what one input is fed in the sample at `index`."""
    if isinstance(value, list):
        return [cast_to_input(element[...], spec, origin) for element in value]
    if not spec.is_tensor:
        array = cast_to_input(value[...], spec, origin)
        # An optional is fed its tensor. A sequence was stacked into one array, with an axis more.
        return array if spec.shape is not None and array.ndim == len(spec.shape) else list(array)
    array = value[...] if split is None else value[split.slice_for(index)]
    if split and split.is_fixed and split.rows:
        # Copies of its own rows fill a short batch, since they keep every range as it is.
        array = np.resize(array, (split.rows, *array.shape[1:]))
    if spec.shape is not None and array.ndim != len(spec.shape):
        array = array[None] if array.ndim < len(spec.shape) else array[0, ...]
    return cast_to_input(array, spec, origin)


def _labels(labels: FeedValue | None, lead: _Split | None, index: int, origin: str) -> Any:
    """Returns the labels of the sample at `index`, or None if it has none."""
    if labels is None or isinstance(labels, list):
        return None
    if lead is None or (not labels.shape and lead.length == 1):
        return as_labels(labels[...])
    if labels.shape[:1] != (lead.length,):
        if labels.shape[1:] not in ((), (1,)):  # A table of another length labels something other than the rows.
            return None
        given = counted(labels.shape[0] if labels.shape else 1, "label")
        raise InputError(f"{origin} has {given} for {counted(lead.length, 'row')}.")
    return as_labels(labels[lead.slice_for(index)])
