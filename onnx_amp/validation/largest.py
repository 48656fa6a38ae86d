"""The largest shapes that an engine is built for. A sum grows with them, so the verdict must cover them too."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from itertools import product

import numpy as np
import onnx_ir as ir

from onnx_amp.errors import InputError
from onnx_amp.graph.interface import TensorSpec, input_specs
from onnx_amp.options.shapes import Shape, spell_shape
from onnx_amp.runtimes.results import Port, Profile
from onnx_amp.runtimes.runner import Arrays
from onnx_amp.runtimes.tensorrt.axes import declared_inputs, places_of, unnamed_axis
from onnx_amp.runtimes.tensorrt.profile import ShapeRequest, extent
from onnx_amp.runtimes.tensorrt.resolution import resolve_profiles
from onnx_amp.text import some
from onnx_amp.validation.stress import LargestInput

Shapes = dict[str, Shape]
"""A shape for each input, by name. An input whose values set a shape has those values here."""

_MOST_ELEMENTS = 1 << 28  # in one input


@dataclass(frozen=True)
class BuiltShapes:
    """The shapes that a model's engines take: those that the user asks for, or each graph's profiles as built."""

    request: ShapeRequest = field(default_factory=ShapeRequest)
    profiles: Mapping[str, Sequence[Profile]] = field(default_factory=dict)

    def check_names(self, models: Iterable[ir.Model]) -> None:
        self.request.check_names([port for model in models for port in _ports(input_specs(model))])

    def largest_of(self, graph: str, inputs: Sequence[TensorSpec], seen: Sequence[Arrays]) -> "LargestShapes":
        """Returns the largest shapes of one graph. `seen` has feeds of every shape that the samples gave it."""
        ports = _ports([spec for spec in inputs if not spec.has_default])
        request = self.request.for_inputs(ports)
        profiles = self.profiles.get(graph, ())
        for port in ports:
            limits = profiles[0].get(port.name) if profiles else request.range_of(port)
            is_named = any(unnamed_axis(place) in each for each in request.profiles for place in places_of(port))
            port.is_shape_tensor &= is_named or (limits is not None and limits.max != port.shape)
        if not profiles:
            # With no shapes asked for, samples that no engine could take are for `build` to refuse.
            is_asked = any((request.min, request.opt, request.max, *request.profiles))
            with nullcontext() if is_asked else suppress(InputError):
                profiles = resolve_profiles(ports, request, seen).profiles
        return LargestShapes(ports, profiles, seen, is_engine=graph in self.profiles)


class LargestShapes:
    """The upper ends of one graph's profiles, beside the shapes of its samples."""

    def __init__(
        self, ports: Sequence[Port], profiles: Sequence[Profile], seen: Sequence[Arrays], *, is_engine: bool
    ) -> None:
        self._is_engine, self._feeds = is_engine, seen
        names = {name for profile in profiles for name in profile}
        self._ports = {port.name: port for port in ports if port.name in names}
        self._profiles = [{name: profile[name] for name in self._ports} for profile in profiles]
        self._seen_shapes = [{name: extent(port, feeds[name]) for name, port in self._ports.items()} for feeds in seen]

    def longest(self, is_wanted: Callable[[str], bool]) -> int:
        """Returns the greatest size that a profile allows on a dynamic axis, the first aside, of the inputs wanted."""
        return self._longest([{name: each.max for name, each in p.items()} for p in self._profiles], is_wanted)

    def longest_seen(self, is_wanted: Callable[[str], bool]) -> int:
        """Returns the greatest size that the samples have on the axes that `longest` looks at."""
        return self._longest(self._seen_shapes, is_wanted)

    def _longest(self, shapes: Sequence[Shapes], is_wanted: Callable[[str], bool]) -> int:
        places = [place for name, port in self._ports.items() if is_wanted(name) for place in places_of(port)]
        return max((each[name][axis] for each in shapes for name, axis in places if axis), default=0)

    def inputs(
        self, make: Callable[[Shapes], Arrays], has_independent_rows: Callable[[], bool]
    ) -> Iterator[Iterator[LargestInput]]:
        """For each profile that reaches past every sample, yields an input at its upper end and then ever smaller ones.

        A larger batch shows nothing new in a model that keeps its rows apart, so there the least batch will do.
        """
        tried: list[Shapes] = []
        for profile in self._profiles:
            shapes = {name: list(limits.max) for name, limits in profile.items()}
            batched = [name for name, port in self._ports.items() if port.shape[:1] == [-1]]
            batches = {shapes[name][0] for name in batched}
            if not self._is_seen(shapes) and len(batches) == 1 and batches != {1} and has_independent_rows():
                for name in batched:
                    shapes[name][0] = max(profile[name].min[0], 1) if self._is_engine else 1
            if not self._is_seen(shapes) and shapes not in tried:
                tried.append(shapes)
                yield self._attempts(shapes, make)

    def _attempts(self, shapes: Shapes, make: Callable[[Shapes], Arrays]) -> Iterator[LargestInput]:
        """Yields inputs at these shapes, and then at half of them each time, until the samples cover them."""
        if huge := [name for name, shape in shapes.items() if math.prod(shape) > _MOST_ELEMENTS]:
            raise InputError(
                f"The verdict must cover '{huge[0]}' at {spell_shape(shapes[huge[0]])}, which is past the limit of "
                f"{_MOST_ELEMENTS:,} elements. Build for smaller shapes."
            )
        largest_seen = {name: np.max([seen[name] for seen in self._seen_shapes], 0).tolist() for name in shapes}
        label = "the largest shapes"
        while True:
            values = {name: shape for name, shape in shapes.items() if self._ports[name].is_shape_tensor}
            feeds = make({name: shape for name, shape in shapes.items() if name not in values})
            feeds |= {name: np.array(v, feeds[name].dtype).reshape(feeds[name].shape) for name, v in values.items()}
            name = f"{label}, {some(list(dict.fromkeys(map(spell_shape, shapes.values()))))}"
            if lengths := _grown_lengths(feeds, [*self._feeds, make({})], values):
                yield LargestInput(name, feeds | lengths)
            yield LargestInput(name, feeds)
            halved = {
                name: np.clip(largest_seen[name], np.floor_divide(s, 2), s).tolist() for name, s in shapes.items()
            }
            if halved == shapes or self._is_seen(halved):
                return
            shapes, label = halved, "the largest shapes that FP32 takes"

    def _is_seen(self, shapes: Shapes) -> bool:
        """Returns whether one sample is at least this large on every axis."""
        return any(
            all(np.greater_equal(seen[name], shapes[name]).all() for name in shapes) for seen in self._seen_shapes
        )


def _ports(inputs: Sequence[TensorSpec]) -> list[Port]:
    """Returns the inputs as ports. Only TensorRT can tell which set a shape, so all that may do so are marked."""
    ports = declared_inputs(inputs)
    for port in ports:
        port.is_shape_tensor = port.dtype.startswith("int") and len(port.shape) <= 1 and -1 not in port.shape
    return ports


def _grown_lengths(feeds: Arrays, seen: Sequence[Arrays], fixed: Collection[str]) -> Arrays:
    """Returns new values for the integers that give the length of another input, as they did in a sample."""
    arrays = {name: feed for name, feed in feeds.items() if isinstance(feed, np.ndarray)}
    counts = [name for name, feed in arrays.items() if feed.dtype.kind == "i" and math.prod(feed.shape[1:]) == 1]
    places = [(name, axis) for name, feed in arrays.items() if name not in counts for axis in range(feed.ndim)]
    grown = {}
    for name, (other, axis) in product((name for name in counts if name not in fixed), places):
        sizes = [(each[name], each[other].shape[axis]) for each in seen if name in each and other in each]
        is_length = any(lengths.max(initial=0) == size > 1 for lengths, size in sizes)
        if is_length and feeds[other].shape[axis] > max(size for _, size in sizes):
            grown[name] = np.full_like(feeds[name], feeds[other].shape[axis])
    return grown
