"""Matches a user's arrays to a model's inputs by name and type."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from onnx_amp.errors import InputError, near_names
from onnx_amp.graph.interface import TensorSpec
from onnx_amp.samples.stored import FeedValue, StoredArray
from onnx_amp.text import some

LABEL_KEYS = ("labels", "label", "targets", "target", "y")
_MOST_LISTED = 12


@dataclass(frozen=True)
class Bundle:
    """Arrays that were stored together: one sample, one batch or a stack of samples."""

    name: str
    values: Mapping[str, FeedValue]

    def mismatch(self, problem: str, inputs: Sequence[TensorSpec]) -> InputError:
        """Returns an error that lists what the model wants beside what the data has."""
        wanted = [str(spec) for spec in inputs if not spec.has_default or spec.name in self.values]
        given = [f"{name}: {_describe(value)}" for name, value in self.values.items()]
        error = InputError(
            f"{self.name}: {problem}\n"
            f"  The model wants  {some(wanted, _MOST_LISTED) or 'no inputs'}\n"
            f"  The data has     {some(given, _MOST_LISTED) or 'no arrays'}"
        )
        error.quoted = list(self.values.keys() - {spec.name for spec in inputs})
        return error


@dataclass(frozen=True)
class MatchedArrays:
    """A bundle's arrays, sorted into the model's inputs, the labels, and the names of the rest."""

    values: dict[TensorSpec, FeedValue]
    labels: FeedValue | None
    ignored: list[str]


def required_inputs(inputs: Sequence[TensorSpec]) -> list[TensorSpec]:
    return [spec for spec in inputs if not (spec.has_default or spec.is_optional)]


def channel_axis(feed: NDArray[Any]) -> int | None:
    """Returns the channel axis of a batch of images, which is first or last, or None for anything else."""
    return next((axis for axis in (1, 3) if feed.ndim == 4 and feed.shape[axis] in (1, 3, 4)), None)


def images_in(feeds: Mapping[str, Any]) -> NDArray[Any] | None:
    """Returns the batch of images among the feeds, as [item, row, column, channel]."""
    for feed in feeds.values():
        if isinstance(feed, np.ndarray) and (axis := channel_axis(feed)):
            return np.moveaxis(feed, axis, 3)
    return None


def positional_key(position: int) -> str:
    """Returns the key that `np.savez` gives to an array that is passed without a name."""
    return f"arr_{position}"


def match_inputs(bundle: Bundle, inputs: Sequence[TensorSpec]) -> MatchedArrays:
    """Assigns the bundle's arrays to the inputs by name, or by position if they have no names."""
    left, needed = dict(bundle.values), required_inputs(inputs)
    values = {spec: left.pop(spec.name) for spec in inputs if spec.name in left}
    label_keys = [key for key in left if key.casefold() in LABEL_KEYS]
    if not values and positional_key(0) in left:
        values = {spec: left.pop(positional_key(i)) for i, spec in enumerate(needed) if positional_key(i) in left}
        label_keys.append(positional_key(len(needed)))  # A data loader gives the labels after the inputs.
    if missing := [spec.name for spec in needed if spec not in values]:
        names = some([repr(name) for name in missing])
        raise bundle.mismatch(f"no array for {names}.{_misspelling_hint(missing, list(left))}", inputs)
    labels = next((left.pop(key) for key in label_keys if _are_labels(left.get(key))), None)
    return MatchedArrays(values, labels, list(left))


def _misspelling_hint(missing: list[str], spare: list[str]) -> str:
    return next((f" It has {key!r}.{hint}" for key in spare if (hint := near_names(key, missing))), "")


def _are_labels(value: FeedValue | None) -> bool:
    if value is None or isinstance(value, list):
        return False
    is_per_token = len(value.shape) == 2 and value.dtype.kind in "iu"
    return is_per_token or (value.shape[1:] in ((), (1,)) and value.dtype.kind in "iubfU")


def as_labels(labels: NDArray[Any]) -> NDArray[Any] | None:
    """Returns class indices or class names, or None for the targets of a regression."""
    if labels.dtype.kind == "U":
        return labels.reshape(-1)
    if labels.ndim == 2 and labels.shape[1] != 1:  # There is a label for each token.
        return labels.astype(np.int64)
    with np.errstate(invalid="ignore"):
        indices = labels.astype(np.int64)
    return indices.reshape(-1) if np.array_equal(indices, labels) else None


def as_array(value: Any, origin: str) -> NDArray[Any]:
    """Returns a plain array from an array, a framework's tensor, a number, a string or nested lists."""
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = (value.float() if "bfloat16" in str(value.dtype) else value).numpy()
    try:
        array = np.asarray(value)
    except (TypeError, ValueError) as error:
        raise InputError(f"{origin} is not an array: {error}") from error
    if array.dtype != object:
        return array
    if not all(isinstance(element, str | bytes) for element in array.flat):
        raise InputError(f"{origin} is not an array of numbers or strings, but a {type(value).__name__}.")
    try:
        texts = [text.decode() if isinstance(text, bytes) else text for text in array.flat]
    except UnicodeDecodeError as error:
        raise InputError(f"{origin} holds bytes that are not text in UTF-8.") from error
    return np.array(texts, dtype=str).reshape(array.shape)


def cast_to_input(array: NDArray[Any], spec: TensorSpec, origin: str) -> NDArray[Any]:
    """Returns `array` in the input's type, provided that no more than precision is lost."""
    if array.dtype == np.dtype("V2") and array.dtype.type is np.void:  # A .npy file stores BF16 as raw bytes.
        array = array.view(ml_dtypes.bfloat16)
    if spec.dtype is None or array.dtype == spec.dtype:
        return array
    problem = f"{origin}: '{spec.name}' is {array.dtype}, and the model wants {spec.dtype}"
    is_text, wants_text = array.dtype.kind in "USO", spec.dtype.kind in "USO"
    if is_text and wants_text:
        return (np.char.decode(array, "utf-8") if array.dtype.kind == "S" else array).astype(object)
    if is_text or wants_text or not np.can_cast(array.dtype, np.result_type(np.float64, spec.dtype)):
        raise InputError(f"{problem}.")
    with np.errstate(over="ignore", invalid="ignore"):
        result = array.astype(spec.dtype)
        lost = result != array if spec.dtype.kind in "iub" else np.isfinite(array) & ~np.isfinite(result)
    if np.any(lost):
        error = InputError(f"{problem}, which cannot hold its value {array[lost].flat[0]}.")
        error.quoted = [f"{array[lost].flat[0]}"]
        raise error
    return result


def _describe(value: FeedValue) -> str:
    if isinstance(value, np.ndarray | StoredArray):
        return f"{value.dtype}{list(value.shape)}"
    return f"a sequence of {len(value)}"
