"""Bounds for the inputs that come from an output: a cache, a stream's state, or an encoder's result.

If no graph returns one outside the bound that all of them took it in, it never leaves that bound.
"""

from collections.abc import Collection, Iterable
from dataclasses import replace

from onnx_amp.analysis.bounds import Bounds
from onnx_amp.analysis.bounds.bound import UNKNOWN, ZERO, Bound, rounded, stacked, widened
from onnx_amp.graph.links import Links
from onnx_amp.graph.walk import name_of, through_branches
from onnx_amp.options.choices import Precision

_GUESSES = 2  # an encoder's result is known after one round, and the cache that is made of it after two
_ROOM = 1.05


class Induction:
    def __init__(self, links: Links, precision: Precision) -> None:
        self._links, self._precision = links, precision
        self._rounds = 0
        self.carried: dict[str, Bound] = {name: ZERO for _, name in links.pairs}
        """These are the bounds by the input's name. They are a guess until `revise` finds nothing to change."""

    def revise(self, found: Collection[Bounds]) -> set[str]:
        """Widens the bounds in `carried` that the graphs' own bounds exceed. Returns the names of those inputs."""
        changed = set()
        for output, name in self._links.pairs:
            axes, guess = _dynamic_axes(found, name), self.carried[name]
            returned = [bound.merged(axes) for bound in self._returned(found, output)]
            if guess is UNKNOWN or all(map(guess.holds, returned)):
                continue
            fresh = widened(stacked(None, *returned), _ROOM) if self._rounds < _GUESSES else UNKNOWN
            # It was made from bounds with room for rounding, and is checked against such bounds.
            self.carried[name] = fresh if fresh is UNKNOWN else replace(fresh, is_rounded=True)
            changed.add(name)
        self._rounds += 1
        return changed

    def _returned(self, found: Iterable[Bounds], output: str) -> Iterable[Bound]:
        """Yields the output's bound in each branch apart, since an If merges all channels. An empty tensor has none."""
        for bounds in found:
            ends = [value for value in bounds.flow.model.graph.outputs if name_of(value) == output]
            for value in (each for end in ends for each in through_branches(end)):
                node, tensor = value.producer(), bounds.stored(value)
                if not (node and node.op_type in ("Identity", "If")) and (tensor is None or tensor.size):
                    yield rounded(bounds.of(value), self._precision)


def _dynamic_axes(found: Iterable[Bounds], name: str) -> list[int] | None:
    """Returns the input's dynamic axes, counted from the last. A bound cannot tell their indices apart."""
    inputs = [(each.flow, value) for each in found for value in each.flow.model.graph.inputs if value.name == name]
    shapes = [flow.shapes.certain(value) or () for flow, value in inputs]
    if len(set(map(len, shapes))) != 1 or not shapes[0]:
        return None
    columns = zip(range(-len(shapes[0]), 0), *shapes, strict=True)
    return [axis for axis, *sizes in columns if len(set(sizes)) > 1 or not isinstance(sizes[0], int)]
