"""Moves arrays between the types that callers use and those that a GPU runtime declares."""

from collections.abc import Mapping
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from onnx_amp.errors import InputError

_LONGEST_SHAPE = 8
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)


def require_feed(feeds: Mapping[str, NDArray[Any]], name: str) -> NDArray[Any]:
    if name not in feeds:
        raise InputError(f"A sample has no value for the input {name!r}. Save an array under that name in each sample.")
    return feeds[name]


def feed_as(feeds: Mapping[str, NDArray[Any]], name: str, dtype: np.dtype[Any]) -> NDArray[Any]:
    """Returns the feed for `name`, contiguous and in `dtype`, since neither GPU runtime converts anything itself."""
    given = require_feed(feeds, name)
    try:
        with np.errstate(over="ignore"):  # An overflow shows in the results, as it would in production.
            array = np.asarray(given, dtype, order="C")
    except (OverflowError, TypeError, ValueError) as error:
        raise InputError(f"The value for the input {name!r} cannot be read as {dtype}: {error}") from error
    if dtype.kind in "iub" and not np.array_equal(array, given):
        raise InputError(f"A sample has values for the input {name!r} that {dtype} cannot hold.")
    return array


def widened_array(result: NDArray[Any]) -> NDArray[Any]:
    """Returns a copy of a result, since the runtime reuses its buffer. 16-bit floats become float32."""
    return result.astype(np.float32 if result.dtype in (np.float16, BFLOAT16) else result.dtype)


def shape_only(array: NDArray[Any]) -> NDArray[Any]:
    """Returns an array of the same shape and type that takes no memory, which is all that a profile needs.

    A small array is returned as it is, since its values may set a shape.
    """
    if not isinstance(array, np.ndarray) or array.size <= _LONGEST_SHAPE:  # A sequence is a list.
        return array
    return np.broadcast_to(np.zeros((), array.dtype), array.shape)
