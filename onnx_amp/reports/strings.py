"""Changes every string in a part of a report."""

from collections.abc import Callable
from typing import Any

from pydantic import BaseModel


def map_strings(change: Callable[[str], str], value: Any) -> Any:
    """Returns a copy of `value` with `change` applied to each string, at any depth. Keys and enums stay as they are."""
    if type(value) is str:
        return change(value)
    if type(value) is list:
        return [map_strings(change, each) for each in value]
    if type(value) is dict:
        return {key: map_strings(change, each) for key, each in value.items()}
    if isinstance(value, BaseModel):
        return value.model_copy(update={name: map_strings(change, each) for name, each in value})
    return value
