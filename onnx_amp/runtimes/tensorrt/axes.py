"""Finds which of the inputs' dynamic dimensions are one axis, and which axes follow from others."""

import ast
import math
import operator
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import NamedTuple, Self

from onnx_amp.graph.interface import TensorSpec
from onnx_amp.options.shapes import AxisRanges
from onnx_amp.runtimes.results import Port, Profile

Place = tuple[str, int]
"""A place is an input's name and one of its dimensions, or one of the values of a shape tensor."""
SampleSizes = Mapping[Place, int]
"""Holds the sizes of one sample."""

_OPERATORS = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.floordiv,
    ast.FloorDiv: operator.floordiv,
}
_PLUS_ONE = re.compile(r"\s*(\w+)\s*\+\s*1\s*")
_LONGEST_FORMULA = 200


class Formula(NamedTuple):
    """Computes one axis's size from those of other `axes`, as for a dimension that is named "past + length"."""

    axes: tuple[str, ...]
    size: Callable[[Mapping[str, int]], int]


@dataclass(frozen=True)
class Axes:
    """Says which axis each dynamic dimension belongs to, and gives the formulas of the axes that follow from others."""

    at: dict[Place, str]
    """Names the axis of each place. A dimension with no name is an axis by itself, spelt as in `mask[1]`."""
    formulas: dict[str, Formula]

    @classmethod
    def of(cls, inputs: Sequence[Port], rows: Sequence[SampleSizes] = ()) -> Self:
        """Returns the axes as the model names them, except where the samples in `rows` show otherwise."""
        at = dict(declared_axes(inputs))
        columns: dict[str, tuple[int, ...]] = {}
        for place, name in at.items():
            if rows and place in rows[0]:
                column = tuple(row[place] for row in rows)
                if columns.setdefault(name, column) != column:
                    at[place] = next((other for other in columns if columns[other] == column), unnamed_axis(place))
                    columns[at[place]] = column
        formulas = {}
        for name in dict.fromkeys(at.values()):
            candidates = filter(None, map(_parse_formula, _possible_formulas(name, inputs)))
            if formula := next((each for each in candidates if _samples_agree(each, name, columns)), None):
                formulas[name] = formula
        return cls(at, formulas)

    def with_sums(self, rows: Sequence[SampleSizes], given: Iterable[str]) -> Self:
        """Returns these axes with the formulas that only the samples show, except for the axes in `given`.

        A mask's `total_length` may be the cache's length plus the tokens', for example.
        """
        given, formulas = list(given), dict(self.formulas)
        columns = {name: tuple(row[place] for row in rows) for place, name in self.at.items() if place in rows[0]}
        varying = [name for name in (*given, *columns) if len(set(columns.get(name, ()))) > 1]
        for name in reversed(dict.fromkeys(varying)):
            if name not in given and not any(axis in columns for axis in formulas.get(name, _NO_FORMULA).axes):
                others = {columns[other]: other for other in reversed(varying) if other not in (name, *formulas)}
                if formula := _find_sum(columns[name], others):
                    formulas[name] = formula
        return type(self)(self.at, formulas)

    def sources(self, name: str) -> set[str]:
        """Returns every axis that this one follows from, however indirectly."""
        return {each for axis in self.formulas.get(name, _NO_FORMULA).axes for each in (axis, *self.sources(axis))}

    def is_free(self, name: str) -> bool:
        """Returns whether this axis follows from no other axis of the inputs."""
        return self.sources(name).isdisjoint(self.at.values())


_NO_FORMULA = Formula((), lambda sizes: 0)


def declared_inputs(specs: Sequence[TensorSpec]) -> list[Port]:
    """Returns the inputs as far as the model tells them without being parsed, which is enough to check names."""
    ports = [
        Port(name=spec.name, dtype=str(spec.dtype), shape=[d if isinstance(d, int) else -1 for d in spec.shape or ()])
        for spec in specs
    ]
    name_axes(ports, specs)
    return ports


def name_axes(ports: Iterable[Port], specs: Iterable[TensorSpec]) -> None:
    """Gives each port the model's names for its dynamic dimensions."""
    shapes = {spec.name: spec.shape or () for spec in specs}
    for port in ports:
        names = [dim if isinstance(dim, str) else None for dim in shapes.get(port.name, ())]
        port.axes = names if any(names) and len(names) == len(port.shape) else []


def size_pattern(port: Port) -> list[int]:
    """Returns the sizes that a profile gives for this input, with -1 where they may vary.

    They are its dimensions, or the values of a shape tensor.
    """
    return [-1] * math.prod(port.shape) if port.is_shape_tensor else port.shape


def places_of(port: Port) -> list[Place]:
    return [(port.name, index) for index, size in enumerate(size_pattern(port)) if size < 0]


def declared_axes(inputs: Iterable[Port]) -> list[tuple[Place, str]]:
    """Returns each dynamic dimension with the model's name for its axis.

    A place may come more than once, since the graphs of a folder may share an input's name.
    """
    return [(place, axis_name(port, place[1]) or unnamed_axis(place)) for port in inputs for place in places_of(port)]


def axis_name(port: Port, index: int) -> str | None:
    """Returns the model's name for one dimension of an input, or None if it has none."""
    return port.axes[index] if port.axes and not port.is_shape_tensor else None


def unnamed_axis(place: Place) -> str:
    return "{}[{}]".format(*place)


def nameable_axes(axes: Iterable[object]) -> list[str]:
    """Returns what a profile may name: each axis, and those that it is written in terms of."""
    names = [axis for axis in axes if isinstance(axis, str)]
    operands = [axis for formula in filter(None, map(_parse_formula, names)) for axis in formula.axes]
    return list(dict.fromkeys([*names, *operands]))


def axis_ranges(inputs: Sequence[Port], profile: Profile) -> AxisRanges:
    """Returns a profile by axis, without the axes that follow from others."""
    axes = Axes.of([port for port in inputs if port.name in profile])
    ranges: AxisRanges = {}
    for (name, index), axis in axes.at.items():
        if axes.is_free(axis):
            ranges.setdefault(axis, profile[name].sizes_at(index))
    return ranges


def _possible_formulas(name: str, ports: Sequence[Port]) -> list[str]:
    """Returns the formulas that a name may stand for, the likeliest first.

    Optimum writes `past + 1` for a mask that is as long as the cache and the tokens together.
    """
    if not (plus_one := _PLUS_ONE.fullmatch(name)):
        return [name]
    past = plus_one[1]
    is_cached = any(past in port.axes and "float" in port.dtype and len(port.shape) > 2 for port in ports)
    tokens = [port for port in ports if "int" in port.dtype and len(port.axes) == 2 and port.axes[1] != name]
    tokens.sort(key=lambda port: not port.name.endswith("ids"))  # An encoder's mask looks the same.
    length = tokens[0].axes[1] if tokens and is_cached else None
    return [f"{past} + {length}", name] if length and length != past else [name]


def _parse_formula(text: str) -> Formula | None:
    """Returns the formula, or None for a plain name and for anything but arithmetic on names."""
    try:
        tree = ast.parse(text.strip()[:_LONGEST_FORMULA], mode="eval").body
        names = tuple(dict.fromkeys(node.id for node in ast.walk(tree) if isinstance(node, ast.Name)))
        _evaluate(tree, dict.fromkeys(names, 1))
    except (SyntaxError, ValueError):
        return None
    return Formula(names, lambda sizes: _evaluate(tree, sizes)) if names and isinstance(tree, ast.BinOp) else None


def _evaluate(node: ast.expr, sizes: Mapping[str, int]) -> int:
    match node:
        case ast.Name(id=name):
            return sizes[name]
        case ast.Constant(value=int(number)):
            return number
        case ast.BinOp(op=ast.Div() | ast.FloorDiv(), right=right) if not _evaluate(right, sizes):
            return 0
        case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
            return int(_OPERATORS[type(op)](_evaluate(left, sizes), _evaluate(right, sizes)))
    raise ValueError("not arithmetic")


def _samples_agree(formula: Formula, name: str, columns: Mapping[str, tuple[int, ...]]) -> bool:
    """Returns whether the samples bear the formula out, or do not tell. `columns` has each axis's size in each."""
    if not all(axis in columns for axis in (name, *formula.axes)):
        return True
    operands = zip(*(columns[axis] for axis in formula.axes), strict=True)
    return columns[name] == tuple(formula.size(dict(zip(formula.axes, sizes, strict=True))) for sizes in operands)


def _find_sum(total: tuple[int, ...], others: Mapping[tuple[int, ...], str]) -> Formula | None:
    """Returns a formula that gives the sizes in `total`: another axis, the sum of two, or one plus a constant.

    `others` maps the sizes of each other axis, sample by sample, to its name.
    """
    if total in others:
        return _sum_of([others[total]])
    for first, second in combinations(others, 2):
        if total == tuple(map(operator.add, first, second)):
            return _sum_of([others[first], others[second]])
    for column, name in others.items():
        if len(gaps := set(map(operator.sub, total, column))) == 1 and min(gaps) > 0:
            return _sum_of([name], min(gaps))
    return None


def _sum_of(axes: list[str], constant: int = 0) -> Formula:
    return Formula(tuple(axes), lambda sizes: sum(sizes[axis] for axis in axes) + constant)
