"""An engine's real inputs and outputs, which TensorRT-RTX logs at the end of a build, even with no GPU."""

import json
import re
from typing import NamedTuple

_ROW = re.compile(
    r"^ Name: (?P<name>.*), IOMode: (?P<mode>\w+), DataType: (?P<type>\w+), Dimensions: (?P<shape>\[.*?\]), "
    r"Location: (?P<location>\w+), IsShapeInferenceIO: (?P<sets_shape>\w+), ProfileInfo: (?P<profiles>.*)$",
    re.MULTILINE,
)
_RANGE = re.compile(r"MinShape: (\[.*?\]), OptShape: (\[.*?\]), MaxShape: (\[.*?\])")
_NUMPY_TYPES = {"Float": "float32", "Half": "float16"}


class Binding(NamedTuple):
    name: str
    is_input: bool
    dtype: str
    shape: tuple
    """A dimension is -1 only if the profiles let it vary."""
    is_on_host: bool
    is_shape_tensor: bool
    ranges: list
    """An input has its least, usual and greatest shape here, for each profile."""


def logged_bindings(messages):
    [listing] = [message for message in messages if message.startswith("Layers:")]
    bindings = [
        Binding(
            name=row["name"],
            is_input=row["mode"] == "Input",
            dtype=_NUMPY_TYPES.get(row["type"], row["type"].lower()),
            shape=tuple(json.loads(row["shape"])),
            is_on_host=row["location"] == "Host",
            is_shape_tensor=json.loads(row["sets_shape"]),
            ranges=[list(map(json.loads, bounds)) for bounds in _RANGE.findall(row["profiles"])],
        )
        for row in _ROW.finditer(listing.rpartition("\nI/O Tensors:")[2])
    ]
    assert bindings, "This TensorRT logs its bindings in another form."
    return {binding.name: binding for binding in bindings}
