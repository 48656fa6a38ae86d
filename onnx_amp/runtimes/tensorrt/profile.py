"""Describes the shapes that an engine accepts: by input as trtexec spells them, or by axis."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from onnx_amp.errors import InputError, near_names
from onnx_amp.options.declared import ShapeOptions
from onnx_amp.options.shapes import AxisRanges, Shape, Shapes, axes_among, parse_profile, parse_shapes, spell_shape
from onnx_amp.runtimes.results import Port, Profile, ShapeRange
from onnx_amp.runtimes.tensorrt.axes import declared_axes, nameable_axes
from onnx_amp.text import some


@dataclass(frozen=True)
class ShapeRequest:
    """Holds what the user asked for. Shapes go by input name, which may hold `*`."""

    min: dict[str, Shape] = field(default_factory=dict)
    opt: dict[str, Shape] = field(default_factory=dict)
    max: dict[str, Shape] = field(default_factory=dict)
    profiles: list[AxisRanges] = field(default_factory=lambda: [{}])
    """Holds the ranges by axis of each profile. There is always at least one."""

    @classmethod
    def parse(
        cls,
        shapes: Shapes | None = None,
        min_shapes: Shapes | None = None,
        opt_shapes: Shapes | None = None,
        max_shapes: Shapes | None = None,
        profiles: Iterable[str] = (),
    ) -> Self:
        """Reads the options.

        Axes that are named among the shapes hold for every profile that does not name them itself.
        """
        opt = parse_shapes(shapes) | parse_shapes(opt_shapes)
        shared = _join_bounds(
            axes_among(min_shapes), axes_among(shapes) | axes_among(opt_shapes), axes_among(max_shapes)
        )
        by_axis = [shared | parse_profile(profile) for profile in profiles] or [shared]
        return cls(parse_shapes(min_shapes), opt, parse_shapes(max_shapes), by_axis)

    @classmethod
    def of(cls, options: ShapeOptions) -> Self:
        return cls.parse(options.shapes, options.min_shapes, options.opt_shapes, options.max_shapes, options.profiles)

    def for_inputs(self, inputs: Sequence[Port]) -> Self:
        """Returns the request without the names that only the other graphs of a folder have."""
        low, usual, high = (
            {key: shape for key, shape in table.items() if any(_matches(key, port.name) for port in inputs)}
            for table in (self.min, self.opt, self.max)
        )
        known = _axis_names(inputs)
        profiles = [{name: sizes for name, sizes in each.items() if name in known} for each in self.profiles]
        return replace(self, min=low, opt=usual, max=high, profiles=profiles)

    def check_names(self, inputs: Sequence[Port]) -> None:
        """Refuses a shape or a range whose name matches no input or axis."""
        names = list(dict.fromkeys(port.name for port in inputs))
        for key in (*self.min, *self.opt, *self.max):
            if not any(_matches(key, name) for name in names):
                raise InputError(
                    f"A shape is given for {key!r}, but the inputs are {some(list(map(repr, names)), 12)}."
                    f"{near_names(key, names)}"
                )
        known = _axis_names(inputs)
        for axis in (axis for profile in self.profiles for axis in profile if axis not in known):
            named = [repr(name) for name in nameable_axes(axis for port in inputs for axis in port.axes)]
            there = f"The inputs' axes are {some(named, 12)}." if named else "No input has a named dynamic axis."
            raise InputError(f"A range is given for the axis {axis!r}. {there}{near_names(axis, known)}")

    def range_of(self, port: Port) -> ShapeRange | None:
        """Returns the range that was asked for this input. A bound that was left out is copied from its neighbour."""
        low, usual, high = (_shape_for(table, port) for table in (self.min, self.opt, self.max))
        usual = next((shape for shape in (usual, high, low) if shape is not None), None)
        if usual is None:
            return None
        return ShapeRange(min=usual if low is None else low, opt=usual, max=usual if high is None else high)


def needs_range(port: Port) -> bool:
    return port.is_shape_tensor or -1 in port.shape


def extent(port: Port, array: NDArray[Any]) -> Shape:
    """Returns what a profile limits: an array's shape, or the values of one that holds a shape."""
    return [int(n) for n in (np.ravel(array) if port.is_shape_tensor else np.shape(array))]


def covers(limits: ShapeRange, shape: Sequence[int]) -> bool:
    return len(shape) == len(limits.min) and all(
        low <= dim <= high for low, dim, high in zip(limits.min, shape, limits.max, strict=True)
    )


def spell_range(limits: ShapeRange) -> str:
    """Returns "1x8 to 4x64", or one shape where the two bounds are the same."""
    return " to ".join(dict.fromkeys([spell_shape(limits.min), spell_shape(limits.max)]))


def distance(profile: Profile, shapes: Mapping[str, Shape]) -> float:
    """Returns how far these shapes are from those that a profile is tuned for, by ratio."""
    pairs = (pair for name, shape in shapes.items() for pair in zip(profile[name].opt, shape, strict=True))
    return sum(abs(math.log((abs(usual) + 1) / (abs(size) + 1))) for usual, size in pairs)


def _axis_names(inputs: Sequence[Port]) -> list[str]:
    return nameable_axes(name for _, name in declared_axes(inputs))


def _join_bounds(low: AxisRanges, usual: AxisRanges, high: AxisRanges) -> AxisRanges:
    """Joins three bounds into a range for each axis.

    As for shapes, one that was left out is copied from its neighbour.
    """
    joined = {}
    for name, sizes in (low | high | usual).items():
        joined[name] = low.get(name, sizes)[0], sizes[1], high.get(name, sizes)[2]
        if list(joined[name]) != sorted(joined[name]):
            raise InputError(f"The sizes of the axis {name!r} must not shrink from min to opt to max.")
    return joined


def _matches(key: str, name: str) -> bool:
    return re.fullmatch(".*".join(map(re.escape, key.split("*"))), name, re.DOTALL) is not None


def _shape_for(table: Mapping[str, Shape], port: Port) -> Shape | None:
    if port.name in table or not needs_range(port):  # A wildcard passes over inputs of a fixed shape.
        return table.get(port.name)
    return next((shape for key, shape in table.items() if _matches(key, port.name)), None)
