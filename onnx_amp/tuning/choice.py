"""Chooses which nodes get more bits, given their costs and a prediction. It knows nothing of how that was made."""

import heapq
import math
from collections import defaultdict
from collections.abc import Mapping

from onnx_amp.tuning.scorers import Errors

Nodes = frozenset[str]
_DEAREST = 250  # No node may take more than this many times as large a share of the room as it has of the cost.


def predicted(errors: Errors, kept: Nodes) -> float:
    """Returns the squared drift that is left when these nodes have more bits."""
    return math.fsum(error for nodes, error in errors.items() if not nodes or not kept.issuperset(nodes))


def cheapest(costs: Mapping[str, float], errors: Errors, room: float) -> Nodes:
    """Returns the nodes to keep, so that at most `room` is predicted, or as near to that as can be.

    It starts with all of them kept, and lowers the one that adds the least error for its cost, while any still fits.
    An error is paid once, so lowering a node makes its neighbours cheaper to lower.
    """
    kept = set(costs)
    unpaid = {nodes: error for nodes, error in errors.items() if nodes and kept.issuperset(nodes)}
    room = max(room - predicted(errors, Nodes(kept)), 0) if room < math.inf else room
    caused: defaultdict[str, list[tuple[str, ...]]] = defaultdict(list)
    for nodes in unpaid:
        for name in nodes:
            caused[name].append(nodes)
    dearest = _DEAREST * room / math.fsum(costs.values()) if costs else 0.0
    places = {name: place for place, name in enumerate(costs)}

    def added_by(name: str) -> float:
        return math.fsum(unpaid.get(nodes, 0.0) for nodes in caused[name])

    def ranked(name: str) -> tuple[float, int, str]:
        return added_by(name) / costs[name], places[name], name

    waiting = sorted(map(ranked, costs))
    while waiting:
        *_, name = heapq.heappop(waiting)
        if name in kept and (added := added_by(name)) <= min(room, dearest * costs[name]) and added < math.inf:
            kept.remove(name)
            room -= added
            paid = [nodes for nodes in caused[name] if unpaid.pop(nodes, 0)]
            for neighbour in {other for nodes in paid for other in nodes if other in kept}:
                heapq.heappush(waiting, ranked(neighbour))
    return Nodes(kept)


def worst_of(first: Errors, second: Errors) -> Errors:
    return first | {nodes: max(error, first.get(nodes, 0.0)) for nodes, error in second.items()}
