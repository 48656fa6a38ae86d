"""Finds the graphs that can stand in for one that does not build.

Optimum writes a decoder twice: as separate graphs, and merged into one that switches between them.
"""

from collections.abc import Collection, Mapping

import onnx_ir as ir


def stand_ins(graph: str, built: Collection[str], models: Mapping[str, ir.Model]) -> list[str]:
    """Returns the built graphs of the other form that together do this one's work, or none if it is needed itself."""
    model = models[graph]
    others = [
        name
        for name in built
        if bool(_switches(models[name])) != bool(_switches(model)) and _outputs(models[name]) & _outputs(model)
    ]
    taken = {value.name for name in others for value in models[name].graph.inputs} | _switches(model)
    given = {output for name in others for output in _outputs(models[name])}
    is_covered = {value.name for value in model.graph.inputs} <= taken and _outputs(model) <= given
    # One separate graph is only a part of the merged one, whatever its inputs are.
    return others if is_covered and len(others) > bool(_switches(model)) else []


def _switches(model: ir.Model) -> set[str | None]:
    conditions = (node.inputs[0] for node in model.graph if node.op_type == "If")
    return {value.name for value in conditions if value and value.is_graph_input()}


def _outputs(model: ir.Model) -> set[str | None]:
    return {value.name for value in model.graph.outputs}
