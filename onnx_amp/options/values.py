"""Defines the types of value that an option can take. It must stay light enough for `--help` to import."""

import math
import numbers
import os
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from onnx_amp.errors import InputError
from onnx_amp.options.choices import IO, Choice
from onnx_amp.options.shapes import parse_profile, parse_shapes
from onnx_amp.options.tables import FileUse, ValueType

T = TypeVar("T")
C = TypeVar("C", bound=Choice)
State = str | Iterable[str] | Mapping[str, str] | None
"""State is given as 'OUTPUT=INPUT', several of those, or the inputs by output."""
InputRange = str | Iterable[str] | Mapping[str, tuple[float, float]] | None
"""A range is given as 'NAME=LOW:HIGH', several of those, or the two ends by name."""


def choice(kind: type[C]) -> ValueType[C]:
    return ValueType(kind.parse, kind)


def amount(meaning: str, most: float = math.inf) -> ValueType[float]:
    """Returns the type of a number from 0 to `most`."""

    def check(value: object) -> float:
        if value is True or not isinstance(value, numbers.Real) or not 0 <= float(value) <= most:
            raise ValueError(f"it must be {meaning}, not {value!r}")
        return float(value)

    return ValueType(check, float)


def whole_number(meaning: str, least: int, most: int) -> ValueType[int]:
    return ValueType(_check_for(int, meaning, lambda number: least <= number <= most), int)


def _coerced(kind: type[T], value: object) -> T | None:
    """Returns the value as `kind`, or None if it cannot be read so.

    It is as lenient as pydantic: 256.0 and "256" are 256, and "no" is false.
    """
    from pydantic import TypeAdapter, ValidationError

    try:
        return value if type(value) is kind else TypeAdapter(kind).validate_python(value)
    except ValidationError:
        return None


def _check_for(kind: Any, meaning: str, allows: Callable[[Any], bool] = lambda read: True) -> Callable[[object], Any]:
    """Returns a check that reads a value as `kind`. True and false are not numbers."""

    def check(value: object) -> Any:
        read = None if isinstance(value, bool) else _coerced(kind, value)
        if read is None or not allows(read):
            raise ValueError(f"it must be {meaning}, not {value!r}")
        return read

    return check


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str | Mapping) else [value]


def _path(value: object) -> Path:
    if not isinstance(value, str | os.PathLike) or "\0" in os.fspath(value):
        raise ValueError(f"it must be a path, not {value!r}")
    return Path(value)


def _plan(value: object) -> Any:
    return value if hasattr(value, "nodes") else _path(value)  # The value is a Plan, or its file.


def _metrics(value: object) -> list[Any]:
    """Returns the metrics as a list. Their specs are checked later, by `metrics.budget`."""
    return [metric for metric in _listed(value) if metric is not None]


def _shapes(value: Any) -> Any:
    """Checks the shapes, and returns them as they were given."""
    parse_shapes(value)
    return value


def _capabilities(value: object) -> list[str]:
    """Reads one capability, several, or several joined by commas."""
    found = []
    for text in (part for entry in _listed(value) for part in str(entry).split(",")):
        if not (digits := re.fullmatch(r"(?:sm_?)?([0-9]{1,2})\.?([0-9])", text.strip(), re.IGNORECASE)):
            raise ValueError(f"{text!r} is not a compute capability. Write it as 8.9, 89 or sm_89")
        found.append(f"{digits[1]}.{digits[2]}")
    return list(dict.fromkeys(found))


def _profiles(value: object) -> list[str]:
    profiles = _listed(value)
    for profile in profiles:
        parse_profile(profile)
    return profiles


def _states(value: Any) -> list[str]:
    """Reads one pair, several, or a table of inputs by output. Commas separate pairs too."""
    if isinstance(value, Mapping):
        value = [f"{output}={name}" for output, name in value.items()]
    pairs = []
    for text in filter(str.strip, ",".join(_names(_listed(value))).split(",")):
        names = [name.strip() for name in text.split("=")]
        pair = "=".join(names)
        if len(names) != 2 or not all(names) or names[0].count("*") != names[1].count("*"):
            raise ValueError(f"cannot read {pair!r}. Write OUTPUT=INPUT, with as many * on each side")
        pairs.append(pair)
    return pairs


def _io(value: object) -> IO | str:
    """Reads keep or low, or else names, which are returned as one text with commas between them."""
    text = ",".join(_names(_listed(value)))
    if not text.strip(", "):
        raise ValueError("it must be keep, low, or the names of inputs and outputs")
    return IO.parse(text) if text.casefold() in list(IO) else text


def parse_input_range(entry: str) -> tuple[str, float, float]:
    name, _, ends = entry.rpartition("=")
    first, _, last = ends.partition(":")
    low, high = _coerced(float, first.strip()), _coerced(float, last.strip())
    if not name.strip() or low is None or high is None or not -math.inf < low <= high < math.inf:
        raise ValueError(f"cannot read {entry!r}. Write NAME=LOW:HIGH, with finite ends in order, such as pixels=0:255")
    return name.strip(), low, high


def _input_ranges(value: Any) -> list[str]:
    """Reads one entry, several, or a table of pairs. Commas separate entries too."""
    if isinstance(value, Mapping):
        value = [f"{name}={':'.join(map(str, _listed(ends)))}" for name, ends in value.items()]
    entries = [part for entry in _names(_listed(value)) for part in re.split(r"(?<=[\d.])\s*,(?=[^=]+=)", entry)]
    return ["{}={!r}:{!r}".format(*parse_input_range(entry)) for entry in entries if entry.strip()]


def _axes_from_flags(entries: list[str]) -> dict[str, dict[int, str]]:
    found = {}
    for text in entries:
        name, _, axes = text.rpartition(":")
        pairs = [axis.partition("=") for axis in axes.split(",")]
        if not name or not all(index.strip().removeprefix("-").isdecimal() and axis for index, _, axis in pairs):
            raise InputError(f"--dynamic: cannot read '{text}'. Write INPUT:0=batch,1=sequence.")
        found[name] = {int(index): axis.strip() for index, _, axis in pairs}
    return found


def _switch(value: object) -> bool:
    return bool(value if isinstance(value, int) else _check_for(bool, "true or false")(value))


def _patterns(value: object) -> list[str]:
    return list(_names(list(value) if isinstance(value, Mapping) else _listed(value)))


_names = _check_for(list[str], "a list of names")

SWITCH: ValueType[bool] = ValueType(_switch, bool)
TEXT: ValueType[str | None] = ValueType(_check_for(str, "text"))
PATTERNS: ValueType[list[str]] = ValueType(_patterns, list[str], adds_up=True)
NAMES: ValueType[list[str] | None] = ValueType(_names, from_flag=lambda text: [n.strip() for n in text.split(",")])
AXES: ValueType[dict[str, dict[int, str]] | None] = ValueType(
    _check_for(dict[str, dict[int, str]], "each input's axes by index"), list[str], from_flag=_axes_from_flags
)
SHAPES: ValueType[Any] = ValueType(_shapes, list[str], from_flag=",".join)
INPUT_RANGES: ValueType[list[str]] = ValueType(_input_ranges, list[str], adds_up=True)
PROFILES: ValueType[list[str]] = ValueType(_profiles, list[str])
STATES: ValueType[list[str]] = ValueType(_states, list[str], adds_up=True)
INPUTS_AND_OUTPUTS: ValueType[IO | str] = ValueType(_io)
CAPABILITIES: ValueType[list[str]] = ValueType(_capabilities, list[str])
NAME_OR_PATH: ValueType[Path] = ValueType(_path)
PATH: ValueType[Path | None] = ValueType(_path, Path)
FILE_READ: ValueType[Path | None] = ValueType(_path, Path, use=FileUse.READ)
FILE_WRITTEN: ValueType[Path | None] = ValueType(_path, Path, use=FileUse.WRITTEN)
FILES_READ: ValueType[list[Path]] = ValueType(
    lambda value: list(map(_path, _listed(value))), list[Path], adds_up=True, use=FileUse.READ
)
PLAN: ValueType[Any] = ValueType(_plan, Path, use=FileUse.READ)
SAMPLES: ValueType[Any] = ValueType(lambda value: value, use=FileUse.SAMPLES)
METRICS: ValueType[list[Any]] = ValueType(_metrics, list[str], adds_up=True, use=FileUse.METRICS)
