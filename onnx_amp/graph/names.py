"""Names that are unique across a whole model."""

from collections import Counter
from collections.abc import Iterable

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


def make_names_unique(model: ir.Model) -> None:
    """The first holder of a name keeps it, so the model's inputs and outputs never change."""
    for items in list(all_values(model.graph)), all_nodes(model.graph):
        names, seen = Names(items), set()
        for item in items:
            if not item.name:
                assert isinstance(item, ir.Node)
                item.name = names.fresh(f"{item.op_type}_{name_of(item.outputs[0]) if item.outputs else ''}")
            elif item.name in seen:
                item.name = names.fresh(item.name)
            seen.add(item.name)
