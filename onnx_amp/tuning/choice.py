"""Chooses which nodes get more bits, from their costs and their predicted errors alone.

A node is "kept" if it stays in the higher precision, and "low" otherwise.
"""

import heapq
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import chain
from types import MappingProxyType

from onnx_amp.tuning.scorers import Errors

Nodes = frozenset[str]
Borders = Mapping[tuple[str, str], float]
"""The extra cost of each pair of neighbouring nodes, which is paid if only one of the two is kept."""

NO_BORDERS: Borders = MappingProxyType({})
# A node that makes new borders still counts for this share of its cost, as a block must start somewhere.
_LEAST_GAIN = 0.25
_DEAREST = 250  # No node may take more than this many times as large a share of the room as it has of the cost.


def predicted(errors: Errors, kept: Nodes) -> float:
    """Returns the predicted squared drift when only the `kept` nodes have more bits."""
    return math.fsum(error for nodes, error in errors.items() if not nodes or not kept.issuperset(nodes))


def cost_of(costs: Mapping[str, float], borders: Borders, kept: Nodes) -> float:
    """Returns the cost of the `kept` nodes, and of the borders between them and the low ones."""
    crossed = (cost for (first, second), cost in borders.items() if (first in kept) != (second in kept))
    return math.fsum(costs[name] for name in kept) + math.fsum(crossed)


def cheapest(costs: Mapping[str, float], errors: Errors, room: float, borders: Borders = NO_BORDERS) -> Nodes:
    """Returns the nodes to keep, so that the predicted squared drift is at most `room`, or as near to that as can be.

    It starts with all of them kept, and lowers the one that adds the least error for its gain, while any still fits. An
    error is paid once, and a border goes when both its nodes are low, so lowering a node draws its neighbours along.
    """
    kept = set(costs)
    unpaid = {nodes: error for nodes, error in errors.items() if nodes and kept.issuperset(nodes)}
    room = max(room - predicted(errors, Nodes(kept)), 0) if room < math.inf else room
    caused: defaultdict[str, list[tuple[str, ...]]] = defaultdict(list)
    for nodes in unpaid:
        for name in nodes:
            caused[name].append(nodes)
    across: defaultdict[str, dict[str, float]] = defaultdict(dict)
    for (first, second), cost in borders.items():
        across[first][second] = across[second][first] = cost
    dearest = _DEAREST * room / math.fsum(costs.values()) if costs else 0.0
    places = {name: place for place, name in enumerate(costs)}

    def added_by(name: str) -> float:
        return math.fsum(unpaid.get(nodes, 0.0) for nodes in caused[name])

    def ranked(name: str) -> tuple[float, int, str]:
        gain = costs[name] + math.fsum(-cost if other in kept else cost for other, cost in across[name].items())
        return added_by(name) / max(gain, _LEAST_GAIN * costs[name]), places[name], name

    waiting = sorted(map(ranked, costs))
    while waiting:
        *_, name = heapq.heappop(waiting)
        if name in kept and (added := added_by(name)) <= min(room, dearest * costs[name]) and added < math.inf:
            kept.remove(name)
            room -= added
            paid = [nodes for nodes in caused[name] if unpaid.pop(nodes, 0)]
            for neighbour in kept.intersection(chain(*paid, across[name])):
                heapq.heappush(waiting, ranked(neighbour))
    return Nodes(kept).union(*_islands_not_worth_lowering(costs, across, kept))


def _islands_not_worth_lowering(
    costs: Mapping[str, float], across: Mapping[str, Mapping[str, float]], kept: set[str]
) -> Iterator[set[str]]:
    """Yields each island of low nodes that gains less than the borders around it cost."""
    low = {name for name, others in across.items() if others} - kept
    while low:
        island = [low.pop()]
        for name in island:
            island += [other for other in across[name] if other in low]
            low.difference_update(across[name])
        shore = math.fsum(cost for name in island for other, cost in across[name].items() if other in kept)
        if math.fsum(costs[name] for name in island) < shore:
            yield set(island)


def worst_of(first: Errors, second: Errors) -> Errors:
    """Merges two predictions. An error that both have takes the larger value."""
    return first | {nodes: max(error, first.get(nodes, 0.0)) for nodes, error in second.items()}
