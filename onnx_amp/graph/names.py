"""Names that are unique across a whole model."""

from collections import Counter
from collections.abc import Iterable, Sequence

import onnx_ir as ir

from onnx_amp.graph.walk import all_nodes, all_values, name_of


class Names:
    """Hands out names that nothing has yet."""

    def __init__(self, taken: Iterable[ir.Node | ir.Value]) -> None:
        self._taken = set(map(name_of, taken))
        self._tries: Counter[str] = Counter()

    def fresh(self, wanted: str) -> str:
        name = wanted
        while name in self._taken:
            self._tries[wanted] += 1
            name = f"{wanted}_{self._tries[wanted]}"
        self._taken.add(name)
        return name


def make_names_unique(model: ir.Model) -> bool:
    """Renames repeated nodes and values, and returns whether any value was.

    The first holder of a name keeps it, so the interface never changes.
    """
    nodes = all_nodes(model.graph)
    values = all_values(model.graph, nodes)
    renamed_values = _rename_repeats(values, Names(values))
    names = Names(nodes)
    for node in nodes:
        node.name = node.name or names.fresh("_".join([node.op_type, *map(name_of, node.outputs[:1])]))
    _rename_repeats(nodes, names)
    return renamed_values


def _rename_repeats(items: Sequence[ir.Node | ir.Value], names: Names) -> bool:
    seen: set[str | None] = set()
    renamed = False
    for item in items:
        if item.name in seen:
            item.name, renamed = names.fresh(name_of(item)), True
        seen.add(item.name)
    return renamed
