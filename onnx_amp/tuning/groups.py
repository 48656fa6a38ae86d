"""Groups the nodes that hold the same weights, so that a search gives them all the same precision."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping

from onnx_amp.tuning.scorers import Errors


class WeightGroups:
    """The nodes that a search may change, in groups. A group goes by the name of its first node, its leader."""

    def __init__(self, weights: Mapping[str, Hashable]) -> None:
        """`weights` has a key for each node, in graph order. Nodes with equal keys hold the same weights."""
        firsts: dict[Hashable, str] = {}
        self.leaders = {name: firsts.setdefault(key, name) for name, key in weights.items()}
        """The leader of each node's group."""
        self._members: dict[str, list[str]] = {}
        for name, leader in self.leaders.items():
            self._members.setdefault(leader, []).append(name)

    def members_of(self, leaders: Collection[str]) -> list[str]:
        """Returns the nodes of these leaders' groups, in graph order."""
        return [name for name, leader in self.leaders.items() if leader in leaders]

    def has_any(self, leader: str, nodes: set[str]) -> bool:
        """Returns whether the leader's group has one of the nodes. A node that leads no group stands for itself."""
        return not nodes.isdisjoint(self._members.get(leader, [leader]))

    def summed_costs(self, costs: Mapping[str, float]) -> dict[str, float]:
        """Returns the cost of each group, given that of each node."""
        return {leader: sum(costs[name] for name in members) for leader, members in self._members.items()}

    def summed_errors(self, errors: Errors) -> Errors:
        """Returns the errors with each node replaced by its leader."""
        summed: Errors = defaultdict(float)
        for nodes, error in errors.items():
            summed[tuple(dict.fromkeys(self.leaders.get(name, name) for name in nodes))] += error
        return dict(summed)
